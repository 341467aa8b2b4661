"""Training with all its fast paths, against the plain computation. Each single path is tested with its module."""

import copy
import os

import pytest
import torch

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
