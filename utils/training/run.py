"""One run from its first unfinished epoch to its final report."""

import copy
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from models.yolo import Model
from utils.checkpoints.classes import match_classes
from utils.checkpoints.format import Checkpoint
from utils.checkpoints.loading import load_checkpoint
from utils.console import say, warn
from utils.datasets.split import OVERLAP_NOTE
from utils.errors import UserError
from utils.evaluation.outputs import print_diagnosis, print_notes, print_table, save_validation
from utils.evaluation.scoring import Metrics
from utils.evaluation.validation import Validation, Validator
from utils.inference.classes import ClassMap
from utils.inference.runtime import NetworkRuntime
from utils.loading.augment import Augmenter
from utils.loading.batches import Batch, BatchPlan, Planner, ProcessLoader, ThreadLoader, weigh_images
from utils.options.train import TrainOptions
from utils.reports.painter import Painter
from utils.reports.training_plots import plot_results
from utils.training.data import TrainingData
from utils.training.folder import RunFolder, ema_checkpoint, optional_file
from utils.training.history import HEADER, History
from utils.training.loop import Diverged, Learner, train_epoch
from utils.training.notices import closing_notices
from utils.training.ranks import Ranks, ranks_here
from utils.wording import counted

MAX_VAL_BATCH = 32  # more gains no speed, and an automatic batch leaves no memory for it


class _Validated(NamedTuple):
    weights: Checkpoint
    validation: Validation


@dataclass(frozen=True)
class TrainingResult:
    folder: Path
    last: Metrics
    best: Metrics
    history: History


