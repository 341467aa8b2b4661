"""Precision, recall and F1 by confidence threshold. NumPy only, since the process that draws them imports this."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

CONFIDENCES = np.arange(1001) / 1000


@dataclass(frozen=True)
class JudgedDetections:
    """The n detections that count: those neither past the limit nor on an ignored region."""

    classes: np.ndarray  # (n,)
    confidences: np.ndarray  # (n,)
    correct: np.ndarray  # (n,) bool, at IoU 0.5


@dataclass(frozen=True)
class Curves:
    """At IoU 0.5, for the k classes that have labels. Each row runs evenly from 0 to 1."""

    classes: list[int]
    names: list[str]
    labels: np.ndarray  # (k,) counts
    precision: np.ndarray  # (k, confidences), of the detections above each
    recall: np.ndarray  # (k, confidences)
    f1: np.ndarray  # (k, confidences)
    lowest: int  # the first column that is not below the threshold which the detections have already passed
    peak: int  # the column of the highest mean F1
    precision_by_recall: np.ndarray  # (k, recalls), as COCO interpolates it: a row's mean is its AP


def confidence_steps(confidences: np.ndarray) -> np.ndarray:
    """The place in `CONFIDENCES` of the highest threshold that each is above, compared in float32 as NMS does."""
    return (CONFIDENCES.astype(np.float32).searchsorted(confidences.astype(np.float32)) - 1).clip(0)


def compute_curves(
    judged: JudgedDetections, counts: np.ndarray, names: Sequence[str], precision_by_recall: np.ndarray, conf: float
) -> Curves:
    """`counts` are the labels of each class, and `conf` is the threshold that the detections have already passed."""
    labelled = np.flatnonzero(counts)
    cells = judged.classes * len(CONFIDENCES) + confidence_steps(judged.confidences)

    def above(chosen: np.ndarray) -> np.ndarray:
        histogram = np.bincount(chosen, minlength=len(names) * len(CONFIDENCES)).reshape(len(names), -1)
        return histogram[labelled, ::-1].cumsum(1)[:, ::-1]

    found, correct, labels = above(cells), above(cells[judged.correct]), counts[labelled, None]
    ever_found = found[:, :1] > 0  # as in YOLOv5, precision is 1 above a class's best detection, and 0 without any
    f1, lowest = 2 * correct / (found + labels), int(CONFIDENCES.searchsorted(conf))
    return Curves(
        classes=labelled.tolist(),
        names=[names[index] for index in labelled.tolist()],
        labels=counts[labelled],
        precision=np.where(found > 0, correct / found.clip(1), ever_found),
        recall=correct / labels,
        f1=f1,
        lowest=lowest,
        peak=lowest + int(f1.sum(0)[lowest:].argmax()),
        precision_by_recall=precision_by_recall[labelled],
    )
