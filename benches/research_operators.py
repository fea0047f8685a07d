#!/usr/bin/env python3
"""PyTorch's side of benches/operators/research.rs, on one thread. Prints a line of JSON for each case.

research_operators.py [PART_OF_A_NAME...]
"""

import json
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, randn
from torch.linalg import vector_norm

MOST_RUNS, ENOUGH_SECONDS = 9, 0.15


def case(name: str, run: Callable[..., Tensor], *inputs: Tensor, weights: Iterable[Tensor] = ()) -> None:
    """Times the forward pass, and then both passes."""
    for label, has_backward in [(name, False), (f"{name}_fb", True)][: 2 if inputs else 1]:
        if sys.argv[1:] and not any(part in label for part in sys.argv[1:]):
            continue
        leaves = [x.detach().requires_grad_(has_backward) for x in inputs]
        times: list[float] = []
        while len(times) < 2 or (len(times) < MOST_RUNS and sum(times) < ENOUGH_SECONDS):
            start = time.perf_counter()
            with torch.set_grad_enabled(has_backward):
                out = run(*leaves)
            if has_backward:
                torch.autograd.grad(out, [*leaves, *weights], out.detach())
            times.append(time.perf_counter() - start)
            del out
        print(json.dumps({"peer": "pytorch-research", "workload": label, "seconds": min(times)}), flush=True)


def functions() -> None:
    x = randn(2048, 1024)
    for name in ["expm1", "tan", "atan", "softplus", "mish", "hardsigmoid", "hardswish", "elu", "normalize"]:
        case(name, getattr(F, name, None) or getattr(torch, name), x)
    case("leaky_relu", partial(F.leaky_relu, negative_slope=0.2), x)
    for dim in [0, 1]:
        case(f"logsumexp_{dim}", partial(torch.logsumexp, dim=dim), x)
        case(f"l2_norm_{dim}", partial(vector_norm, dim=dim), x)
        case(f"cumprod_{dim}", partial(torch.cumprod, dim=dim), x * 0.01 + 1)
    case("l1_norm_1", partial(vector_norm, ord=1, dim=1), x)
    case("l2_norm_all", vector_norm, x)
    case("einsum_scores", partial(torch.einsum, "bqhd,bkhd->bhqk"), randn(4, 256, 8, 64), randn(4, 256, 8, 64))
    case("einsum_rows", partial(torch.einsum, "ij,ij->i"), x, randn(2048, 1024))
    case("einsum_outer", partial(torch.einsum, "bi,bj->bij"), randn(128, 128), randn(128, 128))
    case("linspace", lambda: torch.linspace(0, 1, 1 << 21))


def losses() -> None:
    x, y = randn(2048, 1024), randn(2048, 1024)
    probabilities, labels = y.softmax(1), torch.randint(1024, [2048])
    case("l1_loss", partial(F.l1_loss, target=y), x)
    case("huber_loss", partial(F.huber_loss, target=y), x)
    case("kl_div", partial(F.kl_div, target=probabilities, reduction="batchmean"), x)
    case("ce_weighted", partial(F.cross_entropy, target=labels, weight=randn(1024).abs()), x)
    case("ce_smoothed", partial(F.cross_entropy, target=labels, label_smoothing=0.1), x)
    case("ce_probabilities", partial(F.cross_entropy, target=probabilities), x)


def images() -> None:
    large, small = randn(16, 64, 56, 56), randn(16, 64, 28, 28)
    for mode in ["nearest", "bilinear", "bicubic"]:
        case(f"{mode}_up", partial(F.interpolate, size=[56, 56], mode=mode), small)
        case(f"{mode}_down", partial(F.interpolate, size=[24, 24], mode=mode), large)
    for mode in ["reflect", "replicate"]:
        case(f"pad_{mode}", partial(F.pad, pad=[2] * 4, mode=mode), large)
    case("pool_ceil", partial(F.max_pool2d, kernel_size=3, stride=2, ceil_mode=True), large)
    case("pool_dilated", partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, dilation=2), large)
    for name, x in [("group_norm", large), ("group_norm_8x8", randn(64, 256, 8, 8))]:
        case(name, lambda x, weight, bias: F.group_norm(x, 32, weight, bias), x, randn(x.shape[1]), randn(x.shape[1]))
    for kernel, padding in [(2, 0), (4, 1)]:
        run = partial(F.conv_transpose2d, stride=2, padding=padding)
        case(f"conv_transpose_{kernel}", run, small, randn(64, 32, kernel, kernel), randn(32))
    run = partial(F.conv_transpose1d, stride=8, padding=4)
    case("conv_transpose_1d", run, randn(4, 128, 1000), randn(128, 64, 16))


def sequences() -> None:
    for batch, width in [(32, 256), (8, 64)]:
        for kind in [torch.nn.LSTM, torch.nn.GRU]:
            layer = kind(width, width, batch_first=True)
            run = partial(lambda layer, x: layer(x)[0], layer)
            case(f"{kind.__name__.lower()}_{width}", run, randn(batch, 64, width), weights=list(layer.parameters()))


torch.set_num_threads(1)
for group in [functions, losses, images, sequences]:
    group()
