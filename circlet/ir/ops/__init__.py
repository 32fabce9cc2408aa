"""The primitive operations: each has a type rule and a NumPy definition."""
