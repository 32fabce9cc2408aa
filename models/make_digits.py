"""Trains the example digit classifier, and writes its model files and sample inputs to this directory.

pip install scikit-learn && python models/make_digits.py
"""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from circlet.schema import Model, Operator, Options, Quantization, Signature, Subgraph, Tensor, write_model

type NamedArrays = dict[str, np.ndarray]

OUTPUT_DIRECTORY = Path(__file__).parent
CHANNEL_COUNT = 16
FEATURE_COUNT = 4 * 4 * CHANNEL_COUNT
SAMPLE_DIGIT = 7
SAME_PADDING_BY_STRIDE = {1: (1, 1), 2: (0, 1)}  # (before, after), for a 3x3 kernel on an 8x8 image
# Each layer with weights: (output name, input name, output-channel axis of the weights).
WEIGHTED_LAYERS = (("conv", "image", 0), ("depthwise", "conv", 3), ("logits", "features", 0))

EPOCH_COUNT = 40
BATCH_SIZE = 32
INITIAL_LEARNING_RATE = 0.1
MOMENTUM = 0.9
WEIGHT_DECAY = 2e-4
INPUT_NOISE_STD = 0.1


def load_dataset() -> list[np.ndarray]:
    """Return the training images, test images, training labels and test labels. Pixels are in [0, 1]."""
    digits = load_digits()
    images = (digits.images / 16).astype(np.float32)[..., None]
    return train_test_split(images, digits.target, test_size=0.2, random_state=0, stratify=digits.target)


def extract_patches(feature_map: np.ndarray, stride: int) -> np.ndarray:
    """Return the 3x3 patches of an NHWC array with SAME padding, as [batch, y, x, channel, 3, 3]."""
    padding = SAME_PADDING_BY_STRIDE[stride]
    padded = np.pad(feature_map, [(0, 0), padding, padding, (0, 0)])
    return sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::stride, ::stride]


def extract_depthwise_patches(conv: np.ndarray) -> np.ndarray:
    """Return the patches that the depthwise layer reads: depth multiplier 2, stride 2."""
    return extract_patches(conv.repeat(2, axis=3), stride=2)


def compute_activations(weights: NamedArrays, images: np.ndarray) -> NamedArrays:
    """Run the forward pass, and return every activation under its tensor name."""
    conv = np.einsum("nyxcij,oijc->nyxo", extract_patches(images, stride=1), weights["conv"], optimize=True)
    conv = np.maximum(conv + weights["conv_bias"], 0)
    depthwise = np.einsum("nyxcij,ijc->nyxc", extract_depthwise_patches(conv), weights["depthwise"][0])
    depthwise += weights["depthwise_bias"]
    values, gate_logits = np.split(depthwise, 2, axis=3)
    gates = 1 / (1 + np.exp(-gate_logits))
    gated = values * gates
    features = gated.reshape(len(images), -1)
    logits = features @ weights["logits"].T + weights["logits_bias"]
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return {
        "image": images,
        "conv": conv,
        "depthwise": depthwise,
        "values": values,
        "gate_logits": gate_logits,
        "gates": gates,
        "gated": gated,
        "features": features,
        "logits": logits,
        "probabilities": exponentials / exponentials.sum(axis=1, keepdims=True),
    }


