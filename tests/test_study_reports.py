"""A study's tables and page, from made-up scores."""

import base64
import csv
import io
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image, ImageColor

from tests.study_support import made_up_findings
from utils.reports import study_tables
from utils.reports.study_page import write_reports
from utils.reports.study_plots import OUTCOME_COLOURS, interval_plot
from utils.study.statistics import Outcome

AWKWARD = "=<script>$\\x$</script>:|_a,&%.yaml"
CLASSES = [("<b>x</b>", 3), ("$x$", 1200), ("=SUM(A1)", 9), ("never labelled", 0)]
SCORES = {"ciou": [0.50, 0.40, 0.60], "focal_eiou": [0.60, 0.501, 0.699], AWKWARD: [0.5, None, 0.6]}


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


def rows(path):
    return list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8"))))


def test_the_page_leads_with_the_verdict_and_ends_with_the_command(folder):
    texts = [text for text in Page(folder / "report.html").texts if text]
    verdict = f"focal_eiou is better than ciou. Runs of {AWKWARD} diverged."
    order = [verdict, "Mind <i>this</i>.", "Learning curves", "AP against IoU threshold", "Differences by class"]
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
    assert [Image.open(io.BytesIO(picture)).format for picture in pictures] == ["PNG"] * 6
    assert (folder / "intervals.png").read_bytes() in pictures


def test_summary_csv(folder):
    summary = {(row["arm"], row["split"], row["metric"]): row for row in rows(folder / "summary.csv")}
    row = summary["focal_eiou", "val", "map"]
    margin = 6.205 * 0.001 / 3**0.5  # t for 2 degrees of freedom at 97.5%
    figures = [float(row[name]) for name in ("mean", "spread", "difference", "low", "high")]
    assert figures == pytest.approx([0.6, 0.099, 0.1, 0.1 - margin, 0.1 + margin], abs=1e-5)
    assert [key for key, row in summary.items() if row["verdict"] == "better"] == [("focal_eiou", "val", "map")]
    assert summary[f"'{AWKWARD}", "val", "map50"]["diverged"] == "1"
    assert ("ciou", "val", "map_small") not in summary
    assert ("ciou", "test", "map_small") in summary


def test_runs_csv_keeps_the_diverged_run(folder):
    own = [row for row in rows(folder / "runs.csv") if row["arm"] == f"'{AWKWARD}" and row["split"] == "val"]
    assert [(row["diverged"], float(row["map"])) for row in own] == [("0", 0.5), ("1", 0), ("0", 0.6)]


def test_markdown_is_escaped(folder):
    text = re.sub(" +", " ", (folder / "summary.md").read_text(encoding="utf-8"))
    assert "| focal_eiou | 60.00 ± 9.90 | +10.00 [+9.64, +10.36] | 0 of 3 | better |" in text
    assert r"| =\<script\>\$\\x\$\</script\>:\|\_a,\&%.yaml | 36.67" in text
    assert "<i>" not in text


def test_latex_is_escaped(folder):
    text = re.sub(" +", " ", (folder / "summary.tex").read_text(encoding="utf-8"))
    assert re.findall(r"\\(\w+rule|hline)", text) == ["toprule", "midrule", "bottomrule"] * 3
    assert r"focal\_eiou & 60.00 $\pm$ 9.90 & $+$10.00 {[}$+$9.64, $+$10.36{]} & 0 of 3 & better \\" in text
    assert (
        r"script\textgreater{}\$\textbackslash{}x\$\textless{}/script\textgreater{}:\textbar{}\_a,\&\%.yaml &" in text
    )


def test_a_difference_that_rounds_to_zero_has_no_minus(tmp_path):
    findings = made_up_findings({"007": [0.5, 0.4], "1e3": [0.5 - 1e-8, 0.4 - 2e-8]})
    write_reports(tmp_path, findings)
    texts = [(tmp_path / name).read_text("utf-8") for name in ("summary.md", "summary.tex", "summary.csv")]
    for text in *texts, study_tables.console_summary(findings):
        assert not re.search(r"-\$?0\.00+\b", text)
        assert re.search(r"^[| ]*007\b.*\n[| ]*1e3\b", text, re.MULTILINE)  # labels are not read as numbers


def test_the_console_ends_with_the_verdict(findings):
    *_, headline, better, diverged = study_tables.console_summary(findings).splitlines()
    assert headline == findings.headline
    assert better == "  focal_eiou (better): +10.00 [+9.64, +10.36] points."
    assert diverged.endswith("Diverged with 1 of 3 seeds, scored as 0.")


def test_the_interval_plot_puts_a_better_arm_right_of_a_worse_one():
    findings = made_up_findings({"a": [0.5] * 3, "b": [0.4, 0.401, 0.399], "c": [0.6, 0.601, 0.599]})
    pixels = np.array(Image.open(io.BytesIO(interval_plot(findings))))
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
