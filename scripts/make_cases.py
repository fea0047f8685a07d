#!/usr/bin/env python3
"""Writes the project's own operator cases: seeded inputs, and PyTorch's results for them.

    python scripts/make_cases.py [FOLDER]

Needs torch and safetensors. Expected values are computed in f64 and rounded to the case's type. A case that PyTorch
itself misses at half the tolerance is an error. The operators and their arguments are in `OPERATORS`, and
`tests/conformance/operators.rs` has the other side.

`cases.jsonl` has a line for each case: `id`, `op`, `args` and `tolerance`. `cases.safetensors` holds `ID/inK` and
`ID/outK`. Where there is an `ID/cotangent`, `ID/gradK` is the gradient of `sum(out0 * cotangent)` for input K.
"""

import json
import math
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
I64, I32, I8, U8, BOOL = torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool
DTYPES = {"f32": F32, "f16": F16, "bf16": BF16, "i64": I64, "i32": I32, "i8": I8, "u8": U8, "bool": BOOL}
TOLERANCES = {F32: 1e-4, F16: 4e-3, BF16: 3e-2}
INF, NAN = math.inf, math.nan

UNARY = ["neg", "abs", "sign", "floor", "ceil", "round", "sin", "cos", "tanh", "erf", "sigmoid", "exp"]
OF_POSITIVES = ["log", "log1p", "sqrt", "rsqrt", "reciprocal"]
PREDICATES = ["isnan", "isinf", "logical_not"]
ARITHMETIC = ["add", "sub", "mul", "div", "remainder", "pow", "maximum", "minimum"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
LOGICAL = ["logical_and", "logical_or"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor"]
REDUCTIONS = ["sum", "mean", "amax", "amin", "any", "all", "var"]

Operator = Callable[..., Tensor | Sequence[Tensor]]


def binary(name: str) -> Operator:
    return lambda x, y=None, scalar=None: getattr(torch, name)(x, scalar if y is None else y)


def reduction(name: str) -> Operator:
    return lambda x, dims, **args: getattr(torch, name)(x, dim=dims, **args)


def key(slices: list[Any]) -> tuple[int | slice, ...]:
    return tuple(each if isinstance(each, int) else slice(*each) for each in slices)


def slice_assign(x: Tensor, values: Tensor, slices: list[Any]) -> Tensor:
    x = x.clone()
    x[key(slices)] = values
    return x


def topk(x: Tensor, k: int, dim: int) -> list[Tensor]:
    """PyTorch leaves the order of ties open; ours is that of a stable sort."""
    return [each.narrow(dim, 0, k) if x.dim() else each for each in x.sort(dim=dim, descending=True, stable=True)]


def batch_norm(x: Tensor, *affine: Tensor, eps: float) -> list[Tensor]:
    weight, bias = (*affine, None, None)[:2]
    wide = x.detach().to(torch.promote_types(x.dtype, F32))
    dims = [0, *range(2, x.dim())]
    return [
        F.batch_norm(x, None, None, weight, bias, training=True, eps=eps),
        wide.mean(dims),
        wide.var(dims, correction=0),
    ]


def batch_norm_with(x: Tensor, mean: Tensor, variance: Tensor, *affine: Tensor, eps: float) -> Tensor:
    weight, bias = (*affine, None, None)[:2]
    return F.batch_norm(x, mean.detach(), variance.detach(), weight, bias, training=False, eps=eps)


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, causal: bool, scale: float | None = None
) -> Tensor:
    """Unlike PyTorch's, our causal mask is aligned to the last key."""
    if causal:
        seen = torch.ones(q.shape[2], k.shape[2], dtype=BOOL).tril(k.shape[2] - q.shape[2])
        mask = seen if mask is None else mask & seen if mask.dtype == BOOL else torch.where(seen, mask, -INF)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).flatten(-2)


