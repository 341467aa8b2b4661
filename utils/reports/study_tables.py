"""A study's tables: for the terminal, spreadsheets, Markdown and LaTeX."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from utils.reports.tables import format_table, spreadsheet_text, text_table
from utils.study.analysis import Findings
from utils.study.points import mean_with_spread, points, with_interval
from utils.study.scores import METRIC_TITLES, VERDICT_METRIC

TICK = "✓"

_PAPER_METRICS = {"precision": "P", "recall": "R", "map50": "mAP50"}
_LATEX_SETTINGS = r"""\centering\footnotesize\setlength{\tabcolsep}{4pt}
\providecommand{\checkmark}{$\surd$}\providecommand{\resizebox}[3]{#3}"""
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"  # which pdflatex has in formulas only


def _greek_command(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return rf"$\{name.lower() if letter.islower() else name.title()}$"


_LATEX_LETTERS = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", TICK: r"\checkmark"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # at the start of a row they would be arguments of the \\ before it
    | {letter: _greek_command(letter) for letter in _GREEK}
)


class Table(NamedTuple):
    caption: str
    rows: list[list[str]]  # the header first


def ablation_table(findings: Findings) -> Table:
    """A row for each arm. Those of a design are named by their ticks."""
    context, scores = findings.context, findings.scores[findings.context.split]
    arms, indices = findings.arms, range(len(findings.arms))
    columns = [(change, [TICK * (change in arm.changes) for arm in arms]) for change in context.changes]
    columns = columns or [("Arm", [arm.label for arm in arms])]
    columns += [
        ("Params (M)", [f"{arm.parameters / 1e6:.2f}" for arm in arms]),
        ("GFLOPs", [f"{arm.flops / 1e9:.2f}" for arm in arms]),
        ("ms", [f"{arm.latency * 1000:.1f}" for arm in arms]),
        ("Pretrained", [f"{arm.pretrained_share:.1%}" for arm in arms]),
        *((title, list(map(points, scores[name].mean))) for name, title in _PAPER_METRICS.items() if name in scores),
        (METRIC_TITLES[VERDICT_METRIC], [mean_with_spread(findings.primary, index) for index in indices]),
        ("Difference [95%]", [with_interval(findings.primary.estimate, index) if index else "" for index in indices]),
    ]
    counts = {arm.runs for arm in arms}
    if len(counts) > 1:
        columns.append(("Runs", [str(arm.runs) for arm in arms]))
    columns.append(("Verdict", [arm.outcome.value for arm in arms]))
    runs = f"{max(counts)} runs" if len(counts) == 1 else "the runs"
    caption = (
        f"Points after the last epoch, {context.scoring}{'' if counts == {1} else f', as mean ± SD of {runs}'}. "
        f"Differences are from the first row, and their intervals hold together. "
        f"Latency (ms) is for one image on {context.latency_device}.{_zero_note(findings)}"
    )
    return Table(caption, [list(row) for row in zip(*([title, *cells] for title, cells in columns), strict=True)])


def effect_table(findings: Findings) -> Table | None:
    if not findings.effects:
        return None
    source = "over all the runs" if findings.rules.is_factorial else "on top of the changes before it"
    rows = [
        [name, with_interval(findings.decision.effects, index), outcome.value]
        for index, (name, outcome) in enumerate(findings.effects)
    ]
    caption = f"Each change's own effect {source}, in points of {METRIC_TITLES[VERDICT_METRIC]}."
    return Table(caption, [["Change", "Effect [95%]", "Verdict"], *rows])


def score_table(findings: Findings, split: str) -> Table:
    scores = findings.scores[split]
    rows = [
        [arm.label, *(mean_with_spread(metric, index) for metric in scores.values())]
        for index, arm in enumerate(findings.arms)
    ]
    caption = f"Points after the last epoch on {split}, as mean ± SD.{_zero_note(findings)}"
    return Table(caption, [["Arm", *(METRIC_TITLES[metric] for metric in scores)], *rows])


def console_summary(findings: Findings) -> str:
    """The decision comes last, where a terminal leaves it in view."""
    blocks = [f"{caption}\n{text_table(rows[0], rows[1:])}" for caption, rows in _main_tables(findings)]
    blocks += filter(None, ["\n".join(remarks(findings))])
    blocks += [f"Note: {note}" for note in findings.context.notes]
    return "\n\n".join([*blocks, "\n".join([findings.headline, *(f"  {line}" for line in findings.reasons)])])


def markdown_summary(findings: Findings) -> str:
    lines = [f"- {_markdown(line)}" for line in [*findings.reasons, *remarks(findings)]]
    blocks = [f"**{_markdown(findings.headline)}**", *filter(None, ["\n".join(lines)])]
    for caption, rows in _all_tables(findings):
        blocks += [_markdown(caption), format_table(rows, _markdown, "pipe")]
    return "\n\n".join(blocks + [f"Note: {_markdown(note)}" for note in findings.context.notes]) + "\n"


def latex_summary(findings: Findings) -> str:
    lines = [r"% Needs \usepackage{booktabs}. With graphicx, wide tables shrink to fit; amssymb has a finer tick."]
    lines += [f"% Note: {_latex(note)}" for note in findings.context.notes]
    for caption, rows in _all_tables(findings):
        tabular = format_table(rows, _latex, "latex_raw")  # tabulate's own escapes miss [, * and |
        for rule in r"\toprule", r"\midrule", r"\bottomrule":
            tabular = tabular.replace(r"\hline", rule, 1)
        lines += ["", r"\begin{table*}", _LATEX_SETTINGS, rf"\caption{{{_latex(caption)}}}"]
        lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%", tabular + "}", r"\end{table*}"]
    return "\n".join(lines) + "\n"


