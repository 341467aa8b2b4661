"""A study's tables and page, from made-up scores."""

import base64
import io
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image, ImageColor

from tests.study_support import csv_rows, made_up_findings
from utils.reports import study_tables
from utils.reports.study_page import write_reports
from utils.reports.study_plots import OUTCOME_COLOURS, interval_plot, latency_plot, png_bytes
from utils.study.decision import Outcome

AWKWARD = "=<script>$\\x$</script>:|_a,&%.yaml"
CLASSES = [("<b>x</b>", 3), ("$x$", 1200), ("=SUM(A1)", 9), ("never labelled", 0)]
SCORES = {"ciou": [0.50, 0.40, 0.60], "focal_eiou": [0.60, 0.501, 0.699], AWKWARD: [0.5, None, 0.6]}
NOISE = np.array([-0.001, 0, 0.001])
DESIGN = {"baseline": 0.5 + NOISE, "A": 0.53 - NOISE, "α_B": 0.5 - NOISE, "A + α_B": 0.53 + NOISE}
FIGURES = "intervals", "latency", "learning", "learning-difference", "iou", "iou-difference"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8").replace("<wbr>", ""))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "srcset", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def findings():
    return made_up_findings(SCORES, CLASSES, notes=["Mind <i>this</i>."], command="python compare.py --data '<a b>'")


