"""The kernel registry, keyed by operator name and tensor type.

A kernel is `def name(op: Node, <one parameter per input>) -> Value | Sequence[Value]`. The annotation of a
parameter determines the argument:

    Value            the operand as an IR value
    ConstantOperand  the operand's contents as an array, for operands that determine shapes; if it is
                     computed, the interpreter runs the model up to it and specializes the remainder
    SizeOperand      the same, for a kernel that accepts symbolic sizes in an object array
    ... | None       the operand is optional (use the default None)
    *rest: Value     a variable number of operands
"""

import inspect
import typing
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated

from circlet.errors import ModelError
from circlet.ir import Array, Value
from circlet.kernels.node import Node
from circlet.records import record
from circlet.schema.model import Tensor

ConstantOperand = Annotated[Array, "constant"]
SizeOperand = Annotated[Array, "sizes"]

type KernelFunction = Callable[..., Value | Sequence[Value]]


@record()
class _Parameter:
    is_constant: bool
    is_size: bool
    is_optional: bool


@record(eq=False)
class Kernel:
    function: KernelFunction
    dtypes: frozenset[str]
    host: bool = False  # runs as a NumPy function on either engine

    @cached_property
    def _parameters(self) -> tuple[list[_Parameter], _Parameter | None]:
        """The positional parameters after `op`, and the variadic parameter if there is one."""
        positional, variadic = [], None
        for parameter in list(inspect.signature(self.function, eval_str=True).parameters.values())[1:]:
            annotations = (parameter.annotation, *typing.get_args(parameter.annotation))
            parsed = _Parameter(
                is_constant=ConstantOperand in annotations,
                is_size=SizeOperand in annotations,
                is_optional=type(None) in annotations,
            )
            if parameter.kind is parameter.VAR_POSITIONAL:
                variadic = parsed
            elif parameter.kind is not parameter.KEYWORD_ONLY:
                positional.append(parsed)
        return positional, variadic

    def __call__(self, op: Node, operands: Sequence[Value | None]) -> list[Value]:
        positional, variadic = self._parameters
        padded_operands = [*operands, *[None] * (len(positional) - len(operands))]
        arguments: list[Value | Array | None] = []
        for index, operand in enumerate(padded_operands):
            parameter = positional[index] if index < len(positional) else variadic
            if parameter is None:
                op.require(operand is None, f"expected at most {len(positional)} inputs, got {len(operands)}")
            elif operand is None:
                op.require(parameter.is_optional, f"input {index} is missing")
                arguments.append(None)
            elif parameter.is_size:
                arguments.append(op.context.get_sizes(operand))
            else:
                arguments.append(op.context.get_constant_value(operand) if parameter.is_constant else operand)
        results = self.function(op, *arguments)
        return [results] if isinstance(results, Value) else list(results)


@dataclass
class RegistryEntry:
    """The kernels of one operator, by tensor type."""

    keyed_on: int | None  # the index of the input whose type selects the kernel; None for the first output
    kernels: dict[str, Kernel] = field(default_factory=dict)

    def get_dispatch_type(self, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> str:
        """Return the type name that selects the kernel for these tensors."""
        if "any" in self.kernels:
            return "any"
        tensors, index = (outputs, 0) if self.keyed_on is None else (inputs, self.keyed_on)
        tensor = tensors[index] if index < len(tensors) else None
        if tensor is None:
            raise ModelError(f"{'output' if self.keyed_on is None else 'input'} {index} is missing")
        return tensor.type


REGISTRY: dict[str, RegistryEntry] = {}


def kernel[Function: KernelFunction](
    *operators: str, dtypes: Collection[str], keyed_on: int | None = 0, host: bool = False
) -> Callable[[Function], Function]:
    """Register the decorated function for `operators` whose input `keyed_on` has a type in `dtypes`."""

    def register_function(function: Function) -> Function:
        new_kernel = Kernel(function, frozenset(dtypes), host)
        for operator in operators:
            entry = REGISTRY.setdefault(operator, RegistryEntry(keyed_on))
            if entry.keyed_on != keyed_on or new_kernel.dtypes & entry.kernels.keys():
                raise ValueError(f"{function}: keyed_on or dtypes conflict with another kernel of {operator}")
            entry.kernels.update(dict.fromkeys(dtypes, new_kernel))
        return function

    return register_function
