"""`--precision`: what computes in which type, and what happens where a type does not work."""

from unittest.mock import Mock

import pytest
import torch

import train
from models.common import Conv
from tests.training_support import assert_same_run, learner_state, results, tiny_setup, train_in
from utils.errors import UserError
from utils.loss import ComputeLoss
from utils.training.precision import DTYPES, resolve_precision


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_setup(tmp_path_factory.mktemp("tiny")) | {"batch_size": 16}


@pytest.mark.parametrize("precision", DTYPES)
def test_only_the_layers_of_a_training_step_have_the_precision(tiny, tmp_path, monkeypatch, precision):
    layers, logits, convolve, compute = set(), set(), Conv.forward, ComputeLoss.forward

    def recording_layer(self, x):
        output = convolve(self, x)
        if output.requires_grad and len(output) == 16:
            layers.add(output.dtype)
        return output

    def recording_loss(self, levels, targets):
        first = torch.zeros(4, 1, dtype=torch.long)
        logits.update(values.dtype for level in levels for values in (level.objectness, level.at(*first)))
        return compute(self, levels, targets)

    monkeypatch.setattr(Conv, "forward", recording_layer)
    monkeypatch.setattr(ComputeLoss, "forward", recording_loss)
    folder = train_in(tmp_path / "run", tiny, precision=precision, epochs=1)
    assert (layers, logits) == ({DTYPES[precision]}, {torch.float32})
    assert {tensor.dtype for tensor in learner_state(folder)["model"].values()} == {torch.float32, torch.int64}


def test_bfloat16_has_nearly_the_losses_of_float32(tiny, tmp_path):
    exact, mixed = (results(train_in(tmp_path / name, tiny, precision=name))[0] for name in ("fp32", "bf16"))
    assert mixed["train/box_loss"] != exact["train/box_loss"]
    for part in "box", "obj", "cls":
        assert mixed[f"train/{part}_loss"] == pytest.approx(exact[f"train/{part}_loss"], rel=0.03)


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16"), (False, "fp32")])
def test_auto_follows_the_cpu(tiny, tmp_path, monkeypatch, capsys, native, precision):
    monkeypatch.setattr("utils.training.precision.has_bfloat16", lambda device: native)
    train_in(tmp_path / "run", tiny, epochs=1)
    assert f"batch 16, {precision}," in capsys.readouterr().out


def test_a_gpu_before_ampere_gets_float16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert resolve_precision("auto", torch.device("cuda")) == "fp16"
    with pytest.raises(UserError, match="Ampere"):
        resolve_precision("bf16", torch.device("cuda"))


@pytest.fixture
def broken_float16(monkeypatch):
    convolve = torch.nn.Conv2d.forward

    def as_on_a_gtx_1660(self, x):
        output = convolve(self, x)
        return output * torch.nan if output.dtype == torch.float16 else output

    monkeypatch.setattr(torch.nn.Conv2d, "forward", as_on_a_gtx_1660)


def test_the_automatic_batch_is_for_the_precision_that_works(tiny, tmp_path, monkeypatch, broken_float16):
    choose = Mock(return_value=16)
    monkeypatch.setattr("utils.training.preparation.choose_batch_size", choose)
    train_in(tmp_path / "run", tiny, precision="fp16", batch_size=-1, epochs=1)
    assert "fp32" in choose.call_args.args


def test_float16_that_gives_nan_falls_back_to_float32(tiny, tmp_path, capsys, broken_float16):
    folder = train_in(tmp_path / "fp16", tiny, precision="fp16")
    assert "the run uses float32" in capsys.readouterr().err
    assert_same_run(folder, train_in(tmp_path / "fp32", tiny, precision="fp32"))


def test_a_resumed_run_may_change_its_precision(tiny, tmp_path, capsys):
    folder = train_in(tmp_path / "run", tiny, precision="fp16", epochs=1)
    train.run(resume=folder, epochs=2, precision="fp32")
    assert "batch 16, fp32," in capsys.readouterr().out
    assert len(results(folder)) == 2
