"""Converts decoded images to a channel mode and resizes them, with bounded temporary memory."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from circlet.ir import Array

if TYPE_CHECKING:
    from PIL.Image import Image

type Size = tuple[int, int]  # (width, height)
type Box = tuple[int, int, int, int]  # (left, top, right, bottom)

_STRIP_PIXELS = 1 << 21
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601, as in Pillow's convert("L")


def resize_8_bit_image(image: Image, mode: str, size: Size) -> Array:
    """Return `image` in `mode` and `size`, as uint8 [height, width, channels]."""
    from PIL import Image

    has_alpha = image.has_transparency_data
    # An alpha channel that is zero everywhere is unused: compositing would leave a blank image.
    is_alpha_unused = "A" in image.getbands() and image.getchannel("A").getbbox() is None

    def read_planes(box: Box) -> list[Image.Image]:
        strip = image if box[3] - box[1] == image.height else image.crop(box)
        if mode == "RGBA":  # Pillow resizes RGBA premultiplied, which discards the color under zero alpha
            return list(strip.convert(mode).split())
        if has_alpha and not is_alpha_unused:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        return [strip if strip.mode == mode else strip.convert(mode)]

    return _resize_planes(read_planes, image.size, size)


def resize_high_depth_pixels(pixels: Array, mode: str, size: Size, maximum: int) -> Array:
    """Return `pixels` in `mode` and `size`, as float64. `maximum` is the value of white and of opaque."""
    from PIL import Image

    has_alpha = pixels.shape[-1] in (2, 4)
    needs_compositing = has_alpha and mode != "RGBA" and pixels[..., -1].any()

    def read_planes(box: Box) -> list[Image.Image]:
        strip = pixels[box[1] : box[3]].astype(np.float32)
        color = strip[..., :-1] if has_alpha else strip
        alpha = strip[..., -1:] if has_alpha else np.full_like(strip[..., :1], maximum)
        if needs_compositing:
            color = maximum + (color - maximum) * (alpha / maximum)
        planes = list(np.moveaxis(color, -1, 0))
        if mode == "L" and len(planes) == 3:
            planes = [(color @ _LUMA_WEIGHTS).astype(np.float32)]
        elif mode != "L" and len(planes) == 1:
            planes *= 3
        if mode == "RGBA":
            planes.append(alpha[..., 0])
        return [Image.fromarray(plane) for plane in planes]

    return _resize_planes(read_planes, (pixels.shape[1], pixels.shape[0]), size).astype(np.float64)


def _resize_planes(read_planes: Callable[[Box], list[Image]], source_size: Size, size: Size) -> Array:
    """Resize bilinearly, converting a large image in horizontal strips so that it is never copied in full.

    Pillow resamples rows and then columns, so narrowing each strip first gives the same pixels.
    """
    from PIL import Image

    width, height = source_size
    strip_height = math.ceil(_STRIP_PIXELS / width)
    if height <= strip_height:
        planes = read_planes((0, 0, width, height))
    else:
        planes, narrow_width = [], min(width, size[0])
        for top in range(0, height, strip_height):
            strips = read_planes((0, top, width, min(top + strip_height, height)))
            planes = planes or [Image.new(strip.mode, (narrow_width, height)) for strip in strips]
            for plane, strip in zip(planes, strips, strict=True):
                plane.paste(strip.resize((narrow_width, strip.height), Image.Resampling.BILINEAR), (0, top))
    return np.dstack([np.asarray(plane.resize(size, Image.Resampling.BILINEAR)) for plane in planes])
