from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision import ops

from models.yolo import Model
from tests.model_support import around, lively_model, pictures
from utils.checkpoints.loading import build_model, load_checkpoint
from utils.errors import UserError
from utils.inference import fused
from utils.inference.nms import NmsSettings
from utils.inference.predictor import Predictor
from utils.inference.preprocessing import Preprocessing
from utils.inference.runtime import Candidates, Ensemble, NetworkRuntime, _prepare, load_runtime
from utils.media.images import read_image

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model(yolov5n):
    return build_model(load_checkpoint(yolov5n))


@pytest.fixture(scope="module")
def zebra(shared):
    return read_image(shared("datasets/coco128/images/train2017/000000000034.jpg"))


@pytest.fixture(scope="module")
def canvases(model, zebra):
    canvas = Predictor(NetworkRuntime(model, CPU), NmsSettings(), (256, 256)).letterbox(zebra.shape[:2]).apply(zebra)
    return np.stack([canvas, np.full_like(canvas, 114), canvas[::-1]])


def dense(model, images):
    with torch.no_grad():
        return model(images)[0]


def as_input(canvases):
    return torch.from_numpy(canvases).permute(0, 3, 1, 2).contiguous() / 255


class BrightPatchRuntime:
    """Finds the white rectangle on each canvas."""

    names, stride, device = ["patch"], 32, CPU
    preprocessing = Preprocessing()

    def __init__(self, input_size=None, batch_size=None):
        self.input_size, self.batch_size, self.shapes = input_size, batch_size, []

    def candidates(self, batch, conf):
        self.shapes.append(batch.shape[:3])
        found = []
        for canvas in batch:
            rows, columns = np.nonzero(canvas[..., 0] > 127)
            corners = [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]] if len(rows) else []
            boxes = ops.box_convert(torch.tensor(corners, dtype=torch.float32).view(-1, 4), "xyxy", "cxcywh")
            found.append(functional.pad(boxes, (0, 2), value=1))
        return Candidates(found)


@pytest.mark.parametrize("runtime", [BrightPatchRuntime(), BrightPatchRuntime((192, 256), 4)], ids=["any", "fixed"])
def test_boxes_come_back_in_each_image_s_own_pixels_and_order(runtime):
    sizes = [(300, 500), (500, 300), (300, 500), (90, 100), (300, 500)]
    boxes = [(10 + 5 * index, 20, 70, 60 + 3 * index) for index in range(len(sizes))]
    images = [np.zeros((*size, 3), np.uint8) for size in sizes]
    for image, (left, top, right, bottom) in zip(images, boxes, strict=True):
        image[top:bottom, left:right] = 255
    found = Predictor(runtime, NmsSettings(), (250, 250))(images)
    np.testing.assert_allclose(np.concatenate(found)[:, :4], boxes, atol=1.5)
    tight = [(3, 160, 256), (1, 256, 160), (1, 256, 256)]
    assert runtime.shapes == ([(4, 192, 256)] * 2 if runtime.input_size else tight)


def test_candidates_are_the_rows_of_v6_1_s_output_that_pass(model, shared):
    reference = np.load(shared("reference/yolov5n_forward.npz"))
    image = reference["image"].squeeze()
    image = image.transpose(1, 2, 0) if image.shape[0] == 3 else image
    decoded = torch.from_numpy(reference["decoded"]).squeeze()
    (found,) = NetworkRuntime(model, CPU).candidates(np.ascontiguousarray(image[None]), 0.01).rows
    assert len(found) > 3
    torch.testing.assert_close(found, decoded[decoded[:, 4] > 0.01], atol=2e-3, rtol=1e-4)


def test_each_image_of_a_batch_gets_its_own_candidates(model, canvases):
    found = NetworkRuntime(model, CPU).candidates(canvases, 0.05).rows
    assert [bool(len(rows)) for rows in found] == [True, False, True]
    for rows, expected in zip(found, dense(model, as_input(canvases)), strict=True):
        torch.testing.assert_close(rows, expected[expected[:, 4] > 0.05], atol=2e-3, rtol=1e-4)


def test_the_model_is_left_as_it_was():
    model = Model("yolov5n.yaml", nc=2)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    NetworkRuntime(model, CPU).candidates(np.zeros((1, 64, 64, 3), np.uint8), 0.5)
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)


