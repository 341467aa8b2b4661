"""From the scores of single runs to a study's findings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from utils.study import verdict
from utils.study.decision import Decision, Outcome, Rules, decide
from utils.study.facts import ArmFacts, Context
from utils.study.method import method
from utils.study.scores import (
    IOU_THRESHOLDS,
    METRIC_TITLES,
    VERDICT_METRIC,
    RunScores,
    ScoreTable,
    SplitScores,
    tabulate_runs,
    verdict_scores,
)
from utils.study.statistics import Comparison, compare_arms, seeds_needed


@dataclass(frozen=True)
class ArmVerdict(ArmFacts):
    outcome: Outcome  # against the baseline
    runs: int
    diverged_runs: list[int]  # their places among its runs
    cost: float  # the most by which it could trail the best arm; NaN where that is unknown
    seeds_needed: int | None  # in all, for an undecided arm; None otherwise, and past the cap
    remark: str  # what the table does not show; mostly empty


@dataclass(frozen=True)
class Findings:
    context: Context
    rules: Rules
    decision: Decision
    headline: str  # what to use, and what that could cost
    reasons: list[str]  # sentences
    arms: list[ArmVerdict]  # the baseline first
    method: list[str]  # paragraphs
    scores: dict[str, dict[str, Comparison]]  # by split and metric; a metric that some run lacks is left out
    epochs: list[int]  # those that were validated, counted from 1
    by_epoch: Comparison  # on val with plain NMS, as training validates
    by_iou: Comparison  # this and the rest are of the split that decides
    classes: list[tuple[str, int]]  # the name and label count of each class that all runs were scored on
    by_class: Comparison

    @property
    def primary(self) -> Comparison:
        return self.decision.scores

    @property
    def choice(self) -> ArmVerdict | None:
        return None if self.decision.choice is None else self.arms[self.decision.choice]

    @property
    def effects(self) -> list[tuple[str, Outcome]]:
        """The name of each change that has a row in `decision.effects`, and the verdict on it."""
        return list(zip(self.context.changes, self.decision.effect_outcomes, strict=False))

    @property
    def scale_setters(self) -> list[int]:
        """The arms, past the baseline, to which scales are fitted. Diverged runs' zeros would flatten the others."""
        others = range(1, len(self.arms))
        return [index for index in others if not self.arms[index].diverged_runs] or list(others)


def analyse(runs: ScoreTable, rules: Rules, context: Context) -> Findings:
    values, diverged = verdict_scores(runs, context.split)
    decision = decide(values, diverged, rules)
    finished = [run for arm in runs for run in arm if not run.divergence]

    def compare(split: str, read: Callable[[SplitScores], object], shape: tuple[int, ...] = ()) -> Comparison:
        table = tabulate_runs(runs, lambda run: 0 if run.divergence else read(run.splits[split]), shape)
        return compare_arms(table, decision.sampling)

    scores = {context.split: {VERDICT_METRIC: decision.scores}}
    for split in finished[0].splits if finished else ():
        metrics = [name for name in METRIC_TITLES if all(name in run.splits[split].metrics for run in finished)]
        scores[split] = {name: compare(split, lambda one: one.metrics[name]) for name in metrics}  # noqa: B023
    scores[context.split][VERDICT_METRIC] = decision.scores
    epochs = sorted({epoch for arm in runs for run in arm for epoch in run.by_epoch})
    curves = tabulate_runs(runs, lambda run: _curve(run, epochs), (len(epochs),))
    labelled = [
        index
        for index, (_, count) in enumerate(context.classes)
        if count and all(index in run.splits[context.split].by_class for run in finished)
    ]
    return Findings(
        context=replace(context, notes=[*verdict.notes(decision, rules, context), *context.notes]),
        rules=rules,
        decision=decision,
        headline=verdict.headline(decision, context),
        reasons=verdict.reasons(decision, rules, context),
        arms=[_arm_verdict(arm, facts, decision, rules, diverged[arm]) for arm, facts in enumerate(context.arms)],
        method=method(decision, rules, context),
        scores=scores,
        epochs=epochs,
        by_epoch=compare_arms(curves, decision.sampling),
        by_iou=compare(context.split, lambda one: one.by_iou, IOU_THRESHOLDS.shape),
        classes=[context.classes[index] for index in labelled],
        by_class=compare(context.split, lambda one: [one.by_class[index] for index in labelled], (len(labelled),)),
    )


def _curve(run: RunScores, epochs: Sequence[int]) -> list[float]:
    """0 once the run has diverged. NaN where only arms of another length were validated."""
    end = max(run.by_epoch, default=0)
    return [run.by_epoch.get(epoch, 0 if run.divergence and epoch > end else np.nan) for epoch in epochs]


def _arm_verdict(arm: int, facts: ArmFacts, decision: Decision, rules: Rules, diverged: np.ndarray) -> ArmVerdict:
    counts, outcome = decision.sampling.counts, decision.outcomes[arm]
    runs, needed, remark = int(counts[arm]), None, ""
    if diverged.any():
        remark = verdict.divergence_remark(int(diverged.sum()), runs)
    elif runs < counts.max():
        remark = verdict.drop_remark(runs)
    elif outcome is Outcome.UNDECIDED and decision.needs_runs[arm] and not (rules.folds or rules.is_factorial):
        needed = seeds_needed(decision.scores, arm, decision.sampling, rules.margin)
        remark = verdict.seeds_remark(needed)
    return ArmVerdict(
        **vars(facts),
        outcome=outcome,
        runs=runs,
        diverged_runs=np.flatnonzero(diverged).tolist(),
        cost=float(decision.costs[arm]),
        seeds_needed=needed,
        remark=remark,
    )
