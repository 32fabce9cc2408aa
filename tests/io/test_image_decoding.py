"""Decoding of frames, bit depths and alpha channels."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.cli.support import run_cli_expecting_error
from tests.io.support import run_model, save_identity_model
from tests.support import Q, make_random_array

PIXELS_16_BIT = make_random_array((5, 6, 4), "uint16")
FULL_RANGE = "--range=0,65535"


@pytest.mark.parametrize("suffix", ["gif", "tiff", "png", "webp"])
def test_each_frame_is_a_sample(suffix):
    first, *others = (Image.new("L", (5, 5), value) for value in (10, 20, 30))
    first.save(f"x.{suffix}", save_all=True, append_images=others, lossless=True)
    assert run_model(save_identity_model((1, 5, 5, 1), "uint8"), f"x.{suffix}")[:, 0, 0, 0].tolist() == [
        10,
        20,
        30,
    ]
    assert "3 frames" in run_cli_expecting_error(
        "saliency", save_identity_model((1, 5, 5, 1)), f"x.{suffix}", "--range=0,1", "-omap.png"
    )


def test_mpo_preview_frame_is_not_a_sample():
    Image.new("RGB", (8, 8)).save("x.jpg", "MPO", save_all=True, append_images=[Image.new("RGB", (4, 4))])
    assert len(run_model(save_identity_model((1, 5, 5, 3), "uint8"), "x.jpg")) == 1


def encode_png(pixels):
    """Encode 16 bits per channel, with the Sub filter."""
    height, width, channel_count = pixels.shape
    rows = np.diff(pixels.astype(">u2").view(np.uint8), axis=1, prepend=np.uint8(0)).reshape(height, -1)
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channel_count])
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(np.insert(rows, 0, 1, axis=1).tobytes()), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def encode_tiff(pixels, byte_order, is_compressed):
    height, width, channel_count = pixels.shape
    data = pixels.astype(f"{byte_order}u2").tobytes()
    data = zlib.compress(data) if is_compressed else data
    tags = {
        256: width,
        257: height,
        258: 16,
        259: 8 if is_compressed else 1,
        262: 2,
        273: 200,
        277: channel_count,
        278: height,
        279: len(data),
    }
    entries = b"".join(struct.pack(f"{byte_order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(f"{byte_order}HIH", 42, 8, len(tags))
    return (header + entries).ljust(200, b"\0") + data


RGB_16_BIT = np.ascontiguousarray(PIXELS_16_BIT[..., :3])
FILES_16_BIT = {
    "gray.png": (encode_png(PIXELS_16_BIT[..., :1].copy()), PIXELS_16_BIT[..., :1]),
    "gray_alpha.png": (encode_png(PIXELS_16_BIT[..., :2].copy()), PIXELS_16_BIT[..., [0, 0, 0, 1]]),
    "rgb.png": (encode_png(RGB_16_BIT), RGB_16_BIT),
    "rgba.png": (encode_png(PIXELS_16_BIT), PIXELS_16_BIT),
    "little.tif": (encode_tiff(RGB_16_BIT, "<", False), RGB_16_BIT),
    "big.tif": (encode_tiff(RGB_16_BIT, ">", False), RGB_16_BIT),
    "deflate.tif": (encode_tiff(RGB_16_BIT, ">", True), RGB_16_BIT),
    "binary.ppm": (b"P6 6 5 65535\n" + RGB_16_BIT.astype(">u2").tobytes(), RGB_16_BIT),
    "plain.ppm": (b"P3 6 5 65535\n" + " ".join(map(str, RGB_16_BIT.flat)).encode(), RGB_16_BIT),
}


@pytest.mark.parametrize("name", FILES_16_BIT)
def test_16_bit_image_keeps_low_bits(name):
    data, expected = FILES_16_BIT[name]
    Path(name).write_bytes(data)
    shape = (1, *expected.shape)
    np.testing.assert_allclose(
        run_model(save_identity_model(shape), name, FULL_RANGE)[0], expected, rtol=1e-6
    )
    quantized = run_model(save_identity_model(shape, "int16", Q(2.0, 0)), name, FULL_RANGE)[0]
    assert np.abs(2 * quantized.astype(int) - expected).max() <= 1
    np.testing.assert_array_equal(
        run_model(save_identity_model(shape, "uint8"), name)[0], np.rint(expected / 257)
    )


def test_16_bit_image_is_resized_and_rotated_at_full_depth():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS_16_BIT[..., 0])).save("x.png", exif=exif)
    expected = Image.fromarray(np.float32(PIXELS_16_BIT[..., 0])).resize((9, 7), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(
        run_model(save_identity_model((1, 7, 9)), "x.png", FULL_RANGE)[0], expected, rtol=1e-6
    )


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_32_bit_image_requires_numbers_real(dtype):
    Image.fromarray(PIXELS_16_BIT[..., 0].astype(dtype)).save("x.tif")
    model = save_identity_model((1, 5, 6))
    assert "--numbers real" in run_cli_expecting_error("run", model, "x.tif", "--range=0,1")
    np.testing.assert_array_equal(run_model(model, "x.tif", "--numbers=real")[0], PIXELS_16_BIT[..., 0])


@pytest.mark.parametrize("channel_count", [3, 4])
def test_resizing_preserves_color_under_zero_alpha(channel_count):
    Image.new("RGBA", (9, 9), (10, 20, 30, 0)).save("x.png")
    pixels = run_model(save_identity_model((1, 5, 5, channel_count), "uint8"), "x.png")
    assert (pixels == [10, 20, 30, 0][:channel_count]).all()


def test_resizing_in_strips_matches_pillow(monkeypatch):
    image = Image.fromarray(make_random_array((50, 40, 3), "uint8"))
    image.save("x.png")
    monkeypatch.setattr("circlet.io.readers.image_resizing._STRIP_PIXELS", 300)
    for width, height in ((9, 7), (64, 20), (40, 50)):
        pixels = run_model(save_identity_model((1, height, width, 3), "uint8"), "x.png")
        np.testing.assert_array_equal(pixels[0], image.resize((width, height), Image.Resampling.BILINEAR))
