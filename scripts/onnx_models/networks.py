"""Small networks that reach operators which the pretrained models do not."""

import torch
from torch import nn
from torch.nn import functional

from .export import Call, Export
from .inputs import normal


def block(inputs: int, outputs: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def randomize_norms(model: nn.Module) -> nn.Module:
    """Norms start as the identity and many biases as zero, which would hide an importer that ignored them."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("bias", "running_mean")):
            tensor.normal_(0, 0.3)
        elif name.endswith(("weight", "running_var")) and tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5)
    return model


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.top = block(3, width)
        self.middle = block(width, 2 * width)
        self.bottom = block(2 * width, 4 * width)
        self.middle_up = block(6 * width, 2 * width)
        self.top_up = block(3 * width, width)
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        top = self.top(images)
        middle = self.middle(functional.max_pool2d(top, 2))
        bottom = self.bottom(functional.max_pool2d(middle, 2))
        grown = functional.interpolate(bottom, size=middle.shape[2:], mode="bilinear")
        middle = self.middle_up(torch.cat([middle, grown], 1))
        grown = functional.interpolate(middle, scale_factor=2.0, mode="nearest")
        return self.head(self.top_up(torch.cat([top, grown], 1)))


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = block(3, 8)
        self.grouped = block(8, 8, groups=2)
        self.strided = block(8, 12, stride=2)
        self.head = nn.Linear(12, 5)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = functional.max_pool2d(self.stem(images), 3, 2, padding=1)
        coarse = self.grouped(functional.avg_pool2d(features, 2))
        features = features + functional.interpolate(coarse, size=features.shape[2:], mode="bilinear")
        features = self.strided(functional.interpolate(features, scale_factor=2.0, mode="nearest"))
        return self.head(functional.adaptive_avg_pool2d(features, 1).flatten(1))


def recurrent(layers: list[nn.RNNBase], shapes: list[tuple[int, int]]) -> Export:
    """Chains the layers, and gives the last sequence and every final state. A shape is a batch size and a length."""

    def call(layers: nn.ModuleList, sequence: torch.Tensor) -> list[torch.Tensor]:
        states: list[torch.Tensor] = []
        for layer in layers:
            sequence, state = layer(sequence)
            states += state if isinstance(state, tuple) else [state]
        return [sequence, *states]

    states = {"LSTM": ["lstm_hidden", "lstm_cell"], "GRU": ["gru_hidden"]}
    outputs = ["output", *(name for layer in layers for name in states[layer.mode])]
    data = [{"input": normal(*shape, layers[0].input_size)} for shape in shapes]
    return Export(Call(nn.ModuleList(layers), call), data, {"input": {0: "batch", 1: "sequence"}}, outputs)
