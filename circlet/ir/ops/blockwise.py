"""The matrix product with blockwise-quantized weights."""

import numpy as np

from circlet.errors import ModelError
from circlet.ir.primitive import Array, HasType, Primitive, TensorType
from circlet.records import record

BLOCK_SIZE_MULTIPLE = 8
_MAX_STRIP_ELEMENTS = 1 << 20


@record()
class BlockwiseMatmul(Primitive):
    """(x[M, K], zero_points[M or 1, 1], weights[N, K], scales[N, B]) -> float32[M, N], for B blocks along K.

    Each block of (x - zero_points) * weights is summed as integers, and multiplied by its scale, and by
    input_scales[M, B] if that operand follows. The order of the sum over the blocks is unspecified.
    x - zero_points is in -255..255. The weights and their scales are constants.
    """

    block_size: int

    def infer_type(
        self,
        x: HasType,
        zero_points: HasType,
        weights: HasType,
        scales: HasType,
        input_scales: HasType | None = None,
    ) -> TensorType:
        (row_count, depth), (unit_count, block_count) = x.shape, scales.shape
        is_valid = (
            self.block_size % BLOCK_SIZE_MULTIPLE == 0
            and depth == block_count * self.block_size
            and weights.shape == (unit_count, depth)
            and zero_points.shape in ((1, 1), (row_count, 1))
            and (input_scales is None or input_scales.shape == (row_count, block_count))
        )
        if not is_valid:
            raise ModelError(
                f"input.shape={list(x.shape)}, weights.shape={list(weights.shape)} and "
                f"scales.shape={list(scales.shape)} are incompatible with block_size={self.block_size}"
            )
        return (row_count, unit_count), np.dtype(np.float32)

    def evaluate(
        self, x: Array, zero_points: Array, weights: Array, scales: Array, input_scales: Array | None = None
    ) -> Array:
        (row_count, _), (unit_count, block_count) = x.shape, scales.shape
        # BLAS is exact on integers if every partial sum is representable in the mantissa.
        is_exact_in_float32 = 255 * self.block_size << 8 * weights.itemsize - 1 < 1 << 24
        dtype = np.float32 if is_exact_in_float32 else np.float64
        blocks = (
            (x.astype(dtype) - zero_points).reshape(row_count, block_count, self.block_size).swapaxes(0, 1)
        )
        result = np.empty((row_count, unit_count), np.float32)
        strip_size = max(_MAX_STRIP_ELEMENTS // max(block_count * max(row_count, self.block_size), 1), 1)
        for start in range(0, unit_count, strip_size):
            units = slice(start, start + strip_size)
            strip = weights[units].astype(dtype).reshape(len(weights[units]), block_count, self.block_size)
            terms = (blocks @ strip.transpose(1, 2, 0)).astype(np.float32, copy=False) * scales[units].T[
                :, None
            ]
            if input_scales is not None:
                terms *= input_scales.T[..., None]
            result[:, units] = terms.sum(0, np.float64)
        return result
