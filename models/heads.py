"""Detection heads: from each level's features to a box, an objectness and class scores for each cell and anchor."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from models.common import Conv
from models.hooks import has_hooks
from models.levels import FIRST_CLASS, OBJECTNESS, DenseLevel, LazyLevel, Level, decode_boxes, without_autocast

Anchors = int | list[list[float]]  # a count for each level, or each level's widths and heights in pixels


class OutputConv(nn.Conv2d):
    """A convolution that autocast leaves alone: bfloat16's 8 bits are too few for a box's position."""

    def forward(self, x: Tensor) -> Tensor:
        with without_autocast(x):
            return super().forward(x.to(self.weight.dtype))


class Head(nn.Module):
    """Anchors and decoding, which all heads share. A head adds its layers, and implements `predict`."""

    anchors: Tensor  # (levels, anchors, 2) widths and heights, in cells
    stride: Tensor  # (levels,) pixels to a cell

    def __init__(self, nc: int, anchors: Anchors, ch: Sequence[int]) -> None:
        super().__init__()
        self.nc, self.no, self.nl = nc, nc + FIRST_CLASS, len(ch)
        self.na = anchors if isinstance(anchors, int) else len(anchors[0]) // 2
        self.anchors_are_placeholders = isinstance(anchors, int)
        self.register_buffer("anchors", torch.zeros(self.nl, self.na, 2))  # the model fills both in
        self.register_buffer("stride", torch.zeros(self.nl), persistent=False)

    def predict(self, features: list[Tensor]) -> list[Tensor]:
        """For each level, (batch, anchors x (5 + nc), height, width) logits."""
        raise NotImplementedError(f"{type(self).__name__} needs a method predict(features)")

    def output_rows(self, level: int) -> list[tuple[nn.Conv2d, range]]:
        """A level's last convolutions, each with the outputs that it computes for every anchor.

        They get the priors, and keep their classes by name when the class list changes. By default they are the
        convolutions that have all outputs, if each level has one.
        """
        found = [m for m in self.modules() if isinstance(m, nn.Conv2d) and m.out_channels == self.na * self.no]
        found = [convolution for convolution in found if convolution.bias is not None]
        return [(found[level], range(self.no))] if len(found) == self.nl else []

    @torch.no_grad()
    def add_priors(self) -> None:
        """Start near the base rates: eight objects in a 640 px image, and classes equally likely."""
        for level, stride in enumerate(self.stride.tolist()):
            objectness, classes = math.log(8 / (640 / stride) ** 2), math.log(0.6 / (self.nc - 0.999999))
            priors = torch.tensor([0] * OBJECTNESS + [objectness] + [classes] * self.nc)
            for convolution, outputs in self.output_rows(level):
                convolution.get_parameter("bias").view(self.na, -1).add_(priors[outputs])

    def set_strides(self, strides: Sequence[float], anchors: Anchors) -> None:
        self.stride.copy_(torch.tensor(strides))
        self.anchors.copy_(torch.tensor(_anchors_in_cells(anchors, strides)))

    def set_anchors(self, pixels: Tensor) -> None:
        """Replace the anchors by (levels, anchors, 2) widths and heights in pixels."""
        self.anchors.copy_(torch.as_tensor(pixels).to(self.anchors) / self.stride.view(-1, 1, 1))
        self.anchors_are_placeholders = False

    def forward(self, features: list[Tensor]) -> Any:
        logits = [
            x.reshape(x.shape[0], self.na, self.no, *x.shape[2:]).permute(0, 1, 3, 4, 2).contiguous()
            for x in self.predict(features)
        ]
        if self.training:
            return logits
        return torch.cat([self._decode_all(values, level) for level, values in enumerate(logits)], 1), logits

    def levels(self, features: list[Tensor]) -> list[Level]:
        """The logits as the loss and the predictor read them."""
        output = self(features)
        return [DenseLevel(logits) for logits in (output if self.training else output[1])]

    def decode(self, logits: Tensor, level: int, anchor: Tensor, row: Tensor, column: Tensor) -> Tensor:
        """Pixel xywh and probabilities, (..., 5 + nc), from the logits at these indices, which may broadcast."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))  # float16 has no fractions past 1024
        centres, sizes = decode_boxes(logits, self.anchors[level][anchor].to(logits.dtype))
        cells = torch.stack([column, row], -1).type_as(logits)  # unlike `to`, this follows the device in a trace
        stride = self.stride[level].to(logits.dtype)
        return torch.cat([(centres + cells) * stride, sizes * stride, logits[..., OBJECTNESS:].sigmoid()], -1)

    def _decode_all(self, logits: Tensor, level: int) -> Tensor:
        """(batch, anchors x height x width, 5 + nc)."""
        anchor, rows, columns = (torch.arange(size, device=logits.device) for size in logits.shape[1:4])
        row, column = torch.meshgrid(rows, columns, indexing="ij")
        return self.decode(logits, level, anchor.view(-1, 1, 1), row, column).flatten(1, 3)


