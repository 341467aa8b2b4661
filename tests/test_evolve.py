"""Searches that go on under changed circumstances."""

import csv

import pytest

import train
from tests.training_support import tiny_setup
from utils.datasets.split import OVERLAP_NOTE
from utils.errors import UserError
from utils.metrics import BASES
from utils.training import evolve, setup
from utils.yaml_file import read_yaml, write_yaml


@pytest.fixture
def search(tmp_path):
    options = tiny_setup(tmp_path, images=8) | {"epochs": 1, "batch_size": 8, "project": tmp_path}

    def trials(count, **changes):
        with train.run(**options | changes, evolve=count).with_name("evolve.csv").open() as file:
            return list(csv.DictReader(file))

    return trials


def test_a_search_goes_on_after_the_table_of_losses_changed(search, monkeypatch, capsys):
    search(1)
    table = BASES | {"mine": BASES["eiou"]}
    monkeypatch.setattr(evolve, "BASES", table)
    assert len(search(2)) == 2
    assert "began without mine" in capsys.readouterr().out

    del table["giou"]
    with pytest.raises(UserError, match="includes the loss giou"):
        search(3)
    table["giou"] = BASES["giou"]  # now in another place
    assert len(search(3)) == 3


def test_a_search_that_was_stopped_in_its_first_trial_accepts_other_losses(search, monkeypatch):
    def stop(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(evolve, "train", stop)
        with pytest.raises(KeyboardInterrupt):
            search(1)
    monkeypatch.setitem(BASES, "mine", BASES["eiou"])
    assert search(1, set=["iou_type=mine"])[0]["iou_type"] == "mine"


def test_all_trials_have_the_first_ones_automatic_batch_size(search, monkeypatch):
    sizes, train_once = [], evolve.train

    def recording(options, *arguments, **keywords):
        result = train_once(options, *arguments, **keywords)
        sizes.append(read_yaml(result.folder / "opt.yaml")["batch_size"])
        monkeypatch.setattr(setup, "CPU_BATCH", 2)  # stands for a GPU that now has less free memory
        return result

    monkeypatch.setattr(evolve, "train", recording)
    search(2, batch_size=-1)
    search(3, batch_size=-1)
    assert sizes == [8, 8, 8]


def test_a_search_says_when_val_is_the_training_images(search, tmp_path, capsys):
    description = read_yaml(tmp_path / "shapes/data.yaml")
    write_yaml(tmp_path / "shapes/data.yaml", description | {"val": description["train"]})
    search(1)
    assert OVERLAP_NOTE in capsys.readouterr().out


def test_a_search_from_scratch_leaves_the_rate_of_pretrained_layers_alone(search):
    _, second = search(2)
    assert second["scratch_lr"]
    assert not second["pretrained_lr"]
