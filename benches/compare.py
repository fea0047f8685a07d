#!/usr/bin/env python3
"""Times Consort and its peers in turn, and prints each workload's ratio to the fastest peer, as a table and a chart.

    compare.py PEERS [--rounds N] [--gguf FILE] [--rust PROGRAM] [--ours PROGRAM] [WORKLOAD...]

PEERS is a folder with pytorch.py, llamacpp.py and, in rust/, a crate for Burn and candle. Run this with a Python that
has their packages. They are called as `pytorch.py [--compile] WORKLOAD`, `llamacpp.py GGUF` and `PROGRAM WORKLOAD`.
Each does the work that benches/workloads.rs defines, and prints a line of JSON for each library and workload:

    {"peer": "pytorch", "workload": "mlp", "seconds": 0.0017}
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

SMALL = ["dispatch", "roundtrip", "chain", "matmul", "mlp", "cnn"]
TOKENS = ["prefill", "decode"]
WORKLOADS = [*SMALL, "tracked", "mlp-dp2", "cnn-dp2", "gpt2", "gpt2-bf16", *TOKENS]


def build(folder: Path, *target: str) -> str:
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics", *target]
    messages = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    built = [message for message in map(json.loads, messages) if message.get("executable")]
    return str(next(message for message in built if not target or message["target"]["name"] in target)["executable"])


def measure(command: list[str], workload: str) -> dict[str, tuple[float, int]]:
    """Each peer's seconds, and the program's peak memory in bytes."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        lines = [json.loads(line) for line in process.stdout if line.startswith("{")]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {line["peer"]: (line["seconds"], peak) for line in lines if line["workload"] == workload}


def show(seconds: float) -> str:
    scale, unit = next(pair for pair in [(1, "s"), (1e3, "ms"), (1e6, "µs"), (1e9, "ns")] if seconds * pair[0] >= 1)
    return f"{seconds * scale:.3g} {unit}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", type=Path)
    parser.add_argument("workloads", nargs="*", default=[])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gguf", help="the model for prefill and decode")
    parser.add_argument("--rust", help="the Burn and candle program, if it is built already")
    parser.add_argument("--ours", help="our benchmark, if it is built already")
    options = parser.parse_intermixed_args()
    names = options.workloads or [name for name in WORKLOADS if options.gguf or name not in TOKENS]
    if not options.peers.is_dir() or options.rounds < 1 or set(names) - set(WORKLOADS):
        parser.error(f"it needs a folder, a round or more, and workloads among {', '.join(WORKLOADS)}")
    if set(names) & set(TOKENS) and not options.gguf:
        parser.error("prefill and decode need --gguf")
    os.environ["CONSORT_BENCH_GGUF"] = options.gguf or ""
    ours = options.ours or build(Path(__file__).parent, "--bench", "workloads")
    rust = options.rust or (build(options.peers / "rust") if set(names) & set(SMALL) else "")
    torch = [sys.executable, str(options.peers / "pytorch.py")]

    print("| Workload | Consort | Fastest peer | Ratio | Range | Other peers |\n| --- | --- | --- | --- | --- | --- |")
    ratios, notes = {}, []
    for name in names:
        llama = [sys.executable, str(options.peers / "llamacpp.py"), options.gguf]
        commands = [[ours, name], llama if name in TOKENS else [*torch, name]]
        commands += [[rust, name]] * (name in SMALL) + [[*torch, "--compile", name]] * (name in ("chain", "mlp", "cnn"))
        times, peaks = defaultdict(list), {}
        for command in commands * options.rounds:
            for peer, (seconds, peaks[peer]) in measure(command, name).items():
                times[peer].append(seconds)
        own = times.pop("consort")
        (best, fastest), *others = sorted((statistics.median(seconds), peer) for peer, seconds in times.items())
        ratios[name], rounds = best / statistics.median(own), [a / b for a, b in zip(times[fastest], own, strict=True)]
        rest = ", ".join(f"{peer} {show(seconds)}" for seconds, peer in others)
        cells = [f"`{name}`", show(statistics.median(own)), f"{fastest} {show(best)}", f"{ratios[name]:.2f}"]
        print(f"| {' | '.join(cells)} | {min(rounds):.2f}-{max(rounds):.2f} | {rest} |", flush=True)
        if name == "gpt2":
            notes.append(
                "gpt2's peak memory: " + ", ".join(f"{peer} {peak / 1e9:.2f} GB" for peer, peak in peaks.items())
            )
    print(*notes, "", sep="\n")
    for name, ratio in ratios.items():
        bar = ("█" * min(round(10 * ratio), 70)).ljust(10)
        print(f"{name:10} {bar[:10]}|{bar[10:]} {ratio:.2f}")
    print("A bar that passes the line is faster than every peer.")


if __name__ == "__main__":
    main()
