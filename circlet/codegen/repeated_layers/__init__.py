"""Compiles a layer that a program repeats only once."""
