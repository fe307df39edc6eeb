"""The `adloom` command."""
