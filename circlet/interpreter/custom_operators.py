"""Adapts a caller's Python function to the operands, options and results of a custom operator."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any

import numpy as np

from circlet.errors import RunError
from circlet.ir import Array, DType
from circlet.kernels import Node

type CustomFunction = Callable[..., Any]


def make_read_only_view(array: Array) -> Array:
    """Return a view of `array` that is safe to pass to a caller's function."""
    view = array.view()
    view.flags.writeable = False
    return view


def bind_custom_function(function: CustomFunction, node: Node) -> Callable[..., list[Array]]:
    """Bind the operator's options to `function` as keywords, and check its results.

    The returned function takes only the operands that are present. `function` gets None for the others.
    """
    presence_flags = [tensor is not None for tensor in node.inputs]
    output_dtypes = [tensor.dtype for tensor in node.outputs]
    options = _select_options(function, node)

    def call_function(*arrays: Array) -> list[Array]:
        views = map(make_read_only_view, arrays)
        results = function(*(next(views) if is_present else None for is_present in presence_flags), **options)
        if not isinstance(results, tuple | list):
            results = [] if results is None else [results]
        if len(results) != len(output_dtypes):
            raise RunError(f"the custom function must return {len(output_dtypes)} arrays, not {len(results)}")
        return [_coerce_result(result, dtype) for result, dtype in zip(results, output_dtypes, strict=True)]

    return call_function


def _select_options(function: CustomFunction, node: Node) -> dict[str, Any]:
    """Return the options that `function` has keywords for. Converters add some, like "T", that few use."""
    if isinstance(function, np.ufunc):
        return {}
    # An annotation may name a type that is imported only for type checkers, so none is evaluated.
    parameters = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
    kinds = {name: parameter.kind for name, parameter in parameters.items()}
    positional_names = [
        name for name, kind in kinds.items() if kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
    ]
    operand_names = positional_names[: len(node.inputs)]
    keywords = {name for name, kind in kinds.items() if kind is not inspect.Parameter.VAR_POSITIONAL}
    keywords.difference_update(operand_names)
    if "raw_options" in keywords:
        return {"raw_options": node.operator.custom_options}
    if inspect.Parameter.VAR_KEYWORD in kinds.values():
        return {name: value for name, value in node.custom_options.items() if name not in operand_names}
    return {name: node.custom_options[name] for name in keywords if name in node.custom_options}


def _coerce_result(result: Any, dtype: DType) -> Array:
    """Return a copy of `result` with `dtype`. Only a conversion between float types is implicit."""
    array = np.asarray(result)
    if array.dtype != dtype and not array.dtype.kind == dtype.kind == "f":
        raise RunError(f"the custom function must return {dtype}, not {array.dtype}")
    return np.array(array, dtype)
