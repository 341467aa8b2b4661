"""How often a study's statements are false, in simulated studies: `python -m benchmarks.verdicts`."""

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from tabulate import tabulate

from utils.study.decision import FIRST_LOOK, Decision, Outcome, Race, Rules
from utils.study.effects import effect_weights

MARGIN = 1.0  # all figures here are points
JUST_OVER = 1.001  # a true difference at which "the same" is false, and hardest to avoid


@dataclass(frozen=True)
class Scenario:
    name: str
    gains: Sequence[float]  # each arm's true score, the baseline's first
    spreads: Sequence[float]  # each arm's own noise
    seeds: int  # with `stops`, the most
    seed_effect: float = 0  # the spread of what a seed adds to all arms
    stops: bool = False
    changes: int = 0  # where the arms are all combinations of so many


STEADY, UNEQUAL = [0.4] * 5, [0.2, 0.1, 0.4, 0.8, 1.6]
EQUAL, AT_MARGIN = [0.0] * 5, [0, JUST_OVER, -JUST_OVER, JUST_OVER, -JUST_OVER]
BY_A_HAIR = [0, 0, 0, 0, 0.01]  # such a best arm is most easily put out, which understates the choice's cost
SCENARIOS = [
    Scenario("2 equal arms, 2 seeds", [0, 0], [0.4, 0.4], 2),
    Scenario("5 equal arms, 3 seeds", EQUAL, STEADY, 3),
    Scenario("5 equal arms, 3 seeds, unequal spreads", EQUAL, UNEQUAL, 3),
    Scenario("5 equal arms, 5 seeds, unequal spreads", EQUAL, UNEQUAL, 5),
    Scenario("5 equal arms, 5 seeds, a seed effect", EQUAL, STEADY, 5, seed_effect=0.6),
    Scenario("5 equal arms, 12 seeds, unequal spreads, a seed effect", EQUAL, UNEQUAL, 12, seed_effect=2),
    Scenario("4 arms at the margin, 5 seeds, unequal spreads", AT_MARGIN, UNEQUAL, 5),
    Scenario("1 of 5 arms is better by a hair, 12 seeds, unequal spreads", BY_A_HAIR, UNEQUAL, 12),
    Scenario("Stopping: 2 equal arms, unequal spreads", [0, 0], [0.4, 1.6], 40, stops=True),
    Scenario("Stopping: 5 equal arms, unequal spreads", EQUAL, UNEQUAL, 40, stops=True),
    Scenario("Stopping: 5 equal arms, a seed effect", EQUAL, STEADY, 40, seed_effect=0.6, stops=True),
    Scenario("Stopping: 4 arms at the margin, unequal spreads", AT_MARGIN, UNEQUAL, 40, stops=True),
    Scenario("Stopping: 1 of 5 arms is better by a hair, unequal spreads", BY_A_HAIR, UNEQUAL, 40, stops=True),
    Scenario("Stopping: gains of 2, 0.5, 0 and -3", [0, 2, 0.5, 0, -3], STEADY, 40, stops=True),
    Scenario("3 idle changes in all combinations, 3 seeds, unequal spreads", [0] * 8, UNEQUAL[1:] * 2, 3, changes=3),
    Scenario(
        "Stopping: 3 idle changes in all combinations, unequal spreads",
        [0] * 8,
        UNEQUAL[1:] * 2,
        40,
        stops=True,
        changes=3,
    ),
]


def factorial_ticks(changes: int) -> np.ndarray:
    """(changes, arms) bool."""
    return np.array(list(product([False, True], repeat=changes))).T


def simulate(scenario: Scenario, studies: int) -> dict[str, float]:
    """The share of studies with each kind of fault, the share that decided, and the mean number of runs."""
    random, totals = np.random.default_rng(0), Counter[str]()
    gains, spreads = np.array(scenario.gains), np.array(scenario.spreads)
    ticks = factorial_ticks(scenario.changes) if scenario.changes else None
    for _ in range(studies):
        own = random.normal(gains[:, None], spreads[:, None], (len(gains), scenario.seeds))
        values = 50 + own + random.normal(0, scenario.seed_effect, scenario.seeds)
        totals.update(_faults(_study(values, scenario.stops, ticks), gains, ticks))
    return {name: total / studies for name, total in totals.items()}


def _study(values: np.ndarray, stops: bool, ticks: np.ndarray | None) -> Decision:
    """The race sees only the runs that it asks for."""
    arms, seeds = values.shape
    race = Race(arms, seeds, Rules(MARGIN, sequential=stops, ticks=ticks), FIRST_LOOK if stops else None)
    while race.needed.any():
        race.add_round(values[race.needed, race.rounds], np.zeros(race.needed.sum(), bool))
    return race.decision


def _faults(decision: Decision, gains: np.ndarray, ticks: np.ndarray | None) -> dict[str, int]:
    """Verdicts on the arms and on the changes count together."""
    outcomes, scores = np.array(decision.outcomes + decision.effect_outcomes), decision.scores
    truth = gains if ticks is None else np.concatenate([gains, (effect_weights(ticks) @ gains).round(9)])
    assert decision.choice is not None
    return {
        "False better": int(((outcomes == Outcome.BETTER) & (truth <= 0)).any()),
        "False worse": int(((outcomes == Outcome.WORSE) & (truth >= 0)).any()),
        "False same": int(((outcomes == Outcome.SAME) & (abs(truth) >= MARGIN)).any()),
        "An interval misses": int(((gains < scores.low) | (gains > scores.high)).any()),
        "Cost understated": int(gains.max() - gains[decision.choice] > decision.costs[decision.choice]),
        "Decided": int(decision.is_final),
        "Runs": int(decision.sampling.counts.sum()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=2000)
    studies = parser.parse_args().studies
    rows = [{"Scenario": scenario.name} | simulate(scenario, studies) for scenario in SCENARIOS]
    print(tabulate(rows, "keys", "pipe", floatfmt=["", *[".1%"] * 5, ".0%", ".0f"]))


if __name__ == "__main__":
    main()
