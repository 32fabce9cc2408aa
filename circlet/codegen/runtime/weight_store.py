"""The packed weights of one interpreter. All its programs share each distinct constant."""

import hashlib
import math
from collections.abc import Callable, Mapping
from weakref import WeakValueDictionary

import numpy as np

from circlet.codegen.abi import align_size, allocate_aligned
from circlet.codegen.compiled_program import Slot
from circlet.codegen.runtime.heap import trim_heap
from circlet.ir import Array, Bitcast
from circlet.ir.derivation import ConstantSource, Derivation, evaluate_constant, get_memory_owner
from circlet.ir.ops.data_movement import VIEWS
from circlet.limits import get_current_limits

_MIN_UNCOPIED_BYTES = 1 << 20  # a constant this large that needs no packing is read where it is
_MIN_LARGE_BYTES = 64 << 10
_CHUNK_BYTES = 4 << 20


class ConstantDigests:
    """Identifies constants by their contents, or by how they are derived from others."""

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self._digests: dict[int, tuple[ConstantSource, bytes]] = {}  # by id

    def _hash_array(self, array: Array) -> bytes:
        digest = hashlib.sha256(f"{array.dtype.type} {array.shape}".encode())
        if array.dtype.hasobject:
            digest.update(repr(array.tolist()).encode())
        elif array.size:
            # The order of the axes in memory avoids a copy of a transposed array.
            axes = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
            digest.update(str(axes).encode())
            contents = np.ascontiguousarray(array.transpose(axes)).reshape(-1).view(np.uint8).data
            for start in range(0, len(contents), _CHUNK_BYTES):
                if start:
                    self._store.release_model_pages()
                digest.update(contents[start : start + _CHUNK_BYTES])
        return digest.digest()

    def _compute_digest(self, source: ConstantSource) -> bytes:
        if isinstance(source, Derivation):
            operand_digests = b"".join(map(self.get_digest, source.operands))
            return hashlib.sha256(repr(source.primitive).encode() + operand_digests).digest()
        if source.flags.writeable or source.nbytes < _MIN_LARGE_BYTES or not _is_model_data(source):
            return self._hash_array(source)
        known_digests = self._store.model_data_digests
        location = source.ctypes.data, source.shape, source.strides, source.dtype
        if location not in known_digests:
            known_digests[location] = source, self._hash_array(source)
            self._store.release_model_pages()
        return known_digests[location][1]

    def get_digest(self, source: ConstantSource) -> bytes:
        if id(source) not in self._digests:
            self._digests[id(source)] = source, self._compute_digest(source)
        return self._digests[id(source)][1]

    def identify_slots(self, slots: Mapping[int, Slot]) -> dict[int, Slot]:
        """Return `slots`, with a digest in each constant slot."""
        self._store.release_model_pages()  # which planning has read
        return {
            index: slot
            if slot.contents is None or slot.digest
            else slot._replace(digest=self.get_digest(slot.contents))
            for index, slot in slots.items()
        }


def _is_model_data(array: Array) -> bool:
    """Return whether `array` is a view of foreign memory, so that a reference to it keeps no copy alive."""
    return get_memory_owner(array).base is not None


def _is_view(source: ConstantSource) -> bool:
    if not isinstance(source, Derivation):
        return True
    return isinstance(source.primitive, (*VIEWS, Bitcast)) and _is_view(source.operands[0])


def _find_existing_array(source: ConstantSource, byte_count: int) -> Array | None:
    if byte_count < _MIN_UNCOPIED_BYTES or not _is_view(source):
        return None
    array = evaluate_constant(source)
    return array if array.flags.c_contiguous else None


def write_constant(source: ConstantSource, destination: Array) -> None:
    """Evaluate `source` into the bytes of `destination`."""
    contents = evaluate_constant(source)
    destination[: contents.nbytes].view(contents.dtype).reshape(contents.shape)[...] = contents


class WeightStore:
    def __init__(self) -> None:
        self._arrays: WeakValueDictionary[bytes, Array] = WeakValueDictionary()  # by digest
        self.model_data_digests: dict[object, tuple[Array, bytes]] = {}  # by memory location
        # Removes the pages of the model's file that have been read from the resident set.
        self.release_model_pages: Callable[[], None] = lambda: None

    def create_digests(self) -> ConstantDigests:
        return ConstantDigests(self)

    def _write_constants(self, constants: list[tuple[ConstantSource, Array]]) -> None:
        """Write the largest first, so that their temporary arrays are freed before the rest is resident."""
        trimmed_size = math.inf if sum(memory.size for _, memory in constants) >= _CHUNK_BYTES else 0
        for source, memory in sorted(constants, key=lambda item: -item[1].size):
            if 2 * memory.size < trimmed_size and trimmed_size >= _MIN_LARGE_BYTES:
                trim_heap()
                trimmed_size = memory.size
            write_constant(source, memory)
            if memory.size >= _MIN_LARGE_BYTES:
                self.release_model_pages()
        self.release_model_pages()

    def load_constants(self, slots: Mapping[int, Slot]) -> dict[int, Array]:
        """Return the memory of each constant slot. New constants are packed together, in the order of use."""
        slots = self.create_digests().identify_slots(slots)
        arrays: dict[bytes, Array] = {}
        missing: dict[bytes, tuple[ConstantSource, int]] = {}
        for kind, byte_count, source, digest in slots.values():
            if source is None or digest in arrays or digest in missing:
                continue
            if kind == "object":
                arrays[digest] = evaluate_constant(source)
            elif (array := self._arrays.get(digest)) is not None or (
                array := _find_existing_array(source, byte_count)
            ) is not None:
                arrays[digest] = array
            else:
                missing[digest] = source, byte_count
        total_bytes = sum(align_size(byte_count) for _, byte_count in missing.values())
        get_current_limits().check("arena_bytes", total_bytes, "the size of the packed weights")
        memory = allocate_aligned(total_bytes)
        for digest, (_, byte_count) in missing.items():
            arrays[digest], memory = memory[:byte_count], memory[align_size(byte_count) :]
        self._write_constants([(source, arrays[digest]) for digest, (source, _) in missing.items()])
        self._arrays.update(arrays)
        return {index: arrays[slot.digest] for index, slot in slots.items() if slot.contents is not None}
