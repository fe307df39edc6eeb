"""A trained model as it is stored and served."""
