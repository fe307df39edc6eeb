"""The retrieval mixture of experts, Wukong Turbo, and their training and metrics."""
