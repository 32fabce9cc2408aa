"""Decodes the flexbuffer options of a custom operator."""

from typing import Any

from circlet.errors import ModelError
from circlet.schema.model import Operator


def decode_custom_options(operator: Operator) -> dict[str, Any]:
    """Return the operator's flexbuffer map, which is empty if it has no custom options."""
    from flatbuffers import flexbuffers

    if not operator.custom_options:
        return {}
    try:
        return dict(flexbuffers.Loads(operator.custom_options))
    except Exception as error:  # a corrupt offset can raise any exception type
        raise ModelError("custom_options is not a flexbuffer map") from error