def compute_gradients(weights: NamedArrays, images: np.ndarray, labels: np.ndarray) -> NamedArrays:
    """Return the gradient of the mean cross-entropy loss with respect to each of `weights`."""
    activations = compute_activations(weights, images)
    conv, values, gates = activations["conv"], activations["values"], activations["gates"]
    grad_logits = (activations["probabilities"] - np.eye(10)[labels]) / len(labels)
    grad_values = (grad_logits @ weights["logits"]).reshape(gates.shape) * gates
    grad_gate_logits = grad_values * values * (1 - gates)
    grad_depthwise = np.concatenate([grad_values, grad_gate_logits], axis=3)
    grad_padded = np.zeros((len(labels), 9, 9, 2 * CHANNEL_COUNT))
    for row, column in np.ndindex(3, 3):
        tap_weights = weights["depthwise"][0, row, column]
        grad_padded[:, row : row + 7 : 2, column : column + 7 : 2] += grad_depthwise * tap_weights
    grad_conv = grad_padded[:, :8, :8].reshape(-1, 8, 8, CHANNEL_COUNT, 2).sum(axis=4) * (conv > 0)
    return {
        "conv": np.einsum("nyxcij,nyxo->oijc", extract_patches(images, stride=1), grad_conv, optimize=True),
        "conv_bias": grad_conv.sum(axis=(0, 1, 2)),
        "depthwise": np.einsum("nyxcij,nyxc->ijc", extract_depthwise_patches(conv), grad_depthwise)[None],
        "depthwise_bias": grad_depthwise.sum(axis=(0, 1, 2)),
        "logits": grad_logits.T @ activations["features"],
        "logits_bias": grad_logits.sum(axis=0),
    }


