#!/usr/bin/env python3
"""Checks that the example `onnx_finetune` has PyTorch's losses, and that onnxruntime runs the model that it saves.

    check_onnx_finetune.py EXAMPLE [DEVICE...]

It exports DistilBERT with one of PyTorch's exporters, and ResNet-18 with the other. Needs what `make_onnx_models.py` does.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import timm
import torch
import transformers
from safetensors.torch import save_file

from onnx_models.export import Call, Export, encoder, on_images

STEPS, BATCH_SIZE = 8, 8
ROWS = STEPS * BATCH_SIZE


def train(module: Call, inputs: dict[str, torch.Tensor], labels: torch.Tensor) -> list[float]:
    """As in the exported graph, there is no dropout, and batch norm takes its running statistics."""
    optimizer = torch.optim.AdamW(module.eval().parameters(), 5e-5)
    losses = []
    for rows in torch.arange(ROWS).split(BATCH_SIZE):
        loss = torch.nn.functional.cross_entropy(module(*(x[rows] for x in inputs.values()))[0], labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def check(name: str, export: Export, inputs: dict[str, torch.Tensor], exporter: str, **options: Any) -> None:
    labels = torch.randint(2, [ROWS])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        export.write(folder, exporter, **options)
        save_file({**inputs, "labels": labels}, folder / "data.safetensors")
        files = [str(folder / file) for file in ["model.onnx", "data.safetensors", "tuned.onnx"]]
        printed = subprocess.run([sys.argv[1], *files, *sys.argv[2:]], stdout=subprocess.PIPE, text=True, check=True)
        tuned = onnxruntime.InferenceSession(files[2]).run(None, export.data[0])[0]
    ours = np.array([float(line.split()[-1]) for line in printed.stdout.splitlines()])
    theirs = np.array(train(export.module, inputs, labels))
    logits = export.module(*export.arguments(0))[0].detach().numpy()
    gap = np.abs(tuned - logits).max() / np.abs(logits).max()
    print(f"{name}: losses differ by at most {np.abs(ours - theirs).max():.1e}, and the tuned logits by {gap:.1e}")
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert gap < 1e-2


def first_rows(inputs: dict[str, torch.Tensor]) -> list[dict[str, np.ndarray]]:
    return [{name: x[:count].numpy() for name, x in inputs.items()} for count in [3, 2]]


def main() -> None:
    torch.manual_seed(0)
    source = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    mask = torch.arange(24) < torch.randint(8, 25, [ROWS, 1])
    texts = {"input_ids": torch.randint(1000, 20000, [ROWS, 24]) * mask, "attention_mask": mask.long()}
    check("DistilBERT", encoder(model, first_rows(texts), ["logits"]), texts, "dynamo")

    # Folding would merge each batch norm into its convolution, which leaves other parameters to train.
    images = {"pixel_values": torch.randn(ROWS, 3, 64, 64)}
    resnet = on_images(timm.create_model("resnet18.a1_in1k", pretrained=True), first_rows(images))
    check("ResNet-18", resnet, images, "torchscript", do_constant_folding=False)


if __name__ == "__main__":
    main()
