"""Buffers, and strided views of them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from circlet.codegen.abi import WORD_BYTES, BufferKind, is_native_dtype
from circlet.codegen.analysis.affine_index import AffineIndex, compute_dense_strides
from circlet.ir import DType, Primitive, Shape, Value
from circlet.ir.derivation import ConstantSource, Derivation
from circlet.ir.symbolic import get_upper_bound, is_same_size
from circlet.records import record


@record(eq=False)
class Buffer:
    """A block of memory. The memory planner gives it an address."""

    kind: BufferKind
    nbytes: int
    contents: ConstantSource | None = None  # of a constant


@record()
class StridedView:
    """The location of each element of a tensor, in bytes."""

    buffer: Buffer
    offset: int
    strides: tuple[int, ...]

    def translate(self, origin: Sequence[int]) -> StridedView:
        """Return the view whose first element is this view's element at `origin`."""
        distance = sum(index * stride for index, stride in zip(origin, self.strides, strict=True))
        return replace(self, offset=self.offset + distance)

    def is_dense(self, value: Value) -> bool:
        """Return whether this view stores `value` in row-major order. The stride of a unit axis is unused."""
        strides = zip(value.shape, self.strides, make_dense_view(self.buffer, value).strides, strict=True)
        return all(is_same_size(size, 1) or stride == dense_stride for size, stride, dense_stride in strides)

    def compute_address(self, index: AffineIndex, shape: Shape) -> AffineIndex | None:
        """Convert an index into a tensor of `shape` in this view to a byte address, if that is affine."""
        return index.apply_strides(shape, self.strides, self.offset)

    def reindex(self, index: AffineIndex, shape: Shape, new_rank: int) -> StridedView | None:
        """Return the view that `index`, over `new_rank` loop axes, takes of this view of `shape`."""
        address = self.compute_address(index, shape)
        if address is None:
            return None
        return StridedView(self.buffer, address.offset, address.get_loop_strides(new_rank))


def make_dense_view(buffer: Buffer, value: Value) -> StridedView:
    return StridedView(buffer, 0, compute_dense_strides(value.shape, value.dtype.itemsize))


def create_tensor_buffer(shape: Shape, dtype: DType, kind: BufferKind = "arena") -> StridedView:
    """Return a dense view of a new buffer. A dtype without native support gets an "object" buffer."""
    byte_count = get_upper_bound(math.prod(shape) * dtype.itemsize)
    buffer = Buffer(kind if is_native_dtype(dtype) else "object", byte_count)
    return StridedView(buffer, 0, compute_dense_strides(shape, dtype.itemsize))


def create_constant_view(value: Value) -> StridedView:
    kind: BufferKind = "weights" if is_native_dtype(value.dtype) else "object"
    return make_dense_view(Buffer(kind, value.nbytes, value.constant_source), value)


def create_packed_buffer(packing: Primitive, *constants: Value) -> Buffer:
    """Return a buffer that holds `packing(*constants)`, which is evaluated when the program is linked."""
    shape, dtype = packing.infer_type(*constants)
    contents = Derivation(packing, tuple(item.constant_source for item in constants), dtype)
    return Buffer("weights", math.prod(shape) * dtype.itemsize, contents)


def create_loop_index() -> Buffer:
    return Buffer("loop_index", WORD_BYTES)
