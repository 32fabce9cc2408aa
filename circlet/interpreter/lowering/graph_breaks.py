"""Graph breaks: exceptions that end a program at an operator that depends on run-time data.

An operator's context raises them, and the lowering of its subgraph catches them.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from circlet.errors import CircletError
from circlet.interpreter.state import State
from circlet.ir import Array, Value


class RuntimeContext(Protocol):
    """The services of the current invocation, for the code that runs at a graph break."""

    def run_subgraph(
        self, subgraph_index: int, inputs: Sequence[Array], *, use_numpy_engine: bool = False
    ) -> list[Array]: ...

    def lock_and_snapshot(self, updated_names: Iterable[str] | None = None) -> State:
        """Return the state, locked and ready to be modified. See `Transaction`."""


type BreakHandler = Callable[..., Sequence[Array]]  # (RuntimeContext, *operands) -> the operator's outputs


class GraphBreak(Exception):
    """The operator cannot be lowered into the current program."""


class ConstantOperandRequired(GraphBreak):
    """The kernel needs the contents of an operand that is computed at run time."""


class DynamicShapeBreak(GraphBreak):
    """`handler` computes the operator's outputs from `operands`. Their shapes are unknown until it runs."""

    def __init__(
        self, handler: BreakHandler, operands: Sequence[Value], wrap_as: type[CircletError] | None = None
    ) -> None:
        self.handler = handler
        self.operands = operands
        self.wrap_as = wrap_as  # as for `operator_error_context`
