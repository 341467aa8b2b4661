"""v6.1's schedule, the average and the anchors, against values worked by hand."""

import math

import numpy as np
import pytest
import torch

from models.yolo import Model
from utils.hyp import Hyp
from utils.options.train import TrainOptions
from utils.training.anchors import adapt_anchors, anchor_pixels, coverage
from utils.training.ema import ModelEMA
from utils.training.setup import largest_batch
from utils.training.v61_recipe import V61Recipe


@pytest.fixture
def model():
    return Model("yolov5n.yaml", nc=3)


def v61(model, hyp=None, steps_per_epoch=100, **options):
    """The recipe and its optimizer."""
    options = TrainOptions(**{"epochs": 10, "optimizer": "SGD"} | options)
    recipe = V61Recipe(hyp or Hyp(), options, None, steps_per_epoch)
    return recipe, recipe.build_optimizer(model, (), torch.float32)


@pytest.mark.parametrize(
    ("epoch", "step", "cosine", "weight_rate", "bias_rate", "momentum", "batches"),
    [
        (0, 0, False, 0, 0.1, 0.8, 1),
        (1, 50, False, 0.004505, 0.054505, 0.8685, 2),  # half way through 300 steps, towards 0.01 (1 - 0.099)
        (5, 0, False, 0.00505, 0.00505, 0.937, 4),
        (9, 0, True, 0.00034227, 0.00034227, 0.937, 4),
    ],
)
def test_schedule(model, epoch, step, cosine, weight_rate, bias_rate, momentum, batches):
    recipe, optimizer = v61(model, cos_lr=cosine)
    assert recipe.apply(optimizer, epoch, step) == batches
    rates = [group["lr"] for group in optimizer.param_groups]
    assert rates == pytest.approx([weight_rate, weight_rate, bias_rate], rel=1e-4)
    assert optimizer.param_groups[0]["momentum"] == pytest.approx(momentum)


def test_warm_up_lasts_at_least_100_steps(model):
    recipe, optimizer = v61(model, Hyp(lrf=1), 5, epochs=100)
    recipe.apply(optimizer, 10, 0)
    assert optimizer.param_groups[1]["lr"] == pytest.approx(0.005)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_only_kernels_decay(model, name):
    recipe, optimizer = v61(model, optimizer=name, batch_size=48)
    recipe.apply(optimizer, 5, 0)
    assert type(optimizer).__name__ == name
    assert [len(group["params"]) for group in optimizer.param_groups] == [57, 60, 60]
    assert [group["weight_decay"] for group in optimizer.param_groups] == pytest.approx([0, 0.0005 * 48 / 64, 0])
    assert all(parameter.ndim == 4 for parameter in optimizer.param_groups[1]["params"])


def test_average_covers_weights_and_statistics(model):
    average, norm = ModelEMA(model, v61(model)[0].ema_decay), model.model[0].bn
    average.updates = 1999
    norm.weight.data += 1
    norm.running_mean += 1
    average.update()
    step = 1 - 0.9999 * (1 - math.exp(-1))
    assert average.model.model[0].bn.weight[0].item() == pytest.approx(1 + step)
    assert average.model.model[0].bn.running_mean[0].item() == pytest.approx(step)


def test_gains_scale_with_levels_classes_and_size():
    model = Model("yolov5n6.yaml", nc=20)
    hyp = v61(model, imgsz=320)[0].scaled_gains(model)
    assert (hyp.box, hyp.cls, hyp.obj) == pytest.approx((0.05 * 0.75, 0.5 * 0.75 / 4, 0.75 / 4))


def test_anchors_that_fit_are_kept(model):
    before = anchor_pixels(model.head)
    adapt_anchors(model.head, np.random.default_rng(0).uniform(30, 90, (200, 2)), 4, seed=0)
    np.testing.assert_array_equal(anchor_pixels(model.head), before)


@pytest.mark.parametrize("count", [1, 3, 300])
def test_anchors_are_refitted_to_thin_objects(model, count):
    sizes = np.random.default_rng(0).uniform((200, 3), (400, 6), (count, 2)).astype(np.float32)
    assert coverage(sizes, anchor_pixels(model.head), 4) == 0
    adapt_anchors(model.head, sizes, 4, seed=0)
    anchors = anchor_pixels(model.head)
    assert coverage(sizes, anchors, 2) == 1
    assert (np.diff(anchors.prod(1)) >= -1e-2).all()


def test_the_automatic_batch_follows_memory_and_area(model):
    batch = largest_batch(model, 640, torch.float32, 16 * 2**30)
    assert 50 < batch < 150  # yolov5n's feature maps at 640 px take about 110 MB an image in float32
    assert largest_batch(model, 320, torch.float16, 16 * 2**30) == pytest.approx(8 * batch, rel=0.02)


def test_momentum_warms_up_from_zero(model):
    recipe, optimizer = v61(model, Hyp(warmup_momentum=0))
    for epoch, momentum in (0, 0), (1, 0.937 / 3), (3, 0.937):
        recipe.apply(optimizer, epoch, 0)
        sum(parameter.sum() for parameter in model.parameters()).backward()
        optimizer.step()
        assert [group["momentum"] for group in optimizer.param_groups] == pytest.approx([momentum] * 3)


def test_a_first_step_that_float16_skips_leaves_no_momentum(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda tensor: torch.full_like(tensor, 7))  # what memory may hold
    layer = torch.nn.Linear(4, 1, bias=False)
    start = layer.weight.detach().clone()
    optimizer, scaler = v61(layer, Hyp(lr0=0.1, momentum=0.9))[1], torch.amp.GradScaler("cpu")
    for slope in math.inf, 1:
        scaler.scale(slope * layer.weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    torch.testing.assert_close(layer.weight, start - 0.1 * (1 + 0.9))
