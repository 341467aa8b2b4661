"""Training with all its fast paths, against the plain computation. Each single path is tested with its module."""

import copy
import os

import pytest
import torch

from models.recompute import normalize_and_activate
from models.yolo import Model
from tests.support import ROOT, run_script
from tests.training_support import as_flags, results, tiny_setup, train_in
from utils.hyp import Hyp
from utils.loading.batches import Batch
from utils.loss import ComputeLoss
from utils.options.train import TrainOptions
from utils.training.auto_recipe import AutoRecipe
from utils.training.loop import Learner
from utils.training.ranks import Ranks


def test_a_step_has_the_loss_and_gradients_of_the_whole_head_on_contiguous_tensors():
    torch.manual_seed(0)
    model = Model("yolov5n.yaml", nc=3)
    model.hyp = Hyp()
    images = torch.randint(256, (2, 128, 128, 3), dtype=torch.uint8)
    targets = torch.tensor([[0, 2, 0.5, 0.5, 0.7, 0.6], [1, 0, 0.3, 0.6, 0.1, 0.2]])
    plain = copy.deepcopy(model)
    total, parts = ComputeLoss(plain)(plain(images.permute(0, 3, 1, 2).contiguous() / 255), targets)
    total.backward()

    learner = Learner(model, AutoRecipe(model.hyp, TrainOptions(), None, 1), Ranks(torch.device("cpu")), "fp32")
    learner.begin_epoch()
    torch.testing.assert_close(learner.backward(Batch(images, targets, []), last_of_update=True)[:3], parts)
    for fast, slow in zip(model.parameters(), plain.parameters(), strict=True):
        assert (fast.grad - slow.grad).norm() < 2e-3 * slow.grad.norm()


def test_the_benchmarks_baseline_does_the_same_work(tmp_path):
    options = tiny_setup(tmp_path) | {"epochs": 1, "batch_size": 16, "precision": "fp32"}
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    run_script("benchmarks/plain.py", "train", *as_flags(options), cwd=tmp_path, env=environment)
    (plain,), (fast,) = results(tmp_path / "runs/train/exp"), results(train_in(tmp_path / "fast", options))
    for column in (f"{split}/{part}_loss" for split in ("train", "val") for part in ("box", "obj", "cls")):
        assert fast[column] == pytest.approx(plain[column], rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_recomputed_batch_norm_has_torchs_values_and_gradients_and_stores_half(dtype):
    torch.manual_seed(0)
    norm, activation = torch.nn.BatchNorm2d(6, eps=1e-3, momentum=0.03), torch.nn.SiLU()
    torch.nn.init.normal_(norm.weight), torch.nn.init.normal_(norm.bias)
    x = (torch.randn(4, 6, 9, 7) * 3 + 1).to(dtype, memory_format=torch.channels_last)
    slope, found, stored = torch.randn(4, 6, 9, 7), [], []
    for function in normalize_and_activate, lambda x, norm, activation: activation(norm(x)):
        own_x, own_norm, saved = x.clone().requires_grad_(), copy.deepcopy(norm), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t.shape) or t, lambda t: t):
            output = function(own_x, own_norm, activation)
        (output * slope).sum().backward()
        found.append([output, own_x.grad, own_norm.weight.grad, own_norm.bias.grad, *own_norm.buffers()])
        stored.append(saved.count(x.shape))
    tolerance = 1e-4 if dtype == torch.float32 else 0.03
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)
    assert stored == [1, 2]
