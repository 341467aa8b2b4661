"""A study's report files, among them the page that holds everything."""

from pathlib import Path

import numpy as np

from utils.files import replacing
from utils.reports import study_tables
from utils.reports.pages import render_template
from utils.reports.study_plots import OUTCOME_COLOURS, curve_plots, interval_plot
from utils.study import points
from utils.study.analysis import Findings
from utils.study.scores import IOU_THRESHOLDS, METRIC_TITLES, VERDICT_SPLIT, VERDICT_TITLE

PAGE = "report.html"
_FULL_SHADE = 0.02  # a table whose differences are all below this AP stays pale


def write_reports(folder: Path, findings: Findings) -> None:
    intervals = interval_plot(findings)
    files = {
        "summary.csv": study_tables.summary_csv(findings).encode(),
        "runs.csv": study_tables.runs_csv(findings).encode(),
        "summary.md": study_tables.markdown_summary(findings).encode(),
        "summary.tex": study_tables.latex_summary(findings).encode(),
        "intervals.png": intervals,
        PAGE: _page(findings, intervals).encode(),
    }
    for name, content in files.items():
        with replacing(folder / name) as partial:
            partial.write_bytes(content)


def _page(findings: Findings, intervals: bytes) -> str:
    return render_template(
        Path(__file__).with_suffix(".html"),
        findings=findings,
        context=findings.context,
        formats=points,
        metric_titles=METRIC_TITLES,
        verdict_split=VERDICT_SPLIT,
        verdict_title=VERDICT_TITLE,
        outcome_colours=OUTCOME_COLOURS,
        intervals=intervals,
        narrow_intervals=interval_plot(findings, narrow=True),
        learning_curves=curve_plots(findings, findings.epochs, "Epoch", findings.by_epoch, VERDICT_TITLE),
        iou_curves=curve_plots(
            findings, IOU_THRESHOLDS.tolist(), "IoU threshold", findings.by_iou, f"mAP on {VERDICT_SPLIT}"
        ),
        class_shades=_class_shades(findings),
    )


def _class_shades(findings: Findings) -> np.ndarray:
    """(arms, classes) in [-1, 1]."""
    differences = findings.by_class.difference
    return np.clip(differences / np.abs(differences[findings.scale_setters]).max(initial=_FULL_SHADE), -1, 1)
