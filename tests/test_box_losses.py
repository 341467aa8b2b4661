"""The values of the box losses, against figures and code from elsewhere."""

import math

import pytest
import torch
from torchvision import ops

from utils.box_pairs import Box, BoxPair
from utils.errors import UserError
from utils.metrics import LossSettings, bbox_iou, box_loss

# As xywh, prediction first.
A = (1, 1, 2, 2), (2, 1, 2, 2)
B = (5, 5, 4, 2), (5.5, 4.5, 3, 3)
C = (0, 0, 1, 2), (3, 1, 2, 1)
IOU_B = 6 / 11


def loss(pair, iou_type, **keys):
    prediction, target = torch.tensor(pair, dtype=torch.float32)
    return 1 - bbox_iou(prediction, target[None], x1y1x2y2=False, iou_type=iou_type, **keys).item()


def evaluate(pair, running_mean=1.0, **keys):
    """The loss, the objectness target and the gradient, in float64."""
    prediction, target = (torch.tensor(box, dtype=torch.float64, requires_grad=True) for box in pair)
    result = box_loss(
        BoxPair(Box.from_xywh(prediction), Box.from_xywh(target)), LossSettings(**keys), (30, 40), running_mean
    )
    assert not result.objectness.requires_grad
    return result.loss.item(), result.objectness.item(), torch.autograd.grad(result.loss, prediction)[0]


def random_corners(count, seed):
    corner, size = torch.rand(2, count, 2, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return torch.cat([corner * 10, corner * 10 + size * 8 + 0.5], 1)


@pytest.mark.parametrize(
    ("iou_type", "alpha", "expected"),
    [
        ("iou", None, (0.666667, 0.454545, 1.000000)),
        ("giou", None, (0.666667, 0.537879, 1.644444)),
        ("diou", None, (0.743590, 0.474545, 1.377358)),
        ("ciou", None, (0.743590, 0.478091, 1.401476)),
        ("eiou", None, (0.743590, 0.648157, 1.586741)),
        ("focal_eiou", None, (0.429312, 0.478695, 0.000000)),
        ("alpha_iou", None, (0.962963, 0.837716, 1.000000)),
        ("alpha_giou", None, (0.962963, 0.838295, 1.267643)),
        ("alpha_diou", None, (0.963418, 0.837724, 1.053736)),
        ("alpha_ciou", None, (0.963418, 0.837724, 1.053750)),
        ("alpha_eiou", None, (0.963418, 0.839340, 1.057952)),
        ("eiou", 0.5, (0.700000, 0.986206, 2.236517)),
        ("siou", None, (0.766298, 0.480420, 1.355936)),
        ("piou", None, (0.727254, 0.481941, 1.790389)),
        ("interpiou", None, (0.686469, 0.467747, 1.093983)),
    ],
)
def test_worked_values(iou_type, alpha, expected):
    assert [loss(pair, iou_type, alpha=alpha) for pair in (A, B, C)] == pytest.approx(expected, abs=1e-6)


def shape_cost(width_gap, height_gap):
    return (1 - math.exp(-width_gap)) ** 4 + (1 - math.exp(-height_gap)) ** 4


def wise_gain(outlier_degree):
    return outlier_degree / (2.7 * 1.7 ** (outlier_degree - 2.7))


@pytest.mark.parametrize(
    ("pair", "iou_type", "keys", "expected"),
    [
        (A, "log_iou", {}, math.log(3)),
        (C, "log_iou", {}, -math.log(1e-7)),
        (B, "shape_iou", {}, 1 - IOU_B + 0.5 / 25 + shape_cost(1 / 4, 1 / 3) / 2),
        # C's target is 2 x 1, so kw = 4/3 and kh = 2/3. The box around both is 4.5 x 2.5.
        (C, "shape_iou", {"shape_scale": 1}, 1 + (9 * 2 / 3 + 4 / 3) / 26.5 + shape_cost(1 / 3, 2 / 3) / 2),
        # B's corners: (3, 4) against (4, 3), and (7, 6) against (7, 6).
        (B, "mpdiou", {"image_size": (6, 8)}, 1 - IOU_B + 2 / 100),
        (C, "mpdiou", {"image_size": (6, 8)}, 1 + (2.5**2 + 1.5**2 + 3.5**2 + 0.5**2) / 100),
        (A, "wiou", {}, wise_gain(2 / 3) * 2 / 3 * math.exp(1 / 13)),
        (B, "nwd", {}, 1 - math.exp(-1 / 12.8)),
        (C, "nwd", {"nwd_pixels": 2}, 1 - math.exp(-math.sqrt(10.5) / 2)),
        # At 1.5 times their size A's boxes are 3 x 3, and share 2 x 3. D is still that of the unscaled boxes.
        (A, "diou", {"inner_ratio": 1.5}, 1 - 6 / 12 + 1 / 13),
        (A, "giou", {"inner_ratio": 0.5}, 1),
        (A, "log_iou", {"inner_ratio": 1.5}, math.log(2)),
        (A, "wiou", {"inner_ratio": 1.5}, wise_gain(1 / 2) / 2 * math.exp(1 / 13)),
        (A, "alpha_focal_diou", {"inner_ratio": 1.5}, math.sqrt(1 / 3) * (1 - 1 / 8 + 1 / 13**3)),
        (A, "nwd", {"iou_gamma": 2}, (1 - math.exp(-1 / 12.8)) / 9),
    ],
)
def test_values_worked_by_hand(pair, iou_type, keys, expected):
    assert loss(pair, iou_type, **keys) == pytest.approx(expected, rel=1e-6, abs=1e-6)


def test_wise_iou_takes_gradient_from_neither_its_gain_nor_the_enclosing_box():
    value, _, gradient = evaluate(A, running_mean=0.25, iou_type="wiou")
    factor = wise_gain(8 / 3) * math.exp(1 / 13)
    assert value == pytest.approx(factor * 2 / 3)
    # With the overlap o = 2 + dx, IoU = o / (4 - o), whose slope is 4/9 at o = 1.
    assert gradient[0].item() == pytest.approx(factor * (-4 / 9 + 2 / 3 * -2 / 13))


@pytest.mark.parametrize(
    ("flag", "oracle"),
    [
        ("GIoU", ops.generalized_box_iou_loss),
        ("DIoU", ops.distance_box_iou_loss),
        ("CIoU", ops.complete_box_iou_loss),
    ],
)
def test_values_and_gradients_agree_with_torchvision(flag, oracle):
    predictions, targets = random_corners(500, 0).requires_grad_(), random_corners(500, 1)
    ours, theirs = 1 - bbox_iou(predictions.T, targets, **{flag: True}), oracle(predictions, targets)
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)
    gradients = [torch.autograd.grad(losses.sum(), predictions) for losses in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=0)


