"""The zoo's image models at ten times their pixel count, which crosses the planner's size thresholds."""

import bisect
import math
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import circlet
from circlet.analysis.extract import isolate_operators
from circlet.schema import read_model
from tests.codegen.c_harness import assert_outputs_close
from tests.support import list_zoo_files, make_random_array
from tests.zoo import rules
from tests.zoo.comparison import load_on_engine


def is_runnable_image_model(path):
    model = read_model(path)
    graph = model.subgraphs[0]
    shapes = [graph.tensors[index].shape for index in graph.inputs]
    is_image = len(shapes) == 1 and len(shapes[0]) == 4 and min(shapes[0][1:3]) >= 10
    return is_image and not circlet.unsupported(model) and not rules.find_argmax_inputs(graph)


def truncate_model(model, operator_count):
    graph = model.subgraphs[0]
    operators = graph.operators[:operator_count]
    read_indices = {index for operator in operators for index in operator.inputs}
    outputs = tuple(
        index for operator in operators for index in operator.outputs if index not in read_indices
    )
    main_graph = replace(graph, operators=operators, outputs=outputs)
    return replace(model, subgraphs=(main_graph, *model.subgraphs[1:]), signatures=())


def select_resizable_prefix(model, shape):
    """Return the model up to its first operator that requires the original size, such as a RESHAPE."""

    def rejects_shape(operator_count):
        try:
            circlet.load(truncate_model(model, operator_count), "numpy", prepare=False).prepare([shape])
        except circlet.ModelError:
            return True
        return False

    counts = range(1, len(model.subgraphs[0].operators) + 1)
    return truncate_model(model, bisect.bisect_left(counts, True, key=rejects_shape))


@pytest.mark.parametrize(
    "path", [file for file in list_zoo_files("real/*.tflite") if is_runnable_image_model(*file.values)]
)
def test_engines_agree_at_ten_times_the_pixel_count(path):
    model = read_model(path)
    tensor = model.subgraphs[0].tensors[model.subgraphs[0].inputs[0]]
    batch, height, width, channels = tensor.shape
    # Multiples of 32 keep the skip connections of encoder-decoder networks aligned.
    sizes = [size + 32 * math.ceil(size * (math.sqrt(10) - 1) / 32) for size in (height, width)]
    x = make_random_array(
        (batch, *sizes, channels), tensor.type, low=0, high=1 if tensor.type == "float32" else 127
    )
    prefix = select_resizable_prefix(model, x.shape)
    numpy_interpreter = load_on_engine(prefix, "numpy")
    inputs, expected = [x], numpy_interpreter.run(x, resize=True)
    if rules.quantizes_computed_floats(prefix):  # one ulp can change a rounding, so compare each operator
        isolated = isolate_operators(prefix)
        tensors = numpy_interpreter.run(
            x, resize=True, keep=[*isolated.source_inputs, *isolated.source_outputs]
        ).tensors
        inputs, expected = (
            [tensors[index] for index in indices]
            for indices in (isolated.source_inputs, isolated.source_outputs)
        )
        prefix = isolated.model
    native_interpreter = load_on_engine(prefix, "native")
    assert_outputs_close(prefix, [native_interpreter.run(*inputs, resize=True)], [expected])


def test_engines_agree_on_mobilenet_v2_at_full_hd(zoo):
    with Image.open(zoo / "inputs/grace_hopper.bmp") as image:
        x = np.asarray(image.convert("RGB").resize((1920, 1080)))[None]
    model = zoo / "real/mobilenet_v2_224_i8.tflite"
    native_interpreter, numpy_interpreter = (load_on_engine(model, engine) for engine in ("native", "numpy"))
    np.testing.assert_array_equal(
        native_interpreter.run(x, resize=True)[0], numpy_interpreter.run(x, resize=True)[0]
    )
