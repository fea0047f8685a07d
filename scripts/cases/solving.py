"""A case, its random inputs, and its expected values."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from .operators import BOOL, INF, NAN, OPERATORS, TOLERANCES

SPECIAL = torch.tensor([0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, 1e-30, 20, -20, 100, -110, 1e30, -1e30, INF, -INF, NAN])


@dataclass
class Case:
    op: str
    inputs: Sequence[Tensor]
    args: dict[str, Any]
    gradients: bool = True

    def tolerance(self, outputs: Iterable[Tensor]) -> float:
        """That of the coarsest float involved."""
        return max(TOLERANCES.get(tensor.dtype, 0) for tensor in [*self.inputs, *outputs])


def case(op: str, *inputs: Tensor, gradients: bool = True, **args: object) -> Case:
    return Case(op, inputs, args, gradients)


def values(dtype: torch.dtype, *shape: int) -> Tensor:
    if dtype.is_floating_point:
        return (torch.rand(shape, dtype=torch.float64) * 4 - 2).to(dtype)
    return torch.randint(-9 if dtype.is_signed else 0, 2 if dtype == BOOL else 10, shape).to(dtype)


def positives(dtype: torch.dtype, *shape: int) -> Tensor:
    return values(dtype, *shape).abs() + 1


def indices(count: int, *shape: int) -> Tensor:
    return torch.randint(count, shape)


def evaluate(case: Case, inputs: Sequence[Tensor], cotangent: Tensor | None) -> dict[str, Tensor]:
    """The outputs and, given a cotangent, the gradients, under their names in a case file."""
    inputs = [x.detach().requires_grad_(cotangent is not None and x.is_floating_point()) for x in inputs]
    result = OPERATORS[case.op](*inputs, **case.args)
    outputs = [result] if isinstance(result, Tensor) else result
    if cotangent is not None and outputs[0].requires_grad:
        torch.autograd.backward(outputs[0], cotangent.to(outputs[0].dtype))
    gradients = {f"grad{k}": x.grad for k, x in enumerate(inputs) if x.grad is not None}
    return {f"out{k}": output.detach() for k, output in enumerate(outputs)} | gradients


def matches(got: Tensor, want: Tensor, tolerance: float) -> bool:
    if not want.is_floating_point():
        return torch.equal(got, want)
    got, want = got.double(), want.double()
    finite = want.isfinite()
    scale = max(1.0, want[finite].abs().sum().item() / max(1, int(finite.sum())))
    close = (got - want).abs() <= tolerance * (want.abs() + scale)
    return bool(torch.where(finite, close, (got == want) | got.isnan() & want.isnan()).all())


def solve(case: Case) -> tuple[dict[str, Tensor], float]:
    """All the tensors of a case, and its tolerance."""
    first = evaluate(case, case.inputs, None)["out0"]
    cotangent = values(first.dtype, *first.shape) if case.gradients and first.is_floating_point() else None
    native = evaluate(case, case.inputs, cotangent)
    exact = evaluate(case, [x.double() if x.is_floating_point() else x for x in case.inputs], cotangent)
    tensors = {name: exact[name].to(tensor.dtype) for name, tensor in native.items()}
    tolerance = case.tolerance(native.values())
    for name, want in tensors.items():
        if not matches(native[name], want, tolerance / 2):
            raise ArithmeticError(f"PyTorch itself misses {name} of {case}")
    if cotangent is not None and any(name.startswith("grad") for name in tensors):
        tensors["cotangent"] = cotangent
    return tensors | {f"in{k}": x for k, x in enumerate(case.inputs)}, tolerance


def as_json(value: object) -> object:
    """JSON has no infinities or NaN."""
    if isinstance(value, dict):
        return {name: as_json(member) for name, member in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def write(folder: Path, solved: Iterable[tuple[Case, tuple[dict[str, Tensor], float]]]) -> int:
    counts: Counter[str] = Counter()
    lines = []
    stored: dict[str, Tensor] = {}
    for case, (tensors, tolerance) in solved:
        name = f"{case.op}.{counts[case.op]}"
        counts[case.op] += 1
        args = as_json(case.args)
        lines.append(json.dumps({"id": name, "op": case.op, "args": args, "tolerance": tolerance}) + "\n")
        stored |= {f"{name}/{k}": v.clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cases.jsonl").write_text("".join(lines))
    save_file(stored, folder / "cases.safetensors")
    return len(lines)
