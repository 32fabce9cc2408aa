"""Structure-aware model mutation: most mutants are well-formed flatbuffers with invalid contents."""

import copy
import math
import struct

import numpy as np

from circlet.schema.flatbuffer import Flatbuffer, Table, serialize_flatbuffer
from circlet.schema.model_source import read_model_bytes
from circlet.schema.table_layouts import get_table_layouts

INTEGERS = (0, 1, -1, 2, -2, 3, 4, 5, 7, 8, 16, 31, 32, 33, 64, 127, 128, 255, 256, -128, -129, 32767, 65536)
EXTREME_INTEGERS = (2**31 - 1, -(2**31), 2**30, 2**32 - 1, 2**63 - 1, -(2**63))
FLOATS = (0.0, -0.0, -1.0, 1.0, 0.5, 1e-45, 1e-30, 1e-9, 1e9, 1e30, 3e38, math.inf, -math.inf, math.nan)
STRINGS = ("", "\0", "\x1b[2J", "../x", "<b>", "\u202e", "t0", "x" * 300)
FORMAT_CODE_BY_TENSOR_TYPE = {0: "f", 2: "i", 3: "B", 4: "q", 7: "h", 9: "b"}


class TableNode(dict):
    """A flatbuffer table as a mutable dict that `serialize_flatbuffer` accepts, with the table's layout."""

    def __init__(self, table):
        self.name, self.fields = table.name, table.fields
        for field in table.fields:
            self[field] = _convert_to_tree(table[field]) if table.get_field_offset(field) else None

    def iter_children(self):
        for value in self.values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, TableNode):
                    yield item

    def walk(self):
        yield self
        for child in self.iter_children():
            yield from child.walk()


def _convert_to_tree(value):
    if isinstance(value, Table):
        return TableNode(value)
    return [_convert_to_tree(item) for item in value] if isinstance(value, tuple) else value


def parse_model_tree(model):
    """Return the root TableNode of a model, and the table layouts of its format."""
    model_bytes, format = read_model_bytes(model)
    layouts = get_table_layouts(format)
    return TableNode(Flatbuffer(model_bytes, layouts).read_root_table()), layouts


def mutate_model(model, rng):
    """Return a mutated copy of `model`. `rng` is a `random.Random`."""
    if rng.random() < 0.08:
        return mutate_bytes(model, rng)
    root, layouts = parse_model_tree(model)
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        mutation = rng.choices(list(MUTATION_WEIGHTS), MUTATION_WEIGHTS.values())[0]
        mutation(root, rng)
    return serialize_flatbuffer(root, layouts)


def mutate_inputs(inputs, rng):
    """Return copies of `inputs`, some with one unusual value, such as an invalid index, zero or NaN."""
    inputs = [np.array(array) for array in inputs]
    for array in inputs:
        if array.size and array.dtype.char in "bBhilqf" and rng.random() < 0.15:
            index = rng.randrange(array.size)
            array.flat[index] = mutate_number(array.dtype.char, array.flat[index].item(), rng)
    return inputs


