"""Tiles attention over its queries, and skips the keys that its mask removes."""
