"""The retrieval mixture of experts, Wukong Turbo, and their training and metrics."""

__all__: list[str] = []
