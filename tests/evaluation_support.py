"""Small splits made by hand, and pycocotools as the independent judge."""

import contextlib
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from utils.datasets.split import Split

SIDE = 512  # a power of two, so that normalising loses nothing
FIGURES = ("map", "map50", "map75", "map_small", "map_medium", "map_large")


def make_split(*images):
    """Each image is a list of (class, left, top, right, bottom) in pixels, perhaps with "crowd" or "difficult" last."""
    rows = [row for image in images for row in image]
    boxes = np.array([row[1:5] for row in rows], np.float32).reshape(-1, 4)
    return Split(
        files=[f"/images/{index}.jpg" for index in range(len(images))],
        sizes=np.full((len(images), 2), SIDE, np.int32),
        image_ids=list(range(len(images))),
        starts=np.cumsum([0, *map(len, images)]),
        classes=np.array([row[0] for row in rows], np.int32),
        boxes=boxes / SIDE,
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(1),
        crowd=np.array([row[-1] == "crowd" for row in rows], bool),
        difficult=np.array([row[-1] == "difficult" for row in rows], bool),
        point_starts=np.zeros(len(rows) + 1, np.int64),
        points=np.zeros((0, 2), np.float32),
    )


def found(*rows):
    """One image's detections, from rows of (class, left, top, right, bottom, confidence)."""
    return np.array([(*row[1:], row[0]) for row in rows], np.float32).reshape(-1, 6)


def pycocotools_figures(images, categories, annotations, results):
    """`FIGURES` by name, from ids and COCO's records."""
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in images],
        "categories": [{"id": category} for category in categories],
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(annotations, 1)],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        judge = COCOeval(truth, truth.loadRes(results), "bbox")
        judge.evaluate()
        judge.accumulate()
        judge.summarize()
    return {name: None if value < 0 else value for name, value in zip(FIGURES, judge.stats, strict=False)}
