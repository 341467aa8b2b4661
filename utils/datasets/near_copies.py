"""Finding images that show the same picture: resized, re-encoded, brighter, darker, mirrored, turned or shifted."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from utils.boxes import resize
from utils.console import progress, warn
from utils.datasets.split import Split
from utils.media.background import run_ahead
from utils.media.listing import name_of

SIDE = 32  # of a thumbnail, in cells
MAX_DIFFERENCE = 0.3  # of any cell, in standard deviations of the thumbnail; so one moved object tells two scenes apart
MAX_SHIFT = 1.0  # cells; an edge that both images have may have moved this far
_LEAST_CONTRAST = 8  # gray levels; the noise of a blank image is not magnified
_COARSE_SIDE, _COARSE_DISTANCE, _NEIGHBOURS = 4, 1.0, 6  # of the search for candidates
_SEARCH_SLACK = 3  # an exact search takes quadratic time; this one is sure to find what lies within a quarter
_THREADS = 8
_CHUNK = 1024  # thumbnails that are floats at once
_ROBOFLOW_MARK = ".rf."  # its augmented versions of a.jpg are named a_jpg.rf.HASH.jpg
_PIECES = 10  # at least so many are made of a chain that is cut


class Groups(NamedTuple):
    firsts: np.ndarray  # (n,) for each image, the index of the first one in its group
    is_cut: np.ndarray  # (n,) bool: the image's group is only a piece of its chain


def read_thumbnails(split: Split, indices: Sequence[int]) -> np.ndarray:
    """(n, SIDE, SIDE) uint8 gray."""

    def thumbnail(index: int) -> np.ndarray:
        gray = cv2.cvtColor(split.read(index, (2 * SIDE, 2 * SIDE)), cv2.COLOR_RGB2GRAY)
        return resize(gray, (SIDE, SIDE), by_area=True)

    with closing(run_ahead((partial(thumbnail, index) for index in indices), _THREADS, 4 * _THREADS)) as thumbnails:
        return np.stack(list(progress(thumbnails, "Comparing images", total=len(indices))))


def near_copies(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(k, 2) indices of thumbnails of `first` and `second` that show one picture, the closest pairs first.

    Each of `first` gets its nearest few only.
    """
    from scipy.spatial import KDTree

    tree, pairs, distances = KDTree(_spectra(_coarse(second))), [], []
    for turned, coarse in zip(_orientations(first), _orientations(_coarse(first)), strict=True):
        _, nearest = tree.query(_spectra(coarse), _NEIGHBOURS, _SEARCH_SLACK, distance_upper_bound=_COARSE_DISTANCE)
        rows, ranks = np.nonzero(nearest < len(second))
        for chunk in _chunks(np.column_stack([rows, nearest[rows, ranks]])):
            one, other = _standardised(turned[chunk[:, 0]]), _standardised(second[chunk[:, 1]])
            differences = np.abs(one - other)
            is_close = differences.mean((1, 2)) < MAX_DIFFERENCE  # rules out most, and cheaply
            allowed = MAX_DIFFERENCE + MAX_SHIFT * np.minimum(_steepness(one[is_close]), _steepness(other[is_close]))
            is_close[is_close] = (differences[is_close] <= allowed).all((1, 2))
            pairs.append(chunk[is_close])
            distances.append(differences[is_close].mean((1, 2)))
    return np.concatenate(pairs)[np.argsort(np.concatenate(distances), kind="stable")]


def copy_groups(thumbnails: np.ndarray, files: Sequence[str]) -> Groups:
    """Join the images that a chain of near-copies links. A chain through most of them is cut at its weakest links."""
    originals: dict[str, int] = {}
    pairs = [
        (index, originals.setdefault(name.partition(_ROBOFLOW_MARK)[0], index))
        for index, name in enumerate(map(name_of, files))
        if _ROBOFLOW_MARK in name
    ]
    pairs += near_copies(thumbnails, thumbnails).tolist()
    count = len(files)
    firsts = _join(pairs, count, largest=count)
    is_cut = np.bincount(firsts)[firsts] > max(count / 2, 1)
    if is_cut.any():
        warn(
            f"{is_cut.sum():,} of {count:,} images look alike, as from one video, so only the closest stay on one "
            "side. For a fair score, name images of another day or place as 'val'"
        )
        firsts = np.where(is_cut, _join(pairs, count, largest=max(count // _PIECES, 2)), firsts)
    return Groups(firsts, is_cut)


def _join(pairs: Sequence[Sequence[int]], count: int, largest: int) -> np.ndarray:
    """Single linkage in the order of `pairs`, up to groups of `largest`. Gives the first index of each one's group."""
    from scipy.cluster.hierarchy import DisjointSet

    groups = DisjointSet(range(count))
    for one, other in pairs:
        if groups.subset_size(one) + groups.subset_size(other) <= largest:
            groups.merge(one, other)
    _, firsts, labels = np.unique([groups[index] for index in range(count)], return_index=True, return_inverse=True)
    return firsts[labels]


def _orientations(images: np.ndarray) -> Iterator[np.ndarray]:
    """Views of (n, side, side): four quarter turns, each also mirrored."""
    return (np.rot90(side, turns, (1, 2)) for side in (images, images[:, ::-1]) for turns in range(4))


def _chunks(array: np.ndarray) -> list[np.ndarray]:
    return np.array_split(array, len(array) // _CHUNK + 1)


def _standardised(thumbnails: np.ndarray) -> np.ndarray:
    values = thumbnails.astype(np.float32)
    return (values - values.mean((1, 2), keepdims=True)) / values.std((1, 2), keepdims=True).clip(_LEAST_CONTRAST)


def _steepness(values: np.ndarray) -> np.ndarray:
    """Each cell's largest step to a neighbour."""
    padded = np.pad(values, [(0, 0), (1, 1), (1, 1)], "edge")
    neighbours = padded[:, :-2, 1:-1], padded[:, 2:, 1:-1], padded[:, 1:-1, :-2], padded[:, 1:-1, 2:]
    return np.max([np.abs(neighbour - values) for neighbour in neighbours], 0)


def _coarse(thumbnails: np.ndarray) -> np.ndarray:
    """(n, 4, 4) means of the standardised cells."""
    blocks = -1, _COARSE_SIDE, SIDE // _COARSE_SIDE, _COARSE_SIDE, SIDE // _COARSE_SIDE
    return np.concatenate([_standardised(chunk).reshape(blocks).mean((2, 4)) for chunk in _chunks(thumbnails)])


def _spectra(coarse: np.ndarray) -> np.ndarray:
    """(n, 16) with the same distances, but along axes that a k-d tree divides well."""
    from scipy.fft import dctn

    return dctn(coarse, axes=(1, 2), norm="ortho").reshape(len(coarse), -1)