def test_all_pairs_agree_with_torchvision():
    first, second = random_corners(30, 0).float(), random_corners(20, 1).float()
    pairs = BoxPair(Box.from_xyxy(first[:, None]), Box.from_xyxy(second))
    torch.testing.assert_close(pairs.iou, ops.box_iou(first, second))
    torch.testing.assert_close(pairs.iou - pairs.distance_ratio, ops.distance_box_iou(first, second))


def test_a_root_finds_no_empty_area_around_nested_boxes():
    outer = random_corners(200, 0).float()
    inner = outer + torch.tensor([0.1, 0.2, -0.3, -0.1])
    for first, second in ((inner, outer), (outer, inner)):
        assert bbox_iou(first.T, second, GIoU=True, alpha=0.5).equal(bbox_iou(first.T, second, alpha=0.5))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"iou_type": "eiou"}, 1 - 0.648157),
        ({"iou_type": "alpha_focal_eiou"}, 1 - 0.648157),
        ({"iou_type": "alpha_focal_eiou", "obj_target": "powered"}, 1 - 0.839340),
        ({"iou_type": "alpha_focal_eiou", "obj_target": "iou"}, IOU_B),
        ({"iou_type": "log_iou"}, IOU_B),
        ({"iou_type": "wiou"}, IOU_B),
        ({"iou_type": "nwd"}, math.exp(-1 / 12.8)),
    ],
)
def test_objectness_targets(keys, expected):
    assert evaluate(B, **keys)[1] == pytest.approx(expected, abs=1e-6)


