"""From the scores of single runs to a study's findings."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from utils.reports.study_findings import (
    IOU_THRESHOLDS,
    METRIC_TITLES,
    VERDICT_METRIC,
    VERDICT_SPLIT,
    Context,
    Findings,
    Paired,
)
from utils.study.scores import RunScores, SplitScores
from utils.study.statistics import pair
from utils.study.verdict import arm_verdicts, headline, method, score_notes

Grid = Sequence[Sequence[RunScores]]  # by arm and seed


def analyse(labels: Sequence[str], runs: Grid, classes: Sequence[tuple[str, int]], context: Context) -> Findings:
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


def _pair_metric(runs: Grid, split: str, metric: str) -> Paired:
    return _pair(runs, split, lambda scores: scores.metrics[metric], ())


def _pair(runs: Grid, split: str, read: Callable[[SplitScores], float | list[float]], shape: tuple[int, ...]) -> Paired:
    """A diverged run scores 0. Leaving it out would judge its arm by the lucky seeds alone."""
    zero = np.zeros(shape)
    values = np.array([[zero if run.divergence else read(run.splits[split]) for run in arm] for arm in runs])
    return pair(values, _diverged(runs))


def _diverged(runs: Grid) -> np.ndarray:
    return np.array([[bool(run.divergence) for run in arm] for arm in runs])
