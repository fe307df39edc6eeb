"""Everything in `data_dir`, with no Kafka: the archive, imports, releases, models and snapshots."""

__all__: list[str] = []
