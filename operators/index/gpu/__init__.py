"""Search on a GPU. Importing any of its modules imports torch and Triton."""
