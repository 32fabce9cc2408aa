"""Quantized arithmetic, and the operators that convert to and from it."""
