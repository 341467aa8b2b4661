"""Blocks of the user's own, and what users do to a model from outside: hooks and pruning."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import train
from models.catalog import REGISTERED, register_block, register_head
from models.common import C3, Conv, autopad
from models.levels import LazyLevel
from models.yolo import Model
from tests.checkpoint_support import refusal
from tests.model_support import around, lively_model, pictures, saved, two_levels
from tests.training_support import learner_state, stop_after_one_epoch, tiny_setup, train_in
from utils.checkpoints.loading import build_model, load_checkpoint
from utils.errors import UserError
from utils.hyp import Hyp
from utils.loss import ComputeLoss
from utils.yaml_file import write_yaml

TARGETS = torch.tensor([[0, 2, 0.5, 0.5, 0.4, 0.3], [1, 0, 0.3, 0.6, 0.1, 0.2]])


@pytest.fixture(autouse=True)
def _forget_blocks():
    yield
    REGISTERED.clear()


class Shrink(nn.Module):
    """Its channels and stride are not among its arguments, and it reads a tensor's value."""

    def __init__(self, c1, c2, k=3):
        super().__init__()
        self.mix, self.pool = Conv(c1, c2, k=1, act=False), nn.AvgPool2d(k, 2, autopad(k))
        self.floor = torch.linspace(0, 1, 3)[1].item()

    def forward(self, x):
        x = self.pool(self.mix(x))
        return torch.cat([x, x.clamp(min=self.floor * x.max().item())], 1)


class Stack(C3):
    pass


class Scale(nn.Module):
    def __init__(self, channels, start=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels, 1, 1), float(start)))

    def forward(self, x):
        return x * self.weight


class Add(nn.Module):
    def forward(self, inputs):
        return sum(inputs)


def test_channels_and_stride_are_measured():
    register_block(Shrink)
    model = Model(around([-1, 1, "Shrink", [48, 5]], [-1, 1, "Conv", [16]], width_multiple=0.5))
    assert (model.model[3].conv.in_channels, model.stride.tolist(), model.model[2].pool.kernel_size) == (48, [8], 5)


def test_the_parameters_names_say_what_a_class_is_given():
    for kind in Stack, Scale, Add:
        register_block(kind)
    model = Model(around([-1, 3, "Stack", [16, False]], [-1, 2, "Scale", [0.5]], [[-1, 1], 1, "Add", []]))
    assert [block.add for block in model.model[2].m] == [False] * 3
    assert [block.weight.flatten().tolist() for block in model.model[3]] == [[0.5] * 16] * 2


def test_a_number_that_may_be_a_channel_count_is_not_passed_as_something_else():
    register_block(Scale)
    with pytest.raises(UserError, match=r"256 looks like a channel count.* takes='in'"):
        Model(around([-1, 1, "Scale", [256]]))
    register_block(Scale, takes="in")
    assert Model(around([-1, 1, "Scale", [256]])).model[2].weight.unique() == 256


def test_a_fault_in_a_block_shows_the_users_line():
    register_block(Add)
    register_block(lambda c1: Scale(c1 + 1), "Wide")
    with pytest.raises(UserError, match=r"(?s)layer 2 \(Wide\) failed:.*return x \* self.weight.*RuntimeError"):
        Model(around([-1, 1, "Wide", []]))
    with pytest.raises(UserError, match="must be a subclass"):
        register_head(Add)


def test_a_checkpoint_keeps_to_the_code_that_it_was_trained_with(tmp_path):
    ours = saved(lively_model(around([-1, 1, "SE", []])), tmp_path / "ours.pt")
    register_block(Scale, "SE")
    theirs = saved(lively_model(around([-1, 1, "SE", []])), tmp_path / "theirs.pt")
    assert [type(build_model(load_checkpoint(path)).model[2]).__name__ for path in (ours, theirs)] == ["SE", "Scale"]
    REGISTERED.clear()
    assert "layer 2 (SE): the model has its own code" in refusal(theirs)


@pytest.mark.parametrize("place", ["model.8", "model.8.m.1", "model.0.bn", "model.0.act"])
@pytest.mark.parametrize("training", [True, False])
def test_a_forward_hook_fires_and_changes_no_result(place, training):
    model = lively_model(two_levels()).train(training).to(memory_format=torch.channels_last)
    model.hyp, seen = Hyp(), []
    assert all(isinstance(level, LazyLevel) for level in model(pictures(), lazy=True))
    expected = ComputeLoss(model)(model(pictures(), lazy=True), TARGETS)
    model.get_submodule(place).register_forward_hook(lambda _, __, output: seen.append(output))
    torch.testing.assert_close(ComputeLoss(model)(model(pictures(), lazy=True), TARGETS), expected)
    assert len(seen) == 1


def test_a_pruned_model_trains_and_fuses():
    model = lively_model(two_levels()).train()
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    for convolution in convolutions:
        prune.l1_unstructured(convolution, "weight", 0.5)
    model.hyp, optimizer, losses = Hyp(), torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(ComputeLoss(model)(model(pictures(), lazy=True), TARGETS)[0])
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert model.head.m[0].weight_orig.grad.any()

    expected = model.eval()(pictures())
    torch.testing.assert_close(model.fuse()(pictures()), expected, rtol=1e-3, atol=1e-3)
    assert all((convolution.weight == 0).float().mean() == 0.5 for convolution in convolutions)


class Standardized(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight / self.weight.std(), self.bias)


CONVOLUTIONS = {
    "pruned": lambda plain: prune.l1_unstructured(plain, "weight", 0.5),
    "parametrized": nn.utils.parametrizations.weight_norm,
    "subclass": lambda plain: Standardized(plain.in_channels, plain.out_channels, 1, bias=False),
}


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_a_conv_that_computes_its_weight_trains_and_keeps_its_output_when_fused(tmp_path, kind):
    @register_block
    class Special(Conv):
        def __init__(self, c1, c2):
            super().__init__(c1, c2)
            self.conv = CONVOLUTIONS[kind](self.conv)

    write_yaml(cfg := tmp_path / "special.yaml", around([-1, 1, "Special", [16]]))
    folder = train_in(tmp_path / "run", tiny_setup(tmp_path, images=4), cfg=cfg)
    model = build_model(load_checkpoint(folder / "weights/best.pt"))
    expected = model(pictures())
    torch.testing.assert_close(model.fuse()(pictures()), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("optimizer", ["Muon", "SGD"])
def test_a_parameter_that_a_block_fixes_stays_fixed_in_a_resumed_run(tmp_path, optimizer):
    @register_block
    class FixedScale(Scale):
        def __init__(self, channels):
            super().__init__(channels)
            self.weight.requires_grad_(False)

    options = tiny_setup(tmp_path, images=8) | {"optimizer": optimizer}
    write_yaml(options["cfg"], around([-1, 1, "FixedScale", []]))
    stop_after_one_epoch(tmp_path / "run", options)
    weights = learner_state(train.run(resume=tmp_path / "run").folder)["model"]
    (scale,) = (tensor for tensor in weights.values() if tensor.shape[1:] == (1, 1))
    assert (scale == 1).all()
