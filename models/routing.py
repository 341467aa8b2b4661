"""Blocks without weights, which join, move or pool features."""

from typing import Literal

import torch
from torch import Tensor, nn

from models.common import Kernel, Padding, Stride


class Concat(nn.Module):
    def __init__(self, dimension: Literal[1] = 1) -> None:
        super().__init__()

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return torch.cat(inputs, 1)


class Contract(nn.Module):
    """Space to depth. Unlike PixelUnshuffle, it orders channels as (row phase, column phase, channel)."""

    def __init__(self, gain: Stride = 2) -> None:
        super().__init__()
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        rows, columns = height // self.gain, width // self.gain
        phases = x.reshape(batch, channels, rows, self.gain, columns, self.gain).permute(0, 3, 5, 1, 2, 4)
        return phases.flatten(1, 3)


class Expand(Contract):
    """Depth to space: undoes Contract."""

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, rows, columns = x.shape
        pixels = x.reshape(batch, self.gain, self.gain, channels // self.gain**2, rows, columns)
        return pixels.permute(0, 3, 4, 1, 5, 2).flatten(4, 5).flatten(2, 3)


# torch's own layers, with the arguments that make sense in a detector.


def upsample(size: None, factor: Stride, mode: Literal["nearest", "bilinear", "bicubic"] = "nearest") -> nn.Module:
    return nn.Upsample(size, factor, mode)


def max_pool(kernel: Kernel, stride: Stride | None = None, padding: Padding = 0) -> nn.Module:
    return nn.MaxPool2d(kernel, stride, padding)


def zero_pad(padding: Padding | tuple[Padding, Padding, Padding, Padding]) -> nn.Module:
    """Left, right, top, bottom."""
    return nn.ZeroPad2d(padding)
