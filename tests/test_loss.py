"""ComputeLoss and the assignment of targets."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from models.levels import LazyLevel
from tests.support import ROOT
from utils.assign import Grid, yolov5
from utils.errors import UserError
from utils.hyp import Hyp, load_hyp
from utils.loss import ComputeLoss
from utils.metrics import BASES, loss_names, register_loss

CASES = json.loads((ROOT / "tests/reference/loss_cases.json").read_text())
STOCK_ANCHORS = CASES["default"]["anchors_px"]


def make_loss(hyp, anchors=STOCK_ANCHORS):
    """For a model with these anchors, in pixels, at strides 8, 16, 32 and so on."""
    pixels = torch.tensor(anchors, dtype=torch.float32).view(len(anchors), -1, 2)
    strides = 8 * 2.0 ** torch.arange(len(anchors))
    head = SimpleNamespace(anchors=pixels / strides[:, None, None], stride=strides, nl=len(anchors))
    return ComputeLoss(SimpleNamespace(hyp=hyp, model=[head]))


def load_case(name="default"):
    """Logits, targets and v6.1's gradients."""
    with np.load(ROOT / "tests/reference/loss_cases.npz") as arrays:
        levels = range(len(CASES[name]["anchors_px"]))
        logits = [torch.tensor(arrays[f"{name}.p{level}"]).float().requires_grad_() for level in levels]
        gradients = [torch.tensor(arrays[f"{name}.grad{level}"]) for level in levels]
        return logits, torch.tensor(arrays[f"{name}.targets"]), gradients


def blank_logits(anchors=1):
    """For one image of 192 x 256 pixels. Each predicts its anchor, in the middle of its cell."""
    return [torch.zeros(1, anchors, 192 // stride, 256 // stride, 6, requires_grad=True) for stride in (8, 16, 32)]


@pytest.mark.parametrize("name", CASES)
def test_ciou_matches_the_reference_cases(name):
    case = CASES[name]
    logits, targets, gradients = load_case(name)
    total, parts = make_loss(case["hyp"], case["anchors_px"])(logits, targets)
    assert total.shape == (1,)
    assert not parts.requires_grad
    assert total.item() == pytest.approx(case["total"], abs=1e-5)
    assert parts.tolist() == pytest.approx(case["box_obj_cls"], abs=1e-5)
    torch.testing.assert_close(list(torch.autograd.grad(total, logits)), gradients, atol=1e-7, rtol=1e-5)


def test_every_loss_gives_its_own_gradients_and_the_same_plain_iou():
    logits, targets, _ = load_case()
    box_gradients, matched = set(), set()
    names = [*loss_names(), "focal_eiou", "alpha_iou", "alpha_eiou"]
    for name in names:
        loss = make_loss({"iou_type": name})
        gradients = torch.autograd.grad(loss(logits, targets)[0], logits)
        assert all(gradient.isfinite().all() for gradient in gradients)
        box_gradients.add(gradients[0][..., :4].abs().sum().item())
        matched.add(tuple(loss.matched_iou.tolist()))
    assert len(box_gradients) == len(names)
    assert len(matched) == 1


@pytest.mark.parametrize("level", range(3))
def test_mpdiou_and_nwd_are_measured_in_pixels_on_every_level(level):
    # A 40 x 32 target in the middle of a cell matches this level's 32 x 32 anchor alone, and no neighbouring cell.
    anchors = [[32, 32] if index == level else [1, 1] for index in range(3)]
    centre = 2.5 * 8 * 2**level
    targets = torch.tensor([[0, 0, centre / 256, centre / 192, 40 / 256, 32 / 192]], dtype=torch.float64)
    expected = {"mpdiou": 1 - 0.8 + (4**2 + 4**2) / (192**2 + 256**2), "nwd": 1 - math.exp(-4 / 12.8)}
    for name, value in expected.items():
        loss = make_loss({"iou_type": name, "box": 1}, anchors)
        assert loss(blank_logits(), targets)[1][0].item() == pytest.approx(value, abs=1e-6)
        assert loss.matched_iou.tolist() == pytest.approx([0.8, 1])


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_shared_cell_learns_the_highest_score(order):
    targets = torch.tensor([[0, 0, 20 / 256, 20 / 192, width / 256, 32 / 192] for width in (40, 64)])
    logits = blank_logits()
    make_loss({"iou_type": "iou"}, [[32, 32], [1, 1], [1, 1]])(logits, targets[list(order)])[0].backward()
    slope = logits[0].grad[0, 0, 2, 2, 4] * 24 * 32 / 4  # of the cross-entropy: probability minus target
    assert 0.5 - slope.item() == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("centre", "size", "cells"),
    [
        ((2.25, 4.75), (1, 1), {(2, 4), (1, 4), (2, 5)}),
        ((2.5, 4.5), (1, 1), {(2, 4)}),
        ((0.25, 7.75), (1, 1), {(0, 7)}),  # no neighbour past a border
        ((8, 8), (1, 1), {(7, 7)}),
        ((2.5, 4.5), (3.99, 0.26), {(2, 4)}),
        ((2.5, 4.5), (4, 1), set()),
        ((2.5, 4.5), (1, 0.25), set()),
        ((2.5, 4.5), (0, 0), set()),
    ],
)
def test_cells_of_a_target(centre, size, cells):
    targets = torch.tensor([[0, 0, *centre, *size]]) / 8
    found = yolov5([], targets, Grid(torch.ones(1, 1, 2), torch.tensor([8.0]), torch.tensor([[8, 8]]), anchor_t=4))
    assert set(zip(found.column.tolist(), found.row.tolist(), strict=True)) == cells


@pytest.mark.parametrize("case", ["default", "shared_cell", "no_targets"])
def test_lazy_levels_give_the_loss_and_gradients_of_dense_ones(case):
    torch.manual_seed(0)
    logits, targets, _ = load_case(case)
    features = [torch.randn(2, 16, *level.shape[2:4], requires_grad=True) for level in logits]
    heads = nn.ModuleList(nn.Conv2d(16, 3 * 8, 1) for _ in logits)
    dense = [head(x).unflatten(1, (3, 8)).permute(0, 1, 3, 4, 2) for head, x in zip(heads, features, strict=True)]
    lazy = [LazyLevel(x, head, 3) for head, x in zip(heads, features, strict=True)]
    results = []
    for levels in (dense, lazy):
        total, parts = make_loss(Hyp())(levels, targets)
        results.append([total, parts, *torch.autograd.grad(total, [*features, *heads.parameters()])])
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-5)


