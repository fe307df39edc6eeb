"""Features outside a worker: their releases, and their values in the past."""
