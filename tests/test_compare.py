"""Whole studies, with a narrow model on a few small pictures."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
import torch

import compare
import val
from tests.support import ROOT, command, run_script
from tests.training_support import as_flags, assert_same_run, results, tiny_setup, train_in
from utils.datasets.shapes import generate_shapes
from utils.datasets.split import OVERLAP_NOTE
from utils.errors import UserError
from utils.files import exclusively
from utils.media.images import read_image, write_image
from utils.metrics import BASES, register_loss
from utils.study import runner
from utils.study.tracker import Tracker
from utils.training.workflow import train
from utils.yaml_file import read_yaml, write_yaml

LOSSES = ["ciou", "eiou:alpha=2,box=0.1"]
PROBED = {"losses": ["siou", "ciou:assigner=simota"], "seeds": 1, "epochs": 1}
RUNS = [f"{arm}/seed{seed}" for seed in (0, 1) for arm in ("ciou", "eiou-alpha-2-box-0.1")]

pytestmark = pytest.mark.usefixtures("quick_studies")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Training options. The start is a short run's weights, so that scores are above zero."""
    folder = tmp_path_factory.mktemp("tiny")
    options = tiny_setup(folder)
    options["data"] = generate_shapes(folder / "with_test", {"train": 8, "val": 8, "test": 8}, side=64)
    return options | {"weights": train_in(folder / "start", options) / "weights/best.pt", "label_noise": 0.05}


def study_in(folder, options, **changes):
    return compare.run(
        **options | {"losses": LOSSES, "seeds": 2, "project": folder.parent, "name": folder.name} | changes
    )


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    return study_in(tmp_path_factory.mktemp("studies") / "whole", tiny)


@pytest.fixture(scope="module")
def probed(tiny, tmp_path_factory):
    return study_in(tmp_path_factory.mktemp("studies") / "probed", tiny, **PROBED).folder


@pytest.fixture
def copy(whole, tmp_path):
    """The finished study, moved away from where it ran."""
    return shutil.copytree(whole.folder, tmp_path / "moved")


@pytest.fixture
def trained(monkeypatch):
    """The runs that the trainer is called for from here on."""
    calls = []

    def recording(options, *arguments, **keywords):
        calls.append(f"{options.project.name}/{options.name}")
        return train(options, *arguments, **keywords)

    monkeypatch.setattr(runner, "train", recording)
    return calls


@pytest.fixture
def own_losses():
    known = dict(BASES)
    yield
    BASES.clear()
    BASES.update(known)


def assert_same_study(first, second):
    for run in RUNS:
        assert_same_run(first / run, second / run)
    assert (first / "runs.csv").read_text() == (second / "runs.csv").read_text()


def test_a_run_equals_that_of_train(tiny, whole, tmp_path):
    alone = train_in(tmp_path / "alone", tiny, seed=1, set=["iou_type=eiou", "alpha=2", "box=0.1"])
    assert_same_run(alone, whole.folder / RUNS[-1], same_report=False)
    names = [{path.name for path in folder.rglob("*")} for folder in (alone, whole.folder / RUNS[-1])]
    assert names[0] - {"thresholds.yaml", "images.csv", "suspects.csv"} == names[1]
    assert len({(whole.folder / run / "results.csv").read_text() for run in RUNS}) == 4
    assert read_yaml(whole.folder / RUNS[-1] / "opt.yaml")["patience"] == 0


@pytest.mark.parametrize("split", ["val", "test"])
def test_the_last_epoch_is_scored_as_val_scores_it(tiny, whole, tmp_path, split):
    weights = whole.folder / RUNS[-1] / "weights/last.pt"
    val.run(data=tiny["data"], weights=weights, task=split, nms="vote", project=tmp_path, device="cpu", plots=False)
    expected = json.loads((tmp_path / "exp/metrics.json").read_text())
    scores = {name: paired.values[1, 1] for name, paired in whole.findings.scores[split].items()}
    assert expected["map"] > 0
    for name in "map", "map50", "map75", "map_small", "precision", "recall":
        assert scores[name] == pytest.approx(expected[name], rel=1e-3)
    assert scores["map75_95"] == pytest.approx(sum(expected["map_by_iou"][5:]) / 5, rel=1e-3)
    assert "map_large" not in scores


