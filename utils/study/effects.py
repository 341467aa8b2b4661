"""What each change of a design does by itself, as a weighted sum of the arms' scores."""

from itertools import combinations

import numpy as np


def effect_weights(ticks: np.ndarray) -> np.ndarray:
    """(changes, arms), like `ticks`: the mean over all pairs of arms that differ in that change only.

    That is the main effect of a factorial design, and the step from one row to the next in a cumulative one.
    """
    differs = ticks[:, :, None] != ticks[:, None]
    pairs = (differs & (differs.sum(0) == 1)).sum(2)  # (changes, arms) how many such pairs each arm is in
    return np.where(ticks, pairs, -pairs) / (pairs * ticks).sum(1, keepdims=True)


def interaction_weights(ticks: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
    """For each pair of changes in a factorial design: the effect of one with the other, minus that without it."""
    signs = np.where(ticks, 1, -1)
    return {pair: signs[list(pair)].prod(0) * 4 / ticks.shape[1] for pair in combinations(range(len(ticks)), 2)}
