"""A model's layers, parameters and GFLOPs."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from models.catalog import REGISTERED, Block
from models.flops import count_flops
from models.summary import main, summarize
from models.yolo import Model
from tests.model_support import around, edited
from tests.support import run_script


class Products(nn.Module):
    """The ways in which a user's block multiplies, apart from plain convolutions."""

    def __init__(self, c1):
        super().__init__()
        self.up, self.linear = nn.ConvTranspose2d(c1, c1, 2, 2, groups=2), nn.Linear(c1, 5)

    def forward(self, x):
        tokens = self.linear(self.up(x)[..., :4, :4].flatten(2).mT)  # (batch, 16, 5)
        tokens = functional.scaled_dot_product_attention(tokens, tokens[:, :3], tokens[:, :3])
        return x * torch.bmm(tokens @ tokens.mT, tokens).mean().item()


@pytest.mark.parametrize(
    "architecture",
    [
        edited(base="yolov5s-ghost.yaml"),
        edited(base="yolov5s-transformer.yaml"),
        edited("yolov5s-cbam.yaml", "yolov5s-eca.yaml", "yolov5s-coordatt.yaml", "yolov5s-decoupled.yaml"),
        edited({"backbone": "torchvision/shufflenet_v2_x0_5"}),
        around([-1, 1, "Products", []]),
    ],
)
def test_the_operations_are_those_that_torch_counts(monkeypatch, architecture):
    monkeypatch.setitem(REGISTERED, "Products", Block(Products, "in"))
    model = Model(architecture)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.zeros(2, 3, 96, 96))
    assert sum(count_flops(model, 96)) == counter.get_total_flops() / 2


def test_a_summary_changes_nothing_in_the_model():
    model = Model(edited({"backbone": "torchvision/shufflenet_v2_x0_5"}))
    model.model[1].eval()
    before, random_state = copy.deepcopy(model), torch.get_rng_state()
    assert summarize(model, 50).endswith("at 64 px")
    assert [module.training for module in model.modules()] == [module.training for module in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_script_prints_yolov5ns_published_size(tmp_path):
    printed = run_script("models/yolo.py", "--cfg", "yolov5n.yaml", cwd=tmp_path).stdout
    assert printed.endswith("Model: 25 layers, 1,872,157 parameters, 4.5 GFLOPs at 640 px\n")
    # 16 kernels of 3 x 6 x 6 and a norm's 32 values. Each kernel is applied at 320 x 320 places.
    assert re.search(r"0 +-1 +1 +Conv +\[64, 6, 2, 2\] +16 +1,760 +0\.354\n", printed)


def test_a_wrong_name_is_one_message(capsys):
    assert main(["--cfg", "yolov5q.yaml"]) == 2
    assert "does not exist" in capsys.readouterr().err
