"""The metrics of a split's detections: COCO's AP, and precision and recall where mean F1 peaks."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np

from utils.datasets.split import Split
from utils.evaluation.curves import CONFIDENCES, Curves, compute_curves
from utils.evaluation.matching import Matches, interpolated_precision, judge

COCO_LIMIT = 100  # detections that count, for each image and class
HEADROOM = 2  # a limit that the labels exceed rises to this many times their number
CONFUSION_CONF = 0.25  # detect.py's default
_AT_50, _AT_75 = 0, 5  # among COCO's IoU thresholds 0.5, 0.55, ..., 0.95


@dataclass(frozen=True)
class ClassMetrics:
    """The figures are None for a class without labels, which no mean includes."""

    name: str
    labels: int
    precision: float | None = None
    recall: float | None = None
    map: float | None = None
    map50: float | None = None
    map75: float | None = None


@dataclass(frozen=True)
class Metrics:
    """Means over the classes that have labels; 0 where none has."""

    images: int
    labels: int
    precision: float
    recall: float
    map: float
    map50: float
    map75: float
    map_small: float | None  # None where no object has that size
    map_medium: float | None
    map_large: float | None
    map_by_iou: list[float]  # at 0.5, 0.55, ..., 0.95
    confidence: float  # the threshold at which precision and recall are taken
    per_class: list[ClassMetrics]
    curves: Curves = field(compare=False, repr=False)
    confusion: np.ndarray = field(compare=False, repr=False)  # see `judge`
    confusion_conf: float = field(compare=False, repr=False)
    matches: Matches = field(compare=False, repr=False)  # of the detections behind precision and recall
    ap_matches: Matches = field(compare=False, repr=False)  # of those behind the APs
    interpolated: np.ndarray = field(compare=False, repr=False)  # see `interpolated_precision`

    @property
    def fitness(self) -> float:
        """What best.pt maximises."""
        return 0.1 * self.map50 + 0.9 * self.map

    @property
    def class_maps(self) -> np.ndarray:
        """(nc,) mAP50-95. As in YOLOv5, a class without labels gets the mean."""
        return np.array([self.map if row.map is None else row.map for row in self.per_class])

    def as_dict(self) -> dict[str, Any]:
        """The content of metrics.json."""
        figures = {one.name: getattr(self, one.name) for one in fields(self) if one.compare}
        return figures | {"per_class": [asdict(row) for row in self.per_class]}


def score(
    split: Split,
    detections: Sequence[np.ndarray],
    names: Sequence[str],
    max_det: int | None = None,
    *,
    conf: float = 0.0,
    ap_from: Metrics | None = None,
) -> Metrics:
    """`detections` are each image's (n, 6) xyxy pixels, confidence and class, all above `conf`.

    The best `max_det` of each image and class count; by default `counting_limit(split)`. With `ap_from`, its APs are
    kept, and `detections` give only the figures that depend on a threshold.
    """
    nc, limit, confusion_conf = len(names), max_det or counting_limit(split), max(conf, CONFUSION_CONF)
    interpolated = ap_from.interpolated if ap_from else interpolated_precision(split, detections, nc, limit)
    judged, matches, confusion = judge(split, detections, nc, limit, confusion_conf)
    counts = np.bincount(split.classes[split.ordinary], minlength=nc)
    curves = compute_curves(judged, counts, names, interpolated[_AT_50, :, :, 0].T, conf)
    ap = interpolated.mean(1)  # (IoU, class, size)

    rows = [ClassMetrics(name, 0) for name in names]
    for row, index in enumerate(curves.classes):
        by_iou = ap[:, index, 0]
        at_peak = curves.precision[row, curves.peak], curves.recall[row, curves.peak]
        figures = *at_peak, by_iou.mean(), by_iou[_AT_50], by_iou[_AT_75]
        rows[index] = ClassMetrics(names[index], int(counts[index]), *map(float, figures))

    map_by_iou = [_mean(by_class) or 0.0 for by_class in ap[..., 0]]
    return Metrics(
        images=len(split),
        labels=int(counts.sum()),
        precision=_mean(curves.precision[:, curves.peak]) or 0.0,
        recall=_mean(curves.recall[:, curves.peak]) or 0.0,
        map=_mean(ap[..., 0]) or 0.0,
        map50=map_by_iou[_AT_50],
        map75=map_by_iou[_AT_75],
        map_small=_mean(ap[..., 1]),
        map_medium=_mean(ap[..., 2]),
        map_large=_mean(ap[..., 3]),
        map_by_iou=map_by_iou,
        confidence=float(CONFIDENCES[curves.peak]),
        per_class=rows,
        curves=curves,
        confusion=confusion,
        confusion_conf=confusion_conf,
        matches=matches,
        ap_matches=ap_from.matches if ap_from else matches,
        interpolated=interpolated,
    )


def most_objects(split: Split, *, of_one_class: bool = False) -> int:
    """The most labels that one image has."""
    groups = split.image_of_row
    if of_one_class:
        groups = groups * (split.classes.max(initial=0) + 1) + split.classes
    return int(np.unique_counts(groups[split.ordinary]).counts.max(initial=0))


def raised_limit(limit: int, objects: int) -> int:
    """`limit`, unless it leaves no room for a detection of each of the `objects`."""
    return limit if objects <= limit else HEADROOM * objects


def counting_limit(split: Split) -> int:
    """How many detections of an image and class count: COCO's 100, unless the labels exceed that."""
    return raised_limit(COCO_LIMIT, most_objects(split, of_one_class=True))


def _mean(values: np.ndarray) -> float | None:
    """Of the values that are not NaN."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else None
