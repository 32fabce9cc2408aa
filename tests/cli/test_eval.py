"""`circlet eval` and `evaluate`."""

import math
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile
from PIL import Image

from circlet import load
from circlet.analysis import executor
from circlet.analysis.evaluation import evaluate
from tests.cli.support import (
    DIGITS,
    build_accumulator_model,
    build_identity_model,
    run_cli,
    run_cli_expecting_error,
    run_cli_json,
    save_model,
)
from tests.support import MODELS, GraphBuilder, make_random_array, output_tensor, run_reference_calls

SAMPLES = make_random_array((60, 8, 8, 1), "int8")
TRUE_CLASSES = np.arange(60) % 10


@pytest.fixture(autouse=True)
def write_npz_dataset(use_temporary_directory):
    np.savez("dataset.npz", x=SAMPLES, y=TRUE_CLASSES)


@pytest.fixture(scope="module")
def expected_metrics():
    calls = run_reference_calls(DIGITS.read_bytes(), [[sample[None]] for sample in SAMPLES])
    scores = np.concatenate([outputs[0] for outputs in calls])
    ranking = np.argsort(-scores.astype(int), axis=1, kind="stable")
    confusion = np.zeros((10, 10), int)
    np.add.at(confusion, (TRUE_CLASSES, ranking[:, 0]), 1)
    return {
        "top1_count": confusion.trace(),
        "top5_count": (ranking[:, :5] == TRUE_CLASSES[:, None]).sum(),
        "confusion": confusion.tolist(),
        "samples": 60,
    }


def get_metrics(*arguments, status=0):
    evaluation = run_cli_json("eval", *arguments, status=status)
    return {key: evaluation[key] for key in ("top1_count", "top5_count", "confusion", "samples")}


def write_class_directories(root, class_names):
    for sample_index, (sample, true_class) in enumerate(zip(SAMPLES, TRUE_CLASSES, strict=True)):
        directory = Path(root, class_names[true_class])
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(sample[..., 0].view(np.uint8) ^ 128).save(directory / f"{sample_index}.png")
    return Path(root)


def test_array_datasets_match_reference_accuracy(expected_metrics):
    with h5py.File("dataset.h5", "w") as file:
        file["images"], file["labels"] = SAMPLES, np.eye(10)[TRUE_CLASSES]
    np.savez(
        "keras.npz",
        x_train=SAMPLES[:5],
        y_train=TRUE_CLASSES[:5],
        x_test=SAMPLES,
        y_test=TRUE_CLASSES[:, None],
    )
    np.save("x.npy", SAMPLES)
    np.savetxt("y.csv", TRUE_CLASSES, "%d", header="digit", comments="")
    np.savez("named.npz", x=SAMPLES, y=np.array(list("abcdefghij"))[TRUE_CLASSES])
    Path("labels.txt").write_text("\n".join("ABCDEFGHIJ"))
    datasets = (
        "dataset.npz",
        "dataset.h5",
        "keras.npz",
        "x.npy --truth y.csv",
        "named.npz --labels labels.txt",
    )
    for arguments in datasets:
        assert get_metrics(DIGITS, *arguments.split()) == expected_metrics
    assert "--truth" in run_cli_expecting_error("eval", DIGITS, "x.npy")
    assert "60 samples" in run_cli_expecting_error("eval", DIGITS, "x.npy", "--truth", "keras.npz:y_train")


def test_directory_names_map_to_classes_by_index_label_or_sort_order(expected_metrics):
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "number_nine"]
    Path("labels.txt").write_text("\n".join(names).replace("number_nine", "Number nine, nonet"))
    assert get_metrics(DIGITS, write_class_directories("indexed", "0123456789")) == expected_metrics
    assert (
        get_metrics(DIGITS, write_class_directories("labeled", names), "--labels=labels.txt")
        == expected_metrics
    )
    assert get_metrics(DIGITS, write_class_directories("sorted", "abcdefghij")) == expected_metrics
    assert "'a'" in run_cli_expecting_error("eval", DIGITS, "sorted", "--labels=labels.txt")
    assert " 2 " in run_cli_expecting_error("eval", DIGITS, write_class_directories("too_few", "aaaaabbbbb"))


@pytest.mark.parametrize("workers", [1, 2])
def test_unreadable_sample_is_reported_and_skipped(expected_metrics, workers):
    root = write_class_directories("dataset", "0123456789")
    (root / "4" / "corrupt.png").write_text("not an image")
    (root / "5" / "corrupt.npy").write_text("not an array")
    assert get_metrics(DIGITS, root, "--workers", workers, status=1) == expected_metrics
    result = run_cli("eval", DIGITS, root, status=1)
    assert "corrupt.png" in result.stderr
    assert "2 more could not be scored" in result.stdout


