"""Reads and writes flatbuffer tables by field name. Every read is bounds-checked."""

import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from circlet.errors import ModelError
from circlet.schema.table_layouts import FILE_IDENTIFIERS, TableLayouts

_SCALAR_STRUCTS = {code: struct.Struct("<" + code) for code in "?bBHiIqQf"}
_UOFFSET_BYTES = 4  # also the size of a vector's length prefix
BUFFER_ALIGNMENT = 16


class Flatbuffer:
    """An untrusted flatbuffer. An `offset` parameter counts from the start of `data`."""

    def __init__(self, data: memoryview, layouts: TableLayouts) -> None:
        self.data = data
        self.layouts = layouts
        # Many offsets can refer to one object, so a small file can describe an exponentially large tree.
        self._decode_budget = 4 * len(data) + (1 << 20)
        self.read_end = 0  # the offset after the last byte that has been read
        self.unknown_fields: dict[str, None] = {}  # an ordered set of the fields that `layouts` lacks
        self._vtables: dict[tuple[str, int], dict[str, int]] = {}  # by table name and offset

    def read_vtable(self, table_name: str, table_offset: int) -> dict[str, int]:
        """Return the offset, relative to the table, of each field that the table stores."""
        # A vtable is an array of uint16: its own size in bytes, the table's size, then one offset per slot.
        vtable_offset = table_offset - self.read_scalar("i", table_offset)
        if (vtable := self._vtables.get((table_name, vtable_offset))) is not None:
            self.charge_decoded_bytes(2 * len(vtable))
            return vtable
        slot_count = self.read_scalar("H", vtable_offset) // 2 - 2
        if slot_count < 0:
            raise ModelError(f"the file is corrupt: expected a {table_name} table at byte {table_offset:,}")
        offsets = self.read_scalars("H", vtable_offset + 4, slot_count)
        known_count = self.layouts.slot_counts[table_name]
        if slot_count > known_count and any(offsets[known_count:]):
            slot = next(slot for slot in range(known_count, slot_count) if offsets[slot])
            self.unknown_fields[f"the unknown field {slot} of {table_name}"] = None
        fields = self.layouts.tables[table_name].items()
        vtable = {
            field: offsets[slot] for field, (slot, _, _) in fields if slot < slot_count and offsets[slot]
        }
        self._vtables[table_name, vtable_offset] = vtable
        return vtable

    def read_root_table(self) -> Table:
        return Table(self, "Model", self.resolve_offset(0))

    def view_range(self, offset: int, byte_count: int) -> memoryview:
        self._check_bounds(offset, byte_count)
        return self.data[offset : offset + byte_count]

    def read_scalar(self, code: str, offset: int) -> Any:
        """Read one number. `code` is a format character of the `struct` module."""
        scalar_struct = _SCALAR_STRUCTS[code]
        if not 0 <= offset <= self.read_end - scalar_struct.size:
            self._check_bounds(offset, scalar_struct.size)
        return scalar_struct.unpack_from(self.data, offset)[0]

    def read_scalars(self, code: str, offset: int, count: int) -> tuple[Any, ...]:
        byte_count = count * _SCALAR_STRUCTS[code].size
        self._check_bounds(offset, byte_count)
        self.charge_decoded_bytes(byte_count)
        return struct.unpack_from(f"<{count}{code}", self.data, offset)

    def resolve_offset(self, offset: int) -> int:
        """Return the offset that the relative offset stored at `offset` refers to."""
        return offset + self.read_scalar("I", offset)

    def view_vector(self, offset: int, item_size: int = 1) -> memoryview:
        """Return a view of the elements of the vector at `offset`."""
        return self.view_range(offset + _UOFFSET_BYTES, self.read_scalar("I", offset) * item_size)

    def charge_decoded_bytes(self, byte_count: int) -> None:
        """Charge decoded or copied bytes to a budget that keeps the work linear in the file size."""
        self._decode_budget -= byte_count
        if self._decode_budget < 0:
            raise ModelError("the file is corrupt: too many of its offsets refer to the same bytes")

    def _check_bounds(self, offset: int, byte_count: int) -> None:
        if offset < 0:
            raise ModelError(f"the file is corrupt: it refers to the negative offset {offset:,}")
        if offset + byte_count > self.read_end:
            if offset + byte_count > len(self.data):
                raise ModelError(
                    f"the file is truncated or corrupt: it has {len(self.data):,} bytes "
                    f"but points to byte {offset + byte_count:,}"
                )
            self.read_end = offset + byte_count


