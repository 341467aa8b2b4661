"""A study's tables: for the terminal, spreadsheets, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

import numpy as np

from utils.reports.tables import format_table, spreadsheet_text, text_table
from utils.study.analysis import Findings
from utils.study.points import difference_with_interval, mean_with_spread
from utils.study.scores import METRIC_TITLES, VERDICT_METRIC, VERDICT_SPLIT, VERDICT_TITLE
from utils.study.statistics import Outcome

Table = list[list[str]]  # the header first

_UNITS = "Points, as mean and standard deviation over seeds."
_LATEX_LETTERS = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # at the start of a row they would be arguments of the \\ before it
)


def verdict_table(findings: Findings) -> Table:
    table = [["Arm", VERDICT_TITLE, "Difference [95% interval]", "Diverged", "Verdict"]]
    for index, arm in enumerate(findings.arms):
        difference = difference_with_interval(findings.primary, index) if index else ""
        diverged = f"{len(arm.diverged_seeds)} of {findings.seeds}"
        table.append([arm.label, mean_with_spread(findings.primary, index), difference, diverged, arm.outcome.value])
    return table


def score_table(findings: Findings, split: str) -> Table:
    scores = findings.scores[split]
    return [["Arm", *(METRIC_TITLES[metric] for metric in scores)]] + [
        [arm.label, *(mean_with_spread(metric, index) for metric in scores.values())]
        for index, arm in enumerate(findings.arms)
    ]


def console_summary(findings: Findings) -> str:
    """The verdict comes last, where a terminal leaves it in view."""
    blocks = [f"{caption}\n{text_table(table[0], table[1:])}" for caption, table in reversed(_captioned(findings))]
    blocks += [f"Note: {note}" for note in findings.context.notes]
    return "\n\n".join([*blocks, "\n".join([findings.headline, *(f"  {line}" for line in _sentences(findings))])])


def markdown_summary(findings: Findings) -> str:
    blocks = [f"**{_markdown(findings.headline)}**", "\n".join(f"- {_markdown(x)}" for x in _sentences(findings))]
    for caption, table in _captioned(findings):
        blocks += [_markdown(caption), format_table(table, _markdown, "pipe")]
    return "\n\n".join(blocks + [f"Note: {_markdown(note)}" for note in findings.context.notes]) + "\n"


def latex_summary(findings: Findings) -> str:
    lines = [r"% Needs \usepackage{booktabs}", *(f"% Note: {_latex(note)}" for note in findings.context.notes)]
    for caption, table in _captioned(findings):
        tabular = format_table(table, _latex, "latex_raw")  # tabulate's own escapes miss [, * and |
        for rule in r"\toprule", r"\midrule", r"\bottomrule":
            tabular = tabular.replace(r"\hline", rule, 1)
        lines += ["", r"\begin{table*}", r"\centering\footnotesize", rf"\caption{{{_latex(caption)}}}"]
        lines += [tabular, r"\end{table*}"]
    return "\n".join(lines) + "\n"


def summary_csv(findings: Findings) -> str:
    """A row for each arm, split and metric."""
    figures = ["mean", "spread", "difference", "low", "high"]
    rows: list[Sequence[object]] = [
        ["arm", "split", "metric", "seeds", "diverged", *figures, "verdict", "seeds_needed"]
    ]
    for split, metrics in findings.scores.items():
        for metric, scores in metrics.items():
            decides = (split, metric) == (VERDICT_SPLIT, VERDICT_METRIC)
            for index, arm in enumerate(findings.arms):
                row = [spreadsheet_text(arm.label), split, metric, findings.seeds, len(arm.diverged_seeds)]
                row += [_fraction(getattr(scores, figure)[index]) for figure in figures]
                rows.append(row + ([arm.outcome, arm.seeds_needed] if decides else [None, None]))
    return _csv(rows)


def runs_csv(findings: Findings) -> str:
    """A row for each run and split, for an analysis of one's own."""
    rows: list[Sequence[object]] = [["arm", "seed", "split", "diverged", *METRIC_TITLES]]
    for split, metrics in findings.scores.items():
        for index, arm in enumerate(findings.arms):
            for seed in range(findings.seeds):
                values = [_fraction(metrics[m].values[index, seed]) if m in metrics else None for m in METRIC_TITLES]
                rows.append([spreadsheet_text(arm.label), seed, split, int(seed in arm.diverged_seeds), *values])
    return _csv(rows)


def _captioned(findings: Findings) -> list[tuple[str, Table]]:
    diverged = " A diverged run scores 0." if any(arm.diverged_seeds for arm in findings.arms) else ""
    verdict = f"Differences from {findings.arms[0].label}, paired by seed; the intervals hold jointly."
    return [(f"{verdict} {_UNITS}{diverged}", verdict_table(findings))] + [
        (f"The last epoch on {split}. {_UNITS}{diverged}", score_table(findings, split)) for split in findings.scores
    ]


def _sentences(findings: Findings) -> list[str]:
    return [
        f"{arm.label} ({arm.outcome}): {arm.sentence}"
        for arm in findings.arms
        if arm.outcome is not Outcome.BASELINE or arm.diverged_seeds
    ]


def _markdown(text: str) -> str:
    """An underscore within a word, and brackets that begin no link, need no backslash."""
    return re.sub(r"[\\`*<>|&$~#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(", r"\\\g<0>", " ".join(text.split()))


def _latex(text: str) -> str:
    return re.sub(r"(?<![\w.])[-+](?=\d)", r"$\g<0>$", " ".join(text.split()).translate(_LATEX_LETTERS))


def _fraction(value: float) -> str | None:
    return None if np.isnan(value) else f"{value:z.6f}"


def _csv(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