@pytest.fixture(scope="module")
def folder(findings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    write_reports(folder, findings)
    return folder


def test_the_page_leads_with_the_verdict_and_ends_with_the_command(folder):
    texts = [text for text in Page(folder / "report.html").texts if text]
    verdict = f"Runs of {AWKWARD} diverged."
    order = ["Use focal_eiou. No other arm is better.", verdict, "Mind <i>this</i>.", "The arms"]
    order += ["Learning curves", "AP against IoU threshold", "Differences by class"]
    assert sorted(order, key=texts.index) == order
    assert texts[-1] == "python compare.py --data '<a b>'"


def test_names_stay_text_in_the_page(folder):
    page = Page(folder / "report.html")
    assert {AWKWARD, "<b>x</b>", "$x$", "=SUM(A1)"} <= set(page.texts)
    assert not page.tags & {"b", "i", "a", "script"}
    assert "never labelled" not in page.texts


def test_the_page_holds_its_pictures(folder):
    addresses = Page(folder / "report.html").addresses
    pictures = [
        base64.b64decode(address.removeprefix("data:image/png;base64,"), validate=True) for address in addresses
    ]
    assert [Image.open(io.BytesIO(picture)).format for picture in pictures] == ["PNG"] * 7
    for stem in FIGURES:
        assert (folder / f"{stem}.png").read_bytes() in pictures
        assert b"/FontFile2" in (folder / f"{stem}.pdf").read_bytes()  # TrueType, as publishers ask


def test_a_design_has_ticks_and_effects(tmp_path):
    findings = made_up_findings(DESIGN)
    header, *table = study_tables.ablation_table(findings).rows
    assert header[:6] == ["A", "α_B", "Params (M)", "GFLOPs", "ms", "Pretrained"]
    assert [row[:2] for row in table] == [["", ""], ["✓", ""], ["", "✓"], ["✓", "✓"]]
    assert table[1][2:10] == ["1.76", "4.12", "12.3", "98.7%", "53.00", "53.00", "73.00", "53.00 ± 0.10"]
    effects = [(name, effect[:5], verdict) for name, effect, verdict in study_tables.effect_table(findings).rows[1:]]
    assert effects == [("A", "+3.00", "better"), ("α_B", "+0.00", "the same")]
    write_reports(tmp_path, findings)
    assert (tmp_path / "effects.pdf").exists()
    assert {"✓", "α_B"} <= set(Page(tmp_path / "report.html").texts)


def test_the_latency_plot_puts_each_arm_at_its_time_and_score():
    findings = made_up_findings({"a": 0.5 + NOISE, "b": 0.6 - NOISE}, latencies=[0.01, 0.03])
    dots = [
        line.get_xydata()[0].round(6).tolist()
        for line in latency_plot(findings).axes[0].lines
        if line.get_marker() == "o"
    ]
    assert dots == [[10, 50], [30, 60], [30, 60]]  # the last is the ring of the choice


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")
def test_latex_compiles(findings, tmp_path):
    tables = study_tables.latex_summary(findings) + study_tables.latex_summary(made_up_findings(DESIGN))
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{tables}\\end{{document}}", encoding="utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"], cwd=tmp_path, check=True, timeout=300)
    assert (tmp_path / "paper.pdf").exists()


def test_summary_csv(folder):
    summary = {(row["arm"], row["split"], row["metric"]): row for row in csv_rows(folder / "summary.csv")}
    row = summary["focal_eiou", "val", "map"]
    margin = 6.205 * 0.001 / 3**0.5  # t for 2 degrees of freedom at 97.5%
    figures = [float(row[name]) for name in ("mean", "spread", "difference", "low", "high")]
    assert figures == pytest.approx([0.6, 0.099, 0.1, 0.1 - margin, 0.1 + margin], abs=1e-5)
    assert [key for key, row in summary.items() if row["verdict"] == "better"] == [("focal_eiou", "val", "map")]
    assert summary[f"'{AWKWARD}", "val", "map50"]["diverged"] == "1"
    assert ("ciou", "val", "map_small") not in summary
    assert ("ciou", "test", "map_small") in summary


def test_runs_csv_keeps_the_diverged_run(folder):
    own = [row for row in csv_rows(folder / "runs.csv") if row["arm"] == f"'{AWKWARD}" and row["split"] == "val"]
    assert [(row["diverged"], float(row["map"])) for row in own] == [("0", 0.5), ("1", 0), ("0", 0.6)]


def test_markdown_is_escaped(folder):
    text = re.sub(" +", " ", (folder / "summary.md").read_text(encoding="utf-8"))
    assert "| 98.7% | 60.00 | 60.00 | 80.00 | 60.00 ± 9.90 | +10.00 [+9.64, +10.36] | better |" in text
    assert r"| =\<script\>\$\\x\$\</script\>:\|\_a,\&%.yaml | 36.67" in text
    assert "<i>" not in text


def test_latex_is_escaped(folder):
    text = re.sub(" +", " ", (folder / "summary.tex").read_text(encoding="utf-8"))
    assert re.findall(r"\\(\w+rule|hline)", text) == ["toprule", "midrule", "bottomrule"] * 3
    assert r"focal\_eiou & 1.76 & 4.12 & 12.3 & 98.7\% &" in text
    assert r"60.00 $\pm$ 9.90 & $+$10.00 {[}$+$9.64, $+$10.36{]} & better \\" in text
    assert (
        r"script\textgreater{}\$\textbackslash{}x\$\textless{}/script\textgreater{}:\textbar{}\_a,\&\%.yaml &" in text
    )


def test_a_difference_that_rounds_to_zero_has_no_minus():
    findings = made_up_findings({"007": [0.5, 0.4], "1e3": [0.5 - 1e-8, 0.4 - 2e-8]})
    writers = "markdown_summary", "latex_summary", "summary_csv", "console_summary"
    for text in (getattr(study_tables, writer)(findings) for writer in writers):
        assert not re.search(r"-\$?0\.00+\b", text)
        assert re.search(r"^[| ]*007\b.*\n[| ]*1e3\b", text, re.MULTILINE)  # labels are not read as numbers


def test_the_console_ends_with_the_verdict(findings):
    *earlier, headline, better, diverged = study_tables.console_summary(findings).splitlines()
    assert headline == findings.headline
    assert (better, diverged) == ("  focal_eiou is better than ciou.", f"  Runs of {AWKWARD} diverged.")
    assert f"{AWKWARD}: Diverged in 1 of 3 runs. Such a run scores 0." in earlier


def test_the_interval_plot_puts_a_better_arm_right_of_a_worse_one():
    findings = made_up_findings({"a": [0.5] * 3, "b": [0.4, 0.401, 0.399], "c": [0.6, 0.601, 0.599]})
    pixels = np.array(Image.open(io.BytesIO(png_bytes(interval_plot(findings)))))
    _, worse, better = (
        np.argwhere((pixels[:, :1350] == ImageColor.getrgb(OUTCOME_COLOURS[arm.outcome])).all(axis=2)).mean(axis=0)
        for arm in findings.arms
    )  # the row and column of each arm's marks, left of the figures in the margin
    assert [arm.outcome for arm in findings.arms[1:]] == [Outcome.WORSE, Outcome.BETTER]
    assert better[0] > worse[0]
    assert better[1] > worse[1] + 800


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "scores", [{"a": [0.5], "b": [0.6]}, {"a": [None] * 2, "b": [None] * 2}], ids=["one seed", "all diverged"]
)
def test_a_study_without_a_verdict_is_still_reported(scores, tmp_path):
    write_reports(tmp_path, made_up_findings(scores))
    texts = " ".join(Page(tmp_path / "report.html").texts)
    assert "no verdict." in texts
    assert "nan" not in texts + (tmp_path / "summary.csv").read_text()
