"""Box, tile and letterbox geometry. `xywh` is centre and size, `xyxy` two corners; image sizes are (height, width)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import cv2
import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Boxes = TypeVar("Boxes", np.ndarray, "Tensor")

PAD_VALUE = 114  # the gray that the stock weights were trained with
TILE_OVERLAP = 0.2  # the least share of a tile's side that its neighbour sees too


def xywh2xyxy(boxes: Boxes) -> Boxes:
    """(..., 4) to (..., 4), as an array or a tensor."""
    corners = boxes * 1.0  # a floating-point copy in either library
    corners[..., :2] -= boxes[..., 2:] / 2
    corners[..., 2:] = boxes[..., :2] + boxes[..., 2:] / 2
    return corners


def xyxy2xywh(boxes: Boxes) -> Boxes:
    """(..., 4) to (..., 4), as an array or a tensor."""
    centred = boxes * 1.0
    centred[..., :2] = (boxes[..., :2] + boxes[..., 2:]) / 2
    centred[..., 2:] -= boxes[..., :2]
    return centred


def box_scale(size: tuple[int, int]) -> np.ndarray:
    """(4,) factors from normalised boxes, of either layout, to the pixels of an image of `size`."""
    height, width = size
    return np.array([width, height, width, height], dtype=np.float32)


def round_up(length: float, stride: int) -> int:
    return math.ceil(length / stride) * stride


def fitted_size(size: tuple[int, int], bounds: tuple[int, int]) -> tuple[int, int]:
    """The largest size of the same proportions within `bounds`."""
    ratio = min(bounds[0] / size[0], bounds[1] / size[1])
    return max(round(size[0] * ratio), 1), max(round(size[1] * ratio), 1)


def resize(image: np.ndarray, size: tuple[int, int], *, by_area: bool = False) -> np.ndarray:
    """Bilinear, as in training and detection; validation shrinks `by_area`."""
    if image.shape[:2] == size:
        return image
    shrinks = size[0] < image.shape[0] or size[1] < image.shape[1]
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if by_area and shrinks else cv2.INTER_LINEAR)


def tile_windows(size: tuple[int, int], tile: tuple[int, int]) -> np.ndarray:
    """(n, 4) xyxy: the fewest tiles of one size that cover an image and overlap enough, evenly spread, row by row."""
    height, width = min(tile[0], size[0]), min(tile[1], size[1])
    tops, lefts = (
        np.linspace(0, spare, math.ceil(spare / (side * (1 - TILE_OVERLAP))) + 1).round().astype(int)
        for side, spare in ((height, size[0] - height), (width, size[1] - width))
    )
    left, top = (corners.ravel() for corners in np.meshgrid(lefts, tops))
    return np.column_stack([left, top, left + width, top + height])


def crops(image: np.ndarray, windows: np.ndarray) -> list[np.ndarray]:
    """The image within each of the (n, 4) xyxy `windows`. They share its memory."""
    return [image[top:bottom, left:right] for left, top, right, bottom in windows.tolist()]


@dataclass(frozen=True)
class Letterbox:
    """An image of size `original`, resized to `resized`, in the middle of a gray canvas of size `padded`."""

    original: tuple[int, int]
    resized: tuple[int, int]
    padded: tuple[int, int]

    @classmethod
    def fixed(cls, size: tuple[int, int], canvas: tuple[int, int]) -> Letterbox:
        """For a network with one input size."""
        return cls(size, fitted_size(size, canvas), canvas)

    @classmethod
    def tight(cls, size: tuple[int, int], bounds: tuple[int, int], stride: int, margin: float = 0.0) -> Letterbox:
        """Fitted within `bounds`, then padded by at least `margin` strides, to a multiple of the stride."""
        height, width = fitted_size(size, bounds)
        padded = round_up(height + margin * stride, stride), round_up(width + margin * stride, stride)
        return cls(size, (height, width), padded)

    @property
    def corner(self) -> tuple[int, int]:
        """The (left, top) of the image on the canvas."""
        return (self.padded[1] - self.resized[1]) // 2, (self.padded[0] - self.resized[0]) // 2

    def apply(self, image: np.ndarray) -> np.ndarray:
        """The canvas, from the image at any resolution."""
        (left, top), (height, width) = self.corner, self.resized
        borders = top, self.padded[0] - height - top, left, self.padded[1] - width - left
        return cv2.copyMakeBorder(resize(image, self.resized), *borders, cv2.BORDER_CONSTANT, value=(PAD_VALUE,) * 3)

    def to_canvas(self, boxes: np.ndarray) -> np.ndarray:
        """(n, 4) xyxy, from the original's pixels to the canvas's."""
        return boxes * self._gain + self._shift

    def to_original(self, boxes: np.ndarray) -> np.ndarray:
        """(n, 4) xyxy, from the canvas's pixels to the original's, clipped to the image."""
        return ((boxes - self._shift) / self._gain).clip(0, box_scale(self.original))

    @property
    def _gain(self) -> np.ndarray:
        return box_scale(self.resized) / box_scale(self.original)

    @property
    def _shift(self) -> np.ndarray:
        return np.array(self.corner * 2, dtype=np.float32)
