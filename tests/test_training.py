"""What each of train's options does."""

import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from PIL import Image

import train
import val
from models.catalog import BLOCKS, Block
from tests.support import run_script
from tests.training_support import assert_same_run, learner_state, results, tiny_setup, train_in
from utils.checkpoints.loading import load_checkpoint
from utils.errors import UserError
from utils.hyp import load_hyp
from utils.media.images import read_image
from utils.training import loop
from utils.training.loop import Diverged
from utils.yaml_file import read_yaml, write_yaml


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_setup(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("runs") / "plain", tiny)


@pytest.fixture
def batches(monkeypatch):
    """Every batch that is trained on."""
    seen, backward = [], loop.Learner.backward

    def recording(self, batch, **settings):
        seen.append(batch)
        return backward(self, batch, **settings)

    monkeypatch.setattr(loop.Learner, "backward", recording)
    return seen


def test_the_run_folder(tiny, tmp_path, capsys):
    folder = train_in(tmp_path / "exp", tiny, noplots=False, hyp="hyp.alpha-eiou.yaml", set=["alpha=2"])
    pictures = [
        *("results.png", "labels.jpg", "confusion_matrix.png", "val_batch0_labels.jpg", "val_batch0_pred.jpg"),
        *(f"train_batch{number}.jpg" for number in range(3)),
        *(f"{curve}_curve.png" for curve in ("P", "R", "F1", "PR")),
    ]
    for name in pictures:
        with Image.open(folder / name) as picture:
            assert len(picture.convert("L").getcolors()) > 10, name
    assert "8 images" in (folder / "errors.html").read_text(encoding="utf-8")
    assert len((folder / "images.csv").read_text().splitlines()) == 1 + 8
    assert (folder / "results.csv").read_text().splitlines()[0] == (
        "epoch,train/box_loss,train/obj_loss,train/cls_loss,metrics/precision,metrics/recall,metrics/mAP_0.5,"
        "metrics/mAP_0.5:0.95,val/box_loss,val/obj_loss,val/cls_loss,x/lr0,x/lr1,x/lr2,metrics/mAP_0.75,train/iou"
    )
    assert [row["epoch"] for row in results(folder)] == [0, 1]
    assert all(0.1 < row["train/iou"] < 0.9 for row in results(folder))
    assert "Alpha-EIoU (alpha 2" in capsys.readouterr().out
    best = load_checkpoint(str(folder / "weights/best.pt"))
    assert (best.hyp["alpha"], best.hyp["cls"], best.training) == (2, 0.5, None)
    assert str(tmp_path.parent) not in json.dumps(best.options)
    assert load_hyp(folder / "hyp.yaml").loss_name == "eiou:alpha=2"
    assert read_yaml(folder / "opt.yaml")["batch_size"] == 4


def test_best_holds_the_average_and_scores_what_training_reported(tiny, plain, tmp_path):
    best, state = load_checkpoint(str(plain / "weights/last.pt")).weights, learner_state(plain)
    torch.testing.assert_close(best, state["average"], check_dtype=False, rtol=1e-3, atol=1e-6)
    assert (plain / "weights/best.pt").stat().st_size < (plain / "weights/last.pt").stat().st_size / 3
    val.run(data=tiny["data"], weights=plain / "weights/best.pt", imgsz=64, project=tmp_path, plots=False)
    assert (tmp_path / "exp/metrics.json").read_text() == (plain / "metrics.json").read_text()


@pytest.mark.parametrize("changes", [{"workers": 0}, {"cache": "disk"}, {"cache": "none", "workers": 4}])
def test_workers_and_cache_change_nothing(tiny, plain, tmp_path, changes):
    assert_same_run(plain, train_in(tmp_path / "run", tiny, **changes))


@pytest.mark.parametrize(("free", "decodes_once"), [(10**12, True), (10**4, False)])
def test_a_large_dataset_is_decoded_once_where_the_disk_has_room(
    tiny, plain, tmp_path, monkeypatch, free, decodes_once
):
    monkeypatch.setattr("utils.training.data.AUTOMATIC_CACHE_BYTES", 0)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    monkeypatch.setattr("utils.datasets.split.read_image", reader := Mock(wraps=read_image))
    assert_same_run(plain, train_in(tmp_path / "run", tiny))
    files = [call.args[0] for call in reader.call_args_list if Path(call.args[0]).parent.name == "train"]
    assert (len(files) == len(set(files))) == decodes_once


