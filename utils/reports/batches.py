"""A contact sheet of images with their labels or detections."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from utils.boxes import box_scale, fitted_size, resize
from utils.media.images import write_image
from utils.reports.drawing import draw_boxes
from utils.reports.figures import INK, shortened
from utils.reports.fonts import font_file

MOST_IMAGES = 16
SHOWN_CONF = 0.25
SHEET_SIDE = 1600  # pixels; images are shrunk to fit
SMALLEST_TILE = 256  # smaller images are enlarged, so that captions leave something to see
_GAP, _HEADING, _FONT_SIZE = 6, 18, 12


def draw_batch(
    images: np.ndarray | Sequence[np.ndarray],
    boxes: Sequence[np.ndarray],
    files: Sequence[str],
    names: Sequence[str],
    jpg: Path,
) -> None:
    """The first 16 RGB `images`. Each has `boxes` of (n, 5 or 6) xyxy pixels, perhaps a confidence, and class."""
    images = images[:MOST_IMAGES]
    columns = math.ceil(math.sqrt(len(images)))
    side = min(SHEET_SIDE // columns, max(SMALLEST_TILE, *(max(image.shape[:2]) for image in images)))
    tiles = [_tile(image, rows, names, side) for image, rows in zip(images, boxes, strict=False)]
    height, width = np.max([tile.shape[:2] for tile in tiles], 0) + np.array([_HEADING + _GAP, _GAP])

    sheet = np.full((math.ceil(len(tiles) / columns) * height + _GAP, columns * width + _GAP, 3), 255, np.uint8)
    for number, (tile, file) in enumerate(zip(tiles, files, strict=False)):
        top, left = number // columns * height + _GAP + _HEADING, number % columns * width + _GAP
        sheet[top - _HEADING : top, left : left + width - _GAP] = _heading(Path(file).name, width - _GAP)
        sheet[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    write_image(jpg, sheet)


def _tile(image: np.ndarray, rows: np.ndarray, names: Sequence[str], side: int) -> np.ndarray:
    has_confidence = rows.shape[1] == 6
    if has_confidence:
        rows = rows[rows[:, 4] >= SHOWN_CONF]
    classes = rows[:, -1].astype(int)
    captions = [names[index] for index in classes]
    if has_confidence:
        captions = [f"{name} {confidence:.1f}" for name, confidence in zip(captions, rows[:, 4], strict=True)]
    size = fitted_size(image.shape[:2], (side, side))
    corners = rows[:, :4] * box_scale(size) / box_scale(image.shape[:2])
    small = resize(image, size, by_area=max(image.shape[:2]) >= 2 * side)  # slow, but bilinear would skip pixels
    return draw_boxes(small, corners, classes, captions, thickness=1)


def _heading(name: str, width: int) -> np.ndarray:
    text = shortened(name.encode(errors="replace").decode(), max(width // 8, 5))  # a file name need not be Unicode
    strip = Image.new("RGB", (width, _HEADING), "white")
    ImageDraw.Draw(strip).text((0, _HEADING - 5), text, INK, ImageFont.truetype(font_file(text), _FONT_SIZE), "ls")
    return np.asarray(strip)
