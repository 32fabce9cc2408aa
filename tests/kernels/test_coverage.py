"""circlet supports every operator and type that the reference does, with the same result."""

import pytest

import circlet
from circlet.kernels.builtin import REGISTRY
from circlet.schema import list_operator_names
from docs.make_operators import PAGE_PATH, render_page
from tests.kernels.examples import TYPE_PROBES, TYPES, VALUE_EXAMPLES, build_example
from tests.support import OracleError, assert_matches_reference, build_operator_model, run_reference

PACKED_TYPES = {"int4", "uint4", "int2"}
NOT_FLOAT32 = set(TYPES) - {"float32"}

# The reference does not check for these types. It reads them as another type, even beyond their buffers.
TYPES_MISREAD_BY_REFERENCE = {
    "BITCAST": PACKED_TYPES,
    "BROADCAST_TO": PACKED_TYPES,
    "DILATE": PACKED_TYPES,
    "EMBEDDING_LOOKUP_SPARSE": NOT_FLOAT32,
    "HASHTABLE_LOOKUP": PACKED_TYPES,
    "MATRIX_DIAG": NOT_FLOAT32 - {"int8", "int16", "int32", "int64", "uint8"},
    "MATRIX_SET_DIAG": NOT_FLOAT32 - {"int8", "int16", "int32", "int64", "uint8"},
    "STABLEHLO_PAD": PACKED_TYPES,
}


def build_accepted_examples(name):
    """Return {dtype: (model, inputs)} for each dtype in which the reference runs the operator's example."""
    examples = {}
    for dtype in TYPES:
        if dtype in TYPES_MISREAD_BY_REFERENCE.get(name, ()):
            continue
        example = build_example(name, dtype)
        try:
            run_reference(*example)
        except OracleError:
            continue
        examples[dtype] = example
    assert examples, f"the reference rejects the example of {name} in every dtype"
    return examples


def is_resolved_by_reference(name):
    model, _ = build_operator_model(name, [])
    try:
        run_reference(model, [], timeout=20)
    except OracleError as error:
        return "Didn't find op" not in str(error)
    return True


def test_every_operator_that_reference_resolves_has_a_kernel():
    builtin_names = set(list_operator_names("tflite")) - {"CUSTOM"}
    assert not sorted(filter(is_resolved_by_reference, builtin_names - REGISTRY.keys()))
    assert len(builtin_names & REGISTRY.keys()) >= 172


@pytest.mark.parametrize("name", sorted(VALUE_EXAMPLES))
def test_result_matches_reference_in_every_accepted_dtype(name, subtests):
    for dtype, (model, inputs) in build_accepted_examples(name).items():
        with subtests.test(dtype=dtype):
            assert_matches_reference(model, inputs)


@pytest.mark.parametrize("name", sorted(TYPE_PROBES))
def test_kernel_exists_for_every_accepted_dtype(name):
    examples = build_accepted_examples(name).values()
    assert [missing for model, _ in examples for missing in circlet.unsupported(model)] == []


def test_operator_documentation_is_up_to_date():
    assert PAGE_PATH.read_text() == render_page(), "run: python docs/make_operators.py"