def test_a_saved_hyp_repeats_the_run(tiny, tmp_path):
    first = train_in(tmp_path / "first", tiny, epochs=1, set=["iou_type=Focal-EIoU"], label_smoothing=0.1)
    assert_same_run(first, train_in(tmp_path / "second", tiny, epochs=1, hyp=first / "hyp.yaml"))


@pytest.mark.parametrize(
    ("changes", "column"),
    [
        ({"seed": 1}, "train/box_loss"),
        ({"set": ["iou_type=giou"]}, "train/box_loss"),
        ({"label_noise": 0.3}, "train/box_loss"),
        ({"label_smoothing": 0.2}, "train/cls_loss"),
        ({"optimizer": "AdamW"}, "val/obj_loss"),
    ],
)
def test_options_that_change_the_result(tiny, plain, tmp_path, changes, column):
    assert results(train_in(tmp_path / "run", tiny, **changes))[-1][column] != results(plain)[-1][column]


def test_cos_lr(tiny, tmp_path):
    folder = train_in(tmp_path / "run", tiny, cos_lr=True, optimizer="SGD", epochs=3, noval=True, batch_size=16)
    assert results(folder)[2]["x/lr1"] == pytest.approx(0.02 * 0.01 * (1 - 0.75 * 0.99))


def test_close_mosaic(tiny, tmp_path, batches):
    train_in(tmp_path / "run", tiny, close_mosaic=1, batch_size=16, set=["scale=0", "translate=0"])
    labels = sum(len(file.read_text().splitlines()) for file in tiny["data"].parent.glob("labels/train/*"))
    assert len(batches[0].targets) != labels == len(batches[1].targets)


def test_multi_scale(tiny, tmp_path, batches):
    train_in(tmp_path / "run", tiny, multi_scale=True)
    assert {batch.images.shape[1] for batch in batches} == {64, 96}


def test_rect(tiny, tmp_path, batches):
    data = shutil.copytree(tiny["data"].parent, tmp_path / "wide")
    for file in data.glob("images/train/*"):
        Image.open(file).resize((128, 64)).save(file)
    train_in(tmp_path / "run", tiny, data=data / "data.yaml", rect=True, imgsz=128, epochs=1)
    assert {batch.images.shape[1:3] for batch in batches} == {(64, 128)}


def test_image_weights_draw_some_images_twice(tiny, tmp_path, batches):
    train_in(tmp_path / "run", tiny, image_weights=True, batch_size=16)
    assert all(len(set(batch.files)) < len(batch.files) == 16 for batch in batches)


def test_single_cls(tiny, tmp_path):
    folder = train_in(tmp_path / "run", tiny, single_cls=True, epochs=1)
    assert len(load_checkpoint(str(folder / "weights/best.pt")).names) == 1
    assert results(folder)[0]["train/cls_loss"] == 0


@pytest.mark.parametrize(("freeze", "frozen"), [([10], set(range(10))), ([0, 4], {0, 4})])
def test_frozen_layers_keep_weights_and_statistics(tiny, plain, tmp_path, freeze, frozen):
    before = load_checkpoint(str(plain / "weights/best.pt")).weights
    folder = train_in(tmp_path / "run", tiny, weights=plain / "weights/best.pt", cfg="", freeze=freeze, epochs=1)
    after = learner_state(folder)["model"]
    moved = {int(key.split(".")[1]) for key in before if not torch.equal(before[key].to(after[key]), after[key])}
    assert moved == {int(key.split(".")[1]) for key in before} - frozen


@pytest.mark.parametrize(("changes", "validated"), [({"noval": True}, [4]), ({"val_period": 2}, [1, 3, 4])])
def test_which_epochs_are_validated(tiny, tmp_path, changes, validated):
    folder = train_in(tmp_path / "run", tiny, epochs=5, batch_size=16, **changes)
    assert [row["epoch"] for row in results(folder) if row["metrics/mAP_0.5"] is not None] == validated


