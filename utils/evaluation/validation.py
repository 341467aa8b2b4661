"""One pass of a model over a split: the same for val.py and for training."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import distributed

from models.levels import Level
from utils.boxes import Letterbox, box_scale, crops, resize, xyxy2xywh
from utils.console import progress, say, warn
from utils.datasets.split import Split
from utils.evaluation.reader import ImageReader
from utils.evaluation.scoring import COCO_LIMIT, HEADROOM, Metrics, counting_limit, most_objects, raised_limit, score
from utils.inference.classes import ClassMap
from utils.inference.nms import NmsSettings
from utils.inference.predictor import Predictor
from utils.inference.preprocessing import size_text
from utils.inference.runtime import Runtime
from utils.loading.tiles import visible_parts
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


class _View(NamedTuple):
    """What goes on one canvas: an image, or a tile of it."""

    image: int
    windows: np.ndarray  # (views, 4), of all the image's views
    corner: tuple[int, int]  # this one's left and top
    letterbox: Letterbox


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
    rank and the number of ranks. A `reader` that has made a start replaces `workers` and `keep_images`. `tile` is
    the predictor's.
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
        tile: int = 0,
    ) -> None:
        self.split, self.names, self.imgsz, self.batch_size, self.shard = split, names, imgsz, batch_size, shard
        self.reader = reader or ImageReader(split, workers, keep_images)
        self.classes, self.fixed_limit, self.tile = classes, fixed_limit, tile
        self.settings = replace(settings, max_det=_detection_limit(split, settings.max_det, fixed_limit))
        self.counting_limit = counting_limit(split)
        if self.counting_limit > COCO_LIMIT:
            say(
                f"An image has {most_objects(split, of_one_class=True)} objects of one class, so up to "
                f"{self.counting_limit} detections of an image and class are scored, instead of COCO's {COCO_LIMIT}"
            )

    def __call__(self, runtime: Runtime, loss: ComputeLoss | None = None) -> Validation:
        """Every rank predicts its share, and returns the whole result."""
        predictor = Predictor(runtime, self.settings, [self.imgsz], margin=MARGIN, classes=self.classes, tile=self.tile)
        images = self._read_as_detect(predictor) if self.tile else self.reader.read(self._own, predictor.imgsz)
        found = self._predict(predictor, images, loss, "Validating")
        detections = [found.detections[index] for index in range(len(self.split))]
        metrics = self._score(detections, self.counting_limit, self.settings.conf)
        losses, times = found.loss_sums[0] / found.loss_sums[1].clip(1), found.seconds * 1000 / len(self.split)
        return Validation(metrics, detections, tuple(losses.tolist()), tuple(times.tolist()))

    def as_detected(self, runtime: Runtime, validation: Validation, settings: NmsSettings = DETECT_NMS) -> Validation:
        """`validation` of the same weights, with the precision, recall, threshold and confusion matrix of detect.py.

        That takes a second pass, by every rank: detect.py resizes differently, and leaves no margin around an image.
        """
        if not self.fixed_limit:
            settings = replace(settings, max_det=raised_limit(settings.max_det, most_objects(self.split)))
        predictor = Predictor(runtime, settings, [self.imgsz], classes=self.classes, tile=self.tile)
        found = self._predict(predictor, self._read_as_detect(predictor), None, "Detecting")
        delivered = [found.detections[index] for index in range(len(self.split))]
        limit = max(settings.max_det, HEADROOM * most_objects(self.split))  # with tiles, an image can have more
        metrics = self._score(delivered, limit, settings.conf, validation.metrics)
        return replace(validation, metrics=metrics, delivered=delivered, detect_flags=_flags(predictor))

    @property
    def _own(self) -> list[int]:
        """This rank's images."""
        return self.reader.order[self.shard[0] :: self.shard[1]]

    def _read_as_detect(self, predictor: Predictor) -> Generator[np.ndarray, None, None]:
        """Each view of this rank's images, from their full resolution."""

        def views(index: int) -> list[np.ndarray]:
            size = self.split.size(index)
            image = self.reader.split.read_or_skip(index, size)
            return [*crops(image, predictor.windows(size)[:-1]), resize(image, predictor.letterbox(size).resized)]

        threads = 1 if self.tile else READ_THREADS  # tiles keep the whole image in memory, and the network busy
        depth = 1 if self.tile else 2 * threads
        with closing(run_ahead((partial(views, index) for index in self._own), threads, depth)) as images:
            yield from chain.from_iterable(images)

    def _score(
        self, detections: Sequence[np.ndarray], limit: int, conf: float, ap_from: Metrics | None = None
    ) -> Metrics:
        sound = self.split.indices_without(self.split.damage.faults)
        chosen = [detections[index] for index in sound]
        return score(self.split.select(sound), chosen, self.names, limit, conf=conf, ap_from=ap_from)

    def _predict(
        self, predictor: Predictor, images: Generator[np.ndarray, None, None], loss: ComputeLoss | None, title: str
    ) -> _Share:
        """Run the `images` of this rank's views, and return what all ranks have found."""
        share, unmerged = _Share({}, np.zeros((2, 3)), np.zeros(3), {}), []
        with closing(images), progress(self._own, title, unit="image") as bar:
            for views in self._batches(predictor):
                start = time.perf_counter()
                canvases = np.stack([view.letterbox.apply(next(images)) for view in views])
                share.seconds[0] += time.perf_counter() - start
                for part, detections, levels in predictor.predict(canvases, [view.letterbox for view in views]):
                    if loss:
                        share.loss_sums += self._loss_sums(loss, levels, views[part])
                    for view, rows in zip(views[part], detections, strict=True):
                        unmerged.append(rows)
                        if len(unmerged) == len(view.windows):
                            share.detections[view.image], unmerged = predictor.finish(unmerged, view.windows), []
                            bar.update()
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

    def _batches(self, predictor: Predictor) -> Iterator[list[_View]]:
        """Neighbours with equal canvases, no more than go through the runtime at once."""
        for canvas, group in groupby(self._views(predictor), lambda view: view.letterbox.padded):
            size = predictor.runtime.batch_size or min(
                self.batch_size, predictor.batch_limit(canvas) or self.batch_size
            )
            while batch := list(islice(group, size)):
                yield batch

    def _views(self, predictor: Predictor) -> Iterator[_View]:
        for index in self._own:
            windows = predictor.windows(self.split.size(index))
            for left, top, right, bottom in windows.tolist():
                yield _View(index, windows, (left, top), predictor.letterbox((bottom - top, right - left)))

    @torch.inference_mode()
    def _loss_sums(self, loss: ComputeLoss, levels: Sequence[Level], views: Sequence[_View]) -> np.ndarray:
        """(2, 3): a batch's three losses times their weights, and the weights."""
        _, parts = loss(levels, _targets(self.split, views))
        matches = loss.matched_iou[1].item()
        weights = np.array([matches, len(views), matches])  # what each of the three is a mean over
        return np.stack([parts.cpu().numpy() * weights, weights])


def _targets(split: Split, views: Sequence[_View]) -> torch.Tensor:
    """(n, 6) place in the batch, class, and xywh as shares of the canvas."""
    targets = []
    for place, (index, _, corner, letterbox) in enumerate(views):
        rows = split.objects(index)
        boxes, seen = visible_parts(split.boxes[rows] * box_scale(split.size(index)), corner, letterbox.original)
        boxes = letterbox.to_canvas(boxes[seen]) / box_scale(letterbox.padded)
        targets.append(np.column_stack([np.full(len(boxes), place), split.classes[rows[seen]], xyxy2xywh(boxes)]))
    return torch.from_numpy(np.concatenate(targets)).float()


def _flags(predictor: Predictor) -> str:
    """What detect.py needs to predict as `predictor` does."""
    settings = predictor.settings
    flags = {
        f"--imgsz {size_text(predictor.imgsz)}": True,
        f"--tile {predictor.tile}": predictor.tile or predictor.runtime.preprocessing.tile,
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
