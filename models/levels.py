"""One output level's logits, whole or on demand, and the one decoding of boxes from them.

The loss and the predictor need objectness at every cell, but box and class logits at few. Computing the rest only
where it is asked for gives the same values and gradients, and saves most of the head's time and memory.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

OBJECTNESS = 4  # an anchor's outputs are x, y, w, h, objectness, and then the classes
FIRST_CLASS = 5


class Level(Protocol):
    objectness: Tensor  # (batch, anchors, height, width) logits

    def at(self, image: Tensor, anchor: Tensor, row: Tensor, column: Tensor) -> Tensor:
        """All logits, (n, 5 + nc), of the n predictions at these indices."""
        ...


class DenseLevel:
    """Logits that exist already, as (batch, anchors, height, width, 5 + nc)."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        self.objectness = logits[..., OBJECTNESS]

    def at(self, image: Tensor, anchor: Tensor, row: Tensor, column: Tensor) -> Tensor:
        # Unlike indexing, index_select adds up the gradients of repeated indices in a fixed order on a CPU.
        _, anchors, height, width, _ = self.logits.shape
        return self.logits.flatten(0, 3).index_select(0, ((image * anchors + anchor) * height + row) * width + column)


class LazyLevel:
    """The head's 1x1 `convolution` of (batch, channels, height, width) `features`, not yet applied in full."""

    def __init__(self, features: Tensor, convolution: nn.Conv2d, anchors: int) -> None:
        assert convolution.bias is not None
        self.weight, self.bias, self.anchors = convolution.weight.flatten(1), convolution.bias, anchors
        self.cells = features.permute(0, 2, 3, 1).to(self.weight.dtype).contiguous()  # channels-last needs no move
        rows = slice(OBJECTNESS, None, len(self.bias) // anchors)
        with without_autocast(features):
            self.objectness = functional.linear(self.cells, self.weight[rows], self.bias[rows]).permute(0, 3, 1, 2)

    def at(self, image: Tensor, anchor: Tensor, row: Tensor, column: Tensor) -> Tensor:
        _, height, width, _ = self.cells.shape
        cells = self.cells.flatten(0, 2).index_select(0, (image * height + row) * width + column)
        with without_autocast(cells):
            logits = functional.linear(cells, self.weight, self.bias).unflatten(1, (self.anchors, -1))
        return logits[torch.arange(len(anchor), device=anchor.device), anchor]


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Inside, operations on the device of `x` keep their inputs' precision."""
    return torch.autocast(x.device.type, enabled=False) if torch.is_autocast_enabled(x.device.type) else nullcontext()


def decode_boxes(logits: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Centres relative to the cell's corner, and sizes, both (..., 2) in cells, from (..., 4 or more) logits."""
    doubled = logits[..., :4].sigmoid() * 2
    return doubled[..., :2] - 0.5, doubled[..., 2:] ** 2 * anchors
