"""Error context and size checks shared by all readers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from circlet.diagnostics import error_context, quote_name
from circlet.limits import get_current_limits

_MAX_LISTED_NAMES = 12


def file_error_context(name: object, *format_errors: type[Exception]) -> AbstractContextManager[str]:
    """Prefix errors with the file `name`, and convert OSError and `format_errors` to InputError."""
    return error_context(quote_name(str(name)), (OSError, *format_errors), reason="cannot read the file")


def check_decoded_size(byte_count: int, description: str) -> None:
    """Raise LimitError if a buffer that a file decodes to would exceed tensor_bytes or unpacked_bytes."""
    for limit in ("tensor_bytes", "unpacked_bytes"):
        get_current_limits().check(limit, byte_count, description)


def format_names(names: Sequence[str]) -> str:
    """Return `names` quoted and comma-separated for a message, truncating a long list."""
    ellipsis = ", ..." if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(map(quote_name, names[:_MAX_LISTED_NAMES])) + ellipsis or "none"
