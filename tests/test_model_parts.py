"""Attention, fusion, activations, the decoupled head and backbones, against worked values."""

import math

import numpy as np
import pytest
import torch
from scipy.ndimage import correlate, correlate1d
from scipy.special import expit
from torch import nn

from models.activations import AconC, MetaAconC
from models.attention import CBAM, ECA, SE, CoordAtt, SimAM
from models.backbones import Backbone
from models.fusion import WeightedConcat, WeightedSum
from models.heads import DecoupledDetect
from models.yolo import Model
from tests.model_support import around, edited, lively_model, pictures, saved
from tests.support import ROOT
from utils.checkpoints.loading import build_model, load_checkpoint
from utils.checkpoints.transfer import transfer_weights
from utils.errors import UserError

X = np.random.default_rng(0).normal(size=(16, 5, 7))  # channels, height, width
PARTS = sorted(path.name for path in (ROOT / "models/parts").iterdir())


def randomized(block):
    """The block's output for X with random weights, and those weights as arrays without axes of length 1."""
    torch.manual_seed(0)
    for key, tensor in block.double().eval().state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if "running_var" in key else -1, 1)
    output = block(torch.from_numpy(X)[None])[0].detach().numpy()
    return output, {key: tensor.squeeze().numpy() for key, tensor in block.state_dict().items()}


def mlp(w, values):
    return w["mlp.2.weight"] @ np.maximum(w["mlp.0.weight"] @ values + w["mlp.0.bias"], 0) + w["mlp.2.bias"]


def by_channel(values):
    return values[:, None, None]


def test_se():
    output, w = randomized(SE(16))
    np.testing.assert_allclose(output, 2 * X * by_channel(expit(mlp(w, X.mean((1, 2))))))


def test_eca():
    output, w = randomized(ECA(16))
    logits = correlate1d(X.mean((1, 2)), w["conv.weight"], mode="constant")
    np.testing.assert_allclose(output, 2 * X * by_channel(expit(logits)))
    assert [ECA(channels).conv.kernel_size[0] for channels in (64, 256, 2048)] == [3, 5, 7]


def test_cbam():
    output, w = randomized(CBAM(16, 2, 3))
    x = X * by_channel(2 * expit(mlp(w, X.mean((1, 2))) + mlp(w, X.max((1, 2)))))
    maps = zip((x.mean(0), x.max(0)), w["spatial.weight"], strict=True)
    logits = sum(correlate(pooled, kernel, mode="constant") for pooled, kernel in maps) + w["spatial.bias"]
    np.testing.assert_allclose(output, 2 * x * expit(logits))


def test_coordinate_attention():
    output, w = randomized(CoordAtt(16))

    def gates(means, name):  # from (positions, channels)
        z = (means @ w["conv.weight"].T - w["bn.running_mean"]) / np.sqrt(w["bn.running_var"] + 1e-3)
        z = z * w["bn.weight"] + w["bn.bias"]
        return expit((z * np.clip(z + 3, 0, 6) / 6) @ w[f"{name}.weight"].T + w[f"{name}.bias"])

    rows, columns = gates(X.mean(2).T, "rows"), gates(X.mean(1).T, "columns")
    np.testing.assert_allclose(output, 4 * np.einsum("chw,hc,wc->chw", X, rows, columns))


def test_simam():
    """The mean is 2 and the variance 3, so the paper's energy 4 var / ((t - mean)^2 + 2 var) is 12/7 and 12/15."""
    output = SimAM(1e-12)(torch.tensor([[[[1.0, 1], [1, 5]]]])).flatten()
    assert output.tolist() == pytest.approx(np.array([expit(7 / 12)] * 3 + [5 * expit(15 / 12)]) / expit(0.75))


