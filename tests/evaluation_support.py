"""Small splits, a detector whose every answer is known, and pycocotools as the independent judge."""

import contextlib
import io
import json

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import val
from models.yolo import Model
from utils.checkpoints.format import Checkpoint, save_checkpoint
from utils.datasets.split import Split
from utils.yaml_file import write_yaml

SIDE = 512  # a power of two, so that normalising loses nothing
FIGURES = ("map", "map50", "map75", "map_small", "map_medium", "map_large")
COLOURS = ["red", "green", "blue"]
CELL = 8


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


def save_detector(path, names=COLOURS, *, sees=(0, 1, 2), side=CELL, **facts):
    """A network of one convolution that puts a box of `side` on each cell filled with one of the colours it `sees`.

    A cell whose channel is 255, 200 or 180 gets a confidence of 0.98, 0.63 or 0.31. Its second anchor looks
    half a cell further right and down, where the same cells lie without validation's margin.
    """
    architecture = {
        "nc": len(names),
        "depth_multiple": 1,
        "width_multiple": 1,
        "anchors": [[side] * 4],
        "backbone": [[-1, 1, "Conv", [8, 2 * CELL, CELL, CELL // 2]]],
        "head": [[[0], 1, "Detect", ["nc", "anchors"]]],
    }
    weights = Model(architecture).state_dict()
    kernel, head, bias = (weights[f"model.{key}"].zero_() for key in ("0.conv.weight", "1.m.0.weight", "1.m.0.bias"))
    head, bias = head.view(2, -1, 8), bias.view(2, -1)
    bias[:, 4:], bias[1, :2] = -12, np.log(3)
    for anchor, window in enumerate([slice(CELL // 2, -CELL // 2), slice(CELL, None)]):
        for colour in sees:  # a channel's excess over the other two, so that gray gives nothing
            channel = 3 * anchor + colour
            kernel[channel, :, window, window] = torch.where(torch.arange(3) == colour, 16, -8)[:, None, None] / CELL**2
            head[anchor, 4, channel], head[anchor, 5 + colour, channel] = 1, 2
    save_checkpoint(Checkpoint(architecture, list(names), weights, **facts), path)
    return path


def cell_box(column, row):
    """Left, top, width and height of a cell of that detector, in an image that validation pads by half a cell."""
    return [CELL * column + CELL // 2, CELL * row + CELL // 2, CELL, CELL]


def write_scene(folder, name, cells, labels=None, side=64):
    """images/NAME.png and its label file. A cell is (class, column, row), and perhaps its brightness."""
    pixels = np.zeros((side, side, 3), np.uint8)
    for colour, column, row, *brightness in cells:
        left, top, *_ = map(int, cell_box(column, row))
        pixels[top : top + CELL, left : left + CELL, colour] = brightness or 255
    rows = [
        f"{colour} {(column + 1) * CELL / side} {(row + 1) * CELL / side} {CELL / side} {CELL / side}\n"
        for colour, column, row, *_ in (cells if labels is None else labels)
    ]
    image, label = folder / f"images/{name}.png", folder / f"labels/{name}.txt"
    for file in image, label:
        file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(image)
    label.write_text("".join(rows))


def describe(folder, **keys):
    write_yaml(folder / "data.yaml", {"val": "images/val", "names": COLOURS} | keys)
    return folder / "data.yaml"


def validate_in(folder, **options):
    """Run val.py into `folder`, and return its metrics.json."""
    val.run(**{"project": folder.parent, "name": folder.name, "noplots": True, "device": "cpu"} | options)
    return read_json(folder / "metrics.json")


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))
