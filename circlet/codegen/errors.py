"""Converts failures inside the code generator to circlet's own errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from circlet.errors import CircletError, LimitError, UnsupportedError


@contextmanager
def wrap_compiler_errors() -> Iterator[None]:
    """Raise any foreign exception as a `CircletError`, with the original as its cause."""
    try:
        yield
    except CircletError:
        raise
    except MemoryError as error:
        raise LimitError("out of memory while compiling the model") from error
    except Exception as error:
        raise UnsupportedError(
            f"internal error in the code generator ({type(error).__name__}: {error}); "
            'this is a bug in circlet. The NumPy engine (engine="numpy", or --engine numpy) does not use it'
        ) from error
