"""The per-kernel profile of `bench`."""
