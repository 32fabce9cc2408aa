"""Selects the built-in kernel for an operator."""

from collections.abc import Sequence
from functools import cache

from circlet.codegen.locking import COMPILER_LOCK
from circlet.diagnostics import quote_name
from circlet.errors import UnsupportedError
from circlet.kernels import Kernel
from circlet.kernels.registry import RegistryEntry
from circlet.schema import Operator, Tensor
from circlet.schema.versions import get_latest_version

CUSTOM_PREFIX = "CUSTOM:"  # a custom operator's name is this prefix and its custom code

# Custom operators that contain a subgraph compiled for an accelerator.
_ACCELERATORS = {
    "ethos-u": "Arm Ethos-U NPU",
    "edgetpu-custom-op": "Edge TPU",
    "NeutronGraph": "NXP Neutron NPU",
    "DISPATCH_OP": "LiteRT NPU",
}
# Options that no reference kernel implements, with the only value that circlet accepts.
_FIXED_OPTIONS = {
    "GRU": {"fused_activation_function": "NONE", "return_sequences": False, "time_major": False},
}


@cache
def load_registry() -> dict[str, RegistryEntry]:
    with COMPILER_LOCK:
        from circlet.kernels.builtin import REGISTRY

    return REGISTRY


def get_custom_code(operator: Operator) -> str | None:
    """Return the operator's custom code, or None for a built-in operator."""
    return operator.name.removeprefix(CUSTOM_PREFIX) if operator.name.startswith(CUSTOM_PREFIX) else None


def get_input_tensors(operator: Operator, tensors: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """Return the operator's input tensors, with None for each omitted optional input."""
    return tuple(None if index < 0 else tensors[index] for index in operator.inputs)


def find_kernel(operator: Operator, tensors: Sequence[Tensor]) -> Kernel:
    """Return the kernel for `operator` and the types of its tensors.

    If there is none, raise an UnsupportedError whose message is a noun phrase, such as "TANH on bool".
    """
    entry = load_registry().get(operator.name)
    if entry is None:
        raise UnsupportedError(_format_unknown_operator(operator))
    _check_version_and_options(operator)
    output_tensors = [tensors[index] for index in operator.outputs]
    tensor_type = entry.get_dispatch_type(get_input_tensors(operator, tensors), output_tensors)
    if tensor_type not in entry.kernels:
        raise UnsupportedError(f"{operator.name} on {tensor_type}")
    return entry.kernels[tensor_type]


def _format_unknown_operator(operator: Operator) -> str:
    code = get_custom_code(operator)
    if code is None:
        return operator.name
    kind = "TensorFlow (Flex)" if code.startswith("Flex") else _ACCELERATORS.get(code, "custom")
    return f"the {kind} operator {quote_name(code)}"


def _check_version_and_options(operator: Operator) -> None:
    name, options = operator.name, operator.options
    if operator.version > (latest_version := get_latest_version(name)):
        raise UnsupportedError(f"version {operator.version} of {name} (the latest known is {latest_version})")
    for option, expected in _FIXED_OPTIONS.get(name, {}).items():
        if options.get(option, expected) != expected:
            raise UnsupportedError(f"{name} with {option}={options[option]}")
    if options.get("quant_spec"):
        from circlet.kernels.quantization.quant_spec import parse_quant_spec

        parse_quant_spec(options.quant_spec)