class TestBboxIouArguments:
    def test_one_box_of_corners_against_many_gives_plain_iou(self):
        scores = bbox_iou(torch.tensor([0, 0, 2, 2]), torch.tensor([[1, 0, 3, 2], [0, 0, 2, 2], [5, 5, 6, 6]]))
        assert scores.tolist() == pytest.approx([1 / 3, 1, 0])

    def test_positions_are_those_of_v6_1(self):
        prediction, target = torch.tensor(B)
        score = bbox_iou(prediction, target[None], False, False, False, True, 1e-7)
        assert score.item() == pytest.approx(1 - 0.478091, abs=1e-6)

    def test_four_boxes_are_read_by_column(self):
        predictions, targets = random_corners(4, 2), random_corners(4, 3)
        expected = ops.generalized_box_iou(predictions, targets).diagonal()
        torch.testing.assert_close(bbox_iou(predictions.T, targets, GIoU=True), expected)

    @pytest.mark.parametrize(
        ("keywords", "message"),
        [
            ({"CIoU": True, "EIoU": True}, "one loss, not ciou and eiou"),
            ({"CIoU": True, "iou_type": "siou"}, "one loss, not ciou and siou"),
            ({"iou_type": "mpdiou"}, "needs image_size"),
            ({"iou_type": "alpha_eiou", "alpha": 1}, "turns off the alpha_"),
            ({"SIoU": True}, "unknown key 'SIoU'"),
        ],
    )
    def test_refusals(self, keywords, message):
        with pytest.raises(UserError, match=message):
            bbox_iou(torch.ones(4), torch.ones(1, 4), **keywords)

    def test_rows_in_place_of_columns_are_refused(self):
        with pytest.raises(UserError, match=r"not \(3, 4\) and \(3, 4\)"):
            bbox_iou(torch.ones(3, 4), torch.ones(3, 4))


class TestFaultsOfCirculatingSnippets:
    def test_alpha_raises_the_distance_ratio_and_not_its_lengths(self):
        assert loss(A, "alpha_diou") - loss(A, "alpha_iou") == pytest.approx(0.000455, abs=1e-6)

    @pytest.mark.parametrize(("flag", "expected"), [("GIoU", 1.267643), ("EIoU", 1.057952)])
    def test_flags_take_alpha(self, flag, expected):
        assert loss(C, None, alpha=3, **{flag: True}) == pytest.approx(expected, abs=1e-6)

    @pytest.mark.parametrize("alpha", [0.5, 0.7, 1.5])
    def test_a_box_that_is_too_small_gets_a_positive_penalty(self, alpha):
        penalty = loss(((0, 0, 1, 1), (0, 0, 2, 2)), "eiou", alpha=alpha) - (1 - 0.25**alpha)
        assert penalty == pytest.approx(2 * 0.25**alpha, abs=1e-6)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_half_precision_does_not_overflow_even_under_autocast(self, dtype):
        prediction, target = torch.tensor(B, dtype=dtype) * 256
        with torch.autocast("cpu", dtype):
            score = bbox_iou(prediction, target[None], x1y1x2y2=False, EIoU=True, alpha=3)
        assert score.dtype == torch.float32
        assert 1 - score.item() == pytest.approx(0.839340, abs=1e-6)

    def test_ciou_of_identical_boxes_is_one_with_any_epsilon(self):
        box = torch.tensor([3.0, 4, 9, 7])
        assert bbox_iou(box, box[None], CIoU=True, eps=1e-9).item() == 1

    def test_a_root_of_zero_leaks_no_nan_into_the_gradient(self):
        # A disjoint pair of one size: IoU and both side terms are 0, which leaves the root of D = 9 / (16 + 1).
        value, _, gradient = evaluate(((0, 0, 1, 1), (3, 0, 1, 1)), iou_type="eiou", alpha=0.5)
        assert value == pytest.approx(1 + 3 / 17**0.5)
        assert gradient[0].item() == pytest.approx(-(1 / 17**0.5 - 12 / 17**1.5))
        assert gradient.isfinite().all()

    def test_the_focal_weight_does_not_push_a_poor_box_away(self):
        poor = (0, 0, 2, 2), (1.6, 0, 2, 2)  # IoU 1/9
        gradient = evaluate(poor, iou_type="focal_eiou")[2]
        assert gradient[0] < 0
        torch.testing.assert_close(gradient, evaluate(poor, iou_type="eiou")[2] / 3)

    @pytest.mark.parametrize("obj_target", ["base", "powered", "iou"])
    def test_a_disjoint_box_is_no_object_although_its_focal_loss_is_zero(self, obj_target):
        assert evaluate(C, iou_type="focal_eiou", obj_target=obj_target)[:2] == (0, 0)
