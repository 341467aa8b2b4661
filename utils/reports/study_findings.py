"""What a study found, as the plain data from which its tables, plots and page are made."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

METRIC_TITLES = {
    "map": "mAP50-95",
    "map50": "mAP50",
    "map75": "mAP75",
    "map75_95": "mAP75-95",
    "map_small": "Small",
    "map_medium": "Medium",
    "map_large": "Large",
}
# The verdict rests on this one figure. A verdict on whichever of fourteen looks best would often be noise.
VERDICT_SPLIT, VERDICT_METRIC = "val", "map"
VERDICT_TITLE = f"{METRIC_TITLES[VERDICT_METRIC]} on {VERDICT_SPLIT}"
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
POINTS = 100  # people read scores in points, from 0 to 100; files hold fractions


class Outcome(StrEnum):
    BASELINE = "baseline"
    BETTER = "better"
    WORSE = "worse"
    INDISTINGUISHABLE = "indistinguishable"
    DIVERGED = "diverged"
    NO_VERDICT = "no verdict"


@dataclass(frozen=True)
class Paired:
    """A score of every run, paired by seed with that of the first arm. NaN marks what cannot be known."""

    values: np.ndarray  # (arms, seeds, ...)
    differences: np.ndarray  # (arms, seeds, ...) from the baseline's run of the same seed
    mean: np.ndarray  # (arms, ...), as are the rest
    spread: np.ndarray  # standard deviation over seeds
    difference: np.ndarray  # the mean of `differences`
    difference_spread: np.ndarray
    margin: np.ndarray  # half the width of the interval around `difference`

    @property
    def low(self) -> np.ndarray:
        return self.difference - self.margin

    @property
    def high(self) -> np.ndarray:
        return self.difference + self.margin


@dataclass(frozen=True)
class ArmVerdict:
    label: str
    outcome: Outcome
    diverged_seeds: list[int]
    seeds_needed: int | None  # in all, for an indistinguishable arm; None otherwise, and past the cap
    sentence: str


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
