"""Lowers subgraphs from operators to the IR."""
