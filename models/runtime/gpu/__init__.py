"""Serving on a GPU: CUDA graphs, and the networks as they are recorded into them."""
