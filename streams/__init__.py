"""Everything that touches Kafka or the data folder."""
