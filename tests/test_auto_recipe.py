"""The automatic recipe's rules, against values worked by hand."""

import math
import re
import shutil

import pytest
import torch

from models.yolo import Model
from tests.dataset_files import load, one_image
from tests.training_support import learner_state, tiny_setup, train_in
from utils.hyp import Hyp
from utils.options.train import TrainOptions
from utils.training.auto_recipe import AutoRecipe, output_parameters
from utils.yaml_file import read_yaml, write_yaml


def recipe(split=None, hyp=None, steps_per_epoch=10, **options):
    return AutoRecipe(hyp or Hyp(recipe="auto"), TrainOptions(**{"epochs": 20} | options), split, steps_per_epoch)


@pytest.mark.parametrize(
    ("options", "familiarity", "pretrained", "scratch"),
    [
        ({}, 0, 0.001, 0.004),  # 200 updates
        ({"epochs": 160}, 0, 0.0005, 0.002),  # eight times the updates halve the rates
        ({"epochs": 320, "batch_size": 8}, 0, 0.0005, 0.002),  # two batches make an update
        ({"epochs": 1}, 0, 0.001, 0.008),  # a short run does not raise the rate of pretrained layers
        ({"epochs": 100_000}, 0, 0.0002, 0.0008),
        ({}, 0.2, 0.0005, 0.004),
        ({}, 0.9, 0.0001, 0.004),
    ],
)
def test_rates_follow_the_length_and_the_familiarity(options, familiarity, pretrained, scratch):
    hyp = recipe(**options).settled(familiarity).hyp
    assert (hyp.pretrained_lr, hyp.scratch_lr) == pytest.approx((pretrained, scratch))


def test_a_rate_in_the_hyp_stays():
    hyp = recipe(hyp=Hyp(pretrained_lr=0.03)).settled(0.9).hyp
    assert (hyp.pretrained_lr, hyp.scratch_lr) == (0.03, 0.004)


@pytest.mark.parametrize(
    ("epoch", "step", "cosine", "share"),
    [
        (0, 0, False, 1 / 20),  # of 300 steps, 20 warm up
        (0, 9, False, 10 / 20),
        (9, 0, False, 1),
        (19, 5, False, 1 - 0.99 / 2),  # half way from step 90 to step 300
        (16, 0, True, 1 - 0.99 / 4),
    ],
)
def test_the_rate_rises_holds_and_falls(epoch, step, cosine, share):
    chosen = recipe(hyp=Hyp(pretrained_lr=0.001, scratch_lr=0.004), epochs=30, cos_lr=cosine)
    optimizer = chosen.build_optimizer(Model("yolov5n.yaml", nc=3), (), torch.float32)
    assert chosen.apply(optimizer, epoch, step) == 1
    assert optimizer.param_groups[1]["lr"] == pytest.approx(0.001 * share)


def test_each_parameter_gets_the_rule_and_rate_of_its_kind():
    model = Model("yolov5n.yaml", nc=3)
    new = {"model.1.conv.weight", "model.1.bn.bias", *output_parameters(model)}
    optimizer = recipe(hyp=Hyp(pretrained_lr=0.001, scratch_lr=0.004)).build_optimizer(model, new, torch.float32)
    rules = {p: (group["muon"], group["peak_lr"]) for group in optimizer.param_groups for p in group["params"]}
    assert len(rules) == len(list(model.parameters()))
    assert rules[model.model[0].conv.weight] == (True, 0.001)
    assert rules[model.model[1].conv.weight] == (True, 0.004)
    assert rules[model.model[0].bn.bias] == (False, 0.002)
    assert rules[model.model[1].bn.bias] == (False, 0.008)
    assert rules[model.head.m[0].weight] == rules[model.head.m[2].bias] == (False, 0.01)


