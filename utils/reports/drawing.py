"""Boxes and their captions on an RGB image."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from utils.reports.fonts import can_show, font_file

Colour = tuple[int, int, int]

MAX_CAPTION = 80  # characters; longer ones are cut
_GOLDEN_TURN = 0.381966  # steps of this share of the hue circle keep any run of classes far apart


def class_colour(index: int) -> Colour:
    """The RGB colour of a class, the same in every picture."""
    saturation, value = ((0.85, 1.0), (0.9, 0.8), (0.55, 1.0))[index // 5 % 3]
    red, green, blue = colorsys.hsv_to_rgb(index * _GOLDEN_TURN % 1, saturation, value)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_boxes(
    image: np.ndarray,
    boxes: np.ndarray,
    classes: Sequence[int] | np.ndarray,
    labels: Sequence[str] | None,
    thickness: int | None = None,
) -> np.ndarray:
    """A copy of `image` with (n, 4) xyxy `boxes`. Earlier ones lie on top, and all captions lie above all lines."""
    picture = np.array(image, order="C")
    thickness = thickness or max(round(sum(image.shape[:2]) / 700), 2)
    corners = np.asarray(boxes).round().astype(int).tolist()
    order = range(len(corners) - 1, -1, -1)
    for index in order:
        left, top, right, bottom = corners[index]
        cv2.rectangle(picture, (left, top), (right, bottom), class_colour(int(classes[index])), thickness)
    if labels is not None:
        for index in order:
            if labels[index]:
                caption = _caption(labels[index], int(classes[index]), font_size=7 + 4 * thickness)
                _place(picture, caption, corners[index][0] - thickness // 2, corners[index][1])
    return picture


def _place(picture: np.ndarray, caption: np.ndarray, left: int, top: int) -> None:
    """Above the box's corner, or else just inside it, and moved left where it would leave the picture."""
    caption = caption[: picture.shape[0], : picture.shape[1]]
    height, width = caption.shape[:2]
    row = min(max(top - height if top >= height else top, 0), picture.shape[0] - height)
    column = min(max(left, 0), picture.shape[1] - width)
    picture[row : row + height, column : column + width] = caption


@lru_cache(maxsize=512)
def _caption(label: str, class_index: int, font_size: int) -> np.ndarray:
    """`label` on its class's colour, as a small RGB image."""
    runs = [(text, _font(font_file(text), font_size)) for text in _runs(label, class_index)]
    lengths = [font.getlength(text) for text, font in runs]
    colour = class_colour(class_index)
    ink = "black" if np.dot(colour, (0.299, 0.587, 0.114)) > 140 else "white"
    margin = font_size // 5
    caption = Image.new("RGB", (round(sum(lengths)) + 2 * margin, round(font_size * 1.35)), colour)
    pen, start = ImageDraw.Draw(caption), float(margin)
    for (text, font), length in zip(runs, lengths, strict=True):
        pen.text((start, font_size), text, ink, font, anchor="ls")
        start += length
    return np.asarray(caption)


def _runs(label: str, class_index: int) -> list[str]:
    """One line, in pieces that each need one font. A word that no font can show becomes the class's number."""
    words = label[:MAX_CAPTION].split()
    if can_show(line := " ".join(words)):
        return [line]
    shown = [word if can_show(word) else f"#{class_index}" for word in words]
    return [piece for word in shown for piece in (" ", word)][1:]


@lru_cache(maxsize=32)
def _font(file: Path, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)
