"""Batches in, batches out: no Kafka, files or clock."""

__all__: list[str] = []
