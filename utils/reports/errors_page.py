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
from utils.reports.tables import text_width
from utils.wording import counted

MAX_MARKS, MAX_CLASSES = 400, 200  # in a picture, and in the table
CAPTION_LETTERS, LINES = 16, 40  # the most of a name in a caption; the lines of text that fit a picture's long side
MAX_CAPTIONED = 60  # errors; a picture with more gets no captions
JPEG_QUALITY = 70

MarkKind = Literal["hit", "alarm", "miss", "label", "model", "other"]
_BACKGROUND_KINDS = "hit", "other"  # drawn beneath the rest, and the first to be left out


class Mark(NamedTuple):
    kind: MarkKind
    box: Sequence[float]  # xyxy in the image's pixels
    name: str
    confidence: float | None = None


class Caption(NamedTuple):
    kind: MarkKind
    text: str
    left: float
    bottom: float
    width: float  # an estimate


@dataclass(frozen=True)
class Picture:
    name: str
    jpeg: bytes
    window: tuple[int, int, int, int]  # the part of the image that it shows, as xyxy
    marks: list[Mark]  # in drawing order
    counts: Counter[MarkKind]  # with those that are not drawn

    @property
    def font_size(self) -> float:
        left, top, right, bottom = self.window
        return max(right - left, bottom - top) / LINES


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
        captions=_captions,
        max_captioned=MAX_CAPTIONED,
        counted=counted,
    )


def _captions(picture: Picture) -> list[Caption]:
    """Above each error's box, but none that would cover another."""
    size, placed = picture.font_size, list[Caption]()
    for mark in (mark for mark in reversed(picture.marks) if mark.kind not in _BACKGROUND_KINDS):
        name = mark.name if len(mark.name) <= CAPTION_LETTERS else mark.name[: CAPTION_LETTERS - 1] + "…"
        text = name if mark.confidence is None else f"{name} {mark.confidence:.2f}"
        width = 0.62 * size * text_width(text)
        left, bottom = max(min(mark.box[0], picture.window[2] - width), 0), max(mark.box[1] - size / 3, size)
        if not any(abs(bottom - one.bottom) < size and -width < left - one.left < one.width for one in placed):
            placed.append(Caption(mark.kind, text, left, bottom, width))
    return placed
