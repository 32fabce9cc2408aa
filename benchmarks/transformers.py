"""Benchmarks transformers against LiteRT, OpenVINO and llama.cpp, and prints Markdown tables.

    python -m benchmarks.transformers DIR/*.tflite                       every section, on 1 and 2 threads
    python -m benchmarks.transformers DIR/*.tflite --sections decoders --threads 1

decoders  prefill and decode, with 128 tokens in the KV cache and with the cache nearly full
llama     the same with 128 tokens, beside `llama-bench` on MODEL.gguf; requires --llama-bench
encoders  models with a fixed shape; OpenVINO is included if it is installed
lengths   models with a dynamic length: 40 unseen lengths, after three others
startup   first result and peak memory in a new process: decoders, and four networks of $CIRCLET_ZOO

A speedup is the fastest peer's median time divided by circlet's. Each section uses the models of its kind.
Pass a `llama-bench` that is compiled for this CPU: conda-forge's build 9222 has no AVX instructions.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from ai_edge_litert.tools import flatbuffer_utils

from benchmarks.costs import STARTUP_MODEL_NAMES, find_zoo_model, measure_wall_time, run_with_cold_cache
from benchmarks.first_result import ProcessCost, measure_process
from benchmarks.sessions import CIRCLET_SESSIONS, LITERT_SESSIONS, SESSIONS, Call, Workload, open_session
from benchmarks.workloads import PREFILL_LENGTH, TransformerModel
from benchmarks.zoo import THREAD_COOLDOWN_SECONDS, make_openvino_call
from circlet.analysis.benchmark import Latency, measure_interleaved

type Options = argparse.Namespace

IN_PLACE_INTERFACES = [name for name in SESSIONS if "Interpreter" not in name]
WARM_UP_LENGTHS = (24, 100, 57)
UNSEEN_LENGTHS = np.random.default_rng(0).choice(np.setdiff1d(range(4, 257), WARM_UP_LENGTHS), 40, False)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    print_row(*columns)
    print("|---" + "|--:" * (len(columns) - 1) + "|")


def compute_speedups(seconds: Mapping[str, float]) -> dict[str, float]:
    """Return the speedup of each circlet interface in `seconds` over the fastest peer in it."""
    peer_seconds = min(value for name, value in seconds.items() if name not in CIRCLET_SESSIONS)
    return {name: peer_seconds / seconds[name] for name in CIRCLET_SESSIONS if name in seconds}


def format_speedups(speedups: Mapping[str, float]) -> str:
    return " / ".join(f"{value:.2f}" for value in speedups.values())


def get_medians(latencies: Mapping[str, Latency]) -> dict[str, float]:
    return {name: latency.median for name, latency in latencies.items()}


def format_latencies(latencies: Mapping[str, Latency], names: Iterable[str]) -> list[str]:
    """Format a cell for each of `names`, and one with the speedups."""
    cells = {name: f"{item.median * 1e3:.1f} ({item.p99 * 1e3:.1f})" for name, item in latencies.items()}
    speedups = compute_speedups(get_medians(latencies))
    return [*(cells.get(name, "-") for name in names), format_speedups(speedups)]


def measure_calls(calls: Mapping[str, Call], thread_count: int, options: Options) -> dict[str, Latency]:
    return measure_interleaved(calls, options.seconds, THREAD_COOLDOWN_SECONDS if thread_count > 1 else 0)


def measure_read_bandwidth(thread_count: int) -> float:
    """Return the bytes per second of the fastest of several passes over 512 MiB.

    A dot product reads two streams, which is faster than one. Its rows are too short for BLAS to use threads.
    """
    operands = np.ones((2, thread_count, 8192 // thread_count, 8192), np.float32)
    with ThreadPoolExecutor(thread_count) as executor:
        durations = [measure_wall_time(lambda: list(executor.map(np.vecdot, *operands))) for _ in range(10)]
    return operands.nbytes / min(durations)


def benchmark_decoders(models: Sequence[TransformerModel], options: Options) -> None:
    bandwidths = {thread_count: measure_read_bandwidth(thread_count) for thread_count in options.threads}
    columns = "model", "threads", "call", "tokens", *SESSIONS, "speedups", "net.run: share of bandwidth"
    print_header("Decoders: median (99th percentile) in ms", *columns)
    for model in filter(lambda model: model.is_decoder, models):
        for thread_count in options.threads:
            workload = model.make_decoder_workload()
            sessions = {name: open_session(name, workload, thread_count, True) for name in SESSIONS}
            # Copying the caches dominates the calls of an Interpreter, so one context length suffices for it.
            for tokens, names in ((PREFILL_LENGTH, SESSIONS), (model.cache_length - 2, IN_PLACE_INTERFACES)):
                for request in model.make_decoder_workload(tokens).requests:
                    calls = {name: sessions[name].make_call(request) for name in names}
                    latencies = measure_calls(calls, thread_count, options)
                    minimum_seconds = model.count_decode_bytes(tokens) / bandwidths[thread_count]
                    share = minimum_seconds / latencies["net.run"].median
                    cells = *format_latencies(latencies, SESSIONS), f"{share:.0%}"
                    if request.signature != "decode":
                        cells = *cells[:-1], "-"
                    print_row(model.name, thread_count, request.signature, tokens, *cells)
    print()
    for thread_count, bandwidth in bandwidths.items():
        print(f"Memory read bandwidth, threads={thread_count}: {bandwidth / 1e9:.1f} GB/s")


def measure_llama(executable: Path, gguf_path: Path, signature: str, thread_count: int) -> float:
    """Return the median seconds of a prefill or a decode step, with the faster attention implementation."""
    step_count = 16 if signature == "decode" else 1
    test = (0, step_count, PREFILL_LENGTH) if signature == "decode" else (PREFILL_LENGTH, 0, 0)
    flags = zip(("-p", "-n", "-d", "-t", "-r", "-fa"), (*test, thread_count, 2, "0,1"), strict=True)
    command = [executable, "-m", gguf_path, "-o", "json", *(str(item) for flag in flags for item in flag)]
    results = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return min(statistics.median(result["samples_ns"]) for result in results) * 1e-9 / step_count


def benchmark_llama(models: Sequence[TransformerModel], options: Options) -> None:
    if not options.llama_bench:
        print("\nThe llama section requires --llama-bench.")
        return
    print_header("llama.cpp: median in ms", "model", "threads", "call", "net.run", "llama.cpp", "speedup")
    for model in filter(lambda model: model.is_decoder and model.path.with_suffix(".gguf").exists(), models):
        workload, gguf_path = model.make_decoder_workload(), model.path.with_suffix(".gguf")
        for thread_count in options.threads:
            session = open_session("net.run", workload, thread_count, True)
            for request in workload.requests:
                calls = {"net.run": session.make_call(request)}
                # llama-bench is a separate process, so it runs between two measurements of circlet.
                before = measure_calls(calls, 1, options)["net.run"].median
                peer_seconds = measure_llama(options.llama_bench, gguf_path, request.signature, thread_count)
                seconds = (before + measure_calls(calls, 1, options)["net.run"].median) / 2
                cells = f"{seconds * 1e3:.1f}", f"{peer_seconds * 1e3:.1f}", f"{peer_seconds / seconds:.2f}"
                print_row(model.name, thread_count, request.signature, *cells)


def make_encoder_calls(workload: Workload, thread_count: int) -> dict[str, Call]:
    [request] = workload.requests
    calls = {name: open_session(name, workload, thread_count, False).make_call(request) for name in SESSIONS}
    if importlib.util.find_spec("openvino"):
        inputs = list(request.inputs.values())
        # OpenVINO cannot read weights that are stored after the flatbuffer, as ai-edge-quantizer writes them.
        with tempfile.NamedTemporaryFile(suffix=".tflite") as model_file:
            flatbuffer_utils.write_model(flatbuffer_utils.read_model(workload.model_path), model_file.name)
            try:
                calls["OpenVINO"] = make_openvino_call(model_file.name, inputs, thread_count)
            except Exception as error:  # its errors for unsupported operators have no narrower base class
                print(f"OpenVINO cannot run {workload.model_path}: {error}", file=sys.stderr)
    return calls


def benchmark_encoders(models: Sequence[TransformerModel], options: Options) -> None:
    names = *SESSIONS, "OpenVINO"
    print_header("Encoders: median (99th percentile) in ms", "model", "threads", *names, "speedups")
    speedups_by_category = {}
    for model in filter(lambda model: not (model.is_decoder or model.has_dynamic_length), models):
        for thread_count in options.threads:
            calls = make_encoder_calls(model.make_encoder_workload(), thread_count)
            latencies = measure_calls(calls, thread_count, options)
            print_row(model.name, thread_count, *format_latencies(latencies, names))
            category = "quantized" if model.has_quantized_weights else "float", thread_count
            speedup = compute_speedups(get_medians(latencies))["net.run"]
            speedups_by_category.setdefault(category, []).append(speedup)
    print()
    for (weights, thread_count), speedups in speedups_by_category.items():
        summary = f"median {statistics.median(speedups):.2f}, minimum {min(speedups):.2f}"
        print(f"Speedup of net.run, {weights} weights, threads={thread_count}: {summary}")


def measure_unseen_lengths(workload: Workload, thread_count: int) -> dict[str, np.ndarray]:
    """Return the seconds of the first call for each unseen length, including resizing and allocation."""
    sessions = {name: open_session(name, workload, thread_count, False) for name in SESSIONS}
    durations = {name: [] for name in sessions}
    for request in workload.requests:
        for name, session in sessions.items():
            time.sleep(THREAD_COOLDOWN_SECONDS if thread_count > 1 else 0)
            start_time = time.perf_counter()
            session.make_call(request)()
            durations[name].append(time.perf_counter() - start_time)
    return {name: np.array(values[len(WARM_UP_LENGTHS) :]) for name, values in durations.items()}


def benchmark_lengths(models: Sequence[TransformerModel], options: Options) -> None:
    print_header("Unseen lengths", "model", "threads", "measure", *SESSIONS, "speedups")
    for model in filter(lambda model: model.has_dynamic_length, models):
        workload = model.make_encoder_workload([*WARM_UP_LENGTHS, *UNSEEN_LENGTHS])
        for thread_count in options.threads:
            durations = run_with_cold_cache(measure_unseen_lengths, workload, thread_count)
            for measure, statistic in (("total", np.sum), ("median", np.median), ("maximum", np.max)):
                seconds = {name: statistic(values) for name, values in durations.items()}
                cells = [f"{value * 1e3:.1f}" for value in seconds.values()]
                speedups = format_speedups(compute_speedups(seconds))
                print_row(model.name, thread_count, f"{measure} (ms)", *cells, speedups)
            peer_durations = durations[min(LITERT_SESSIONS, key=lambda name: durations[name].sum())]
            minimums = {name: (peer_durations / durations[name]).min() for name in CIRCLET_SESSIONS}
            print_row(
                model.name, thread_count, "worst length", *"-" * len(SESSIONS), format_speedups(minimums)
            )
        costs = measure_startup(workload, 1, round_count=1)
        peaks = {name: f"{cost.peak_megabytes:.0f}" for name, cost in costs.items()}
        peaks["net.run"] += f" ({peaks['empty cache']} with an empty cache)"
        print_row(model.name, 1, "peak memory (MiB)", *map(peaks.get, SESSIONS), "-")


def measure_startup(workload: Workload, thread_count: int, round_count: int) -> dict[str, ProcessCost]:
    """Return the cost of `net.run` with an empty code cache, and each interface's median with a warm one."""
    with tempfile.TemporaryDirectory() as directory:
        costs = {"empty cache": measure_process("net.run", workload, thread_count, directory)}
        rounds = [
            [measure_process(name, workload, thread_count, directory) for name in SESSIONS]
            for _ in range(round_count)
        ]
    return costs | dict(zip(SESSIONS, map(ProcessCost._make, np.median(rounds, axis=0)), strict=True))


