"""Bringing one run of a study to its end with the ordinary trainer, and scoring it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import torch

from utils.checkpoints.loading import build_model, load_checkpoint
from utils.console import silence
from utils.errors import UserError
from utils.evaluation.scoring import Metrics
from utils.evaluation.validation import Validator
from utils.inference.runtime import NetworkRuntime
from utils.options.train import RunSettings, TrainOptions
from utils.study.conditions import Conditions, model_digests
from utils.study.folder import StudyRun
from utils.study.scores import IOU_THRESHOLDS, METRIC_TITLES, VERDICT_METRIC, RunScores, SplitScores
from utils.training.data import TrainingData
from utils.training.history import METRICS, History
from utils.training.loop import Diverged
from utils.training.workflow import train


@dataclass
class Runner:
    """Holds what the runs of one process share."""

    options: RunSettings
    data: TrainingData
    conditions: Conditions

    def finish(self, run: StudyRun, device: torch.device, on_epoch: Callable[[int], None]) -> None:
        """Start or continue `run`, and write its scores."""
        for name, digest in model_digests(self.options).items():
            if digest != self.conditions.contents[name]:
                raise UserError(f"{name.capitalize()} changed while the study ran. Restore the file to continue")
        splits, divergence = {}, None
        with silence():
            try:
                result = train(
                    self._train_options(run, device), self.data, on_epoch, run.hyp, map_only=self.options.noplots
                )
                splits["val"], history = _split_scores(result.last), result.history
            except Diverged as error:
                divergence, history = str(error), error.history
            if not divergence and "test" in self.data.dataset.splits:
                runtime = NetworkRuntime(build_model(load_checkpoint(run.files.last)), device)
                splits["test"] = _split_scores(self._test_validator(runtime).metrics)
        run.write_scores(RunScores(device=device.type, by_epoch=_curve(history), splits=splits, divergence=divergence))

    def _train_options(self, run: StudyRun, device: torch.device) -> TrainOptions:
        values = self.options.model_dump(include=set(RunSettings.model_fields) - {"set", "label_smoothing"})
        values |= {"hyp": run.files.hyp, "seed": run.seed, "patience": 0, "device": str(device)}
        values |= {"project": run.folder.parent, "name": run.folder.name, "exist_ok": True}
        if run.files.last.exists():
            # The study has checked what these mean. The trainer would compare how they are spelled.
            values = {
                name: value for name, value in values.items() if name not in ("weights", "cfg", "hyp", "skip_bad")
            }
            values["resume"] = run.folder
        return TrainOptions.from_keywords(values)

    @cached_property
    def _test_validator(self) -> Validator:
        options, dataset = self.options, self.data.dataset
        return Validator(
            dataset.splits["test"],
            dataset.names,
            imgsz=options.imgsz,
            batch_size=options.batch_size,
            workers=options.workers,
            tile=options.tile or 0,
        )


def _split_scores(metrics: Metrics) -> SplitScores:
    strict = [ap for threshold, ap in zip(IOU_THRESHOLDS, metrics.map_by_iou, strict=True) if threshold >= 0.75]
    figures = metrics.as_dict() | {"map75_95": fmean(strict)}
    return SplitScores(
        metrics={name: figures[name] for name in METRIC_TITLES if figures[name] is not None},
        by_iou=metrics.map_by_iou,
        by_class={index: row.map for index, row in enumerate(metrics.per_class) if row.map is not None},
    )


def _curve(history: History) -> dict[int, float]:
    column = f"metrics/{METRICS[VERDICT_METRIC]}"
    return {epoch: row[column] for epoch, row in enumerate(history.rows, 1) if column in row}
