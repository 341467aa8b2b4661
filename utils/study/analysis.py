"""From the scores of single runs to a study's findings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from utils.study.scores import IOU_THRESHOLDS, METRIC_TITLES, VERDICT_METRIC, VERDICT_SPLIT, RunScores, SplitScores
from utils.study.statistics import Paired, pair
from utils.study.verdict import ArmVerdict, arm_verdicts, headline, method, score_notes

ScoreTable = Sequence[Sequence[RunScores]]  # by arm and seed


@dataclass(frozen=True)
class Context:
    """What was run, in words."""

    title: str
    settings: dict[str, str]
    losses: list[str]  # for each arm, its loss and whatever else sets it apart
    notes: list[str]  # what a reader must know before trusting the verdict
    command: str


@dataclass(frozen=True)
class Findings:
    context: Context
    headline: str
    arms: list[ArmVerdict]  # the baseline first
    method: list[str]  # paragraphs
    scores: dict[str, dict[str, Paired]]  # by split and metric; a metric of a size that the split lacks is left out
    epochs: list[int]  # those that were validated, counted from 1
    by_epoch: Paired  # this and the rest are of the verdict's split
    by_iou: Paired
    classes: list[tuple[str, int]]  # the name and label count of each class that has labels
    by_class: Paired

    @property
    def primary(self) -> Paired:
        return self.scores[VERDICT_SPLIT][VERDICT_METRIC]

    @property
    def seeds(self) -> int:
        return self.primary.values.shape[1]

    @property
    def scale_setters(self) -> list[int]:
        """The arms, past the baseline, to which scales are fitted. Diverged runs' zeros would flatten the others."""
        others = range(1, len(self.arms))
        return [index for index in others if not self.arms[index].diverged_seeds] or list(others)


def analyse(labels: Sequence[str], runs: ScoreTable, classes: Sequence[tuple[str, int]], context: Context) -> Findings:
    """`classes` holds each class's name and its count of labels in the verdict's split."""
    every_run = [run for arm in runs for run in arm]
    finished = next((run for run in every_run if not run.divergence), None)
    scored = {name: list(split.metrics) for name, split in finished.splits.items()} if finished else {}
    scores = {
        split: {metric: _pair_metric(runs, split, metric) for metric in METRIC_TITLES if metric in metrics}
        for split, metrics in (scored or {VERDICT_SPLIT: [VERDICT_METRIC]}).items()
    }
    primary = scores[VERDICT_SPLIT][VERDICT_METRIC]
    arms = arm_verdicts(labels, primary, _diverged(runs))
    epochs = sorted({epoch for run in every_run for epoch in run.by_epoch})
    labelled = [index for index, (_, count) in enumerate(classes) if count]
    return Findings(
        context=replace(context, notes=[*score_notes(primary), *context.notes]),
        headline=headline(arms, seeds=len(runs[0])),
        arms=arms,
        method=method(comparisons=len(arms) - 1),
        scores=scores,
        epochs=epochs,
        by_epoch=pair(np.array([[[run.by_epoch.get(epoch, 0.0) for epoch in epochs] for run in arm] for arm in runs])),
        by_iou=_pair(runs, VERDICT_SPLIT, lambda split: split.by_iou, IOU_THRESHOLDS.shape),
        classes=[classes[index] for index in labelled],
        by_class=_pair(runs, VERDICT_SPLIT, lambda split: [split.by_class[i] for i in labelled], (len(labelled),)),
    )


def _pair_metric(runs: ScoreTable, split: str, metric: str) -> Paired:
    return _pair(runs, split, lambda scores: scores.metrics[metric], ())


def _pair(
    runs: ScoreTable, split: str, read: Callable[[SplitScores], float | list[float]], shape: tuple[int, ...]
) -> Paired:
    """A diverged run scores 0. Leaving it out would judge its arm by the lucky seeds alone."""
    zero = np.zeros(shape)
    values = np.array([[zero if run.divergence else read(run.splits[split]) for run in arm] for arm in runs])
    return pair(values, _diverged(runs))


def _diverged(runs: ScoreTable) -> np.ndarray:
    return np.array([[bool(run.divergence) for run in arm] for arm in runs])
