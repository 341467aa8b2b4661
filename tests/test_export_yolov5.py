"""export.py --include yolov5. The records are compared with those in a file that YOLOv5 wrote."""

import os
import subprocess
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor, nn

import export
from benchmarks import sides
from benchmarks.workspace import copy_dataset
from models import catalog
from tests.model_support import around, lively_model, pictures, saved, two_levels
from utils.checkpoints.loading import build_model, load_checkpoint
from utils.checkpoints.unpickling import Inert, read_saved
from utils.datasets.shapes import NAMES, generate_shapes
from utils.errors import UserError
from utils.inference.exported import load_exported

WIDTHS = ["Focus", "DWConv", "BottleneckCSP", "C3TR", "C3SPP", "C3Ghost", "CrossConv", "MixConv2d", "SPP", "GhostConv"]
EVERY_BLOCK = [
    *([-1, 1, name, [16]] for name in WIDTHS),
    *([-1, 2, "Bottleneck", [16]], [[-1, -2], 1, "Concat", [1]], [-1, 1, "GhostBottleneck", [16, 3, 2]]),
    *([-1, 1, "Expand", [2]], [-1, 1, "Contract", [2]], [-1, 1, "nn.BatchNorm2d", []]),
    *([-1, 1, "nn.ZeroPad2d", [[0, 1, 0, 1]]], [-1, 1, "nn.MaxPool2d", [2, 1, 0]]),
]


def exported(model, folder, **options):
    export.run(weights=saved(model, folder / "best.pt"), include="yolov5", imgsz=64, **options)
    return folder / "best_yolov5.pt"


def assert_holds(ours, theirs, path):
    """`ours` has everything that `theirs` has, with equal values."""
    if isinstance(theirs, Inert):
        assert ours.origin == theirs.origin, path
        caches_and_history = {"grid", "anchor_grid", "yaml_file", "hyp", "class_weights", "inplace", "name"}
        wanted = {key: value for key, value in theirs.state.items() if key not in caches_and_history}
        assert_holds(ours.state, wanted, path)
    elif isinstance(theirs, dict):
        for key, value in theirs.items():
            assert_holds(ours[key], value, f"{path}.{key}")
    elif isinstance(theirs, Tensor):
        assert type(ours) is type(theirs), path
        assert torch.equal(ours.double(), theirs.double()), path
    else:
        assert ours == theirs, path


@pytest.mark.parametrize(("half", "dtype"), [(False, torch.float32), (True, torch.float16)])
def test_the_records_are_those_that_yolov5_writes(yolov5n, tmp_path, half, dtype):
    export.run(weights=yolov5n, include="yolov5", imgsz=64, half=half, output=tmp_path)
    ours, theirs = read_saved(tmp_path / "yolov5n_yolov5.pt"), read_saved(yolov5n)
    assert_holds(ours, theirs | {"date": ours["date"]}, "file")
    head = ours["model"].state["_modules"]["model"].state["_modules"]["24"].state
    assert head["_buffers"]["anchors"].dtype == dtype
    assert (head["inplace"], len(head["grid"]), len(head["anchor_grid"])) == (True, 3, 3)


def test_every_block_names_only_classes_of_yolov5_and_torch(tmp_path):
    model = lively_model(around(*EVERY_BLOCK))
    file = exported(model, tmp_path)
    named = {name for name in torch.serialization.get_unsafe_globals_in_checkpoint(file) if "torch.nn." not in name}
    common = {*WIDTHS, "Conv", "Bottleneck", "GhostBottleneck", "Concat", "Expand", "Contract"}
    common = common - {"CrossConv", "MixConv2d"} | {"TransformerBlock", "TransformerLayer"}
    others = {"models.experimental.MixConv2d", "models.yolo.Detect", "models.yolo.Model"}
    assert named == {f"models.common.{name}" for name in common} | others
    assert torch.equal(build_model(load_checkpoint(file))(pictures())[0], model(pictures())[0])


