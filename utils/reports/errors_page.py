"""errors.html: one file without scripts. Its size has a bound, whatever the counts of images, boxes and classes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np

from utils.boxes import fitted_size, resize
from utils.reports.pages import render_template
from utils.wording import counted

MAX_MARKS, MAX_CAPTIONS, MAX_CLASSES = 400, 40, 200  # in a picture, in a picture, and in the table
JPEG_QUALITY = 70

MarkKind = Literal["hit", "alarm", "miss", "label", "model", "other"]
_BACKGROUND_KINDS = "hit", "other"  # drawn beneath the rest, and the first to be left out


class Mark(NamedTuple):
    kind: MarkKind
    box: Sequence[float]  # xyxy in the image's pixels
    name: str
    confidence: float | None = None


@dataclass(frozen=True)
class Picture:
    name: str
    jpeg: bytes
    window: tuple[int, int, int, int]  # the part of the image that it shows, as xyxy
    marks: list[Mark]  # in drawing order
    counts: Counter[MarkKind]  # with those that are not drawn


class Gallery(NamedTuple):
    total: int
    pictures: list[Picture]


class ClassRow(NamedTuple):
    name: str
    labels: int
    ap50: float
    lost: dict[str, float]  # by kind of error
    threshold: float | None
    precision: float | None
    recall: float | None


@dataclass(frozen=True)
class ErrorsPage:
    images: int
    labels: int
    map50: float
    map: float
    costs: dict[str, float]  # mAP50, by kind of error
    classes: list[ClassRow]
    aim: str  # of the thresholds
    detect_flags: str
    totals: dict[str, int]  # hits, false_alarms and misses
    worst: list[Picture]
    suspects: dict[str, Gallery]  # by suspicion
    notes: list[str]


def picture(image: np.ndarray, name: str, window: tuple[int, int, int, int], marks: list[Mark], side: int) -> Picture:
    """The `window` of an RGB image, stored with at most `side` pixels a side, and the marks that reach into it."""
    left, top, right, bottom = window
    size = fitted_size((bottom - top, right - left), (min(side, bottom - top), min(side, right - left)))
    pixels = cv2.cvtColor(resize(image[top:bottom, left:right], size, by_area=True), cv2.COLOR_RGB2BGR)
    jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]
    inside = [m for m in marks if m.box[0] <= right and m.box[1] <= bottom and m.box[2] >= left and m.box[3] >= top]
    drawn = sorted(inside, key=lambda mark: mark.kind in _BACKGROUND_KINDS)[:MAX_MARKS][::-1]
    return Picture(name, jpeg.tobytes(), window, drawn, Counter(mark.kind for mark in inside))


def render_page(page: ErrorsPage) -> str:
    return render_template(
        Path(__file__).with_suffix(".html"),
        page=page,
        classes=sorted(page.classes, key=lambda row: row.ap50)[:MAX_CLASSES],
        costs=sorted(page.costs.items(), key=lambda item: -item[1]),
        max_captions=MAX_CAPTIONS,
        counted=counted,
    )
