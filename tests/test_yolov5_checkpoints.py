"""Checkpoints that YOLOv5, its forks and its relatives wrote: each gives its own outputs, or is named and refused."""

import argparse
import json
import math
import pathlib
import pickle
import zipfile

import dill
import numpy as np
import pytest
import torch
from torch import nn

import train
import val
from models.common import Conv
from models.yolo import Model
from tests.checkpoint_support import Call, pickled, refusal
from tests.model_support import around, lively_model, pictures, saved, two_levels
from tests.training_support import results, tiny_setup, train_in
from utils.checkpoints.folded import has_folded_norms, restore_norms
from utils.checkpoints.loading import build_model, load_checkpoint
from utils.checkpoints.transfer import transfer_weights
from utils.datasets.shapes import NAMES as SHAPES
from utils.yaml_file import read_yaml

PETS = ["cat", "dog", "bird"]


@pytest.fixture
def model():
    return lively_model(two_levels(), PETS)


@pytest.fixture(scope="module")
def run_options(tmp_path_factory):
    return tiny_setup(tmp_path_factory.mktemp("setup"), images=4)


def rewritten(path, old, new):
    """`path`, with `old` replaced in its pickle."""
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in content for content in records.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in records.items():
            archive.writestr(name, content.replace(old, new) if name.endswith(".pkl") else content)
    return path


def output_of(path, images=None):
    with torch.no_grad():
        return build_model(load_checkpoint(path))(pictures() if images is None else images)[0]


@pytest.mark.parametrize("kind", [pathlib.WindowsPath, pathlib.PosixPath, pathlib.PureWindowsPath])
@pytest.mark.parametrize("module", [b"pathlib", b"pathlib._local"])  # the second is Python 3.13's
def test_paths_of_any_system_do_not_matter(model, tmp_path, kind, module):
    options = argparse.Namespace(save_dir=Call(kind, "C:\\", "runs"))
    torch.save({"model": pickled(model), "opt": options, "best_fitness": np.array([0.5])}, tmp_path / "first.pt")
    path = rewritten(tmp_path / "first.pt", b"%b\n" % kind.__module__.encode(), module + b"\n")
    torch.testing.assert_close(load_checkpoint(path).weights, model.state_dict())


def test_the_ema_and_v7s_numbered_names_are_taken(model, tmp_path):
    average = pickled(lively_model(two_levels(), seed=1))
    average.names = {1: "dog", 0: "cat", 2: "bird"}
    torch.save({"model": pickled(model), "ema": average}, tmp_path / "last.pt")
    checkpoint = load_checkpoint(tmp_path / "last.pt")
    assert checkpoint.names == PETS
    torch.testing.assert_close(checkpoint.weights, average.state_dict(), rtol=0, atol=0)


def test_anchors_and_an_activation_that_the_yaml_does_not_say_are_kept(model, tmp_path):
    for block in (module for module in model.modules() if isinstance(module, Conv)):
        block.act = nn.LeakyReLU(0.1)
    model.head.anchors *= 2
    expected = model(pictures())[0]
    torch.save({"model": pickled(model)}, path := tmp_path / "edited.pt")
    assert torch.equal(build_model(load_checkpoint(path))(pictures())[0], expected)


@pytest.mark.parametrize("release", ["v6.1", "v7"])
def test_yolov5s_unfinished_runs_validate_and_fine_tune(shared, run_options, tmp_path, release):
    weights = shared(f"weights/tiny-{release}-unfinished.pt")
    val.run(data=run_options["data"], weights=weights, imgsz=64, noplots=True, project=tmp_path, name="val")
    assert json.loads((tmp_path / "val/metrics.json").read_text())["images"] == 8

    folder = train_in(tmp_path / "tuned", run_options, weights=weights, cfg="", epochs=1, freeze=1)
    assert math.isfinite(results(folder)[0]["train/box_loss"])
    start, end = (load_checkpoint(path).weights for path in (weights, folder / "weights/best.pt"))
    torch.testing.assert_close(end["model.0.conv.weight"], start["model.0.conv.weight"], check_dtype=False)


@pytest.mark.parametrize("name", ["v3.1", "v5.0", "v6.1-fused"])
def test_older_and_fused_files_give_their_releases_output(shared, name):
    images = torch.from_numpy(np.load(shared("reference/yolov5n_forward.npz"))["image"]) / 255
    expected = np.load(shared("reference/tiny_forward.npz"))[name]
    np.testing.assert_allclose(output_of(shared(f"weights/tiny-{name}.pt"), images), expected, rtol=1e-4, atol=1e-3)


