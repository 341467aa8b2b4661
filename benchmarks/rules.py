"""What each rule of the automatic recipe gains: the same runs, with one rule turned off at a time.

`python -m benchmarks.rules RULE PROGRAM ARGUMENTS` runs our own PROGRAM without that rule.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from statistics import mean
from typing import Any, NamedTuple
from unittest.mock import patch

from benchmarks.accuracy import STANDARD_EPOCHS, Task
from benchmarks.sides import ours
from utils.command import tune_process
from utils.console import say


class Rule(NamedTuple):
    without: str
    replacements: dict[str, Any]  # by their names in utils/training/auto_recipe.py


def _adam_for_all(groups: list[dict[str, Any]], dtype: Any) -> Any:
    from utils.training.muon import Muon

    return Muon([group | {"muon": False} for group in groups], dtype)


def _v61_gains(recipe: Any, model: Any) -> Any:
    from utils.training.recipe import Recipe

    return Recipe.scaled_gains(recipe, model)


RULES = {
    "muon": Rule("Adam in place of Muon", {"Muon": _adam_for_all}),
    "updates": Rule("An update after 64 images", {"AutoRecipe.nominal_batch": 64}),
    "new-layers": Rule("No larger steps outside kernels", {"NORM_FACTORS": (1, 0.25), "OUTPUT_FACTORS": (1, 0.25)}),
    "focus": Rule("No focus on the best matches", {"MATCH_FOCUS": 0}),
    "gains": Rule("v6.1's gains", {"AutoRecipe.scaled_gains": _v61_gains}),
    "closing": Rule("Mosaic to the end", {"AutoRecipe.default_closing_epochs": 0}),
    "zoom": Rule("Full zoom to the end", {"MIN_ZOOM": 1}),
    "average": Rule("No moving average", {"EMA_SHARE": 0}),
    "hold": Rule("A rate that falls from the start", {"HOLD_SHARE": 0}),
    "length": Rule("Rates that ignore the run's length", {"LENGTH_POWER": 0}),
    "familiarity": Rule("Rates that ignore the familiarity", {"MIN_FAMILIARITY_FACTOR": 1}),
}


def print_rule_gains(tasks: Sequence[Task], seeds: int, names: Sequence[str]) -> None:
    """After the first row, a cell is how the mean over seeds changes without the rule."""
    headings = [*(task.heading for task in tasks), "Mean"]
    say(f"\n| Without a rule | {' | '.join(headings)} |\n|---|{'--:|' * len(headings)}")
    whole = [_mean_map(task, seeds, None) for task in tasks]
    say(_row("All rules: mAP50-95", whole, ".1f"))
    for name in names:
        changes = [_mean_map(task, seeds, name) - value for task, value in zip(tasks, whole, strict=True)]
        say(_row(RULES[name].without, changes, "+z.1f"))


def _mean_map(task: Task, seeds: int, rule: str | None) -> float:
    side = ours(task.workspace)
    if rule:
        side = replace(side, launcher=lambda program: [sys.executable, "-m", "benchmarks.rules", rule, program])
    points = task.ends(f"without-{rule}" if rule else "all-rules", side, STANDARD_EPOCHS, seeds, "--noval", "--noplots")
    return mean(point.map for point in points)


def _row(title: str, values: list[float], style: str) -> str:
    return f"| {title} | {' | '.join(format(value, style) for value in [*values, mean(values)])} |"


@contextmanager
def without(rule: str) -> Iterator[None]:
    with ExitStack() as stack:
        for name, replacement in RULES[rule].replacements.items():
            stack.enter_context(patch(f"utils.training.auto_recipe.{name}", replacement))  # fails on an unknown name
        yield


if __name__ == "__main__":
    tune_process()
    with without(sys.argv[1]):
        sys.exit(import_module(sys.argv[2]).main(sys.argv[3:]))