def mutate_bytes(model, rng):
    """Truncate the file, or overwrite a few aligned integers."""
    if rng.random() < 0.2:
        return model[: rng.randrange(len(model))]
    data = bytearray(model)
    for _ in range(rng.choice((1, 2, 8))):
        format_code = rng.choice("BHI")
        item_size = struct.calcsize(format_code)
        offset = rng.randrange(len(data) // item_size) * item_size
        struct.pack_into(format_code, data, offset, mutate_number(format_code, data[offset], rng))
    return bytes(data)


def mutate_number(format_code, original, rng):
    """Return a replacement for `original`, of the `struct` type `format_code`."""
    if format_code == "?":
        return not original
    if format_code == "f":
        with np.errstate(all="ignore"):
            return float(np.float32(rng.choice((rng.choice(FLOATS), original * 2.0 ** rng.randint(-24, 24)))))
    nearby_values = (original + 1, original - 1, original * 2, -original, rng.randrange(24))
    value = rng.choice(rng.choices((nearby_values, INTEGERS, EXTREME_INTEGERS), (5, 4, 2))[0])
    return int(np.array(value % 2**64, np.uint64).astype(format_code))


def mutate_field(node, field, rng):
    _, field_type, default = node.fields[field]
    original = node[field]
    if len(field_type) == 1:
        if field.endswith("_type") and node.get(field.removesuffix("_type")):
            node[field.removesuffix("_type")] = None  # a union's value is invalid under another tag
        node[field] = mutate_number(field_type, default if original is None else original, rng)
    elif field_type == "string":
        node[field] = rng.choice(STRINGS)
    elif field_type == "[B]":
        node[field] = bytes(mutate_vector(list(original or b""), "B", rng))
    elif field_type[0] == "[":
        node[field] = mutate_vector(list(original or ()), field_type[1:-1], rng)
    else:
        node[field] = None


def mutate_vector(items, element_type, rng):
    is_number = len(element_type) == 1
    if not items:
        return [mutate_number(element_type, 0, rng)] if is_number else items
    index, other_index = rng.randrange(len(items)), rng.randrange(len(items))
    match rng.randrange(12 if is_number else 5):
        case 0:
            del items[index]
        case 1:
            items.insert(index, copy.copy(items[other_index]))
        case 2:
            items[index], items[other_index] = items[other_index], items[index]
        case 3:
            del items[index:]
        case 4:
            items[index] = copy.copy(items[other_index])
        case _:
            items[index] = mutate_number(element_type, items[index], rng)
    return items


def choose_table(root, rng, predicate):
    nodes = [node for node in root.walk() if node.fields and predicate(node)]
    return rng.choice(nodes) if nodes else None


def create_field_mutation(suffix, *fields):
    """Return a mutation of one of `fields` (by default any field) in a table whose name ends in `suffix`."""

    def mutate_table(root, rng):
        if node := choose_table(root, rng, lambda node: node.name.endswith(suffix)):
            mutate_field(node, rng.choice(fields or list(node.fields)), rng)
        else:
            mutate_shape(root, rng)

    return mutate_table


def get_nonempty_buffer(root, tensor):
    buffers, index = root["buffers"] or (), tensor["buffer"] or 0
    return buffers[index] if index < len(buffers) and buffers[index]["data"] else None


def mutate_shape(root, rng):
    """Also resize the buffer and the scales, so that the mutant passes validation and reaches the kernels."""
    tensor = choose_table(root, rng, lambda node: node.name == "Tensor")
    if tensor is None:
        return
    old_shape = tensor["shape"] or []
    tensor["shape"] = new_shape = [
        max(size, ~size) for size in mutate_vector(list(old_shape), "i", rng)
    ]  # non-negative
    buffer = get_nonempty_buffer(root, tensor)
    if buffer and math.prod(old_shape) > 0:
        size = len(buffer["data"]) * math.prod(new_shape) // math.prod(old_shape)
        if 0 <= size < 1 << 18:
            buffer["data"] = np.resize(np.frombuffer(buffer["data"], np.uint8), size).tobytes()
    quantization = tensor["quantization"]
    if quantization and len(quantization["scale"] or ()) > 1:
        axis = quantization["quantized_dimension"] or 0
        if 0 <= axis < len(new_shape) and 0 < new_shape[axis] < 1024:
            for field in ("scale", "zero_point"):
                quantization[field] = ((quantization[field] or [0]) * new_shape[axis])[: new_shape[axis]]


def mutate_constant(root, rng):
    """Mutate one element. Small constants are preferred, since they hold axes, sizes and indices."""
    tensors = [node for node in root.walk() if node.name == "Tensor" and get_nonempty_buffer(root, node)]
    if not tensors:
        return mutate_shape(root, rng)
    tensor = rng.choices(tensors, [len(get_nonempty_buffer(root, node)["data"]) ** -0.5 for node in tensors])[
        0
    ]
    buffer = get_nonempty_buffer(root, tensor)
    format_code = FORMAT_CODE_BY_TENSOR_TYPE.get(tensor["type"] or 0, "B")
    data, item_size = bytearray(buffer["data"]), struct.calcsize(format_code)
    if len(data) >= item_size:
        offset = rng.randrange(len(data) // item_size) * item_size
        struct.pack_into(
            format_code,
            data,
            offset,
            mutate_number(format_code, *struct.unpack_from(format_code, data, offset), rng),
        )
        buffer["data"] = bytes(data)


def mutate_tensor_types(root, rng):
    """Replace one type in every tensor, so that the operands of an operator still agree in type."""
    tensors = [node for node in root.walk() if node.name == "Tensor"]
    old_type, new_type = rng.choice(tensors)["type"] if tensors else None, rng.randrange(23)
    for tensor in tensors:
        if tensor["type"] == old_type:
            tensor["type"] = new_type


def mutate_opcode(root, rng):
    if opcode := choose_table(root, rng, lambda node: node.name == "OperatorCode"):
        opcode["builtin_code"] = rng.randrange(-9, 210)
        opcode["deprecated_builtin_code"] = min(opcode["builtin_code"], 127)


MUTATION_WEIGHTS = {
    create_field_mutation(""): 3,
    create_field_mutation("Options"): 4,
    create_field_mutation("Operator", "inputs", "inputs", "outputs", "custom_options", "intermediates"): 2,
    create_field_mutation(
        "Tensor", "type", "type", "quantization", "is_variable", "buffer", "shape_signature"
    ): 2,
    create_field_mutation("QuantizationParameters", "scale", "scale", "zero_point", "quantized_dimension"): 3,
    create_field_mutation("SubGraph", "inputs", "outputs", "operators"): 1,
    mutate_shape: 5,
    mutate_constant: 3,
    mutate_tensor_types: 1,
    mutate_opcode: 1,
}