class Run:
    def __init__(self, learner: Learner, planner: Planner, data: TrainingData) -> None:
        self.learner, self.planner, self.data, self.recipe, self.ranks = (
            learner,
            planner,
            data,
            learner.recipe,
            learner.ranks,
        )
        options = self.options = self.recipe.options
        self.hyp, self.split, self.history = self.recipe.hyp, self.recipe.split, History()
        self.load = _loader(Augmenter(self.split, data.images(options.imgsz), self.hyp), options, self.ranks)
        self.validator = Validator(
            data.dataset.splits["val"],
            data.dataset.names,
            imgsz=options.imgsz,
            batch_size=min(2 * options.batch_size // self.ranks.world, MAX_VAL_BATCH),
            workers=options.workers,
            keep_images=data.keeps_in_memory(options.imgsz),
            tile=options.tile or 0,
            shard=(self.ranks.rank, self.ranks.world),
        )
        self._runtime: NetworkRuntime | None = None
        self._latest: _Validated | None = None
        self._best: _Validated | None = None
        self._unsaved: dict[Path, Checkpoint] = {}

    @property
    def finished(self) -> bool:
        return len(self.history.rows) >= self.options.epochs or self.history.is_stale(self.recipe.patience)

    def restore(self, state: dict[str, Any]) -> None:
        self.history = History(**state["history"])
        if (done := len(self.history.rows)) > self.options.epochs:
            raise UserError(f"--epochs {self.options.epochs} is fewer than the {done} that this run has finished")
        self.learner.load_state_dict(state["learner"])

    def score_start(self, start: Model) -> None:
        """Validate the starting weights as they are in their file, if they have all the classes by name."""
        names = self.data.dataset.names
        if len(numbers := match_classes(start.names, names)) == len(names):
            validator = copy.copy(self.validator)
            validator.classes = ClassMap(names, [numbers.get(index) for index in range(len(start.names))])
            self.history.start_map = float(validator(NetworkRuntime(start, self.ranks.device)).metrics.map)
            say(f"The starting weights have mAP50-95 {self.history.start_map:.4f} on val")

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
                    painter, batches, self.data.dataset.names, epoch * self.recipe.steps_per_epoch
                )
            try:
                summary = train_epoch(self.learner, batches, epoch)
            except Diverged as error:
                error.history = self.history
                raise

            weights = self._ema_checkpoint()
            self._latest = self._validate(weights) if self._validates(epoch) else None
            self.history.add(summary, self._latest.validation if self._latest else None)
            if self.history.latest_is_best:
                self._best, self._unsaved[folder.best] = self._latest, weights
            if self.ranks.is_first:
                self._save(folder, weights)
            say(self.history.latest_line(self.options.epochs))
            yield self.history.rows[-1]

    def report(self, folder: RunFolder, painter: Painter | None, *, map_only: bool) -> TrainingResult:
        """The epochs' own validations serve; only a resumed run has to repeat one."""
        latest = self._latest or self._validate(self._ema_checkpoint())
        if self.history.latest_is_best or self.history.best_epoch < 0:
            weights, best = latest
        else:
            weights, best = self._best or self._validate(self.ranks.broadcast(lambda: load_checkpoint(folder.best)))
        diagnosis = None
        if not map_only:
            best = self.validator.as_detected(self._runtime_with(weights), best)
        if self.ranks.is_first:
            with optional_file():
                self.history.write_csv(folder.results)
            if painter:
                note = OVERLAP_NOTE if self.validator.split.overlaps_train else ""
                painter.draw(plot_results, self.history.rows, note, folder.path / "results.png")
            with optional_file():
                diagnosis = save_validation(folder.path, self.validator, best, painter)
        if len(self.history.rows) < self.options.epochs:
            waited = counted(self.recipe.patience, "epoch")
            say(f"\nStopped early: nothing better in {waited}. Change that with --patience")
        say(f"\n{folder.best}, from epoch {self.history.best_epoch + 1}:")
        print_table(best.metrics, per_class=True)
        print_notes(self.validator, best)
        if diagnosis:
            print_diagnosis(diagnosis, per_class=False)
        for notice in closing_notices(self.history, self.recipe):
            say(f"Note: {notice}")
        return TrainingResult(folder.path, latest.validation.metrics, best.metrics, self.history)

    def _replace_lost_best(self, folder: RunFolder) -> None:
        """People often carry only last.pt to the machine on which they resume."""
        warn(f"{folder.best} is missing, so the best epoch is chosen from the latest one and those that follow")
        weights, validation = self._latest = self._best = self._validate(self._ema_checkpoint())
        self.history.best_epoch = len(self.history.rows) - 1
        self.history.rows[-1]["fitness"] = float(validation.metrics.fitness)
        self._unsaved[folder.best] = weights
        if self.ranks.is_first:
            self._save(folder, weights)

    def _plan(self, epoch: int) -> list[BatchPlan]:
        weights = None
        if self.options.image_weights:
            weights = weigh_images(self.split, np.array(self.history.class_maps or [0] * len(self.data.dataset.names)))
        mosaic = epoch < self.options.epochs - self.recipe.closing_epochs
        zoom = 1 if mosaic else self.recipe.closing_zoom
        return self.planner.plan(epoch, mosaic=mosaic, zoom=zoom, image_weights=weights)

    def _validates(self, epoch: int) -> bool:
        is_due = not self.options.noval and (epoch + 1) % self.options.val_period == 0
        return is_due or epoch + 1 == self.options.epochs

    def _ema_checkpoint(self) -> Checkpoint:
        return ema_checkpoint(self.learner.average.model, self.hyp, self.options, self.data.dataset.splits["train"])

    def _runtime_with(self, checkpoint: Checkpoint) -> NetworkRuntime:
        self._runtime = self._runtime or NetworkRuntime(self.learner.average.model, self.ranks.device)
        self._runtime.load_weights(checkpoint.weights)
        return self._runtime

    def _validate(self, weights: Checkpoint) -> _Validated:
        return _Validated(weights, self.validator(self._runtime_with(weights), self.learner.loss.eval()))

    def _save(self, folder: RunFolder, weights: Checkpoint) -> None:
        """last.pt commits an epoch: what comes before it is made again after a kill, and results.csv comes from it."""
        options, epoch = self.options, len(self.history.rows) - 1
        if options.save_period > 0 and epoch > 0 and epoch % options.save_period == 0:
            self._unsaved[folder.last.with_name(f"epoch{epoch}.pt")] = weights
        if self.finished or not options.nosave:
            state = self.data.state | {
                "options": options.as_dict(),
                "history": vars(self.history),
                "learner": self.learner.state_dict(),
                "new_parameters": self.learner.new_parameters,
                "frozen_parameters": [
                    key for key, one in self.learner.model.named_parameters() if not one.requires_grad
                ],
            }
            due = self._unsaved | {folder.last: replace(weights, training=state)}
        else:
            due = {path: checkpoint for path, checkpoint in self._unsaved.items() if path != folder.best}
        for path in folder.save_checkpoints(due, is_final=self.finished):
            self._unsaved.pop(path, None)
        with optional_file():
            self.history.write_csv(folder.results)


def _loader(augment: Augmenter, options: TrainOptions, ranks: Ranks) -> Callable[[list[BatchPlan]], Iterator[Batch]]:
    workers = min(options.workers, max((os.cpu_count() or 1) // ranks_here(), 1))
    if ranks.device.type == "cuda" and workers and sys.platform == "linux":
        batch_bytes = options.batch_size * 3 * (options.imgsz * (1.5 if options.multi_scale else 1)) ** 2
        # Each process has up to three batches in shared memory, of which Docker by default gives only 64 MB.
        if shutil.disk_usage("/dev/shm").free > 3 * workers * batch_bytes:
            return ProcessLoader(augment, workers, pin=True)
    return ThreadLoader(augment, workers, ahead=ranks.device.type != "cpu" and workers > 0)
