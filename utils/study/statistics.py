"""Intervals for weighted sums of the arms' means, such as an arm minus the baseline.

Arms do not share one variance: a loss near the baseline is steady, while a new block may stray. So nothing is pooled,
and each interval rests on the spreads of its own arms (Welch, with Satterthwaite's degrees of freedom).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special, stats

ERROR_RATE = 0.05  # that any interval of a family misses
PAIRING_P = 0.002  # seeds pair the runs only on strong evidence, as choosing the narrower interval would flatter it
POWER = 0.8
MAX_SEEDS_NEEDED = 100
SPREAD_CONFIDENCE = 0.7  # seeds are planned for this upper bound of the spread, which few seeds mostly understate
_MIXTURE_VARIANCE = 2  # of the sequential boundary's prior, in variances of one seed: tightest at 3 to 12 seeds
_NO_SPREAD = 1e-9  # differences that agree as closely as this differ by rounding alone


@dataclass(frozen=True)
class Sampling:
    """How the runs were drawn. It decides the method of every interval in a study."""

    counts: np.ndarray  # (arms,) of runs. An arm that was dropped has fewer
    diverged: np.ndarray  # (arms,) whether any of its runs did
    paired: bool = False  # whether runs of one seed are compared with each other
    folds: int = 0  # run i was scored on fold i % folds
    sequential: bool = False  # whether the scores decided how many runs were made

    @classmethod
    def of(cls, values: np.ndarray, diverged: np.ndarray, folds: int = 0, sequential: bool = False) -> Self:
        """From the (arms, runs) scores that decide, with NaN after an arm's last run."""
        counts = np.isfinite(values).sum(1)
        whole = values[(counts == counts.max()) & ~diverged, : counts.max()]
        return cls(counts, diverged, bool(folds) or seeds_matter(whole), folds, sequential)


@dataclass(frozen=True)
class Estimate:
    """Each field is (sums, ...). NaN marks what cannot be known."""

    value: np.ndarray
    margin: np.ndarray  # half the width of the interval. It is 0 where the runs have no spread at all
    spread: np.ndarray  # the standard deviation of the sum for one seed
    degrees: np.ndarray  # Satterthwaite's degrees of freedom, for each seed past the first

    @property
    def low(self) -> np.ndarray:
        return self.value - self._known_margin

    @property
    def high(self) -> np.ndarray:
        return self.value + self._known_margin

    @property
    def _known_margin(self) -> np.ndarray:
        return np.where(self.margin > 0, self.margin, np.nan)  # a width of zero would claim certainty


@dataclass(frozen=True)
class Comparison:
    """One score of every run, and each arm's difference from the first."""

    values: np.ndarray  # (arms, runs, ...), with NaN after an arm's last run
    mean: np.ndarray  # (arms, ...), as are the rest
    spread: np.ndarray  # standard deviation over runs
    estimate: Estimate

    @property
    def difference(self) -> np.ndarray:
        return self.estimate.value

    @property
    def low(self) -> np.ndarray:
        return self.estimate.low

    @property
    def high(self) -> np.ndarray:
        return self.estimate.high


def compare_arms(values: np.ndarray, sampling: Sampling) -> Comparison:
    """`values` is (arms, runs, ...). The intervals of all arms hold together."""
    arms = len(values)
    own = [values[arm, :count] for arm, count in enumerate(sampling.counts)]
    differences = estimate(values, np.eye(arms) - np.eye(arms)[0], sampling, ERROR_RATE / (arms - 1))
    means, spreads = np.array([runs.mean(0) for runs in own]), np.sqrt([_variance(runs, 0) for runs in own])
    return Comparison(values, means, spreads, differences)


