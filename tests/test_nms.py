from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from utils.inference import nms
from utils.inference.nms import NmsSettings


def suppress(candidates, settings):
    return nms.suppress([candidates], settings)[0]


def crowd(seed, count, classes=4, objects=30):
    """Candidates that cluster around objects, as a detector's do."""
    rng = np.random.default_rng(seed)
    truths = np.hstack([rng.uniform(-20, 640, (objects, 2)), rng.uniform(4, 250, (objects, 2))])
    boxes = truths[rng.integers(objects, size=count)]
    boxes = boxes + np.tile(boxes[:, 2:], 2) * rng.uniform(-0.3, 0.3, (count, 4))
    return torch.tensor(np.hstack([boxes, rng.random((count, 1 + classes))]), dtype=torch.float32)


def ranked(candidates, settings):
    """All (xyxy, confidence, class) that pass, best first."""
    scores = candidates[:, 5:] * candidates[:, 4:5]
    passing = scores > settings.conf
    if not settings.multi_label:
        passing &= scores == scores.amax(1, keepdim=True)
    row, index = passing.nonzero(as_tuple=True)
    rows = torch.column_stack([ops.box_convert(candidates[row, :4], "cxcywh", "xyxy"), scores[row, index], index])
    return rows[rows[:, 4].argsort(descending=True, stable=True)]


def by_torchvision(candidates, settings):
    rows = ranked(candidates, settings)[:30_000]
    groups = rows[:, 5] * (not settings.agnostic)
    ranks = -torch.arange(len(rows), dtype=torch.float64)  # so that equal confidences have one order
    return rows[ops.batched_nms(rows[:, :4].double(), ranks, groups, settings.iou)][: settings.max_det]


def box(x, y, w, h, confidence, index=0):
    return [x, y, w, h, confidence, *(float(index == other) for other in range(3))]


@given(
    seed=st.integers(0, 1000),
    count=st.sampled_from([0, 1, 2, 40, 900]),
    settings=st.builds(
        NmsSettings,
        conf=st.sampled_from([0.001, 0.25]),
        iou=st.sampled_from([0.0, 0.2, 0.45, 0.6, 0.9, 1.0]),
        max_det=st.sampled_from([1, 300, 5000]),
        agnostic=st.booleans(),
        multi_label=st.booleans(),
    ),
)
def test_equals_torchvision(seed, count, settings):
    candidates = crowd(seed, count)
    torch.testing.assert_close(suppress(candidates, settings), by_torchvision(candidates, settings))


def test_only_the_best_30000_candidates_count():
    candidates = crowd(0, 8000, classes=5, objects=200)
    candidates[-1] = torch.tensor([5000, 5000, 10, 10, 0.01, 0.2, 0, 0, 0, 0])  # far from all, and among the worst
    settings = NmsSettings(conf=0.001, iou=0.3, max_det=100_000, multi_label=True)
    assert len(ranked(candidates, settings)) > nms.MAX_CANDIDATES
    kept = suppress(candidates, settings)
    torch.testing.assert_close(kept, by_torchvision(candidates, settings))
    assert kept[:, 0].max() < 4000


@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.6])
def test_diou_equals_the_textbook_loop(threshold):
    candidates, settings = crowd(1, 900), NmsSettings(conf=0.01, iou=threshold, kind="diou")
    rows = ranked(candidates, settings)
    clashes = (ops.distance_box_iou(rows[:, :4], rows[:, :4]) > threshold) & (rows[:, 5:] == rows[:, 5])
    kept = []
    for index in range(len(rows)):
        if not clashes[index, kept].any():
            kept.append(index)
    torch.testing.assert_close(suppress(candidates, settings), rows[kept])


def soft_nms_by_the_textbook(rows, settings):
    rows, kept = rows.clone(), []
    while len(rows) and len(kept) < settings.max_det:
        best = int(rows[:, 4].argmax())
        kept.append(rows[best])
        rows = torch.cat([rows[:best], rows[best + 1 :]])
        overlaps = ops.box_iou(kept[-1][None, :4], rows[:, :4])[0]
        clashes = (overlaps > settings.iou) & ((rows[:, 5] == kept[-1][5]) | settings.agnostic)
        rows[clashes, 4] *= 1 - overlaps[clashes]
        rows = rows[rows[:, 4] > settings.conf]
    return torch.stack(kept)


