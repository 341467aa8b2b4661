"""One augmented training sample: mosaic, copy-paste, warp, flips, mixup and colour.

All geometry is drawn first and folded into one matrix. Only the part of the canvas that the matrix shows is
assembled, from only the images that reach into it, and its pixels are resampled once.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from utils.boxes import PAD_VALUE, box_scale
from utils.datasets.split import Split
from utils.hyp import Hyp
from utils.loading.store import ImageStore
from utils.loading.warp import Objects, random_warp, shift, visible_window, warp_image, warp_objects

MAX_COVERED = 0.3  # a pasted object may hide less than this share of any other
MIXUP_BETA = 32
HUES = 180  # OpenCV counts in steps of two degrees


class Tile(NamedTuple):
    """An image of the split, with its top left corner on the canvas."""

    image: int
    left: int
    top: int


@dataclass(frozen=True)
class Augmenter:
    split: Split
    images: ImageStore
    hyp: Hyp

    def __call__(
        self, index: int, size: tuple[int, int], output: np.ndarray, rng: np.random.Generator, *, mosaic: bool
    ) -> Objects:
        """Draw a sample of image `index` into `output`, composed at `size` and stretched to the output's own."""
        height, width, _ = output.shape
        mirror_x, mirror_y = (rng.random(2) < (self.hyp.fliplr, self.hyp.flipud)).tolist()
        stretch = np.diag([(-1) ** mirror_x * width / size[1], (-1) ** mirror_y * height / size[0], 1])
        finish = shift(width * mirror_x, height * mirror_y) @ stretch

        mosaic = mosaic and rng.random() < self.hyp.mosaic
        objects = self._compose(index, size, finish, output, rng, mosaic=mosaic)
        if mosaic and rng.random() < self.hyp.mixup:
            other = np.empty_like(output)
            objects += self._compose(int(rng.integers(len(self.split))), size, finish, other, rng, mosaic=True)
            share = rng.beta(MIXUP_BETA, MIXUP_BETA)
            cv2.addWeighted(output, share, other, 1 - share, 0, output)
        shift_colours(output, 1 + rng.uniform(-1, 1, 3) * (self.hyp.hsv_h, self.hyp.hsv_s, self.hyp.hsv_v))
        return objects

    def _compose(
        self,
        index: int,
        size: tuple[int, int],
        finish: np.ndarray,
        output: np.ndarray,
        rng: np.random.Generator,
        *,
        mosaic: bool,
    ) -> Objects:
        if mosaic:
            canvas = 2 * size[0], 2 * size[1]
            tiles = self._mosaic_tiles(index, canvas, rng)
        else:
            canvas, (height, width) = size, self.images.sizes[index]
            tiles = [Tile(index, (size[1] - width) // 2, (size[0] - height) // 2)]
        warp = finish @ random_warp(canvas, size, self.hyp, rng)
        objects = sum(map(self._objects, tiles[1:]), self._objects(tiles[0]))

        pastes = mosaic and self.hyp.copy_paste > 0 and bool(objects.polygons)
        window = (0, 0, canvas[1], canvas[0]) if pastes else visible_window(warp, canvas, output.shape[:2])
        image = self._assemble(tiles, window)
        if pastes:
            objects = copy_paste(image, objects, self.hyp.copy_paste, rng)
        warp_image(image, warp @ shift(*window[:2]), output)
        return warp_objects(objects, warp, canvas, output.shape[:2])

    def _mosaic_tiles(self, index: int, canvas: tuple[int, int], rng: np.random.Generator) -> list[Tile]:
        """This image and three others, which meet at a point in the middle half of the canvas."""
        y, x = (rng.uniform(0.25, 0.75, 2) * canvas).astype(int).tolist()
        images = rng.permutation([index, *rng.integers(len(self.split), size=3)]).tolist()
        tiles = []
        for image, (above, before) in zip(images, [(1, 1), (1, 0), (0, 1), (0, 0)], strict=True):
            height, width = self.images.sizes[image]
            tiles.append(Tile(image, x - before * width, y - above * height))
        return tiles

    def _objects(self, tile: Tile) -> Objects:
        rows = self.split.objects(tile.image)
        scale, corner = box_scale(self.images.sizes[tile.image]), np.array([tile.left, tile.top] * 2)
        outlined = np.flatnonzero(self.split.point_starts[rows + 1] > self.split.point_starts[rows]).tolist()
        polygons = {index: self.split.polygon(rows[index]) * scale[:2] + corner[:2] for index in outlined}
        return Objects(self.split.classes[rows], self.split.boxes[rows] * scale + corner, polygons)

    def _assemble(self, tiles: list[Tile], window: tuple[int, int, int, int]) -> np.ndarray:
        left, top, right, bottom = window
        canvas = np.full((bottom - top, right - left, 3), PAD_VALUE, np.uint8)
        for image, x, y in tiles:
            height, width = self.images.sizes[image]
            x1, y1, x2, y2 = max(x, left), max(y, top), min(x + width, right), min(y + height, bottom)
            if x1 < x2 and y1 < y2:
                canvas[y1 - top : y2 - top, x1 - left : x2 - left] = self.images[image][
                    y1 - y : y2 - y, x1 - x : x2 - x
                ]
        return canvas


def copy_paste(canvas: np.ndarray, objects: Objects, share: float, rng: np.random.Generator) -> Objects:
    """Paste mirror images of a `share` of the outlined objects, where they hide little of any other."""
    height, width, _ = canvas.shape
    mask = np.zeros((height, width), np.uint8)
    outlined = list(objects.polygons)
    for index in rng.permutation(outlined)[: round(share * len(outlined))].tolist():
        polygon = objects.polygons[index] * (-1, 1) + (width, 0)
        box, others = np.concatenate([polygon.min(0), polygon.max(0)]), objects.boxes
        covered = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(1)
        if (covered < MAX_COVERED * (others[:, 2:] - others[:, :2]).prod(1)).all():
            cv2.fillPoly(mask, [(polygon - 0.5).round().astype(np.int32)], (1,))
            objects += Objects(objects.classes[[index]], box[None], {0: polygon})
    cv2.copyTo(cv2.flip(canvas, 1), mask, canvas)
    return objects


def shift_colours(image: np.ndarray, gains: np.ndarray) -> None:
    """Multiply hue, saturation and value by their `gains`, in place."""
    if (gains == 1).all():
        return
    cv2.cvtColor(image, cv2.COLOR_RGB2HSV, image)
    if gains[0] * HUES > 255:  # the way back takes hues round the circle, but only those that fit a byte
        image[..., 0], gains = image[..., 0] * gains[0] % HUES, np.array([1, *gains[1:]])
    cv2.transform(image, np.diag(gains), image)  # six times as fast as a lookup table
    cv2.cvtColor(image, cv2.COLOR_HSV2RGB, image)