@pytest.mark.parametrize("kind", [AconC, MetaAconC])
def test_acon_is_the_smooth_maximum_of_two_slopes(kind):
    output, w = randomized(kind(16))
    if kind is MetaAconC:
        w["beta"] = 2 * expit(w["fc2.weight"] @ (w["fc1.weight"] @ X.mean((1, 2)) + w["fc1.bias"]) + w["fc2.bias"])
    lines = np.stack([by_channel(w["p1"]) * X, by_channel(w["p2"]) * X])
    shares = np.exp(by_channel(w["beta"]) * lines)
    np.testing.assert_allclose(output, (lines * shares).sum(0) / shares.sum(0))


def test_weighted_fusion():
    inputs = [torch.full((1, 1, 1, 1), value) for value in (8.0, 100.0, 4.0)]
    for kind, expected in (WeightedSum, [5]), (WeightedConcat, [6, 0, 9]):
        block = kind([1, 1, 1])
        block.w.data = torch.tensor([1.0, -2.0, 3.0])  # a quarter, nothing, three quarters
        assert block(inputs).flatten().tolist() == pytest.approx(expected, rel=1e-4)


def test_the_decoupled_head_gives_each_anchor_its_box_and_its_classes():
    head = DecoupledDetect(2, [[8, 8, 16, 32]], [8]).eval()
    head.set_strides([8], [[8, 8, 16, 32]])
    branches = head.m[0]
    for convolution, bias in (branches.box[-1], [0] * 5 + [0, 0, 0, math.log(3), 2]), (branches.cls[-1], [3, 4, 5, 6]):
        convolution.weight.data.zero_()
        convolution.bias.data = torch.tensor(bias, dtype=torch.float32)
    decoded, _ = head([torch.rand(1, 8, 1, 1)])
    expected = [[4, 4, 8, 8, *expit([0, 3, 4])], [4, 4, 16, 32 * 1.5**2, *expit([2, 5, 6])]]
    np.testing.assert_allclose(decoded[0].detach(), expected, rtol=1e-6)


def test_a_new_decoupled_head_starts_at_the_base_rates():
    model = Model(around(head=[[[-1], 1, "DecoupledDetect", ["nc", "anchors"]]], nc=4)).eval()
    logits = model(torch.zeros(1, 3, 8, 8))[1][0][0, :, 0, 0]
    priors = torch.tensor([0] * 4 + [math.log(8 / 160**2)] + [math.log(0.6 / 3)] * 4)
    assert (logits - priors).abs().max() <= 16**-0.5


@pytest.mark.parametrize("part", ["se", "eca", "cbam", "coordatt", "weighted", "acon", "metaacon"])
def test_a_new_part_leaves_the_pretrained_output_as_it_was(yolov5n, part):
    checkpoint, model = load_checkpoint(yolov5n), Model(f"yolov5n-{part}.yaml").eval()
    transfer_weights(model, checkpoint)
    with torch.no_grad():
        torch.testing.assert_close(model(pictures())[1], build_model(checkpoint)(pictures())[1], rtol=0, atol=0.01)


