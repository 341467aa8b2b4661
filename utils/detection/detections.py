"""One image's detections, and the forms that detect.py and the Python API give them in."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from utils.boxes import box_scale, xyxy2xywh
from utils.media.images import write_image
from utils.media.names import safe_name
from utils.reports.drawing import draw_boxes

CORNER_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
CENTRE_COLUMNS = ("xcenter", "ycenter", "width", "height")
SCORE_COLUMNS = ("confidence", "class", "name")

_CROP_GAIN, _CROP_PADDING = 1.02, 10  # a crop's side is the box's times this, plus these pixels


@dataclass(frozen=True)
class Detections:
    image: np.ndarray
    rows: np.ndarray  # (n, 6) xyxy in pixels, confidence and class; best first
    names: Sequence[str]

    @property
    def classes(self) -> list[int]:
        return self.rows[:, 5].astype(int).tolist()

    def table(self, *, centred: bool = False, normalised: bool = False) -> np.ndarray:
        """A copy of `rows`, with the boxes as xywh, or in shares of the image's sides."""
        boxes = xyxy2xywh(self.rows[:, :4]) if centred else self.rows[:, :4]
        return np.hstack([boxes / box_scale(self.image.shape[:2]) if normalised else boxes, self.rows[:, 4:]])

    def summary(self) -> str:
        """Such as `3 person, 1 dog`."""
        counts = Counter(self.classes)
        return ", ".join(f"{counts[index]} {self.names[index]}" for index in sorted(counts)) or "no detections"

    def records(self) -> list[dict[str, Any]]:
        """Plain values under `CORNER_COLUMNS` and `SCORE_COLUMNS`."""
        values = [
            (*(round(side, 2) for side in box), round(confidence, 5), int(index), self.names[int(index)])
            for *box, confidence, index in self.rows.tolist()
        ]
        return [dict(zip(CORNER_COLUMNS + SCORE_COLUMNS, row, strict=True)) for row in values]

    def picture(self, thickness: int | None = None, *, labels: bool = True, confidences: bool = True) -> np.ndarray:
        captions = [self.names[index] for index in self.classes]
        if confidences:
            captions = [f"{name} {confidence:.2f}" for name, confidence in zip(captions, self.rows[:, 4], strict=True)]
        return draw_boxes(self.image, self.rows[:, :4], self.classes, captions if labels else None, thickness)

    def crops(self) -> Iterator[np.ndarray]:
        """Each detection's pixels, with a small margin."""
        for box in xyxy2xywh(self.rows[:, :4]):
            reach = (box[2:] * _CROP_GAIN + _CROP_PADDING) / 2
            left, top, right, bottom = np.concatenate([box[:2] - reach, box[:2] + reach]).clip(0).round().astype(int)
            yield self.image[top:bottom, left:right].copy()

    def save_crops(self, folder: Path, stem: str) -> None:
        """As CLASS/STEM_K.jpg, where K counts the image's detections from 1."""
        for number, (index, crop) in enumerate(zip(self.classes, self.crops(), strict=True), 1):
            write_image(fresh_file(folder / safe_name(self.names[index]) / f"{stem}_{number}.jpg"), crop)


def write_label_file(path: Path, rows: np.ndarray, size: tuple[int, int], *, with_confidence: bool) -> None:
    """(n, 6) detections in an image of `size`, as class and normalised xywh. No detections give no file."""
    if len(rows):
        table = np.column_stack([rows[:, 5], xyxy2xywh(rows[:, :4]) / box_scale(size), rows[:, 4]])
        np.savetxt(fresh_file(path), table[:, : 5 + with_confidence], "%g")


def fresh_file(path: Path) -> Path:
    """Make way for a new file. An old one is removed, not written into, in case it is a link to something else."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    return path
