"""Functions that compose primitives. Operator kernels are written with them."""