@pytest.mark.parametrize(("objects", "obj"), [(1, 10.5), (7, 1.5), (21, 0.5), (60, 0.5)])
def test_the_fewer_the_objects_the_more_objectness_weighs(tmp_path, objects, obj):
    rows = "".join(f"0 {0.2 + index / 100} 0.5 0.1 0.1\n" for index in range(objects))
    hyp = recipe(load(one_image(tmp_path, rows))).scaled_gains(Model("yolov5n.yaml", nc=80))
    assert (hyp.box, hyp.cls, hyp.obj) == pytest.approx((0.05, 0.75, obj))


@pytest.mark.parametrize(
    ("objects", "zoom"),
    [
        ([(0, 0.1), (0, 0.1), (1, 0.4), (1, 0.4)], 0.2),  # each class has one size
        ([(0, 0.1), (0, 0.2)], math.log(2) / 2 / 0.5),
        ([(0, 0.02), (0, 0.4)], 1),
    ],
)
def test_the_last_epochs_zoom_as_far_as_sizes_differ_within_a_class(tmp_path, objects, zoom):
    rows = "".join(f"{kind} {0.3 + index / 10} 0.5 {side} {side}\n" for index, (kind, side) in enumerate(objects))
    assert recipe(load(one_image(tmp_path, rows))).closing_zoom == pytest.approx(zoom, rel=1e-3)


@pytest.mark.parametrize(("epochs", "closing"), [(1, 0), (3, 1), (15, 7), (30, 8), (100, 25)])
def test_the_last_quarter_has_no_mosaic_and_up_to_half_of_a_short_run(epochs, closing):
    assert recipe(epochs=epochs).closing_epochs == closing
    assert recipe(epochs=epochs, close_mosaic=0).closing_epochs == 0


def test_the_recipe_focuses_on_the_best_matches_unless_the_hyp_says_otherwise():
    assert recipe().settled(0).hyp.match_focus == 2
    assert recipe(hyp=Hyp(match_focus=0)).settled(0).hyp.match_focus == 0


def test_the_average_looks_back_over_a_tenth_of_the_run():
    assert [recipe().ema_decay(updates) for updates in (1, 10, 100, 10_000)] == pytest.approx([0, 0, 0.9, 0.999])


def test_familiar_images_get_small_steps_whatever_their_classes_are_called(shared, yolov5n, tmp_path, capsys):
    folder = tmp_path / "photos"
    for kind in "images", "labels":
        (folder / kind).mkdir(parents=True)
        for file in sorted(shared(f"datasets/coco128/{kind}/train2017").iterdir())[:16]:
            shutil.copy(file, folder / kind)
    write_yaml(folder / "data.yaml", {"train": "images", "val": "images", "names": [f"c{n}" for n in range(80)]})

    def start(data):
        options = {"data": data, "weights": yolov5n, "imgsz": 192, "epochs": 1, "noplots": True, "device": "cpu"}
        rate = read_yaml(train_in(tmp_path / "run", options) / "hyp.yaml")["pretrained_lr"]
        return float(re.search(r"mean confidence of ([\d.]+)", capsys.readouterr().out)[1]), rate

    (familiar, small), (strange, large) = start(folder / "data.yaml"), start(tiny_setup(tmp_path)["data"])
    assert familiar > 0.25 > 0.12 > strange
    assert small < large / 2


def test_the_recipe_never_looks_at_val(tmp_path):
    tiny = tiny_setup(tmp_path) | {"batch_size": 16}
    tiny |= {"weights": train_in(tmp_path / "start", tiny) / "weights/last.pt"}
    first = train_in(tmp_path / "first", tiny)
    for file in tiny["data"].parent.glob("labels/val/*"):
        file.write_text("0 0.5 0.5 0.9 0.9\n")
    second = train_in(tmp_path / "second", tiny)
    torch.testing.assert_close(learner_state(first)["model"], learner_state(second)["model"], rtol=0, atol=0)
    assert read_yaml(first / "hyp.yaml") == read_yaml(second / "hyp.yaml")
