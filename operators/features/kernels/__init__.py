"""The compiled loops. They are driven by tables, so no code is compiled for a feature."""