def test_a_users_block_without_weights_trains(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(BLOCKS, "Drop", Block(lambda share: torch.nn.Dropout2d(share), takes="nothing"))
    architecture, losses = read_yaml(tiny["cfg"]), []
    for share in 0, 0.5:
        architecture["backbone"][2] = [-1, 1, "Drop", [share]]
        write_yaml(tmp_path / "drop.yaml", architecture)
        losses.append(results(train_in(tmp_path / "run", tiny, cfg=tmp_path / "drop.yaml", epochs=1))[0])
    assert losses[0]["train/box_loss"] != losses[1]["train/box_loss"]


def test_nosave_and_save_period(tiny, tmp_path):
    from utils.options.train import TrainOptions
    from utils.training.workflow import train as train_with

    saved = []
    options = tiny | {"project": tmp_path, "nosave": True, "save_period": 2, "epochs": 4, "batch_size": 16}
    train_with(
        TrainOptions.from_keywords(options),
        on_epoch=lambda _: saved.append(sorted(file.stem for file in tmp_path.glob("exp/weights/*"))),
    )
    assert saved == [[], [], ["epoch2"], ["best", "epoch2", "last"]]


def test_early_stopping(tiny, tmp_path, monkeypatch):
    from utils.evaluation.scoring import Metrics

    scores = iter([0.1, 0.5, 0.4, 0.3, 0.9])
    by_metrics = {}
    monkeypatch.setattr(
        Metrics, "fitness", property(lambda self: by_metrics.setdefault(id(self), (self, next(scores)))[1])
    )
    assert len(results(train_in(tmp_path / "run", tiny, epochs=9, patience=2, batch_size=16))) == 4


def test_anchors(tiny, tmp_path):
    def anchors(name, **changes):
        return learner_state(train_in(tmp_path / name, tiny, epochs=1, **changes))["model"]["model.24.anchors"]

    stock = anchors("kept", set=["anchor_t=1.2"], noautoanchor=True)
    assert (stock[0] * 8).flatten().tolist() == [10, 13, 16, 30, 33, 23]
    assert (anchors("refitted", set=["anchor_t=1.2"])[2] * 32).max() < 64
    assert anchors("counted", set=["anchors=2.2"]).shape == (3, 2, 2)


def test_automatic_batch_and_rounded_size_are_recorded(tiny, tmp_path):
    stored = read_yaml(train_in(tmp_path / "run", tiny, batch_size=-1, imgsz=70, epochs=1) / "opt.yaml")
    assert (stored["batch_size"], stored["imgsz"]) == (16, 96)


def test_compile_traces_the_network(tiny, plain, tmp_path):
    graphs = []
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph.forward):
        folder = train_in(tmp_path / "run", tiny, compile=True)
    assert graphs
    assert results(folder)[-1]["train/box_loss"] == pytest.approx(results(plain)[-1]["train/box_loss"], rel=1e-2)


def test_folders_are_numbered_or_cleared(tiny, tmp_path):
    names = [train_in(tmp_path / "alpha0.5", tiny, epochs=epochs, batch_size=16).name for epochs in (2, 1, 1)]
    assert names == ["alpha0.5", "alpha0.52", "alpha0.53"]
    assert len(results(train_in(tmp_path / "alpha0.5", tiny, epochs=1, exist_ok=True))) == 1


def test_a_lasting_nan_names_files_and_keeps_the_last_good_checkpoint(tiny, tmp_path, batches, monkeypatch):
    backward = loop.Learner.backward

    def poisoning(self, batch, **settings):
        if len(batches) == 6:
            self.model.model[3].conv.weight.data.fill_(torch.nan)
        return backward(self, batch, **settings)

    monkeypatch.setattr(loop.Learner, "backward", poisoning)
    with pytest.raises(Diverged) as caught:
        train_in(tmp_path / "run", tiny, epochs=5)
    assert all(file in str(caught.value) for file in batches[6].files)
    assert len(results(tmp_path / "run")) == 1
    assert all(tensor.isfinite().all() for tensor in learner_state(tmp_path / "run")["model"].values())


def test_weights_beyond_float16_are_a_divergence_and_are_not_shipped(tiny, tmp_path):
    with pytest.raises(Diverged):
        train_in(tmp_path / "run", tiny, set=["lr0=1e12"], epochs=1, batch_size=8)
    assert not list((tmp_path / "run/weights").iterdir())


