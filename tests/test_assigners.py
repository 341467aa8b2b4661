"""SimOTA, and assigners of the user's own."""

import itertools
import math

import pytest
import torch

from models.levels import DenseLevel
from tests.test_loss import load_case, make_loss
from tests.training_support import assert_same_run, results, stop_after_one_epoch, tiny_setup, train_in
from utils import assign
from utils.assign import ASSIGNERS, Assignment, Grid, register_assigner, simota
from utils.errors import UserError
from utils.metrics import loss_names

ONE_LEVEL = Grid(torch.full((1, 1, 2), 4.0), torch.tensor([8.0]), torch.tensor([[8, 8]]), anchor_t=4)


def chosen(logits, targets, grid):
    found = simota([DenseLevel(level) for level in logits], targets, grid)
    return sorted(zip(*(part.tolist() for part in found[:5]), strict=True))


def cells_of(boxes, logits=None):
    """(target, column, row) for xywh `boxes` in cells. At logits of 0, each cell predicts 4 x 4 about its middle."""
    targets = torch.tensor([[0, 0, *box] for box in boxes]) / 8
    logits = torch.zeros(1, 1, 8, 8, 7) if logits is None else logits
    return {(target, column, row) for target, _, _, row, column in chosen([logits], targets, ONE_LEVEL)}


def test_k_is_the_sum_of_the_ious():
    # The IoUs are 0.863 in its own cell, 0.639 to the left, 0.583 below and 0.449 across: 2.53 in all.
    assert cells_of([(3.3, 3.6, 4, 4)]) == {(0, 3, 3), (0, 2, 3)}
    # Each IoU is about 0.09, and k is at least 1.
    assert len(cells_of([(3.3, 3.6, 1.2, 1.2)])) == 1


def test_a_confident_prediction_beats_a_slightly_better_box():
    logits = torch.zeros(1, 1, 8, 8, 7)
    logits[0, 0, 4, 3, 5:] = torch.tensor([4.0, -4])  # saves 0.93 of class cost, against 3 ln(0.639 / 0.583) = 0.28
    assert cells_of([(3.3, 3.6, 4, 4)], logits) == {(0, 3, 3), (0, 3, 4)}


def test_a_contested_prediction_goes_to_the_cheaper_target():
    assert cells_of([(3.3, 3.6, 4, 4), (2.6, 3.55, 4, 4)]) == {(0, 3, 3), (1, 2, 3)}


@pytest.mark.parametrize("box", [(4, 4, 16, 4), (4, 4, 0, 0), (4, 4, 1, 4)])
def test_a_target_that_fits_no_anchor_gets_nothing(box):
    assert cells_of([box]) == set()


def plain_simota(logits, targets, grid):
    """The paper's steps in scalars, over every prediction of the image."""
    claims = {}
    for index, (image, label, *box) in enumerate(targets.tolist()):
        options = []
        for level, maps in enumerate(logits):
            _, anchors, rows, columns, _ = maps.shape
            x, y, w, h = box[0] * columns, box[1] * rows, box[2] * columns, box[3] * rows
            for anchor, row, column in itertools.product(range(anchors), range(rows), range(columns)):
                aw, ah = grid.anchors[level, anchor].tolist()
                if not (-0.5 < x - column < 1.5 and -0.5 < y - row < 1.5 and 1 / 6 < w / aw < 4 and 1 / 6 < h / ah < 4):
                    continue
                px, py, pw, ph, objectness, *classes = maps[int(image), anchor, row, column].double().sigmoid().tolist()
                px, py, pw, ph = column + 2 * px - 0.5, row + 2 * py - 0.5, 4 * pw**2 * aw, 4 * ph**2 * ah
                shared = max(0, min(px + pw / 2, x + w / 2) - max(px - pw / 2, x - w / 2))
                shared *= max(0, min(py + ph / 2, y + h / 2) - max(py - ph / 2, y - h / 2))
                iou = shared / (pw * ph + w * h - shared)
                scores = [math.sqrt(objectness * (score if len(classes) > 1 else 1)) for score in classes]
                cost = -sum(math.log(score if other == label else 1 - score) for other, score in enumerate(scores))
                options.append((cost - 3 * math.log(max(iou, 1e-7)), iou, (level, anchor, row, column)))
        k = max(1, int(sum(sorted(iou for _, iou, _ in options)[-10:])))
        for cost, _, place in sorted(options)[:k]:
            claims.setdefault((image, place), []).append((cost, index))
    return sorted((min(rivals)[1], *place) for (_, place), rivals in claims.items())