def leaky_everywhere(model):
    for module in model.modules():
        if hasattr(module, "act"):
            module.act = nn.LeakyReLU(0.1)


CHANGED_IN_THE_SOURCE = {
    "LeakyReLU, in BottleneckCSP too": leaky_everywhere,
    "one block's own activation": lambda model: setattr(model.model[2], "act", nn.Mish()),
    "one Conv without an activation": lambda model: setattr(model.model[1], "act", nn.Identity()),
    "a slope": lambda model: setattr(model.model[0], "act", nn.LeakyReLU(0.3)),
    "an epsilon": lambda model: setattr(model.model[0].bn, "eps", 0.1),
    "an upsampling mode": lambda model: setattr(model.model[4], "mode", "bilinear"),
    "a padding mode": lambda model: setattr(model.model[1].conv, "padding_mode", "reflect"),
    "a shortcut": lambda model: setattr(model.model[2].m[0], "add", False),
}


@pytest.mark.parametrize("change", CHANGED_IN_THE_SOURCE)
def test_the_pickled_modules_decide_and_survive_fine_tuning(tmp_path, change):
    rows = [-1, 1, "BottleneckCSP", [16]], [-1, 1, "Conv", [8, 3, 2]], [-1, 1, "nn.Upsample", [None, 2, "nearest"]]
    model = lively_model(around(*rows), PETS)
    unchanged = model(pictures())[0]
    CHANGED_IN_THE_SOURCE[change](model)
    expected = model(pictures())[0]
    assert (expected - unchanged).abs().max() > 0.1
    torch.save({"model": pickled(model)}, path := tmp_path / "fork.pt")
    assert torch.equal(output_of(path), expected)

    checkpoint = load_checkpoint(path)
    tuned = Model(checkpoint.architecture)
    tuned.names = PETS
    transfer_weights(tuned, checkpoint)
    assert torch.equal(output_of(saved(tuned, tmp_path / "ours.pt")), expected)


class Swirl(nn.Module):
    """A fork's module without weights."""


@pytest.mark.parametrize("place", ["0.act", "2.extra", "4.m", "5"])
def test_a_module_that_we_cannot_reproduce_is_refused(model, tmp_path, place):
    parent, _, name = f"model.{place}".rpartition(".")
    model.get_submodule(parent).add_module(name, Swirl())
    torch.save({"model": pickled(model)}, tmp_path / "fork.pt")
    assert f"has a Swirl at model.{place}" in refusal(tmp_path / "fork.pt")


def test_a_forks_block_is_not_taken_for_ours_of_the_same_name(tmp_path):
    torch.save({"model": pickled(lively_model(around([-1, 1, "SimAM", []])))}, tmp_path / "fork.pt")
    assert "has its own code for this module. Register its class" in refusal(tmp_path / "fork.pt")


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])
@pytest.mark.parametrize("pickler", [pickle, dill], ids=["pickle", "dill"])
def test_each_way_of_pickling_loads(model, tmp_path, zipped, pickler):
    expected, path = model(pictures())[0], tmp_path / "model.pt"
    content = {"model": pickled(model), "best_fitness": np.array([0.5])}
    torch.save(content, path, pickler, _use_new_zipfile_serialization=zipped)
    assert torch.equal(output_of(path), expected)


@pytest.mark.parametrize("package", [b"yolov5.models.", b"detector.vendor.v5.", b"__main__."])
def test_the_classes_may_lie_in_any_package(model, tmp_path, package):
    expected = model(pictures())[0]
    torch.save({"model": pickled(model)}, tmp_path / "model.pt")
    assert torch.equal(output_of(rewritten(tmp_path / "model.pt", b"cmodels.", b"c" + package)), expected)


def test_a_model_saved_alone_or_in_wrappers_loads(model, tmp_path):
    expected, wrapper = model(pictures())[0], nn.ModuleDict({"model": pickled(model)})
    wrapper.yaml, wrapper.names = model.yaml, ["a", "b", "c"]  # AutoShape copies both
    for content, names in (model, PETS), ({"model": nn.DataParallel(model)}, PETS), (wrapper, ["a", "b", "c"]):
        torch.save(content, path := tmp_path / "model.pt")
        assert torch.equal(output_of(path), expected)
        assert load_checkpoint(path).names == names


