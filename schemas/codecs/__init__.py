"""Between bytes and checked rows: the input formats, and the log's records."""
