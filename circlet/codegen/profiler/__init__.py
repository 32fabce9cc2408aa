"""Measures the time and the work of each kernel of a program."""
