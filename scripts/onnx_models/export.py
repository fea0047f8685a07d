"""Turns a PyTorch module into a case, with either of PyTorch's exporters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file

from .case import Arrays, complete

Axes = dict[str, dict[int, str]]


class Call(torch.nn.Module):
    """Gives a model the flat tensor arguments and results that a graph has."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = self.call(self.model, *inputs)
        return (results,) if isinstance(results, torch.Tensor) else tuple(results)


@dataclass
class Export:
    """The last data set is traced, so its dynamic sizes must exceed 1: `torch.export` fixes sizes of 0 and 1."""

    module: Call
    data: list[Arrays]
    axes: Axes
    outputs: Sequence[str]

    def arguments(self, index: int) -> tuple[torch.Tensor, ...]:
        return tuple(torch.from_numpy(array) for array in self.data[index].values())

    def write(self, folder: Path, exporter: str, **options: Any) -> None:
        names = list(self.data[0])
        if exporter == "dynamo":
            options["dynamic_shapes"] = (tuple(self.axes.get(name) for name in names),)
        else:
            options["dynamic_axes"] = self.axes
        torch.onnx.export(
            self.module.eval(),
            self.arguments(-1),
            folder / "model.onnx",
            input_names=names,
            output_names=list(self.outputs),
            dynamo=exporter == "dynamo",
            verbose=False,
            **options,
        )
        complete(folder, self.data)
        self.check(folder)

    def check(self, folder: Path) -> None:
        """A trace can bake in a size or a branch, which shows on the data set that was not traced."""
        stored = load_file(folder / "outputs.safetensors")
        with torch.no_grad():
            results = self.module(*self.arguments(0))
        for name, result in zip(self.outputs, results, strict=True):
            np.testing.assert_allclose(stored[name], result, atol=1e-3 * result.abs().max().item(), err_msg=name)


def encoder(model: torch.nn.Module, data: list[Arrays], outputs: Sequence[str]) -> Export:
    """For a text model of transformers that takes its inputs by name."""
    names = list(data[0])

    def call(model: torch.nn.Module, *inputs: torch.Tensor) -> list[torch.Tensor]:
        results = model(**dict(zip(names, inputs, strict=True)))
        return [results[name] for name in outputs]

    return Export(Call(model, call), data, {name: {0: "batch", 1: "sequence"} for name in names}, outputs)


def decoder(model: Any, data: list[Arrays]) -> Export:
    """For a causal language model with its cache, under the names that Optimum uses."""
    from transformers import DynamicCache

    def call(model: Any, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor) -> Any:
        cache = DynamicCache(config=model.config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        results = model(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return [results.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))]

    pasts = [name for name in data[0] if name.startswith("past_key_values")]
    axes = {name: {0: "batch", 1: "sequence"} for name in ["input_ids", "position_ids"]}
    axes |= {"attention_mask": {0: "batch", 1: "total"}} | {name: {0: "batch", 2: "past"} for name in pasts}
    presents = [name.replace("past_key_values", "present") for name in pasts]
    return Export(Call(model, call), data, axes, ["logits", *presents])


def on_images(model: torch.nn.Module, data: list[Arrays], output: str = "logits", any_size: bool = False) -> Export:
    axes = {0: "batch", 2: "height", 3: "width"} if any_size else {0: "batch"}
    return Export(Call(model, lambda model, images: model(images)), data, {"pixel_values": axes}, [output])
