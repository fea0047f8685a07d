#!/usr/bin/env python3
"""Writes tests/command/pytorch_losses.json: PyTorch's first losses for the two models of `consort train`.

It trains on the digits in file order, scaled as a data folder's pixels are, from weights that the test can rebuild.
"""

import gzip
import json
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

ROOT = Path(__file__).resolve().parent.parent
STEPS, BATCH = 10, 128


def read(name: str, header: int) -> torch.Tensor:
    values = gzip.decompress((ROOT / "data" / name).read_bytes())[header:]
    return torch.frombuffer(bytearray(values), dtype=torch.uint8)


def sequence(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def run(model: nn.Module) -> dict[str, object]:
    images = read("digits-images.idx.gz", 16).reshape(-1, 1, 8, 8) / 255
    labels = read("digits-labels.idx.gz", 8).long()
    for parameter in model.parameters():
        i = torch.arange(parameter.numel())
        parameter.data = ((i * i * 31 + i * 17) % 1009 / 2048 - 0.25).reshape(parameter.shape)
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for x, y in zip(images.split(BATCH)[:STEPS], labels.split(BATCH), strict=False):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(round(loss.item(), 7))
    return {"shapes": {name: list(value.shape) for name, value in model.named_parameters()}, "losses": losses}


def cnn(side: int) -> nn.Module:
    relu, pool, flat = nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return sequence(
        conv1=nn.Conv2d(1, 16, 3, padding=1),
        a=nn.Sequential(relu, pool),
        conv2=nn.Conv2d(16, 32, 3, padding=1),
        b=nn.Sequential(relu, pool, flat),
        fc1=nn.Linear(32 * (side // 4) ** 2, 128),
        c=relu,
        fc2=nn.Linear(128, 10),
    )


if __name__ == "__main__":
    relu, flat = nn.ReLU(), nn.Flatten()
    mlp = sequence(a=flat, fc1=nn.Linear(64, 256), b=relu, fc2=nn.Linear(256, 128), c=relu, fc3=nn.Linear(128, 10))
    (ROOT / "tests/command/pytorch_losses.json").write_text(json.dumps({"mlp": run(mlp), "cnn": run(cnn(8))}) + "\n")
