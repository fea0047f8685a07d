"""Random inputs of each kind. They come from PyTorch's generator, which is seeded for each case."""

import numpy as np
import torch

from .case import Arrays


def normal(*shape: int) -> np.ndarray:
    return torch.randn(shape).numpy()


def token_ids(batch: int, length: int, vocabulary: int) -> np.ndarray:
    """Token 0 is left out, since PyTorch gives a padding token's embedding no gradient and ONNX cannot say so."""
    return torch.randint(1, vocabulary, (batch, length)).numpy()


def images(batch: int, height: int = 224, width: int = 224) -> Arrays:
    return {"pixel_values": normal(batch, 3, height, width)}


def texts(lengths: list[int], vocabulary: int, segments: bool = False) -> Arrays:
    """Texts of these lengths, padded on the right."""
    places = np.arange(max(lengths))
    ends = np.array(lengths)[:, None]
    mask = (places < ends).astype(np.int64)
    arrays = {"input_ids": token_ids(len(lengths), len(places), vocabulary), "attention_mask": mask}
    return arrays | {"token_type_ids": mask * (places >= ends // 2)} if segments else arrays


def cache(layers: int, shape: tuple[int, ...], infix: str = "") -> Arrays:
    parts = ["key", "value"]
    return {f"past_key_values.{layer}.{infix}{part}": normal(*shape) for layer in range(layers) for part in parts}


def step(batch: int, new: int, past: int, vocabulary: int, layers: int, heads: int, width: int) -> Arrays:
    """A decoder's step. Each row has one more token of padding on the left than the row before."""
    mask = (np.arange(past + new) >= np.arange(batch)[:, None]).astype(np.int64)
    positions = np.maximum(mask.cumsum(axis=1) - 1, 0)[:, past:].copy()
    arrays = {"input_ids": token_ids(batch, new, vocabulary), "attention_mask": mask, "position_ids": positions}
    return arrays | cache(layers, (batch, heads, past, width))
