"""Helpers that build small models, run them on a reference runtime, and compare the results.

Single-operator models. An array is a model input, `constant_tensor` makes a constant, None is an omitted
operand, and keywords are options. `Q(scales, zero_points=0, axis=0, block_size=0)` is a quantization.

    x = make_random_array((1, 5, 5, 3), "int8")
    model, inputs = build_operator_model(
        "CONV_2D",
        [input_tensor(x, Q(0.5, -3)), constant_tensor(weights, Q([0.1, 0.2], axis=0)), None],
        output_tensor("int8", Q(0.7, 4)),  # or a type name; LiteRT infers shapes, tflite-micro needs shape=
        padding="SAME", stride_w=1, stride_h=1,
    )
    assert_matches_reference(model, inputs)   # on each engine; returns the reference's outputs
    check_operator("ADD", [a, b], "float32")  # both calls in one; accepts arithmetic="tflm"

Graphs. A tensor is identified by its index. `op` returns one index, or a list for a list of outputs.

    graph = GraphBuilder()
    x = graph.input((1, 8), "float32", name="x")
    halves = graph.op("SPLIT", [constant_tensor(1), x], ["float32"] * 2, num_splits=2)
    y = graph.op("ADD", halves, "float32")
    body = graph.subgraph()                   # body.returns(...) sets its outputs and returns its index
    state = graph.variable((1, 4), "float32")
    graph.signature("main", {"x": x}, {"y": y})
    model = graph.build([y])                  # bytes; format="circle" selects the other format

The reference runtimes run in worker processes. OracleError reports a rejected model or a crash.

    outputs = run_reference(model, inputs)    # runtime="litert" (BUILTIN_REF), "default" or "tflm"
    first, second = run_reference_calls(model, [inputs, inputs])  # one interpreter, so state carries over
    tensors = get_reference_tensors(model, inputs)                # {tensor index: array} of subgraph 0
    assert_arrays_match(actual, expected)     # the per-operator tolerance, on an array or a list of them

`ENGINES` is ("numpy", "native") unless CIRCLET_TEST_ENGINES restricts it. `MODELS` is the models/ directory.
The `zoo` fixture is the zoo's directory, and `list_zoo_files("real/*.tflite")` returns pytest parameters.
If CIRCLET_TEST_SEEDS names a directory, each model that a reference runs is saved there as a fuzzing seed.
"""

from tests.support.builder import (
    GraphBuilder,
    Q,
    build_operator_model,
    constant_tensor,
    input_tensor,
    output_tensor,
)
from tests.support.compare import (
    assert_arrays_match,
    assert_calls_match_reference,
    assert_matches_reference,
    check_operator,
)
from tests.support.data import MODELS, list_zoo_files, make_random_array, make_random_inputs
from tests.support.engines import ENGINES, run_calls
from tests.support.oracle import OracleError, get_reference_tensors, run_reference, run_reference_calls

__all__ = [
    "ENGINES",
    "MODELS",
    "GraphBuilder",
    "OracleError",
    "Q",
    "assert_arrays_match",
    "assert_calls_match_reference",
    "assert_matches_reference",
    "build_operator_model",
    "check_operator",
    "constant_tensor",
    "get_reference_tensors",
    "input_tensor",
    "list_zoo_files",
    "make_random_array",
    "make_random_inputs",
    "output_tensor",
    "run_calls",
    "run_reference",
    "run_reference_calls",
]
