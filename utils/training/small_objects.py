"""Noticing that --imgsz shrinks most objects to a few pixels, and which tiles would keep them visible."""

import numpy as np

from utils.console import say, warn
from utils.datasets.split import Split
from utils.loading.tiles import TileSplit
from utils.training.anchors import label_sizes
from utils.wording import counted

TOO_SMALL = 8  # pixels: one cell of the stock models' finest level
LARGE_ENOUGH = 24
MIN_GAIN = 1.5  # tiles that enlarge the objects less are not worth their time


def report_object_sizes(samples: Split, imgsz: int) -> None:
    """Count the tiles, if `samples` are tiles, and warn where most objects are too small all the same."""
    if isinstance(samples, TileSplit):
        images, empty = counted(len(set(samples.files)), "image"), (np.diff(samples.starts) == 0).sum()
        say(f"Tiles: {len(samples):,} from {images}, and {empty:,} of them have no objects")
    sizes = np.sqrt(label_sizes(samples, imgsz).prod(1))  # the side of a square of the same area
    if not len(sizes) or (median := np.median(sizes)) >= TOO_SMALL:
        return
    long_sides = samples.sizes.max(1)[samples.image_of_row[samples.ordinary]]
    tile = imgsz * max(int(np.median(sizes * long_sides / imgsz) / LARGE_ENOUGH), 1)
    in_tiles = np.median(sizes * np.maximum(long_sides / tile, 1))
    advice = f"With --tile {tile} they have {in_tiles:.1f}" if in_tiles >= MIN_GAIN * median else "Try a larger --imgsz"
    warn(f"At --imgsz {imgsz}, typical objects have only {median:.1f} pixels a side, and are hard to find. {advice}")