def test_gradients_repeat_to_the_bit_with_crowded_cells_and_several_threads():
    logits, targets, _ = load_case()
    crowd = targets.repeat(300, 1)
    crowd[:, 2:] += torch.rand(len(crowd), 4, generator=torch.Generator().manual_seed(0)) / 100
    loss, threads = make_loss(Hyp()), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        first, *others = [torch.autograd.grad(loss(logits, crowd)[0], logits) for _ in range(4)]
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(others, [first] * 3, atol=0, rtol=0)


@pytest.mark.parametrize("name", BASES)
def test_no_value_is_read_back_from_the_device(name):
    # Tensors on the meta device have no values, so whatever would wait for a GPU raises an error.
    logits, targets, _ = load_case()
    on_device = [level.detach().to("meta").requires_grad_() for level in logits]
    total, _ = make_loss({"iou_type": name, "fl_gamma": 1.5, "obj_pw": 2})(on_device, targets)
    total.backward()
    assert all(level.grad.is_meta for level in on_device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_loss_of_half_precision_logits_is_computed_in_float32(dtype):
    logits, targets, _ = load_case()
    loss, halves = make_loss({"iou_type": "alpha_eiou"}), [level.to(dtype) for level in logits]
    with torch.autocast("cpu", dtype):
        parts = loss(halves, targets)[1]
    torch.testing.assert_close(parts, loss([level.float() for level in halves], targets)[1], atol=1e-6, rtol=0)


def test_focal_cross_entropy_of_a_low_power_survives_certain_predictions():
    logits, targets, _ = load_case()
    certain = [(level.detach() * 200).requires_grad_() for level in logits]
    gradients = torch.autograd.grad(make_loss({"fl_gamma": 0.5})(certain, targets)[0], certain)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_models_that_the_loss_cannot_serve_are_refused():
    with pytest.raises(UserError, match=r"model\.hyp"):
        make_loss(None)
    with pytest.raises(UserError, match="at most 5 output levels"):
        make_loss(Hyp(), [[8, 8]] * 6)


class TestWiseIou:
    def test_the_running_mean_starts_at_one_and_follows_the_iou_loss(self):
        logits, targets, _ = load_case()
        loss = make_loss({"iou_type": "wiou"})
        first = loss(logits, targets)[1]
        total, count = loss.matched_iou.tolist()
        assert loss.running_mean.item() == pytest.approx(0.99 + 0.01 * (1 - total / count))
        assert loss(logits, targets)[1][0] > first[0]

    def test_it_resumes_exactly(self):
        logits, targets, _ = load_case()
        unbroken, resumed = make_loss({"iou_type": "wiou"}), make_loss({"iou_type": "wiou"})
        for _ in range(3):
            unbroken(logits, targets)
        resumed.load_state_dict(unbroken.state_dict())
        assert [resumed(logits, targets)[0] for _ in range(2)] == [unbroken(logits, targets)[0] for _ in range(2)]

    def test_validation_empty_batches_and_overflow_leave_it_alone(self):
        logits, targets, _ = load_case()
        loss = make_loss({"iou_type": "wiou"})
        loss(logits, targets)
        before = loss.running_mean.item()
        loss.eval()(logits, targets)
        with torch.inference_mode():
            loss.train()(logits, targets)
        loss(logits, targets[:0])
        loss([level * torch.nan for level in logits], targets)
        assert loss.running_mean.item() == before

    def test_it_is_the_mean_over_all_ranks_matches(self, monkeypatch):
        other_rank = torch.tensor([30.0, 100])  # its sum of 1 - IoU, and its count
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor: tensor.add_(other_rank))
        logits, targets, _ = load_case()
        loss = make_loss({"iou_type": "wiou"})
        loss(logits, targets[:0])
        assert loss.running_mean.item() == pytest.approx(0.99 + 0.01 * 0.3)


