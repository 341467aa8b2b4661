"""Paired t intervals, Bonferroni-corrected for the number of arms, and the seeds that a difference needs.

Dunnett's intervals are narrower because they pool the variance of all arms. But arms do not share one: a loss near
the baseline follows it closely, while another strays, and the pooled figure then declares that one a winner too often.
So each difference is judged by its own spread.
"""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from scipy import stats

ERROR_RATE = 0.05  # of any false verdict in a study
POWER = 0.8
MAX_SEEDS_NEEDED = 100
SPREAD_CONFIDENCE = 0.7  # seeds are planned for this upper bound of the spread, which few seeds mostly understate
_NO_SPREAD = 1e-9  # differences that agree as closely as this differ by rounding alone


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


def pair(values: np.ndarray, diverged: np.ndarray | None = None) -> Paired:
    """Compare each arm with the first. `values` is (arms, seeds, ...), and `diverged` marks the runs scored as 0.

    Differences that mix scores with such zeros are far from normal, and get no interval.
    """
    arms, seeds = values.shape[:2]
    differences = values - values[0]
    difference_spread = _spread(differences)
    margin = _critical_t(seeds, arms - 1) * difference_spread / np.sqrt(seeds)
    if diverged is not None:
        margin[(diverged | diverged[0]).any(axis=1)] = np.nan
    return Paired(
        values=values,
        differences=differences,
        mean=values.mean(axis=1),
        spread=_spread(values),
        difference=differences.mean(axis=1),
        difference_spread=difference_spread,
        margin=np.where(difference_spread > _NO_SPREAD, margin, np.nan),  # a width of zero would claim certainty
    )


def judge(scores: Paired, arm: int, diverged: bool) -> Outcome:
    """What the interval of one arm shows. `diverged` says whether any of its runs did."""
    if arm == 0:
        return Outcome.BASELINE
    if diverged:
        return Outcome.DIVERGED
    if np.isnan(scores.margin[arm]):
        return Outcome.NO_VERDICT
    if scores.high[arm] < 0:
        return Outcome.WORSE
    return Outcome.BETTER if scores.low[arm] > 0 else Outcome.INDISTINGUISHABLE


def seeds_needed(scores: Paired, arm: int) -> int | None:
    """The fewest seeds, more than there are, that would show the observed difference with probability POWER.

    None where MAX_SEEDS_NEEDED are too few.
    """
    arms, seeds = scores.values.shape
    spread = scores.difference_spread[arm] * np.sqrt((seeds - 1) / stats.chi2.isf(SPREAD_CONFIDENCE, seeds - 1))
    return seeds_for_effect(abs(scores.difference[arm]) / spread, arms - 1, at_least=seeds + 1)


def seeds_for_effect(effect: float, comparisons: int, at_least: int = 2) -> int | None:
    """`effect` is the true difference in standard deviations of the paired differences."""
    counts = np.arange(at_least, MAX_SEEDS_NEEDED + 1)
    power = stats.nct.sf(_critical_t(counts, comparisons), counts - 1, effect * np.sqrt(counts))
    enough = counts[power >= POWER]
    return int(enough[0]) if len(enough) else None


def _critical_t(seeds: int | np.ndarray, comparisons: int) -> np.ndarray:
    """NaN for one seed."""
    return stats.t.isf(ERROR_RATE / 2 / comparisons, seeds - 1)


def _spread(values: np.ndarray) -> np.ndarray:
    return values.std(axis=1, ddof=1) if values.shape[1] > 1 else np.full_like(values[:, 0], np.nan)
