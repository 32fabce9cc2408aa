"""Operators that reshape, index, reduce or create tensors."""