@pytest.mark.parametrize("more", [{}, {"conf": 0.01, "multi_label": True, "max_det": 200}, {"agnostic": True}])
def test_soft_nms_equals_the_textbook_loop(more):
    candidates, settings = crowd(2, 400), NmsSettings(kind="soft", **more)
    expected = soft_nms_by_the_textbook(ranked(candidates, settings), settings)
    assert not torch.isin(expected[:, 4], ranked(candidates, settings)[:, 4]).all()  # some were lowered
    torch.testing.assert_close(suppress(candidates, settings), expected)


@pytest.mark.parametrize("more", [{}, {"iou": 0.7, "multi_label": True}, {"agnostic": True}])
def test_voting_equals_the_textbook_loop(more):
    candidates, settings = crowd(3, 600), NmsSettings(kind="vote", **more)
    voters, plain = ranked(candidates, replace(settings, conf=0.001)), by_torchvision(candidates, settings)
    expected = plain.clone()
    for row in expected:
        near = ops.box_iou(row[None, :4], voters[:, :4])[0] >= max(settings.iou, 0.6)
        near &= (voters[:, 5] == row[5]) | settings.agnostic
        row[:4] = (voters[near, :4] * voters[near, 4:5]).sum(0) / voters[near, 4].sum()
    assert (expected - plain).abs().max() > 5
    torch.testing.assert_close(suppress(candidates, settings), expected, atol=1e-3, rtol=0)


def test_voting_and_soft_nms_on_a_worked_example():
    candidates = torch.tensor([box(0, 0, 10, 10, 0.9), box(2, 0, 10, 10, 0.6)])  # IoU = 80 / 120
    assert suppress(candidates, NmsSettings(kind="vote")).tolist() == [pytest.approx([-4.2, -5, 5.8, 5, 0.9, 0])]
    assert suppress(candidates, NmsSettings(conf=0.1, kind="soft"))[:, 4].tolist() == pytest.approx([0.9, 0.2])


@pytest.mark.parametrize("kind", ["iou", "diou", "vote", "soft"])
@pytest.mark.parametrize("max_det", [20, 300])
def test_a_batch_gives_each_image_s_own_result_and_only_that_goes_to_the_host(kind, max_det, monkeypatch):
    batch = [crowd(seed, count) for seed, count in [(0, 0), (1, 700), (1, 700), (2, 3), (0, 0)]]
    settings = NmsSettings(conf=0.05, max_det=max_det, multi_label=True, kind=kind)
    expected = [suppress(candidates, settings) for candidates in batch]
    copied = []
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copied.append(len(tensor)) or tensor)
    found = nms.suppress(batch, settings)
    monkeypatch.undo()
    torch.testing.assert_close(found, expected)
    assert copied == [sum(map(len, expected))] * 2  # the boxes, and their image numbers
    assert [len(rows) for rows in nms.suppress(batch[:1], settings)] == [0]


def test_diou_spares_a_neighbour_that_iou_drops():
    # IoU = 70 / 130 = 0.538, and D = 3² / (13² + 10²) = 0.033
    candidates = torch.tensor([box(0, 0, 10, 10, 0.9), box(3, 0, 10, 10, 0.8)])
    assert len(suppress(candidates, NmsSettings(iou=0.52))) == 1
    assert len(suppress(candidates, NmsSettings(iou=0.52, kind="diou"))) == 2
    assert len(suppress(candidates, NmsSettings(iou=0.50, kind="diou"))) == 1


def test_a_dropped_box_suppresses_nothing():
    chain = torch.tensor([box(3 * step, 0, 10, 10, 1 - step / 2000) for step in range(1201)])
    assert suppress(chain, NmsSettings(iou=0.5))[:, 0].tolist() == [6 * step - 5 for step in range(601)]


def test_classes_are_chosen_before_the_limit_and_by_each_box_s_best():
    candidates = torch.tensor([[0, 0, 9, 9, 1, 0.9, 0, 0.8], box(50, 0, 9, 9, 0.5, 2)])
    assert suppress(candidates, NmsSettings(classes=[2], max_det=1)).tolist() == [[45.5, -4.5, 54.5, 4.5, 0.5, 2]]


def test_tiny_boxes_stay_and_undefined_ones_go():
    candidates = torch.tensor([box(5, 5, 0.5, 0, 0.9), box(np.nan, 5, 9, 9, 0.8), box(70, 5, 9, 9, np.nan)])
    assert suppress(candidates, NmsSettings())[:, :4].tolist() == [[4.75, 5, 5.25, 5]]