def test_invalid_row_or_label_fails_only_its_sample():
    samples = np.tile(np.load(MODELS / "digit.npy"), (5, 1, 1, 1))
    samples[1, 0] = np.nan
    np.savez("dataset.npz", x=samples, y=[7, 7, 10, 7, 7])
    evaluation = run_cli_json("eval", DIGITS, "dataset.npz", status=1)
    assert (evaluation["top1_count"], evaluation["samples"]) == (3, 3)
    assert [failure["sample"] for failure in evaluation["failures"]] == ["dataset.npz[1]", "dataset.npz[2]"]


def test_state_is_reset_between_samples_unless_keep_state():
    model = save_model(Path("model.tflite"), *build_accumulator_model(2))
    np.savez("dataset.npz", x=np.float32([[9, 0], [0, 1], [0, 1]]), y=[0, 1, 1])
    assert get_metrics(model, "dataset.npz")["top1_count"] == 3
    assert get_metrics(model, "dataset.npz", "--keep-state")["top1_count"] == 1
    assert "in order" in run_cli_expecting_error("eval", model, "dataset.npz", "--keep-state", "--workers", 2)


def test_single_logistic_output_is_binary_classifier():
    graph = GraphBuilder()
    probability = graph.op("LOGISTIC", [graph.input((1, 1))], output_tensor("float32", shape=(1, 1)))
    model = save_model(Path("model.tflite"), graph, probability)
    np.savez("dataset.npz", x=np.float32([-2, 3, 1]), y=[0, 1, 0])
    assert get_metrics(model, "dataset.npz")["confusion"] == [[1, 1], [0, 1]]


def test_wide_confusion_matrix_is_printed_as_top_misclassifications():
    model = save_model(Path("model.tflite"), *build_identity_model(("x", (1, 30), "float32")))
    predicted_classes, true_classes = [*range(30), 1, 5, 5], [*range(30), 0, 4, 4]
    np.savez("dataset.npz", x=np.eye(30, dtype=np.float32)[predicted_classes], y=true_classes)
    rows = [line.split() for line in run_cli("eval", model, "dataset.npz").stdout.splitlines()[-3:]]
    assert rows == [["count", "true", "predicted"], ["2", "4", "5"], ["1", "0", "1"]]


def test_audio_file_with_several_windows_is_one_sample():
    for true_class, waveform in enumerate([[0.5, 0, 0.5, 0, 0, 0.25], [0, 0.5, 0, 0.5, 0.75]]):
        Path(f"audio/{true_class}").mkdir(parents=True)
        soundfile.write(f"audio/{true_class}/clip.wav", waveform, 8000)
    model = save_model(Path("model.tflite"), *build_identity_model(("x", (1, 2), "float32")))
    assert get_metrics(model, "audio")["confusion"] == [[1, 0], [0, 1]]


def test_worker_threads_do_not_share_state(monkeypatch):
    # These thresholds select the thread pool regardless of the measured time per sample.
    monkeypatch.setattr(executor, "_CALIBRATION_SECONDS", 0)
    monkeypatch.setattr(executor, "_MIN_THREADED_SAMPLE_SECONDS", 0)
    monkeypatch.setattr(executor, "_MIN_PROCESS_POOL_SECONDS", math.inf)
    monkeypatch.setattr("loky.cpu_count", lambda: 3)
    true_classes = np.tile(TRUE_CLASSES, 20)
    np.savez("one_hot.npz", x=np.eye(10, dtype=np.float32)[true_classes], y=true_classes)
    model = save_model(Path("model.tflite"), *build_accumulator_model(10))
    assert get_metrics(model, "one_hot.npz")["top1_count"] == len(true_classes)


def test_dask_cluster_matches_reference_accuracy(expected_metrics):
    from distributed import LocalCluster

    stateful_model = save_model(Path("model.tflite"), *build_accumulator_model(10))
    np.savez("one_hot.npz", x=np.eye(10, dtype=np.float32)[TRUE_CLASSES], y=TRUE_CLASSES)
    with LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        scheduler_option = f"--scheduler={cluster.scheduler_address}"
        assert get_metrics(DIGITS, "dataset.npz", scheduler_option) == expected_metrics
        assert get_metrics(stateful_model, "one_hot.npz", scheduler_option)["top1_count"] == 60


def test_peak_memory_is_independent_of_dataset_size(monkeypatch):
    monkeypatch.setattr("circlet.io.readers.lazy_array._BLOCK_BYTES", 4096)  # the labels span blocks too
    graph, outputs = build_identity_model(("x", (1, 256), "float32"))
    interpreter, peak_bytes = load(graph.build(outputs)), []
    for sample_count in (1000, 1000, 10_000):  # the first run is a warm-up for imports and compilation
        np.savez("dataset.npz", x=np.zeros((sample_count, 256), np.float32), y=np.zeros(sample_count, int))
        tracemalloc.start()
        assert evaluate(interpreter, "dataset.npz").top1_count == sample_count
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[2] < 1.3 * peak_bytes[1]
