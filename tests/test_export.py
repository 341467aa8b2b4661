"""export.py, and val.py and detect.py on its files. Each file is also read with its own library alone."""

import ast
import csv
import json
import os
import shutil
import subprocess
import sys
import textwrap
import zipfile

import cv2
import numpy as np
import onnx
import pytest
import torch
from torchvision.ops import batched_nms, box_convert

import detect
import export
import val
from models.routing import Concat
from tests.detect_support import predictions
from tests.evaluation_support import describe, validate_in, write_scene
from tests.model_support import REFERENCE, around, lively_model, pictures, saved, two_levels
from tests.support import ROOT
from utils.datasets.shapes import generate_shapes
from utils.errors import UserError
from utils.exporting import onnx_nms, workflow
from utils.inference.backends import import_onnxruntime, openvino_core
from utils.inference.exported import Exported, load_exported
from utils.inference.runtime import LoadedModel
from utils.yaml_file import write_yaml

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")

NAMES = ['o\'clock <&> "x"', "고양이"]
FILES = {"onnx": "best.onnx", "torchscript": "best.torchscript", "openvino": "best_openvino_model"}
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model():
    return lively_model(two_levels(), NAMES).requires_grad_(False)


@pytest.fixture(scope="module")
def weights(model, tmp_path_factory):
    return saved(model, tmp_path_factory.mktemp("weights") / "best.pt")


@pytest.fixture(scope="module")
def static(weights):
    """The folder of the weights, with each format at its defaults."""
    paths = export.run(weights=weights, include=list(FILES), imgsz=64)
    assert paths == [str(weights.with_name(name)) for name in FILES.values()]
    return weights.parent


@pytest.fixture(scope="module")
def dynamic(weights, tmp_path_factory):
    export.run(
        weights=weights, include=list(FILES), imgsz=64, dynamic=True, output=(out := tmp_path_factory.mktemp("d"))
    )
    return out


@pytest.fixture(scope="module")
def dataset(weights, tmp_path_factory):
    """Labelled with the model's own best detections, so that its mAP is far from zero."""
    folder = tmp_path_factory.mktemp("dataset")
    generate_shapes(folder, {"val": 3}, side=64)
    options = {"imgsz": 64, "conf_thres": 0.01, "max_det": 10, "save_txt": True, "nosave": True}
    run = detect.run(weights=weights, source=folder / "images/val", project=folder, **options)
    for file in (run / "labels").iterdir():
        file.replace(folder / "labels/val" / file.name)
    write_yaml(folder / "own.yaml", {"val": "images/val", "names": NAMES})
    return folder / "own.yaml"


def exported(weights, folder, kind="onnx", **options):
    export.run(**{"weights": weights, "include": kind, "imgsz": 64, "output": folder} | options)
    return folder / FILES[kind]


def run_onnx(path, images):
    session = import_onnxruntime().InferenceSession(str(path))
    return torch.from_numpy(session.run(["output"], {"images": images.numpy()})[0])


def assert_near(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), expected, rtol=1e-3, atol=1e-3)


def shape_of(value):
    return [side.dim_param or side.dim_value for side in value.type.tensor_type.shape.dim]


def test_onnx_has_v61s_names_and_layout(model, static):
    file = onnx.load(static / "best.onnx")
    onnx.checker.check_model(file, full_check=True)
    assert [(value.name, shape_of(value)) for value in (*file.graph.input, *file.graph.output)] == [
        ("images", [1, 3, 64, 64]),
        ("output", [1, 3 * (8 * 8 + 4 * 4), 7]),
    ]
    assert file.opset_import[0].version == 12
    metadata = {entry.key: ast.literal_eval(entry.value) for entry in file.metadata_props}
    assert metadata == {"names": dict(enumerate(NAMES)), "stride": 16, "imgsz": [64, 64]}
    assert_near(run_onnx(static / "best.onnx", pictures(1)), model(pictures(1))[0])


