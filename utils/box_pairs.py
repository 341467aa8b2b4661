"""The geometry of pairs of boxes, from which every box loss and NMS are built.

The options import this module through the table of losses, so it uses tensors' methods and never imports torch.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

EPS = 1e-7


class Box(NamedTuple):
    """Centres and sizes, as four tensors of one shape.

    The constructors lift any side under `eps` to `eps`. No union or diagonal is then zero, so the ratios below need
    no epsilon of their own, and are the same in any unit of length.
    """

    x: Tensor
    y: Tensor
    w: Tensor
    h: Tensor

    @classmethod
    def from_xywh(cls, boxes: Tensor, eps: float = EPS) -> Box:
        """From (..., 4) centres and sizes."""
        x, y, w, h = _at_least_float32(boxes).unbind(-1)
        return cls(x, y, w.clamp(min=eps), h.clamp(min=eps))

    @classmethod
    def from_xyxy(cls, boxes: Tensor, eps: float = EPS) -> Box:
        """From (..., 4) corners."""
        x1, y1, x2, y2 = _at_least_float32(boxes).unbind(-1)
        return cls((x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1).clamp(min=eps), (y2 - y1).clamp(min=eps))

    @property
    def area(self) -> Tensor:
        return self.w * self.h

    def scaled(self, ratio: float) -> Box:
        """About its own centre."""
        return Box(self.x, self.y, self.w * ratio, self.h * ratio)


@dataclass(frozen=True)
class BoxPair:
    """Predictions and their targets, of shapes that broadcast. Each quantity is computed once, when first read."""

    prediction: Box
    target: Box

    @cached_property
    def dx(self) -> Tensor:
        return self.prediction.x - self.target.x

    @cached_property
    def dy(self) -> Tensor:
        return self.prediction.y - self.target.y

    @cached_property
    def dw(self) -> Tensor:
        return self.prediction.w - self.target.w

    @cached_property
    def dh(self) -> Tensor:
        return self.prediction.h - self.target.h

    @cached_property
    def overlap_w(self) -> Tensor:
        """The width that the boxes share; where they lie apart, minus the gap."""
        return _overlap(self.dx, self.prediction.w, self.target.w)

    @cached_property
    def overlap_h(self) -> Tensor:
        return _overlap(self.dy, self.prediction.h, self.target.h)

    @cached_property
    def intersection(self) -> Tensor:
        return self.overlap_w.relu() * self.overlap_h.relu()

    @cached_property
    def union(self) -> Tensor:
        return self.prediction.area + self.target.area - self.intersection

    @cached_property
    def iou(self) -> Tensor:
        return self.intersection / self.union

    @cached_property
    def cw(self) -> Tensor:
        """The width of the smallest box around both."""
        return _span(self.dx, self.prediction.w, self.target.w)

    @cached_property
    def ch(self) -> Tensor:
        return _span(self.dy, self.prediction.h, self.target.h)

    @cached_property
    def squared_diagonal(self) -> Tensor:
        """Of the smallest box around both."""
        return self.cw**2 + self.ch**2

    @cached_property
    def squared_distance(self) -> Tensor:
        """Between the centres."""
        return self.dx**2 + self.dy**2

    @cached_property
    def distance_ratio(self) -> Tensor:
        """DIoU's D, in [0, 1]."""
        return self.squared_distance / self.squared_diagonal

    def inner_iou(self, ratio: float) -> Tensor:
        """The IoU of both boxes scaled by `ratio` about their own centres (Inner-IoU, arXiv 2311.02877)."""
        return self.iou if ratio == 1 else BoxPair(self.prediction.scaled(ratio), self.target.scaled(ratio)).iou


def _overlap(offset: Tensor, side1: Tensor, side2: Tensor) -> Tensor:
    # Worked from sizes, not corners, so that rounding never takes IoU above 1, nor below it for identical boxes.
    return (side1 / 2 + side2 / 2 - offset.abs()).minimum(side1.minimum(side2))


def _span(offset: Tensor, side1: Tensor, side2: Tensor) -> Tensor:
    return (side1 / 2 + side2 / 2 + offset.abs()).maximum(side1.maximum(side2))


def _at_least_float32(values: Tensor) -> Tensor:
    """A square of 256 pixels already has an area that float16 cannot hold."""
    return values if values.is_floating_point() and values.element_size() >= 4 else values.float()
