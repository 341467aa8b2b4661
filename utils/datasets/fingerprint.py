"""Checking that a dataset has not changed since a run began. Paths are left out, so the data may move."""

import hashlib
from collections import Counter
from collections.abc import Iterator

import numpy as np

from utils.datasets.split import Dataset, Split, max_lost
from utils.media.listing import name_of

_SPLITS = "train", "val"


def fingerprint(dataset: Dataset) -> str:
    """Of the classes, the labels and the images' sizes."""
    digest = hashlib.sha256(ascii(dataset.names).encode())
    for split in (dataset.splits[name] for name in _SPLITS):
        for array in split.sizes, split.starts, split.classes, split.boxes, split.ordinary, split.points:
            digest.update(array.tobytes())
    return digest.hexdigest()


def inventory(dataset: Dataset) -> dict[str, str]:
    """The same facts image by image: for each split, lines of a digest and a file name. One text pickles quickly."""
    return {name: "\n".join(_lines(dataset.splits[name], dataset.names)) for name in _SPLITS}


def lost_images(before: dict[str, str], dataset: Dataset) -> list[str] | None:
    """A line for each image of an earlier `inventory` that is gone. None if many are, or if anything else changed."""
    lost = []
    for name, text in inventory(dataset).items():
        old, new = Counter(before.get(name, "").split("\n")), Counter(text.split("\n"))
        if new - old or len(old - new) > max_lost(old.total()):
            return None
        lost += [f"{line.partition(' ')[2]}: no longer in {name}, which the run began with" for line in old - new]
    return lost


def _lines(split: Split, names: list[str]) -> Iterator[str]:
    rows = np.column_stack([split.classes, split.boxes, split.ordinary])
    of_names = hashlib.sha256(ascii(names).encode()).digest()
    for file, size, start, end in zip(split.files, split.sizes, split.starts, split.starts[1:], strict=False):
        points = split.points[split.point_starts[start] : split.point_starts[end]]
        digest = hashlib.sha256(b"".join([of_names, size.tobytes(), rows[start:end].tobytes(), points.tobytes()]))
        yield f"{digest.hexdigest()[:12]} {name_of(file)!r}"
