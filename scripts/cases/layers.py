"""Cases for convolution, pooling, resampling, norms, losses and attention."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .operators import (
    F16,
    F32,
    I8,
    I64,
    INF,
    NAN,
    TOLERANCES,
    U8,
)
from .solving import Case, case, indices, positives, values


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


def resampling_cases() -> Iterator[Case]:
    for dtype in TOLERANCES:
        x, weight, bias = values(dtype, 2, 4, 3, 4), values(dtype, 4, 3, 3, 2), values(dtype, 6)
        spaced: dict[str, Any] = {"stride": [2, 1], "padding": [1, 0], "dilation": [1, 3], "output_padding": [1, 2]}
        yield case("conv_transpose2d", x, weight, bias, groups=2, **spaced)
        single: dict[str, Any] = {name: sizes[:1] for name, sizes in spaced.items()}
        yield case("conv_transpose1d", x[0, :, 0], weight[..., 0], groups=1, **single)
        yield case("group_norm", x, bias[:4], bias[2:], groups=2, eps=1e-5)
        yield case("interpolate", x, size=[7, 3], mode="nearest")
        for mode in ["bilinear", "bicubic"]:
            yield case("interpolate", x[:1], size=[7, 3], mode=mode, align_corners=dtype == F16)
        for mode in ["reflect", "replicate", "circular"]:
            yield case("pad", x[:1], widths=[[0, 0], [0, 0], [2, 1], [0, 3]], mode=mode)
    for x, groups in [(values(F32, 3, 6), 2), (values(F32, 2, 3, 150) + 30, 3), (values(F32, 0, 2, 3), 1)]:
        yield case("group_norm", x, groups=groups, eps=1e-3)
    for mode in ["reflect", "replicate", "circular"]:
        yield case("pad", values(F32, 1, 2, 5), widths=[[0, 0], [0, 0], [-2, 3]], mode=mode)
        # Many planes are padded in one pass, and long rows are copied in runs.
        yield case("pad", values(F32, 2, 8, 2, 26), widths=[[0, 0], [0, 0], [1, 0], [2, -1]], mode=mode)
    for corners in [False, True]:
        yield case("interpolate", values(F32, 1, 2, 5), size=[1], mode="linear", align_corners=corners)
        yield case("interpolate", values(F32, 1, 1, 2, 1, 3), size=[3, 4, 3], mode="trilinear", align_corners=corners)
    yield case("interpolate", values(U8, 1, 1, 14, 6), size=[46, 74], mode="nearest")
    for kernel, stride, padding in [(2, 2, 0), (3, 2, 1), (2, 3, 1), (3, 1, 0)]:
        window: dict[str, Any] = {"kernel_size": [kernel] * 2, "stride": [stride] * 2, "padding": [padding] * 2}
        x = values(F32, 1, 2, 7, 8)
        for op in ["max_pool2d", "avg_pool2d"]:
            yield case(op, x, ceil_mode=True, **window)
        for ceil_mode in [False, True]:
            yield case("max_pool2d", x, dilation=[2, 3], ceil_mode=ceil_mode, **window)
    for strides, dilation in [([2, 4], [4, 2]), ([4, 1], [6, 9])]:
        x = values(F32, 1, 1, 23, 13)
        yield case("max_pool2d", x, kernel_size=[2, 2], stride=strides, padding=[1, 0], dilation=dilation)


def target_cases() -> Iterator[Case]:
    labels = torch.tensor([4, -100, 0, 2])
    for dtype in TOLERANCES:
        for how in ["mean", "sum", "none"] if dtype == F32 else ["mean"]:
            x, target, weights = values(dtype, 4, 5), values(dtype, 4, 5), positives(dtype, 5)
            yield case("l1_loss", x, target, reduction=how)
            yield case("huber_loss", x, target, reduction=how, delta=0.7)
            yield case("kl_div", x.log_softmax(1), target.softmax(1), reduction=how.replace("mean", "batchmean"))
            for smoothing in [0.0, 0.2]:
                for given in [labels, target.softmax(1)]:
                    yield case("cross_entropy", x, given, weights, reduction=how, label_smoothing=smoothing)
    for x, given in [(values(F32, 2, 3, 4), indices(3, 2, 4)), (values(F32, 3), indices(3))]:
        yield case("cross_entropy", x, given, reduction="mean", label_smoothing=0.1)
        yield case("cross_entropy", x, given, torch.tensor([0.0, 1, 2]), reduction="none")
        yield case("cross_entropy", x, x.sigmoid(), reduction="mean")
    yield case("kl_div", values(F32, 3), torch.tensor([0.0, 0.4, 0.6]), reduction="sum", gradients=False)
