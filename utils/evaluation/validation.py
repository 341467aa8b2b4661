"""One pass of a model over a split: the same for val.py and for training."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby, islice

import numpy as np
import torch
from torch import distributed

from models.levels import Level
from utils.boxes import Letterbox, box_scale, xyxy2xywh
from utils.console import progress, say, warn
from utils.datasets.split import Split
from utils.evaluation.reader import ImageReader
from utils.evaluation.scoring import COCO_LIMIT, Metrics, counting_limit, most_objects, raised_limit, score
from utils.inference.nms import NmsSettings
from utils.inference.predictor import Predictor
from utils.inference.runtime import Runtime
from utils.loss import ComputeLoss

VAL_NMS = NmsSettings(conf=0.001, iou=0.6, max_det=300, multi_label=True)
MARGIN = 0.5  # strides of gray around each image, which helps objects at its edge

Triple = tuple[float, float, float]


@dataclass(frozen=True)
class Validation:
    metrics: Metrics
    detections: Sequence[np.ndarray]  # for each image of the split, (n, 6) xyxy in its pixels, confidence and class
    losses: Triple = (0.0, 0.0, 0.0)  # box, objectness and class
    times: Triple = (0.0, 0.0, 0.0)  # milliseconds an image: waiting for and batching images, inference, NMS


@dataclass
class _Share:
    """What one rank has found."""

    detections: dict[int, np.ndarray]
    loss_sums: np.ndarray  # (2, 3): the three losses times their weights, and the weights
    seconds: np.ndarray  # (3,)


class Validator:
    """Built once, and called with each model. With one name, every detection is of that class.

    `settings.max_det` rises where an image has more labels, unless it is a `fixed_limit`. `shard` is this process's
    rank and the number of ranks. A `reader` that has made a start replaces `workers` and `keep_images`.
    """

    def __init__(
        self,
        split: Split,
        names: Sequence[str],
        *,
        imgsz: int,
        batch_size: int,
        settings: NmsSettings = VAL_NMS,
        fixed_limit: bool = False,
        workers: int = 8,
        keep_images: bool = False,
        shard: tuple[int, int] = (0, 1),
        reader: ImageReader | None = None,
    ) -> None:
        self.split, self.names, self.imgsz, self.batch_size, self.shard = split, names, imgsz, batch_size, shard
        self.reader = reader or ImageReader(split, workers, keep_images)
        self.settings = replace(settings, max_det=_detection_limit(split, settings.max_det, fixed_limit))
        self.counting_limit = counting_limit(split)
        if self.counting_limit > COCO_LIMIT:
            say(
                f"An image has {most_objects(split, of_one_class=True)} objects of one class, so up to "
                f"{self.counting_limit} detections of an image and class are scored, instead of COCO's {COCO_LIMIT}"
            )

    def __call__(self, runtime: Runtime, loss: ComputeLoss | None = None) -> Validation:
        """Every rank predicts its share, and returns the whole result."""
        shares = [self._predict(runtime, loss)]
        if self.shard[1] > 1:
            own, shares = shares[0], shares * self.shard[1]
            distributed.all_gather_object(shares, own)
        found = {index: rows for share in shares for index, rows in share.detections.items()}
        sums, weights = np.sum([share.loss_sums for share in shares], 0)
        times = np.sum([share.seconds for share in shares], 0) * 1000 / len(self.split)
        validation = self.assess([found[index] for index in range(len(self.split))])
        return replace(validation, losses=tuple((sums / weights.clip(1)).tolist()), times=tuple(times.tolist()))

    def assess(self, detections: Sequence[np.ndarray]) -> Validation:
        """Score detections that were made earlier."""
        return Validation(score(self.split, detections, self.names, self.counting_limit), detections)

    def _predict(self, runtime: Runtime, loss: ComputeLoss | None) -> _Share:
        predictor = Predictor(runtime, self.settings, (self.imgsz, self.imgsz), margin=MARGIN)
        own = self.reader.order[self.shard[0] :: self.shard[1]]
        share = _Share({}, np.zeros((2, 3)), np.zeros(3))
        with (
            closing(self.reader.read(own, predictor.imgsz)) as images,
            progress(own, "Validating", unit="image") as bar,
        ):
            for indices, letterboxes in self._batches(own, predictor):
                start = time.perf_counter()
                canvases = np.stack([letterbox.apply(next(images)) for letterbox in letterboxes])
                share.seconds[0] += time.perf_counter() - start
                for part, detections, levels in predictor.predict(canvases, letterboxes):
                    share.detections.update(zip(indices[part], detections, strict=True))
                    if loss:
                        share.loss_sums += self._loss_sums(loss, levels, indices[part], letterboxes[part])
                bar.update(len(indices))
        if len(self.names) == 1:
            for rows in share.detections.values():
                rows[:, 5] = 0
        share.seconds[1:] = predictor.seconds.inference, predictor.seconds.nms
        return share

    def _batches(self, indices: list[int], predictor: Predictor) -> Iterator[tuple[Sequence[int], Sequence[Letterbox]]]:
        """Neighbours with equal canvases, no more than go through the runtime at once."""
        placed = ((index, predictor.letterbox(self.split.size(index))) for index in indices)
        for canvas, group in groupby(placed, lambda pair: pair[1].padded):
            size = predictor.runtime.batch_size or min(
                self.batch_size, predictor.batch_limit(canvas) or self.batch_size
            )
            while batch := list(islice(group, size)):
                yield [index for index, _ in batch], [letterbox for _, letterbox in batch]

    @torch.inference_mode()
    def _loss_sums(
        self, loss: ComputeLoss, levels: Sequence[Level], indices: Sequence[int], letterboxes: Sequence[Letterbox]
    ) -> np.ndarray:
        """(2, 3): a batch's three losses times their weights, and the weights."""
        _, parts = loss(levels, _targets(self.split, indices, letterboxes))
        matches = loss.matched_iou[1].item()
        weights = np.array([matches, len(indices), matches])  # what each of the three is a mean over
        return np.stack([parts.cpu().numpy() * weights, weights])


def _targets(split: Split, indices: Sequence[int], letterboxes: Sequence[Letterbox]) -> torch.Tensor:
    """(n, 6) place in the batch, class, and xywh as shares of the canvas."""
    targets = []
    for place, (index, letterbox) in enumerate(zip(indices, letterboxes, strict=True)):
        rows = split.objects(index)
        boxes = letterbox.to_canvas(split.boxes[rows] * box_scale(letterbox.original)) / box_scale(letterbox.padded)
        targets.append(np.column_stack([np.full(len(rows), place), split.classes[rows], xyxy2xywh(boxes)]))
    return torch.from_numpy(np.concatenate(targets)).float()


def _detection_limit(split: Split, wanted: int, fixed: bool) -> int:
    objects = most_objects(split)
    limit = wanted if fixed else raised_limit(wanted, objects)
    if limit > wanted:
        say(f"An image has {objects} objects, so NMS keeps up to {limit} detections an image, instead of {wanted}")
    elif limit < objects:
        warn(f"An image has {objects} objects, and --max-det {limit} leaves no room to find them all")
    return limit
