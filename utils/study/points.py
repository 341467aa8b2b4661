"""Scores as people read them: in points, from 0 to 100. Files hold fractions."""

import numpy as np

from utils.study.statistics import Paired

POINTS = 100


def points(value: float, sign: str = "") -> str:
    return f"{value * POINTS:{sign}z.2f}"


def mean_with_spread(scores: Paired, at: int | tuple[int, int]) -> str:
    return points(scores.mean[at]) + ("" if np.isnan(scores.spread[at]) else f" ± {points(scores.spread[at])}")


def difference_with_interval(scores: Paired, at: int | tuple[int, int]) -> str:
    interval = f" [{points(scores.low[at], '+')}, {points(scores.high[at], '+')}]"
    return points(scores.difference[at], "+") + ("" if np.isnan(scores.margin[at]) else interval)
