"""A study that version 0.1 stored."""

import pytest

import compare
from tests.study_support import csv_rows, unpack_released_study
from utils.errors import UserError
from utils.study import runner
from utils.yaml_file import read_yaml

pytestmark = pytest.mark.usefixtures("quick_studies")


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.setattr("utils.training.precision.has_bfloat16", lambda device: True)  # a new study would use it
    return unpack_released_study(tmp_path) | {"name": "study", "losses": ["ciou", "eiou:alpha=2"]}


def scores(path):
    return {(row["arm"], row["seed"]): float(row["map"]) for row in csv_rows(path)}


def test_it_is_reported_without_training(options, tmp_path, monkeypatch):
    stored = {key: score for key, score in scores(tmp_path / "study/runs.csv").items() if key[1] != "2"}
    monkeypatch.delattr(runner, "train")
    findings = compare.run(**options, seeds=2).findings
    assert scores(tmp_path / "study/runs.csv") == stored
    assert findings.context.settings["Training"].endswith("recipe v6.1 (SGD), fp32")
    assert findings.context.scoring.endswith("with plain NMS")


def test_it_is_extended_to_the_scores_that_the_release_reached(options, tmp_path):
    compare.run(**options, seeds=3)
    assert scores(tmp_path / "study/runs.csv") == pytest.approx(scores(tmp_path / "runs-with-3-seeds.csv"), abs=0.001)

    compare.run(**options | {"losses": ["ciou", "ciou:assigner=simota,imgsz=96"]}, seeds=1)
    run = tmp_path / "study/ciou-assigner-simota-imgsz-96/seed0"
    began = read_yaml(run / "opt.yaml")
    assert (read_yaml(run / "hyp.yaml")["recipe"], began["optimizer"], began["precision"]) == ("v6.1", "SGD", "fp32")


@pytest.mark.parametrize(
    ("name", "was", "now"), [("precision", "fp32", "bf16"), ("nms", "iou", "vote"), ("optimizer", "SGD", "Muon")]
)
def test_it_takes_no_runs_of_another_kind(options, name, was, now):
    with pytest.raises(UserError, match=f"--{name} was {was}, and is now {now}"):
        compare.run(**options | {name: now})
