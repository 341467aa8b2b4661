"""A run says when it did harm or stopped too soon."""

import json
from types import SimpleNamespace

import pytest

import val
from tests.training_support import tiny_setup, train_in
from utils.training.history import History
from utils.training.notices import closing_notices


def notices(maps, start=None, warmup_steps=10, planned=None, closing=0):
    """For a run with these mAPs, where None is an epoch without validation."""
    rows = [{} if value is None else {"metrics/mAP_0.5:0.95": value} for value in maps]
    history = History(rows, maps.index(max(filter(None, maps))), start_map=start)
    options = SimpleNamespace(epochs=planned or len(maps))
    recipe = SimpleNamespace(
        options=options, steps_per_epoch=10, warmup_steps=warmup_steps, closing_epochs=closing, rate_keys="lr0"
    )
    return " ".join(closing_notices(history, recipe))


@pytest.mark.parametrize(
    ("maps", "settings", "expected"),
    [
        ([0.30, 0.28, 0.29], {"start": 0.35}, "did harm"),
        ([0.01, 0.02, 0.05], {"warmup_steps": 100}, "ended in its warm-up, after 30 of its 100 steps"),
        ([0.01, 0.02, 0.05], {"warmup_steps": 100, "planned": 3}, "Train for more --epochs"),
        ([0.05, 0.02, 0.01], {"warmup_steps": 100, "planned": 300}, "Raise --patience"),
        ([0.5, 0.4, 0.4], {"planned": 8, "closing": 2}, "before its last 2 epochs"),
        ([0.1, 0.2, 0.3, 0.4, 0.5, 0.6], {}, "from 0.400 by epoch 4 to 0.600 at epoch 6"),
        ([None, None, 0.3, None, None, 0.6], {}, "from 0.300 by epoch 3"),
    ],
)
def test_what_gets_a_notice(maps, settings, expected):
    assert expected in notices(maps, **settings)


@pytest.mark.parametrize(
    ("maps", "start"),
    [
        ([0.3, 0.5, 0.58, 0.6, 0.61, 0.62], 0.1),
        ([0.34, 0.348, 0.347], 0.35),  # within a run's noise
        ([0.3, 0.6, 0.6, 0.2, 0.5, 0.61], None),  # a dip is no rise
        ([None, None, 0.5], None),
    ],
)
def test_what_gets_none(maps, start):
    assert not notices(maps, start)


@pytest.mark.parametrize("closing", [0, 2])
def test_an_early_stop_that_skipped_no_change_of_mosaic_gets_none(closing):
    assert not notices([0.5, 0.4, 0.4], planned=4, closing=closing)


def test_a_run_that_spoils_good_weights_says_so(coco128, yolov5n, tmp_path, capsys):
    options = {"data": coco128, "weights": yolov5n, "imgsz": 96, "device": "cpu"}
    train_in(tmp_path / "run", options, epochs=1, noplots=True, set=["pretrained_lr=0.05"])
    val.run(**options, project=tmp_path, plots=False)
    start = json.loads((tmp_path / "exp/metrics.json").read_text())["map"]
    assert f"Training did harm: the starting weights have mAP50-95 {start:.3f}" in capsys.readouterr().out


def test_weights_with_other_classes_are_not_scored(yolov5n, tmp_path, capsys):
    train_in(tmp_path / "run", tiny_setup(tmp_path), weights=yolov5n, cfg="", epochs=1, optimizer="SGD")
    printed = capsys.readouterr().out
    assert "starting weights have" not in printed
    assert "The run ended in its warm-up" in printed
