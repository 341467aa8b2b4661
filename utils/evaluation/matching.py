"""Matching detections to labels by COCO's rule. This is the one place that talks to the evaluator, hotcoco."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from hotcoco import COCO, COCOeval
from hotcoco.primitives import bbox_iou

from utils.datasets.split import Split

MATCH_IOU = 0.5  # the lowest of COCO's ten thresholds; precision, recall and their curves are taken there
CONFUSION_CONF, CONFUSION_IOU = 0.25, 0.45
_IGNORED_AREA = -1.0  # outside every size range, so COCO's rule ignores the object and a detection that matches it


@dataclass(frozen=True)
class Matches:
    """What became of the n detections that count: those neither past the limit nor on an ignored region."""

    classes: np.ndarray  # (n,)
    confidences: np.ndarray  # (n,)
    correct: np.ndarray  # (n,) bool, at MATCH_IOU
    precision: np.ndarray  # (10 IoUs, 101 recalls, nc, 4 sizes: all, small, medium, large); NaN without labels
    confusion: np.ndarray  # (nc + 1, nc + 1) counts, true class by predicted class; the last of each is background


def match(split: Split, detections: Sequence[np.ndarray], nc: int, limit: int) -> Matches:
    """`detections` are each image's (n, 6) xyxy pixels, confidence and class; the `limit` best of a class count."""
    found = np.concatenate([np.zeros((0, 6)), *detections])
    images = np.repeat(np.arange(len(split)), [len(rows) for rows in detections])
    results = np.column_stack([images, coco_boxes(found[:, :4]), found[:, 4:]])  # image, box, confidence, class
    labels = coco_boxes(split.boxes * np.tile(split.sizes[split.image_of_row, ::-1], 2))

    rows = np.repeat(np.arange(len(labels)), _copies(split, labels, detections))
    evaluator = _evaluator(split, labels, rows, results, nc)
    evaluator.params.max_dets = [limit]
    evaluator.evaluate()
    evaluator.accumulate()
    assert evaluator.eval is not None
    precision = evaluator.eval["precision"][..., 0]
    status = evaluator.image_diagnostics(MATCH_IOU, score_thr=np.inf)["dt_status"]  # by row number, from 1
    counted = np.fromiter(status, np.int64, len(status)) - 1
    correct = np.fromiter((word == "tp" for word in status.values()), bool, len(status))
    del evaluator, status

    confident = np.flatnonzero(results[:, 5] >= CONFUSION_CONF)
    forgiven = ~np.isin(confident, counted) & (_ranks(results[confident], nc) < limit)  # on an ignored region
    across_classes = _evaluator(split, labels, np.flatnonzero(split.ordinary), results[confident[~forgiven]], nc)
    return Matches(
        classes=results[counted, 6].astype(int),
        confidences=results[counted, 5],
        correct=correct,
        precision=np.where(precision < 0, np.nan, precision),
        confusion=across_classes.confusion_matrix(CONFUSION_IOU, max_det=len(results))["matrix"].astype(np.int64),
    )


def coco_boxes(corners: np.ndarray) -> np.ndarray:
    """(n, 4) xyxy to COCO's left, top, width and height."""
    corners = corners.astype(np.float64)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def _ranks(results: np.ndarray, nc: int) -> np.ndarray:
    """Each detection's place among those of its image and class, from 0 for the most confident."""
    groups = results[:, 0] * nc + results[:, 6]
    order = np.lexsort((-results[:, 5], groups))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _copies(split: Split, labels: np.ndarray, detections: Sequence[np.ndarray]) -> np.ndarray:
    """How often the evaluator gets each label.

    VOC forgives every detection that matches a difficult object, but COCO's rule matches an object only once.
    So a difficult object is given once for each detection that could match it.
    """
    copies = np.ones(len(labels), np.int64)
    for image in np.unique(split.image_of_row[split.difficult & ~split.crowd]):
        start, end = split.starts[image : image + 2]
        rows, found = start + np.flatnonzero(split.difficult[start:end] & ~split.crowd[start:end]), detections[image]
        overlaps = bbox_iou(coco_boxes(found[:, :4]), labels[rows], [False] * len(rows)).reshape(len(found), len(rows))
        copies[rows] = ((overlaps >= MATCH_IOU) & (found[:, 5:] == split.classes[rows])).sum(0)
    return copies


def _evaluator(split: Split, labels: np.ndarray, rows: np.ndarray, results: np.ndarray, nc: int) -> COCOeval:
    """For these `rows` of the labels. Images and classes go by their index."""
    truth = COCO.from_arrays(
        [{"id": image} for image in range(len(split))],
        [{"id": index, "name": str(index)} for index in range(nc)],
        split.image_of_row[rows],
        split.classes[rows],
        labels[rows],
        area=np.where(split.difficult, _IGNORED_AREA, split.areas)[rows],
        iscrowd=split.crowd[rows],
    )
    return COCOeval(truth, truth.load_res(results), "bbox")
