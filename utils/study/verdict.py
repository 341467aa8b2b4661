"""A study's statistics in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from utils.study.points import POINTS, difference_with_interval, points
from utils.study.scores import VERDICT_TITLE
from utils.study.statistics import (
    ERROR_RATE,
    MAX_SEEDS_NEEDED,
    POWER,
    SPREAD_CONFIDENCE,
    Outcome,
    Paired,
    judge,
    seeds_needed,
)
from utils.wording import counted

_BARELY_TRAINED = 0.01  # mAP50-95


@dataclass(frozen=True)
class ArmVerdict:
    label: str
    outcome: Outcome
    diverged_seeds: list[int]
    seeds_needed: int | None  # in all, for an indistinguishable arm; None otherwise, and past the cap
    sentence: str


def arm_verdicts(labels: Sequence[str], scores: Paired, diverged: np.ndarray) -> list[ArmVerdict]:
    """`diverged` is (arms, seeds) bool."""
    verdicts = []
    for arm, label in enumerate(labels):
        outcome = judge(scores, arm, diverged[arm].any())
        if _barely_trained(scores) and outcome not in (Outcome.BASELINE, Outcome.DIVERGED):
            outcome = Outcome.NO_VERDICT
        needed = None
        sentence = _sentence(scores, arm, outcome, diverged[0].any())
        if diverged[arm].any():
            sentence += f" Diverged with {diverged[arm].sum()} of {counted(len(diverged[arm]), 'seed')}, scored as 0."
        elif outcome is Outcome.INDISTINGUISHABLE:
            needed = seeds_needed(scores, arm)
            amount = f"about {needed}" if needed else f"more than {MAX_SEEDS_NEEDED}"
            sentence += f" If real, it takes {amount} seeds to show."
        verdicts.append(ArmVerdict(label, outcome, np.flatnonzero(diverged[arm]).tolist(), needed, sentence))
    return verdicts


def headline(arms: Sequence[ArmVerdict], seeds: int) -> str:
    baseline = arms[0].label
    better, worse, diverged, unsettled = (
        [arm.label for arm in arms if arm.outcome is outcome]
        for outcome in (Outcome.BETTER, Outcome.WORSE, Outcome.DIVERGED, Outcome.INDISTINGUISHABLE)
    )
    if seeds == 1:
        sentences = ["One seed gives no verdict."]
    elif better:
        sentences = [f"{_subject(better)} better than {baseline}."]
    elif unsettled or worse:
        sentences = [f"With {seeds} seeds, no arm is shown to be better than {baseline}."]
    else:
        sentences = ["These runs give no verdict."]
    if worse:
        sentences.append(f"{_subject(worse)} worse.")
    if diverged := [baseline, *diverged] if arms[0].diverged_seeds else diverged:
        sentences.append(f"Runs of {join_words(diverged)} diverged.")
    return " ".join(sentences)


def score_notes(scores: Paired) -> list[str]:
    if _barely_trained(scores):
        return [f"No arm reaches {_BARELY_TRAINED * POINTS:g} point: the models have learned too little to compare."]
    return []


def method(comparisons: int) -> list[str]:
    return [
        f"The verdict rests on one figure, fixed in advance: {VERDICT_TITLE} after the last epoch, so nothing is "
        "selected on the split that is reported. Every other figure describes the runs and decides nothing.",
        "Each run is paired with the baseline's run of the same seed. Intervals are Student's t on the paired "
        f"differences, at {100 * (1 - ERROR_RATE / comparisons):.4g}% each (Bonferroni's correction for "
        f"{counted(comparisons, 'comparison')}). If the differences are about normal, the chance of any false "
        f"verdict in the study is at most {ERROR_RATE:.0%}. Arms are compared with the baseline, not with each other. "
        "Indistinguishable does not mean equal: the true difference may lie anywhere in the interval.",
        "The intervals cover the randomness of training, on these images. They do not cover the sampling of the "
        "images themselves: another split, schedule or model may rank the losses differently.",
        f"A number of seeds is the total that gives {POWER:.0%} power if the true difference is the observed one, "
        f"with the spread at its upper {SPREAD_CONFIDENCE:.0%} confidence bound. From few seeds it is rough. "
        "Choose a total and run it: adding seeds until a verdict appears "
        f"raises the chance of a false one above {ERROR_RATE:.0%}.",
    ]


def join_words(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _barely_trained(scores: Paired) -> bool:
    return bool(scores.mean.max() < _BARELY_TRAINED)


def _subject(labels: Sequence[str]) -> str:
    return f"{join_words(labels)} {'is' if len(labels) == 1 else 'are'}"


def _sentence(scores: Paired, arm: int, outcome: Outcome, baseline_diverged: bool) -> str:
    if outcome is Outcome.BASELINE:
        return f"{points(scores.mean[arm])} points of {VERDICT_TITLE}."
    figures = f"{difference_with_interval(scores, arm)} points"
    if outcome is not Outcome.NO_VERDICT:
        return f"{figures}."
    if baseline_diverged:
        return f"{figures}, from a baseline that diverged."
    if scores.values.shape[1] == 1:
        return f"{figures}, which one seed cannot tell from chance."
    if _barely_trained(scores):
        return f"{figures}, between models that have learned almost nothing."
    return f"{figures} with every seed, so there is no spread to judge it by."
