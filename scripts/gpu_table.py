#!/usr/bin/env python3
"""Prints the lines of JSON that `test-gpu bench` gathers as a table, with PyTorch's time over each of ours."""

import json
import sys
from pathlib import Path


def cell(seconds: float | None, peer: float | None) -> str:
    if seconds is None:
        return ""
    return f"{1e3 * seconds:.4g} ms" + (f", {peer / seconds:.2f}" if peer else "")


def main() -> None:
    rows: dict[str, dict[str, float]] = {}
    columns = {"PyTorch": None}
    for line in map(json.loads, Path(sys.argv[1]).read_text().splitlines()):
        column = "PyTorch"
        if line["peer"] == "consort":
            column = f"`{line['device']}`" + ("" if line["deterministic"] == "on" else ", not deterministic")
        columns[column] = None
        rows.setdefault(line["workload"], {})[column] = line["seconds"]

    print("| Workload |", " | ".join(columns), "|\n| --- |" + " --- |" * len(columns))
    for workload, times in rows.items():
        peer = times.get("PyTorch")
        cells = [cell(times.get(column), None if column == "PyTorch" else peer) for column in columns]
        print(f"| `{workload}` |", " | ".join(cells), "|")
    print("\nEach cell has a time and then PyTorch's time over it. An empty one was not run, or failed.")


main()
