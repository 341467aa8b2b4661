"""Scores as people read them: in points, from 0 to 100. Files hold fractions."""

import numpy as np

from utils.study.statistics import Comparison, Estimate

POINTS = 100


def points(value: float, sign: str = "") -> str:
    return f"{value * POINTS:{sign}z.2f}"


def mean_with_spread(scores: Comparison, at: int | tuple[int, int]) -> str:
    return points(scores.mean[at]) + ("" if np.isnan(scores.spread[at]) else f" ± {points(scores.spread[at])}")


def with_interval(estimate: Estimate, at: int | tuple[int, int]) -> str:
    interval = f" [{points(estimate.low[at], '+')}, {points(estimate.high[at], '+')}]"
    return points(estimate.value[at], "+") + ("" if np.isnan(estimate.low[at]) else interval)


def amount(value: float) -> str:
    """As in "1 point" and "0.5 points"."""
    figure = f"{value * POINTS:.6g}"
    return f"{figure} point{'' if figure == '1' else 's'}"
