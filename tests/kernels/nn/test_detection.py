"""TFLite_Detection_PostProcess."""

import pytest
from flatbuffers import flexbuffers

import circlet
from circlet.errors import CircletError
from tests.kernels.checks import assert_random_calls_match, run_on_all_engines
from tests.support import (
    Q,
    assert_arrays_match,
    build_operator_model,
    constant_tensor,
    input_tensor,
    make_random_array,
    run_reference,
)

DEFAULT_OPTIONS = {
    "y_scale": 10.0,
    "x_scale": 10.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
    "nms_iou_threshold": 0.3,
    "nms_score_threshold": 0.2,
    "num_classes": 4,
    "max_detections": 12,
    "max_classes_per_detection": 1,
}


def build_detection_model(dtype="float32", score_count=5, **options):
    anchors = make_random_array((150, 4), "float32", 1, 0.2, 0.8)
    if dtype == "float32":
        operands = [
            make_random_array((1, 150, 6)),
            make_random_array((1, 150, score_count), low=0, high=1),
            constant_tensor(anchors),
        ]
    else:
        operands = [
            input_tensor(make_random_array((1, 150, 4), dtype), Q(0.02, 120)),
            input_tensor(make_random_array((1, 150, score_count), dtype), Q(1 / 256)),
            constant_tensor((anchors * 200).astype(dtype), Q(0.005)),
        ]
    custom_options = flexbuffers.Dumps(DEFAULT_OPTIONS | options)
    return build_operator_model(
        "CUSTOM:TFLite_Detection_PostProcess", operands, ["float32"] * 4, custom_options=custom_options
    )


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"score_count": 4, "max_detections": 1},
        {"use_regular_nms": True},
        {"use_regular_nms": True, "detections_per_class": 2},
        {"use_regular_nms": True, "detections_per_class": 3, "num_classes": 1, "score_count": 2},
        {"use_regular_nms": True, "max_detections": 700},
    ],
    ids=str,
)
def test_detection_post_process_matches_reference(dtype, options):
    assert_random_calls_match(build_detection_model(dtype, **options)[0], 2)


def test_several_classes_per_detection_match_reference():
    assert_random_calls_match(build_detection_model(max_classes_per_detection=3)[0], 2)


@pytest.mark.parametrize("threshold", [0.99, 2.0])
def test_outputs_after_last_detection_are_zero(threshold):
    model, inputs = build_detection_model(nms_score_threshold=threshold)
    *outputs, count = run_on_all_engines(model, inputs)
    *expected_outputs, expected_count = run_reference(model, inputs)
    detection_count = int(count[0])
    assert detection_count == expected_count[0] < 12
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        assert_arrays_match(actual[:, :detection_count], expected[:, :detection_count])
        assert not actual[:, detection_count:].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_classes": 9}, "scores"),
        ({"nms_iou_threshold": 0.0}, "nms_iou_threshold"),
        ({"y_scale": "ten"}, "y_scale"),
        ({"max_detections": -1}, "max_detections"),
        ({"max_detections": 2**31 - 1}, "limit"),
        ({"max_classes_per_detection": 2**31 - 1}, "limit"),
    ],
)
def test_invalid_detection_options_are_rejected(options, message):
    model, inputs = build_detection_model(**options)
    with pytest.raises(CircletError, match=message):
        circlet.load(model, engine="numpy").run(*inputs)
