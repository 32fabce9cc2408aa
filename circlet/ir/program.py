"""A program, and the interface through which an engine executes one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

from circlet.ir.primitive import Array, TensorType
from circlet.ir.traversal import topological_sort
from circlet.ir.value import Value
from circlet.records import record


@record(eq=False)
class Program:
    """A graph of values with designated inputs, outputs and state."""

    inputs: tuple[Value, ...]  # placeholders
    outputs: tuple[Value, ...]
    state: tuple[tuple[Value, Value], ...] = ()  # a placeholder, and its value for the next call

    @property
    def parameters(self) -> list[Value]:
        """The placeholders of the inputs, then those of the state."""
        return [*self.inputs, *(before for before, _ in self.state)]

    @property
    def results(self) -> list[Value]:
        """The outputs, then the updated state."""
        return [*self.outputs, *(after for _, after in self.state)]

    @cached_property
    def values(self) -> list[Value]:
        """Every value that a result depends on, in topological order."""
        return topological_sort(self.results)

    def replace_results(self, results: Sequence[Value]) -> Program:
        """Return a program with the same parameters that computes `results`."""
        output_count = len(self.outputs)
        state = zip((before for before, _ in self.state), results[output_count:], strict=True)
        return replace(self, outputs=tuple(results[:output_count]), state=tuple(state))


type FastCall = Callable[[tuple[Array, ...], tuple[Any, ...], list[Array]], bool]


class Executable(Protocol):
    """A program that an engine has prepared. Any number of threads may call it concurrently."""

    output_types: Sequence[TensorType]
    in_place_pairs: Sequence[tuple[int, int]]  # (input, output) indices that may be the same array

    def __call__(
        self, inputs: Sequence[Array], state: tuple[Array, ...] = (), outputs: list[Array] | None = None, /
    ) -> list[Array]:
        """Run the program into `outputs`, which are C-contiguous, or by default into new arrays.

        The caller has checked each array's shape and dtype. Inputs may be strided. The state arrays are
        C-contiguous, and are updated in place only if the call succeeds.
        """

    @property
    def try_fast_call(self) -> FastCall:
        """`try_fast_call(state, inputs, outputs)` runs the program on unchecked inputs, with less overhead.

        It overwrites `outputs`, or fills the list if it is empty. It returns False, without running
        anything, if the arguments need checking or conversion.
        """


def reject_fast_call(*arguments: object) -> bool:
    """The `FastCall` of an executable that has no fast path."""
    return False
