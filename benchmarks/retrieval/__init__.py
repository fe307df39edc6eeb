"""Retrieval against the memory limit, FAISS, ScaNN, eager torch and the last release."""