@pytest.mark.parametrize("block", ["C3", "BottleneckCSP", "GhostConv", "DWConv"])
def test_a_fused_model_keeps_its_function_when_training_starts(tmp_path, block):
    original = lively_model(around([-1, 1, block, [16]]), PETS).fuse()
    expected = original(pictures())[1]
    torch.save({"model": pickled(original)}, tmp_path / "fused.pt")
    checkpoint = load_checkpoint(tmp_path / "fused.pt")
    model = Model(checkpoint.architecture)
    model.names = PETS
    transfer_weights(model, checkpoint)
    assert has_folded_norms(model)
    restore_norms(model, pictures())
    assert not has_folded_norms(model)
    torch.testing.assert_close(model.eval()(pictures())[1], expected, rtol=0, atol=1e-4)
    if block != "BottleneckCSP":  # whose own norm is never folded, and has the statistics of other images
        torch.testing.assert_close(model.train()(pictures()), expected, rtol=0, atol=1e-4)


def test_training_starts_from_the_function_of_a_fused_file(run_options, tmp_path):
    """With no updates, only the statistics of the new norms can move the output."""
    original = lively_model(two_levels(), list(SHAPES)).fuse()
    torch.save({"model": pickled(original)}, weights := tmp_path / "fused.pt")
    still = {"set": ["lr0=0", "warmup_bias_lr=0"], "noautoanchor": True, "epochs": 4}
    folder = train_in(tmp_path / "run", run_options | still, weights=weights, cfg="")
    before, after = (output_of(path)[..., 4:] for path in (weights, folder / "weights/last.pt"))
    assert (after - before).abs().mean() < 0.015  # 0.044 with norms that keep their first statistics


@pytest.mark.parametrize(("width", "is_warned"), [(0.5, True), (0.25, True), (0.0625, False)])
def test_weights_of_another_size_are_called_nearly_from_scratch(run_options, tmp_path, capsys, width, is_warned):
    weights = saved(Model(read_yaml(run_options["cfg"]) | {"width_multiple": width}), tmp_path / "start.pt")
    train.run(**run_options | {"weights": weights}, check=True)
    assert ("NEARLY TRAINING FROM SCRATCH" in capsys.readouterr().err) == is_warned


class ClassificationModel(nn.Module):
    pass


def test_a_file_of_another_kind_is_named_with_the_next_step(model, tmp_path):
    path = tmp_path / "best.pt"
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4062133\n")
    assert "is a Git LFS pointer, not the weights. Run 'git lfs pull'" in refusal(path)

    torch.jit.trace(nn.ReLU(), pictures()).save(path)
    assert "is a TorchScript export" in refusal(path)

    torch.save({"model": ClassificationModel()}, path)
    assert "is a classification model" in refusal(path)

    pickled(model)
    for zipped in True, False:
        torch.save({"model": model}, path, pickle_protocol=4, _use_new_zipfile_serialization=zipped)
        assert "leave out pickle_protocol" in refusal(path)

    for last_row, message in [
        (["Detect", ["nc"]], "a model of the ultralytics package"),
        (["Segment", ["nc", 32, 256]], "a model of the ultralytics package"),
        (["Segment", ["nc", "anchors", 32, 256]], "a segmentation model"),
    ]:
        model.yaml["head"][-1][2:] = last_row
        model.yaml["anchors"] = 3 if "anchors" in last_row[1] else None
        torch.save({"model": model}, path)
        assert message in refusal(path)


def test_a_segmentation_model_gives_its_layers_to_a_detector(model, tmp_path):
    model.yaml["head"][-1][2:] = "Segment", ["nc", "anchors", 32, 256]
    model.head.m = nn.ModuleList(nn.Conv2d(8, 3 * (5 + 3 + 32), 1) for _ in range(2))
    torch.save({"model": pickled(model)}, tmp_path / "seg.pt")
    detector = Model(two_levels())
    start = transfer_weights(detector, load_checkpoint(tmp_path / "seg.pt"))
    torch.testing.assert_close(detector.model[:-1].state_dict(), model.model[:-1].state_dict())
    assert start.summary.splitlines()[1:] == ["New layers: 8 (Detect)"]
