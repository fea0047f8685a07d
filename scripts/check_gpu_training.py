#!/usr/bin/env python3
"""Trains the `cnn` on four emulated GPUs, with NCCL and without: on the digits, and beside PyTorch on Fashion-MNIST.

Usage: check_gpu_training.py CONSORT FASHION_MNIST_FOLDER
"""

import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from reference_losses import cnn

EMULATOR = Path(__file__).resolve().parent / "emulate-cuda"
STEPS = 20
BATCH = 128
TOLERANCE = 1e-4


def read(path: Path, header: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())[header:]), dtype=torch.uint8)


def pytorch_losses(model: torch.nn.Module, data: Path) -> list[float]:
    images = read(data / "train-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28) / 255
    labels = read(data / "train-labels-idx1-ubyte.gz", 8).long()
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for x, y in zip(images.split(BATCH)[:STEPS], labels.split(BATCH), strict=False):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train(consort: str, machine: list[str], arguments: list[str]) -> list[Any]:
    """A line for each step, and then the summary."""
    command = [consort, "train", "--json", "--model", "cnn", "--devices", "cuda:0,cuda:1,cuda:2,cuda:3", *arguments]
    output = subprocess.check_output([str(EMULATOR), "--strict", "--gpus", "4", *machine, *command], text=True)
    return [json.loads(line) for line in output.splitlines()]


def main(consort: str, data: Path, work: Path) -> None:
    torch.manual_seed(0)
    model = cnn(28)
    save_file(model.state_dict(), work / "init.safetensors")
    wanted = pytorch_losses(model, data)
    for name, machine in [("NCCL", []), ("direct copies", ["--without", "nccl"])]:
        arguments = ["--data", str(data), "--init", str(work / "init.safetensors"), "--no-shuffle"]
        losses = [line["loss"] for line in train(consort, machine, [*arguments, "--steps", str(STEPS)])[:-1]]
        worst = max(abs(got - want) for got, want in zip(losses, wanted, strict=True))
        print(f"{name}: {STEPS} losses on Fashion-MNIST are within {worst:.1e} of PyTorch's")
        assert worst < TOLERANCE, (losses, wanted)
        accuracy = train(consort, machine, [])[-1]["accuracy"]
        print(f"{name}: the accuracy on the digits is {accuracy:.3f}")
        assert accuracy >= 0.95


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(sys.argv[2]), Path(folder))