def test_curves_and_classes_agree_with_the_runs(whole):
    findings = whole.findings
    assert findings.epochs == [1, 2]
    curve = [row["metrics/mAP_0.5:0.95"] for row in results(whole.folder / RUNS[-1])]
    assert findings.by_epoch.values[1, 1].tolist() == pytest.approx(curve, rel=1e-5)
    assert findings.by_class.values.mean(axis=2) == pytest.approx(findings.primary.values)
    assert findings.by_iou.values.mean(axis=2) == pytest.approx(findings.primary.values)
    assert "trained with ciou" in (whole.folder / "report.html").read_text(encoding="utf-8")


def test_a_finished_study_is_reported_again_wherever_its_files_lie(tiny, whole, copy, trained, tmp_path):
    (copy / "summary.csv").unlink()
    data = shutil.copytree(tiny["data"].parent, tmp_path / "data", copy_function=shutil.copy) / "data.yaml"
    weights = shutil.copy(tiny["weights"], tmp_path / "renamed.pt")
    study_in(copy, tiny, data=data, weights=weights, workers=0, cache="none", device="", noplots=False)
    assert not trained
    assert (copy / "summary.csv").read_text() == (whole.folder / "summary.csv").read_text()
    assert not copy.with_name("moved2").exists()


def test_added_arms_and_seeds_reuse_the_finished_runs(tiny, copy, trained, capsys):
    findings = study_in(copy, tiny, losses=["CIoU", "giou"], seeds=3, nosave=True).findings
    assert trained == ["giou/seed0", "giou/seed1", "ciou/seed2", "giou/seed2"]
    assert f"leaves out finished runs of the study: {RUNS[1]} and {RUNS[3]}." in findings.context.notes[-1]
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("[")]
    assert [line.split(":")[0] for line in lines[::3]] == ["[3/6] giou, seed 0", "[6/6] giou, seed 2"]
    assert [line.endswith(" left") for line in lines] == [True, True, True, False]


def test_a_stopped_study_goes_on_in_the_middle_of_a_run(tiny, whole, tmp_path, monkeypatch):
    epochs = []

    def stop_once(options, data, on_epoch, *arguments, **keywords):
        def count(finished):
            epochs.append(finished)
            if len(epochs) == 3:
                raise KeyboardInterrupt

        return train(options, data, count, *arguments, **keywords)

    monkeypatch.setattr(runner, "train", stop_once)
    with pytest.raises(KeyboardInterrupt, match="The same command continues"):
        study_in(tmp_path / "study", tiny)
    moved = (tmp_path / "study").rename(tmp_path / "moved")
    study_in(moved, tiny, workers=0, weights=shutil.copy(tiny["weights"], tmp_path / "renamed.pt"))
    assert epochs == [1, 2] * 4  # none was trained twice
    assert_same_study(whole.folder, moved)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 3, "cos_lr": True}, r"--epochs was 2, and is now 3\n  --cos-lr was False, and is now True"),
        ({"label_noise": 0}, "--label-noise was 0.05"),
        ({"set": ["lr0=0.02"]}, "lr0 was 0.01, and is now 0.02, in ciou, eiou"),
        ({"nms": "iou"}, "--nms was vote, and is now iou"),
        ({"folds": 2}, "--folds was None, and is now 2"),
        ({"label_smoothing": 0.1}, "label_smoothing was 0.0"),
        ({"weights": ""}, "the starting weights .* changed"),
        ({"single_cls": True}, "the class names changed"),
    ],
)
def test_changed_settings_are_refused_by_name(tiny, copy, changes, message):
    record = (copy / "study.json").read_text()
    with pytest.raises(UserError, match=f"(?s){message}.*another --name"):
        study_in(copy, tiny, **changes)
    assert (copy / "study.json").read_text() == record


