"""A dataset in memory. Labels are stored in flat arrays, which stay small and which forked workers share."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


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
    mended: dict[str, int] = field(default_factory=dict)  # what the scan mended or noticed, and how often

    def __len__(self) -> int:
        return len(self.files)

    def size(self, index: int) -> tuple[int, int]:
        height, width = self.sizes[index].tolist()
        return height, width

    def objects(self, index: int) -> np.ndarray:
        """The rows of one image's ordinary objects."""
        start, end = self.starts[index : index + 2]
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

    def list_skipped(self, run_folder: Path) -> None:
        path = run_folder / "skipped.txt"
        path.unlink(missing_ok=True)
        if self.skipped:
            path.write_text("\n".join(self.skipped) + "\n", "utf-8", "backslashreplace")
