"""What a study keeps of each finished run."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

METRIC_TITLES = {
    "map": "mAP50-95",
    "map50": "mAP50",
    "map75": "mAP75",
    "map75_95": "mAP75-95",
    "map_small": "Small",
    "map_medium": "Medium",
    "map_large": "Large",
    "precision": "Precision",
    "recall": "Recall",
}
# The verdict rests on this one figure. A verdict on whichever of many looks best would often be noise.
VERDICT_METRIC = "map"
PLAIN_VAL = "val with plain NMS"  # a split's name, in a study that scores with another kind
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)


class SplitScores(BaseModel):
    """The last epoch's scores on one split."""

    metrics: dict[str, float]  # by the keys of METRIC_TITLES; without the object sizes that the split lacks
    by_iou: list[float]  # mAP at IoU 0.5, 0.55, ..., 0.95
    by_class: dict[int, float]  # AP50-95 of the classes that have labels


class RunScores(BaseModel):
    format: Literal[1] = 1
    device: Literal["cpu", "cuda", "mps"]
    by_epoch: dict[int, float]  # the verdict's metric after each validated epoch, counted from 1
    splits: dict[str, SplitScores] = {}  # none where the run diverged
    divergence: str | None = None  # what the trainer said of it

    def verdict_score(self, split: str) -> float:
        """A diverged run scores 0. Leaving it out would judge its arm by the lucky seeds alone."""
        return 0.0 if self.divergence else self.splits[split].metrics[VERDICT_METRIC]


ScoreTable = Sequence[Sequence[RunScores]]  # by arm, and then in the order of the seeds


def tabulate_runs(runs: ScoreTable, read: Callable[[RunScores], Any], shape: tuple[int, ...] = ()) -> np.ndarray:
    """(arms, runs, *shape), with NaN after an arm's last run."""
    values = np.full((len(runs), max(map(len, runs)), *shape), np.nan)
    for arm, arm_runs in enumerate(runs):
        for index, run in enumerate(arm_runs):
            values[arm, index] = read(run)
    return values


def verdict_scores(runs: ScoreTable, split: str) -> tuple[np.ndarray, np.ndarray]:
    """(arms, runs) each: the scores that decide, and which runs diverged."""
    diverged = tabulate_runs(runs, lambda run: bool(run.divergence)) == 1
    return tabulate_runs(runs, lambda run: run.verdict_score(split)), diverged
