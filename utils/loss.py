"""The training loss: boxes by the loss that the hyp names, and objectness and classes by cross-entropy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from models.levels import OBJECTNESS, DenseLevel, Level
from utils.assign import Grid, Positives, assign
from utils.box_pairs import EPS, BoxPair
from utils.errors import UserError
from utils.hyp import Hyp
from utils.metrics import BASES, RUNNING_MEAN_MOMENTUM, box_loss, power

FOCAL_ALPHA = 0.25  # the weight of positives in focal cross-entropy
MIN_IOU = 1e-4  # smaller overlaps count as equal


class ComputeLoss(nn.Module):
    """The loss of a model with a `hyp`. It copies the head's anchors, so make it once they are final.

    All levels' positives go through the box loss in one call, in pixels and in float32. Given targets on the CPU, only
    an assigner that reads predictions waits for a GPU.
    """

    running_mean: Tensor  # of 1 - IoU, for Wise-IoU

    def __init__(self, model: Any) -> None:
        super().__init__()
        if model.hyp is None:
            raise UserError("The loss reads model.hyp. Set it first, for example to utils.hyp.load_hyp()")
        self.hyp = model.hyp if isinstance(model.hyp, Hyp) else Hyp.from_values(model.hyp, "model.hyp")
        head = model.model[-1]
        self.anchors = head.anchors.to("cpu", torch.float32, copy=True)
        self.strides = head.stride.to("cpu", torch.float32)
        self.finest_stride = float(self.strides[0])
        self.level_weights = _level_weights(head.nl)
        self.register_buffer("running_mean", torch.ones(()))
        self.matched_iou = torch.zeros(2)  # the last call's sum of plain IoU, and its count of positives

    def forward(self, predictions: Sequence[Tensor | Level], targets: Tensor) -> tuple[Tensor, Tensor]:
        """The total times the batch size, (1,), and the detached box, objectness and class losses, (3,).

        A prediction is a level's (batch, anchors, height, width, 5 + nc) logits, or a `Level`. Targets are (n, 6) rows
        of image, class and normalised xywh.
        """
        levels = [DenseLevel(level) if isinstance(level, Tensor) else level for level in predictions]
        sizes = [(level.objectness.shape[3], level.objectness.shape[2]) for level in levels]
        grid = Grid(self.anchors, self.strides, torch.tensor(sizes), self.hyp.anchor_t)
        positives = assign(self.hyp.assigner, levels, targets.to("cpu", torch.float32), grid)
        logits, pair = positives.predict(levels)

        (box_losses, scores), weights = self._box_losses(pair, *sizes[0]), positives.weights
        if self.hyp.match_focus:
            focus = _relative_iou(pair.iou.detach(), positives.objects, len(targets)) ** self.hyp.match_focus
            weights, scores = _reweighted(weights, focus), scores * focus**2
        box = (box_losses * weights).sum()
        places = positives.places.split(positives.counts, dim=1)
        objectness = [
            weight * self._objectness_loss(level.objectness.float(), place, score)
            for level, weight, place, score in zip(
                levels, self.level_weights, places, scores.split(positives.counts), strict=True
            )
        ]
        classes = self._class_loss(logits[:, OBJECTNESS + 1 :], positives)
        parts = torch.stack([self.hyp.box * box, self.hyp.obj * torch.stack(objectness).sum(), self.hyp.cls * classes])
        return parts.sum(0, keepdim=True) * len(levels[0].objectness), parts.detach()

    def _box_losses(self, pair: BoxPair, columns: int, rows: int) -> tuple[Tensor, Tensor]:
        """Each positive's loss and objectness target. `columns` and `rows` are those of the first level."""
        image_size = rows * self.finest_stride, columns * self.finest_stride
        losses, scores = box_loss(pair, self.hyp, image_size, self.running_mean)

        self.matched_iou = _sum_and_count(pair.iou)
        if self.training and torch.is_grad_enabled() and "running_mean" in BASES[self.hyp.base].reads:
            self.running_mean = moved_mean(self.running_mean, _sum_and_count(1 - pair.inner_iou(self.hyp.inner_ratio)))
        return losses, scores

    def _objectness_loss(self, logits: Tensor, place: Tensor, scores: Tensor) -> Tensor:
        """The mean over one level's cells. Where targets share a cell, it learns the highest score."""
        _, anchors, height, width = logits.shape
        image, anchor, row, column = place
        cells = ((image * anchors + anchor) * height + row) * width + column
        truth = logits.new_zeros(logits.numel()).scatter_reduce_(0, cells, scores, "amax")
        return self._cross_entropy(logits, truth.view_as(logits), self.hyp.obj_pw).mean()

    def _class_loss(self, logits: Tensor, positives: Positives) -> Tensor:
        if logits.shape[1] == 1:
            return logits.new_zeros(())
        smoothing = self.hyp.label_smoothing / 2
        truth = torch.full_like(logits, smoothing).scatter_(1, positives.classes[:, None], 1 - smoothing)
        return (self._cross_entropy(logits, truth, self.hyp.cls_pw).mean(1) * positives.weights).sum()

    def _cross_entropy(self, logits: Tensor, truth: Tensor, positive_weight: float) -> Tensor:
        """For each logit; focal (arXiv 1708.02002) where `fl_gamma` is above 0."""
        pos_weight = None if positive_weight == 1 else logits.new_full((1,), positive_weight)
        losses = functional.binary_cross_entropy_with_logits(logits, truth, pos_weight=pos_weight, reduction="none")
        if not self.hyp.fl_gamma:
            return losses
        probability = logits.sigmoid()
        miss = truth * (1 - probability) + (1 - truth) * probability
        return losses * (truth * FOCAL_ALPHA + (1 - truth) * (1 - FOCAL_ALPHA)) * power(miss, self.hyp.fl_gamma)


def moved_mean(running_mean: Tensor, sum_and_count: Tensor) -> Tensor:
    """The running mean after one more step, over all ranks. A step with no positives, or with NaN, leaves it alone."""
    if distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(sum_and_count)
    step = RUNNING_MEAN_MOMENTUM * (sum_and_count[0] / sum_and_count[1] - running_mean)
    return running_mean + step.nan_to_num(nan=0.0)


def _relative_iou(ious: Tensor, objects: Tensor, count: int) -> Tensor:
    """Each positive's IoU over the best one of its object. Where none overlaps the object, all are 1."""
    ious = ious.clamp(min=MIN_IOU)
    return ious / ious.new_zeros(count).scatter_reduce_(0, objects, ious, "amax")[objects]


def _reweighted(weights: Tensor, factors: Tensor) -> Tensor:
    """Times `factors`, with the same sum as before."""
    changed = weights * factors
    return changed * weights.sum() / changed.sum().clamp(min=EPS)


def _sum_and_count(values: Tensor) -> Tensor:
    return torch.stack([values.detach().sum(), values.new_full((), len(values))])


def _level_weights(levels: int) -> tuple[float, ...]:
    """For objectness, from the finest level on."""
    weights = (4.0, 1.0, 0.4) if levels == 3 else (4.0, 1.0, 0.25, 0.06, 0.02)
    if levels > len(weights):
        raise UserError(f"The loss weighs at most {len(weights)} output levels, and this model has {levels}")
    return weights[:levels]