@pytest.mark.parametrize("name", PARTS)
def test_a_gradient_reaches_every_parameter_of_each_example(name):
    """DDP needs that."""
    model = Model(edited(base=name))
    sum(level.square().mean() for level in model(pictures())).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_timm_backbone_gives_the_librarys_features_for_normalised_images(monkeypatch):
    import timm

    create = timm.create_model
    original = create("mobilenetv3_small_050", features_only=True).eval()
    for norm in (module for module in original.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.running_mean.normal_()

    def from_the_hub(name, pretrained, **settings):
        body = create(name, **settings)
        if pretrained:
            body.load_state_dict(original.state_dict())
        return body

    monkeypatch.setattr(timm, "create_model", from_the_hub)
    model = Model(edited({"backbone": "timm/mobilenetv3_small_050"})).eval()
    start = transfer_weights(model, None)
    assert "from timm/mobilenetv3_small_050" in start.summary
    assert {key.split(".")[1] for key in dict(model.named_parameters()).keys() - start.new_parameters} == {"0"}

    images = pictures()
    expected = original(
        (images - by_channel(torch.tensor([0.485, 0.456, 0.406]))) / by_channel(torch.tensor([0.229, 0.224, 0.225]))
    )
    backbone = nn.SyncBatchNorm.convert_sync_batchnorm(model.model[0])  # which must not lose the activations
    torch.testing.assert_close(backbone(images), dict(zip([2, 4, 8, 16, 32], expected, strict=True)))


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("shufflenet_v2_x0_5", {8: "stage2", 16: "stage3", 32: "conv5"}),
        ("mobilenet_v3_small", {8: "features.3", 16: "features.8", 32: "features.12"}),
        ("resnet18", {4: "layer1", 16: "layer3", 32: "layer4"}),
    ],
)
def test_a_torchvision_backbone_gives_the_classifiers_own_features(monkeypatch, name, nodes):
    from torchvision import models
    from torchvision.transforms.functional import normalize

    original, seen = models.get_model(name).eval(), {}
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: original.state_dict())
    backbone = Backbone(3, f"torchvision/{name}").eval()
    backbone.load_pretrained()
    for stride, node in nodes.items():
        original.get_submodule(node).register_forward_hook(lambda _, __, x, stride=stride: seen.update({stride: x}))
    original(normalize(pictures(), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    features = backbone(pictures())
    torch.testing.assert_close({stride: features[stride] for stride in nodes}, seen)


@pytest.mark.parametrize("name", ["timm/mobilenetv3_small_050", "torchvision/shufflenet_v2_x0_5"])
def test_a_checkpoint_with_a_backbone_opens_and_fine_tunes_without_a_download(monkeypatch, tmp_path, name):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("it used the network"))
    monkeypatch.setattr(Backbone, "load_pretrained", lambda _: pytest.fail("it asked for ImageNet weights"))
    model = Model(edited({"backbone": name})).eval()
    checkpoint = load_checkpoint(saved(model, tmp_path / "model.pt"))
    assert torch.equal(build_model(checkpoint)(pictures())[0], model(pictures())[0])
    assert transfer_weights(Model(checkpoint.architecture), checkpoint).share == 1
    assert transfer_weights(Model(edited({"backbone": name, "pretrained": False})), None).share == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm/hf-hub:someone/model", "is named timm/MODEL or torchvision/MODEL"),
        ("timm/local-dir:/tmp", "is named timm/MODEL or torchvision/MODEL"),
        ("os/system", "is named timm/MODEL or torchvision/MODEL"),
        ("timm/mobilenetv3_smal_100", "Did you mean 'mobilenetv3_small_100'"),
        ("torchvision/fasterrcnn_resnet50_fpn", "torchvision has no backbone"),  # which downloads when it is built
    ],
)
def test_only_the_libraries_own_classifiers_can_be_named(name, message):
    with pytest.raises(UserError, match=rf"layer 0 \(Backbone\): .*{message}"):
        Model(edited({"backbone": name}))


def test_a_failed_download_says_how_to_go_on(monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("torchvision.models.WeightsEnum.get_state_dict", offline)
    with pytest.raises(UserError, match=r"ImageNet weights .*: no route\n.*pretrained: false"):
        transfer_weights(Model(edited({"backbone": "torchvision/shufflenet_v2_x0_5"})), None)


@pytest.mark.parametrize("block", ["SE", "ECA", "CBAM", "CoordAtt", "SimAM"])
def test_a_channel_count_in_an_attention_row_is_not_taken_for_another_argument(block):
    """Other projects write such rows. As SimAM's first argument, 256 would turn the attention off."""
    outputs = [
        lively_model(around([-1, 1, "Conv", [256]], [-1, 1, block, arguments]))(pictures())[0]
        for arguments in ([], [256])
    ]
    assert torch.equal(*outputs)
