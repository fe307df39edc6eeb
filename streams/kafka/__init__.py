"""Kafka clients: their settings and errors, reading, sending and topics."""
