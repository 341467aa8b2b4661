"""Every bundled part through a whole run: resumed, on two ranks, and exported. Parts share a model to save time."""

import json
import subprocess

import numpy as np
import pytest
import torch

import export
from tests.model_support import edited, lively_model, pictures, saved
from tests.support import ROOT
from tests.test_distributed import LOOPBACK, TORCHRUN
from tests.training_support import assert_same_run, learner_state, stop_after_one_epoch, tiny_setup, train_in
from utils.exporting.checking import sample_images
from utils.inference.backends import import_onnxruntime
from utils.yaml_file import read_yaml, write_yaml

MODELS = {
    "attention": ["se", "eca", "cbam", "coordatt", "simam", "weighted", "decoupled"],
    "mobilenetv3": ["mobilenetv3", "acon"],
    "shufflenetv2": ["shufflenetv2", "metaacon"],
    "ghostnet": ["ghostnet"],
}


def architecture(name):
    parts = [read_yaml(ROOT / f"models/parts/yolov5s-{part}.yaml") for part in MODELS[name]]
    edits = [edit | {"pretrained": False} if "backbone" in edit else edit for p in parts for edit in p.get("edits", [])]
    return edited(*edits, activation=parts[-1].get("activation", "nn.SiLU()"))


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    tiny = tiny_setup(folder, images=8) | {"project": folder}
    for name in MODELS:
        write_yaml(folder / f"{name}.yaml", architecture(name))
    return {name: tiny | {"cfg": folder / f"{name}.yaml", "name": name} for name in MODELS}


def test_no_part_is_left_out():
    names = {f"yolov5s-{part}.yaml" for parts in MODELS.values() for part in parts}
    assert names == {path.name for path in (ROOT / "models/parts").iterdir()}


@pytest.mark.parametrize("name", MODELS)
def test_every_layer_learns_and_the_run_resumes_exactly(options, name, tmp_path):
    stop_after_one_epoch(tmp_path / "parts", options[name])
    before = learner_state(tmp_path / "parts")["model"]
    whole = train_in(tmp_path / "whole", options[name])
    assert_same_run(whole, train_in(tmp_path / "parts", {"resume": tmp_path / "parts"}))
    after = learner_state(whole)["model"]
    learned = [key for key in before if key.endswith(("weight", "bias", ".w", ".p1"))]
    assert {key.split(".")[1] for key in learned if not torch.equal(before[key], after[key])} == {
        key.split(".")[1] for key in learned
    }


def test_two_ranks_keep_identical_weights(options, tmp_path):
    jobs = {name: [job | {"epochs": 1}] for name, job in options.items()}
    (tmp_path / "jobs.json").write_text(json.dumps(jobs, default=str))
    command = [*TORCHRUN, ROOT / "tests/rank_script.py", tmp_path]
    ended = subprocess.run(command, env=LOOPBACK, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    for name in MODELS:
        assert not set(first[name]["files"]) & set(second[name]["files"])
        torch.testing.assert_close(first[name]["weights"], second[name]["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_onnx_gives_the_models_output_at_another_size(name, tmp_path):
    model = lively_model(architecture(name))
    for parameter in model.parameters():  # a new gate is 1 whatever its input
        if not parameter.any():
            parameter.data.normal_(std=0.01)
    model.train()(torch.cat([sample_images(3, 192, 192), pictures(3, 192, 192)]))  # statistics of 2x2 cells blow up
    model.eval()
    (path,) = export.run(weights=saved(model, tmp_path / "model.pt"), include=["onnx"], imgsz=64, dynamic=True)
    images = pictures(3, 64, 96)
    (output,) = import_onnxruntime().InferenceSession(path).run(None, {"images": images.numpy()})
    np.testing.assert_allclose(output, model(images)[0].detach(), rtol=1e-3, atol=1e-3)
