"""From images to detections in their own pixels: the one path of val, detect and the Python API."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from models.levels import Level
from utils.boxes import Letterbox
from utils.console import say, warn
from utils.errors import UserError
from utils.inference.classes import ClassMap
from utils.inference.nms import NmsSettings, suppress
from utils.inference.runtime import Runtime
from utils.wording import counted

CPU_BATCH_PIXELS = 2 * 672 * 672  # beyond this, activations fall out of a CPU's cache and each image takes longer


@dataclass
class Seconds:
    inference: float = 0.0
    nms: float = 0.0


class Prediction(NamedTuple):
    """One run of the network."""

    part: slice  # of the canvases that were given
    detections: list[np.ndarray]  # for each, (n, 6) xyxy in the original's pixels, confidence and class; best first
    levels: Sequence[Level]


class Predictor:
    """Images are fitted within `imgsz`, by default the training size, and padded by at least `margin` strides.

    With `classes`, the detections and the `settings` have a dataset's class numbers in place of the model's.
    """

    def __init__(
        self,
        runtime: Runtime,
        settings: NmsSettings,
        imgsz: Sequence[int] | None = None,
        *,
        margin: float = 0.0,
        classes: ClassMap | None = None,
    ) -> None:
        classes = classes or ClassMap(runtime.names, range(len(runtime.names)))
        self.names, numbers = classes.names, classes.numbers
        wanted = range(len(self.names)) if settings.classes is None else settings.classes
        if unknown := [index for index in wanted if not 0 <= index < len(self.names)]:
            raise UserError(f"There is no class {unknown[0]}: the model's classes are 0 to {len(self.names) - 1}")
        own = [index for index, number in enumerate(numbers) if number is not None and number in wanted]
        self.runtime, self.margin = runtime, margin
        class_conf = settings.class_conf and [1 if one is None else settings.class_conf[one] for one in numbers]
        self.settings = replace(settings, classes=own if len(own) < len(numbers) else None, class_conf=class_conf)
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

    def __call__(self, images: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The detections of RGB images of any sizes. Those with equal canvases are batched."""
        letterboxes = [self.letterbox(image.shape[:2]) for image in images]
        groups = defaultdict(list)
        for index, letterbox in enumerate(letterboxes):
            groups[letterbox.padded].append(index)
        found: dict[int, np.ndarray] = {}
        for group in groups.values():
            canvases = np.stack([letterboxes[index].apply(images[index]) for index in group])
            for prediction in self.predict(canvases, [letterboxes[index] for index in group]):
                found.update(zip(group[prediction.part], prediction.detections, strict=True))
        return [found[index] for index in range(len(images))]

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
                    raise UserError("The model's input does not fit in the GPU's memory. Use a smaller size") from None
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
            warn(f"{images} had more than {limit}, and the rest were dropped. Raise {option} to keep them")

    def _run(self, canvases: np.ndarray) -> tuple[list[np.ndarray], Sequence[Level]]:
        count, limit = len(canvases), self.settings.max_det
        if blanks := (self.runtime.batch_size or count) - count:
            canvases = np.pad(canvases, [(0, blanks), (0, 0), (0, 0), (0, 0)])
        start = time.perf_counter()
        candidates = self.runtime.candidates(canvases, self.settings.candidate_conf)
        middle = time.perf_counter()  # choosing candidates has waited for the device
        found = suppress(candidates.rows[:count], replace(self.settings, max_det=limit + 1))
        self._capped += sum(len(rows) > limit for rows in found)
        self.seconds.inference += middle - start
        self.seconds.nms += time.perf_counter() - middle
        return [rows[:limit].numpy() for rows in found], candidates.levels
