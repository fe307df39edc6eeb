"""The `adloom` command."""

__all__: list[str] = []
