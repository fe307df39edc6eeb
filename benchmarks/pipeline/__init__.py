"""The whole pipeline on Apache Kafka: throughput beside peers, latency, capacity and memory."""
