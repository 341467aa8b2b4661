"""Matching detections to labels by COCO's rule. This is the one place that talks to the evaluator, hotcoco."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from hotcoco import COCO, COCOeval, Params, StreamingEval
from hotcoco.primitives import bbox_iou

from utils.datasets.split import Split
from utils.evaluation.curves import JudgedDetections

MATCH_IOU = 0.5  # the lowest of COCO's ten thresholds; precision, recall and their curves are taken there
CONFUSION_IOU = 0.45
PORTION = 100_000  # kilobytes that the evaluator may take at once: one for each box, and one for 128 pairs of boxes
UNMATCHED, IGNORED = -1, -2  # a false alarm; a detection that is past the limit, or on an ignored region
_LABEL = np.dtype([("image", "i8"), ("row", "i4"), ("class", "i8"), ("box", "f8", 4), ("area", "f8"), ("crowd", "?")])
_IGNORED_AREA = -1.0  # outside every size range, so COCO's rule ignores the object and a detection that matches it

# By image id, for each of its detections: which of the image's regions it matches, or UNMATCHED or IGNORED.
Matches = dict[int | str, np.ndarray]


def interpolated_precision(split: Split, detections: Sequence[np.ndarray], nc: int, limit: int) -> np.ndarray:
    """(10 IoUs, 101 recalls, nc, 4 sizes: all, small, medium, large), with NaN where there are no labels.

    `detections` are each image's (n, 6) xyxy pixels, confidence and class; the `limit` best of a class count.
    """
    params = Params()
    params.max_dets = [limit]
    stream = StreamingEval(_categories(nc), params=params)  # it keeps a few bytes for each detection
    for images, _, labels, results in _portions(split, detections):
        records = [
            {"id": number, "image_id": image, "category_id": index, "bbox": box, "area": area, "iscrowd": crowd}
            for number, (image, index, box, area, crowd) in enumerate(
                zip(*(labels[field].tolist() for field in ("image", "class", "box", "area", "crowd")), strict=True), 1
            )
        ]
        stream.update([{"id": image} for image in images], records, results)
    evaluator = stream.finalize()
    evaluator.accumulate()
    assert evaluator.eval is not None
    precision = evaluator.eval["precision"][..., 0]
    return np.where(precision < 0, np.nan, precision)


def judge(
    split: Split, detections: Sequence[np.ndarray], nc: int, limit: int, confusion_conf: float
) -> tuple[JudgedDetections, Matches, np.ndarray]:
    """Which detections are right, their labels, and the confusion matrix of those above `confusion_conf`.

    The matrix is (nc + 1, nc + 1) counts, true class by predicted class; the last of each is background.
    """
    tables, matches, confusion = [], [], np.zeros((nc + 1, nc + 1), np.int64)
    for images, ordinary, labels, results in _portions(split, detections):
        evaluator = _evaluator(images, labels, results, nc)
        params = evaluator.params
        params.max_dets, params.iou_thrs = [limit], [MATCH_IOU]
        params.area_rng, params.area_rng_lbl = params.area_rng[:1], params.area_rng_lbl[:1]  # all sizes
        evaluator.evaluate()
        found = evaluator.image_diagnostics(MATCH_IOU, score_thr=np.inf)  # by row number, from 1
        counted, hits, partners = (
            np.fromiter(numbers, np.int64) - 1
            for numbers in (found["dt_status"], found["dt_match"], found["dt_match"].values())
        )
        matches.append(match := np.full(len(results), IGNORED, np.int32))
        match[counted] = UNMATCHED
        match[hits] = labels["row"][partners]
        tables.append(np.column_stack([results[counted, 5:], match[counted] >= 0]))

        forgiven = _ranks(results, nc) < limit  # within the limit and yet not counted, so on an ignored region
        forgiven[counted] = False
        confident = results[~forgiven & (results[:, 5] > np.float32(confusion_conf))]
        matrix = _evaluator(images, ordinary, confident, nc).confusion_matrix(CONFUSION_IOU, max_det=len(confident))
        confusion += matrix["matrix"].astype(np.int64)
    confidences, classes, correct = np.concatenate(tables).T
    judged = JudgedDetections(classes.astype(int), confidences, correct.astype(bool))
    by_image = np.split(np.concatenate(matches), np.cumsum([len(rows) for rows in detections[:-1]], dtype=int))
    return judged, dict(zip(split.image_ids, by_image, strict=True)), confusion


def box_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(n, m), of (n, 4) and (m, 4) xyxy boxes."""
    return bbox_iou(coco_boxes(first), coco_boxes(second), [False] * len(second)).reshape(len(first), len(second))


def coco_boxes(corners: np.ndarray) -> np.ndarray:
    """(n, 4) xyxy to COCO's left, top, width and height."""
    corners = corners.astype(np.float64)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def _portions(
    split: Split, detections: Sequence[np.ndarray]
) -> Iterator[tuple[range, np.ndarray, np.ndarray, np.ndarray]]:
    """Ranges of images that take about `PORTION`, with their ordinary labels, all their labels, and their results."""
    labels, ordinary = _labels(split), split.ordinary
    copies = _copies(split, detections)
    found, objects = np.array([len(rows) for rows in detections], np.int64), np.diff(split.starts)
    portion_of_image = (found + objects + found * objects // 128).cumsum() // PORTION
    for first, end in pairwise([0, *(np.flatnonzero(np.diff(portion_of_image)) + 1).tolist(), len(split)]):
        rows = slice(split.starts[first], split.starts[end])
        table = np.concatenate(detections[first:end])
        images = np.repeat(np.arange(first, end), found[first:end])
        results = np.column_stack([images, coco_boxes(table[:, :4]), table[:, 4:]])  # as COCO's result rows
        yield range(first, end), labels[rows][ordinary[rows]], labels[rows].repeat(copies[rows]), results


def _labels(split: Split) -> np.ndarray:
    """A `_LABEL` for each region."""
    labels = np.empty(len(split.classes), _LABEL)
    labels["image"], labels["class"], labels["crowd"] = split.image_of_row, split.classes, split.crowd
    labels["row"] = np.arange(len(labels)) - split.starts[labels["image"]]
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


def _copies(split: Split, detections: Sequence[np.ndarray]) -> np.ndarray:
    """How often the evaluator gets each label.

    VOC forgives every detection that matches a difficult object, but COCO's rule matches an object only once.
    So a difficult object is given once for each detection that could match it.
    """
    copies = np.ones(len(split.boxes), np.int64)
    for image in np.unique(split.image_of_row[split.difficult & ~split.crowd]):
        start, end = split.starts[image : image + 2]
        rows, found = start + np.flatnonzero(split.difficult[start:end] & ~split.crowd[start:end]), detections[image]
        overlaps = box_ious(found[:, :4], split.boxes[rows] * np.tile(split.sizes[image, ::-1], 2))
        copies[rows] = ((overlaps >= MATCH_IOU) & (found[:, 5:] == split.classes[rows])).sum(0)
    return copies


def _categories(nc: int) -> list[dict[str, Any]]:
    return [{"id": index, "name": str(index)} for index in range(nc)]


def _evaluator(images: range, labels: np.ndarray, results: np.ndarray, nc: int) -> COCOeval:
    """Images and classes go by their index."""
    truth = COCO.from_arrays(
        [{"id": image} for image in images],
        _categories(nc),
        *(labels[field].copy() for field in ("image", "class", "box")),
        area=labels["area"].copy(),
        iscrowd=labels["crowd"].copy(),
    )
    return COCOeval(truth, truth.load_res(results), "bbox")
