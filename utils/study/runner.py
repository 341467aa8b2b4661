"""Bringing one run of a study to its end with the ordinary trainer, and scoring it."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Self

import numpy as np
import torch

from utils.checkpoints.loading import build_model, load_checkpoint
from utils.console import silence
from utils.errors import OutOfMemory, UserError
from utils.evaluation.scoring import Metrics, counting_limit, score
from utils.evaluation.validation import DETECT_NMS, VAL_NMS, Validation, Validator
from utils.inference.runtime import NetworkRuntime
from utils.options.inference import NmsKind
from utils.options.train import TrainOptions
from utils.study.conditions import model_digests
from utils.study.folder import StudyRun
from utils.study.folds import fold_dataset
from utils.study.probes import probe_loss, same
from utils.study.scores import IOU_THRESHOLDS, METRIC_TITLES, PLAIN_VAL, RunScores, SplitScores
from utils.training.data import TrainingData
from utils.training.loop import Diverged
from utils.training.resume import CHANGEABLE
from utils.training.workflow import train


@dataclass
class Runner:
    """Holds what the runs of one process share. With `folds`, the train split of `data` has the images of them all."""

    data: TrainingData
    nms: NmsKind
    split: str  # that decides: val or val+test
    folds: np.ndarray | None = None  # (images,) each one's fold
    workers: int | None = None  # the most that load images, where several runs share the cores
    _latest: dict[tuple[int | None, int], TrainingData] = field(default_factory=dict)

    def finish(self, run: StudyRun, device: torch.device, on_epoch: Callable[[], None] | None = None) -> None:
        """Start or continue `run`, and write its scores."""
        arm = run.arm
        for name, digest in model_digests(arm.options).items():
            if digest != arm.digests[name]:
                raise UserError(f"{name.capitalize()} changed while the study ran. Restore the file to continue")
        if not same(probe_loss(arm.hyp), arm.probe):
            raise UserError(f"The loss of {arm.label} has other code in a worker than in the study. Make them the same")
        data, splits, divergence = self.data_of(run), {}, None
        with silence():
            try:
                options, report = self._train_options(run, device), (lambda _: on_epoch()) if on_epoch else None
                result = train(options, data, report, arm.hyp, map_only=True)
                splits, history = self._score(run, data, device), result.history
                if self.nms != VAL_NMS.kind:
                    splits[PLAIN_VAL] = _split_scores(result.last, leave_out=("precision", "recall"))
            except Diverged as error:
                divergence, history = str(error), error.history
            except (OutOfMemory, torch.OutOfMemoryError):
                raise OutOfMemory("The GPU ran out of memory. Lower --batch-size") from None
        scores = {"device": device.type, "by_epoch": history.maps, "splits": splits, "divergence": divergence}
        run.write_scores(RunScores.model_validate(scores))
        if device.type == "cuda":
            gc.collect()  # a finished run may linger in reference cycles, and other processes need its memory
            torch.cuda.empty_cache()

    def data_of(self, run: StudyRun) -> TrainingData:
        """Only one fold and size stays decoded, so memory does not grow with their number."""
        if (key := (run.fold, run.arm.options.imgsz)) not in self._latest:
            dataset = self.data.dataset
            if self.folds is not None:
                dataset = fold_dataset(dataset, self.folds == run.fold)
            self._latest = {key: replace(self.data, dataset=dataset, _stores={})}
        return self._latest[key]

    @contextmanager
    def shared(self, first: StudyRun) -> Iterator[Self]:
        """A copy for other processes of this machine, which share the decoded images through files."""
        with self.data_of(first).shared(first.arm.options.imgsz) as data:
            yield replace(self, data=replace(data, dataset=self.data.dataset), _latest={})

    def _train_options(self, run: StudyRun, device: torch.device) -> TrainOptions:
        values = run.arm.options.model_dump(exclude={"set", "label_smoothing"})
        values |= {"hyp": run.files.hyp, "seed": run.seed, "patience": 0, "device": str(device)}
        values |= {"project": run.folder.parent, "name": run.folder.name, "exist_ok": True}
        values |= {"workers": min(values["workers"], self.workers or values["workers"])}
        if run.files.last.exists():
            # The study has checked what the others mean. The trainer would compare how they are spelled.
            values = {name: values[name] for name in CHANGEABLE if name in values} | {"resume": run.folder}
        return TrainOptions.from_keywords(values)

    def _score(self, run: StudyRun, data: TrainingData, device: torch.device) -> dict[str, SplitScores]:
        """The last epoch on each split, as `val.py --nms` scores it."""
        options, dataset = run.arm.options, data.dataset
        runtime = NetworkRuntime(build_model(load_checkpoint(run.files.last)), device)
        found: dict[str, Validation] = {}
        for name in (name for name in ("val", "test") if name in dataset.splits):
            validator = Validator(
                dataset.splits[name],
                dataset.names,
                imgsz=options.imgsz,
                batch_size=options.batch_size,
                settings=replace(VAL_NMS, kind=self.nms),
                workers=options.workers,
                tile=options.tile or 0,
            )
            found[name] = validator.as_detected(runtime, validator(runtime), replace(DETECT_NMS, kind=self.nms))
        metrics = {name: validation.metrics for name, validation in found.items()}
        if self.split not in metrics:
            metrics[self.split] = _pooled_metrics(data, found["val"], found["test"])
        return {name: _split_scores(figures) for name, figures in metrics.items()}


def _pooled_metrics(data: TrainingData, val: Validation, test: Validation) -> Metrics:
    """Of val and test as one split."""
    assert val.delivered is not None
    assert test.delivered is not None
    splits, names = data.dataset.splits, data.dataset.names
    both = splits["val"].joined(splits["test"])
    sound = both.indices_without(splits["val"].damage.faults | splits["test"].damage.faults)
    split = both.select(sound)
    detections, delivered = (
        [rows[index] for index in sound]
        for rows in ([*val.detections, *test.detections], [*val.delivered, *test.delivered])
    )
    for_ap = score(split, detections, names, conf=VAL_NMS.conf)
    limit = max(counting_limit(split), *map(len, [*val.delivered, *test.delivered]))
    return score(split, delivered, names, limit, conf=VAL_NMS.conf, ap_from=for_ap)


def _split_scores(metrics: Metrics, leave_out: tuple[str, ...] = ()) -> SplitScores:
    strict = [ap for threshold, ap in zip(IOU_THRESHOLDS, metrics.map_by_iou, strict=True) if threshold >= 0.75]
    figures = metrics.as_dict() | {"map75_95": fmean(strict)}
    return SplitScores(
        metrics={name: figures[name] for name in METRIC_TITLES if figures[name] is not None and name not in leave_out},
        by_iou=metrics.map_by_iou,
        by_class={index: row.map for index, row in enumerate(metrics.per_class) if row.map is not None},
    )