def remarks(findings: Findings) -> list[str]:
    return [f"{arm.label}: {arm.remark}" for arm in findings.arms if arm.remark]


def summary_csv(findings: Findings) -> str:
    """A row for each arm, split and metric."""
    figures = ["mean", "spread", "difference", "low", "high"]
    costs = ["parameters", "flops", "latency", "pretrained_share"]
    rows: list[Sequence[object]] = [
        ["arm", "split", "metric", "seeds", "diverged", *figures, "verdict", "seeds_needed", "cost", *costs]
    ]
    for split, metrics in findings.scores.items():
        for metric, scores in metrics.items():
            for index, arm in enumerate(findings.arms):
                row = [spreadsheet_text(arm.label), split, metric, arm.runs, len(arm.diverged_runs)]
                row += [_fraction(getattr(scores, figure)[index]) for figure in figures]
                verdict = [arm.outcome, arm.seeds_needed, _fraction(arm.cost)]
                row += verdict if scores is findings.primary else [None] * len(verdict)
                rows.append([*row, arm.parameters, arm.flops, _fraction(arm.latency), _fraction(arm.pretrained_share)])
    return _csv(rows)


def runs_csv(findings: Findings) -> str:
    """A row for each run and split, for an analysis of one's own."""
    folds = findings.rules.folds
    rows: list[Sequence[object]] = [["arm", "seed", "split", "diverged", *METRIC_TITLES, "fold"]]
    for split, metrics in findings.scores.items():
        for index, arm in enumerate(findings.arms):
            for run in range(arm.runs):
                row = [spreadsheet_text(arm.label), arm.first_seed + run, split, int(run in arm.diverged_runs)]
                row += [_fraction(metrics[m].values[index, run]) if m in metrics else None for m in METRIC_TITLES]
                rows.append([*row, run % folds if folds else None])
    return _csv(rows)


def _main_tables(findings: Findings) -> list[Table]:
    return [table for table in (ablation_table(findings), effect_table(findings)) if table]


def _all_tables(findings: Findings) -> list[Table]:
    return _main_tables(findings) + [score_table(findings, split) for split in findings.scores]


def _zero_note(findings: Findings) -> str:
    return " A diverged run scores 0." if findings.decision.sampling.diverged.any() else ""


def _markdown(text: str) -> str:
    """An underscore within a word, and brackets that begin no link, need no backslash."""
    return re.sub(r"[\\`*<>|&$~#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(", r"\\\g<0>", " ".join(text.split()))


def _latex(text: str) -> str:
    printable = "".join(filter(str.isprintable, " ".join(text.split())))
    return re.sub(r"(?<![\w.$])[-+](?=\d)", r"$\g<0>$", printable.translate(_LATEX_LETTERS)).replace("--", "-{}-")


def _fraction(value: float) -> str | None:
    return None if np.isnan(value) else f"{value:z.6f}"


def _csv(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
