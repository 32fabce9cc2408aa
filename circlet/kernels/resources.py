"""Resource variables and hash tables. The interpreter stores them, and `GraphContext` accesses them."""

import numpy as np

from circlet.errors import RunError
from circlet.ir import Array, Value, call_host, constant
from circlet.kernels.common.checks import require_shape
from circlet.kernels.control_flow import get_graph_context, read_scalar
from circlet.kernels.node import Node
from circlet.kernels.registry import ConstantOperand, kernel

_HANDLE_TYPES = {"resource", "int32"}


@kernel("VAR_HANDLE", dtypes=_HANDLE_TYPES, keyed_on=None)
def var_handle(op: Node) -> Value:
    handle = get_graph_context(op).get_variable_handle(op.options.container, op.options.shared_name)
    return constant(handle, np.int32)


@kernel("READ_VARIABLE", dtypes=_HANDLE_TYPES)
def read_variable(op: Node, handle: ConstantOperand) -> Value:
    return get_graph_context(op).read_variable(read_scalar(op, handle, "handle"))


@kernel("ASSIGN_VARIABLE", dtypes=_HANDLE_TYPES)
def assign_variable(op: Node, handle: ConstantOperand, value: Value) -> list[Value]:
    get_graph_context(op).assign_variable(read_scalar(op, handle, "handle"), value)
    return []


def _require_table_types(op: Node, key_type: str, value_type: str) -> None:
    op.require(
        {key_type, value_type} == {"int64", "string"},
        f"hash table maps {key_type} to {value_type}: expected int64 to string, or string to int64",
    )


@kernel("HASHTABLE", dtypes={"resource"}, keyed_on=None)
def hashtable(op: Node) -> Value:
    _require_table_types(op, op.options.key_dtype, op.options.value_dtype)
    return constant([op.options.table_id], np.int32)


@kernel("HASHTABLE_IMPORT", dtypes={"resource"}, host=True)
def hashtable_import(op: Node, handle: ConstantOperand, keys: Value, values: Value) -> list[Value]:
    _require_table_types(op, op.get_input(1).type, op.get_input(2).type)
    require_shape(op, values, keys.shape, "values")
    get_graph_context(op).import_table(read_scalar(op, handle, "handle"), keys, values)
    return []


@kernel("HASHTABLE_FIND", dtypes={"resource"}, host=True)
def hashtable_find(op: Node, handle: ConstantOperand, keys: Value, default: Value) -> list[Value]:
    _require_table_types(op, op.get_input(1).type, op.get_input(2).type)
    op.require(default.size, "default_value is empty")
    get_table = get_graph_context(op).make_table_getter(read_scalar(op, handle, "handle"))

    def look_up_keys(keys: Array, default: Array) -> Array:
        table, default_value = get_table(), default.item(0)
        if table is None:
            raise RunError("the hash table has not been imported")
        if table and isinstance(next(iter(table.values())), bytes) != isinstance(default_value, bytes):
            raise RunError("the key type differs from that of the imported hash table")
        values = [table.get(key, default_value) for key in keys.reshape(-1).tolist()]
        return np.array(values, default.dtype).reshape(keys.shape)

    return call_host(look_up_keys, [keys, default], [(keys.shape, default.dtype)], pure=False)


@kernel("HASHTABLE_SIZE", dtypes={"resource"}, host=True)
def hashtable_size(op: Node, handle: ConstantOperand) -> list[Value]:
    get_table = get_graph_context(op).make_table_getter(read_scalar(op, handle, "handle"))
    return call_host(lambda: np.array([len(get_table() or ())]), [], [((1,), np.int64)], pure=False)
