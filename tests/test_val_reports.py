"""The tables and plots of a validation or a training run, and the process that draws them."""

import os
import select
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.evaluation_support import found, make_split
from tests.support import ROOT
from utils.evaluation.scoring import score
from utils.reports import training_plots, validation_plots
from utils.reports.figures import figure_bytes, shortened
from utils.reports.fonts import can_show
from utils.reports.painter import Painter
from utils.reports.tables import spreadsheet_text, text_table

NAMES = ["$x$", "<b>x</b>", "=SUM(A1)", "_cat", r"$\nothing{$", "고양이"]


@pytest.fixture
def drawn(monkeypatch):
    """Each figure that is saved, by file name, once it has been rendered."""
    figures = {}

    def save(figure, path):
        figure_bytes(figure)
        figures[path.name] = figure

    for module in training_plots, validation_plots:
        monkeypatch.setattr(module, "save_figure", save)
    return figures


def test_a_table_aligns_wide_letters_and_obeys_no_escape_code():
    rows = [("고양이", 0.5), ("a\n\x1b", None)]
    assert text_table(("Class", "P"), rows).splitlines() == ["Class         P", "고양이    0.500", r"a\n\x1b       -"]


def test_a_spreadsheet_sees_no_formula():
    assert [spreadsheet_text(cell) for cell in ("=SUM(A1)", " +1", "@a", "\tb")] == ["'=SUM(A1)", "' +1", "'@a", "'\tb"]
    assert [spreadsheet_text(cell) for cell in ("$x$", "고양이", "a=b")] == ["$x$", "고양이", "a=b"]


@pytest.mark.filterwarnings("error")  # matplotlib warns of a missing glyph
def test_plots_show_names_as_typed(drawn, tmp_path):
    from matplotlib.text import Text

    names = list(filter(can_show, NAMES))
    boxes = [(index, 50 * index, 0, 50 * index + 40, 40) for index in range(len(names))]
    metrics = score(make_split(boxes), [found(*((*box, 0.9) for box in boxes))], names)
    validation_plots.plot_curves(metrics.curves, tmp_path)
    validation_plots.plot_confusion(metrics.confusion, names, tmp_path / "confusion.png")
    validation_plots.plot_size_study({name: [(640, 5.0, 0.5)] for name in names}, tmp_path / "study.png")
    training_plots.plot_labels(np.arange(len(names)), np.full((len(names), 4), 0.5), names, tmp_path / "labels.jpg")

    assert len(drawn) == 7
    for figure in drawn.values():
        plain = {text.get_text().removeprefix("1.000  ") for text in figure.findobj(Text) if not text.get_parse_math()}
        assert plain >= set(names)


@pytest.mark.filterwarnings("error")
def test_a_name_that_no_font_can_show_becomes_the_class_number(drawn, tmp_path, monkeypatch):
    monkeypatch.setattr("utils.reports.figures.can_show", str.isascii)
    validation_plots.plot_confusion(np.eye(3, dtype=int), ["cat", "고양이"], tmp_path / "matrix.png")
    assert {text.get_text() for text in drawn["matrix.png"].axes[0].texts} == {"cat", "#1", "background", "1"}


def test_long_names_are_cut_to_the_same_width_in_any_script():
    assert [shortened(name, 8) for name in ("abcdefgh", "abcdefghij", "가나다라마바")] == [
        "abcdefgh",
        "abcd…hij",
        "가나…바",
    ]


def test_the_confusion_matrix_has_true_classes_as_columns(drawn, tmp_path):
    validation_plots.plot_confusion(np.array([[7, 3], [5, 0]]), ["cat"], tmp_path / "matrix.png")
    cells = {text.get_text(): text.get_position() for text in drawn["matrix.png"].axes[0].texts}
    assert [cells[count] for count in "735"] == [(0.5, 0.5), (0.5, 1.5), (1.5, 0.5)]


def test_results_pass_over_epochs_without_validation(drawn, tmp_path):
    rows = [{"epoch": 0, "train/box_loss": 0.5}, {"epoch": 1, "train/box_loss": 0.25, "metrics/recall": 0.75}]
    training_plots.plot_results(rows, "", tmp_path / "results.png")
    lines = {axes.get_title("left"): axes.lines[0].get_xydata().tolist() for axes in drawn["results.png"].axes}
    assert (lines["train/box_loss"], lines["metrics/recall"]) == ([[1, 0.5], [2, 0.25]], [[2, 0.75]])


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_the_painter_works_in_order_whatever_it_prints(tmp_path, monkeypatch, capfd, unbuffered):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    content = bytes(range(256)) * 4096  # more than a pipe holds
    with Painter() as painter:
        painter.draw(Path.write_bytes, tmp_path / "first", content)
        painter.draw(print, "a remark")
        painter.draw(os.rename, tmp_path / "first", tmp_path / "second")
    assert (tmp_path / "second").read_bytes() == content
    assert capfd.readouterr() == ("", "a remark\n")


def test_the_painters_error_comes_back(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"), Painter() as painter:
        painter.draw(Path.write_text, tmp_path / "missing" / "plot.png", "")


def test_a_painter_that_dies_is_reported():
    with pytest.raises(ChildProcessError, match="ended early"), Painter() as painter:
        painter.draw(os._exit, 1)


def test_an_interruption_does_not_wait_for_the_painter():
    def work():
        with Painter() as painter:
            painter.draw(time.sleep, 3600)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        work()


@pytest.mark.skipif(sys.platform == "win32", reason="select takes no pipes on Windows")
def test_the_painter_ends_with_its_parent():
    script = (
        "import os, time; from utils.reports.painter import Painter\n"
        "with Painter() as painter: painter.draw(os.write, 2, b'ready\\n'); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stderr=subprocess.PIPE) as parent:
        first_line = parent.stderr.readline()
        parent.kill()
        assert first_line == b"ready\n"
        # The painter shares this pipe, which so ends only when the painter does.
        assert select.select([parent.stderr], [], [], 60)[0]
        assert parent.stderr.read() == b""
