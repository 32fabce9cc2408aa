import numpy as np
import pytest
from PIL import Image

from circlet import InputError
from circlet.io.inputs.options import InputOptions
from circlet.io.metadata import TensorMetadata
from tests.io.support import open_file_samples
from tests.support import Q, make_random_array

PIXELS = make_random_array((6, 8, 3), "uint8")
NHWC = (1, 6, 8, 3)


@pytest.fixture
def preprocess_image(tmp_path):
    """Return a function that saves an image and returns the resulting input array."""

    def preprocess(image, shape=NHWC, tensor_type="uint8", *quantization, save_options=None, **options):
        image = image if isinstance(image, Image.Image) else Image.fromarray(image)
        image.save(tmp_path / "x.png", **save_options or {})
        [sample] = open_file_samples(tmp_path / "x.png", shape, tensor_type, *quantization, **options)
        return sample.load_arrays()[0]

    return preprocess


def test_pixels_span_the_range_of_an_8_bit_type(preprocess_image):
    assert (preprocess_image(PIXELS)[0] == PIXELS).all()
    assert (preprocess_image(PIXELS, NHWC, "int8", Q(0.02, 5))[0] == PIXELS.astype(int) - 128).all()


def test_image_is_converted_to_input_layout_and_channel_order(preprocess_image):
    assert (preprocess_image(PIXELS, (1, 3, 6, 8))[0] == PIXELS.transpose(2, 0, 1)).all()
    assert (preprocess_image(PIXELS, bgr=True)[0] == PIXELS[..., ::-1]).all()
    assert (preprocess_image(PIXELS[..., 0], (1, 6, 8))[0] == PIXELS[..., 0]).all()
    assert preprocess_image(PIXELS, (1, -1, -1, 3)).shape == NHWC
    with pytest.raises(InputError, match="--layout"):
        preprocess_image(PIXELS, (1, 3, 3, 3))
    with pytest.raises(InputError, match="image shape"):
        preprocess_image(PIXELS, (1, 144))


def test_image_is_resized_bilinearly(preprocess_image):
    expected = Image.fromarray(PIXELS).resize((5, 7), Image.Resampling.BILINEAR)
    assert (preprocess_image(PIXELS, (1, 7, 5, 3))[0] == np.asarray(expected)).all()


def test_exif_orientation_is_applied(preprocess_image):
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate 90 degrees clockwise
    assert (preprocess_image(np.rot90(PIXELS), save_options={"exif": exif})[0] == PIXELS).all()


def test_gray_palette_alpha_and_16_bit_images_are_converted_to_input_mode(preprocess_image):
    gray = PIXELS[..., 0]
    assert (preprocess_image(gray)[0] == gray[..., None]).all()
    assert (preprocess_image(gray.astype(np.uint16) * 257)[0] == gray[..., None]).all()
    assert (preprocess_image(Image.fromarray(PIXELS).quantize(64))[0] == PIXELS).all()
    is_opaque = gray > 127
    with_alpha = np.dstack([PIXELS, is_opaque * np.uint8(255)])
    assert (preprocess_image(with_alpha)[0] == np.where(is_opaque[..., None], PIXELS, 255)).all()
    assert (preprocess_image(with_alpha, (1, 6, 8, 4))[0] == with_alpha).all()


def test_float_input_requires_normalization_from_options_or_metadata(preprocess_image):
    with pytest.raises(InputError, match="--range"):
        preprocess_image(PIXELS, NHWC, "float32")
    mean, std = (10.0, 20.0, 30.0), (2.0, 4.0, 8.0)
    expected, metadata = (PIXELS - np.array(mean)) / std, TensorMetadata(normalization=(mean, std))
    assert (preprocess_image(PIXELS, NHWC, "float32", metadata=metadata)[0] == expected).all()
    channels_first = preprocess_image(PIXELS, (1, 3, 6, 8), "float32", mean=mean, std=std)
    assert (channels_first[0] == expected.transpose(2, 0, 1)).all()
    np.testing.assert_allclose(
        preprocess_image(PIXELS, NHWC, "float32", metadata=metadata, range=(0, 1))[0], PIXELS / 255, 1e-6
    )


def test_metadata_is_applied_before_quantization(preprocess_image):
    metadata = TensorMetadata(normalization=((128.0,), (64.0,)))
    quantized = preprocess_image(PIXELS & 0xFE, NHWC, "int8", Q(1 / 32, 3), metadata=metadata)
    assert (quantized[0] == (PIXELS // 2).astype(int) - 64 + 3).all()


def test_mean_and_std_for_unit_range_are_rejected():
    with pytest.raises(InputError, match=r"--mean 127\.5 --std 51"):
        InputOptions(mean=(0.5,), std=(0.2,))


def test_truncated_image_error_names_file(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "truncated.png")
    path.write_bytes(path.read_bytes()[:60])
    [sample] = open_file_samples(path, NHWC, "uint8")
    with pytest.raises(InputError, match=r"truncated\.png"):
        sample.load_arrays()
