"""The AP at IoU 0.5 that each kind of error costs, as TIDE defines it (Bolya et al., arXiv 2008.08115).

hotcoco's own `tide_errors` needs a whole split in one evaluator, at about a kilobyte for each box. This takes a
few images at a time and keeps a dozen bytes for each detection. The tests hold the two equal.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from hotcoco.metrics import average_precision

from utils.evaluation.matching import MATCH_IOU
from utils.evaluation.scenes import NEAR_IOU, Scene

KINDS = "class", "location", "class_and_location", "duplicate", "background", "missed"
CLASS, LOCATION, BOTH, DUPLICATE, BACKGROUND, MISSED, _HIT = range(len(KINDS) + 1)

# `repaired` is the class in which a detection is a hit once its error is fixed, or -1 where the fix removes it.
_DETECTION = np.dtype([("confidence", "f4"), ("class", "i4"), ("kind", "i1"), ("repaired", "i4")])


@dataclass(frozen=True)
class ErrorCosts:
    classes: np.ndarray  # (k,) those that have labels
    lost: np.ndarray  # (k, kinds) the AP that each class would gain if that kind of error alone were fixed

    def as_dict(self) -> dict[str, float]:
        """The mAP50 that each kind costs."""
        return dict(zip(KINDS, (self.lost.sum(0) / max(len(self.classes), 1)).tolist(), strict=True))


def error_costs(scenes: Iterable[Scene], nc: int) -> ErrorCosts:
    tables, labels, missed = [np.empty(0, _DETECTION)], np.zeros(nc, int), np.zeros(nc, int)
    for scene in scenes:
        table, is_missed = _classify(scene)
        tables.append(table)
        np.add.at(labels, scene.classes, 1)
        np.add.at(missed, scene.classes[is_missed], 1)
    found = np.concatenate(tables)
    del tables
    by_class = _grouped(found, "class", nc)
    arriving = _grouped(found[found["kind"] == CLASS], "repaired", nc)

    classes = np.flatnonzero(labels)
    lost = np.zeros((len(classes), len(KINDS)))
    for row, index in enumerate(classes):
        own = by_class[index]
        for kind in range(MISSED):
            repaired = arriving[index] if kind == CLASS else own[(own["kind"] == kind) & (own["repaired"] == index)]
            repaired["kind"] = _HIT
            lost[row, kind] = _ap(np.concatenate([own[own["kind"] != kind], repaired]), labels[index])
        lost[row, MISSED] = _ap(own, labels[index] - missed[index])
        lost[row] -= _ap(own, labels[index])
    return ErrorCosts(classes, lost)


def _classify(scene: Scene) -> tuple[np.ndarray, np.ndarray]:
    """A `_DETECTION` for each detection, and which labels no detection is about."""
    pairs, is_found = scene.near_misses(), scene.support > 0
    same = scene.detections[pairs.detection, 5] == scene.classes[pairs.label]
    own, other = pairs.closest(same), pairs.closest(~same & (pairs.iou >= MATCH_IOU))
    loose = own.iou <= MATCH_IOU

    # Where several kinds apply, the later line wins.
    kinds, aims = np.where(scene.hits, _HIT, BACKGROUND), np.full(len(scene.detections), -1)
    kinds[pairs.detection[pairs.iou > NEAR_IOU]] = BOTH
    kinds[own.detection[~loose]] = DUPLICATE
    kinds[other.detection], aims[other.detection] = CLASS, other.label
    kinds[own.detection[loose]], aims[own.detection[loose]] = LOCATION, own.label[loose]

    # A label that is not found yet goes to the most confident of the detections that aim at it.
    (aiming,) = (aims >= 0).nonzero()
    aiming = aiming[~is_found[aims[aiming]]]
    within_reach, first = np.unique(aims[aiming], return_index=True)
    table = np.empty(len(kinds), _DETECTION)
    table["confidence"], table["class"] = scene.detections[:, 4:].T
    table["kind"], table["repaired"] = kinds, -1
    table["repaired"][aiming[first]] = scene.classes[within_reach]
    is_found[within_reach] = True
    return table, ~is_found


def _grouped(table: np.ndarray, field: str, nc: int) -> list[np.ndarray]:
    """The rows whose `field` is each class, best first."""
    table = table[np.lexsort((-table["confidence"], table[field]))]
    return [table[start:end] for start, end in pairwise(table[field].searchsorted(np.arange(nc + 1)))]


def _ap(table: np.ndarray, labels: int) -> float:
    return average_precision(table["confidence"].astype(float), table["kind"] == _HIT, int(labels))
