"""A dataset in memory. Labels are stored in flat arrays, which stay small and which forked workers share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from utils.boxes import PAD_VALUE
from utils.console import warn
from utils.errors import UserError
from utils.media.images import read_image

OVERLAP_NOTE = "These images are also in the train split, so the scores are higher than new images would get"


def max_lost(images: int) -> int:
    """How many of its images a run may lose and go on. More points to a failing disk, or to another dataset."""
    return max(5, images // 100)


@dataclass
class DamageLog:
    """The images that became unreadable after the scan, in a command with --skip-bad."""

    faults: dict[str, str] = field(default_factory=dict)  # by the image's path
    file: Path | None = None  # each fault is appended at once, so those of forked workers are recorded too

    def add(self, image: str, fault: str) -> None:
        if image not in self.faults:
            self.faults[image] = fault
            warn(f"going on without an image. {fault}")
            if self.file:
                _append(self.file, [fault])


@dataclass(frozen=True)
class Split:
    """n images with m labelled regions. Image i has the rows `starts[i]:starts[i + 1]` of the arrays of length m."""

    files: list[str]  # n absolute paths
    sizes: np.ndarray  # (n, 2) int32 height and width, with the EXIF orientation applied
    image_ids: list[int | str]  # n distinct ids, as COCO results name the images
    starts: np.ndarray  # (n + 1,) int64
    classes: np.ndarray  # (m,) int32
    boxes: np.ndarray  # (m, 4) float32 normalised xyxy, within the image and of positive size
    areas: np.ndarray  # (m,) float32 square pixels: the annotation's own figure, or else the box's
    crowd: np.ndarray  # (m,) bool: COCO's crowd regions, neither trained on nor counted as labels
    difficult: np.ndarray  # (m,) bool: VOC's difficult objects, likewise
    point_starts: np.ndarray  # (m + 1,) int64: region j's polygon is `points[point_starts[j]:point_starts[j + 1]]`
    points: np.ndarray  # (p, 2) float32 normalised x, y
    unlabelled: list[str] = field(default_factory=list)  # the files that have no label file, and are backgrounds
    unlisted: list[str] = field(default_factory=list)  # images left out because COCO annotations do not list them
    orphans: list[str] = field(default_factory=list)  # labels without an image
    notes: dict[str, int] = field(default_factory=dict)  # what the scan corrected or noticed, and how often
    pixel_scale: float | None = None  # the value that is white in images of more than 8 bits; None scales each alone
    overlaps_train: bool = False  # of val and test: every score of the split must come with OVERLAP_NOTE
    content_keys: np.ndarray | None = None  # (n,) int64 digests of the images, where a share of them is held out
    inherited_keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # the starting weights' images
    damage: DamageLog = field(default_factory=DamageLog)
    skip_bad: bool = False

    def __len__(self) -> int:
        return len(self.files)

    def size(self, index: int) -> tuple[int, int]:
        height, width = self.sizes[index].tolist()
        return height, width

    def read(self, index: int, at_least: tuple[int, int]) -> np.ndarray:
        """One image's pixels, as `read_image` gives them."""
        return read_image(self.files[index], at_least, self.size(index), self.pixel_scale)

    def read_or_skip(self, index: int, at_least: tuple[int, int]) -> np.ndarray:
        """With `skip_bad`, an image that fails is plain gray, and from then on has no objects and is not scored."""
        try:
            if self.files[index] not in self.damage.faults:
                return self.read(index, at_least)
        except UserError as error:
            if not self.skip_bad or len(self.damage.faults) >= max_lost(len(self)):
                raise
            self.damage.add(self.files[index], str(error))
        return np.full((*at_least, 3), PAD_VALUE, np.uint8)

    def indices_without(self, files: Collection[str]) -> list[int]:
        return [index for index, file in enumerate(self.files) if file not in files]

    def select(self, indices: Sequence[int]) -> Self:
        """The split of these images, whose indices are in rising order."""
        if len(indices) == len(self):
            return self
        images = np.isin(np.arange(len(self)), indices)
        rows, point_counts = images[self.image_of_row], np.diff(self.point_starts)
        files = [self.files[index] for index in indices]
        return replace(
            self,
            files=files,
            sizes=self.sizes[images],
            image_ids=[self.image_ids[index] for index in indices],
            starts=starts_of(np.diff(self.starts)[images]),
            point_starts=starts_of(point_counts[rows]),
            points=self.points[rows.repeat(point_counts)],
            content_keys=None if self.content_keys is None else self.content_keys[images],
            unlabelled=sorted(set(self.unlabelled).intersection(files)),
            **{name: getattr(self, name)[rows] for name in ("classes", "boxes", "areas", "crowd", "difficult")},
        )

    def joined(self, other: Self) -> Self:
        """This split's images, and then those of `other`. They are numbered anew, since their ids may clash."""
        names = "sizes", "classes", "boxes", "areas", "crowd", "difficult", "points"
        arrays: dict[str, Any] = {name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in names}
        mine, theirs = self.content_keys, other.content_keys
        return replace(
            self,
            files=self.files + other.files,
            image_ids=list(range(len(self) + len(other))),
            starts=np.concatenate([self.starts, self.starts[-1] + other.starts[1:]]),
            point_starts=np.concatenate([self.point_starts, self.point_starts[-1] + other.point_starts[1:]]),
            unlabelled=self.unlabelled + other.unlabelled,
            overlaps_train=self.overlaps_train or other.overlaps_train,
            content_keys=None if mine is None or theirs is None else np.concatenate([mine, theirs]),
            **arrays,
        )

    def objects(self, index: int) -> np.ndarray:
        """The rows of one image's ordinary objects."""
        start, end = (0, 0) if self.files[index] in self.damage.faults else self.starts[index : index + 2]
        return start + np.flatnonzero(~(self.crowd[start:end] | self.difficult[start:end]))

    def polygon(self, row: int) -> np.ndarray:
        """(k, 2) points; none for a plain box."""
        return self.points[self.point_starts[row] : self.point_starts[row + 1]]

    @property
    def ordinary(self) -> np.ndarray:
        """(m,) bool: the objects that are trained on and counted."""
        return ~(self.crowd | self.difficult)

    @property
    def image_of_row(self) -> np.ndarray:
        """(m,) the index of each region's image."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))


@dataclass(frozen=True)
class Dataset:
    description: Path  # the YAML file
    names: list[str]
    category_ids: list[int]  # each class's id in COCO results: the annotations' own, or else its index
    splits: dict[str, Split]  # those that were asked for and exist, of train, val and test
    skipped: list[str]  # the faults of the images that `--skip-bad` left out, as `path:line: what is wrong`
    lost: list[str] = field(default_factory=list)  # a line for each image that a resumed run no longer has
    overlap: dict[str, dict[str, str]] = field(default_factory=dict)  # for val and test: train's copies of its images
    whole_train: Split | None = None  # with those copies, where they were left out

    @property
    def pixel_scale(self) -> float | None:
        """Of all splits, and taken from train if that was read. None where its images have 8 bits."""
        return next(iter(self.splits.values())).pixel_scale

    def with_pixel_scale(self, pixel_scale: float | None) -> Self:
        splits = {name: replace(split, pixel_scale=pixel_scale) for name, split in self.splits.items()}
        return replace(self, splits=splits)

    def with_overlap(self) -> Self:
        """With the images of val and test back in train."""
        if self.whole_train is None:
            return self
        splits = {name: replace(split, overlaps_train=name in self.overlap) for name, split in self.splits.items()}
        train = replace(self.whole_train, pixel_scale=self.pixel_scale)
        return replace(self, splits=splits | {"train": train}, whole_train=None)

    def list_skipped(self, run_folder: Path) -> None:
        """Write skipped.txt, to which later damage is added."""
        path = run_folder / "skipped.txt"
        path.unlink(missing_ok=True)
        if lines := self.skipped + self.lost:
            _append(path, lines)
        for split in self.splits.values():
            split.damage.file = path


def starts_of(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], counts.cumsum()]).astype(np.int64)


def _append(path: Path, lines: Sequence[str]) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write("\n".join(lines) + "\n")
