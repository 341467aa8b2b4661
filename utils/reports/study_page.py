"""A study's report files, among them the page that holds everything."""

from pathlib import Path

import numpy as np

from utils.files import replacing
from utils.reports import study_tables
from utils.reports.pages import render_template
from utils.reports.study_plots import OUTCOME_COLOURS, effect_plot, interval_plot, pdf_bytes, png_bytes, study_figures
from utils.study import points
from utils.study.analysis import Findings
from utils.study.scores import METRIC_TITLES, VERDICT_METRIC

PAGE = "report.html"
_FULL_SHADE = 0.02  # a table whose differences are all below this AP stays pale


def write_reports(folder: Path, findings: Findings) -> None:
    files = {
        "summary.csv": study_tables.summary_csv(findings).encode(),
        "runs.csv": study_tables.runs_csv(findings).encode(),
        "summary.md": study_tables.markdown_summary(findings).encode(),
        "summary.tex": study_tables.latex_summary(findings).encode(),
    }
    pictures = {}
    for stem, figure in study_figures(findings).items():
        files[f"{stem}.png"] = pictures[stem] = png_bytes(figure)
        files[f"{stem}.pdf"] = pdf_bytes(figure)
    for name, content in (files | {PAGE: _page(findings, pictures).encode()}).items():
        with replacing(folder / name) as partial:
            partial.write_bytes(content)
    for name in {"effects.png", "effects.pdf"} - files.keys():  # of an earlier design
        (folder / name).unlink(missing_ok=True)


def _page(findings: Findings, pictures: dict[str, bytes]) -> str:
    plots = {"intervals": interval_plot, "effects": effect_plot}
    return render_template(
        Path(__file__).with_suffix(".html"),
        findings=findings,
        context=findings.context,
        formats=points,
        tables=study_tables,
        metric_titles=METRIC_TITLES,
        score_title=METRIC_TITLES[VERDICT_METRIC],
        outcome_colours=OUTCOME_COLOURS,
        pictures=pictures,
        narrow={stem: png_bytes(plot(findings, narrow=True)) for stem, plot in plots.items() if stem in pictures},
        class_shades=_class_shades(findings),
    )


def _class_shades(findings: Findings) -> np.ndarray:
    """(arms, classes) in [-1, 1]."""
    differences = findings.by_class.difference
    return np.clip(differences / np.abs(differences[findings.scale_setters]).max(initial=_FULL_SHADE), -1, 1)
