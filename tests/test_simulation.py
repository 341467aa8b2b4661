import csv
import math

import numpy as np
import pytest
import torch
from PIL import Image

import simulate
from tests.support import run_script
from utils import simulation
from utils.errors import UserError
from utils.metrics import LossSettings
from utils.simulation import Cases, alpha_curve, descend, make_cases


def test_the_cases_are_those_of_the_paper():
    cases = make_cases(5000)
    assert cases.starts.shape == cases.targets.shape == (4, 1_715_000)
    radii = (cases.points - 10).norm(dim=1)
    assert radii.max() < 3
    assert (radii < 1.5).float().mean() == pytest.approx(1 / 4)
    assert cases.points.mean(0).tolist() == pytest.approx([10, 10], abs=0.01)
    assert (cases.starts - cases.targets).abs().sum(0).mean() == pytest.approx(3.9, abs=0.05)


@pytest.mark.parametrize(
    ("name", "at_50", "at_200"),
    [("iou", 3.43, 3.32), ("giou", 1.05, 0.016), ("diou", 1.57, 0.028), ("ciou", 1.36, 0.004), ("eiou", 1.08, 0.002)],
)
def test_errors_agree_with_an_independent_trial_on_250_random_points(name, at_50, at_200):
    share, turn = torch.rand(2, 250, generator=torch.Generator().manual_seed(0))
    offsets = 3 * share.sqrt() * torch.stack([(2 * math.pi * turn).cos(), (2 * math.pi * turn).sin()])
    cases = make_cases(250)
    cases.starts[:2] = (10 + offsets).repeat_interleave(343, 1)
    errors = descend(cases, LossSettings(iou_type=name), name).errors
    assert errors[50] == pytest.approx(at_50, abs=0.01)
    assert errors[200] == pytest.approx(at_200, rel=0.005, abs=0.001)


@pytest.mark.parametrize(
    ("name", "slope"),
    [("diou", 4 / 10 - 4 * 6 / 100), ("mpdiou", 2 * 2 * 2 / 800), ("nwd", math.exp(-2 / 0.4) / 0.4)],
)
def test_the_first_step_of_a_box_two_units_beside_its_target(name, slope):
    start, target = torch.tensor([[12.0, 10, 1, 1], [10, 10, 1, 1]])[..., None]
    path = descend(Cases(start[:2].T, start, target), LossSettings(iou_type=name), name).path
    assert path[0, 0] - path[1, 0] == pytest.approx(0.1 * 2 * slope, abs=2e-6)


def test_chunks_do_not_change_the_result_even_with_a_running_mean(monkeypatch):
    monkeypatch.setattr(simulation, "STEP_SIZES", (0.1,) * 20)
    cases, settings = make_cases(4), LossSettings(iou_type="wiou")
    whole = descend(cases, settings, "wiou")
    monkeypatch.setattr(simulation, "CHUNK", 400)
    np.testing.assert_allclose(descend(cases, settings, "wiou").errors, whole.errors, rtol=1e-3)


@pytest.mark.parametrize("alpha", [0.5, 1, 3])
def test_alpha_curves(alpha):
    curve = alpha_curve(alpha)
    np.testing.assert_allclose(curve.losses, 1 - curve.ious**alpha, atol=1e-6)
    np.testing.assert_allclose(curve.slopes, alpha * curve.ious ** (alpha - 1), rtol=1e-5)


def test_a_run_prints_and_writes_its_errors_and_draws_four_pictures(tmp_path, capsys):
    result = simulate.run(losses=["IoU", "eiou:inner_ratio=1.2,iou_gamma=0", "iou"], points=12, project=tmp_path)
    with (tmp_path / "exp/errors.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["iteration", "iou", "eiou:inner_ratio=1.2"]
    assert rows[-1][0] == "200"
    assert float(rows[-1][2]) < 0.01 < 3 < float(rows[-1][1])
    assert f"{float(rows[-1][1]):.3f}" in capsys.readouterr().out

    plain = result.descents[0]  # IoU alone moves only the boxes that touch their target
    assert plain.final_errors[0] < 1 < 4 < plain.final_errors[-1]
    assert (plain.path == plain.path[0]).all()
    for name in ("errors", "starts", "paths", "alphas"):
        assert np.asarray(Image.open(result.folder / f"{name}.png")).std() > 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"losses": ["ciou", "eiuo"]}, "--losses eiuo: .*Did you mean 'eiou'"),
        ({"losses": "eiou:box=0.1"}, "box has no effect"),
        ({"losses": "eiou:2"}, "expected KEY=VALUE"),
        ({"points": 10**9}, "points"),
        ({"alphas": [0]}, "alphas"),
    ],
)
def test_bad_options_are_refused_before_any_work(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        simulate.run(project=tmp_path, **options)
    assert not any(tmp_path.iterdir())


def test_the_command_refuses_without_a_traceback(tmp_path):
    result = run_script("simulate.py", "--loss", "eiou", "--points", "0", status=2, cwd=tmp_path)
    assert "points: Input should be greater than or equal to 1" in result.stderr
