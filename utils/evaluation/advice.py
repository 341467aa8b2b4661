"""The confidence threshold to advise for each class: for its best F1, or for a precision that the user names."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from utils.evaluation.curves import CONFIDENCES, Curves
from utils.inference.nms import NmsSettings

MIN_LABELS = 20  # a threshold that is fitted to fewer does worse on new images than the one that all classes share


@dataclass(frozen=True)
class ClassAdvice:
    index: int
    name: str
    threshold: float
    precision: float | None  # at that threshold; None without labels, or where no detection passes
    recall: float | None


@dataclass(frozen=True)
class Advice:
    classes: list[ClassAdvice]  # those that the model can find
    min_precision: float | None  # the aim; None for the best F1

    @property
    def aim(self) -> str:
        return "the best F1" if self.min_precision is None else f"a precision of {self.min_precision:g} or more"

    @property
    def switched_off(self) -> list[str]:
        """The classes that reach the aim at no threshold."""
        return [row.name for row in self.classes if row.threshold == 1]

    def thresholds(self, nc: int) -> np.ndarray:
        """(nc,) float32, as NMS compares them."""
        thresholds = np.ones(nc, np.float32)
        thresholds[[row.index for row in self.classes]] = [row.threshold for row in self.classes]
        return thresholds


def advise(curves: Curves, names: Sequence[str], known: Collection[int], min_precision: float | None) -> Advice:
    """`known` are the classes that the model has."""
    if min_precision is None:
        merits = curves.f1 * (curves.labels[:, None] >= MIN_LABELS)
    else:  # the highest recall, and for that the highest precision
        merits = (curves.recall + 1e-9 * curves.precision) * (curves.precision >= min_precision) * (curves.recall > 0)
    own = dict(zip(curves.classes, (_best_column(row, curves.lowest) for row in merits), strict=True))
    if min_precision is None:
        usual = max(int(CONFIDENCES.searchsorted(NmsSettings.conf)), curves.lowest)
        without_labels = without_merit = curves.peak if curves.f1.any() else usual
    else:  # a class that cannot be measured gets the strictest of the others' thresholds
        without_merit = len(CONFIDENCES) - 1
        without_labels = max((column for column in own.values() if column is not None), default=without_merit)

    columns: dict[str, int] = {}  # the file goes by name, so classes of one name share their highest threshold
    for index in known:
        column = own.get(index, without_labels)
        columns[names[index]] = max(columns.get(names[index], 0), without_merit if column is None else column)

    row_of, classes = {index: row for row, index in enumerate(curves.classes)}, []
    for index in sorted(known):
        column, precision, recall = columns[names[index]], None, None
        if index in row_of:
            precision, recall = (float(curve[row_of[index], column]) for curve in (curves.precision, curves.recall))
            if not recall and precision == 1:  # the curves' value above the best detection
                precision = None
        classes.append(ClassAdvice(index, names[index], float(CONFIDENCES[column]), precision, recall))
    return Advice(classes, min_precision)


def _best_column(merits: np.ndarray, lowest: int) -> int | None:
    """The middle one of the best, which lies furthest from the detections on either side. None where all are 0."""
    allowed = merits[lowest:]
    best = np.flatnonzero(allowed == allowed.max())
    return lowest + int(best[len(best) // 2]) if allowed.any() else None
