"""Static analysis of a model."""
