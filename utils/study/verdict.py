"""A study's decision in plain words."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from utils.study.decision import BARELY_TRAINED, Decision, Outcome, Rules
from utils.study.effects import interaction_weights
from utils.study.facts import Context
from utils.study.points import POINTS, amount, with_interval
from utils.study.statistics import ERROR_RATE, MAX_SEEDS_NEEDED, estimate
from utils.wording import counted, join_words

_NOTABLE_TIME = 0.1  # a smaller change of latency may be noise

_Verbs = dict[Outcome | None, tuple[str, str]]  # for one name, and for several


def headline(decision: Decision, context: Context) -> str:
    if decision.choice is None:
        return "One seed gives no verdict." if decision.sampling.counts.max() == 1 else "These runs give no verdict."
    label, cost = context.arms[decision.choice].label, decision.costs[decision.choice]
    advice = f"Use {label}." if decision.choice else f"Keep {'the ' if context.changes else ''}{label}."
    if cost <= 0:
        return f"{advice} No other arm is better."
    return f"{advice} At worst, another arm is {_rounded_up(cost)} better."


def reasons(decision: Decision, rules: Rules, context: Context) -> list[str]:
    labels = [arm.label for arm in context.arms]
    within = f"to within {amount(rules.margin)}"
    verbs: _Verbs
    if rules.is_factorial:
        verbs = {
            Outcome.BETTER: ("helps", "help"),
            Outcome.WORSE: ("hurts", "hurt"),
            Outcome.SAME: (f"changes nothing, {within}", f"change nothing, {within}"),
            Outcome.UNDECIDED: ("is undecided", "are undecided"),
        }
        sentences = _grouped(context.changes, decision.effect_outcomes, verbs)
    else:
        baseline = f"{'the ' if context.changes else ''}{labels[0]}"
        states = {
            Outcome.BETTER: f"better than {baseline}",
            Outcome.WORSE: f"worse than {baseline}",
            Outcome.SAME: f"the same as {baseline}, {within}",
            Outcome.UNDECIDED: "undecided",
        }
        verbs = {outcome: (f"is {state}", f"are {state}") for outcome, state in states.items()}
        outcomes = [
            None if outcome is Outcome.UNDECIDED and not needed else outcome
            for outcome, needed in zip(decision.outcomes, decision.needs_runs, strict=True)
        ]
        verbs[None] = "is out, as another arm is better", "are out, as another arm is better"
        sentences = _grouped(labels, outcomes, verbs)
    if diverged := [label for label, failed in zip(labels, decision.sampling.diverged, strict=True) if failed]:
        sentences.append(f"Runs of {join_words(diverged)} diverged.")
    if decision.choice is not None:
        sentences += _additive_cost(decision, decision.choice, rules)
        sentences += _latency_sentences(decision, decision.choice, rules, context)
        if not decision.is_final:
            sentences.append(_way_on(rules))
    return sentences


def notes(decision: Decision, rules: Rules, context: Context) -> list[str]:
    if decision.scores.mean.max() < BARELY_TRAINED:
        return [f"No arm reaches {amount(BARELY_TRAINED)}: the models have learned too little to compare."]
    return [
        f"{context.changes[first]} and {context.changes[second]} interact: together they give {figures} points "
        "beyond the sum of what each gives alone."
        for (first, second), figures in _interactions(decision, rules).items()
    ]


def divergence_remark(diverged: int, runs: int) -> str:
    return f"Diverged in {diverged} of {counted(runs, 'run')}. Such a run scores 0."


def drop_remark(seeds: int) -> str:
    return f"Dropped after {counted(seeds, 'seed')}, as another arm is better."


def seeds_remark(needed: int | None) -> str:
    count = f"about {needed}" if needed else f"more than {MAX_SEEDS_NEEDED}"
    return f"A verdict takes {count} seeds in all."


def _grouped(names: Sequence[str], outcomes: Sequence[Outcome | None], verbs: _Verbs) -> list[str]:
    """A sentence for each outcome that occurs."""
    groups = {kind: [name for name, own in zip(names, outcomes, strict=True) if own is kind] for kind in verbs}
    return [f"{join_words(group)} {verbs[kind][len(group) > 1]}." for kind, group in groups.items() if group]


def _interactions(decision: Decision, rules: Rules) -> dict[tuple[int, int], str]:
    """The pairs of changes whose interval excludes 0, with its figures."""
    if rules.ticks is None or not rules.is_factorial:
        return {}
    pairs = interaction_weights(rules.ticks)
    found = estimate(decision.scores.values, np.array(list(pairs.values())), decision.sampling, ERROR_RATE / len(pairs))
    return {pair: with_interval(found, row) for row, pair in enumerate(pairs) if found.low[row] * found.high[row] > 0}


def _additive_cost(decision: Decision, choice: int, rules: Rules) -> Iterator[str]:
    """Each arm has few runs, and each effect rests on all. So this bound is far tighter, for one assumption more."""
    if rules.ticks is not None and rules.is_factorial and not _interactions(decision, rules):
        cost = np.where(rules.ticks[:, choice], -decision.effects.low, decision.effects.high).clip(0).sum()
        if cost < decision.costs[choice]:
            bound = f"costs at most {_rounded_up(cost)}" if cost else "is the best"
            yield f"No two changes are shown to interact. If their effects simply add up, this choice {bound}."


def _latency_sentences(decision: Decision, choice: int, rules: Rules, context: Context) -> Iterator[str]:
    times = np.array([arm.latency for arm in context.arms])
    if abs(change := times[choice] / times[0] - 1) >= _NOTABLE_TIME:
        yield (
            f"{context.arms[choice].label} takes {abs(change):.0%} {'more' if change > 0 else 'less'} time "
            "for an image than the baseline."
        )
    fastest = int(np.where(decision.costs <= rules.margin, times, np.inf).argmin())
    if decision.costs[fastest] <= rules.margin and (saving := 1 - times[fastest] / times[choice]) >= _NOTABLE_TIME:
        yield (
            f"For speed, use {context.arms[fastest].label}: it takes {saving:.0%} less time, "
            f"and costs at most {_rounded_up(decision.costs[fastest])}."
        )


def _way_on(rules: Rules) -> str:
    if rules.folds:
        return "The study has not decided. More images would narrow the intervals."
    return "The study has not decided. With --minutes, the same command adds seeds until it does."


def _rounded_up(cost: float) -> str:
    return amount(math.ceil(cost * POINTS * 100) / POINTS / 100)
