"""Training on tiles: a split in which each tile of a large image is a sample of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from utils.boxes import box_scale, crops, tile_windows
from utils.datasets.split import Split, starts_of
from utils.loading.warp import MIN_VISIBLE_BOX, clip_polygon
from utils.media.images import read_image

_NO_POINTS = np.zeros((0, 2), np.float32)


@dataclass(frozen=True, kw_only=True)
class TileSplit(Split):
    """`files` names an image once for each of its tiles, and `sizes` and the labels are the tiles' own."""

    windows: np.ndarray  # (n, 4) xyxy, in the image's pixels

    def read(self, index: int, at_least: tuple[int, int]) -> np.ndarray:
        return self.read_tiles([index])[0].copy()  # which lets go of the image

    def read_tiles(self, indices: Sequence[int]) -> list[np.ndarray]:
        """These tiles of one image, which is decoded once."""
        image = read_image(self.files[indices[0]], pixel_scale=self.pixel_scale)
        return crops(image, self.windows[list(indices)])


def tile_split(split: Split, side: int) -> TileSplit:
    """The tiles that detection will see, and also each whole image that has an object larger than a tile."""
    images, windows, rows, boxes, polygons = [], [], [], [], []
    for index in range(len(split)):
        for window, own_rows, own_boxes, own_polygons in _tiles(split, index, side):
            scale = np.tile(window[2:] - window[:2], 2)
            images.append(index)
            windows.append(window)
            rows.append(own_rows)
            boxes.append(own_boxes / scale)
            polygons += [polygon / scale[:2] for polygon in own_polygons]
    corners, kept = np.array(windows), np.concatenate(rows)
    return TileSplit(
        files=[split.files[index] for index in images],
        sizes=(corners[:, 2:] - corners[:, :2])[:, ::-1].astype(np.int32),
        image_ids=list(range(len(images))),
        starts=starts_of(np.array([len(own) for own in rows])),
        boxes=np.concatenate(boxes, dtype=np.float32),
        point_starts=starts_of(np.array([len(polygon) for polygon in polygons], int)),
        points=np.concatenate([_NO_POINTS, *polygons], dtype=np.float32),
        windows=corners,
        **{name: getattr(split, name)[kept] for name in ("classes", "areas", "crowd", "difficult")},
        **{name: getattr(split, name) for name in ("pixel_scale", "damage", "skip_bad")},
    )


def visible_parts(boxes: np.ndarray, corner: Sequence[int], size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """(n, 4) xyxy `boxes` within a window of `size` from `corner`, and (n,) whether enough of each is left to learn."""
    inside = (boxes - np.tile(corner, 2).astype(np.float32)).clip(0, box_scale(size))
    before, after = ((one[:, 2:] - one[:, :2]).prod(1) for one in (boxes, inside))
    return inside, after > MIN_VISIBLE_BOX * before


def _tiles(
    split: Split, index: int, side: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, list[np.ndarray]]]:
    """For each of an image's tiles: its window, and its objects' rows, boxes and polygons, in its own pixels."""
    size, rows = split.size(index), split.objects(index)
    scale, windows = box_scale(size), tile_windows(size, (side, side))
    boxes = split.boxes[rows] * scale
    if len(windows) > 1 and (boxes[:, 2:] - boxes[:, :2] > side).any():
        windows = np.vstack([windows, [0, 0, size[1], size[0]]])
    is_outlined = split.point_starts[rows + 1] > split.point_starts[rows]
    for window in windows:
        corner, tile = window[:2], (window[3] - window[1], window[2] - window[0])
        inside, seen = visible_parts(boxes, corner, tile)
        outlines = {}
        for place in np.flatnonzero(seen & is_outlined):  # a slanted object may leave most of its box's part empty
            outline = outlines[place] = clip_polygon(split.polygon(rows[place]) * scale[:2] - corner, tile)
            inside[place] = (*outline.min(0), *outline.max(0)) if len(outline) else 0
        seen &= (inside[:, 2:] > inside[:, :2]).all(1)
        yield window, rows[seen], inside[seen], [outlines.get(place, _NO_POINTS) for place in np.flatnonzero(seen)]
