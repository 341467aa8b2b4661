"""What must hold for every row of the table of losses."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from utils.box_pairs import Box, BoxPair
from utils.metrics import BASES, LossSettings, box_loss

IMAGE_SIZE = (480, 640)

every_base = pytest.mark.parametrize("name", BASES)

# Eighths of a pixel, so that equal edges and identical boxes come up, and shifts are exact.
positions, sides = st.integers(-80, 80).map(lambda n: n / 8), st.integers(1, 160).map(lambda n: n / 8)
box_pairs = st.tuples(*[st.tuples(positions, positions, sides, sides)] * 2)

AWKWARD_BOXES = [
    (5, 5, 4, 2),
    (5, 5, 1, 1),  # nested
    (9, 5, 4, 2),  # touching
    (50, 70, 3, 3),  # disjoint
    (5, 5, 0, 0),
    (5, 5, 0, 2),
    (5, 5, 4, 0),
    (0, 0, 0, 0),
    (30_000, 30_000, 60_000, 60_000),
    (-60_000, 5, 60_000, 0.5),
]


def variants(name):
    """The base with each mix of the modifiers that it takes."""
    choices = {"alpha": (0.5, 1, 1.5, 3, 5), "iou_gamma": (0, 0.5), "inner_ratio": (1, 0.7), "shape_scale": (0, 1.5)}
    taken = {key: values for key, values in choices.items() if BASES[name].takes(key)}
    for values in itertools.product(*taken.values()):
        yield LossSettings(iou_type=name, **dict(zip(taken, values, strict=True)))


def evaluate(predictions, targets, settings, image_size=IMAGE_SIZE):
    return box_loss(BoxPair(Box.from_xywh(predictions), Box.from_xywh(targets)), settings, image_size)


def random_pairs(count=200):
    """(2, count, 4) predictions and targets in general position."""
    uniform = torch.rand(2, count, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return uniform * torch.tensor([6, 6, 8, 8]) + 1


@every_base
@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float16, 1), (torch.bfloat16, 1), (torch.float32, 1), (torch.float32, 1e6)]
)
def test_awkward_boxes_give_finite_values_and_gradients(name, dtype, scale):
    pairs = torch.tensor(list(itertools.product(AWKWARD_BOXES, repeat=2))) * scale
    predictions, targets = pairs.to(dtype).unbind(1)
    predictions.requires_grad_()
    for settings in variants(name):
        losses, objectness = evaluate(predictions, targets, settings, image_size=(100_000 * scale,) * 2)
        (gradients,) = torch.autograd.grad(losses.sum(), predictions)
        assert losses.isfinite().all(), settings
        assert gradients.isfinite().all(), settings
        assert ((objectness >= 0) & (objectness <= 1)).all(), settings


@every_base
def test_identical_boxes_have_no_loss_and_are_certain_objects(name):
    boxes = torch.cat([random_pairs()[0].float() * 77.7, torch.tensor(AWKWARD_BOXES)])
    for settings in variants(name):
        losses, objectness = evaluate(boxes, boxes, settings)
        assert losses.abs().max() == 0, settings
        assert objectness.min() == 1, settings


@every_base
@given(pair=box_pairs)
def test_other_boxes_have_a_positive_loss_wherever_they_lie_and_in_a_mirror(name, pair):
    boxes, settings = torch.tensor(pair, dtype=torch.float64), LossSettings(iou_type=name)
    shifted, mirrored = boxes + torch.tensor([300, -20, 0, 0]), boxes * torch.tensor([-1, 1, 1, 1])
    losses = evaluate(*torch.stack([boxes, shifted, mirrored, boxes[:, [1, 0, 3, 2]]], 1), settings).loss.tolist()
    assert (losses[0] > 0) == (pair[0] != pair[1])
    assert losses == pytest.approx([losses[0]] * 4, abs=1e-9)


@every_base
def test_the_unit_of_length_does_not_matter(name):
    predictions, targets = random_pairs()
    for settings in variants(name):
        expected = evaluate(predictions, targets, settings).loss
        in_new_unit = settings.model_copy(update={"nwd_pixels": settings.nwd_pixels / 640} if name == "nwd" else {})
        torch.testing.assert_close(evaluate(predictions / 640, targets / 640, in_new_unit, (0.75, 1)).loss, expected)


@every_base
def test_the_gradient_points_a_shifted_box_at_its_target(name):
    targets = random_pairs()[1]
    shifts = targets[:, 2:] * torch.tensor([0.3, -0.2])
    predictions = torch.cat([targets[:, :2] + shifts, targets[:, 2:]], 1).requires_grad_()
    for settings in variants(name):
        (gradients,) = torch.autograd.grad(evaluate(predictions, targets, settings).loss.sum(), predictions)
        assert ((gradients[:, :2] * shifts).sum(1) > 0).all(), settings


@pytest.mark.parametrize("name", [name for name in BASES if name not in ("ciou", "wiou")])  # these detach by definition
def test_gradients_match_finite_differences(name):
    predictions, targets = random_pairs(12)
    for alpha in (0.5, 1, 3) if BASES[name].takes("alpha") else (1,):
        settings = LossSettings(iou_type=name, alpha=alpha)
        assert torch.autograd.gradcheck(
            lambda boxes, settings=settings: evaluate(boxes, targets, settings).loss.sum(), predictions.requires_grad_()
        )


@every_base
def test_nan_is_passed_on_so_that_training_can_notice(name):
    predictions, targets = torch.tensor([[torch.nan, 5, 4, 2]]), torch.tensor([[5.0, 5, 4, 2]])
    for settings in variants(name):
        assert evaluate(predictions, targets, settings).loss.isnan().all(), settings
