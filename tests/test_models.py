"""The networks, against what YOLOv5 v6.1 builds and computes."""

import copy
import gzip
import json
import math
import zlib

import numpy as np
import pytest
import torch
from torch import nn

from models.common import SPP, Conv
from models.levels import DenseLevel
from models.yolo import Model
from tests.model_support import REFERENCE, around, lively_model, pictures, two_levels
from tests.support import ROOT
from utils.checkpoints.loading import build_model, load_checkpoint
from utils.hyp import load_hyp
from utils.loss import ComputeLoss
from utils.yaml_file import find_yaml, read_yaml

CASES = json.loads(gzip.decompress((REFERENCE / "architectures.json.gz").read_bytes()))
SIZES = json.loads((REFERENCE / "model_sizes.json").read_text())
BLOCK_CASES = [name for name, case in CASES.items() if "yaml" in case]
BUNDLED = sorted(path.stem for path in (ROOT / "models").rglob("*.yaml") if path.parent.name != "parts")


def narrow(name):
    return read_yaml(find_yaml(f"{name}.yaml", "models")) | {"width_multiple": 1 / 32, "nc": 3}


def drawn(key, shape):
    """The parameter that the reference outputs were computed with."""
    values = torch.from_numpy(np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape))
    return values.div_(math.sqrt(math.prod(shape[1:]))) if len(shape) > 1 else 1 + 0.1 * values


def test_the_bundled_files_are_v61s_22_and_spp3():
    assert len(SIZES) == 22
    assert set(BUNDLED) == {*SIZES, "yolov3-spp3"}
    assert set(CASES) == {*SIZES, *BLOCK_CASES}


@pytest.mark.parametrize("name", CASES)
def test_keys_shapes_and_outputs_are_v61s(name):
    case = CASES[name]
    blanks = {key: torch.ones(()).expand(shape) for key, shape in case["shapes"].items()}  # spares the random start
    model = Model(case.get("yaml") or f"{name}.yaml", nc=3, weights=blanks)
    assert {key: list(tensor.shape) for key, tensor in model.state_dict().items()} == case["shapes"]

    for key, parameter in model.named_parameters():
        parameter.data = drawn(key, parameter.shape)
    images = torch.from_numpy(np.random.RandomState(0).random_sample((2, 3, case["size"], case["size"])))
    with torch.no_grad():
        levels = model.double().train()(images)
    np.testing.assert_allclose([level[1, :, -1, 0].flatten() for level in levels], case["outputs"], rtol=0, atol=1e-6)

    if size := SIZES.get(name):  # at 80 classes, each anchor of each level has 77 more outputs
        more = sum(77 * model.head.na * (convolution.in_channels + 1) for convolution in model.head.m)
        assert sum(map(torch.numel, model.parameters())) + more == size["parameters"]
        assert model.stride.tolist() == size["strides"]


@pytest.mark.parametrize("name", [*BUNDLED, *BLOCK_CASES])
def test_a_training_step_reaches_every_parameter_and_lowers_the_loss(name):
    torch.manual_seed(0)
    model = Model(CASES[name]["yaml"] if name in BLOCK_CASES else narrow(name)).double()
    model.hyp = load_hyp().updated({"obj": 0, "iou_type": "giou"})  # no target or weight moves with the step
    loss, images = ComputeLoss(model), pictures(2, *[max(2 * int(model.stride.max()), 32)] * 2).double()
    targets = torch.tensor([[index % 2, index % 3, 0.5, 0.5, 0.9 / 2**index, 0.9 / 2**index] for index in range(5)])

    before = loss(model(images, lazy=True), targets)[0]
    before.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert model.get_parameter(next(iter(model.state_dict()))).grad.any()
    rate = 1e-4 / sum(parameter.grad.square().sum() for parameter in model.parameters())  # lowers it by about 1e-4
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= rate * parameter.grad
        assert loss(model(images, lazy=True), targets)[0] < before