OPERATORS: dict[str, Operator] = {
    **{name: getattr(torch, name) for name in UNARY + OF_POSITIVES + PREDICATES},
    **{name: binary(name) for name in ARITHMETIC + COMPARISONS + LOGICAL + BITWISE},
    **{name: reduction(name) for name in REDUCTIONS},
    **{name: getattr(torch, name) for name in ["argmax", "argmin", "cumsum", "softmax", "log_softmax", "matmul"]},
    **{name: getattr(torch, name) for name in ["where", "masked_fill", "clamp", "tril", "triu", "narrow", "chunk"]},
    **{name: getattr(torch, name) for name in ["reshape", "permute", "flip", "unsqueeze", "flatten", "arange"]},
    **{name: getattr(F, name) for name in ["relu", "silu", "gelu", "linear", "conv1d", "conv2d", "cross_entropy"]},
    **{name: getattr(F, name) for name in ["max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "mse_loss"]},
    **{name: getattr(F, name) for name in ["binary_cross_entropy", "binary_cross_entropy_with_logits"]},
    "full": lambda shape, value, dtype: torch.full(shape, value, dtype=DTYPES[dtype]),
    "cast": lambda x, dtype: x.to(DTYPES[dtype]),
    "sort": lambda x, dim, descending: x.sort(dim=dim, descending=descending, stable=True),
    "topk": topk,
    "expand": lambda x, shape: x.expand(shape),
    "squeeze": lambda x, dims: x.squeeze(dims),
    "repeat": lambda x, repeats: x.repeat(repeats),
    "split": lambda x, size, dim: x.split(size, dim),
    "slice": lambda x, slices: x[key(slices)],
    "slice_assign": slice_assign,
    "pad": lambda x, widths, value: F.pad(x, [width for pair in widths[::-1] for width in pair], value=value),
    "cat": lambda *parts, dim: torch.cat(parts, dim),
    "stack": lambda *parts, dim: torch.stack(parts, dim),
    "gather": lambda x, index, dim: x.gather(dim, index),
    "index_select": lambda x, index, dim: x.index_select(dim, index),
    "scatter_add": lambda x, index, source, dim: x.scatter_add(dim, index, source),
    "index_add": lambda x, index, source, dim: x.index_add(dim, index, source),
    "embedding": lambda table, ids: F.embedding(ids, table),
    "one_hot": lambda ids, classes: F.one_hot(ids, classes),
    "layer_norm": lambda x, weight=None, bias=None, *, eps: F.layer_norm(x, x.shape[-1:], weight, bias, eps),
    "rms_norm": lambda x, weight=None, *, eps: F.rms_norm(x, x.shape[-1:], weight, eps),
    "batch_norm": batch_norm,
    "batch_norm_with": batch_norm_with,
    "attention": attention,
    "rope": rope,
}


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


def write(folder: Path, solved: Iterable[tuple[Case, tuple[dict[str, Tensor], float]]]) -> int:
    counts: Counter[str] = Counter()
    lines = []
    stored: dict[str, Tensor] = {}
    for case, (tensors, tolerance) in solved:
        name = f"{case.op}.{counts[case.op]}"
        counts[case.op] += 1
        # JSON has no infinities or NaN.
        args = {k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in case.args.items()}
        lines.append(json.dumps({"id": name, "op": case.op, "args": args, "tolerance": tolerance}) + "\n")
        stored |= {f"{name}/{k}": v.clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cases.jsonl").write_text("".join(lines))
    save_file(stored, folder / "cases.safetensors")
    return len(lines)


SPECIAL = torch.tensor([0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, 1e-30, 20, -20, 100, -110, 1e30, -1e30, INF, -INF, NAN])


def unary_cases() -> Iterator[Case]:
    functions: list[tuple[str, dict[str, Any]]] = [
        *((op, {}) for op in [*UNARY, *OF_POSITIVES, *PREDICATES, "relu", "silu"]),
        *(("gelu", {"approximate": approximate}) for approximate in ["none", "tanh"]),
        ("clamp", {"min": -1, "max": 0.5}),
    ]
    for op, args in functions:
        draw = positives if op in OF_POSITIVES else values
        for x in [draw(F32, 37), draw(F32), draw(F32, 2, 0), draw(F16, 9), draw(BF16, 3, 3)]:
            yield case(op, x, **args)
        # PyTorch's own vector and scalar code disagree on the GELU of infinity.
        yield case(op, SPECIAL[~SPECIAL.isinf()] if op == "gelu" else SPECIAL, gradients=False, **args)
        if op not in ["silu", "gelu"]:
            yield case(op, values(I32, 7), **args)
    yield case("clamp", torch.tensor([-2, -1, 0, 0.5, 1]), min=-1, max=0.5)
    for op in ["abs", "relu", "sqrt"]:
        yield case(op, torch.tensor([0.0, 1, -1]))
    yield case("sign", values(BOOL, 4))
    yield case("gelu", torch.tensor([INF, -INF, 30, -30]), approximate="tanh")
    for source in DTYPES.values():
        for target in DTYPES:
            # A negative float has no defined value as a `u8`.
            draw = positives if target == "u8" and source.is_floating_point else values
            yield case("cast", draw(source, 5), dtype=target)
    yield case("cast", torch.tensor([127, 128, 255, 256, -129, 2**40 + 3]), dtype="i8")
    for target in ["f16", "bf16", "bool"]:
        yield case("cast", SPECIAL, dtype=target, gradients=False)


def binary_cases() -> Iterator[Case]:
    special = torch.tensor([0.0, -0.0, 1, -1, 2, -2.5, INF, -INF, NAN])
    for op in ARITHMETIC + COMPARISONS + LOGICAL:
        left, right = positives if op == "pow" else values, positives if op in ["div", "remainder", "pow"] else values
        yield case(op, left(F32, 2, 1, 5), right(F32, 3, 1))
        yield case(op, left(F32), right(F32, 19))
        yield case(op, left(F32, 0, 3), right(F32, 3))
        for dtype in [F16, BF16, I64, I8, U8]:
            yield case(op, left(dtype, 5), right(dtype, 5))
        yield case(op, left(I32, 4), right(F16, 4))
        yield case(op, special[:, None], special, gradients=False)
        if op not in ["maximum", "minimum", *LOGICAL]:
            yield case(op, left(F32, 5), scalar=-1.5)
            yield case(op, left(I32, 5), scalar=3)
    for op in ["maximum", "minimum"]:
        yield case(op, torch.tensor([1.0, 2, 3]), torch.tensor([3.0, 2, 1]))
    yield case("pow", torch.tensor([[0.0], [2]]), torch.tensor([0.0, 1, 2]))
    yield case("pow", torch.tensor([-1.5, 2], dtype=BF16), torch.tensor(-0.995, dtype=F16))
    yield case("remainder", torch.tensor([[-3.0], [3]]), torch.tensor([0, INF, -INF, 0.7]))
    yield case("remainder", torch.tensor([-65504, 1], dtype=F16), torch.tensor([50, -65504], dtype=F16))
    for op in ["eq", "lt", "remainder"]:
        yield case(op, torch.tensor([0, 253, 255], dtype=U8), scalar=-3)
    yield case("remainder", values(I64, 9), -positives(I64, 9))
    for op in ["add", "mul"]:
        yield case(op, torch.tensor([127, -128, 100], dtype=I8), torch.tensor([1, -1, 100], dtype=I8))
        yield case(op, torch.tensor([2**53 + 1, -(2**62)]), scalar=1)
    for op in ["add", "mul", "maximum", "eq", *LOGICAL, *BITWISE]:
        yield case(op, values(BOOL, 2, 4), values(BOOL, 4))
    for op in BITWISE:
        yield case(op, values(I64, 2, 1), values(I32, 5))
        yield case(op, values(U8, 5), scalar=6)
    for dtype in [F32, BF16, I64]:
        yield case("where", values(BOOL, 3, 1), values(dtype, 4), values(dtype, 2, 3, 4))
        yield case("masked_fill", values(dtype, 3, 4), values(BOOL, 4), value=-INF if dtype != I64 else 7)
    yield case("where", values(BOOL), values(F32), values(I32))


def reduction_cases() -> Iterator[Case]:
    odd = torch.tensor([[1, NAN, 2, NAN], [INF, 1, -INF, 0], [-INF, -INF, 3, 3], [0, 0, 0, 0]])
    for op in REDUCTIONS:
        extra: dict[str, Any] = {"correction": 0} if op == "var" else {}
        yield case(op, values(F32, 2, 3, 5), dims=[0, -1], keepdim=True, **extra)
        yield case(op, values(F32), dims=[], keepdim=False, **extra)
        yield case(op, values(F32, 0, 3), dims=[1], keepdim=False, **extra)
        yield case(op, values(F16, 4, 3), dims=[0], keepdim=False, **extra)
        yield case(op, values(BF16, 3, 4), dims=[1], keepdim=False, **extra)
        yield case(op, odd, dims=[1], keepdim=False, gradients=False, **extra)
        if op not in ["mean", "var"]:
            for dtype in [I8, U8, BOOL]:
                yield case(op, values(dtype, 3, 4), dims=[1], keepdim=False)
        if op not in ["amax", "amin", "var"]:
            yield case(op, values(F32, 0, 3), dims=[0], keepdim=False)
    for op in ["amax", "amin"]:
        yield case(op, odd[2:], dims=[1], keepdim=False)
    yield case("var", values(F32, 3, 9) + 100, dims=[1], keepdim=False, correction=1)
    yield case("var", torch.tensor([3e19, *range(8)]), dims=[0], keepdim=False, correction=1)
    yield case("sum", positives(BF16, 3001), dims=[0], keepdim=False, gradients=False)
    for x in [values(F32, 3, 19), values(F32), values(F32, 0, 3), values(F16, 4, 3), values(BF16, 3, 4), odd]:
        for op in ["argmax", "argmin"]:
            yield case(op, x, dim=-1, keepdim=x.dtype == F16)
        for op in ["cumsum", "softmax", "log_softmax"]:
            yield case(op, x, dim=0 if x.dtype == F16 else -1, gradients=x is not odd)
        yield case("sort", x, dim=0, descending=x.dtype != F32)
        yield case("topk", x, dim=-1, k=min(2, x.numel()))
    for dtype in [I32, U8]:
        yield case("argmax", values(dtype, 9, 2), dim=0, keepdim=False)
        yield case("cumsum", values(dtype, 2, 9), dim=1)
        yield case("sort", values(dtype, 23), dim=0, descending=True)
    for op in ["softmax", "log_softmax"]:
        yield case(op, values(F32, 2, 9) * 500, dim=1)


def movement_cases() -> Iterator[Case]:
    for dtype in [F32, BF16, I64, BOOL]:
        x = values(dtype, 2, 3, 4)
        yield case("reshape", x, shape=[4, -1])
        yield case("expand", x[:, :1], shape=[2, -1, 3, 4])
        yield case("permute", x, dims=[2, 0, -2])
        yield case("flip", x, dims=[0, -1])
        yield case("narrow", x, dim=-1, start=-3, length=2)
        yield case("pad", x, widths=[[0, 0], [2, -1], [0, 1]], value=1)
        yield case("tril", x, diagonal=-1)
        yield case("triu", x, diagonal=1)
        yield case("cat", x, values(dtype, 2, 0, 4), values(dtype, 2, 1, 4), dim=1)
        yield case("stack", x[0], x[1], dim=-1)
        yield case("gather", x, indices(3, 2, 5, 3), dim=1)
        yield case("index_select", x, indices(4, 5), dim=-1)
        yield case("scatter_add", x, indices(3, 2, 4, 3), values(dtype, 2, 4, 3), dim=1)
        yield case("index_add", x, indices(2, 3), values(dtype, 3, 3, 4), dim=0)
        yield case("embedding", x[0], indices(3, 2, 3))
        yield case("squeeze", x[:1, :, :1], dims=[0, 1, -1])
        yield case("unsqueeze", x[0], dim=-2)
        yield case("flatten", x, start_dim=1, end_dim=-1)
        yield case("split", x, size=3, dim=2)
        yield case("chunk", x, chunks=2, dim=1)
        yield case("repeat", x[0, :2], repeats=[2, 1, 2])
        yield case("slice", x, slices=[-1, [1, None, 1], [-9, 9, 3]])
        yield case("slice_assign", x, values(dtype, 2), slices=[[0, None, 1], 1, [1, 4, 2]])
    for x in [values(F32), values(F32, 0, 2)]:
        yield case("reshape", x, shape=[1, -1])
        yield case("expand", x, shape=[3, *x.shape])
        yield case("permute", x, dims=list(range(x.dim()))[::-1])
        yield case("flip", x, dims=[0])
        yield case("stack", x, x, dim=0)
        yield case("squeeze", x, dims=[0])
        yield case("flatten", x, start_dim=0, end_dim=-1)
        yield case("repeat", x, repeats=[2, 3])
        yield case("index_select", x, indices(1, 1), dim=-1)
    yield case("slice", values(F32, 4, 2), slices=[[3, 1, 1]])
    yield case("gather", values(F32, 3), indices(3, 4, 0), dim=0)
    yield case("chunk", values(F32, 5), chunks=4, dim=0)
    yield case("cat", values(F16, 2), values(I64, 3), values(F32, 1), dim=0)
    yield case("embedding", values(F32, 3, 2), indices(3, 0))
    for ids in [indices(5, 2, 3), indices(5), indices(5, 0)]:
        yield case("one_hot", ids, classes=5)
    for start, end, step in [(0, 7, 1), (9, -4, -3), (2, 2, 1), (-1, 1, 0.3), (2**53, 2**53 + 3, 1)]:
        yield case("arange", start=start, end=end, step=step)
    for name in DTYPES:
        yield case("full", shape=[2, 3], value=2.7, dtype=name)
    yield case("full", shape=[], value=-INF, dtype="f16")
    yield case("full", shape=[0, 2], value=1, dtype="i32")


def product_cases() -> Iterator[Case]:
    shapes: list[tuple[list[int], list[int]]] = [
        ([5], [5]),
        ([5], [2, 5, 3]),
        ([2, 3, 5], [5]),
        ([2, 1, 3, 4], [3, 4, 2]),
        ([17, 19], [19, 9]),
        ([3, 0], [0, 2]),
        ([0, 3], [3, 2]),
    ]
    for left, right in shapes:
        yield case("matmul", values(F32, *left), values(F32, *right))
    for dtype in [F32, F16, BF16, I64]:
        yield case("matmul", values(dtype, 2, 3, 7), values(dtype, 7, 4))
        yield case("linear", values(dtype, 2, 3, 7), values(dtype, 4, 7), values(dtype, 4))
    yield case("linear", values(F32, 7), values(F32, 4, 7))
    yield case("linear", values(F32, 0, 7), values(F32, 4, 7), values(F32, 4))


def window_cases() -> Iterator[Case]:
    plain: dict[str, Any] = {"stride": [1, 1], "padding": [0, 0], "dilation": [1, 1]}
    for dtype in TOLERANCES:
        x, weight, bias = values(dtype, 2, 4, 5, 6), values(dtype, 6, 2, 3, 2), values(dtype, 6)
        yield case("conv2d", x, weight, bias, stride=[2, 1], padding=[1, 2], dilation=[1, 2], groups=2)
        yield case("conv1d", x[:, :, 0], weight[..., 0], bias, stride=[2], padding=[3], dilation=[2], groups=2)
        for op in ["max_pool2d", "avg_pool2d"]:
            yield case(op, x[:, :2], kernel_size=[3, 2], stride=[2, 1], padding=[1, 1])
        yield case("adaptive_avg_pool2d", x[0], output_size=[3, 4])
    yield case("conv2d", values(F32, 3, 4, 4), values(F32, 2, 3, 1, 1), groups=1, **plain)
    yield case("conv2d", values(F32, 1, 3, 5, 5), values(F32, 3, 1, 3, 3), groups=3, **plain)
    yield case("conv2d", values(F32, 0, 2, 4, 4), values(F32, 2, 2, 3, 3), values(F32, 2), groups=1, **plain)
    for dtype in [I64, I8]:
        yield case("conv2d", values(dtype, 2, 4, 3, 4), values(dtype, 2, 2, 2, 3), values(dtype, 2), groups=2, **plain)
    ties = torch.tensor([[[1, 1, NAN, 0, -INF, -INF], [1, 1, 2, 0, -INF, -INF]]])
    for x in [ties, values(F32, 0, 1, 4, 4)]:
        for op in ["max_pool2d", "avg_pool2d"]:
            yield case(op, x, kernel_size=[2, 2], stride=[2, 2], padding=[0, 0])
    for size in [[1, 1], [5, 7]]:
        yield case("adaptive_avg_pool2d", values(F32, 1, 2, 3, 4), output_size=size)


def norm_cases() -> Iterator[Case]:
    for dtype in TOLERANCES:
        x, weight, bias = values(dtype, 2, 3, 19), values(dtype, 19), values(dtype, 19)
        yield case("layer_norm", x, weight, bias, eps=1e-5)
        yield case("rms_norm", x, weight, eps=1e-6)
        yield case("batch_norm", x, weight[:3], bias[:3], eps=1e-5)
        yield case("batch_norm_with", x, values(dtype, 3), positives(dtype, 3), weight[:3], bias[:3], eps=1e-5)
    for x in [values(F32, 5) + 30, values(F32, 0, 4), torch.zeros(2, 3)]:
        for op in ["layer_norm", "rms_norm"]:
            yield case(op, x, eps=1e-3)
    for x in [values(F32, 5, 2), values(F32, 2, 2, 3, 3)]:
        yield case("batch_norm", x, eps=1e-3)
        yield case("batch_norm_with", x, values(F32, 2), positives(F32, 2), eps=1e-3)


def loss_cases() -> Iterator[Case]:
    for dtype in TOLERANCES:
        for how in ["mean", "sum", "none"] if dtype == F32 else ["mean"]:
            x, target = values(dtype, 4, 5), values(dtype, 4, 5)
            yield case("cross_entropy", x, torch.tensor([4, 2, 0, 2]), reduction=how, ignore_index=0)
            yield case("mse_loss", x, target, reduction=how)
            yield case("binary_cross_entropy", x.sigmoid(), target.sigmoid(), reduction=how)
            yield case("binary_cross_entropy_with_logits", x, target.sigmoid(), reduction=how)
    for x, labels in [
        (values(F32, 5), indices(5)),
        (values(F32, 2, 3, 4), indices(3, 2, 4)),
        (values(F32, 0, 3), indices(3, 0)),
        (values(F32, 2, 157), torch.tensor([156, 0], dtype=U8)),
        (values(F32, 2, 3), torch.tensor([-100, -100])),
        (torch.tensor([[1000, -INF, 0], [-INF, 1, 2]]), torch.tensor([2, 1])),
    ]:
        yield case("cross_entropy", x, labels, reduction="mean", ignore_index=-100)
    for op in ["mse_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"]:
        yield case(op, values(F32).sigmoid(), values(F32).sigmoid(), reduction="mean")
        yield case(op, values(F32, 0), values(F32, 0), reduction="sum")
    target = torch.tensor([0.0, 1, 0, 1])
    yield case("binary_cross_entropy", torch.tensor([0.0, 0, 1, 1]), target, reduction="none")
    yield case("binary_cross_entropy_with_logits", torch.tensor([-200.0, -200, 200, 0]), target, reduction="none")


def attention_cases() -> Iterator[Case]:
    def qkv(dtype: torch.dtype, queries: int, keys: int) -> list[Tensor]:
        return [values(dtype, 2, 4, queries, 4), values(dtype, 2, 2, keys, 4), values(dtype, 2, 2, keys, 3)]

    blinding = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 0, 0, 1]]).bool()
    for dtype in TOLERANCES:
        yield case("attention", *qkv(dtype, 3, 3), causal=True)
        yield case("attention", *qkv(dtype, 3, 5), blinding, causal=False)
        yield case("attention", *qkv(dtype, 3, 5), values(dtype, 4, 1, 5), causal=False)
        for interleaved in [False, True]:
            angles = values(dtype, 3, 5)
            yield case("rope", values(dtype, 2, 2, 3, 10), angles.cos(), angles.sin(), interleaved=interleaved)
    for queries, keys in [(1, 9), (3, 7), (4, 2), (0, 3)]:
        yield case("attention", *qkv(F32, queries, keys), causal=True)
    q, k, v = qkv(F32, 2, 3)
    yield case("attention", q[:1], k, v, causal=False)
    yield case("attention", q, k[:1], v[:1], causal=True)
    yield case("attention", *qkv(F32, 3, 5), blinding, causal=True)
    yield case("attention", *qkv(F32, 3, 5), torch.where(blinding, 0.5, -INF), causal=False, scale=2.0)
    yield case("attention", values(F32, 1, 1, 67, 2), values(F32, 1, 1, 301, 2), values(F32, 1, 1, 301, 1), causal=True)
    for interleaved in [False, True]:
        yield case("rope", values(F32, 2, 3, 4), values(F32, 2, 1, 2), values(F32, 2, 1, 2), interleaved=interleaved)
        yield case("rope", values(F32, 0, 4), values(F32, 2), values(F32, 2), interleaved=interleaved)


FAMILIES = [
    unary_cases,
    binary_cases,
    reduction_cases,
    movement_cases,
    product_cases,
    window_cases,
    norm_cases,
    loss_cases,
    attention_cases,
]


def cases() -> Iterator[Case]:
    """Each family has its own seed, so that a new case leaves the other families as they were."""
    for seed, family in enumerate(FAMILIES):
        torch.manual_seed(seed)
        yield from family()


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "var..: degrees of freedom")
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent / "tests/conformance/cases"
    solved = [(case, solve(case)) for case in cases()]
    if missing := OPERATORS.keys() - {case.op for case, _ in solved}:
        sys.exit(f"no cases for {sorted(missing)}")
    print(f"{write(folder, solved)} cases for {len(OPERATORS)} operators in {folder}")


if __name__ == "__main__":
    main()
