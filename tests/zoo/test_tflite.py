"""Every `.tflite` model of the zoo, on both engines. `pytest tests/zoo -k NAME` runs one."""

import numpy as np
import pytest
from PIL import Image

import circlet
from circlet.analysis.extract import select_signature
from circlet.schema import read_model, write_model
from tests.support import ENGINES, assert_arrays_match, make_random_array, run_reference_calls
from tests.zoo import rules
from tests.zoo.catalogue import list_tflite_entries, parametrize_entry
from tests.zoo.comparison import ModelComparison, load_on_engine, make_valid_calls

ENTRIES = list_tflite_entries()

# Each has a term that its error must contain.
REJECTED_MODELS = {
    "real/mp_face_landmark_attention_f16": "Landmarks2TransformMatrix",
    "real/planestrike_flex_f32": "FlexMultinomial",
    "real/posenet_decoder_i8": "PosenetDecoderOp",
    "ops/litert_custom_sinh": "Sinh",
    "ops/litert_simple_add_op_sm8750": "DISPATCH_OP",
    "ops/litert_softplus_flex": "FlexSoftplus",
    "ops/litert_blockwise_quantized": "read before it is written",
    # Its `begin` has one value for three axes. tflite-micro runs it by reading beyond that operand.
    "ops/aeq_single_slice": "begin.size=1",
}
# index.tsv records that the reference runtimes fail on these, but only because the inputs were invalid.
MODELS_NEEDING_VALID_INPUTS = {"ops/litert_simple_floor_mod", "ops/litert_simple_scatter_nd_op"}
# The reference treats BATCH_MATMUL weights with per-column scales as having scale 0, and returns zeros.
PER_COLUMN_SCALE_MODELS = {
    f"ops/litert_static_w8_a16_quantized_{part}_einsum" for part in ("q", "k", "attn_vec")
}


def select_reference_runtimes(entry):
    if entry.name in REJECTED_MODELS or entry.name in PER_COLUMN_SCALE_MODELS:
        return []
    runtimes = ("litert",) if entry.name in MODELS_NEEDING_VALID_INPUTS else entry.runtimes
    return [runtime for runtime in runtimes if runtime != "default" or "litert" not in runtimes]


def assert_no_mismatches(mismatches):
    if descriptions := list(mismatches):
        pytest.fail("\n".join([f"{len(descriptions)} mismatches:", *descriptions[:20]]), pytrace=False)


def test_every_zoo_model_is_covered_by_a_test(zoo):
    assert {entry.path for entry in ENTRIES} == set(zoo.glob("*/*.tflite")) - set(zoo.glob("extra/*"))
    assert {entry.name for entry in ENTRIES if not select_reference_runtimes(entry)} == {
        *REJECTED_MODELS,
        *PER_COLUMN_SCALE_MODELS,
    }


@parametrize_entry(entry for entry in ENTRIES if {"litert", "default"} & {*select_reference_runtimes(entry)})
def test_model_matches_litert(entry):
    runtime = "litert" if "litert" in select_reference_runtimes(entry) else "default"
    model_bytes = entry.path.read_bytes()
    assert_no_mismatches(ModelComparison(entry, model_bytes, runtime).find_mismatches())
    model = read_model(model_bytes)
    for signature in (signature for signature in model.signatures if signature.subgraph != 0):
        comparison = ModelComparison(entry, write_model(select_signature(model, signature.key)), runtime)
        assert_no_mismatches(comparison.find_mismatches())
        for engine in ENGINES:
            interpreter = load_on_engine(model_bytes, engine)
            outputs_by_call = [
                interpreter.run(*inputs, signature=signature.key) for inputs in comparison.calls
            ]
            assert_no_mismatches(
                comparison.find_output_mismatches(f"{engine}, signature {signature.key}", outputs_by_call)
            )


@parametrize_entry(entry for entry in ENTRIES if "tflm" in select_reference_runtimes(entry))
def test_model_matches_tflite_micro(entry):
    assert_no_mismatches(ModelComparison(entry, entry.path.read_bytes(), "tflm").find_mismatches())


@parametrize_entry(entry for entry in ENTRIES if entry.name in REJECTED_MODELS)
def test_rejected_model_error_names_the_cause(entry):
    for engine in ENGINES:
        with pytest.raises(circlet.ModelError, match=REJECTED_MODELS[entry.name]):
            interpreter = load_on_engine(entry.path, engine)
            interpreter.run(*(np.zeros(port.shape, port.dtype) for port in interpreter.inputs))


@parametrize_entry(entry for entry in ENTRIES if entry.name in PER_COLUMN_SCALE_MODELS)
def test_per_column_batch_matmul_matches_formula(entry):
    model_bytes = entry.path.read_bytes()
    graph, ((x,),) = read_model(model_bytes).subgraphs[0], make_valid_calls(entry, model_bytes, 1)
    assert not run_reference_calls(model_bytes, [[x]])[0][0].any()
    (matmul,) = (operator for operator in graph.operators if operator.name == "BATCH_MATMUL")
    left, right, output = (graph.tensors[index] for index in (*matmul.inputs, *matmul.outputs))
    expected = (x.reshape(left.shape) * left.scale) @ (right.data * right.quantization.scales) / output.scale
    for engine in ENGINES:
        (y,) = load_on_engine(model_bytes, engine).run(x)
        assert (
            np.abs(y.reshape(expected.shape) - expected.clip(-32768, 32767)).max()
            <= rules.INT16_REQUANTIZE_TOLERANCE
        )


@pytest.mark.parametrize("key", ["infer", "eval"])
def test_signature_beside_flex_signature_matches_litert(zoo, key):
    model_bytes = (zoo / "extra/odt_emg.tflite").read_bytes()
    for engine in ENGINES:
        interpreter = load_on_engine(model_bytes, engine)
        inputs = {port.name: make_random_array(port.shape) for port in interpreter.signatures[key].inputs}
        [expected] = run_reference_calls(model_bytes, [(key, inputs)])
        actual = interpreter.run(inputs, signature=key)
        assert_arrays_match(
            [actual[name] for name in expected],
            list(expected.values()),
            tolerance=rules.FLOAT_MODEL_TOLERANCE,
        )
        with pytest.raises(circlet.UnsupportedError, match="FlexReluGrad"):
            interpreter.prepare(signature="train")


def test_vela_model_reports_ethos_u_as_unsupported(zoo):
    [missing] = circlet.unsupported(zoo / "extra/vela_kws.tflite")
    assert "Ethos-U" in missing and "'ethos-u'" in missing


@pytest.mark.parametrize("image_name", ["burger.jpg", "cat.bmp", "cats_and_dogs.jpg", "grace_hopper.bmp"])
def test_unpooling_model_matches_xnnpack_on_real_image(zoo, image_name):
    """Uniform image regions cause exact argmax ties, which must resolve as in the reference."""
    model_bytes = (zoo / "real/mp_hair_seg_f32.tflite").read_bytes()
    x = np.zeros((1, 512, 512, 4), np.float32)
    with Image.open(zoo / "inputs" / image_name) as image:
        x[..., :3] = np.asarray(image.convert("RGB").resize((512, 512))) / 255
    [[expected]] = run_reference_calls(model_bytes, [[x]], "default")
    for engine in ENGINES:
        assert (
            rules.compute_relative_error(load_on_engine(model_bytes, engine).run(x)[0], expected)
            <= rules.QUANTIZING_MODEL_TOLERANCE
        )