def test_opencv_reads_the_static_onnx(model, static):
    network = cv2.dnn.readNetFromONNX(str(static / "best.onnx"))
    network.setInput(pictures(1).numpy())
    assert_near(network.forward(), model(pictures(1))[0])


def test_torchscript_has_v61s_config_and_layout(model, static):
    extra = {"config.txt": ""}
    network = torch.jit.load(static / "best.torchscript", _extra_files=extra)
    assert json.loads(extra["config.txt"]) == {"shape": [1, 3, 64, 64], "stride": 16, "names": NAMES, "dynamic": True}
    assert_near(network(pictures(1))[0], model(pictures(1))[0])


def test_openvino_has_v61s_names_and_layout(model, static):
    core = openvino_core()
    network = core.read_model(static / "best_openvino_model/best.xml")
    assert network.get_rt_info(["model_info", "imgsz"]).astype(str) == "[64, 64]"
    compiled = core.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert_near(compiled({"images": pictures(1).numpy()})["output"], model(pictures(1))[0])


def test_ctrl_c_is_no_crash_after_two_openvino_models(static):
    script = """
        import gc, signal, sys
        from utils.detection.api import load
        first, second = load(sys.argv[1]), load(sys.argv[1])
        del first, second
        gc.collect()
        signal.signal(signal.SIGINT, lambda *_: sys.exit(130))
        signal.raise_signal(signal.SIGINT)
    """
    line = [sys.executable, "-c", textwrap.dedent(script), static / FILES["openvino"]]
    assert subprocess.run(line, cwd=ROOT).returncode == 130


def test_no_export_names_the_users_folders(static):
    with zipfile.ZipFile(static / "best.torchscript") as archive:
        contents = [archive.read(name) for name in archive.namelist()]
    contents += [(static / name).read_bytes() for name in ("best.onnx", "best_openvino_model/best.xml")]
    assert not any(str(folder).encode() in content for content in contents for folder in (ROOT, static))


@pytest.mark.parametrize("kind", FILES)
def test_dynamic_takes_any_batch_and_size(model, static, dynamic, kind):
    fixed, free = (load_exported(folder / FILES[kind], CPU) for folder in (static, dynamic))
    by_default = (None, None) if kind == "torchscript" else (1, (64, 64))
    assert (fixed.names, fixed.stride, fixed.batch_size, fixed.input_size) == (NAMES, 16, *by_default)
    assert (free.names, free.stride, free.batch_size, free.input_size) == (NAMES, 16, None, None)
    assert_near(free(pictures(3, 32, 112)), model(pictures(3, 32, 112))[0])


@pytest.mark.parametrize("use", [lambda joined, n: joined[:n], torch.mul], ids=["fails", "differs"])
def test_a_trace_with_a_size_fixed_in_it_says_so(weights, tmp_path, monkeypatch, use):
    monkeypatch.setattr(Concat, "forward", lambda _, inputs: use(torch.cat(inputs, 1), len(inputs[0])))
    file = load_exported(exported(weights, tmp_path, "torchscript"), CPU)
    assert (file.batch_size, file.input_size) == (1, (64, 64))


@pytest.mark.parametrize("kind", ["onnx", "openvino"])
def test_batch_size_and_imgsz_shape_the_input(weights, tmp_path, kind, capsys):
    file = load_exported(exported(weights, tmp_path, kind, batch_size=3, imgsz=[30, 48]), CPU)
    assert (file.batch_size, file.input_size) == (3, (32, 48))
    assert "--imgsz is 32 48" in capsys.readouterr().err


