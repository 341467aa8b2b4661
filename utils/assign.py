"""Which predictions learn which targets: the anchors of a like size, in the target's cell and its nearer neighbours."""

from dataclasses import dataclass

import torch
from torch import Tensor

# Half a cell from the centre, as (x, y): the cell itself; left and up; right and down.
_SHIFTS = ((0.0, 0.0), (-0.5, 0.0), (0.0, -0.5), (0.5, 0.0), (0.0, 0.5))


@dataclass(frozen=True)
class Matches:
    """The n matches of all levels, in the order of the levels."""

    counts: list[int]  # for each level
    places: Tensor  # (4, n): image, anchor, row and column on the match's level
    classes: Tensor  # (n,)
    boxes: Tensor  # (n, 4) xywh of the target in cells, from the corner of the matched cell
    anchors: Tensor  # (n, 2) in cells
    strides: Tensor  # (n, 1) pixels in a cell
    weights: Tensor  # (n,) one over its level's count, so that a weighted sum is the sum of the levels' means

    def to(self, device: torch.device) -> "Matches":
        """From the CPU. Only a copy out of pinned memory leaves a GPU's queue running."""

        def send(tensor: Tensor) -> Tensor:
            return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

        tensors = self.places, self.classes, self.boxes, self.anchors, self.strides, self.weights
        return Matches(self.counts, *map(send, tensors))


def assign(targets: Tensor, anchors: Tensor, strides: Tensor, sizes: list[tuple[int, int]], anchor_t: float) -> Matches:
    """Match (n, 6) rows of image, class and normalised xywh to (levels, anchors, 2) `anchors` in cells.

    `sizes` are the levels' (height, width) in cells. All tensors are on the CPU, where counting matches costs no wait.
    """
    grids = torch.tensor(sizes).flip(1)[:, None]  # (levels, 1, 2) as x, y
    centres, sides = targets[:, 2:4] * grids, targets[:, 4:6] * grids  # (levels, targets, 2)

    ratios = sides[:, :, None] / anchors[:, None]
    fits = ratios.maximum(1 / ratios).amax(-1) < anchor_t  # (levels, targets, anchors)
    own_cell = torch.ones_like(fits[..., :1])
    reaches = torch.cat([own_cell, _leans_back(centres), _leans_back(grids - centres)], -1)  # (levels, targets, shifts)
    level, target, anchor, shift = (fits[..., None] & reaches[:, :, None]).nonzero(as_tuple=True)

    centres, sides = centres[level, target], sides[level, target]
    cells = (centres + torch.tensor(_SHIFTS)[shift]).long().clamp(min=0).minimum(grids[level, 0] - 1)
    image, classes = targets[target, :2].long().unbind(1)
    counts = level.bincount(minlength=len(sizes))
    return Matches(
        counts=counts.tolist(),
        places=torch.stack([image, anchor, cells[:, 1], cells[:, 0]]),
        classes=classes,
        boxes=torch.cat([centres - cells, sides], 1),
        anchors=anchors[level, anchor],
        strides=strides[level, None],
        weights=1 / counts[level],
    )


def _leans_back(positions: Tensor) -> Tensor:
    """Whether a position, in cells from an edge, lies in the half of its cell that has a neighbour on that side."""
    return (positions % 1 < 0.5) & (positions > 1)
