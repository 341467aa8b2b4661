"""From images to detections in their own pixels: the one path of val, detect and the Python API."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from models.levels import Level
from utils.boxes import Letterbox, crops, fitted_size
from utils.console import say, warn
from utils.errors import OutOfMemory, UserError
from utils.inference.classes import ClassMap
from utils.inference.nms import NmsSettings, suppress
from utils.inference.runtime import Runtime
from utils.inference.tiles import merge_views, view_conf, view_windows
from utils.wording import counted

CPU_BATCH_PIXELS = 2 * 672 * 672  # beyond this, activations fall out of a CPU's cache and each image takes longer
MAX_BATCH = 32  # more gains a GPU no speed, and a large image's tiles would all be in memory at once


@dataclass
class Seconds:
    inference: float = 0.0
    nms: float = 0.0


class Prediction(NamedTuple):
    """One run of the network."""

    part: slice  # of the canvases that were given
    detections: list[np.ndarray]  # for each, (n, 6) xyxy in its view's pixels, confidence and class; best first
    levels: Sequence[Level]


class Predictor:
    """Images are fitted within `imgsz`, by default the training size, and padded by at least `margin` strides.

    With `classes`, the detections and the `settings` have a dataset's class numbers in place of the model's. With
    `tile`, an image is also seen in tiles whose long side has that many of its pixels, each fitted within `imgsz`.
    `max_det` then counts for each tile.
    """

    def __init__(
        self,
        runtime: Runtime,
        settings: NmsSettings,
        imgsz: Sequence[int] | None = None,
        *,
        margin: float = 0.0,
        classes: ClassMap | None = None,
        tile: int = 0,
    ) -> None:
        classes = classes or ClassMap.in_order(runtime.names)
        self.names, numbers = classes.names, classes.numbers
        wanted = range(len(self.names)) if settings.classes is None else settings.classes
        if unknown := [index for index in wanted if not 0 <= index < len(self.names)]:
            raise UserError(f"There is no class {unknown[0]}: the model's classes are 0 to {len(self.names) - 1}")
        own = [index for index, number in enumerate(numbers) if number is not None and number in wanted]
        self.runtime, self.settings, self.margin, self.tile = runtime, settings, margin, tile
        class_conf = settings.class_conf and [1 if one is None else settings.class_conf[one] for one in numbers]
        self._nms = replace(
            settings,
            classes=own if len(own) < len(numbers) else None,
            class_conf=class_conf,
            max_det=settings.max_det + 1,  # the one more shows that the limit was too low
        )
        if tile:
            class_conf = class_conf and list(map(view_conf, class_conf))
            self._nms = replace(self._nms, conf=view_conf(settings.conf), class_conf=class_conf)
        self.imgsz = runtime.preprocessing.size(imgsz, runtime.stride, runtime.input_size)
        self._numbers = np.array(numbers, np.float32)
        self.seconds = Seconds()
        self._capped = 0  # images that lost detections to `max_det`
        self._fitting: int | None = None  # the batch size, once a larger one has run out of memory

    def letterbox(self, size: tuple[int, int]) -> Letterbox:
        """Where an image of `size` lies on its canvas. It depends on no other image, and so neither do results."""
        if self.runtime.input_size:
            return Letterbox.fixed(size, self.runtime.input_size)
        return Letterbox.tight(size, self.imgsz, self.runtime.stride, self.margin)

    def windows(self, size: tuple[int, int]) -> np.ndarray:
        """(views, 4) xyxy: the parts of an image that the network sees. The last is the whole image."""
        if not self.tile:
            return np.array([[0, 0, size[1], size[0]]])
        return view_windows(size, fitted_size(self.imgsz, (self.tile, self.tile)))

    def __call__(self, images: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The detections of RGB images of any sizes. Views with equal canvases are batched."""
        windows = [self.windows(image.shape[:2]) for image in images]
        views = [view for image, own in zip(images, windows, strict=True) for view in crops(image, own)]
        letterboxes = [self.letterbox(view.shape[:2]) for view in views]
        groups = defaultdict(list)
        for index, letterbox in enumerate(letterboxes):
            groups[letterbox.padded].append(index)
        found: dict[int, np.ndarray] = {}
        for canvas, group in groups.items():
            waiting = iter(group)
            while batch := list(islice(waiting, self.batch_limit(canvas) or MAX_BATCH)):
                canvases = np.stack([letterboxes[index].apply(views[index]) for index in batch])
                for prediction in self.predict(canvases, [letterboxes[index] for index in batch]):
                    found.update(zip(batch[prediction.part], prediction.detections, strict=True))
        in_order = map(found.pop, range(len(views)))
        return [self.finish(list(islice(in_order, len(own))), own) for own in windows]

    def finish(self, found: Sequence[np.ndarray], windows: np.ndarray) -> np.ndarray:
        """An image's detections, from what `predict` has found in each of its `windows`."""
        start, settings, limit = time.perf_counter(), self.settings, self.settings.max_det
        self._capped += any((rows[limit:, 4] > settings.lowest_conf).any() for rows in found)
        rows = merge_views([rows[:limit] for rows in found], windows, settings.iou, settings.agnostic)
        if self.tile:
            tensor = torch.from_numpy(rows)
            rows = tensor[tensor[:, 4] > settings.thresholds(tensor)].numpy()
        self.seconds.nms += time.perf_counter() - start
        return rows

    def predict(self, canvases: np.ndarray, letterboxes: Sequence[Letterbox]) -> Iterator[Prediction]:
        """Run (b, h, w, 3) canvases, in as many parts as it takes. A part that does not fit the GPU is halved."""
        start = 0
        while start < len(canvases):
            count = min(self.batch_limit(canvases.shape[1:3]) or len(canvases), len(canvases) - start)
            part = slice(start, start + count)
            try:
                found, levels = self._run(canvases[part])
            except torch.OutOfMemoryError:
                if count == 1 or self.runtime.batch_size:
                    raise OutOfMemory(
                        "The model's input does not fit in the GPU's memory. Use a smaller size"
                    ) from None
                self._fitting = count // 2
                say(f"A batch of {count} does not fit in the GPU's memory, so the batch size is {self._fitting}")
                continue
            for rows, letterbox in zip(found, letterboxes[part], strict=True):
                rows[:, :4], rows[:, 5] = letterbox.to_original(rows[:, :4]), self._numbers[rows[:, 5].astype(int)]
            yield Prediction(part, found, levels)
            start += count

    def batch_limit(self, canvas: tuple[int, int]) -> int | None:
        """The most canvases of this size that go through the runtime at once; None where more is better."""
        if limit := self.runtime.batch_size or self._fitting:
            return limit
        return max(CPU_BATCH_PIXELS // (canvas[0] * canvas[1]), 1) if self.runtime.device.type == "cpu" else None

    def report_cap(self, option: str) -> None:
        """Count the images that had more detections than `max_det`, which the caller's `option` sets."""
        if self._capped:
            images, limit = counted(self._capped, "image"), counted(self.settings.max_det, "detection")
            where = " in a tile" if self.tile else ""
            warn(f"{images} had more than {limit}{where}, and the rest were dropped. Raise {option} to keep them")

    def _run(self, canvases: np.ndarray) -> tuple[list[np.ndarray], Sequence[Level]]:
        count = len(canvases)
        if blanks := (self.runtime.batch_size or count) - count:
            canvases = np.pad(canvases, [(0, blanks), (0, 0), (0, 0), (0, 0)])
        start = time.perf_counter()
        candidates = self.runtime.candidates(canvases, self._nms.candidate_conf)
        middle = time.perf_counter()  # choosing candidates has waited for the device
        found = suppress(candidates.rows[:count], self._nms)
        self.seconds.inference += middle - start
        self.seconds.nms += time.perf_counter() - middle
        return [rows.numpy() for rows in found], candidates.levels