def test_half_stores_float16(model, weights, static, tmp_path):
    export.run(weights=weights, include=list(FILES), imgsz=64, half=True, output=tmp_path)
    output = run_onnx(tmp_path / "best.onnx", pictures(1).half())
    assert output.dtype == torch.float16
    torch.testing.assert_close(output.float(), model(pictures(1))[0], rtol=0.05, atol=0.1)
    assert {tensor.dtype for tensor in torch.jit.load(tmp_path / "best.torchscript").parameters()} == {torch.float16}
    half, full = ((folder / "best_openvino_model/best.bin").stat().st_size for folder in (tmp_path, static))
    assert half < 0.6 * full


@pytest.mark.parametrize("opset", [11, 17, 20])
def test_opset_is_the_files(weights, tmp_path, opset):
    file = onnx.load(exported(weights, tmp_path, opset=opset, nms=True, dynamic=True))
    onnx.checker.check_model(file, full_check=True)
    assert [(entry.domain, entry.version) for entry in file.opset_import] == [("", opset)]


@pytest.mark.parametrize(
    "options", [{}, {"agnostic_nms": True}, {"conf_thres": 0.35, "iou_thres": 0.1}, {"max_det": 5}, {"conf_thres": 1}]
)
def test_nms_keeps_what_torchvision_keeps(model, weights, tmp_path, options):
    found = run_onnx(exported(weights, tmp_path, nms=True, batch_size=2, **options), pictures())
    expected = []
    for image, rows in enumerate(model(pictures())[0]):
        confidence, classes = (rows[:, 4:5] * rows[:, 5:]).max(1)
        table = torch.column_stack(
            [0 * classes + image, box_convert(rows[:, :4], "cxcywh", "xyxy"), confidence, classes]
        )
        table = table[confidence > options.get("conf_thres", 0.25)]
        groups = table[:, 6] * (not options.get("agnostic_nms"))
        kept = batched_nms(table[:, 1:5], table[:, 5], groups, options.get("iou_thres", 0.45))
        expected.append(table[kept[: options.get("max_det")]])
    assert len(found) >= 10 or options == {"conf_thres": 1}
    assert_near(found, torch.cat(expected))


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_block_exports(tmp_path, dynamic):
    widths = ["Focus", "DWConv", "BottleneckCSP", "C3TR", "C3SPP", "C3Ghost", "CrossConv", "MixConv2d"]
    rows = [(name, [16]) for name in widths] + [("GhostBottleneck", [16, 3, 2]), ("Expand", [2]), ("Contract", [2])]
    rows += [("nn.ZeroPad2d", [[0, 1, 0, 1]]), ("nn.MaxPool2d", [2, 1, 0]), ("nn.BatchNorm2d", [])]
    model = lively_model(around(*([-1, 1, *row] for row in rows))).requires_grad_(False)
    export.run(weights=saved(model, tmp_path / "best.pt"), include=list(FILES), imgsz=64, dynamic=dynamic)
    images = pictures(3, 96, 48) if dynamic else pictures(1)
    for name in FILES.values():
        assert_near(load_exported(tmp_path / name, CPU)(images), model(images)[0])


def test_data_replaces_the_names(weights, tmp_path):
    write_yaml(tmp_path / "two.yaml", {"val": "images", "names": ["a", "b"]})
    assert load_exported(exported(weights, tmp_path, data=tmp_path / "two.yaml"), CPU).names == ["a", "b"]
    with pytest.raises(UserError, match="The classes differ"):
        exported(weights, tmp_path, data="coco128.yaml")


@pytest.mark.parametrize(("kind", "half"), [*((kind, False) for kind in FILES), ("onnx", True)])
def test_a_wrong_export_fails_and_leaves_no_file(weights, tmp_path, monkeypatch, kind, half):
    writer = workflow.WRITERS[kind]
    other = lively_model(two_levels(), NAMES, seed=1)
    wrong = writer._replace(write=lambda network, *rest: writer.write(LoadedModel(other), *rest))
    monkeypatch.setitem(workflow.WRITERS, kind, wrong)
    with pytest.raises(UserError, match=f"The {kind} export of .* failed .*its output differs"):
        exported(weights, tmp_path, kind, half=half)
    assert not list(tmp_path.iterdir())


