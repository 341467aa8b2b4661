"""One pass of a model over a split: the same for val.py and for training."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice

import numpy as np
import torch
from torch import distributed

from models.levels import Level
from utils.boxes import Letterbox, box_scale, resize, xyxy2xywh
from utils.console import progress, say, warn
from utils.datasets.split import Split
from utils.evaluation.reader import ImageReader
from utils.evaluation.scoring import COCO_LIMIT, Metrics, counting_limit, most_objects, raised_limit, score
from utils.inference.classes import ClassMap
from utils.inference.nms import NmsSettings
from utils.inference.predictor import Predictor
from utils.inference.preprocessing import size_text
from utils.inference.runtime import Runtime
from utils.loss import ComputeLoss
from utils.media.background import run_ahead
from utils.media.frames import READ_THREADS

VAL_NMS = NmsSettings(conf=0.001, iou=0.6, max_det=300, multi_label=True)
DETECT_NMS = NmsSettings(conf=VAL_NMS.conf)  # detect.py's, with every confidence that could be advised
MARGIN = 0.5  # strides of gray around each image, which helps objects at its edge

Triple = tuple[float, float, float]


@dataclass(frozen=True)
class Validation:
    metrics: Metrics
    detections: Sequence[np.ndarray]  # for each image of the split, (n, 6) xyxy in its pixels, confidence and class
    losses: Triple = (0.0, 0.0, 0.0)  # box, objectness and class
    times: Triple = (0.0, 0.0, 0.0)  # milliseconds an image: waiting for and batching images, inference, NMS
    delivered: Sequence[np.ndarray] | None = None  # after `as_detected`, detect.py's detections
    detect_flags: str = ""  # that give them, apart from --conf-thres


@dataclass
class _Share:
    """What one rank has found, or all together."""

    detections: dict[int, np.ndarray]
    loss_sums: np.ndarray  # (2, 3): the three losses times their weights, and the weights
    seconds: np.ndarray  # (3,)
    damaged: dict[str, str]  # the faults of the images that --skip-bad left out on the way


class Validator:
    """Built once, and called with each model. `classes` are for a model whose classes are not the split's.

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
        classes: ClassMap | None = None,
    ) -> None:
        self.split, self.names, self.imgsz, self.batch_size, self.shard = split, names, imgsz, batch_size, shard
        self.reader = reader or ImageReader(split, workers, keep_images)
        self.classes, self.fixed_limit = classes, fixed_limit
        self.settings = replace(settings, max_det=_detection_limit(split, settings.max_det, fixed_limit))
        self.counting_limit = counting_limit(split)
        if self.counting_limit > COCO_LIMIT:
            say(
                f"An image has {most_objects(split, of_one_class=True)} objects of one class, so up to "
                f"{self.counting_limit} detections of an image and class are scored, instead of COCO's {COCO_LIMIT}"
            )

    def __call__(self, runtime: Runtime, loss: ComputeLoss | None = None) -> Validation:
        """Every rank predicts its share, and returns the whole result."""
        predictor = Predictor(runtime, self.settings, [self.imgsz], margin=MARGIN, classes=self.classes)
        found = self._predict(predictor, self.reader.read(self._own, predictor.imgsz), loss, "Validating")
        detections = [found.detections[index] for index in range(len(self.split))]
        metrics = self._score(detections, self.counting_limit, self.settings.conf)
        losses, times = found.loss_sums[0] / found.loss_sums[1].clip(1), found.seconds * 1000 / len(self.split)
        return Validation(metrics, detections, tuple(losses.tolist()), tuple(times.tolist()))

    def as_detected(self, runtime: Runtime, validation: Validation, settings: NmsSettings = DETECT_NMS) -> Validation:
        """`validation` of the same weights, with the precision, recall, threshold and confusion matrix of detect.py.

        That takes a second pass, by every rank: detect.py resizes otherwise, and leaves no margin around an image.
        """
        if not self.fixed_limit:
            settings = replace(settings, max_det=raised_limit(settings.max_det, most_objects(self.split)))
        predictor = Predictor(runtime, settings, [self.imgsz], classes=self.classes)
        jobs = (partial(self._read_as_detect, index, predictor) for index in self._own)
        found = self._predict(predictor, run_ahead(jobs, READ_THREADS, 2 * READ_THREADS), None, "Detecting")
        delivered = [found.detections[index] for index in range(len(self.split))]
        metrics = self._score(delivered, settings.max_det, settings.conf, validation.metrics)
        return replace(validation, metrics=metrics, delivered=delivered, detect_flags=_flags(predictor))

    @property
    def _own(self) -> list[int]:
        """This rank's images."""
        return self.reader.order[self.shard[0] :: self.shard[1]]

    def _read_as_detect(self, index: int, predictor: Predictor) -> np.ndarray:
        size = self.split.size(index)
        return resize(self.reader.split.read_or_skip(index, size), predictor.letterbox(size).resized)

    def _score(
        self, detections: Sequence[np.ndarray], limit: int, conf: float, ap_from: Metrics | None = None
    ) -> Metrics:
        sound = self.split.indices_without(self.split.damage.faults)
        chosen = [detections[index] for index in sound]
        return score(self.split.select(sound), chosen, self.names, limit, conf=conf, ap_from=ap_from)

    def _predict(
        self, predictor: Predictor, images: Generator[np.ndarray, None, None], loss: ComputeLoss | None, title: str
    ) -> _Share:
        """Run this rank's `images`, and return what all ranks have found."""
        share = _Share({}, np.zeros((2, 3)), np.zeros(3), {})
        with closing(images), progress(self._own, title, unit="image") as bar:
            for indices, letterboxes in self._batches(self._own, predictor):
                start = time.perf_counter()
                canvases = np.stack([letterbox.apply(next(images)) for letterbox in letterboxes])
                share.seconds[0] += time.perf_counter() - start
                for part, detections, levels in predictor.predict(canvases, letterboxes):
                    share.detections.update(zip(indices[part], detections, strict=True))
                    if loss:
                        share.loss_sums += self._loss_sums(loss, levels, indices[part], letterboxes[part])
                bar.update(len(indices))
        share.seconds[1:] = predictor.seconds.inference, predictor.seconds.nms
        share.damaged = dict(self.split.damage.faults)
        shares = [share] * self.shard[1]
        if self.shard[1] > 1:
            distributed.all_gather_object(shares, share)
        damaged = {file: fault for one in shares for file, fault in one.damaged.items()}
        for file, fault in damaged.items():
            self.split.damage.add(file, fault)
        return _Share(
            {index: rows for one in shares for index, rows in one.detections.items()},
            np.sum([one.loss_sums for one in shares], 0),
            np.sum([one.seconds for one in shares], 0),
            damaged,
        )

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


def _flags(predictor: Predictor) -> str:
    """What detect.py needs to predict as `predictor` does."""
    settings = predictor.settings
    flags = {
        f"--imgsz {size_text(predictor.imgsz)}": True,
        f"--iou-thres {settings.iou:g}": True,
        f"--nms {settings.kind}": settings.kind != DETECT_NMS.kind,
        f"--max-det {settings.max_det}": settings.max_det != DETECT_NMS.max_det,
        "--agnostic-nms": settings.agnostic,
    }
    return " ".join(flag for flag, is_needed in flags.items() if is_needed)


def _detection_limit(split: Split, wanted: int, fixed: bool) -> int:
    objects = most_objects(split)
    limit = wanted if fixed else raised_limit(wanted, objects)
    if limit > wanted:
        say(f"An image has {objects} objects, so NMS keeps up to {limit} detections an image, instead of {wanted}")
    elif limit < objects:
        warn(f"An image has {objects} objects, and --max-det {limit} leaves no room to find them all")
    return limit
