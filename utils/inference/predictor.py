"""From images to detections in their own pixels: the one path of val, detect and the Python API."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from utils.boxes import Letterbox, round_up
from utils.errors import UserError
from utils.inference.nms import NmsSettings, suppress
from utils.inference.runtime import Runtime

CPU_BATCH_PIXELS = 2 * 672 * 672  # beyond this, activations fall out of a CPU's cache and each image takes longer


@dataclass
class Seconds:
    inference: float = 0.0
    nms: float = 0.0


class Predictor:
    """Images are fitted within `imgsz`, rounded up to the stride, and padded by at least `margin` strides."""

    def __init__(self, runtime: Runtime, settings: NmsSettings, imgsz: tuple[int, int], *, margin: float = 0.0) -> None:
        if unknown := [index for index in settings.classes or () if not 0 <= index < len(runtime.names)]:
            raise UserError(f"There is no class {unknown[0]}: the model's classes are 0 to {len(runtime.names) - 1}")
        self.runtime, self.settings, self.margin = runtime, settings, margin
        self.imgsz = runtime.input_size or (round_up(imgsz[0], runtime.stride), round_up(imgsz[1], runtime.stride))
        self.seconds = Seconds()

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
            found.update(zip(group, self.predict(canvases, [letterboxes[index] for index in group]), strict=True))
        return [found[index] for index in range(len(images))]

    def predict(self, canvases: np.ndarray, letterboxes: Sequence[Letterbox]) -> list[np.ndarray]:
        """For each of (b, h, w, 3) canvases, (n, 6) xyxy in the original's pixels, confidence and class, best first."""
        step = self.batch_limit(canvases.shape[1:3]) or len(canvases)
        found = [rows for start in range(0, len(canvases), step) for rows in self._run(canvases[start : start + step])]
        for rows, letterbox in zip(found, letterboxes, strict=True):
            rows[:, :4] = letterbox.to_original(rows[:, :4])
        return found

    def batch_limit(self, canvas: tuple[int, int]) -> int | None:
        """The most canvases of this size that go through the runtime at once; None where more is better."""
        if self.runtime.batch_size is None and self.runtime.device.type == "cpu":
            return max(CPU_BATCH_PIXELS // (canvas[0] * canvas[1]), 1)
        return self.runtime.batch_size

    def _run(self, canvases: np.ndarray) -> list[np.ndarray]:
        count = len(canvases)
        if blanks := (self.runtime.batch_size or count) - count:
            canvases = np.pad(canvases, [(0, blanks), (0, 0), (0, 0), (0, 0)])
        start = time.perf_counter()
        candidates = self.runtime.candidates(canvases, self.settings.conf)[:count]
        middle = time.perf_counter()  # choosing candidates has waited for the device
        found = [suppress(rows, self.settings).numpy() for rows in candidates]
        self.seconds.inference += middle - start
        self.seconds.nms += time.perf_counter() - middle
        return found