@pytest.mark.parametrize("classes", [1, 4])
def test_a_crowded_batch_matches_a_plain_loop_and_is_read_in_chunks(classes, monkeypatch):
    torch.manual_seed(classes)
    grid = Grid(torch.rand(2, 3, 2) * 2 + 0.5, torch.tensor([8.0, 16]), torch.tensor([[8, 6], [4, 3]]), anchor_t=6)
    logits = [torch.randn(2, 3, rows, columns, 5 + classes) / 2 for columns, rows in grid.sizes.tolist()]
    labels = torch.randint(2, (80, 1)), torch.randint(classes, (80, 1))
    targets = torch.cat([*labels, torch.rand(80, 2), torch.rand(80, 2) * 0.6], 1)
    asked, at = [], DenseLevel.at
    monkeypatch.setattr(DenseLevel, "at", lambda self, *place: asked.append(len(place[0])) or at(self, *place))
    monkeypatch.setattr(assign, "SIMOTA_CHUNK", 100)
    expected = plain_simota(logits, targets, grid)
    assert len(expected) > 50
    assert chosen(logits, targets, grid) == expected
    assert max(asked) == 100


@pytest.mark.parametrize("name", [*loss_names(), "alpha_focal_eiou"])
def test_simota_works_with_every_box_loss(name):
    logits, targets, _ = load_case()
    gradients = torch.autograd.grad(make_loss({"iou_type": name, "assigner": "SimOTA"})(logits, targets)[0], logits)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert any(gradient[..., :4].any() for gradient in gradients)


def test_simota_takes_an_empty_batch_and_lets_nan_through():
    logits, targets, _ = load_case()
    loss = make_loss({"assigner": "simota"})
    assert loss(logits, targets[:0])[1].tolist() == make_loss({})(logits, targets[:0])[1].tolist()
    assert loss([level * torch.nan for level in logits], targets)[0].isnan()


def test_a_run_with_simota_resumes_exactly(tmp_path):
    options = tiny_setup(tmp_path) | {"set": ["assigner=simota"]}
    whole = train_in(tmp_path / "whole", options)
    stop_after_one_epoch(tmp_path / "parts", options)
    assert_same_run(whole, train_in(tmp_path / "parts", {"resume": tmp_path / "parts"}))
    assert results(whole)[0] != results(train_in(tmp_path / "plain", options, set=[]))[0]


class TestRegisteredAssigner:
    @pytest.fixture(autouse=True)
    def _restore_table(self):
        yield
        ASSIGNERS.pop("mine", None)

    def loss_with(self, result):
        register_assigner("mine", lambda levels, targets, grid: result)
        logits = [torch.zeros(1, 1, 32 // stride, 64 // stride, 6) for stride in (8, 16, 32)]
        loss = make_loss({"assigner": "mine", "iou_type": "iou", "box": 1}, [[16, 16]] * 3)
        return loss(logits, torch.tensor([[0, 0, 24 / 64, 8 / 32, 16 / 64, 16 / 32]]))[1][0].item()

    def test_positives_come_in_any_order_and_weigh_the_same(self):
        # Cell (1, 0) at stride 16 predicts the target. Cell (2, 0) at stride 8 is 4 pixels off on both axes.
        result = Assignment(*torch.tensor([[0, 1, 0, 0, 1], [0, 0, 0, 0, 2]]).T)
        assert self.loss_with(result) == pytest.approx(3 * (0 + 1 - 144 / 368) / 2)

    @pytest.mark.parametrize(
        ("result", "message"),
        [
            (None, "must return an Assignment"),
            (Assignment(*torch.zeros(5, 1)), "int64"),
            (Assignment(*torch.tensor([[0, 1, 0, 2, 0]]).T), "row that does not exist"),
            (Assignment(*torch.tensor([[0, 0, 0, 0, -1]]).T), "column that does not exist"),
            (Assignment(*torch.tensor([[0, 3, 0, 0, 0]]).T), "level that does not exist"),
        ],
    )
    def test_a_wrong_result_is_refused(self, result, message):
        with pytest.raises(UserError, match=message):
            self.loss_with(result)

    def test_a_built_in_name_is_refused(self):
        with pytest.raises(UserError, match="built-in"):
            register_assigner("simota", simota)
