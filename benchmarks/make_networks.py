"""Generates benchmark models that are not in the zoo, in float32 and int8, with seeded random weights.

    pip install tensorflow-cpu
    python benchmarks/make_networks.py OUTPUT_DIRECTORY
    python benchmarks/zoo.py OUTPUT_DIRECTORY/*.tflite

A model's name ends in `_f32` or `_i8`, from which zoo.py determines its category.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import applications, layers

CALIBRATION_BATCH_COUNT = 8


def make_classifier_builder(
    constructor: Callable[..., keras.Model], image_size: int, **options: float
) -> Callable[[], keras.Model]:
    input_shape = (image_size, image_size, 3)
    return partial(
        constructor, weights=None, input_shape=input_shape, classes=100, classifier_activation=None, **options
    )


def build_unet() -> keras.Model:
    features = image = keras.Input((96, 160, 3))
    skip_connections = []
    for channel_count in (12, 24, 48):
        skip_connections.append(layers.Conv2D(channel_count, 3, padding="same", activation="relu")(features))
        features = layers.MaxPooling2D()(skip_connections[-1])
    for skip_connection in reversed(skip_connections):
        channel_count = skip_connection.shape[-1]
        upsampled = layers.Conv2DTranspose(channel_count, 2, strides=2)(features)
        convolution = layers.Conv2D(channel_count, 3, padding="same", activation="relu")
        features = convolution(layers.concatenate([upsampled, skip_connection]))
    return keras.Model(image, layers.Conv2D(5, 1)(features))


def build_dilated_audio_classifier() -> keras.Model:
    frames = keras.Input((500, 13))
    features = layers.Conv1D(40, 5, padding="same")(frames)
    for dilation in (1, 2, 4, 8):
        convolution = layers.Conv1D(40, 3, padding="causal", dilation_rate=dilation, activation="tanh")
        features = features + convolution(features)
    return keras.Model(frames, layers.Dense(12)(layers.GlobalAveragePooling1D()(features)))


def build_perceptron() -> keras.Model:
    hidden_layers = [layers.Dense(unit_count, activation="relu") for unit_count in (700, 300, 100)]
    return keras.Sequential([keras.Input((784,)), *hidden_layers, layers.Dense(10)])


NETWORKS = {  # name: (builder, batch size)
    "densenet121_128": (make_classifier_builder(applications.DenseNet121, 128), 1),
    "dilated_audio": (build_dilated_audio_classifier, 1),
    "efficientnet_v2_b0_192": (make_classifier_builder(applications.EfficientNetV2B0, 192), 1),
    "inception_v3_139": (make_classifier_builder(applications.InceptionV3, 139), 1),
    "mobilenet_v1_075_160": (make_classifier_builder(applications.MobileNet, 160, alpha=0.75), 1),
    "mobilenet_v2_050_96_batch16": (make_classifier_builder(applications.MobileNetV2, 96, alpha=0.5), 16),
    "mobilenet_v3_large_192": (make_classifier_builder(applications.MobileNetV3Large, 192), 1),
    "nasnet_mobile_128": (make_classifier_builder(applications.NASNetMobile, 128), 1),
    "perceptron_batch16": (build_perceptron, 16),
    "resnet50_160": (make_classifier_builder(applications.ResNet50, 160), 1),
    "unet": (build_unet, 1),
    "xception_128": (make_classifier_builder(applications.Xception, 128), 1),
}


def export_network(name: str, output_directory: Path) -> None:
    keras.utils.set_random_seed(0)
    build_network, batch_size = NETWORKS[name]
    network, rng = build_network(), np.random.default_rng(0)
    input_shape = (batch_size, *network.input_shape[1:])
    calibration_batches = rng.uniform(-1, 1, (CALIBRATION_BATCH_COUNT, *input_shape)).astype(np.float32)
    # With momentum 0, one training pass sets the moving statistics to those of the calibration data.
    # That keeps the activations of randomly initialized layers in range.
    for layer in network.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0
    network(np.concatenate(calibration_batches), training=True)
    with tempfile.TemporaryDirectory() as saved_model_directory:
        network.export(saved_model_directory, input_signature=[tf.TensorSpec(input_shape)], verbose=False)
        converter = tf.lite.TFLiteConverter.from_saved_model(saved_model_directory)
        (output_directory / f"{name}_f32.tflite").write_bytes(converter.convert())
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([batch] for batch in calibration_batches)
        converter.inference_input_type = converter.inference_output_type = tf.int8
        (output_directory / f"{name}_i8.tflite").write_bytes(converter.convert())


def main(output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in NETWORKS:
        export_network(name, output_directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
