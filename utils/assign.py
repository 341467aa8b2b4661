"""Label assignment: which predictions learn which targets. The hyp's `assigner` names a row of `ASSIGNERS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from models.levels import OBJECTNESS, Level, decode_boxes
from utils.box_pairs import EPS, Box, BoxPair
from utils.errors import UserError

# Half a cell from a target's centre, as (x, y).
_NEIGHBOURS = (0.0, 0.0), (-0.5, 0.0), (0.0, -0.5), (0.5, 0.0), (0.0, 0.5)
_DIAGONALS = (-0.5, -0.5), (0.5, -0.5), (-0.5, 0.5), (0.5, 0.5)

MAX_SIZE_RATIO = 4.0  # a decoded box is at most this many times its anchor
SIMOTA_BOX_WEIGHT = 3.0  # of the box cost beside the class cost
SIMOTA_TOP_IOUS = 10  # how many of a target's best IoUs add up to its count of positives
SIMOTA_CHUNK = 8192  # candidates whose logits exist at one time


@dataclass(frozen=True)
class Grid:
    """The head's geometry for one batch, on the CPU."""

    anchors: Tensor  # (levels, anchors, 2) width and height in cells
    strides: Tensor  # (levels,) pixels in a cell
    sizes: Tensor  # (levels, 2) columns and rows
    anchor_t: float  # the hyp's

    def in_cells(self, targets: Tensor) -> Tensor:
        """The targets' xywh on each level, (levels, targets, 4)."""
        return targets[:, 2:6] * self.sizes.repeat(1, 2)[:, None]

    def size_ratios(self, targets: Tensor) -> Tensor:
        """Each target's width and height over each anchor's, (levels, targets, anchors, 2)."""
        return self.in_cells(targets)[:, :, None, 2:] / self.anchors[:, None]


class Assignment(NamedTuple):
    """n positives, as (n,) indices: the prediction at (level, anchor, row, column) learns this row of the targets."""

    target: Tensor
    level: Tensor
    anchor: Tensor
    row: Tensor
    column: Tensor
    weight: Tensor | None = None  # in the box and class losses; by default equal, and summing to the count of levels

    def select(self, index: Tensor | slice) -> "Assignment":
        """The positives at these indices, or under this mask."""
        return Assignment._make(None if part is None else part[index] for part in self)


Assigner = Callable[[Sequence[Level], Tensor, Grid], Assignment]


@dataclass(frozen=True)
class Positives:
    """An assignment with what the loss needs of it, on the levels' device and in the order of the levels."""

    counts: list[int]  # for each level
    places: Tensor  # (4, n): image, anchor, row and column
    objects: Tensor  # (n,) rows of the targets
    classes: Tensor  # (n,)
    boxes: Tensor  # (n, 4) xywh of the target in cells, from the corner of the positive's cell
    anchors: Tensor  # (n, 2) in cells
    strides: Tensor  # (n, 1)
    weights: Tensor  # (n,)

    @classmethod
    def of(cls, assignment: Assignment, targets: Tensor, grid: Grid, device: torch.device) -> "Positives":
        target, level, anchor, row, column, weights = assignment.select(assignment.level.argsort(stable=True))
        levels = len(grid.sizes)
        image, classes = targets[target, :2].long().unbind(1)
        boxes = targets[target, 2:6] * grid.sizes.repeat(1, 2)[level]
        boxes[:, :2] -= torch.stack([column, row], 1)
        if weights is None:
            weights = torch.ones(len(level)) * levels / len(level)
        places = torch.stack([image, anchor, row, column])
        tensors = places, target, classes, boxes, grid.anchors[level, anchor], grid.strides[level, None], weights
        # Only a copy out of pinned memory leaves a GPU's queue running.
        sent = (
            t.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else t.to(device) for t in tensors
        )
        return cls(level.bincount(minlength=levels).tolist(), *sent)

    def predict(self, levels: Sequence[Level]) -> tuple[Tensor, BoxPair]:
        """The logits, (n, 5 + nc) in float32, and the predicted boxes paired with their targets, in pixels."""
        places = self.places.split(self.counts, dim=1)
        logits = torch.cat([level.at(*place).float() for level, place in zip(levels, places, strict=True)])
        predicted = torch.cat(decode_boxes(logits, self.anchors), 1)
        return logits, BoxPair(Box.from_xywh(predicted * self.strides), Box.from_xywh(self.boxes * self.strides))


def yolov5(levels: Sequence[Level], targets: Tensor, grid: Grid) -> Assignment:
    """v6.1's rule: the anchors of a like size, in the target's cell and its two nearest neighbours.

    It reads no prediction, so it never waits for a GPU.
    """
    centres, ratios = grid.in_cells(targets)[..., :2], grid.size_ratios(targets)
    fits = ratios.maximum(1 / ratios).amax(-1) < grid.anchor_t  # (levels, targets, anchors)
    own_cell = torch.ones_like(fits[..., :1])
    near = torch.cat([own_cell, _is_near_previous(centres), _is_near_previous(grid.sizes[:, None] - centres)], -1)
    level, target, anchor, shift = (fits[..., None] & near[:, :, None]).nonzero(as_tuple=True)
    cells = (centres[level, target] + torch.tensor(_NEIGHBOURS)[shift]).long()
    column, row = cells.clamp(min=0).minimum(grid.sizes[level] - 1).unbind(1)
    return Assignment(target, level, anchor, row, column, weight=1 / level.bincount()[level])  # a mean on each level


