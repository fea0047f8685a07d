"""From an operator's name to PyTorch's call. `tests/conformance/operators.rs` has the other side."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
I64, I32, I8, U8, BOOL = torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool
DTYPES = {"f32": F32, "f16": F16, "bf16": BF16, "i64": I64, "i32": I32, "i8": I8, "u8": U8, "bool": BOOL}
TOLERANCES = {F32: 1e-4, F16: 4e-3, BF16: 3e-2}
INF, NAN = math.inf, math.nan

UNARY = ["neg", "abs", "sign", "floor", "ceil", "round", "sin", "cos", "tanh", "erf", "sigmoid", "exp"]
OF_POSITIVES = ["log", "log1p", "sqrt", "rsqrt", "reciprocal"]
ACTIVATIONS = ["expm1", "tan", "atan", "softplus", "mish", "hardsigmoid", "hardswish"]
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


def pad(x: Tensor, widths: list[list[int]], mode: str = "constant", value: float | None = None) -> Tensor:
    """PyTorch's other modes take widths only for the dimensions after the channels."""
    listed = widths if mode == "constant" else widths[2:]
    return F.pad(x, [width for pair in listed[::-1] for width in pair], mode, value)


def cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, **args: Any) -> Tensor:
    return F.cross_entropy(x, target, None if weight is None else weight.detach(), **args)


def grad_penalty(*inputs: Tensor, of: str, args: dict[str, Any]) -> Tensor:
    """The sum of the squares of the gradients of `sum(of(inputs)²)`, whose own gradients are second derivatives."""
    tracked = [x.requires_grad_() if x.is_floating_point() else x for x in inputs]
    with sdpa_kernel(SDPBackend.MATH):
        result = OPERATORS[of](*tracked, **args)
    first = result if isinstance(result, Tensor) else result[0]
    floats = [x for x in tracked if x.requires_grad]
    grads = torch.autograd.grad(first.square().sum(), floats, create_graph=True, allow_unused=True)
    return torch.stack([grad.square().sum() for grad in grads if grad is not None]).sum()


OPERATORS: dict[str, Operator] = {
    **{name: getattr(torch, name) for name in UNARY + OF_POSITIVES + PREDICATES},
    **{name: binary(name) for name in ARITHMETIC + COMPARISONS + LOGICAL + BITWISE},
    **{name: reduction(name) for name in REDUCTIONS},
    **{name: getattr(torch, name) for name in ["argmax", "argmin", "cumsum", "softmax", "log_softmax", "matmul"]},
    **{name: getattr(torch, name) for name in ["where", "masked_fill", "clamp", "tril", "triu", "narrow", "chunk"]},
    **{name: getattr(torch, name) for name in ["reshape", "permute", "flip", "unsqueeze", "flatten", "arange"]},
    **{name: getattr(F, name) for name in ["relu", "silu", "gelu", "linear", "conv1d", "conv2d"]},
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
    "pad": pad,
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
    **{name: getattr(F, name, None) or getattr(torch, name) for name in ACTIVATIONS},
    **{name: getattr(F, name) for name in ["leaky_relu", "elu", "l1_loss", "huber_loss", "kl_div", "normalize"]},
    **{name: getattr(F, name) for name in ["conv_transpose1d", "conv_transpose2d", "interpolate"]},
    "logsumexp": reduction("logsumexp"),
    "vector_norm": lambda x, ord, dims, keepdim: torch.linalg.vector_norm(x, ord, dims, keepdim),
    "cumprod": torch.cumprod,
    "linspace": torch.linspace,
    "einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "group_norm": lambda x, weight=None, bias=None, *, groups, eps: F.group_norm(x, groups, weight, bias, eps),
    "cross_entropy": cross_entropy,
    "grad_penalty": grad_penalty,
}
