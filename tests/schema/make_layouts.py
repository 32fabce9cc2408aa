"""Write circlet/schema/layouts.json from the generated bindings of LiteRT and circle-schema.

Importing either set of bindings takes longer than reading a whole model, and their accessors are not
bounds-checked, so circlet extracts only each field's slot, type and default, and the enums.
After upgrading either package, run `python -m tests.schema.make_layouts`.
"""

import json
import re
from importlib.util import find_spec
from pathlib import Path

LAYOUTS_PATH = Path(__file__).parents[2] / "circlet/schema/layouts.json"

STRUCT_CODES = {
    "Bool": "?",
    "Int8": "b",
    "Uint8": "B",
    "Uint16": "H",
    "Int32": "i",
    "Uint32": "I",
    "Int64": "q",
    "Uint64": "Q",
    "Float32": "f",
}
CIRCLE_TO_TFLITE_FIELD_NAMES = {"adjoint_lhs": "adj_x", "adjoint_rhs": "adj_y"}


def convert_field_name(name):
    name = re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()
    return CIRCLE_TO_TFLITE_FIELD_NAMES.get(name, name)


def parse_accessor(accessor):
    """Return a field's kind and default, from the source code of its accessor method."""
    if table := re.search(r"obj = (\w+)\(\)", accessor):
        kind = table[1]
    elif ".Union(" in accessor:
        kind = "union"
    elif ".String(" in accessor:
        kind = "string"
    else:
        kind = STRUCT_CODES[re.search(r"Get\(flatbuffers.number_types.(\w+)Flags", accessor)[1]]
    if ".Vector(" in accessor:
        return f"[{kind}]", None
    default = re.findall(r"return (\S+)", accessor)[-1]
    return kind, json.loads(default.lower().replace("none", "null"))


def parse_bindings(source):
    tables, enums = {}, {}
    for name, body in re.findall(r"^class (\w+)\(object\):\n((?:(?: .*)?\n)+)", source, re.MULTILINE):
        if "__slots__" in body:
            tables[name] = {}
            for method in body.split("    def ")[1:]:
                field = method.partition("(")[0]
                offset = re.search(r"_tab.Offset\((\d+)\)", method)
                if offset and not field[1:].endswith(("AsNumpy", "Length", "IsNone")):
                    tables[name][convert_field_name(field)] = [
                        int(offset[1]) // 2 - 2,
                        *parse_accessor(method),
                    ]
        elif "def " not in body:
            enums[name] = {key: int(value) for key, value in re.findall(r"(\w+) = (-?\d+)", body)}
    return {"tables": tables, "enums": enums}


def read_package_sources(package, pattern):
    directory = Path(find_spec(package).origin).parent
    return "\n".join(path.read_text() for path in sorted(directory.glob(pattern)))


def generate_layouts():
    """Return TFLite's definitions, and those of circle that differ from them."""
    tflite = parse_bindings(read_package_sources("ai_edge_litert", "schema_py_generated.py"))
    circle = parse_bindings(read_package_sources("circle_schema", "v0_10/circle/*.py"))
    circle["tables"]["SubGraph"]["data_format"] = [5, "b", 0]  # removed in 0.7, but older files have it
    circle_overrides = {
        section: {name: entry for name, entry in entries.items() if entry != tflite[section].get(name)}
        for section, entries in circle.items()
    }
    return {"tflite": tflite, "circle": circle_overrides}


def format_json(value, depth=3):
    """Format nested dicts with one line for each entry down to `depth`, so that diffs are readable."""
    if depth == 0:
        return json.dumps(value, separators=(",", ":"))
    lines = (f'"{key}": {format_json(item, depth - 1)}' for key, item in sorted(value.items()))
    return "{\n" + ",\n".join(lines) + "\n}"


if __name__ == "__main__":
    LAYOUTS_PATH.write_text(format_json(generate_layouts()) + "\n")
