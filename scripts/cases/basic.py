"""Cases for elementwise operators, reductions, views, indexing and products."""

from collections.abc import Iterator
from typing import Any

import torch

from .operators import (
    ACTIVATIONS,
    ARITHMETIC,
    BF16,
    BITWISE,
    BOOL,
    COMPARISONS,
    DTYPES,
    F16,
    F32,
    I8,
    I32,
    I64,
    INF,
    LOGICAL,
    NAN,
    OF_POSITIVES,
    PREDICATES,
    REDUCTIONS,
    TOLERANCES,
    U8,
    UNARY,
)
from .solving import SPECIAL, Case, case, indices, positives, values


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


def activation_cases() -> Iterator[Case]:
    functions: list[tuple[str, dict[str, Any]]] = [
        *((op, {}) for op in ACTIVATIONS),
        ("leaky_relu", {"negative_slope": 0.2}),
        ("elu", {"alpha": 1.5}),
    ]
    for op, args in functions:
        spread = 0.7 if op == "tan" else 3
        for dtype, shape in [(F32, [37]), (F32, []), (F32, [2, 0]), (F16, [9]), (BF16, [3, 3])]:
            yield case(op, values(dtype, *shape) * spread, **args)
        yield case(op, SPECIAL, gradients=False, **args)
        yield case(op, torch.tensor([-30.0, -3, 0, 3, 20, 30]), **args)
    for op in ["expm1", "tan", "atan"]:
        yield case(op, values(I32, 7))


def scan_cases() -> Iterator[Case]:
    odd = torch.tensor([[1, NAN, 2], [INF, 1, -INF], [-INF, -INF, -INF], [1000, 999, -1000]])
    yield case("logsumexp", odd, dims=[1], keepdim=False, gradients=False)
    yield case("logsumexp", values(F32, 3, 0), dims=[1], keepdim=True)
    yield case("logsumexp", values(I32, 5), dims=[0], keepdim=False)
    zeros = torch.tensor([[2.0, 0, 3, 0, 5], [0, 0, 0, 0, 0], [1, -2, 3, 0.5, 0]])
    for dtype in TOLERANCES:
        yield case("logsumexp", values(dtype, 2, 3, 5), dims=[0, -1], keepdim=True)
        yield case("cumprod", values(dtype, 5, 7), dim=1)
        yield case("normalize", values(dtype, 3, 5), p=2.0, dim=1)
    for x, dim in [(zeros, 0), (zeros, 1), (values(F32, 2, 9, 11), 1), (values(F32), 0), (values(F32, 2, 0), 1)]:
        yield case("cumprod", x, dim=dim)
    for dtype in [I8, BOOL]:
        yield case("cumprod", values(dtype, 2, 6), dim=1)
    for order in [0.0, 0.5, 1.0, 2.0, 3.0, -1.0, INF, -INF]:
        yield case("vector_norm", values(F32, 2, 3, 4), ord=order, dims=[0, 2], keepdim=True, gradients=order != 0)
        yield case("vector_norm", zeros, ord=order, dims=[1], keepdim=False, gradients=order > 0)
    yield case("vector_norm", values(BF16, 3, 70), ord=2.0, dims=[1], keepdim=False)
    yield case("vector_norm", values(F32, 2, 9, 8), ord=2.0, dims=[2, 1], keepdim=True)
    yield case("normalize", zeros, p=1.0, dim=0)
    for start, end, steps in [(0.0, 1.0, 11), (3.0, -2.5, 4), (2.0, 5.0, 1), (2.0, 5.0, 0)]:
        yield case("linspace", start=start, end=end, steps=steps)


def einsum_cases() -> Iterator[Case]:
    equations: dict[str, list[list[int]]] = {
        "bhqd,bhkd->bhqk": [[2, 2, 3, 4], [2, 2, 5, 4]],
        "ij,jk,kl,l": [[2, 3], [3, 4], [4, 5], [5]],
        "ii": [[4, 4]],
        "iijj->ji": [[3, 3, 2, 2]],
        "...ij, ...jk": [[2, 1, 3, 4], [5, 4, 2]],
        "a...b,b->...a": [[2, 3, 4, 5], [5]],
        "bA,Ac": [[2, 3], [3, 4]],
        "ij,ij->j": [[3, 1], [1, 4]],
        "ij,jk->ik": [[2, 0], [0, 3]],
        "i,j,->ji": [[2], [3], []],
        "bn,anm,bm->ba": [[2, 3], [4, 3, 5], [2, 5]],
    }
    for equation, shapes in equations.items():
        yield case("einsum", *(values(F32, *shape) for shape in shapes), equation=equation)
    for dtype in [BF16, I64]:
        yield case("einsum", values(dtype, 2, 3), values(dtype, 4, 3), equation="ik,jk->ji")
