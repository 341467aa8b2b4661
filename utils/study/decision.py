"""From scores to a decision: a verdict on each arm and each change, the arm to use, and the arms that need runs."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from utils.study.effects import effect_weights
from utils.study.statistics import ERROR_RATE, Comparison, Estimate, Sampling, compare_arms, estimate

BARELY_TRAINED = 0.01  # mAP50-95
FIRST_LOOK = 3  # seeds, before which no study stops and no arm is dropped


class Outcome(StrEnum):
    BASELINE = "baseline"
    BETTER = "better"
    WORSE = "worse"
    SAME = "the same"
    UNDECIDED = "undecided"
    DIVERGED = "diverged"
    NO_VERDICT = "no verdict"


@dataclass(frozen=True)
class Rules:
    margin: float = 0.01  # mAP50-95: a smaller difference does not matter
    folds: int = 0
    sequential: bool = False
    ticks: np.ndarray | None = None  # (changes, arms) bool, where some arm has several changes

    @property
    def is_factorial(self) -> bool:
        """Then the question is about the changes, and each run informs all of them."""
        return self.ticks is not None and self.ticks.shape[1] == 2 ** len(self.ticks)


@dataclass(frozen=True)
class Decision:
    sampling: Sampling
    scores: Comparison
    outcomes: list[Outcome]  # of the arms, against the baseline
    effects: Estimate  # of the changes in the rules' ticks
    effect_outcomes: list[Outcome]
    is_out: np.ndarray  # (arms,) diverged, dropped, or shown to be worse than another arm
    needs_runs: np.ndarray  # (arms,) whether it takes part in the next round, unless the decision is final
    costs: np.ndarray  # (arms,) the most by which each could trail the best arm; NaN where that is unknown
    choice: int | None  # None where the runs support no choice
    is_final: bool  # whether more seeds could change nothing that matters


def decide(values: np.ndarray, diverged: np.ndarray, rules: Rules) -> Decision:
    """`values` is (arms, runs), with NaN after an arm's last run. `diverged` marks the runs that were scored as 0."""
    sampling = Sampling.of(values, np.any(diverged, axis=1), rules.folds, rules.sequential)
    scores = compare_arms(values, sampling)
    weights = np.empty((0, len(values))) if rules.ticks is None else effect_weights(rules.ticks)
    effects = estimate(values, weights, sampling, ERROR_RATE / max(len(weights), 1))
    has_learned = scores.mean.max() >= BARELY_TRAINED
    outcomes, effect_outcomes = (
        [
            judge(low, high, rules.margin) if has_learned else Outcome.NO_VERDICT
            for low, high in np.c_[one.low, one.high]
        ]
        for one in (scores.estimate, effects)
    )
    outcomes = [Outcome.DIVERGED if failed else one for one, failed in zip(outcomes, sampling.diverged, strict=True)]
    outcomes[0] = Outcome.BASELINE
    verdicts = sampling, scores, outcomes, effects, effect_outcomes
    is_running = ~sampling.diverged & (sampling.counts == sampling.counts.max())
    if not is_running.any() or not has_learned:
        return Decision(*verdicts, ~is_running, is_running, np.full(len(values), np.nan), None, is_final=True)

    leader = int(np.where(is_running, scores.mean, -np.inf).argmax())
    lead = _greatest_leads(values, sampling)
    is_out = ~is_running | ((lead < 0).any(1) & (np.arange(len(values)) != leader))
    costs = lead[~is_out].max(0)
    is_safe = costs <= rules.margin

    # A higher mean alone is no reason to leave the baseline, or to add a change that is not shown to help.
    if rules.is_factorial:
        assert rules.ticks is not None
        choice = rules.ticks.T.tolist().index([outcome is Outcome.BETTER for outcome in effect_outcomes])
        needs_runs, is_open = is_running, Outcome.UNDECIDED in effect_outcomes
    else:
        # An arm that is out still gets its verdict, unless the baseline is out too. All verdicts need the baseline.
        is_undecided = np.array([outcome is Outcome.UNDECIDED for outcome in outcomes])
        needs_runs = is_running & (~is_out | (is_undecided & ~is_out[0]) | (np.arange(len(values)) == 0))
        choice, is_open = 0, bool((is_undecided & needs_runs).any())
    if is_out[choice] or (is_safe[leader] and not is_safe[choice]) or (choice == 0 and Outcome.BETTER in outcomes):
        choice = leader
    is_final = bool(is_safe[choice] and not is_open)
    return Decision(*verdicts, is_out, needs_runs, costs, None if np.isnan(costs[choice]) else choice, is_final)


def judge(low: float, high: float, margin: float) -> Outcome:
    """What an interval for a difference shows."""
    if np.isnan(low):
        return Outcome.NO_VERDICT
    if low > 0 or high < 0:
        return Outcome.BETTER if low > 0 else Outcome.WORSE
    return Outcome.SAME if -margin < low and high < margin else Outcome.UNDECIDED


class Race:
    """Takes the scores round by round, and says which arms need the next round. A round is one run of each of them.

    So the result depends on the scores alone, and not on the order in which runs finish. Without a `first_look`, all
    arms need all the rounds.
    """

    def __init__(self, arms: int, most_rounds: int, rules: Rules, first_look: int | None) -> None:
        self.rules, self.most_rounds, self.rounds, self._first_look = rules, most_rounds, 0, first_look
        self.needed = np.ones(arms, bool)
        self._values, self._diverged = np.full((arms, most_rounds), np.nan), np.zeros((arms, most_rounds), bool)

    @property
    def decision(self) -> Decision:
        return decide(self._values[:, : self.rounds], self._diverged[:, : self.rounds], self.rules)

    def add_round(self, scores: np.ndarray, diverged: np.ndarray) -> None:
        """Both have a value for each arm that is `needed`."""
        self._values[self.needed, self.rounds], self._diverged[self.needed, self.rounds] = scores, diverged
        self.rounds += 1
        if self.rounds == self.most_rounds:
            self.needed = np.zeros_like(self.needed)
        elif self._first_look and self.rounds >= self._first_look:
            decision = self.decision
            self.needed = decision.needs_runs & (not decision.is_final)


def _greatest_leads(values: np.ndarray, sampling: Sampling) -> np.ndarray:
    """(arms, arms): the upper bound of the row's score minus the column's.

    Only the row of the truly best arm has to hold: then that arm is never out, and no cost is understated. So the
    one-sided bounds are corrected for one row, and not for all pairs (as in Hsu's comparisons with the best).
    """
    arms = len(values)
    weights = (np.eye(arms)[:, None] - np.eye(arms)).reshape(-1, arms)
    leads = estimate(values, weights, sampling, 2 * ERROR_RATE / (arms - 1))
    bounds = (leads.value + leads.margin).reshape(arms, arms)
    bounds[np.eye(arms, dtype=bool)] = 0 if sampling.counts.max() > 1 else np.nan
    return bounds
