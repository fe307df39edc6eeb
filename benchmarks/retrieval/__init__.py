"""Retrieval against the memory limit, FAISS and eager torch."""