def test_faults_stop_the_run_before_it_has_a_folder_unless_skipped(tiny, tmp_path):
    data = shutil.copytree(tiny["data"].parent, tmp_path / "faulty")
    (data / "labels/train/00003.txt").write_text("0 320 240 50 80")
    with pytest.raises(UserError, match=r"00003\.txt:1"):
        train_in(tmp_path / "run", tiny, data=data / "data.yaml")
    assert not (tmp_path / "run").exists()
    folder = train_in(tmp_path / "run", tiny, data=data / "data.yaml", skip_bad=True, epochs=1)
    assert "00003.txt:1" in (folder / "skipped.txt").read_text()


def test_check_describes_and_trains_nothing(tiny, tmp_path, capsys):
    train.run(**tiny, check=True, project=tmp_path / "runs")
    printed = capsys.readouterr().out
    assert "triangle" in printed
    assert "Anchors:" in printed
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("name", ["tiny-v6.1-unfinished.pt", "tiny-v7-unfinished.pt"])
def test_unfinished_yolov5_checkpoints_fine_tune(tiny, shared, tmp_path, name):
    folder = train_in(tmp_path / "run", tiny, weights=shared(f"weights/{name}"), cfg="")
    before, after = load_checkpoint(str(shared(f"weights/{name}"))).weights, learner_state(folder)["model"]
    assert 0 < (before["model.1.conv.weight"] - after["model.1.conv.weight"]).abs().max() < 0.02


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--epochz", 3], "Did you mean '--epochs'"),
        (["--epochs", "many"], "epochs: Input should be a valid integer"),
        (["--quad"], "--quad is not offered"),
        (["--upload_dataset"], "--wandb"),
        (["--weights", ""], "--cfg yolov5n.yaml"),
        (["--set", "iou_type=eiuo"], "Did you mean 'eiou'"),
        (["--adam"], "--optimizer Adam"),
        (["--notest"], "--noval"),
        (["--optimizer", "Muon", "--set", "lr0=0.01"], "delete these keys"),
    ],
)
def test_mistakes_on_the_command_line(tmp_path, arguments, message):
    assert message in run_script("train.py", *arguments, status=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())


def test_evolve_resumes_and_writes_the_best_hyp(tiny, tmp_path):
    def search(name, *counts, **changes):
        for count in counts:
            best = train.run(
                **tiny | {"epochs": 1, "batch_size": 16, "optimizer": "SGD"} | changes,
                evolve=count,
                project=tmp_path,
                name=name,
            )
        with (best.parent / "evolve.csv").open() as file:
            return best, list(csv.DictReader(file))

    best, trials = search("whole", 4)
    assert trials == search("parts", 2, 4)[1]
    assert (trials[0]["iou_type"], trials[0]["lr0"]) == ("ciou", "0.01")
    assert all(len({trial[key] for trial in trials}) > 2 for key in ("iou_type", "alpha", "lr0"))
    assert load_hyp(best).lr0 == float(max(trials, key=lambda trial: float(trial["fitness"]))["lr0"])
    with pytest.raises(UserError, match="--imgsz"):
        search("whole", 5, imgsz=96)


def test_evolve_keeps_the_loss_keys_that_it_does_not_search_and_takes_a_bare_resume(tiny, tmp_path):
    options = tiny | {"epochs": 1, "batch_size": 16, "project": tmp_path, "set": ["obj_target=iou", "inner_ratio=0.8"]}
    with train.run(**options, evolve=3, resume=True).with_name("evolve.csv").open() as file:
        trials = list(csv.DictReader(file))
    assert [trial["obj_target"] for trial in trials] == ["iou"] * 3
    assert {trial["inner_ratio"] for trial in trials if "nwd" not in trial["iou_type"]} == {"0.8"}


@pytest.mark.parametrize(("changes", "message"), [({"device": "cpu,cpu"}, "one device"), ({"resume": "a"}, "--name")])
def test_what_evolve_refuses(tiny, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train.run(**tiny | changes, evolve=1, project=tmp_path)
    assert not list(tmp_path.iterdir())
