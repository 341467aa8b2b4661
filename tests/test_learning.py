"""The headline losses teach a network, and a broken loss would be noticed."""

import json
import math
import os

import pytest

import train
from tests.support import SHARED, run_script
from tests.training_support import as_flags, results, tiny_setup
from utils.metrics import BASES, register_loss

SMOKE = {"imgsz": 192, "batch_size": 8, "epochs": 3, "noval": True, "noplots": True}
SMOKE_HYPS = "hyp.eiou.yaml", "hyp.focal-eiou.yaml", "hyp.alpha-iou.yaml"
SMOKE_FLOOR = 0.08  # mAP50-95. Sound losses give 0.13 to 0.16 at this size, and the backward one under 0.02

# The gains undo the trainer's scaling for 64 pixels and three classes, so that 200 steps are enough.
QUICK = {"epochs": 25, "batch_size": 16, "noval": True, "optimizer": "Adam"}
QUICK_HYP = ["obj=30", "cls=5", "mosaic=0", "scale=0.1"]
SCRATCH_FLOOR = 0.25  # mAP50


@pytest.fixture
def backward_loss():
    """DIoU with its sign lost."""
    register_loss("backward", lambda pair: pair.iou - pair.distance_ratio, is_sum=False)
    yield "iou_type=backward"
    del BASES["backward"]


@pytest.fixture(scope="module")
def smoke(request):
    """Where there is no outside data, YOLOV5_IOU_TEST_DOWNLOADS lets the trainer download what it needs."""
    if not SHARED.exists() and os.environ.get("YOLOV5_IOU_TEST_DOWNLOADS"):
        return SMOKE | {"data": "coco128.yaml", "weights": "yolov5n.pt"}
    return SMOKE | {"data": request.getfixturevalue("coco128"), "weights": request.getfixturevalue("yolov5n")}


def test_smoke_training_on_coco128(smoke, tmp_path):
    box_losses = []
    for hyp in SMOKE_HYPS:
        run_script("train.py", *as_flags(smoke), "--hyp", hyp, "--name", hyp, cwd=tmp_path)
        rows = results(tmp_path / "runs/train" / hyp)
        assert all(math.isfinite(row[f"train/{part}_loss"]) for row in rows for part in ("box", "obj", "cls"))
        box_losses.append(rows[0]["train/box_loss"])

        scoring = {"weights": f"runs/train/{hyp}/weights/best.pt", "name": hyp, "noplots": True}
        run_script("val.py", *as_flags({key: smoke[key] for key in ("data", "imgsz")} | scoring), cwd=tmp_path)
        assert json.loads((tmp_path / "runs/val" / hyp / "metrics.json").read_text())["map"] > SMOKE_FLOOR
    low, middle, high = sorted(box_losses)
    assert min(middle / low, high / middle) > 1.05


def test_a_broken_loss_misses_the_smoke_floor(smoke, backward_loss, tmp_path):
    assert train.run(**smoke, set=backward_loss, project=tmp_path).last.map < SMOKE_FLOOR / 2


@pytest.fixture(scope="module")
def from_scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scratch")
    return tiny_setup(folder, images=128, width=0.125) | QUICK | {"project": folder}


@pytest.mark.parametrize("loss", ["ciou", "eiou", "focal-eiou", "alpha-iou", "alpha-ciou", "alpha-eiou"])
def test_each_headline_loss_learns_from_scratch(from_scratch, loss):
    result = train.run(**from_scratch, hyp=f"hyp.{loss}.yaml", set=QUICK_HYP)
    first, *_, last = results(result.folder)
    assert last["train/iou"] > first["train/iou"] + 0.12
    assert result.last.map50 > SCRATCH_FLOOR


def test_a_broken_loss_does_not_learn_from_scratch(from_scratch, backward_loss):
    assert train.run(**from_scratch, set=[backward_loss, *QUICK_HYP]).last.map50 < SCRATCH_FLOOR / 2
