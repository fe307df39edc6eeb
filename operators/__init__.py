"""Batches in, batches out: no Kafka, files or clock."""