def test_the_yaml_has_fitted_anchors_and_an_activation_that_can_be_called(tmp_path, capsys):
    model = lively_model(two_levels() | {"anchors": 1, "activation": "nn.ReLU"})
    model.head.set_anchors(torch.tensor([[[5, 7]], [[30, 20]]]))
    values = read_saved(exported(model, tmp_path))["model"].state["yaml"]
    assert (values["anchors"], values["activation"]) == ([[5, 7], [30, 20]], "nn.ReLU()")
    assert "must know 'activation'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("architecture", "parts"),
    [
        (around([-1, 1, "SE", []], [-1, 1, "CBAM", []], [-1, 1, "SE", []]), r"SE \(layer 2\), CBAM \(layer 3\)\."),
        (around(head=[[[-1], 1, "DecoupledDetect", ["nc", "anchors"]]]), r"DecoupledDetect \(layer 2\)\."),
        (around(activation="AconC"), r"AconC \(layer 0\)\."),
        (around([-1, 1, "Contract", []]), r"Contract \(layer 2\)\."),  # the plugin's
    ],
)
def test_parts_that_yolov5_lacks_are_refused_by_name(tmp_path, monkeypatch, architecture, parts):
    monkeypatch.setitem(catalog.REGISTERED, "Contract", catalog.Block(nn.Identity, "nothing"))
    weights = saved(lively_model(architecture), tmp_path / "best.pt")
    with pytest.raises(UserError, match=f"parts that YOLOv5 lacks: {parts}"):
        export.run(weights=weights, include=["torchscript", "yolov5"])
    assert list(tmp_path.iterdir()) == [weights]


def test_no_export_replaces_weights_that_were_given(tmp_path):
    weights = [saved(lively_model(around()), tmp_path / name) for name in ("best.pt", "best_yolov5.pt")]
    with pytest.raises(UserError, match="would replace"):
        export.run(weights=weights, include="yolov5")


@pytest.fixture
def peer(tmp_path):
    """Runs a module of the package `yolov5` in its own environment, without a network."""
    if "YOLOV5_IOU_TEST_PEER" not in os.environ:
        pytest.skip("needs the Python of an environment with yolov5")
    python = Path(os.environ["YOLOV5_IOU_TEST_PEER"])
    environment = sides.peer(python, SimpleNamespace(folder=tmp_path)).environment | {"PYTHONPATH": ""}

    def run(*arguments):
        line = [*sides.WITHOUT_NETWORK, python, *map(str, arguments)]
        subprocess.run(line, cwd=tmp_path, env=environment, check=True)

    return run


def test_yolov5_fuses_every_block_and_gives_our_boxes(peer, tmp_path):
    model = lively_model(around(*EVERY_BLOCK)).requires_grad_(False)
    torch.save(pictures(), tmp_path / "images.pt")
    script = """
        import sys, torch
        from yolov5.models import common, experimental
        # As in a clone. The package would import this module twice, and then fuse nothing, in stock weights too.
        sys.modules["models.common"] = common
        model = experimental.attempt_load(sys.argv[1], fuse=True)
        assert not hasattr(model.model[0], "bn")
        torch.save(model(torch.load("images.pt"))[0].detach(), "boxes.pt")
    """
    peer("-c", textwrap.dedent(script), exported(model, tmp_path))
    torch.testing.assert_close(torch.load(tmp_path / "boxes.pt"), model(pictures())[0], rtol=1e-3, atol=1e-3)


def test_yolov5_exports_it_to_onnx_and_trains_from_it(peer, tmp_path):
    model = lively_model(two_levels(), list(NAMES)).requires_grad_(False)
    file = exported(model, tmp_path)
    peer("-m", "yolov5.export", "--weights", file, "--include", "onnx", "--imgsz", 64)
    found = load_exported(file.with_suffix(".onnx"), torch.device("cpu"))(pictures(1))
    torch.testing.assert_close(found, model(pictures(1))[0], rtol=1e-3, atol=1e-3)

    data = copy_dataset(generate_shapes(tmp_path / "shapes", {"train": 4, "val": 4}, side=64), tmp_path / "copy")
    flags = "--imgsz 64 --epochs 1 --batch-size 4 --workers 0 --noplots --noautoanchor --project . --name run"
    peer("-m", "yolov5.train", "--weights", file, "--data", data, *flags.split())
    trained = build_model(load_checkpoint(tmp_path / "run/weights/last.pt")).state_dict()
    kernels = {key: tensor for key, tensor in model.state_dict().items() if tensor.ndim == 4}
    torch.testing.assert_close({key: trained[key] for key in kernels}, kernels, rtol=0, atol=0.01)  # one small step
