"""Model quality, through adloom's own import, features and training."""
