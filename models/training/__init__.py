"""Objectives, the training loop, sharding and metrics."""
