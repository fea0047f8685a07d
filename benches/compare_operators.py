#!/usr/bin/env python3
"""Times single operators on Consort and on PyTorch in turn, and prints the ratios, slowest first.

    compare_operators.py PEERS [--rounds N] [--ours PROGRAM] [PART_OF_A_NAME...]

PEERS is a folder with operators.py, which does the work of benches/operators and prints the same lines; the rest
is in research_operators.py. Run this with a Python that has PyTorch. A ratio is the peer's least time over ours. In the
sweep over rows, the peer is our own f32.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from compare import build, show


def least_times(commands: list[list[str]], rounds: int) -> dict[str, dict[str, float]]:
    """The seconds, by peer and then by case."""
    times: dict[str, dict[str, float]] = defaultdict(dict)
    for command in commands * rounds:
        for text in subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines():
            line = json.loads(text)
            cases = times[line["peer"]]
            cases[line["workload"]] = min(line["seconds"], cases.get(line["workload"], line["seconds"]))
    return times


def print_operators(ours: dict[str, float], theirs: dict[str, float]) -> None:
    ratios = {name: seconds / ours[name] for name, seconds in theirs.items()}
    print("| Operator | Consort | PyTorch | Ratio |\n| --- | --- | --- | --- |")
    for name, ratio in sorted(ratios.items(), key=lambda pair: pair[1]):
        print(f"| `{name}` | {show(ours[name])} | {show(theirs[name])} | {ratio:.2f} |")
    print(f"\nThe geometric mean of {len(ratios)} ratios is {statistics.geometric_mean(ratios.values()):.2f}.\n")


def print_sweep(sweeps: dict[str, dict[int, float]]) -> None:
    """A step is how much the time for each row grows from one count of rows to the next."""
    print("| Weights | Ratio at 1 row | At 8 | At 128 | Least ratio | Largest step |\n|" + " --- |" * 6)
    for kind, times in sweeps.items():
        ratios = {rows: sweeps["f32"][rows] / seconds for rows, seconds in times.items() if rows in sweeps["f32"]}
        steps = {more: times[more] / more / (times[fewer] / fewer) for fewer, more in pairwise(sorted(times))}
        cells = [f"{ratios[rows]:.2f}" if rows in ratios else "" for rows in (1, 8, 128)]
        for figures, worst in ((ratios, min), (steps, max)):
            figure, rows = worst(((figure, rows) for rows, figure in figures.items()), default=(0, 0))
            cells.append(f"{figure:.2f}, at {rows}" if rows else "")
        print(f"| `{kind}` | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", type=Path)
    parser.add_argument("names", nargs="*", default=[])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ours", help="our benchmark, if it is built already")
    options = parser.parse_intermixed_args()
    if not options.peers.is_dir() or options.rounds < 1:
        parser.error("it needs a folder, and a round or more")
    ours = options.ours or build(Path(__file__).parent, "--bench", "operators")
    torch = [sys.executable, str(options.peers / "operators.py")]
    # With these limits glibc keeps freed memory, so PyTorch takes no page faults, as we take none.
    reusing = ["env", f"MALLOC_MMAP_THRESHOLD_={1 << 30}", f"MALLOC_TRIM_THRESHOLD_={1 << 31}"]
    research = [*reusing, sys.executable, str(Path(__file__).with_name("research_operators.py"))]
    times = least_times([[*command, *options.names] for command in [[ours], torch, research]], options.rounds)
    for peer in ["pytorch", "pytorch-research"]:
        if times[peer]:
            print_operators(times["consort"], times[peer])
    sweeps: dict[str, dict[int, float]] = {"f32": {}}
    for name, seconds in times["consort"].items():
        if match := re.fullmatch(r"rows_(.+)_(\d+)", name):
            sweeps.setdefault(match[1], {})[int(match[2])] = seconds
    if any(sweeps.values()):
        print_sweep(sweeps)


main()
