"""The tables and enums of both schemas, from `layouts.json`, which tests/schema/make_layouts.py generates."""

import json
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

from circlet.errors import UnsupportedError
from circlet.records import record

Format = Literal["tflite", "circle"]

# (vtable slot, kind, default). A kind is a `struct` code, "string", "union", a table's name, or "[kind]".
type Field = tuple[int, str, Any]

FILE_IDENTIFIERS: dict[Format, bytes] = {"tflite": b"TFL3", "circle": b"CIR0"}

# The int8 field `deprecated_builtin_code` has this value if the opcode needs the int32 field.
PLACEHOLDER_FOR_GREATER_OP_CODES = 127

_UNION_TYPES = {
    "details": "QuantizationDetails",
    "array_segments": "SparseIndexVector",
    "array_indices": "SparseIndexVector",
    "builtin_options": "BuiltinOptions",
    "builtin_options2": "BuiltinOptions2",
}


@record(eq=False)
class TableLayouts:
    format: Format
    tables: dict[str, dict[str, Field]]
    enum_values: dict[str, dict[str, int]]  # enum type -> member name -> value
    enum_names: dict[str, dict[int, str]]  # enum type -> value -> member name

    @cached_property
    def slot_counts(self) -> dict[str, int]:
        """The number of vtable slots that each table defines, including those of deprecated fields."""
        return {
            name: 1 + max((slot for slot, _, _ in fields.values()), default=-1)
            for name, fields in self.tables.items()
        }

    def get_union_member(self, field: str, tag: int) -> str | None:
        """Return the name of the table that `tag` selects in the union `field`, or None."""
        return self.enum_names[_UNION_TYPES[field]].get(tag) if tag else None

    def get_union_tag(self, field: str, table: str) -> int | None:
        return self.enum_values[_UNION_TYPES[field]].get(table)

    def decode_enum(self, enum_type: str, value: int, field: str) -> str:
        """Return the member name of `value`; tensor types are in lower case. `field` is for errors."""
        name = self.enum_names[enum_type].get(value)
        if name is None:
            raise UnsupportedError(f"unknown {field} {value}: the file is corrupt or uses a newer schema")
        return name.lower() if enum_type == "TensorType" else name

    def encode_enum(self, enum_type: str, name: str, field: str) -> int:
        """Return the value of the member `name`. This is the inverse of `decode_enum`."""
        value = self.enum_values[enum_type].get(name.upper() if enum_type == "TensorType" else name)
        if value is None:
            raise UnsupportedError(f"{field}={name} cannot be represented in .{self.format}")
        return value


@cache
def get_table_layouts(format: Format) -> TableLayouts:
    layouts = json.loads(Path(__file__).with_name("layouts.json").read_bytes())
    tables = layouts["tflite"]["tables"] | layouts[format]["tables"]
    enum_values = layouts["tflite"]["enums"] | layouts[format]["enums"]
    names = {
        enum_type: {value: name for name, value in members.items()}
        for enum_type, members in enum_values.items()
    }
    return TableLayouts(format, tables, enum_values, names)


def list_operator_names(format: Format = "circle") -> tuple[str, ...]:
    """Return the builtin operators of `format`. Those of circle are a superset of TFLite's."""
    return tuple(get_table_layouts(format).enum_values["BuiltinOperator"])
