"""The random warp, and what it does to pixels and to labels.

A warp is a 3x3 matrix on continuous coordinates, in which pixel i spans i to i + 1. Sizes are (height, width).
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from utils.boxes import PAD_VALUE, box_scale
from utils.hyp import Hyp

MIN_SIDE = 2  # pixels
MAX_SIDE_RATIO = 100
MIN_VISIBLE_BOX, MIN_VISIBLE_POLYGON = 0.1, 0.01  # share of the object's scaled area
MIN_DEPTH = 0.05  # points at or behind a perspective warp's horizon have no place in the picture

_CORNERS = [0, 1, 2, 1, 2, 3, 0, 3]  # of an xyxy box, in order around it


@dataclass(frozen=True)
class Objects:
    classes: np.ndarray  # (n,)
    boxes: np.ndarray  # (n, 4) xyxy pixels
    polygons: dict[int, np.ndarray]  # (k, 2) pixels, for the objects that have an outline

    def __add__(self, other: "Objects") -> "Objects":
        moved = {index + len(self.classes): polygon for index, polygon in other.polygons.items()}
        classes, boxes = np.concatenate([self.classes, other.classes]), np.concatenate([self.boxes, other.boxes])
        return Objects(classes, boxes, self.polygons | moved)


def shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], dtype=np.float64)


def random_warp(canvas: tuple[int, int], output: tuple[int, int], hyp: Hyp, rng: np.random.Generator) -> np.ndarray:
    """About the canvas's centre: perspective, rotation and scale, shear; then to near the output's centre."""
    limits = [hyp.perspective] * 2 + [hyp.degrees, hyp.scale] + [hyp.shear] * 2 + [hyp.translate] * 2
    tilt_x, tilt_y, angle, zoom, shear_x, shear_y, move_x, move_y = (rng.uniform(-1, 1, 8) * limits).tolist()
    cos, sin = (1 + zoom) * math.cos(math.radians(angle)), (1 + zoom) * math.sin(math.radians(angle))
    turn = np.array([[cos, sin, 0], [-sin, cos, 0], [tilt_x, tilt_y, 1]])
    shear = np.array([[1, math.tan(math.radians(shear_x)), 0], [math.tan(math.radians(shear_y)), 1, 0], [0, 0, 1]])
    place = shift((0.5 + move_x) * output[1], (0.5 + move_y) * output[0])
    return place @ shear @ turn @ shift(-canvas[1] / 2, -canvas[0] / 2)


def visible_window(warp: np.ndarray, canvas: tuple[int, int], output: tuple[int, int]) -> tuple[int, int, int, int]:
    """The xyxy part of the canvas that the output can show, never empty."""
    height, width = canvas
    if _has_perspective(warp) or not np.linalg.det(warp):
        return 0, 0, width, height
    corners, _ = _project(np.array([0, 0, output[1], output[0]])[_CORNERS].reshape(4, 2), np.linalg.inv(warp))
    left, top = (corners.min(0) - 2).clip(0, (width - 1, height - 1)).astype(int).tolist()  # 2: interpolation's reach
    right, bottom = (corners.max(0) + 2).clip((left + 1, top + 1), (width, height)).astype(int).tolist()
    return left, top, right, bottom


def warp_image(image: np.ndarray, warp: np.ndarray, output: np.ndarray) -> None:
    on_centres = shift(-0.5, -0.5) @ warp @ shift(0.5, 0.5)  # OpenCV counts from the first pixel's centre
    size, gray = (output.shape[1], output.shape[0]), (PAD_VALUE,) * 3
    if _has_perspective(warp):
        cv2.warpPerspective(image, on_centres, size, output, borderValue=gray)
    else:
        cv2.warpAffine(image, on_centres[:2], size, output, borderValue=gray)


def warp_objects(objects: Objects, warp: np.ndarray, canvas: tuple[int, int], output: tuple[int, int]) -> Objects:
    """The boxes, in the output, of the objects of which enough remains."""
    before = objects.boxes.clip(0, box_scale(canvas))
    corners, in_front = _project(before[:, _CORNERS].reshape(-1, 4, 2), warp)
    boxes = np.concatenate([corners.min(1), corners.max(1)], axis=1).clip(0, box_scale(output))
    min_visible = np.full(len(boxes), MIN_VISIBLE_BOX)
    for index, polygon in objects.polygons.items():
        outline = clip_polygon(_project(clip_polygon(polygon, canvas), warp)[0], output)
        boxes[index] = (*outline.min(0), *outline.max(0)) if len(outline) else 0
        min_visible[index] = MIN_VISIBLE_POLYGON

    sides = boxes[:, 2:] - boxes[:, :2]
    short, long = sides.min(1), sides.max(1)
    scaled_area = (before[:, 2:] - before[:, :2]).prod(1) * abs(np.linalg.det(warp))
    kept = in_front.all(1) & (short > MIN_SIDE) & (long < short * MAX_SIDE_RATIO)
    kept &= short * long > min_visible * scaled_area
    return Objects(objects.classes[kept], boxes[kept], {})


def _has_perspective(warp: np.ndarray) -> bool:
    return bool(warp[2, :2].any())


def _project(points: np.ndarray, warp: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(..., 2) points after the warp, and (...,) whether each is in front of its horizon."""
    moved = points @ warp[:, :2].T + warp[:, 2]
    return moved[..., :2] / np.maximum(moved[..., 2:], MIN_DEPTH), moved[..., 2] > MIN_DEPTH


def clip_polygon(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The part of a (k, 2) polygon within an image, by cutting at each edge in turn (Sutherland and Hodgman)."""
    for axis, sign, edge in (0, 1, 0), (1, 1, 0), (0, -1, size[1]), (1, -1, size[0]):
        inside = sign * (points[:, axis] - edge)
        if (inside >= 0).all():
            continue
        next_points, next_inside = np.roll(points, -1, axis=0), np.roll(inside, -1)
        crosses = (inside >= 0) != (next_inside >= 0)
        share = inside / np.where(crosses, inside - next_inside, 1)
        crossings = points + share[:, None] * (next_points - points)
        points = np.stack([points, crossings], axis=1)[np.stack([inside >= 0, crosses], axis=1)]
    return points
