"""Converts command-line arguments and file contents to model inputs."""
