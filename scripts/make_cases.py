#!/usr/bin/env python3
"""Writes the project's own operator cases: seeded inputs, and PyTorch's results for them.

    python scripts/make_cases.py [FOLDER]

Needs torch and safetensors. Expected values are computed in f64 and rounded to the case's type. A case that PyTorch
itself misses at half the tolerance is an error. The operators and their arguments are in `cases/operators.py`.

`cases.jsonl` has a line for each case: `id`, `op`, `args` and `tolerance`. `cases.safetensors` holds `ID/inK` and
`ID/outK`. Where there is an `ID/cotangent`, `ID/gradK` is the gradient of `sum(out0 * cotangent)` for input K.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

from cases import basic, layers
from cases.operators import F32, OPERATORS
from cases.solving import Case, case, solve, write

FAMILIES = [
    basic.unary_cases,
    basic.binary_cases,
    basic.reduction_cases,
    basic.movement_cases,
    basic.product_cases,
    layers.window_cases,
    layers.norm_cases,
    layers.loss_cases,
    layers.attention_cases,
    basic.activation_cases,
    basic.scan_cases,
    basic.einsum_cases,
    layers.resampling_cases,
    layers.target_cases,
]
# Second derivatives are taken of this many of an operator's cases, and of more where its arguments choose among rules.
PENALTIES = 3
MORE_PENALTIES = ["attention", "cross_entropy", "vector_norm", "cumprod", "max_pool2d", "avg_pool2d", "gelu", "einsum"]


def cases() -> Iterator[Case]:
    """Each family has its own seed, so that a new case leaves the other families as they were."""
    for seed, family in enumerate(FAMILIES):
        torch.manual_seed(seed)
        yield from family()


def penalties(solved: list[tuple[Case, tuple[dict[str, torch.Tensor], float]]]) -> Iterator[Case]:
    """Second derivatives, of the small `f32` cases that have first ones and whose numbers are all finite and moderate."""
    counts: Counter[str] = Counter()
    for first, (tensors, _) in solved:
        floats = [x for x in tensors.values() if x.is_floating_point()]
        is_plain = all(x.dtype == F32 and 0 < x.numel() <= 400 and bool((x.abs() < 100).all()) for x in floats)
        # Class weights and given statistics have no gradient in PyTorch, and do here.
        is_whole = all(f"grad{k}" in tensors for k, x in enumerate(first.inputs) if x.is_floating_point())
        has_room = counts[first.op] < (12 if first.op in MORE_PENALTIES else PENALTIES)
        if "cotangent" in tensors and is_plain and is_whole and has_room:
            penalty = case("grad_penalty", *first.inputs, of=first.op, args=first.args)
            try:
                exact, _ = solve(penalty)
            except (ArithmeticError, RuntimeError):  # PyTorch's `f32` is too far off, or it has no second derivative.
                continue
            if all(bool(x.isfinite().all()) for x in exact.values()):
                counts[first.op] += 1
                yield penalty
    differentiable = {first.op for first, (tensors, _) in solved if "cotangent" in tensors}
    print(f"no second derivatives for {sorted(differentiable - counts.keys())}")


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "var..: degrees of freedom")
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent / "tests/conformance/cases"
    solved = [(case, solve(case)) for case in cases()]
    solved += [(case, solve(case)) for case in penalties(solved)]
    if missing := OPERATORS.keys() - {case.op for case, _ in solved}:
        sys.exit(f"no cases for {sorted(missing)}")
    print(f"{write(folder, solved)} cases for {len(OPERATORS)} operators in {folder}")


if __name__ == "__main__":
    main()