def estimate(values: np.ndarray, weights: np.ndarray, sampling: Sampling, error_rate: float) -> Estimate:
    """Of each row of the (sums, arms) `weights`, from the seeds that all its arms have. Each interval is two-sided.

    A sum with a diverged arm mixes scores with zeros. That is far from normal, and it gets no interval.
    """
    involved = weights != 0
    seeds = np.where(involved, sampling.counts, sampling.counts.max()).min(1)
    value, margin, spread, degrees = np.empty((4, len(weights), *values.shape[2:]))
    for count in set(seeds.tolist()):
        rows, scores = seeds == count, values[:, :count]
        if sampling.folds:  # the fold is the unit, and its seeds are averaged
            scores = scores.reshape(len(values), count // sampling.folds, sampling.folds, *values.shape[2:]).mean(1)
        units = scores.shape[1]
        value[rows] = _weighted(weights[rows], scores.mean(1))
        if sampling.paired:
            variance, degrees[rows] = _variance(_weighted(weights[rows], scores), 1), 1
        else:
            variances = _variance(scores, 1)
            variance = _weighted(weights[rows] ** 2, variances)
            degrees[rows] = (variance**2 / _weighted(weights[rows] ** 4, variances**2).clip(1e-300)).clip(1)
        spread[rows] = np.where(variance < _NO_SPREAD**2, 0, np.sqrt(variance))
        # Folds share most of their training images, so they differ less than new datasets would (Nadeau and Bengio).
        share = 1 / units + (1 / (units - 1) if sampling.folds else 0)
        margin[rows] = critical_t(units, degrees[rows], error_rate, sampling.sequential) * spread[rows] * share**0.5
    margin[(involved & sampling.diverged).any(1)] = np.nan
    return Estimate(value, margin, spread, degrees)


def critical_t(seeds: int | np.ndarray, degrees: np.ndarray, error_rate: float, sequential: bool) -> np.ndarray:
    """How many standard errors an interval reaches each way. NaN for one seed.

    A `sequential` interval holds at every number of seeds at once, so a study may stop whenever it likes. Its level is
    that of Robbins's normal mixture boundary, and Student's t at that level allows for the unknown spread.
    """
    tail = error_rate / 2
    if sequential:
        growth = 1 + seeds * _MIXTURE_VARIANCE
        tail = special.ndtr(-np.sqrt(growth / (growth - 1) * np.log(growth / error_rate**2)))
    return -special.stdtrit(_degrees_of_freedom(seeds, degrees), tail)


def seeds_matter(values: np.ndarray) -> bool:
    """Whether a seed shifts all arms alike, by the F test of a two-way analysis of (arms, seeds) `values`."""
    arms, seeds = values.shape
    if arms < 2 or seeds < 2:
        return False
    centred = values - values.mean(1, keepdims=True)
    shared = centred.mean(0)
    between, within = arms * (shared**2).sum(), ((centred - shared) ** 2).sum() / (arms - 1)
    return bool(between > within * special.fdtri(seeds - 1, (arms - 1) * (seeds - 1), 1 - PAIRING_P))


def seeds_needed(scores: Comparison, arm: int, sampling: Sampling, margin: float) -> int | None:
    """The fewest seeds, more than there are, that give the arm a verdict with probability POWER.

    The observed difference is taken for the true one. None where MAX_SEEDS_NEEDED are too few.
    """
    seeds, degrees = min(sampling.counts[[0, arm]]), scores.estimate.degrees[arm]
    known = _degrees_of_freedom(seeds, degrees)
    spread = scores.estimate.spread[arm] * np.sqrt(known / stats.chi2.isf(SPREAD_CONFIDENCE, known))
    size = abs(scores.difference[arm])
    counts = np.arange(seeds + 1, MAX_SEEDS_NEEDED + 1)
    critical = critical_t(counts, degrees, ERROR_RATE / (len(sampling.counts) - 1), sampling.sequential)

    def clears(distance: float) -> np.ndarray:
        return stats.nct.sf(critical, _degrees_of_freedom(counts, degrees), distance / spread * np.sqrt(counts))

    power = np.maximum(clears(size), clears(margin - size) + clears(margin + size) - 1)  # different, or the same
    return next(iter(counts[power >= POWER].tolist()), None)


def _degrees_of_freedom(seeds: int | np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Fewer than Satterthwaite's where seeds are few. His are too many just when a noisy arm looks steady by luck."""
    return (seeds - 1) * (1 + (degrees - 1) * (seeds - 2) / (seeds + 1))


def _weighted(weights: np.ndarray, by_arm: np.ndarray) -> np.ndarray:
    """(sums, ...) from (sums, arms) and (arms, ...). An arm's NaN reaches only the sums that it is in."""
    flat = by_arm.reshape(len(by_arm), by_arm[0].size)
    unknown = np.isnan(flat)
    sums = np.where((weights != 0) @ unknown, np.nan, weights @ np.where(unknown, 0, flat))
    return sums.reshape(len(weights), *by_arm.shape[1:])


def _variance(values: np.ndarray, axis: int) -> np.ndarray:
    return values.var(axis, ddof=1) if values.shape[axis] > 1 else values.sum(axis) * np.nan
