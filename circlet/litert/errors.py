"""Errors that have both LiteRT's built-in types and circlet's base class."""

from circlet.errors import CircletError


class LiteRTValueError(CircletError, ValueError):
    """The model file or an argument is invalid."""


class LiteRTRuntimeError(CircletError, RuntimeError):
    """The model cannot be prepared or run."""