def test_a_wrong_nms_fails_though_no_box_passes_its_threshold(weights, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_nms, "_NMS", onnx_nms._NMS.replace("high = Add", "high = Sub"))
    with pytest.raises(UserError, match="its NMS keeps"):
        exported(weights, tmp_path, nms=True, conf_thres=1)


def test_the_command_fails_loudly_keeps_the_earlier_file_and_starts_no_telemetry(weights, tmp_path):
    """In a new process, since OpenVINO reports home as it is imported. A hook stops any use of the network."""
    broken = lively_model(two_levels())
    broken.head.m[0].bias.data[0] = torch.nan
    saved(broken, tmp_path / "broken.pt")
    (tmp_path / "broken.onnx").write_text("earlier")
    (tmp_path / "home").mkdir()
    script = """
        import os, sys
        def watch(event, arguments):
            runs_telemetry = event == "exec" and "openvino_telemetry" in getattr(arguments[0], "co_filename", "")
            if runs_telemetry or event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
                os._exit(99)
        sys.addaudithook(watch)
        import export
        sys.exit(export.main())
    """
    flags = ["--weights", weights, tmp_path / "broken.pt", "--include", "onnx", "openvino", "--output", tmp_path]
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *flags, "--img", "32"],
        cwd=ROOT,
        env=os.environ | {"HOME": str(tmp_path / "home")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2, result.stderr
    assert result.stdout.count("Exported") == 2
    assert result.stderr.startswith("Error: The onnx export of ")
    assert result.stderr.count("\n") == 1
    assert (tmp_path / "broken.onnx").read_text() == "earlier"
    assert not list((tmp_path / "home").iterdir())  # where both runtimes would keep an identifier


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": "engine"}, "--include engine is not offered"),
        ({"simplify": True}, "--simplify is not offered"),
        ({"nms": True}, "--nms is for ONNX only"),
        ({"conf_thres": 0.5}, "only with --nms"),
        ({"batch_size": 4096}, "export with --dynamic"),
        ({"weights": "best.onnx"}, "an export already"),
        ({"weights": ["a/best.pt", "b/best.pt"]}, "the same name"),
    ],
)
def test_what_cannot_be_done_is_refused(weights, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        export.run(**{"weights": weights, "output": tmp_path} | options)
    assert not list(tmp_path.iterdir())


def detections(weights, dataset, folder, **options):
    run = detect.run(
        weights=weights, source=dataset.parent / "images/val", imgsz=64, save_csv=True, project=folder, **options
    )
    with (run / "predictions.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    return [row["name"] for row in rows], [[float(row[key]) for key in ("xmin", "ymax", "confidence")] for row in rows]


@pytest.mark.parametrize("kind", [*FILES, "dnn", "nms", "batch"])
def test_detect_finds_the_same_under_the_models_own_names(weights, static, dataset, tmp_path, kind):
    made = {"nms": {"nms": True}, "batch": {"batch_size": 2}}.get(kind)
    file = exported(weights, tmp_path, **made) if made else static / FILES.get(kind, "best.onnx")
    names, values = detections(file, dataset, tmp_path, dnn=kind == "dnn", max_det=20)
    expected_names, expected_values = detections(weights, dataset, tmp_path, max_det=20)
    assert set(names) == set(NAMES)
    assert names == expected_names
    np.testing.assert_allclose(values, expected_values, atol=0.02)


def score(weights, dataset, folder, **options):
    return val.run(weights=weights, data=dataset, imgsz=64, noplots=True, project=folder, **options)[0][3]


@pytest.mark.parametrize("kind", FILES)
def test_val_scores_a_dynamic_export_as_the_weights(weights, dynamic, dataset, tmp_path, kind):
    expected = score(weights, dataset, tmp_path)
    assert expected > 0.01
    assert score(dynamic / FILES[kind], dataset, tmp_path) == pytest.approx(expected, abs=1e-3)


def test_val_scores_static_exports_alike_with_and_without_dnn(static, dataset, tmp_path):
    scores = [score(static / name, dataset, tmp_path) for name in ("best.onnx", "best_openvino_model")]
    scores += [score(static / "best.onnx", dataset, tmp_path, dnn=True)]
    scores += [score([static / "best.onnx", static / "best.torchscript"], dataset, tmp_path, dnn=True)]
    assert scores == pytest.approx([scores[0]] * 4, abs=1e-3)
    assert scores[0] > 0.5


@pytest.mark.parametrize("name", FILES.values())
def test_exports_of_the_first_release_still_run(tmp_path, name):
    """That release made them from `save_detector`'s network, for 64 pixels."""
    shutil.unpack_archive(REFERENCE / "format-1-exports.zip", tmp_path)
    write_scene(tmp_path, "val/a", [(0, 1, 1), (1, 4, 2), (2, 2, 5)])
    assert validate_in(tmp_path / "val", data=describe(tmp_path), weights=tmp_path / name)["map"] == pytest.approx(1)
    folder = detect.run(weights=tmp_path / name, source=tmp_path / "images/val", project=tmp_path, save_json=True)
    found = sorted(
        (one["name"], round(one["xmin"]), round(one["ymax"])) for one in predictions(folder)[0]["detections"]
    )
    assert found == [("blue", 20, 52), ("green", 36, 28), ("red", 12, 20)]


def test_dnn_refuses_a_dynamic_file(dynamic):
    with pytest.raises(UserError, match="without --dynamic"):
        load_exported(dynamic / "best.onnx", CPU, dnn=True)


def test_an_onnx_file_without_names_has_numbered_classes(static, tmp_path, capsys):
    file = onnx.load(static / "best.onnx")
    del file.metadata_props[:]
    onnx.save(file, tmp_path / "bare.onnx")
    assert load_exported(tmp_path / "bare.onnx", CPU).names == ["0", "1"]
    assert "carries no class names" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["cut.onnx", "cut.torchscript", "cut.xml"])
def test_a_damaged_export_gets_one_line(tmp_path, name):
    (tmp_path / name).write_bytes(b"\x08\x07 cut short")
    with pytest.raises(UserError, match=r"^.* is damaged, or is not an exported detector .*$"):
        load_exported(tmp_path / name, CPU)


class Saving(torch.nn.Module):
    def __init__(self, target):
        super().__init__()
        self.target = target

    def forward(self, images):
        torch.save(images, self.target)
        return (images,)


def test_torchscript_that_is_more_than_a_trace_is_not_run(tmp_path):
    torch.jit.script(Saving(str(tmp_path / "ran"))).save(tmp_path / "code.torchscript")
    with pytest.raises(UserError, match="more than a traced network"):
        load_exported(tmp_path / "code.torchscript", CPU)
    assert not (tmp_path / "ran").exists()


def test_torchscript_names_may_be_a_dict_with_text_keys(static, tmp_path):
    """As YOLOv5's latest releases write them."""
    names = {"1": "dog", "0": "cat"}
    config = json.dumps({"shape": [1, 3, 64, 64], "stride": 16, "names": names})
    torch.jit.load(static / "best.torchscript").save(tmp_path / "new.torchscript", _extra_files={"config.txt": config})
    assert load_exported(tmp_path / "new.torchscript", CPU).names == ["cat", "dog"]


def test_the_check_runs_without_tf32(weights, tmp_path, monkeypatch):
    """A stand-in for a GPU, whose output is off wherever TF32 is allowed."""
    run = Exported.__call__
    monkeypatch.setattr(Exported, "__call__", lambda *given: run(*given) + 0.04 * torch.backends.cudnn.allow_tf32)
    assert exported(weights, tmp_path, "torchscript").exists()
    assert torch.backends.cudnn.allow_tf32
