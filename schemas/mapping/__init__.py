"""What a mapping means: paths, and how values are read. Files and topics share all of it."""
