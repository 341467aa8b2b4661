"""Models small enough to build in milliseconds."""

import torch
from torch import nn

from models.yolo import Model
from tests.support import ROOT
from utils.checkpoints.format import Checkpoint, save_checkpoint

REFERENCE = ROOT / "tests/reference"


def around(*rows, **changes):
    """An architecture with `rows` after two Convs (16 channels, stride 4), and one output."""
    stem = [[-1, 1, "Conv", [16, 3, 2]]] * 2
    scale = {"nc": 3, "depth_multiple": 1.0, "width_multiple": 1.0, "anchors": [[10, 13, 16, 30, 33, 23]]}
    return scale | {"backbone": [*stem, *rows], "head": [[[-1], 1, "Detect", ["nc", "anchors"]]]} | changes


def two_levels(nc=3):
    """Outputs at strides 8 and 16, from each kind of row in the stock models."""
    head = [
        [-1, 1, "nn.Upsample", ["None", 2, "nearest"]],
        [[-1, 2], 1, "Concat", [1]],
        [-1, 1, "C3", [8, False]],
        [[7, 4], 1, "Detect", ["nc", "anchors"]],
    ]
    rows = [-1, 1, "Conv", [8, 3, 2]], [-1, 1, "Conv", [8, 3, 2]], [-1, 1, "SPPF", [8, 5]]
    return around(*rows, nc=nc, anchors=[[6, 8, 12, 10, 10, 16], [20, 24, 32, 22, 30, 40]], head=head)


def edited(*edits, **changes):
    """A narrow yolov5n with these edits."""
    return {"base": "yolov5n.yaml", "width_multiple": 0.0625, "nc": 3, "edits": list(edits)} | changes


def pictures(batch=2, height=64, width=64):
    return torch.rand(batch, 3, height, width, generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def lively_model(architecture, names=None, seed=0):
    """In evaluation mode. Unlike a new model's, its norms have statistics and its output depends on the image."""
    torch.manual_seed(seed)
    model = Model(architecture, nc=names and len(names))
    model.names = names or model.names
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 1.0
        norm.weight.uniform_(0.5, 1.5)
        norm.bias.uniform_(-0.5, 0.5)
    for level in range(model.head.nl):
        for convolution, _ in model.head.output_rows(level):
            convolution.bias.zero_()
    model(pictures(4))
    return model.eval()


def as_checkpoint(model):
    return Checkpoint(model.yaml, model.names, dict(model.state_dict()))


def saved(model, path):
    save_checkpoint(as_checkpoint(model), path)
    return path
