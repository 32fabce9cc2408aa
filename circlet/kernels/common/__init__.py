"""Helpers that several operator families share."""
