"""A split's images, decoded and resized on threads a bounded distance ahead of the network. Imports no torch."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np

from utils.boxes import fitted_size, resize
from utils.datasets.split import Split

AHEAD_BYTES = 160 << 20
PICTURED = 48  # the first images are kept for the val_batch pictures

Size = tuple[int, int]


class ImageReader:
    """`order` has like proportions side by side, so equal canvases are neighbours whatever the stride.

    With `keep`, every image stays in memory for the next pass. Without `workers`, one thread reads.
    """

    def __init__(self, split: Split, workers: int = 8, keep: bool = False) -> None:
        self.split = split
        self.order: list[int] = np.argsort(split.sizes[:, 0] / split.sizes[:, 1], kind="stable").tolist()
        self._threads = max(min(workers, os.cpu_count() or 1), 1)
        self._kept = set(self.order if keep else self.order[:PICTURED])
        self._bounds = (0, 0)
        self._images: dict[int, Future[np.ndarray]] = {}  # all fitted within `_bounds`

    def use_pixel_scale(self, pixel_scale: float | None) -> None:
        """Decode images of more than 8 bits as a model saw them in training. Call it between passes."""
        if pixel_scale != self.split.pixel_scale:
            self.split, self._images = replace(self.split, pixel_scale=pixel_scale), {}

    def read(self, indices: Sequence[int], bounds: Size) -> Generator[np.ndarray, None, None]:
        """Each of these images, fitted within `bounds`."""
        with self._pool(bounds) as pool:
            waiting = iter(indices)
            started = deque(self._start(pool, islice(waiting, _distance(bounds))))
            for index in indices:
                started.extend(self._start(pool, islice(waiting, 1)))
                if index not in self._kept:
                    del self._images[index]
                yield started.popleft().result()

    @contextmanager
    def reading_ahead(self, bounds: Size) -> Iterator[None]:
        """Make a start during the block, such as one that imports torch. A `read` with other bounds starts anew."""
        with self._pool(bounds, threads=1) as pool:
            self._start(pool, self.order[: _distance(bounds)])
            yield

    def pictured(self, default_bounds: Size) -> list[np.ndarray]:
        """The first images of `order`, as the last pass read them."""
        return list(self.read(self.order[:PICTURED], self._bounds if self._images else default_bounds))

    @contextmanager
    def _pool(self, bounds: Size, threads: int | None = None) -> Iterator[ThreadPoolExecutor]:
        """No thread outlives it, so an error is prompt and the trainer forks safely."""
        if bounds != self._bounds:
            self._bounds, self._images = bounds, {}
        pool = ThreadPoolExecutor(threads or self._threads, "reader")
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
            self._images = {index: image for index, image in self._images.items() if not image.cancelled()}

    def _start(self, pool: ThreadPoolExecutor, indices: Iterable[int]) -> list[Future[np.ndarray]]:
        started = []
        for index in indices:
            if index not in self._images:
                self._images[index] = pool.submit(self._fitted, index, self._bounds)
            started.append(self._images[index])
        return started

    def _fitted(self, index: int, bounds: Size) -> np.ndarray:
        fitted = fitted_size(self.split.size(index), bounds)
        return resize(self.split.read_or_skip(index, fitted), fitted, by_area=True)


def _distance(bounds: Size) -> int:
    """How many images may wait."""
    return min(max(AHEAD_BYTES // (3 * bounds[0] * bounds[1]), 2), 1024)
