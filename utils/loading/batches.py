"""Training batches: what each holds, and making them on several workers.

A sample's randomness comes from the seed, the epoch and its position in the epoch. So batches do not depend on
the number of workers or ranks, and a resumed run needs no saved generator.
"""

import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from utils.boxes import box_scale, round_up, xyxy2xywh
from utils.datasets.split import Split
from utils.errors import UserError
from utils.loading.augment import Augmenter
from utils.media.background import run_ahead


class Batch(NamedTuple):
    images: Tensor  # (b, height, width, 3) uint8 RGB
    targets: Tensor  # (n, 6) image, class, normalised xywh
    files: list[str]


@dataclass(frozen=True)
class BatchPlan:
    seed: int
    epoch: int
    positions: np.ndarray  # (b,) in the epoch
    indices: np.ndarray  # (b,) in the split
    size: tuple[int, int]  # at which samples are composed
    output_size: tuple[int, int]
    mosaic: bool
    zoom: float = 1  # the share of the hyp's `scale` that applies


@dataclass(frozen=True)
class Planner:
    """Orders an epoch, cuts it into batches over all ranks, and returns this rank's share of each."""

    split: Split
    imgsz: int
    stride: int
    batch_size: int
    seed: int
    rect: bool = False
    multi_scale: bool = False
    rank: int = 0
    world: int = 1

    def plan(
        self, epoch: int, *, mosaic: bool = True, zoom: float = 1, image_weights: np.ndarray | None = None
    ) -> list[BatchPlan]:
        rng, count = _generator(self.seed, epoch), len(self.split)
        order = rng.permutation(count) if image_weights is None else rng.choice(count, count, p=image_weights)
        # A last batch that would leave a rank empty-handed joins the one before.
        batches = np.split(np.arange(count), range(self.batch_size, count - self.world + 1, self.batch_size))
        if self.rect:
            heights, widths = self.split.sizes[order].T
            order = order[np.argsort(heights / widths, kind="stable")]
            batches = [batches[index] for index in rng.permutation(len(batches))]

        plans = []
        for positions in batches:
            size = self._smallest_canvas(order[positions]) if self.rect else (self.imgsz, self.imgsz)
            output = self._rescaled(size, rng.uniform(0.5, 1.5)) if self.multi_scale else size
            ours = positions[self.rank :: self.world]
            plans.append(BatchPlan(self.seed, epoch, ours, order[ours], size, output, mosaic and not self.rect, zoom))
        return plans

    def _smallest_canvas(self, indices: np.ndarray) -> tuple[int, int]:
        sizes = self.split.sizes[indices]
        height, width = (sizes / sizes.max(1, keepdims=True)).max(0) * self.imgsz
        return self._rescaled((round(height), round(width)), 1)

    def _rescaled(self, size: tuple[int, int], factor: float) -> tuple[int, int]:
        """At least two cells a side on the coarsest level, which batch norm needs from a batch of one."""
        height, width = (max(round_up(side * factor, self.stride), 2 * self.stride) for side in size)
        return height, width


def weigh_images(split: Split, class_maps: np.ndarray) -> np.ndarray:
    """(n,) chances that favour images whose classes are rare or, by (nc,) `class_maps`, score badly."""
    classes = split.classes[split.ordinary]
    class_weights = (1 - class_maps) ** 2 / np.bincount(classes, minlength=len(class_maps)).clip(1)
    weights = np.bincount(split.image_of_row[split.ordinary], class_weights[classes], len(split)) + 1e-12
    return weights / weights.sum()


def make_batch(augment: Augmenter, plan: BatchPlan, map_samples: Callable[..., Iterator[Any]] = map) -> Batch:
    images = np.empty((len(plan.indices), *plan.output_size, 3), np.uint8)
    augment = replace(augment, hyp=augment.hyp.model_copy(update={"scale": augment.hyp.scale * plan.zoom}))

    def make_sample(slot: int) -> np.ndarray:
        rng = _generator(plan.seed, plan.epoch, int(plan.positions[slot]))
        objects = augment(int(plan.indices[slot]), plan.size, images[slot], rng, mosaic=plan.mosaic)
        boxes = xyxy2xywh(objects.boxes) / box_scale(plan.output_size)
        return np.column_stack([np.full(len(boxes), slot), objects.classes, boxes])

    targets = np.concatenate(list(map_samples(make_sample, range(len(images)))), dtype=np.float32)
    return Batch(torch.from_numpy(images), torch.from_numpy(targets), [augment.split.files[i] for i in plan.indices])


class ThreadLoader:
    """Threads make each batch together. On a CPU they work between steps, where they fight the network for no core."""

    def __init__(self, augment: Augmenter, workers: int, *, ahead: bool) -> None:
        self.augment, self.workers, self.ahead = augment, workers, ahead

    def __call__(self, plans: list[BatchPlan]) -> Iterator[Batch]:
        with ThreadPoolExecutor(max(self.workers, 1)) as samples:
            jobs = (partial(make_batch, self.augment, plan, samples.map) for plan in plans)
            with closing(run_ahead(jobs, threads=1, depth=int(self.ahead))) as batches:
                yield from batches


class ProcessLoader:
    """Forked processes make whole batches ahead, and leave the interpreter lock to the thread that drives a GPU."""

    def __init__(self, augment: Augmenter, workers: int, *, pin: bool) -> None:
        self._plans: list[BatchPlan] = []
        self._loader = DataLoader(
            _Batches(augment),
            batch_size=None,
            sampler=self._plans,
            num_workers=workers,
            pin_memory=pin,
            persistent_workers=True,
            multiprocessing_context="fork",
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # or starting the workers would draw from the global one
        )

    def __call__(self, plans: list[BatchPlan]) -> Iterator[Batch]:
        self._plans[:] = plans
        threads = cv2.getNumThreads()
        cv2.setNumThreads(0)  # for the workers to inherit: OpenCV's thread pool does not survive a fork
        batches = iter(self._loader)
        cv2.setNumThreads(threads)
        for batch in batches:
            if isinstance(batch, UserError):
                raise batch
            yield batch


class _Batches(Dataset[Batch | UserError]):
    def __init__(self, augment: Augmenter) -> None:
        self.augment = augment

    def __getitem__(self, plan: BatchPlan) -> Batch | UserError:
        try:
            return make_batch(self.augment, plan)
        except UserError as error:
            return error  # raised here, DataLoader would put the worker's traceback into the message


def _start_worker(_: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    # Schedulers and torchrun signal every process. DataLoader would report a worker that dies of it as a crash.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


def _generator(seed: int, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=place))