def test_spp3_is_yolov3_spp_with_pooling_before_each_output():
    model, plain = Model(narrow("yolov3-spp3")), Model(narrow("yolov3-spp"))
    pools = [index for index, layer in enumerate(model.model) if isinstance(layer, SPP)]
    assert [output - 3 for output in reversed(model.sources[-1])] == pools
    assert all([pool.kernel_size for pool in model.model[index].m] == [5, 9, 13] for index in pools)
    assert model.yaml["backbone"] == plain.yaml["backbone"]
    assert model.yaml["head"][:9] == plain.yaml["head"][:9]
    assert model.stride.tolist() == [8, 16, 32]


@pytest.mark.parametrize("fused", [False, True])
def test_the_stock_weights_give_v61s_output(shared, yolov5n, fused):
    reference = np.load(shared("reference/yolov5n_forward.npz"))
    model = build_model(load_checkpoint(yolov5n))
    with torch.no_grad():
        decoded, _ = (model.fuse() if fused else model)(torch.from_numpy(reference["image"]) / 255)
    np.testing.assert_allclose(decoded, reference["decoded"], rtol=1e-4, atol=1e-4)


def test_the_lazy_head_gives_the_dense_heads_logits_and_gradients():
    model, images = lively_model(two_levels()).double(), pictures(2, 32, 64).double()
    places = torch.tensor([[0, 0, 0, 0], [1, 2, 1, 3], [1, 2, 1, 3], [0, 1, 1, 0]]).T  # one of them twice

    def read(levels):
        values = torch.cat([part.flatten() for level in levels for part in (level.objectness, level.at(*places))])
        return values, torch.autograd.grad(values.sin().sum(), list(model.parameters()))

    logits = model(images)[1]
    assert torch.equal(DenseLevel(logits[0]).at(*places), logits[0][tuple(places)])
    torch.testing.assert_close(read(model(images, lazy=True)), read(map(DenseLevel, logits)))


@pytest.mark.parametrize("name", ["stock rows", *BLOCK_CASES])
def test_fusing_changes_no_output(name):
    model = lively_model(CASES[name]["yaml"] if name in CASES else two_levels())
    fused = copy.deepcopy(model).fuse().fuse()
    assert all(isinstance(block.bn, nn.Identity) for block in fused.modules() if isinstance(block, Conv))
    torch.testing.assert_close(fused(pictures(1, 32, 32)), model(pictures(1, 32, 32)), rtol=1e-4, atol=1e-4)


def test_a_new_head_starts_at_the_base_rates():
    model = Model(two_levels(nc=4))
    for convolution, stride in zip(model.head.m, (8, 16), strict=True):
        priors = torch.tensor([0] * 4 + [math.log(8 / (640 / stride) ** 2)] + [math.log(0.6 / 3)] * 4)
        assert (convolution.bias.view(3, 9) - priors).abs().max() <= convolution.in_channels**-0.5


def test_anchors_follow_the_strides_whatever_their_order():
    pixels = two_levels()["anchors"]
    expected = torch.tensor(pixels).view(2, 3, 2) / torch.tensor([8.0, 16.0]).view(2, 1, 1)
    assert torch.equal(Model(two_levels()).head.anchors, expected)
    assert torch.equal(Model(two_levels(), anchors=pixels[::-1]).head.anchors, expected)
    counted = Model(two_levels(), anchors=3.9).head
    assert (counted.anchors.shape, counted.anchors_are_placeholders) == ((2, 4, 2), True)


def test_the_yaml_chooses_the_activation_for_that_model_alone():
    model = Model(around([-1, 1, "C3", [16]], activation="nn.LeakyReLU(0.1)"))
    assert {block.act.negative_slope for block in model.modules() if isinstance(block, Conv)} == {0.1}
    assert isinstance(Model(around()).model[0].act, nn.SiLU)
