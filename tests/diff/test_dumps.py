"""Comparison against tensors that a device dumped."""

import numpy as np
import pytest

import circlet
from circlet.schema import read_model
from tests.diff.support import (
    DIGIT_INPUT,
    FLOAT_MODEL,
    INT8_MODEL,
    create_dump,
    create_float_output,
    list_blamed_operators,
    propagate_fault,
)
from tests.support import GraphBuilder, Q, constant_tensor, output_tensor

GRAPH = read_model(INT8_MODEL).subgraphs[0]


@pytest.fixture
def dump():
    return create_dump(INT8_MODEL, np.load(DIGIT_INPUT))


def corrupt_array(array):
    """Return a copy in which every third element is off by 32."""
    result = array.copy()
    result.flat[::3] = array.flat[::3] ^ 32
    return result


def inject_fault(dump, tensor_index):
    """Corrupt one tensor in a dump of INT8_MODEL, and propagate the error to the later tensors."""
    return propagate_fault(INT8_MODEL, dump, tensor_index, corrupt_array(dump[tensor_index]))


@pytest.mark.parametrize("propagates", [True, False])
@pytest.mark.parametrize("operator_index", range(len(GRAPH.operators)))
def test_injected_fault_is_blamed_only_on_its_layer(dump, operator_index, propagates):
    tensor_index = GRAPH.operators[operator_index].outputs[-1]
    faulty_array = corrupt_array(dump[tensor_index])
    faulty_dump = inject_fault(dump, tensor_index) if propagates else dump | {tensor_index: faulty_array}
    report = circlet.diff(INT8_MODEL, against=faulty_dump)
    [layer] = report.blamed
    assert (report.verdict.operator, layer.tensor) == (operator_index, tensor_index)
    assert (layer.own.differing, layer.own.max_steps) == (faulty_array.flat[::3].size, 32)


def test_layers_after_fault_have_only_inherited_error(dump):
    report = circlet.diff(INT8_MODEL, against=inject_fault(dump, 1))
    assert all(layer.inherited.differing and not layer.own.unequal for layer in report.layers[2:-1])


def test_two_faults_are_both_blamed(dump):
    report = circlet.diff(INT8_MODEL, against=inject_fault(inject_fault(dump, 1), 6))
    assert list_blamed_operators(report) == [0, 4]


def test_partial_dump_blames_segment_between_dumped_tensors(dump):
    dump = inject_fault(dump, 5)
    report = circlet.diff(INT8_MODEL, DIGIT_INPUT, against={index: dump[index] for index in (2, 6, 9)})
    assert [layer.covers for layer in report.blamed] == [(2, 3, 4)]
    assert [operator.name for operator in report.case.model.subgraphs[0].operators] == [
        "SPLIT",
        "LOGISTIC",
        "MUL",
    ]
    assert "lacks 6 of the 9" in report.notes[0]


def test_input_mismatch_is_reported_before_any_operator(dump):
    report = circlet.diff(INT8_MODEL, 1 - np.load(DIGIT_INPUT), against=dump)
    assert report.verdict.kind == "input" and list_blamed_operators(report) == [None]


@pytest.mark.parametrize("layout", ["index", "flat", "name", "wide", "dequantized", "raw"])
def test_dump_file_layouts_are_accepted(tmp_path, dump, layout):
    for index, array in inject_fault(dump, 2).items():
        tensor = GRAPH.tensors[index]
        match layout:
            case "index":
                np.save(tmp_path / f"{index}.npy", array)
            case "flat":
                np.save(tmp_path / f"tensor_{index:03}.npy", array.ravel())
            case "name":
                np.save(tmp_path / f"{tensor.name.replace('/', '_')}.npy", array[0])
            case "wide":
                np.save(tmp_path / f"{index}.npy", array.astype(">i8"))
            case "dequantized":
                np.save(
                    tmp_path / f"{index}.npy",
                    (array.astype(np.float32) - tensor.zero_point) * np.float32(tensor.scale),
                )
            case "raw":
                array.tofile(tmp_path / f"{index}.bin")
    report = circlet.diff(INT8_MODEL, against=tmp_path)
    assert list_blamed_operators(report) == [1] and not report.notes


def test_transposed_tensor_is_reported_as_shape_mismatch(dump):
    report = circlet.diff(INT8_MODEL, against=dump | {1: dump[1].transpose(0, 3, 1, 2)})
    assert list_blamed_operators(report) == [0] and "theirs is [1, 16, 8, 8]" in report.verdict.details[0]


def test_nan_is_blamed_on_first_layer_that_produces_it():
    dump = create_dump(FLOAT_MODEL, np.load(DIGIT_INPUT))
    faulty_dump = propagate_fault(FLOAT_MODEL, dump, 5, np.full_like(dump[5], np.nan))
    report = circlet.diff(FLOAT_MODEL, against=faulty_dump, atol=1e9)
    assert list_blamed_operators(report) == [3] and "NaN" in report.verdict.details[0]


def test_one_ulp_across_quantization_boundary_blames_no_layer():
    graph, int8_output = GraphBuilder(), output_tensor("int8", Q(1), (2,))
    scaled = graph.op(
        "MUL", [graph.input((2,)), constant_tensor(np.float32([0.5, 1]))], create_float_output(2)
    )
    quantized = graph.op("QUANTIZE", [scaled], int8_output)
    model = graph.build([graph.op("ADD", [quantized, quantized], int8_output)])
    dump = create_dump(model, np.float32([5, 1]))
    one_ulp_lower = np.nextafter(dump[scaled], np.float32(0))
    report = circlet.diff(model, against=propagate_fault(model, dump, scaled, one_ulp_lower))
    assert (report.verdict.kind, report.verdict.operator) == ("flip", 1)
    assert not report.same and not report.blamed


def test_fault_that_makes_next_operator_fail_is_still_blamed():
    graph = GraphBuilder()
    indices = graph.op("ABS", [graph.input((2,), "int32")], output_tensor("int32", shape=(2,)))
    model = graph.build([graph.op("GATHER", [constant_tensor([1.0, 2.0]), indices], create_float_output(2))])
    dump = {0: np.int32([0, -1]), indices: np.int32([0, 99]), 3: np.float32([1, 7])}
    report = circlet.diff(model, against=dump)
    assert list_blamed_operators(report) == [0] and "out of range" in report.notes[0]


def test_directory_of_dumps_gives_one_sample_each_and_skips_incomplete_dump(tmp_path, dump):
    for name, arrays in {"1": dump, "2": dump | {8: corrupt_array(dump[8])}, "10": {0: dump[0]}}.items():
        np.savez(tmp_path / f"{name}.npz", **{str(index): array for index, array in arrays.items()})
    report = circlet.diff(INT8_MODEL, against=tmp_path)
    assert (report.samples, report.skipped, list_blamed_operators(report)) == (2, 1, [6])
    assert "lacks tensor 1" in report.notes[-1]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda dump: {"3_pool": dump[3]}, "no tensor that the model computes.*3_pool"),
        (lambda dump: {0: dump[0]}, "no tensor that the model computes"),
        (lambda dump: {1: dump[1]}, "lacks the model's inputs"),
        (lambda dump: dump | {"1": dump[1]}, "tensor 1 twice"),
        (lambda dump: dump | {1: dump[1].view(np.uint8)}, "cannot convert uint8 values to int8"),
    ],
)
def test_invalid_dump_is_rejected(dump, transform, message):
    with pytest.raises(circlet.InputError, match=message):
        circlet.diff(INT8_MODEL, against=transform(dump))