def train_weights(images: np.ndarray, labels: np.ndarray) -> NamedArrays:
    """Run SGD with momentum, weight decay, a linearly decaying learning rate and Gaussian input noise."""
    rng = np.random.default_rng(0)
    weights = {
        "conv": rng.normal(0, 0.5, (CHANNEL_COUNT, 3, 3, 1)),
        "conv_bias": np.zeros(CHANNEL_COUNT),
        "depthwise": rng.normal(0, 0.3, (1, 3, 3, 2 * CHANNEL_COUNT)),
        "depthwise_bias": np.zeros(2 * CHANNEL_COUNT),
        "logits": rng.normal(0, 0.06, (10, FEATURE_COUNT)),
        "logits_bias": np.zeros(10),
    }
    velocity = dict.fromkeys(weights, 0.0)
    for epoch in range(EPOCH_COUNT):
        learning_rate = INITIAL_LEARNING_RATE * (1 - epoch / EPOCH_COUNT)
        for batch_indices in np.array_split(rng.permutation(len(labels)), len(labels) // BATCH_SIZE):
            batch = images[batch_indices]
            noisy_batch = batch + rng.normal(0, INPUT_NOISE_STD, batch.shape)
            for name, gradient in compute_gradients(weights, noisy_batch, labels[batch_indices]).items():
                velocity[name] = MOMENTUM * velocity[name] + gradient + WEIGHT_DECAY * weights[name]
                weights[name] -= learning_rate * velocity[name]
    return {name: values.astype(np.float32) for name, values in weights.items()}


def calibrate_activations(activations: NamedArrays) -> dict[str, Quantization]:
    """Return the int8 quantization of each activation, from its range extended to include zero."""
    quantizations = {}
    for name, values in activations.items():
        minimum, maximum = min(values.min(), 0), max(values.max(), 0)
        scale = (maximum - minimum) / 255
        quantizations[name] = Quantization.from_scales(scale, round(-128 - minimum / scale))
    # TFLite prescribes the output quantization of LOGISTIC and SOFTMAX. SPLIT and RESHAPE do not requantize.
    quantizations["gates"] = quantizations["probabilities"] = Quantization.from_scales(1 / 256, -128)
    quantizations["values"] = quantizations["gate_logits"] = quantizations["depthwise"]
    quantizations["features"] = quantizations["gated"]
    return quantizations


def build_weight_tensors(weights: NamedArrays, quantizations: dict[str, Quantization]) -> list[Tensor]:
    """Return the weights and biases: per-channel int8, or float32 if `quantizations` is empty."""
    tensors = []
    for layer, input_name, channel_axis in WEIGHTED_LAYERS:
        filters, bias = weights[layer], weights[f"{layer}_bias"]
        if not quantizations:
            tensors += [Tensor.constant(f"{layer}/weights", filters), Tensor.constant(f"{layer}/bias", bias)]
            continue
        reduction_axes = tuple(axis for axis in range(filters.ndim) if axis != channel_axis)
        scales = np.abs(filters).max(axis=reduction_axes, keepdims=True) / 127
        filter_quantization = Quantization.from_scales(scales.ravel(), axis=channel_axis)
        bias_quantization = Quantization.from_scales(
            filter_quantization.scales * quantizations[input_name].scales
        )
        quantized_bias = np.round(bias / bias_quantization.scales)
        tensors += [
            Tensor.constant(f"{layer}/weights", np.round(filters / scales), "int8", filter_quantization),
            Tensor.constant(f"{layer}/bias", quantized_bias, "int32", bias_quantization),
        ]
    return tensors


def build_model(weights: NamedArrays, activations: NamedArrays, *, quantize: bool) -> Model:
    """Return the classifier. `activations` provide the tensor shapes and the calibration ranges."""
    quantizations = calibrate_activations(activations) if quantize else {}
    tensors = [
        Tensor(name, (1, *values.shape[1:]), "int8" if quantize else "float32", quantizations.get(name))
        for name, values in activations.items()
    ]
    tensors += build_weight_tensors(weights, quantizations)
    tensors += [Tensor.constant("axis", 3, "int32"), Tensor.constant("flat", [-1, FEATURE_COUNT], "int32")]
    tensor_indices = {tensor.name: index for index, tensor in enumerate(tensors)}

    def make_operator(
        operator_name: str, inputs: list[str], outputs: list[str], **options: object
    ) -> Operator:
        input_indices = tuple(tensor_indices[name] for name in inputs)
        output_indices = tuple(tensor_indices[name] for name in outputs)
        return Operator(operator_name, input_indices, output_indices, Options(**options))

    def make_layer(operator_name: str, input_name: str, layer: str, **options: object) -> Operator:
        inputs = [input_name, f"{layer}/weights", f"{layer}/bias"]
        return make_operator(operator_name, inputs, [layer], **options)

    operators = (
        make_layer("CONV_2D", "image", "conv", stride_h=1, stride_w=1, fused_activation_function="RELU"),
        make_layer("DEPTHWISE_CONV_2D", "conv", "depthwise", stride_h=2, stride_w=2, depth_multiplier=2),
        make_operator("SPLIT", ["axis", "depthwise"], ["values", "gate_logits"], num_splits=2),
        make_operator("LOGISTIC", ["gate_logits"], ["gates"]),
        make_operator("MUL", ["values", "gates"], ["gated"]),
        make_operator("RESHAPE", ["gated", "flat"], ["features"]),
        make_layer("FULLY_CONNECTED", "features", "logits"),
        make_operator("SOFTMAX", ["logits"], ["probabilities"], beta=1.0),
    )
    input_index, output_index = tensor_indices["image"], tensor_indices["probabilities"]
    return Model(
        (Subgraph(tuple(tensors), operators, (input_index,), (output_index,), "main"),),
        signatures=(
            Signature("serving_default", 0, {"image": input_index}, {"probabilities": output_index}),
        ),
        description="circlet's example: classifies an 8x8 handwritten digit",
    )


def main() -> None:
    train_images, test_images, train_labels, test_labels = load_dataset()
    weights = train_weights(train_images, train_labels)
    is_correct = compute_activations(weights, test_images)["probabilities"].argmax(axis=1) == test_labels
    print(f"float32 test accuracy: {is_correct.sum()} of {len(is_correct)}")
    activations = compute_activations(weights, train_images)
    for suffix, quantize in (("f32", False), ("i8", True)):
        model = build_model(weights, activations, quantize=quantize)
        for file_format in ("tflite", "circle"):
            (OUTPUT_DIRECTORY / f"digits_{suffix}.{file_format}").write_bytes(write_model(model, file_format))
    pixels = np.round(test_images[test_labels == SAMPLE_DIGIT][:1] * 255).astype(np.uint8)
    np.save(OUTPUT_DIRECTORY / "digit.npy", pixels / np.float32(255))
    Image.fromarray(pixels[0, :, :, 0]).save(OUTPUT_DIRECTORY / "digit.png")


if __name__ == "__main__":
    main()
