"""Attention blocks, which rescale features and keep their shape.

The papers' gates are sigmoids, so a new block would halve the features that pretrained layers expect. Ours are doubled
and start at exactly 1. The next convolution can absorb that factor, so the blocks can learn the same functions.
"""

import math

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from models.activations import gate, zeroed
from models.common import Kernel, batch_norm

MIN_HIDDEN = 8  # channels in a squeezed layer; with fewer, narrow models start with all of them dead


def _channel_mlp(channels: int, reduction: int) -> nn.Sequential:
    hidden = max(channels // reduction, MIN_HIDDEN)
    return nn.Sequential(nn.Conv2d(channels, hidden, 1), nn.ReLU(), zeroed(nn.Conv2d(hidden, channels, 1)))


class SE(nn.Module):
    """Squeeze and excitation (arXiv 1709.01507): a gate for each channel, from all channels' means."""

    def __init__(self, c1: int, reduction: PositiveInt = 16) -> None:
        super().__init__()
        self.mlp = _channel_mlp(c1, reduction)

    def forward(self, x: Tensor) -> Tensor:
        return x * gate(self.mlp(x.mean((2, 3), keepdim=True)))


class ECA(nn.Module):
    """Efficient channel attention (arXiv 1910.03151): a gate for each channel, from its `k` neighbours' means."""

    def __init__(self, c1: int, k: Kernel | None = None) -> None:
        super().__init__()
        k = k or int((math.log2(c1) + 1) / 2) | 1  # the paper's rule, made odd
        self.conv = zeroed(nn.Conv1d(1, 1, k, padding=k // 2, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        logits = self.conv(x.mean((2, 3)).unsqueeze(1))  # (batch, 1, channels)
        return x * gate(logits.transpose(1, 2).unsqueeze(3))


class CBAM(nn.Module):
    """Convolutional block attention (arXiv 1807.06521): a gate for each channel, then one for each pixel."""

    def __init__(self, c1: int, reduction: PositiveInt = 16, k: Kernel = 7) -> None:
        super().__init__()
        self.mlp = _channel_mlp(c1, reduction)
        self.spatial = zeroed(nn.Conv2d(2, 1, k, padding=k // 2))

    def forward(self, x: Tensor) -> Tensor:
        x = x * gate(self.mlp(x.mean((2, 3), keepdim=True)) + self.mlp(x.amax((2, 3), keepdim=True)))
        return x * gate(self.spatial(torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)))


class CoordAtt(nn.Module):
    """Coordinate attention (arXiv 2103.02907): for each channel, a gate for each row and one for each column."""

    def __init__(self, c1: int, reduction: PositiveInt = 32) -> None:
        super().__init__()
        hidden = max(c1 // reduction, MIN_HIDDEN)
        self.conv = nn.Conv2d(c1, hidden, 1, bias=False)
        self.bn = batch_norm(hidden)
        self.rows, self.columns = (zeroed(nn.Conv2d(hidden, c1, 1)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        height = x.shape[2]
        means = torch.cat([x.mean(3), x.mean(2)], 2).unsqueeze(3)  # (batch, channels, height + width, 1)
        hidden = functional.hardswish(self.bn(self.conv(means)))
        rows, columns = self.rows(hidden[:, :, :height]), self.columns(hidden[:, :, height:]).transpose(2, 3)
        return x * gate(rows) * gate(columns)


class SimAM(nn.Module):
    """SimAM (Yang et al., ICML 2021): no parameters; a value's gate grows with its distance from its channel's mean.

    Its gate cannot start at 1 everywhere. It is scaled to be 1 at one standard deviation.
    """

    def __init__(self, regularizer: PositiveFloat = 1e-4) -> None:
        super().__init__()
        self.regularizer = regularizer

    def forward(self, x: Tensor) -> Tensor:
        squares = (x - x.mean((2, 3), keepdim=True)).square()
        inverse_energy = squares / (4 * (squares.mean((2, 3), keepdim=True) + self.regularizer)) + 0.5
        return x * inverse_energy.sigmoid() * (1 + math.exp(-0.75))