def benchmark_startup(models: Sequence[TransformerModel], options: Options) -> None:
    columns = "model", "threads", "net.run, empty cache", *SESSIONS, "speedups", "net.run: memory ratio"
    print_header("First result with imports, in s (peak memory in MiB)", *columns)
    cases = [
        (model.make_decoder_workload(), thread_count, 3 if thread_count == 1 else 1)
        for model in models
        for thread_count in options.threads
        if model.is_decoder
    ]
    if "CIRCLET_ZOO" in os.environ:
        networks = [TransformerModel(find_zoo_model(name)) for name in STARTUP_MODEL_NAMES]
        cases += [(network.make_encoder_workload(), 1, 5) for network in networks]
    for workload, thread_count, round_count in cases:
        costs = measure_startup(workload, thread_count, round_count)
        cells = [f"{cost.seconds:.2f} ({cost.peak_megabytes:.0f})" for cost in costs.values()]
        speedups = format_speedups(compute_speedups({name: costs[name].seconds for name in SESSIONS}))
        ratio = costs["net.run"].peak_megabytes / min(costs[name].peak_megabytes for name in LITERT_SESSIONS)
        print_row(Path(workload.model_path).stem, thread_count, *cells, speedups, f"{ratio:.2f}")


SECTIONS = {
    "decoders": benchmark_decoders,
    "llama": benchmark_llama,
    "encoders": benchmark_encoders,
    "lengths": benchmark_lengths,
    "startup": benchmark_startup,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path, help="model files")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS, help="default: all")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], help="thread counts; default: 1 2")
    parser.add_argument("--seconds", type=float, default=0.5, help="measurement time per interface and row")
    parser.add_argument("--llama-bench", type=Path, help="path of llama.cpp's llama-bench")
    options = parser.parse_args()
    models = list(map(TransformerModel, options.models))
    print(f"Speedups are listed in the order {' / '.join(CIRCLET_SESSIONS)}.")
    for name in options.sections:
        SECTIONS[name](models, options)


if __name__ == "__main__":
    main()
