"""The profile of a model, and its totals. The field names are the keys of `circlet bench --json`."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from circlet.errors import InputError
from circlet.ir import Shape

type Grouping = Literal["operator", "type", "shape"]

# A source location has one match for each level of inlining. The name of a custom operator is quoted.
_OPERATOR_TYPE = re.compile(r"""operator \d+ \((\w+|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")\)""")


@dataclass(frozen=True)
class Totals:
    """The time and the work of one or more kernels, in one call of the model."""

    seconds: float
    macs: int
    bytes: int  # of the tensors and weights that they access
    peak: float  # multiply-accumulates per second of the instructions that they use

    @property
    def gmacs(self) -> float:
        return self.macs / max(self.seconds, 1e-12) / 1e9

    @property
    def seconds_at_peak(self) -> float:
        return self.macs / self.peak if self.macs else 0

    @property
    def share_of_peak(self) -> float:
        return self.seconds_at_peak / max(self.seconds, 1e-12)


@dataclass(frozen=True)
class KernelTiming(Totals):
    operators: tuple[str, ...]  # those fused into the kernel, with the main operator first
    kind: str
    shape: Shape
    tile: Shape

    @property
    def operator(self) -> str:
        """The main operator. Only a copy of a tensor that no operator computes or reads has none."""
        return self.operators[0] if self.operators else "(no operator)"

    @property
    def operator_type(self) -> str:
        return [self.operator, *_OPERATOR_TYPE.findall(self.operator)][-1]


@dataclass(frozen=True)
class GroupTiming(Totals):
    name: str
    kernel_count: int


_GROUP_NAMES: dict[Grouping, Callable[[KernelTiming], str]] = {
    "operator": lambda kernel: kernel.operator,
    "type": lambda kernel: kernel.operator_type,
    "shape": lambda kernel: (
        " ".join(filter(None, (kernel.operator_type, kernel.kind, "x".join(map(str, kernel.shape)))))
        + (f", {kernel.macs:,} MACs" if kernel.macs else "")
    ),
}


def _sum_kernels(name: str, kernels: list[KernelTiming]) -> GroupTiming:
    macs = sum(kernel.macs for kernel in kernels)
    return GroupTiming(
        seconds=sum(kernel.seconds for kernel in kernels),
        macs=macs,
        bytes=sum(kernel.bytes for kernel in kernels),
        peak=macs / sum(kernel.seconds_at_peak for kernel in kernels) if macs else 0,
        name=name,
        kernel_count=len(kernels),
    )


@dataclass(frozen=True)
class Profile:
    target: str
    steps: list[KernelTiming]
    arena_bytes: int  # of the largest program
    live_bytes: int  # the peak total size of the live arena buffers
    weight_bytes: int

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.steps)

    @property
    def share_of_peak(self) -> float:
        """The time that the multiplies would take at this core's peak rate, over the measured time."""
        return _sum_kernels("", self.steps).share_of_peak

    def group_by(self, grouping: Grouping) -> list[GroupTiming]:
        """Total the kernels by main "operator", by its "type", or by type and "shape", slowest first."""
        if grouping not in _GROUP_NAMES:
            raise InputError(f"grouping={grouping!r}: expected one of {', '.join(_GROUP_NAMES)}")
        groups = defaultdict(list)
        for kernel in self.steps:
            groups[_GROUP_NAMES[grouping](kernel)].append(kernel)
        totals = (_sum_kernels(name, kernels) for name, kernels in groups.items())
        return sorted(totals, key=lambda group: -group.seconds)
