"""What every label reader hands over, and the flat arrays that it is corrected and gathered into."""

import math
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from utils.datasets.split import starts_of
from utils.errors import UserError, did_you_mean
from utils.media.listing import Skipped

ROUNDING = 1e-5  # a box that touches the border can cross it by this much once its centre and size are printed

CLIPPED = "boxes clipped to the image"
EMPTY = "boxes without area dropped"
REPEATED = "repeated labels dropped"


class Region(NamedTuple):
    """Normalised, and not yet clipped."""

    category: int
    left: float
    top: float
    right: float
    bottom: float
    area: float = 0.0  # square pixels; 0 stands for the box's
    crowd: bool = False
    difficult: bool = False
    polygon: tuple[float, ...] = ()  # x, y, x, y, ...


class Labels(NamedTuple):
    """The labels of one image."""

    regions: Sequence[Region] = ()
    faults: Sequence[str] = ()
    notes: Sequence[str] = ()  # a phrase such as CLIPPED for each row that the reader corrected


class Item(NamedTuple):
    """An image, and how to get its labels."""

    image: str
    id: int | str
    origin: str  # where its labels are; empty without a label file
    read: Callable[[str, tuple[int, int]], Labels]  # takes the origin and the image's size


@dataclass
class PartContents:
    """What one part of a split holds, before any image or label file is opened."""

    items: list[Item]
    orphans: list[str]  # labels without an image
    places: str  # where the images and labels were found, in words
    no_labels: str  # what to say if nothing is labelled
    unlisted: list[str] = field(default_factory=list)  # images that the annotations leave out
    warnings: list[str] = field(default_factory=list)
    notes: dict[str, int] = field(default_factory=dict)  # what was noticed, and how often
    skipped: Skipped = field(default_factory=Skipped)  # the files that are neither images nor labels


class ClassNames:
    """From what a label says to a class index. With `single_cls` every class is 0, whether it is named or not."""

    def __init__(self, names: Sequence[str], single_cls: bool = False) -> None:
        self.names = list(names)
        self.single_cls = single_cls
        self._indices = {name_key(name): index for index, name in reversed(list(enumerate(names)))}
        self._advice: dict[str, str] = {}  # a suggestion takes milliseconds, and a wrong name recurs

    def by_number(self, number: float) -> int:
        if number.is_integer() and number >= 0 and (self.single_cls or number < len(self.names)):
            return 0 if self.single_cls else int(number)
        raise UserError(f"class {number:g} is not a whole number from 0 to {len(self.names) - 1}, the range of 'names'")

    def by_name(self, name: str) -> int:
        if (index := 0 if self.single_cls else self._indices.get(name_key(name))) is not None:
            return index
        if name not in self._advice:
            self._advice[name] = did_you_mean(name[:80], self.names)
        raise UserError(f"class {name!r:.80} is not among the dataset's names.{self._advice[name]}")


def name_key(name: str) -> str:
    """Equal for class names that look the same: macOS writes an accent as a character of its own."""
    return unicodedata.normalize("NFC", name.strip())


def to_number(value: Any, meaning: str) -> float:
    """A finite number, from a JSON value or an XML element's text."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"{meaning} is missing" if value is None else f"{meaning} is {value!r:.40}, not a number")
    return number


def check_stated_size(height: Any, width: Any, size: tuple[int, int]) -> None:
    """Pixel boxes are right only for the size that they were drawn on. Some tools leave it out, or write 0."""
    stated = to_number(height or 0, "height"), to_number(width or 0, "width")
    if all(stated) and stated != size:
        cause = "drawn without the EXIF orientation" if stated == size[::-1] else "made for another image or size"
        raise UserError(
            f"the labels are for {stated[1]:g}x{stated[0]:g} pixels, but the image has {size[1]}x{size[0]}. "
            f"Were they {cause}?"
        )


def normalised(left: float, top: float, right: float, bottom: float, size: tuple[int, int]) -> tuple[float, ...]:
    """A box in pixels, which must at least touch the image."""
    height, width = size
    if right < left or bottom < top:
        raise UserError("the box has a negative width or height")
    if right < 0 or bottom < 0 or left > width or top > height:
        raise UserError(f"the box lies outside the image of {width}x{height} pixels")
    return max(left / width, -1), max(top / height, -1), min(right / width, 2), min(bottom / height, 2)


def rotated(left: float, top: float, right: float, bottom: float, degrees: float) -> tuple[float, float, float, float]:
    """The extent of a box in pixels that is turned about its centre, as CVAT's `rotation` attribute says."""
    if not degrees:
        return left, top, right, bottom
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = right - left, bottom - top
    wider, higher = (width * cos + height * sin - width) / 2, (width * sin + height * cos - height) / 2
    return left - wider, top - higher, right + wider, bottom + higher


class RegionTable:
    """Collects regions image by image in C arrays: 70 bytes each, against 300 as Python objects."""

    def __init__(self) -> None:
        self.notes: Counter[str] = Counter()
        self._rows = array("d")
        self._row_counts = array("q")
        self._points = array("f")
        self._point_counts = array("q")

    def add(self, labels: Labels) -> None:
        regions = dict.fromkeys(labels.regions)
        self.notes[REPEATED] += len(labels.regions) - len(regions)
        for phrase in labels.notes:
            self.notes[phrase] += 1
        self._row_counts.append(len(regions))
        for region in regions:
            self._rows.extend(region[:-1])
            self._points.extend(region.polygon)
            self._point_counts.append(len(region.polygon) // 2)

    def finish(self, sizes: np.ndarray) -> dict[str, np.ndarray]:
        """The label arrays of a Split with these (n, 2) image sizes: clipped, and without empty boxes."""
        rows = np.asarray(self._rows).reshape(-1, len(Region._fields) - 1)
        classes, corners, (areas, crowd, difficult) = rows[:, 0], rows[:, 1:5], rows[:, 5:].T
        images = np.repeat(np.arange(len(sizes)), self._row_counts)
        point_counts = np.asarray(self._point_counts)

        boxes = corners.clip(0, 1).astype(np.float32)
        sides = boxes[:, 2:] - boxes[:, :2]
        kept = (sides > 0).all(1)
        crosses = ((corners < -ROUNDING) | (corners > 1 + ROUNDING)).any(1)
        too_large = (corners[:, 2:] - corners[:, :2] > 1 + 1e-9).any(1)
        self.notes[CLIPPED] = int((kept & (crosses | too_large)).sum())
        self.notes[EMPTY] = int((~kept).sum())

        image_areas = sizes.prod(1, dtype=np.float64)[images]
        areas = np.where(areas > 0, np.minimum(areas, image_areas), sides.prod(1) * image_areas)
        return {
            "starts": starts_of(np.bincount(images[kept], minlength=len(sizes))),
            "classes": classes[kept].astype(np.int32),
            "boxes": boxes[kept],
            "areas": areas[kept].astype(np.float32),
            "crowd": crowd[kept] > 0,
            "difficult": difficult[kept] > 0,
            "point_starts": starts_of(point_counts[kept]),
            "points": np.asarray(self._points).reshape(-1, 2)[np.repeat(kept, point_counts)].clip(0, 1),
        }
