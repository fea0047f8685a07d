#!/usr/bin/env python3
"""Times `consort run` beside onnxruntime, on the cases that `scripts/make_onnx_models.py` writes.

    compare_onnx.py CONSORT DIR [NAME...] [--rounds N] [--seconds S]

onnxruntime has its default optimizations and a thread for each core. A ratio above 1 means that Consort is faster.
Needs onnxruntime and safetensors.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime
from safetensors.numpy import load_file

CORES = len(os.sched_getaffinity(0))
WARM_UPS = 2
MIN_REPEATS, MAX_REPEATS = 5, 500


def time_onnxruntime(model: Path, inputs: Path, seconds: float) -> list[float]:
    """The session ends with this call, so its threads do not spin while Consort runs."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = CORES
    settings.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    arrays = load_file(inputs)
    for _ in range(WARM_UPS):
        session.run(None, arrays)
    times: list[float] = []
    while len(times) < MIN_REPEATS or (sum(times) < seconds and len(times) < MAX_REPEATS):
        start = time.perf_counter()
        session.run(None, arrays)
        times.append(time.perf_counter() - start)
    return times


def time_consort(consort: str, model: Path, inputs: Path, repeats: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        files = [str(model), "--inputs", str(inputs), "--outputs", f"{scratch}/outputs.safetensors"]
        command = [consort, "run", *files, "--device", "cpu", "--repeat", str(repeats), "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["seconds"]


def compare(consort: str, inputs: Path, rounds: int, seconds: float) -> str:
    """The two take turns, since the machine's own speed drifts. Consort repeats as often as onnxruntime did."""
    model = inputs.with_name("model.onnx")
    ours, theirs = [], []
    for _ in range(rounds):
        times = time_onnxruntime(model, inputs, seconds)
        theirs.append(statistics.median(times))
        ours.append(time_consort(consort, model, inputs, len(times)))
    own, peer = (1000 * statistics.median(medians) for medians in [ours, theirs])
    return f"{own:.2f} | {peer:.2f} | {peer / own:.2f}"


def describe(inputs: Path) -> str:
    """The shape of the main input, and the length of a decoder's past."""
    shapes = {name: array.shape for name, array in sorted(load_file(inputs).items())}
    main = next((name for name in shapes if name.startswith(("input", "pixel_values"))), next(iter(shapes)))
    past = next((f", past {shape[2]}" for name, shape in shapes.items() if name.startswith("past_key_values")), "")
    return " × ".join(map(str, shapes[main])) + past


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("consort")
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long onnxruntime is timed in each round")
    options = parser.parse_intermixed_args()
    known = sorted(model.parent.name for model in options.directory.glob("*/model.onnx"))
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"{options.directory} has no case named {', '.join(unknown)}")
    if not known:
        parser.error(f"{options.directory} has no cases")
    print("| Model | Input | Consort (ms) | onnxruntime (ms) | onnxruntime / Consort |")
    print("| --- | --- | ---: | ---: | ---: |")
    failed = False
    for name in options.names or known:
        for inputs in sorted((options.directory / name).glob("inputs*.safetensors"), key=lambda path: path.stem):
            try:
                cells = compare(options.consort, inputs, options.rounds, options.seconds)
            except subprocess.CalledProcessError:
                cells = "failed | |"
                failed = True
            print(f"| {name} | {describe(inputs)} | {cells} |", flush=True)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
