"""A broker and a pipeline as child processes, on loopback."""
