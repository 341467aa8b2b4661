"""Each image's labels and detections side by side, with their matches and overlaps: what error analysis works on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from utils.boxes import box_scale
from utils.datasets.split import Split
from utils.evaluation.matching import UNMATCHED, Matches, box_ious

NEAR_IOU = 0.1  # below this, a detection is taken to be about another thing than the label
_ROWS_AT_ONCE = 256  # bounds the (detections, labels) matrix of a crowded image


class Pairs(NamedTuple):
    """Detections and labels that overlap by `NEAR_IOU` or more, as three arrays of one length."""

    detection: np.ndarray
    label: np.ndarray
    iou: np.ndarray

    def closest(self, allowed: np.ndarray) -> "Pairs":
        """Of the `allowed` pairs, each detection's one with the highest IoU."""
        (order,) = allowed.nonzero()
        order = order[np.lexsort((-self.iou[order], self.detection[order]))]
        first = order[np.diff(self.detection[order], prepend=-1) > 0]
        return Pairs(*(values[first] for values in self))


@dataclass(frozen=True)
class Scene:
    """An image with g labels, and the n detections that count."""

    image: int
    rows: np.ndarray  # (g,) the labels' rows in the split
    boxes: np.ndarray  # (g, 4) xyxy pixels
    classes: np.ndarray  # (g,)
    detections: np.ndarray  # (n, 6) xyxy pixels, confidence and class; best first
    matches: np.ndarray  # (n,) each detection's label, from 0 to g - 1, or UNMATCHED

    @property
    def hits(self) -> np.ndarray:
        """(n,) bool."""
        return self.matches != UNMATCHED

    @property
    def support(self) -> np.ndarray:
        """(g,) the confidence of each label's detection, or 0 without one."""
        support = np.zeros(len(self.rows), np.float32)
        support[self.matches[self.hits]] = self.detections[self.hits, 4]
        return support

    def above(self, thresholds: np.ndarray) -> "Scene":
        """With the detections that pass their class's threshold. The confident chose first, so the matches hold."""
        passing = self.detections[:, 4] > thresholds[self.detections[:, 5].astype(int)]
        return Scene(self.image, self.rows, self.boxes, self.classes, self.detections[passing], self.matches[passing])

    def near_misses(self) -> Pairs:
        """The labels that lie near each unmatched detection."""
        (unmatched,) = (~self.hits).nonzero()
        chosen, label, iou = self.labels_near(self.detections[unmatched, :4], NEAR_IOU)
        return Pairs(unmatched[chosen], label, iou)

    def labels_near(self, boxes: np.ndarray, min_iou: float) -> tuple[np.ndarray, ...]:
        """For each pair of one of the (k, 4) `boxes` and a label that overlap so much: their indices, and the IoU."""
        parts = []
        for start in range(0, max(len(boxes), 1), _ROWS_AT_ONCE):
            ious = box_ious(boxes[start : start + _ROWS_AT_ONCE], self.boxes)
            box, label = (ious >= min_iou).nonzero()
            parts.append((start + box, label, ious[box, label]))
        return tuple(map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Scenes:
    """Those of a split's images that were scored. Each is made when it is asked for."""

    split: Split
    detections: Sequence[np.ndarray]
    matches: Matches

    def __getitem__(self, image: int) -> Scene:
        rows, matches = self.split.objects(image), self.matches[self.split.image_ids[image]]
        counted = matches >= UNMATCHED
        matches = matches[counted]
        places = np.where(matches == UNMATCHED, UNMATCHED, rows.searchsorted(self.split.starts[image] + matches))
        boxes = self.split.boxes[rows] * box_scale(self.split.size(image))
        return Scene(image, rows, boxes, self.split.classes[rows], self.detections[image][counted], places)

    def __iter__(self) -> Iterator[Scene]:
        return map(self.__getitem__, self.split.indices_without(self.split.damage.faults))
