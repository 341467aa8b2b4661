"""`val: 0.2`: holding out a share of the training images, class by class, with near-copies on one side.

The choice follows from the images' content and labels. A record in the cache folder keeps it as the dataset grows.
"""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from utils.console import say
from utils.datasets.near_copies import SIDE, Groups, copy_groups, read_thumbnails
from utils.datasets.split import Split
from utils.errors import UserError
from utils.files import cache_folder, replacing
from utils.wording import counted

SIDES = "train", "val", "test"
_TRAIN, _UNDECIDED, _LEFT_OUT = 0, -1, len(SIDES)
_PIECE = 8192  # bytes

BETWEEN_SIDES = "images left out, as they are near-copies of images in two splits"


class _Record(NamedTuple):
    """Of n different images."""

    keys: np.ndarray  # (n,) int64
    sides: np.ndarray  # (n,) int8


def hold_out(pool: Split, shares: Mapping[str, float]) -> dict[str, Split]:
    """Divide `pool` into train and each of `shares`."""
    pool = replace(pool, content_keys=np.fromiter(map(_content_key, pool.files), np.int64))
    keys, first, image_of = np.unique(np.asarray(pool.content_keys), return_index=True, return_inverse=True)
    path, record = _find_record("-".join(f"{name}{share:g}" for name, share in shares.items()), keys)
    sides, thumbnails = np.full(len(keys), _UNDECIDED, np.int8), np.empty((len(keys), SIDE, SIDE), np.uint8)
    _, known, rows = np.intersect1d(keys, record.keys, assume_unique=True, return_indices=True)
    sides[known] = record.sides[rows]

    if (new := sides == _UNDECIDED).any():
        say(f"Splitting {counted(int(new.sum()), 'new image' if len(known) else 'image')}")
        recorded = _recorded_thumbnails(path)[: len(record.keys)] if len(known) else thumbnails[:0]
        thumbnails[known], thumbnails[new] = recorded[rows], read_thumbnails(pool, first[new].tolist())
        groups = copy_groups(thumbnails, [pool.files[index] for index in first])
        _follow_near_copies(sides, groups)
        members = _class_members(pool, image_of)
        turns = keys.astype(np.uint32).argsort(kind="stable").argsort()  # by whole keys, large groups would go first
        for name, share in shares.items():
            _choose(sides, turns[groups.firsts], members, SIDES.index(name), share)
        sides[sides == _UNDECIDED] = _TRAIN

    splits = {name: _side(pool, sides[image_of], name) for name in ("train", *shares)}
    if new.any():
        grown = _Record(np.concatenate([record.keys, keys[new]]), np.concatenate([record.sides, sides[new]]))
        _save(path, grown, np.concatenate([recorded, thumbnails[new]]))
    return splits


def _side(pool: Split, sides: np.ndarray, name: str) -> Split:
    indices = np.flatnonzero(sides == SIDES.index(name)).tolist()
    if name == "train":  # the pool's notes are printed once, with train
        split = replace(pool.select(indices), notes=pool.notes | {BETWEEN_SIDES: int((sides == _LEFT_OUT).sum())})
    else:  # an image that is listed twice is scored once
        split = replace(pool.select(sorted({pool.files[index]: index for index in indices}.values())), notes={})
    if not split.ordinary.any():
        raise UserError(f"Too few different labelled images to split: none is left for '{name}'. Add more images")
    return split


def _content_key(path: str) -> int:
    """Of the file's length, start, middle and end. It stays when the file is renamed, and is the order of choosing."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())
        for start in 0, max(size - _PIECE, 0) // 2, max(size - _PIECE, 0):
            file.seek(start)
            digest.update(file.read(_PIECE))
    return int.from_bytes(digest.digest()[:8], signed=True)


def _find_record(shares: str, keys: np.ndarray) -> tuple[Path, _Record]:
    """Of the records that have most of their images here, the one with the most. So a dataset may move."""
    folder = cache_folder() / "splits" / shares
    best = folder / f"{hashlib.sha256(keys.tobytes()).hexdigest()[:16]}.npz", _Record(keys[:0], np.empty(0, np.int8))
    most = 0
    for path in sorted(folder.glob("*.npz")):
        with suppress(ValueError, EOFError, KeyError, BadZipFile), np.load(path) as file:  # not a file of ours
            record = _Record(file["keys"], file["sides"])
            if (present := int(np.isin(record.keys, keys).sum())) > max(most, len(record.keys) / 2):
                best, most = (path, record), present
    return best


def _recorded_thumbnails(path: Path) -> np.ndarray:
    """Another rank may have added to the record since it was found."""
    with np.load(path) as file:
        return file["thumbnails"]


def _save(path: Path, record: _Record, thumbnails: np.ndarray) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez(file, thumbnails=thumbnails, **record._asdict())
    except OSError as error:
        raise UserError(
            f"Could not record the split in {path.parent}: {error.strerror}. Set YOLOV5_IOU_CACHE to another folder"
        ) from None


def _follow_near_copies(sides: np.ndarray, groups: Groups) -> None:
    """Give new images the side of the earlier ones in their group. Between two sides they would leak, and get none."""
    new = sides == _UNDECIDED
    in_group = np.zeros((len(sides), _LEFT_OUT + 1), bool)
    in_group[groups.firsts[~new], sides[~new]] = True
    count = in_group[:, :_LEFT_OUT].sum(1)
    inherited = np.select([count == 1, (count > 1) & ~groups.is_cut], [in_group.argmax(1), _LEFT_OUT], _UNDECIDED)
    sides[new] = inherited[groups.firsts[new]]


def _class_members(pool: Split, image_of: np.ndarray) -> list[np.ndarray]:
    """For each class, the rarest first, the images that have it. Backgrounds count as a class."""
    images, classes = image_of[pool.image_of_row[pool.ordinary]], pool.classes[pool.ordinary]
    order = np.argsort(classes, kind="stable")
    members = [np.unique(part) for part in np.split(images[order], np.flatnonzero(np.diff(classes[order])) + 1)]
    return sorted([*members, np.setdiff1d(image_of, images)], key=len)


def _choose(sides: np.ndarray, groups: np.ndarray, members: list[np.ndarray], side: int, share: float) -> None:
    """Move undecided groups to `side`, class by class (iterative stratification). No class gives its last group."""
    decided = np.zeros(len(sides), bool)  # by group: a rarer class has decided on it
    seen = np.zeros(len(sides), bool)  # by image: it has one of the classes so far
    for images in members:
        seen[images], own = True, sides[images]
        held, rest = int((own == side).sum()), int(np.isin(own, (_UNDECIDED, _TRAIN)).sum())
        free = groups[images[own == _UNDECIDED]]
        candidates, sizes = np.unique(free[~decided[free]], return_counts=True)
        # Classes occur together. To meet each one's share alone would make the whole too large.
        wanted = (share * len(images) - held + share * seen.sum() - (sides[seen] == side).sum()) / 2
        wanted = wanted if held else max(wanted, sizes.min(initial=len(images)) / 2)  # at least one group
        taken = []
        for group, size in zip(candidates.tolist(), sizes.tolist(), strict=True):
            if size / 2 <= wanted and size < rest:
                taken.append(group)
                wanted, rest = wanted - size, rest - size
        decided[candidates] = True
        sides[(sides == _UNDECIDED) & np.isin(groups, taken)] = side
