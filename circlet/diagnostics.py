"""Adds locations, such as "tensor 3 ('x')" or a file name, to error messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from circlet.errors import CircletError, InputError, LimitError

_MAX_NAME_LENGTH = 80


def quote_name(name: str) -> str:
    """Quote a name from a file, escaping control characters and eliding the middle of a long name."""
    return repr(name if len(name) <= _MAX_NAME_LENGTH else f"{name[:38]}...{name[-39:]}")


@dataclass(slots=True)
class ErrorLocation:
    """A numbered part of a model. It is formatted only when an error needs it."""

    kind: str
    index: int
    name: str = ""

    def __str__(self) -> str:
        if not self.name:
            return f"{self.kind} {self.index}"
        is_builtin = self.kind == "operator" and self.name.isidentifier()
        return f"{self.kind} {self.index} ({self.name if is_builtin else quote_name(self.name)})"


def prefix_message(location: object, message: str) -> str:
    """Return "location: message", unless `location` is empty or `message` already starts with it."""
    prefix = str(location)
    return message if not prefix or message.startswith(f"{prefix}: ") else f"{prefix}: {message}"


@contextmanager
def error_context[Location](
    location: Location,
    wrap: tuple[type[Exception], ...] = (),
    wrap_as: type[CircletError] = InputError,
    reason: str = "",
) -> Iterator[Location]:
    """Prefix `location` to the message of any CircletError that the block raises.

    An exception of a type in `wrap` becomes a `wrap_as` that states `reason`. A MemoryError becomes a
    LimitError.
    """
    try:
        yield location
    except CircletError as error:
        error.args = (prefix_message(location, str(error)),)
        raise
    except MemoryError as error:
        raise LimitError(prefix_message(location, "out of memory")) from error
    except wrap as error:
        detail = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        raise wrap_as(prefix_message(location, prefix_message(reason, detail))) from error
