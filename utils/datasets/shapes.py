"""A small dataset of coloured shapes that needs no download, and that a detector learns in minutes on a CPU."""

import colorsys
from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from utils.boxes import xyxy2xywh
from utils.media.images import write_image
from utils.yaml_file import write_yaml

NAMES = ("ellipse", "rectangle", "triangle")
COUNTS = {"train": 512, "val": 96, "test": 96}
IMAGE_SIDE = 128
SHAPES_IN_IMAGE = (2, 4)
SHAPE_SIDE = (0.2, 0.42)  # of the image's side; the geometric mean of a shape's width and height
MAX_SIDE_RATIO = 1.5
MAX_OVERLAP = 0.05  # of the smaller box

_SUBPIXEL_BITS = 4
_PLACING_ATTEMPTS = 30


def generate_shapes(folder: Path, counts: Mapping[str, int] = COUNTS, *, side: int = IMAGE_SIDE, seed: int = 0) -> Path:
    """Write `counts[split]` images with YOLO labels for each split, and return their description, data.yaml."""
    for split, count in counts.items():
        images, labels = folder / "images" / split, folder / "labels" / split
        images.mkdir(parents=True)
        labels.mkdir(parents=True)
        for number in range(count):
            image, classes, boxes = _draw_picture(np.random.default_rng([seed, number, *split.encode()]), side)
            write_image(images / f"{number:05}.jpg", image)
            rows = np.column_stack([classes, xyxy2xywh(boxes) / side])
            np.savetxt(labels / f"{number:05}.txt", rows, fmt="%d %.6f %.6f %.6f %.6f")
    description = folder / "data.yaml"
    write_yaml(description, {split: f"images/{split}" for split in counts} | {"names": list(NAMES)})
    return description


def _draw_picture(random: np.random.Generator, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Bright shapes on a dark, smooth background; their (n,) classes; and their (n, 4) xyxy boxes in pixels."""
    shades = (random.uniform(30, 85) + random.uniform(-18, 18, (3, 3, 3))).astype(np.uint8)
    image = cv2.resize(shades, (side, side), interpolation=cv2.INTER_CUBIC)
    boxes = _place_boxes(random, side)
    classes = random.integers(len(NAMES), size=len(boxes))
    for category, box in zip(classes, boxes, strict=True):
        # OpenCV puts whole coordinates at pixel centres, and its smooth edge adds about half a pixel all round.
        points = box[:2] + _unit_outline(NAMES[category], random) * (box[2:] - box[:2] - 1)
        colour = colorsys.hsv_to_rgb(random.random(), random.uniform(0.35, 0.85), random.uniform(200, 255))
        fixed_point = np.rint(points * 2**_SUBPIXEL_BITS).astype(np.int32)
        cv2.fillConvexPoly(image, fixed_point, colour, cv2.LINE_AA, _SUBPIXEL_BITS)
    return image, classes, boxes


def _place_boxes(random: np.random.Generator, side: int) -> np.ndarray:
    wanted = random.integers(*SHAPES_IN_IMAGE, endpoint=True)
    boxes = np.empty((0, 4))
    for _ in range(_PLACING_ATTEMPTS):
        stretch = MAX_SIDE_RATIO ** random.uniform(-0.5, 0.5)
        size = side * random.uniform(*SHAPE_SIDE) * np.array([stretch, 1 / stretch])
        corner = random.uniform(1, side - size - 1)
        shared = (np.minimum(boxes[:, 2:], corner + size) - np.maximum(boxes[:, :2], corner)).clip(0).prod(1)
        if (shared <= MAX_OVERLAP * np.minimum((boxes[:, 2:] - boxes[:, :2]).prod(1), size.prod())).all():
            boxes = np.vstack([boxes, [*corner, *(corner + size)]])
        if len(boxes) == wanted:
            break
    return boxes


def _unit_outline(name: str, random: np.random.Generator) -> np.ndarray:
    """(k, 2) points that touch all four sides of the unit square."""
    if name == "ellipse":
        angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
        return (np.column_stack([np.cos(angles), np.sin(angles)]) + 1) / 2
    if name == "rectangle":
        return np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    return np.array([[random.uniform(0.3, 0.7), 0], [1, 1], [0, 1]])
