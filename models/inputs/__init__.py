"""From Arrow columns to a network's inputs."""
