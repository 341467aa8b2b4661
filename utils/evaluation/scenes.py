"""Labels and detections side by side, with their matches and overlaps: what error analysis works on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from utils.datasets.split import Split
from utils.evaluation.matching import UNMATCHED, Matches, box_ious

NEAR_IOU = 0.1  # below this, a detection is taken to be about another thing than the label
_BOXES_AT_ONCE = 20_000  # in a scene, since NumPy's cost for each call would outweigh the work on one image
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
    """One or more images, in rising order, with g labels and the n detections that count."""

    rows: np.ndarray  # (g,) the labels' rows in the split
    boxes: np.ndarray  # (g, 4) xyxy pixels
    classes: np.ndarray  # (g,)
    label_images: np.ndarray  # (g,)
    detections: np.ndarray  # (n, 6) xyxy pixels, confidence and class; best first within an image
    matches: np.ndarray  # (n,) each detection's label, from 0 to g - 1, or UNMATCHED
    detection_images: np.ndarray  # (n,)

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
        return replace(
            self, **{name: getattr(self, name)[passing] for name in ("detections", "matches", "detection_images")}
        )

    def near_misses(self) -> Pairs:
        """The labels that lie near each unmatched detection."""
        (unmatched,) = (~self.hits).nonzero()
        chosen, label, iou = self.labels_near(
            self.detections[unmatched, :4], self.detection_images[unmatched], NEAR_IOU
        )
        return Pairs(unmatched[chosen], label, iou)

    def labels_near(self, boxes: np.ndarray, images: np.ndarray, min_iou: float) -> tuple[np.ndarray, ...]:
        """For each of the (k, 4) `boxes` and each label of its image that overlap so much: their indices and IoU."""
        parts = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
        for start in range(0, len(boxes), _ROWS_AT_ONCE):
            own = images[start : start + _ROWS_AT_ONCE]
            first, end = self.label_images.searchsorted([own[0], own[-1] + 1])
            ious = box_ious(boxes[start : start + _ROWS_AT_ONCE], self.boxes[first:end])
            box, label = ((ious >= min_iou) & (own[:, None] == self.label_images[first:end])).nonzero()
            parts.append((start + box, first + label, ious[box, label]))
        return tuple(map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Scenes:
    """Those of a split's images that were scored. An index gives one image, and a loop takes many at a time."""

    split: Split
    detections: Sequence[np.ndarray]
    matches: Matches

    @property
    def images(self) -> np.ndarray:
        return np.array(self.split.indices_without(self.split.damage.faults), int)

    def __getitem__(self, image: int) -> Scene:
        return self._scene([image])

    def __iter__(self) -> Iterator[Scene]:
        images, boxes = self.images, np.diff(self.split.starts) + [len(rows) for rows in self.detections]
        ends = np.flatnonzero(np.diff(boxes[images].cumsum() // _BOXES_AT_ONCE)) + 1
        return (self._scene(part.tolist()) for part in np.split(images, ends) if len(part))

    def _scene(self, images: list[int]) -> Scene:
        split = self.split
        rows, label_images = _joined([split.objects(image) for image in images], images)
        detections, detection_images = _joined([self.detections[image] for image in images], images)
        matches = np.concatenate([self.matches[split.image_ids[image]] for image in images])
        places = np.where(matches < 0, matches, rows.searchsorted(split.starts[detection_images] + matches))
        boxes = split.boxes[rows] * np.tile(split.sizes[label_images, ::-1], 2).astype(np.float32)
        found = (values[matches >= UNMATCHED] for values in (detections, places, detection_images))
        return Scene(rows, boxes, split.classes[rows], label_images, *found)


def _joined(parts: list[np.ndarray], images: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The `parts` end to end, and the image of each row."""
    return np.concatenate(parts), np.repeat(images, [len(part) for part in parts])