def _is_near_previous(positions: Tensor) -> Tensor:
    """Whether a position, in cells from an edge, lies in the half of its cell that has a neighbour on that side."""
    return (positions % 1 < 0.5) & (positions > 1)


def simota(levels: Sequence[Level], targets: Tensor, grid: Grid) -> Assignment:
    """Each target takes its k cheapest candidates, where k is the sum of its best IoUs (arXiv 2107.08430, 2103.14259).

    A target has at most four candidates for each anchor, so time and memory are linear in the count of targets.
    """
    found = candidates(targets, grid)
    if not len(found.target):
        return found
    chunks = (found.select(slice(start, start + SIMOTA_CHUNK)) for start in range(0, len(found.target), SIMOTA_CHUNK))
    costs, ious = torch.cat([_costs_and_ious(levels, targets, grid, chunk) for chunk in chunks], 1).cpu()

    best = _rank_within(found.target, -ious) < SIMOTA_TOP_IOUS
    k = torch.zeros(len(targets)).index_add_(0, found.target, ious * best).floor().clamp(min=1)
    chosen = _rank_within(found.target, costs) < k[found.target]
    found, costs = found.select(chosen), costs[chosen]

    # A prediction that several targets chose goes to the one for which it is cheapest.
    prediction = targets[found.target, 0].long()
    for index in (found.level, found.anchor, found.row, found.column):
        prediction = prediction * (index.max() + 1) + index
    return found.select(_rank_within(prediction, costs) == 0)


def candidates(targets: Tensor, grid: Grid) -> Assignment:
    """The predictions that can fit a target exactly and whose anchor is within `anchor_t` of it, by level.

    A decoded centre reaches from -0.5 to 1.5 cells, so only the 2 x 2 cells around the target's centre qualify.
    """
    ratios = grid.size_ratios(targets)
    fits = ((ratios > 1 / grid.anchor_t) & (ratios < min(grid.anchor_t, MAX_SIZE_RATIO))).all(-1)
    centres = grid.in_cells(targets)[:, :, None, :2]
    cells = (centres + torch.tensor(_DIAGONALS)).floor()  # (levels, targets, 4, 2)
    reaches = ((cells >= 0) & (cells < grid.sizes[:, None, None]) & (centres - cells > -0.5)).all(-1)
    level, target, anchor, corner = (fits[..., None] & reaches[:, :, None]).nonzero(as_tuple=True)
    column, row = cells[level, target, corner].long().unbind(1)
    return Assignment(target, level, anchor, row, column)


def _costs_and_ious(levels: Sequence[Level], targets: Tensor, grid: Grid, found: Assignment) -> Tensor:
    """(2, n). The cost is the cross-entropy of the class scores, plus the weighted -ln IoU."""
    positives = Positives.of(found, targets, grid, levels[0].objectness.device)
    logits, pair = positives.predict(levels)
    objectness, classes = logits[:, OBJECTNESS, None].sigmoid(), logits[:, OBJECTNESS + 1 :].sigmoid()
    scores = (objectness * classes if classes.shape[1] > 1 else objectness).sqrt()  # a single class is never trained
    right = functional.one_hot(positives.classes, scores.shape[1]).bool()
    class_costs = -scores.where(right, 1 - scores).clamp(min=EPS).log().sum(1)
    costs = class_costs - SIMOTA_BOX_WEIGHT * pair.iou.clamp(min=EPS).log()
    return torch.stack([costs, pair.iou]).nan_to_num()  # the loss, not the assigner, reports a run that diverged


def _rank_within(groups: Tensor, values: Tensor) -> Tensor:
    """Each value's rank in its group, from 0 for the smallest. Of equal values, the earlier comes first."""
    order = values.argsort(stable=True)
    groups, regrouped = groups[order].sort(stable=True)
    ranks = torch.arange(len(groups)) - torch.searchsorted(groups, groups)
    return torch.empty_like(ranks).scatter_(0, order[regrouped], ranks)


ASSIGNERS: dict[str, Assigner] = {"yolov5": yolov5, "simota": simota}


def register_assigner(name: str, assigner: Assigner) -> None:
    """Add a rule that the hyp's `assigner` can name: `assigner(levels, targets, grid)` returns an `Assignment`.

    Targets are (n, 6) rows of image, class and normalised xywh, on the CPU. No gradient is recorded.
    """
    if name in ASSIGNERS and ASSIGNERS[name].__module__ == __name__:
        raise UserError(f"'{name}' is a built-in assigner. Choose another name")
    ASSIGNERS[name] = assigner


@torch.no_grad()
def assign(name: str, levels: Sequence[Level], targets: Tensor, grid: Grid) -> Positives:
    """Run an assigner, and check its result: an index past the grid would silently train another cell."""
    result = ASSIGNERS[name](levels, targets, grid)
    if not isinstance(result, Assignment) or any(
        part.dtype != torch.long or part.shape != (result.target.numel(),) for part in result[:5]
    ):
        raise UserError(f"The assigner {name} must return an Assignment of int64 tensors, all of one shape (n,)")
    result = Assignment._make(None if part is None else part.cpu() for part in result)
    columns, rows = grid.sizes[result.level.clamp(0, len(levels) - 1)].unbind(1)
    for field, index, limit in zip(
        result._fields[:5], result[:5], (len(targets), *grid.anchors.shape[:2], rows, columns), strict=True
    ):
        if ((index < 0) | (index >= limit)).any():
            raise UserError(f"The assigner {name} returned an index of a {field} that does not exist")
    return Positives.of(result, targets, grid, levels[0].objectness.device)
