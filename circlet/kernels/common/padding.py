"""SAME and VALID padding for convolutions and pooling."""

from collections.abc import Sequence

from circlet.errors import ModelError
from circlet.ir import Padding, Value
from circlet.ir.ops.reduction import Pair
from circlet.ir.symbolic import get_maximum


def compute_axis_padding(mode: str, size: int, kernel_size: int, stride: int, dilation: int = 1) -> Pair:
    """Return the (before, after) padding of one axis. An odd SAME total puts the extra element after."""
    if mode not in ("SAME", "VALID") or min(kernel_size, stride, dilation) < 1:
        raise ModelError(
            f"padding={mode}, kernel size={kernel_size}, stride={stride}, dilation={dilation}: "
            "expected SAME or VALID padding and positive sizes"
        )
    window_size = (kernel_size - 1) * dilation + 1
    if mode == "VALID" or window_size == 1 or not size:
        return 0, 0
    # The last window starts less than one stride from the end, so only a smaller window can fall short of it.
    overhang = (size - 1) // stride * stride + window_size - size
    total = overhang if window_size >= stride else get_maximum(overhang, 0)
    return total // 2, total - total // 2


def check_valid_window(mode: str, size: int, kernel_size: int, stride: int, dilation: int = 1) -> None:
    """Reject the VALID convolution windows that LiteRT rejects.

    LiteRT rejects an empty axis and a negative output size. Its division truncates toward zero, so a window
    that exceeds the input by less than two strides produces an empty output. For pooling, every oversized
    window does.
    """
    window_size = (kernel_size - 1) * dilation + 1
    if mode == "VALID" and (size == 0 or window_size - size >= 2 * stride):
        raise ModelError(f"VALID window of dilated size {window_size} exceeds the input dimension {size}")


def compute_image_padding(
    mode: str, x: Value, kernel_size: Sequence[int], stride: Pair, dilation: Pair = (1, 1)
) -> Padding:
    """Return the padding of the height and width axes of an NHWC value."""
    if x.rank != 4:
        raise ModelError(f"input.shape={list(x.shape)}: expected rank 4")
    height_padding, width_padding = (
        compute_axis_padding(mode, x.shape[1 + axis], kernel_size[axis], stride[axis], dilation[axis])
        for axis in (0, 1)
    )
    return height_padding, width_padding