def test_augmentation_merges_three_views(model, canvases):
    images = as_input(canvases[:1])  # 192 x 256
    full = dense(model, images)[0, : -3 * 6 * 8]
    views = []
    for source, size, padded in ((images.flip(3), (159, 212), (160, 224)), (images, (128, 171), (128, 192))):
        canvas = torch.full((1, 3, *padded), 114 / 255)
        canvas[..., : size[0], : size[1]] = functional.interpolate(source, size, mode="bilinear")
        views.append(dense(model, canvas)[0])
        views[-1][:, :4] *= torch.tensor([256 / size[1], 192 / size[0]] * 2)
    views[0][:, 0] = 256 - views[0][:, 0]
    expected = torch.cat([full, views[0], views[1][3 * 16 * 24 :]])

    (found,), levels = NetworkRuntime(model, CPU, augment=True).candidates(canvases[:1], 0.01)
    torch.testing.assert_close(found, expected[expected[:, 4] > 0.01], atol=2e-3, rtol=1e-4)
    assert [level.objectness.shape[2:] for level in levels] == [(24, 32), (12, 16), (6, 8)]


def test_half_on_a_cpu_says_that_it_runs_in_float32(model, canvases, capsys):
    found = NetworkRuntime(model, CPU, half=True).candidates(canvases[:1], 0.1).rows
    assert "float32" in capsys.readouterr().err
    torch.testing.assert_close(found, NetworkRuntime(model, CPU).candidates(canvases[:1], 0.1).rows, atol=0, rtol=0)


def test_an_ensemble_pools_its_members(model, canvases):
    members = NetworkRuntime(model, CPU), NetworkRuntime(model, CPU, augment=True)
    first, second = (member.candidates(canvases, 0.1).rows for member in members)
    expected = [torch.cat(pair) for pair in zip(first, second, strict=True)]
    torch.testing.assert_close(Ensemble(members).candidates(canvases, 0.1).rows, expected)


@pytest.mark.parametrize("block", [["BottleneckCSP", [16]], ["MixConv2d", [16]], ["nn.BatchNorm2d", []]])
def test_float16_runs_blocks_whose_batch_norms_are_not_fused(block):
    """What --half does on a GPU, with the CPU's kernels."""
    network = lively_model(around([-1, 1, *block])).requires_grad_(False)
    expected = network(pictures(1))[0]
    _prepare(network, CPU, torch.float16)
    torch.testing.assert_close(network(pictures(1).half())[0], expected, rtol=0.05, atol=0.1)


def test_a_runtime_that_takes_new_weights_equals_one_that_is_built_from_them():
    first, second = (lively_model(around([-1, 1, "BottleneckCSP", [16]]), seed=seed) for seed in (0, 1))
    second.head.set_anchors(torch.rand_like(second.head.anchors) * 40)
    batch = np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)
    runtime = NetworkRuntime(first, CPU)
    for model in second, first:
        runtime.load_weights(model.state_dict())
        found, expected = (one.candidates(batch, 0).rows for one in (runtime, NetworkRuntime(model, CPU)))
        torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_what_cannot_run_together_is_refused(model, yolov5n):
    with pytest.raises(UserError, match="same classes"):
        Ensemble([NetworkRuntime(model, CPU), BrightPatchRuntime()])
    with pytest.raises(UserError, match="same input"):
        Ensemble([BrightPatchRuntime((64, 64)), BrightPatchRuntime((96, 96))])
    with pytest.raises(UserError, match="ONNX"):
        load_runtime([str(yolov5n)], CPU, dnn=True)
    with pytest.raises(UserError, match="no class 1"):
        Predictor(BrightPatchRuntime(), replace(NmsSettings(), classes=[1]), (64, 64))


@pytest.mark.skipif(not fused.HAS_KERNEL, reason="needs oneDNN on an x86 CPU")
@pytest.mark.parametrize("block", [["Conv", [16, 3]], ["GhostConv", [16]], ["CrossConv", [16]], ["DWConv", [16, 5]]])
def test_the_fused_kernel_runs_and_gives_the_plain_network_s_output(block, monkeypatch):
    model = lively_model(around([-1, 1, *block]))
    batch = np.random.default_rng(0).integers(256, size=(2, 64, 96, 3), dtype=np.uint8)
    runtime, expected = NetworkRuntime(model, CPU), dense(model, as_input(batch))
    monkeypatch.setattr(functional, "silu", None)
    torch.testing.assert_close(torch.stack(runtime.candidates(batch, -1).rows), expected, atol=1e-3, rtol=1e-4)


def test_the_running_network_still_calls_hooks_and_gives_gradients(model, canvases):
    runtime, seen = NetworkRuntime(model, CPU), []
    first = runtime.network.model[0]
    for module in first.conv, first.act:
        with module.register_forward_hook(lambda module, *_: seen.append(module)):
            runtime.candidates(canvases[:1, :64, :64], 0.5)
    assert seen == [first.conv, first.act]
    images = as_input(canvases[:1, :64, :64]).requires_grad_()
    runtime.network(images)[0][..., 4].sum().backward()
    assert images.grad.abs().sum() > 0