class Table:
    """A flatbuffer table. `table[field]` is a number, a str, bytes, a tuple, or a Table or None."""

    __slots__ = ("_file", "_offset", "_vtable", "fields", "name")

    def __init__(self, file: Flatbuffer, name: str, offset: int) -> None:
        self.name = name
        self.fields = file.layouts.tables[name]
        self._file = file
        self._offset = offset
        self._vtable = file.read_vtable(name, offset)

    def get_field_offset(self, field: str) -> int:
        """Return the file offset of `field`, or 0 if it is absent."""
        return self._offset + self._vtable[field] if field in self._vtable else 0

    def __getitem__(self, field: str) -> Any:
        _, kind, default = self.fields[field]
        if field not in self._vtable:
            return get_default_value(kind, default)
        file, offset = self._file, self._offset + self._vtable[field]
        if kind in _SCALAR_STRUCTS:
            return file.read_scalar(kind, offset)
        offset = file.resolve_offset(offset)
        if kind in ("string", "[B]"):
            data = file.view_vector(offset)
            file.charge_decoded_bytes(len(data))
            return str(data, "utf-8", "replace") if kind == "string" else bytes(data)
        if kind == "union":
            tag = self[field + "_type"]
            member = file.layouts.get_union_member(field, tag)
            if tag and not member:
                file.unknown_fields[f"the unknown type {tag} of {self.name}.{field}"] = None
            return Table(file, member, offset) if member else None
        if kind[0] != "[":
            return Table(file, kind, offset)
        item_kind, start, count = kind[1:-1], offset + _UOFFSET_BYTES, file.read_scalar("I", offset)
        if item_kind in _SCALAR_STRUCTS:
            return file.read_scalars(item_kind, start, count)
        return tuple(
            Table(file, item_kind, start + _UOFFSET_BYTES * index + relative_offset)
            for index, relative_offset in enumerate(file.read_scalars("I", start, count))
        )

    def read_present_fields(self, fields: Iterable[str]) -> dict[str, Any]:
        """Return the values of those `fields` that the table stores."""
        return {field: self[field] for field in fields if field in self._vtable}

    def view_vector(self, field: str, item_size: int = 1) -> memoryview:
        """Return the bytes of a vector without copying them. An absent vector is empty."""
        offset = self.get_field_offset(field)
        if not offset:
            return memoryview(b"")
        return self._file.view_vector(self._file.resolve_offset(offset), item_size)

    def count_tables(self, field: str) -> int:
        """Return the length of a vector of tables, without reading them."""
        return len(self.view_vector(field, _UOFFSET_BYTES)) // _UOFFSET_BYTES

    def read_array(self, field: str) -> NDArray[Any]:
        """Copy a vector of numbers into a read-only, aligned array."""
        _, kind, _ = self.fields[field]
        dtype = np.dtype("<" + kind[1:-1])
        data = self.view_vector(field, dtype.itemsize)
        self._file.charge_decoded_bytes(len(data))
        return np.frombuffer(bytes(data), dtype)


def get_default_value(kind: str, schema_default: Any) -> Any:
    """Return the value of an absent field. Vectors and strings are empty."""
    if kind[0] == "[":
        return b"" if kind == "[B]" else ()
    return "" if kind == "string" else schema_default


def serialize_flatbuffer(root: Mapping[str, Any], layouts: TableLayouts, capacity: int = 1024) -> bytes:
    """Serialize a Model table, represented as nested dicts and lists. A field that is None is omitted."""
    import flatbuffers

    builder = flatbuffers.Builder(capacity)
    number_types = flatbuffers.number_types
    scalar_types = {
        "?": number_types.BoolFlags,
        "b": number_types.Int8Flags,
        "B": number_types.Uint8Flags,
        "f": number_types.Float32Flags,
        "i": number_types.Int32Flags,
        "I": number_types.Uint32Flags,
        "q": number_types.Int64Flags,
        "Q": number_types.Uint64Flags,
    }

    def write_table(name: str, values: Mapping[str, Any]) -> int:
        fields = layouts.tables[name]
        present_values = {field: value for field, value in values.items() if value is not None}
        child_offsets = {}  # the builder cannot nest objects, so children are written first
        for field, value in present_values.items():
            kind: str | None = fields[field][1]
            if kind == "union":
                kind = layouts.get_union_member(field, values[field + "_type"])
            if kind and kind not in scalar_types:
                child_offsets[field] = write_object(kind, value)
        builder.StartObject(layouts.slot_counts[name])
        for field, value in present_values.items():
            slot, kind, default = fields[field]
            if field in child_offsets:
                builder.PrependUOffsetTRelativeSlot(slot, child_offsets[field], 0)
            elif kind in scalar_types:
                builder.PrependSlot(scalar_types[kind], slot, scalar_types[kind].py_type(value), default)
        return builder.EndObject()

    def write_object(kind: str, value: Any) -> int:
        """Write a string, a table or a vector, and return its offset."""
        if kind == "string":
            return builder.CreateString(value)
        if kind[0] != "[":
            return write_table(kind, value)
        item_kind = kind[1:-1]
        if item_kind == "B":
            builder.Prep(BUFFER_ALIGNMENT, len(value))
            return builder.CreateByteVector(bytes(value))
        if item_kind in _SCALAR_STRUCTS:
            return builder.CreateNumpyVector(np.array(value, "<" + item_kind).reshape(-1))
        table_offsets = [write_table(item_kind, item) for item in value]
        builder.StartVector(_UOFFSET_BYTES, len(table_offsets), _UOFFSET_BYTES)
        for offset in reversed(table_offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    builder.Finish(write_table("Model", root), FILE_IDENTIFIERS[layouts.format])
    return bytes(builder.Output())
