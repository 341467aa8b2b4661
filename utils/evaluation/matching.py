"""Matching detections to labels by COCO's rule. This is the one place that talks to the evaluator, hotcoco."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from hotcoco import COCO, COCOeval
from hotcoco.primitives import bbox_iou

from utils.datasets.split import Split

MATCH_IOU = 0.5  # the lowest of COCO's ten thresholds; precision, recall and their curves are taken there
CONFUSION_CONF, CONFUSION_IOU = 0.25, 0.45
PORTION = 100_000  # boxes that the evaluator gets at once, since it takes a kilobyte for each
_LABEL = np.dtype([("image", "i8"), ("class", "i8"), ("box", "f8", 4), ("area", "f8"), ("crowd", "?")])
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
    results, labels = _results(detections), _labels(split)
    repeated = labels.repeat(_copies(split, labels["box"], detections))

    precision = []
    counted, correct = np.zeros((2, len(results)), bool)
    for classes, rows, objects in _portions(results[:, 6], repeated["class"], nc):
        evaluator = _evaluator(repeated[objects], results[rows], classes)
        evaluator.params.max_dets = [limit]
        evaluator.evaluate()
        evaluator.accumulate()
        assert evaluator.eval is not None
        precision.append(evaluator.eval["precision"][..., 0])
        status = evaluator.image_diagnostics(MATCH_IOU, score_thr=np.inf)["dt_status"]  # by row number, from 1
        judged = rows[np.fromiter(status, np.int64, len(status)) - 1]
        counted[judged], correct[judged] = True, [word == "tp" for word in status.values()]

    confident = np.flatnonzero(results[:, 5] >= CONFUSION_CONF)
    forgiven = ~counted[confident] & (_ranks(results[confident], nc) < limit)  # on an ignored region
    by_class = np.concatenate(precision, 2)
    return Matches(
        classes=results[counted, 6].astype(int),
        confidences=results[counted, 5],
        correct=correct[counted],
        precision=np.where(by_class < 0, np.nan, by_class),
        confusion=_confusion(labels[split.ordinary], results[confident[~forgiven]], len(split), nc),
    )


def coco_boxes(corners: np.ndarray) -> np.ndarray:
    """(n, 4) xyxy to COCO's left, top, width and height."""
    corners = corners.astype(np.float64)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def _results(detections: Sequence[np.ndarray]) -> np.ndarray:
    """(n, 7) image, COCO box, confidence and class."""
    found = np.concatenate([np.zeros((0, 6), np.float32), *detections])
    images = np.repeat(np.arange(len(detections)), [len(rows) for rows in detections])
    return np.column_stack([images, coco_boxes(found[:, :4]), found[:, 4:]])


def _labels(split: Split) -> np.ndarray:
    """A `_LABEL` for each region."""
    labels = np.empty(len(split.classes), _LABEL)
    labels["image"], labels["class"], labels["crowd"] = split.image_of_row, split.classes, split.crowd
    labels["box"] = coco_boxes(split.boxes * np.tile(split.sizes[labels["image"], ::-1], 2))
    labels["area"] = np.where(split.difficult, _IGNORED_AREA, split.areas)
    return labels


def _ranks(results: np.ndarray, nc: int) -> np.ndarray:
    """Each detection's place among those of its image and class, from 0 for the most confident."""
    groups = results[:, 0] * nc + results[:, 6]
    order = np.lexsort((-results[:, 5], groups))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _copies(split: Split, boxes: np.ndarray, detections: Sequence[np.ndarray]) -> np.ndarray:
    """How often the evaluator gets each label.

    VOC forgives every detection that matches a difficult object, but COCO's rule matches an object only once.
    So a difficult object is given once for each detection that could match it.
    """
    copies = np.ones(len(boxes), np.int64)
    for image in np.unique(split.image_of_row[split.difficult & ~split.crowd]):
        start, end = split.starts[image : image + 2]
        rows, found = start + np.flatnonzero(split.difficult[start:end] & ~split.crowd[start:end]), detections[image]
        overlaps = bbox_iou(coco_boxes(found[:, :4]), boxes[rows], [False] * len(rows)).reshape(len(found), len(rows))
        copies[rows] = ((overlaps >= MATCH_IOU) & (found[:, 5:] == split.classes[rows])).sum(0)
    return copies


def _confusion(labels: np.ndarray, results: np.ndarray, images: int, nc: int) -> np.ndarray:
    counts = np.zeros((nc + 1, nc + 1), np.int64)
    for _, rows, objects in _portions(results[:, 0], labels["image"], images):
        evaluator = _evaluator(labels[objects], results[rows], range(nc))
        counts += evaluator.confusion_matrix(CONFUSION_IOU, max_det=len(rows))["matrix"].astype(np.int64)
    return counts


def _portions(
    result_keys: np.ndarray, label_keys: np.ndarray, count: int
) -> Iterator[tuple[range, np.ndarray, np.ndarray]]:
    """Cut the keys, classes or images, into ranges of about `PORTION` boxes, with their results' and labels' rows."""
    keys = np.concatenate([result_keys, label_keys]).astype(np.int64)
    order = keys.argsort(kind="stable")  # the order of rows breaks ties in confidence
    keys = keys[order]
    for first, end in pairwise(sorted({0, *keys[PORTION::PORTION].tolist(), count})):
        rows = order[slice(*keys.searchsorted([first, end]))]
        yield range(first, end), rows[rows < len(result_keys)], rows[rows >= len(result_keys)] - len(result_keys)


def _evaluator(labels: np.ndarray, results: np.ndarray, classes: range) -> COCOeval:
    """Images and classes go by their index."""
    truth = COCO.from_arrays(
        [{"id": image} for image in np.union1d(labels["image"], results[:, 0].astype(np.int64)).tolist()],
        [{"id": index, "name": str(index)} for index in classes],
        *(labels[field].copy() for field in ("image", "class", "box")),
        area=labels["area"].copy(),
        iscrowd=labels["crowd"].copy(),
    )
    return COCOeval(truth, truth.load_res(results), "bbox")
