"""Which recipe a run gets, and that it says so."""

import shutil

import pytest

import train
from tests.support import ROOT
from tests.training_support import assert_same_run, learner_state, results, tiny_setup, train_in
from utils.errors import UserError
from utils.yaml_file import read_yaml

REFERENCE = ROOT / "tests/reference"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_setup(tmp_path_factory.mktemp("tiny")) | {"epochs": 1, "batch_size": 16}


@pytest.mark.parametrize(
    ("changes", "line", "rate"),
    [
        ({}, "auto, the default. Muon", "scratch_lr"),
        ({"hyp": "hyp/hyp.eiou.yaml"}, "auto, the default. Muon", "scratch_lr"),
        ({"set": ["scratch_lr=0.002"]}, "auto, because the hyp names it, or has one of its keys", "scratch_lr"),
        ({"hyp": "hyp.scratch-med.yaml"}, "v6.1, because the hyp names it, or has one of its keys", "lr0"),
        ({"set": ["lr0=0.02"]}, "such as lr0. SGD with lr0 0.02", "lr0"),
        ({"hyp": "hyp.eiou.yaml", "optimizer": "AdamW"}, "v6.1, because of --optimizer AdamW. AdamW", "lr0"),
    ],
    ids=str,
)
def test_a_run_says_its_recipe_and_its_hyp_repeats_it(tiny, tmp_path, capsys, changes, line, rate):
    folder = train_in(tmp_path / "run", tiny, **changes)
    assert line in capsys.readouterr().out
    saved = read_yaml(folder / "hyp.yaml")
    assert {"lr0", "scratch_lr"} & set(saved) == {rate}
    assert saved["recipe"] == ("v6.1" if rate == "lr0" else "auto")
    again = train_in(tmp_path / "again", tiny, hyp=folder / "hyp.yaml", optimizer=changes.get("optimizer"))
    assert_same_run(folder, again)


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": "Muon", "hyp": "hyp.scratch-low.yaml"},
        {"optimizer": "SGD", "set": ["pretrained_lr=0.001"]},
        {"set": ["lr0=0.01", "scratch_lr=0.001"]},
        {"set": ["recipe=auto", "weight_decay=0.01"]},
    ],
    ids=str,
)
def test_no_value_reaches_an_optimizer_that_it_was_not_meant_for(tiny, tmp_path, changes):
    with pytest.raises(UserError, match="recipe"):
        train_in(tmp_path / "run", tiny, **changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("changes", "epochs"), [({}, 3), ({"optimizer": "SGD"}, 2), ({"patience": 1}, 2)], ids=str)
def test_only_v6_1s_recipe_stops_early_by_default(tiny, tmp_path, monkeypatch, changes, epochs):
    monkeypatch.setattr("utils.training.history.History.is_stale", lambda self, wait: wait > 0 and len(self.rows) == 2)
    assert len(results(train_in(tmp_path / "run", tiny, epochs=3, **changes))) == epochs


@pytest.fixture
def bfloat16_cpu(monkeypatch):
    monkeypatch.setattr("utils.training.precision.has_bfloat16", lambda device: True)


def test_a_run_of_version_0_1_keeps_its_recipe_and_precision(tiny, tmp_path, capsys, bfloat16_cpu):
    (tmp_path / "exp/weights").mkdir(parents=True)
    shutil.copy(REFERENCE / "format-1-last.pt", tmp_path / "exp/weights/last.pt")
    for epochs in 3, 8:  # the second time, from a checkpoint of today's
        train.run(resume=tmp_path / "exp", data=tiny["data"], epochs=epochs)
        printed = capsys.readouterr().out
        assert "Recipe: v6.1, as when the run began. SGD" in printed
        assert ", fp32," in printed
    assert len(results(tmp_path / "exp")) == 8
    assert "momentum_buffer" in learner_state(tmp_path / "exp")["optimizer"]["state"][0]


def test_a_search_of_version_0_1_keeps_its_recipe_and_precision(tiny, tmp_path, monkeypatch, bfloat16_cpu):
    """The journal is that of two trials of this same command."""
    from utils.training import evolve

    (tmp_path / "exp").mkdir()
    shutil.copy(REFERENCE / "format-1-trials.jsonl", tmp_path / "exp/trials.jsonl")
    trials, run = [], evolve.train

    def recording(options, data, hyp, **settings):
        trials.append((options.optimizer, options.precision, options.close_mosaic, hyp.recipe))
        return run(options, data, hyp=hyp, **settings)

    monkeypatch.setattr(evolve, "train", recording)
    best = train.run(**tiny | {"cfg": "yolov5n.yaml"}, evolve=3, project=tmp_path)
    assert trials == [("SGD", "fp32", 0, "v6.1")]
    assert len(best.with_name("evolve.csv").read_text().splitlines()) == 1 + 3