def test_changed_files_are_refused_by_name(tiny, whole, copy, tmp_path):
    data = shutil.copytree(tiny["data"].parent, tmp_path / "data")
    (data / "labels/val/00003.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    image = data / "images/train/00005.jpg"
    write_image(image, 255 - read_image(image))
    write_yaml(tmp_path / "narrow.yaml", read_yaml(tiny["cfg"]) | {"depth_multiple": 0.67})
    weights = whole.folder / RUNS[0] / "weights/best.pt"
    with pytest.raises(UserError) as refusal:
        study_in(copy, tiny, data=data / "data.yaml", cfg=tmp_path / "narrow.yaml", weights=weights)
    assert [line.strip().removesuffix(" changed") for line in str(refusal.value).splitlines()[1:-1]] == [
        *("the starting weights (--weights)", "the architecture (--cfg)", "the train images", "the val labels")
    ]


def test_weights_that_change_during_a_study_stop_it(tiny, whole, tmp_path, monkeypatch):
    weights = shutil.copy(tiny["weights"], tmp_path / "start.pt")
    monkeypatch.setattr(
        Tracker, "on_finish", lambda *_: shutil.copy(whole.folder / RUNS[0] / "weights/best.pt", weights)
    )
    with pytest.raises(UserError, match="changed while the study ran"):
        study_in(tmp_path / "study", tiny, weights=weights, epochs=1)


def test_a_study_that_saved_nothing_may_change(tiny, copy):
    for arm in "ciou", "eiou-alpha-2-box-0.1":
        shutil.rmtree(copy / arm)
    assert study_in(copy, tiny, epochs=1, seeds=1).findings.epochs == [1]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("study.json", '"format": 2', '"format": 3', "format that this version does not read"),
        ("study.json", '"folder": "ciou"', '"folder": "../ciou"', "study.json is damaged"),
        ("ciou/seed0.json", "}", "", "seed0.json is damaged. Delete it"),
    ],
)
def test_unreadable_records_are_refused(tiny, copy, name, old, new, message):
    (copy / name).write_text((copy / name).read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        study_in(copy, tiny)


def test_a_run_whose_scores_are_deleted_is_scored_again(tiny, whole, copy):
    (copy / "ciou/seed0.json").unlink()
    study_in(copy, tiny)
    assert_same_study(whole.folder, copy)


def test_folders_that_are_busy_or_foreign_are_refused(tiny, copy):
    with exclusively(copy), pytest.raises(UserError, match="Another process"):
        study_in(copy, tiny)
    with pytest.raises(UserError, match="holds other files"):
        study_in(copy / RUNS[0], tiny)


@pytest.mark.parametrize("changes", [{"losses": ["ciou", "eoiu"]}, {"freeze": 99}, {"device": "cpu,77"}])
def test_a_refused_study_leaves_no_folder(tiny, tmp_path, changes):
    with pytest.raises(UserError):
        study_in(tmp_path / "study", tiny, **changes)
    assert not (tmp_path / "study").exists()


def test_a_diverged_run_is_recorded_and_the_study_goes_on(tiny, copy, trained, own_losses):
    register_loss("broken", lambda pair: [pair.dx * float("nan")])
    for _ in range(2):
        findings = study_in(copy, tiny, losses=["ciou", "broken"]).findings
    assert trained == ["broken/seed0", "broken/seed1"]
    assert findings.arms[1].diverged_runs == [0, 1]
    with (copy / "summary.csv").open() as file:
        assert {(row["diverged"], float(row["mean"])) for row in csv.DictReader(file) if row["arm"] == "broken"} == {
            ("2", 0)
        }

    register_loss("broken", lambda pair: [pair.dx**2])
    with pytest.raises(UserError, match="the code of the loss or the assigner changed, in broken"):
        study_in(copy, tiny, losses=["ciou", "broken"])


def test_an_edited_row_of_the_table_of_losses_is_refused(tiny, copy, monkeypatch):
    monkeypatch.setitem(BASES, "eiou", replace(BASES["eiou"], function=BASES["diou"].function))
    with pytest.raises(UserError, match="the code of the loss or the assigner changed, in eiou"):
        study_in(copy, tiny)


@pytest.mark.parametrize(
    ("target", "edited", "message"),
    [
        (
            "utils.metrics._shape_cost",
            lambda pair, dw, dh: (dw / pair.cw) ** 4 + (dh / pair.ch) ** 4,
            "loss .*, in siou$",
        ),
        ("utils.assign.SIMOTA_BOX_WEIGHT", 1.0, "assigner changed, in ciou:assigner=simota$"),
        ("models.common.Bottleneck.forward", lambda self, x: self.cv2(self.cv1(x)), "code of the model changed"),
        ("models.routing.Concat.forward", lambda self, maps: torch.cat(maps[::-1], 1), "code of the model changed"),
    ],
)
def test_an_edit_to_a_helper_or_a_block_is_refused(tiny, probed, monkeypatch, target, edited, message):
    monkeypatch.setattr(target, edited)
    with pytest.raises(UserError, match=f"(?m){message}"):
        study_in(probed, tiny, **PROBED)


def test_comments_and_names_may_change(tiny, copy, trained, tmp_path, own_losses):
    plugin = tmp_path / "mine.py"
    for name, body in (
        ("first", "(pair): return [pair.dx**2 / 99]"),
        ("second", "(p): return [p.dx * p.dx / 99]  # tidy"),
    ):
        plugin.write_text(f"from utils.metrics import register_loss\ndef {name}{body}\nregister_loss('mine', {name})")
        study_in(copy, tiny, losses=["ciou", "mine"], seeds=1, plugin=plugin)
    assert trained == ["mine/seed0"]


def test_the_report_says_when_val_is_the_training_images(tiny, whole, tmp_path):
    description = read_yaml(tiny["data"]) | {"path": str(tiny["data"].parent)}
    write_yaml(tmp_path / "same.yaml", description | {"val": description["train"]})
    study_in(tmp_path / "study", tiny, data=tmp_path / "same.yaml", epochs=1, seeds=1, single_cls=True)
    for name in "report.html", "summary.md", "summary.tex":
        assert OVERLAP_NOTE in (tmp_path / "study" / name).read_text(encoding="utf-8")
        assert OVERLAP_NOTE not in (whole.folder / name).read_text(encoding="utf-8")
    assert re.search(r"; 1 class\b", (tmp_path / "study/report.html").read_text(encoding="utf-8"))


def test_a_killed_study_on_two_devices_leaves_no_worker_and_continues_on_one(tiny, whole, tmp_path):
    options = tiny | {"losses": LOSSES, "seeds": 2, "project": tmp_path, "device": "cpu,cpu"}
    with subprocess.Popen(command("compare.py", *as_flags(options)), stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("[1/4]") for line in process.stdout)
        children = psutil.Process(process.pid).children()
        process.kill()
    assert len(children) >= 2
    while any(map(is_alive, children)):
        time.sleep(0.05)
    assert not (tmp_path / "exp/report.html").exists()
    assert_same_study(whole.folder, study_in(tmp_path / "exp", tiny).folder)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_scripts_own_loss_reaches_the_devices(tiny, whole, tmp_path):
    options = {name: str(value) for name, value in tiny.items()} | {"device": "cpu,cpu", "project": str(tmp_path)}
    (tmp_path / "script.py").write_text(
        f"import sys\nsys.path.insert(0, {str(ROOT)!r})\n"
        "import compare\nfrom utils.metrics import register_loss\n"
        "def no_penalty(pair):\n    return []\n"
        "if __name__ == '__main__':\n"
        "    register_loss('mine', no_penalty)\n"
        f"    compare.run(losses=['ciou', 'mine', 'iou'], seeds=1, **{options!r})\n"
    )
    (scratch := tmp_path / "scratch").mkdir()
    places = dict.fromkeys(("TMPDIR", "YOLOV5_IOU_CACHE"), str(scratch))
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True, timeout=600, env=os.environ | places)
    assert not [path for path in scratch.rglob("*") if path.is_file() and path.stat().st_size]  # no decoded images
    assert_same_run(tmp_path / "exp/mine/seed0", tmp_path / "exp/iou/seed0")
    assert_same_run(tmp_path / "exp/ciou/seed0", whole.folder / "ciou/seed0")


def test_a_loss_that_cannot_reach_the_devices_is_refused(tiny, tmp_path, own_losses):
    register_loss("mine", lambda pair: [])
    with pytest.raises(UserError, match="'mine' cannot be sent"):
        study_in(tmp_path / "study", tiny, losses=["ciou", "mine"], device="cpu,cpu")
    assert not list(tmp_path.rglob("*.pt"))


def test_a_mistyped_option_is_refused_without_a_traceback():
    assert "Did you mean '--losses'" in run_script("compare.py", "--loses", "ciou", "eiou", status=2).stderr
