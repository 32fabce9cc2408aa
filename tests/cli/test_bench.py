"""`circlet bench`. The tests assert relations between the reported figures, never a duration."""

import numpy as np
import pytest

import circlet
from tests.cli.support import DIGITS, DIGITS_FLOAT, build_accumulator_model, run_cli, run_cli_json


def test_percentiles_are_ordered_and_speedup_is_ratio_of_medians():
    timing = run_cli_json("bench", DIGITS, "--against", "litert", "--seconds", 0)
    latency = timing["circlet"]
    assert latency["least"] <= latency["median"] <= latency["p90"] <= latency["p99"]
    assert timing["speedup"] == pytest.approx(timing["litert"]["median"] / latency["median"])


def test_profile_mac_count_matches_inspect():
    profile = run_cli_json("bench", DIGITS_FLOAT, "--profile", "--seconds", 0)["profile"]
    expected_macs = run_cli_json("inspect", DIGITS_FLOAT)["subgraphs"][0]["macs"]
    assert sum(kernel["macs"] for kernel in profile["steps"]) == expected_macs == 16_384
    assert any("DEPTHWISE_CONV_2D" in name for kernel in profile["steps"] for name in kernel["operators"])
    assert 0 < profile["live_bytes"] <= profile["arena_bytes"]


def test_text_output_lists_latency_and_kernels():
    output = run_cli("bench", DIGITS, "--profile", "--seconds", 0).stdout
    assert output.splitlines()[0].split() == ["minimum", "median", "p90", "p99", "calls/s"]
    assert "DEPTHWISE_CONV_2D" in output


def test_profile_requires_native_engine():
    with pytest.raises(circlet.InputError, match="native"):
        circlet.bench(circlet.load(DIGITS, "numpy"), np.zeros((1, 8, 8, 1), np.int8), profile=True)


def test_bench_restores_state():
    graph, outputs = build_accumulator_model(4)
    interpreter, ones = circlet.load(graph.build(outputs)), np.ones((1, 4), np.float32)
    interpreter.run(ones)
    circlet.bench(interpreter, ones, seconds=0, profile=True)
    assert interpreter.run(ones)[0].tolist() == [[2, 2, 2, 2]]
