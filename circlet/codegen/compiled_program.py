"""A planned program as plain data: all that the runtime needs besides the kernels' machine code."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from circlet.codegen.abi import BufferKind
from circlet.ir import Array, DType, HostCallback, Shape
from circlet.ir.derivation import ConstantSource
from circlet.records import record

type FaultMessages = dict[tuple[int, int], str]  # by instruction index and node index
type SizeEvaluator = Callable[[int], int]


class Slot(NamedTuple):
    """The memory behind one base pointer of a call frame."""

    kind: BufferKind
    nbytes: int
    contents: ConstantSource | None = None  # of a constant
    digest: bytes = b""  # that identifies `contents`, if it has been computed


class SlotView(NamedTuple):
    """The location of an array that Python accesses. In an "object" slot it is the slot's whole array."""

    shape: Shape
    dtype: DType
    slot: int
    offset: int
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def bind(self, evaluate: SizeEvaluator) -> SlotView:
        shape, strides = tuple(map(evaluate, self.shape)), tuple(map(evaluate, self.strides))
        return SlotView(shape, self.dtype, self.slot, evaluate(self.offset), strides)


class HostInvocation(NamedTuple):
    callback: HostCallback
    source_location: str
    operands: list[SlotView]
    results: list[SlotView]

    def bind(self, evaluate: SizeEvaluator) -> HostInvocation:
        operands, results = (
            [view.bind(evaluate) for view in views] for views in (self.operands, self.results)
        )
        callback = replace(self.callback, result_types=tuple((view.shape, view.dtype) for view in results))
        return HostInvocation(callback, self.source_location, operands, results)


class SymbolicWords(NamedTuple):
    """The words of the bytecode that depend on symbols."""

    sizes: list[int]  # the distinct values
    word_indices: Array
    size_indices: Array


@record()
class CompiledProgram:
    """Its sizes may be symbolic, until it is bound."""

    bytecode: Array
    symbolic_words: SymbolicWords
    cycle_word_indices: Array  # of each instruction's `InstructionField.CYCLES`
    arena_bytes: int
    scratch_bytes: int  # for each thread
    slots: dict[int, Slot]  # from FIRST_SEPARATE_SLOT on
    inputs: list[SlotView]
    outputs: list[SlotView]
    state: list[SlotView]
    in_place_pairs: tuple[tuple[int, int], ...]  # (input, output) indices that may be one array
    # For each trailing entry of `state` that bounds a cache's magnitude: the cache's parameter and result
    # index.
    bounded_caches: tuple[tuple[int, int], ...]
    host_calls: dict[int, HostInvocation]  # by instruction index
    fault_messages: FaultMessages

    def drop_constant_sources(self) -> CompiledProgram:
        """Return the program without its references to unpacked weights."""
        return replace(
            self, slots={index: Slot(slot.kind, slot.nbytes) for index, slot in self.slots.items()}
        )

    def bind(self, evaluate: SizeEvaluator) -> CompiledProgram:
        """Return the program for one value of each symbol. The sizes of its slots stay symbolic."""
        bytecode, (sizes, word_indices, size_indices) = self.bytecode.copy(), self.symbolic_words
        bytecode[word_indices] = np.array(list(map(evaluate, sizes)), np.int64)[size_indices]
        return replace(
            self,
            bytecode=bytecode,
            arena_bytes=evaluate(self.arena_bytes),
            scratch_bytes=evaluate(self.scratch_bytes),
            inputs=[view.bind(evaluate) for view in self.inputs],
            outputs=[view.bind(evaluate) for view in self.outputs],
            host_calls={index: call.bind(evaluate) for index, call in self.host_calls.items()},
        )