class Detect(Head):
    """YOLOv5's head: one 1x1 convolution for each level."""

    def __init__(self, nc: int, anchors: Anchors, ch: Sequence[int]) -> None:
        super().__init__(nc, anchors, ch)
        self.m: Any = nn.ModuleList(OutputConv(width, self.na * self.no, 1) for width in ch)

    def predict(self, features: list[Tensor]) -> list[Tensor]:
        return [convolution(x) for convolution, x in zip(self.m, features, strict=True)]

    def levels(self, features: list[Tensor]) -> list[Level]:
        """Lazy levels never call the convolutions, so hooks, pruning and subclasses get dense levels."""
        is_plain = type(self) is Detect and all(type(m) is OutputConv and m.kernel_size == (1, 1) for m in self.m)
        if not is_plain or any(map(has_hooks, [self, *self.m])):  # pruning is a hook; a parametrization, a subclass
            return super().levels(features)
        return [LazyLevel(x, convolution, self.na) for convolution, x in zip(self.m, features, strict=True)]


class DecoupledDetect(Head):
    """YOLOX's head (arXiv 2107.08430), with anchors: boxes and classes each have their own 3x3 convolutions.

    All levels are as wide as the narrowest input, unless `width` is given.
    """

    def __init__(self, nc: int, anchors: Anchors, ch: Sequence[int], width: PositiveInt | None = None) -> None:
        super().__init__(nc, anchors, ch)
        self.m: Any = nn.ModuleList(_Branches(c1, width or min(ch), self.na, nc) for c1 in ch)

    def predict(self, features: list[Tensor]) -> list[Tensor]:
        return [branches(x) for branches, x in zip(self.m, features, strict=True)]

    def output_rows(self, level: int) -> list[tuple[nn.Conv2d, range]]:
        return [(self.m[level].box[-1], range(FIRST_CLASS)), (self.m[level].cls[-1], range(FIRST_CLASS, self.no))]


class _Branches(nn.Module):
    def __init__(self, c1: int, width: int, na: int, nc: int) -> None:
        super().__init__()
        self.na, self.stem = na, Conv(c1, width)
        self.box, self.cls = (
            nn.Sequential(Conv(width, width, 3), Conv(width, width, 3), OutputConv(width, na * outputs, 1))
            for outputs in (FIRST_CLASS, nc)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        by_anchor = zip(self.box(x).chunk(self.na, 1), self.cls(x).chunk(self.na, 1), strict=True)
        return torch.cat([part for parts in by_anchor for part in parts], 1)


def _anchors_in_cells(anchors: Anchors, strides: Sequence[float]) -> list[list[tuple[float, float]]]:
    if isinstance(anchors, int):  # squares of 1 to 8 cells, the range of the stock anchors, until better are fitted
        sides = [8 ** ((index + 0.5) / anchors) for index in range(anchors)]
        return [[(side, side) for side in sides] for _ in strides]
    levels = [list(zip(sizes[::2], sizes[1::2], strict=True)) for sizes in anchors]
    first_area, last_area = (sum(map(math.prod, level)) for level in (levels[0], levels[-1]))
    if (last_area - first_area) * (strides[-1] - strides[0]) < 0:  # listed in the reverse order of the levels
        levels.reverse()
    return [[(w / stride, h / stride) for w, h in level] for level, stride in zip(levels, strides, strict=True)]
