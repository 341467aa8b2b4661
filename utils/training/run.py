"""One run from its first unfinished epoch to its final report."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from models.yolo import Model
from utils.checkpoints.format import Checkpoint, save_checkpoint
from utils.checkpoints.loading import build_model, load_checkpoint
from utils.console import say, warn
from utils.datasets.split import Split
from utils.errors import UserError
from utils.evaluation.outputs import print_table, save_validation
from utils.evaluation.scoring import Metrics
from utils.evaluation.validation import Validation, Validator
from utils.hyp import Hyp
from utils.inference.runtime import NetworkRuntime
from utils.loading.augment import Augmenter
from utils.loading.batches import Batch, BatchPlan, Planner, ProcessLoader, ThreadLoader, weigh_images
from utils.options.train import TrainOptions
from utils.reports.painter import Painter
from utils.reports.training_plots import plot_results
from utils.training.data import TrainingData
from utils.training.folder import RunFolder, ema_checkpoint
from utils.training.history import HEADER, History
from utils.training.loop import Learner, train_epoch
from utils.training.optimizer import Schedule
from utils.training.ranks import Ranks, ranks_here


@dataclass(frozen=True)
class TrainingResult:
    folder: Path
    last: Metrics
    best: Metrics
    history: History


class Run:
    """`split` is the training split as the model is to see it, with any label noise."""

    def __init__(
        self, options: TrainOptions, hyp: Hyp, model: Model, data: TrainingData, split: Split, ranks: Ranks
    ) -> None:
        self.options, self.hyp, self.data, self.split, self.ranks = options, hyp, data, split, ranks
        self.history = History()
        self.learner = Learner(model, hyp, options, ranks)
        self.planner = Planner(
            *(split, options.imgsz, int(model.stride.max()), options.batch_size, options.seed),
            *(options.rect, options.multi_scale, ranks.rank, ranks.world),
        )
        self.schedule = Schedule(hyp, options.epochs, len(self.planner.plan(0)), options.batch_size, options.cos_lr)
        self.load = _loader(Augmenter(split, data.images(options.imgsz), hyp), options, ranks)
        self.validator = Validator(
            data.dataset.splits["val"],
            data.dataset.names,
            imgsz=options.imgsz,
            batch_size=2 * options.batch_size // ranks.world,
            workers=options.workers,
            keep_images=data.keeps_in_memory(options.imgsz),
            shard=(ranks.rank, ranks.world),
        )
        self._latest: Validation | None = None
        self._best: Validation | None = None
        self._unsaved_best: Checkpoint | None = None

    @property
    def finished(self) -> bool:
        return len(self.history.rows) >= self.options.epochs or self.history.is_stale(self.options.patience)

    def restore(self, state: dict[str, Any]) -> None:
        if state["data"] != self.data.fingerprint:
            raise UserError(
                f"The classes, images or labels of {self.data.dataset.description} have changed since this run began. "
                "To train on the new data, start a new run with its last.pt as --weights"
            )
        self.history = History(**state["history"])
        if (done := len(self.history.rows)) > self.options.epochs:
            raise UserError(f"--epochs {self.options.epochs} is fewer than the {done} that this run has finished")
        self.learner.load_state_dict(state["learner"])

    def epochs(self, folder: RunFolder, painter: Painter | None) -> Iterator[dict[str, float]]:
        """Train to the end, yielding each epoch's row of results once it is saved."""
        if self.history.best_epoch >= 0 and not self.ranks.broadcast(folder.best.exists):
            self._replace_lost_best(folder)
        if not self.finished:
            say(HEADER)
        while not self.finished:
            epoch = len(self.history.rows)
            # The stock blocks draw no random numbers, but a user's may.
            torch.manual_seed(hash((self.options.seed, epoch, self.ranks.rank)))
            batches = self.load(self._plan(epoch))
            if painter:
                batches = folder.draw_batches(
                    painter, batches, self.data.dataset.names, epoch * self.schedule.steps_per_epoch
                )
            summary = train_epoch(self.learner, batches, self.schedule, epoch)

            weights = ema_checkpoint(self.learner.average.model, self.hyp, self.options)
            self._latest = self._validate(weights) if self._validates(epoch) else None
            self.history.add(summary, self._latest)
            if self.history.latest_is_best:
                self._best, self._unsaved_best = self._latest, weights
            if self.ranks.is_first:
                self._save(folder, weights)
            say(self.history.latest_line(self.options.epochs))
            yield self.history.rows[-1]

    def report(self, folder: RunFolder, painter: Painter | None) -> TrainingResult:
        """The epochs' own validations serve; only a resumed run has to repeat one."""
        latest = self._latest or self._validate(ema_checkpoint(self.learner.average.model, self.hyp, self.options))
        if self.history.latest_is_best or self.history.best_epoch < 0:
            best = latest
        else:
            best = self._best or self._validate(self.ranks.broadcast(lambda: load_checkpoint(str(folder.best))))
        if self.ranks.is_first:
            self.history.write_csv(folder.results)
            if painter:
                painter.draw(plot_results, folder.results, folder.path / "results.png")
            save_validation(folder.path, self.validator, best, painter)
        if len(self.history.rows) < self.options.epochs:
            say(f"\nStopped early: nothing better in {self.options.patience} epochs. Change that with --patience")
        say(f"\n{folder.best}, from epoch {self.history.best_epoch}:")
        print_table(best.metrics, per_class=True)
        return TrainingResult(folder.path, latest.metrics, best.metrics, self.history)

    def _replace_lost_best(self, folder: RunFolder) -> None:
        """People often carry only last.pt to the machine on which they resume."""
        warn(f"{folder.best} is missing, so the best epoch is sought from the latest on")
        weights = ema_checkpoint(self.learner.average.model, self.hyp, self.options)
        self._latest = self._best = self._validate(weights)
        self.history.best_epoch = len(self.history.rows) - 1
        self.history.rows[-1]["fitness"] = float(self._best.metrics.fitness)
        self._unsaved_best = weights
        if self.ranks.is_first:
            self._save(folder, weights)

    def _plan(self, epoch: int) -> list[BatchPlan]:
        weights = None
        if self.options.image_weights:
            weights = weigh_images(self.split, np.array(self.history.class_maps or [0] * len(self.data.dataset.names)))
        mosaic = epoch < self.options.epochs - self.options.close_mosaic
        return self.planner.plan(epoch, mosaic=mosaic, image_weights=weights)

    def _validates(self, epoch: int) -> bool:
        is_due = not self.options.noval and (epoch + 1) % self.options.val_period == 0
        return is_due or epoch + 1 == self.options.epochs

    def _validate(self, weights: Checkpoint) -> Validation:
        return self.validator(NetworkRuntime(build_model(weights), self.ranks.device), self.learner.loss.eval())

    def _save(self, folder: RunFolder, weights: Checkpoint) -> None:
        """last.pt commits an epoch: what comes before it is made again after a kill, and results.csv comes from it."""
        options, epoch = self.options, len(self.history.rows) - 1
        if options.save_period > 0 and epoch > 0 and epoch % options.save_period == 0:
            save_checkpoint(weights, folder.last.with_name(f"epoch{epoch}.pt"))
        if self.finished or not options.nosave:
            if self._unsaved_best:
                save_checkpoint(self._unsaved_best, folder.best)
                self._unsaved_best = None
            state = {
                "options": options.as_dict(),
                "data": self.data.fingerprint,
                "history": vars(self.history),
                "learner": self.learner.state_dict(),
            }
            save_checkpoint(replace(weights, training=state), folder.last)
            folder.superseded.unlink(missing_ok=True)
        self.history.write_csv(folder.results)


def _loader(augment: Augmenter, options: TrainOptions, ranks: Ranks) -> Callable[[list[BatchPlan]], Iterator[Batch]]:
    workers = min(options.workers, max((os.cpu_count() or 1) // ranks_here(), 1))
    if ranks.device.type == "cuda" and workers and sys.platform == "linux":
        batch_bytes = options.batch_size * 3 * (options.imgsz * (1.5 if options.multi_scale else 1)) ** 2
        # Each process has up to three batches in shared memory, of which Docker by default gives only 64 MB.
        if shutil.disk_usage("/dev/shm").free > 3 * workers * batch_bytes:
            return ProcessLoader(augment, workers, pin=True)
    return ThreadLoader(augment, workers, ahead=ranks.device.type != "cpu" and workers > 0)
