"""The worker: it follows the log and the releases, and answers requests."""
