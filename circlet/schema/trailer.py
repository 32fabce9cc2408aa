"""Preserves the bytes that follow a model's flatbuffer when the model is written."""

import io
from typing import TYPE_CHECKING

from circlet.diagnostics import quote_name
from circlet.errors import ModelError, UnsupportedError
from circlet.limits import get_current_limits
from circlet.schema.model import Model, Operator, Trailer

if TYPE_CHECKING:
    from zipfile import ZipFile

_DISPATCH_OPERATOR = "CUSTOM:DISPATCH_OP"  # its options hold the file offset of its NPU bytecode


def list_custom_operators(model: Model) -> list[Operator]:
    return [op for graph in model.subgraphs for op in graph.operators if op.name.startswith("CUSTOM:")]


def append_trailer(data: bytes, model: Model) -> bytes:
    """Return the serialized model `data` followed by `model.trailer`.

    Opaque bytes keep their file offset, because a custom operator's options may contain it. If `data`
    extends past that offset, they move only in a model without custom operators.
    """
    opaque, archive = _split_trailer(model.trailer) if model.trailer else (b"", None)
    custom_operators = list_custom_operators(model)
    if opaque and model.trailer and opaque.startswith(data[model.trailer.offset :]):  # only padding overlaps
        data = data[: model.trailer.offset].ljust(model.trailer.offset, b"\0") + opaque
    elif any(op.name == _DISPATCH_OPERATOR and op.custom_options for op in custom_operators):
        raise UnsupportedError(
            "cannot keep the NPU bytecode of DISPATCH_OP at the file offset in its options"
        )
    elif opaque and custom_operators:
        raise UnsupportedError(
            f"cannot keep the {len(opaque):,} bytes that are appended to the model at their file offset, "
            f"which the operator {quote_name(custom_operators[0].name)} may refer to"
        )
    else:
        data += opaque
    return _append_archive(data, archive) if archive else data


def _split_trailer(trailer: Trailer) -> tuple[bytes, ZipFile | None]:
    """Return the opaque bytes, empty if they are only padding, and the zip archive that follows them."""
    import zipfile

    data = bytes(trailer.data)
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except zipfile.BadZipFile, OSError, ValueError, RuntimeError, OverflowError:
        return data, None
    start = min((entry.header_offset for entry in archive.infolist()), default=archive.start_dir)
    return data[:start] if any(data[:start]) else b"", archive


def _append_archive(data: bytes, archive: ZipFile) -> bytes:
    """Rewrite the archive after `data`, since its directory holds file offsets."""
    import zipfile

    from circlet.zip_archive import ZIP_ERRORS, read_entry

    entries = archive.infolist()
    total_size = sum(entry.file_size for entry in entries)
    get_current_limits().check("unpacked_bytes", total_size, "the size of the associated files")
    output = io.BytesIO(data)
    output.seek(0, io.SEEK_END)
    try:
        with zipfile.ZipFile(output, "w") as rewritten:
            for entry in entries:
                rewritten.writestr(
                    zipfile.ZipInfo(entry.filename, entry.date_time), read_entry(archive, entry)
                )
    except ZIP_ERRORS as error:
        raise ModelError(f"cannot read the associated files: {error}") from None
    return output.getvalue()