class TestRegisteredLoss:
    TARGETS = torch.tensor([[0, 0, 20 / 256, 20 / 192, 40 / 256, 32 / 192]])  # IoU 0.8, and dw / cw = -0.2

    @pytest.fixture(autouse=True)
    def _restore_table(self):
        yield
        BASES.pop("mine", None)

    def box_part(self, hyp):
        return make_loss(hyp.updated({"box": 1}), [[32, 32], [1, 1], [1, 1]])(blank_logits(), self.TARGETS)[1][0].item()

    def test_terms_are_named_in_yaml_and_overrides_and_take_the_modifiers(self, tmp_path):
        register_loss("mine", lambda pair: [(pair.dw / pair.cw).abs()])
        (tmp_path / "hyp.yaml").write_text("iou_type: Mine")
        assert "mine" in loss_names()
        assert self.box_part(load_hyp(tmp_path / "hyp.yaml")) == pytest.approx(1 - 0.8 + 0.2)
        powered = load_hyp(overrides=["iou_type=alpha_focal_mine"])
        assert self.box_part(powered) == pytest.approx(0.8**0.5 * (1 - 0.8**3 + 0.2**3))

    def test_a_whole_loss_reads_what_it_names_and_takes_no_alpha(self):
        register_loss("mine", lambda pair, image_size: pair.dw.abs() / image_size[1], is_sum=False)
        assert self.box_part(Hyp(iou_type="mine")) == pytest.approx(8 / 256)
        with pytest.raises(UserError, match="mine does not use this key"):
            load_hyp(overrides=["iou_type=mine", "alpha=2"])

    @pytest.mark.parametrize(
        ("name", "function", "message"),
        [
            ("ciou", lambda pair: [], "built-in"),
            ("My-IoU", lambda pair: [], "cannot name a loss"),
            ("focal_mine", lambda pair: [], "cannot name a loss"),
            ("mine", lambda prediction, target: [], "not target"),
        ],
    )
    def test_refusals(self, name, function, message):
        with pytest.raises(UserError, match=message):
            register_loss(name, function)

    def test_a_tensor_in_place_of_a_list_of_terms_is_refused(self):
        register_loss("mine", lambda pair: pair.distance_ratio)
        with pytest.raises(UserError, match="list of penalty terms"):
            self.box_part(Hyp(iou_type="mine"))

    def test_a_mean_in_place_of_a_loss_for_each_pair_is_refused(self):
        register_loss("mine", lambda pair: pair.dw.abs().mean(), is_sum=False)
        with pytest.raises(UserError, match="a value for each pair"):
            self.box_part(Hyp(iou_type="mine"))


@pytest.mark.parametrize(
    ("focus", "weights", "scores"),
    [(0, [1, 1, 1, 1], [0.8, 0.4, 0.25, 0.5]), (1, [1, 0.5, 0.5, 1], [0.8, 0.1, 0.0625, 0.5])],
)
def test_match_focus_prefers_each_objects_best_prediction(focus, weights, scores):
    # Two objects in the middle of their cells. Each matches both anchors of the first level, and nothing else.
    targets = torch.tensor([[0, 0, 100, 100, 40, 32], [0, 0, 204, 52, 16, 16]]) / torch.tensor([1, 1, *[256, 192] * 2])
    hyp = {"iou_type": "iou", "box": 1, "match_focus": focus}
    logits = blank_logits(anchors=2)
    total, (box, _, _) = make_loss(hyp, [[32, 32, 32, 16], [1] * 4, [1] * 4])(logits, targets)
    assert box.item() == pytest.approx(np.average(1 - np.array([0.8, 0.4, 0.25, 0.5]), weights=weights), abs=1e-4)

    # An objectness of 0.5 has a slope of 0.5 minus its target, where the background has 0.5.
    slopes = torch.autograd.grad(total, logits[0])[0][0, ..., 4]
    learned = 0.5 - 0.5 * torch.cat([slopes[:, 12, 12], slopes[:, 6, 25]]) / slopes[0, 0, 0]
    assert learned.tolist() == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("objects", [[], [[0, 0, 0.5, 0.5, 0.001, 0.001]]], ids=["none", "unmatched"])
def test_match_focus_needs_no_match(objects):
    total, _ = make_loss({"match_focus": 2})(blank_logits(anchors=3), torch.tensor(objects).view(-1, 6))
    assert total.isfinite()
