"""Greedy non-maximum suppression, by IoU or DIoU.

Candidates are taken in blocks, best first, until `max_det` are kept. Within a block only the pairs that can overlap
enough are scored. The result is exactly that of the textbook loop, and no time limit cuts it short.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from utils.box_pairs import Box, BoxPair
from utils.boxes import xywh2xyxy

MAX_CANDIDATES = 30_000  # of one image; the best are taken
_BLOCK = 512  # larger blocks score more pairs in vain; smaller ones pay more for each array call


@dataclass(frozen=True)
class NmsSettings:
    conf: float = 0.25  # the least objectness x class probability, exclusive
    iou: float = 0.45  # a box that overlaps a kept one by more than this is dropped
    max_det: int = 1000
    classes: Sequence[int] | None = None  # None keeps all
    agnostic: bool = False  # boxes of different classes suppress each other too
    multi_label: bool = False  # a box is a candidate for every class that passes, not only for its best
    kind: Literal["iou", "diou"] = "iou"


def suppress(candidates: Tensor, settings: NmsSettings) -> Tensor:
    """From (n, 5 + nc) xywh, objectness and class probabilities to (kept, 6) xyxy, confidence and class.

    The result is on the CPU, with the most confident first.
    """
    rows = candidates.detach().float().cpu().numpy()
    row_of, class_of, confidence = _scored_classes(rows, settings)
    ranking = _best_first(confidence)[:MAX_CANDIDATES]
    kept = np.empty((0, 6), np.float32)
    for start in range(0, len(ranking), _BLOCK):
        chosen = ranking[start : start + _BLOCK]
        block = np.empty((len(chosen), 6), np.float32)
        block[:, :4], block[:, 4], block[:, 5] = (
            xywh2xyxy(rows[row_of[chosen], :4]),
            confidence[chosen],
            class_of[chosen],
        )
        contest = np.concatenate([kept, block[np.isfinite(block.sum(1))]])
        kept = contest[_survivors(contest, settings)]
        if len(kept) >= settings.max_det:
            break
    return torch.from_numpy(kept[: settings.max_det])


def _scored_classes(rows: np.ndarray, settings: NmsSettings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, class and confidence of each candidate that passes."""
    scores = rows[:, 5:] * rows[:, 4:5]
    if settings.multi_label:
        row_of, class_of = np.divmod(np.flatnonzero(scores > settings.conf), scores.shape[1])
    else:
        row_of = np.flatnonzero(scores.max(1) > settings.conf)
        class_of = scores[row_of].argmax(1)
    if settings.classes is not None:
        wanted = np.isin(class_of, settings.classes)
        row_of, class_of = row_of[wanted], class_of[wanted]
    return row_of, class_of, scores[row_of, class_of]


def _best_first(confidence: np.ndarray) -> np.ndarray:
    """A stable descending argsort, as a plain sort of packed integers, which is several times as fast.

    Positive floats are ordered as their bits are.
    """
    packed = (-confidence.view(np.int32).astype(np.int64) << 32) + np.arange(len(confidence))
    return np.sort(packed) & 0xFFFFFFFF


def _survivors(detections: np.ndarray, settings: NmsSettings) -> np.ndarray:
    """Which of (n, 6) detections, best first, greedy suppression keeps."""
    first, second = _rivals(detections, settings)
    boxes = torch.stack(Box.from_xyxy(torch.from_numpy(detections[:, :4]))).numpy()
    pairs = BoxPair(*(Box(*torch.from_numpy(boxes.take(side, axis=1))) for side in (first, second)))
    overlap = pairs.iou - pairs.distance_ratio if settings.kind == "diou" else pairs.iou
    clash = np.flatnonzero(overlap.numpy() > settings.iou)
    stronger, weaker = np.minimum(first[clash], second[clash]), np.maximum(first[clash], second[clash])

    # Only kept boxes suppress. Each round settles at least the next rank, and a few usually settle all.
    alive = np.ones(len(detections), bool)
    while True:
        spared = np.ones_like(alive)
        spared[weaker[alive[stronger]]] = False
        if np.array_equal(spared, alive):
            return alive
        alive = spared


def _rivals(detections: np.ndarray, settings: NmsSettings) -> tuple[np.ndarray, np.ndarray]:
    """Index pairs that include all whose IoU, and so all whose DIoU, passes the threshold.

    A pair's IoU is at most the share of either box's width that the other covers. So with boxes sorted by their left
    sides, each one's rivals are the next few: those that start within (1 - threshold) of its width.
    """
    left, right = detections[:, 0].astype(np.float64), detections[:, 2].astype(np.float64)
    reach = (right - left).clip(0) * (1.001 - settings.iou)  # the slack covers rounding
    if not settings.agnostic:  # each class gets its own stretch of the axis
        left += detections[:, 5] * (right.max(initial=0) - left.min(initial=0) + 1)
    order = left.argsort()
    following = np.arange(1, len(order) + 1)
    counts = left[order].searchsorted((left + reach)[order], "right") - following
    places = np.arange(counts.sum()) + np.repeat(following - (counts.cumsum() - counts), counts)
    return np.repeat(order, counts), order[places]
