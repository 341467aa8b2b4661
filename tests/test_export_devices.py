"""export.py's formats for small devices: int8, NCNN and LiteRT. Each file is also read with its own library alone."""

import ast
import re
import shutil
import zipfile
from collections import Counter
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import detect
import export
from tests.detect_support import predictions
from tests.evaluation_support import COLOURS, describe, save_detector, validate_in, write_scene
from tests.model_support import REFERENCE, around, lively_model, pictures, saved, two_levels
from utils.errors import UserError
from utils.exporting import int8, workflow
from utils.inference.backends import import_onnxruntime, openvino_core
from utils.inference.exported import load_exported
from utils.yaml_file import read_yaml, write_yaml

CELLS = [(0, 1, 1), (1, 4, 2), (2, 2, 5)]
CPU = torch.device("cpu")

needs_converter = pytest.mark.skipif(not find_spec("litert_torch"), reason="needs the large extra 'tflite'")


@pytest.fixture
def detector(tmp_path, monkeypatch):
    """It finds the three objects of val exactly."""
    monkeypatch.chdir(tmp_path)
    write_scene(tmp_path, "val/a", CELLS)
    write_scene(tmp_path, "train/b", CELLS[:2])
    describe(tmp_path, train="images/train")
    return save_detector(tmp_path / "best.pt", options={"imgsz": 64})


@pytest.fixture(scope="module")
def photos(shared, coco128, tmp_path_factory):
    """Eight photos to calibrate on, and twenty others."""
    folder = tmp_path_factory.mktemp("photos")
    files = sorted(shared("datasets/coco128/images/train2017").glob("*.jpg"))
    for name, chosen in ("train", files[-8:]), ("val", files[:20]):
        (folder / f"{name}.txt").write_text("\n".join(map(str, chosen)))
    write_yaml(folder / "data.yaml", {"train": "train.txt", "val": "val.txt", "names": read_yaml(coco128)["names"]})
    return folder / "data.yaml"


def printed_scores(output):
    """For each export: the points lost, the model's mAP and the export's."""
    lines = re.findall(r"It (lost|gained) (\S+) points of mAP50-95 on val: (\S+) for the model, (\S+) for", output)
    return [(float(lost) * (1 if way == "lost" else -1), float(model), float(own)) for way, lost, model, own in lines]


def boxes_of(weights):
    [entry] = predictions(detect.run(weights=weights, source="images/val", save_json=True, nosave=True))
    return sorted((one["name"], round(one["xmin"]), round(one["ymax"])) for one in entry["detections"])


def test_int8_is_small_keeps_the_map_and_prints_what_val_finds(yolov5n, photos, tmp_path, capfd):
    common = {"weights": yolov5n, "imgsz": 256, "output": tmp_path, "data": photos}
    [in_float] = export.run(include="onnx", **common)
    files = export.run(include=["onnx", "openvino"], int8=True, **common)
    assert files == [str(tmp_path / name) for name in ("yolov5n_int8.onnx", "yolov5n_int8_openvino_model")]
    scores = printed_scores(capfd.readouterr().out)
    expected, *maps = (
        100 * validate_in(tmp_path / "val", data=photos, weights=file, exist_ok=True)["map"]
        for file in [in_float, *files]
    )
    assert expected > 20
    assert scores == [pytest.approx((expected - own, expected, own), abs=0.02) for own in maps]
    assert maps == pytest.approx([expected] * 2, abs=3)  # twenty photos give a noisy figure

    for weights in "yolov5n_int8.onnx", "yolov5n_int8_openvino_model/yolov5n_int8.bin":
        assert (tmp_path / weights).stat().st_size < 0.35 * (tmp_path / "yolov5n.onnx").stat().st_size
    graph = onnx.load(files[0]).graph
    stored = {tensor.name: tensor.data_type for tensor in graph.initializer}
    in_float = [node.name for node in graph.node if node.op_type == "Conv" and node.input[1] in stored]
    assert [name.split("/")[2] for name in in_float] == ["model.0", "model.24", "model.24", "model.24"]
    capfd.readouterr()
    import_onnxruntime().InferenceSession(files[0])
    assert not capfd.readouterr().err  # with the settings of a user's program
    operations = openvino_core().read_model(f"{files[1]}/yolov5n_int8.xml").get_ops()
    counts = Counter(operation.get_type_name() for operation in operations)
    assert counts["FakeQuantize"] == 56 - 8  # one for each convolution; in each of the C3 blocks, two share an input


@pytest.mark.parametrize("options", [{"batch_size": 2}, {"dynamic": True}, {"nms": True}])
def test_int8_goes_with_other_options(detector, tmp_path, options):
    model = lively_model(two_levels(), COLOURS).requires_grad_(False)
    weights = saved(model, tmp_path / "lively.pt")
    [file] = export.run(weights=weights, include="onnx", imgsz=64, int8=True, data="data.yaml", **options)
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(file).graph.node}
    exported = load_exported(tmp_path / file, CPU)
    assert (exported.batch_size, exported.has_nms) == ({"batch_size": 2, "nms": 1}.get(*options), "nms" in options)
    assert len(boxes_of(file)) == pytest.approx(len(boxes_of(export.run(weights=weights, imgsz=64)[0])), rel=0.2)


@pytest.mark.parametrize("kind", ["onnx", "openvino"])
def test_int8_takes_other_blocks_and_heads(detector, tmp_path, kind):
    rows = [[-1, 1, name, [16]] for name in ("Focus", "BottleneckCSP", "C3Ghost", "C3TR")] + [[-1, 1, "CBAM", []]]
    model = lively_model(around(*rows, head=[[[-1], 1, "DecoupledDetect", ["nc", "anchors"]]]), COLOURS)
    weights = saved(model.requires_grad_(False), tmp_path / "lively.pt")
    [file] = export.run(weights=weights, include=kind, imgsz=64, int8=True, dynamic=True, data="data.yaml")
    image = torch.tensor(np.array(Image.open("images/train/b.png"))).permute(2, 0, 1)[None] / 255
    errors = (load_exported(tmp_path / file, CPU)(image) - model(image)[0])[..., 4:].abs()
    assert 0 < errors.mean() < 0.1 * model(image)[0][..., 4:].std()


def test_int8_is_calibrated_on_train_at_the_models_pixel_scale(detector, tmp_path, monkeypatch):
    Image.fromarray(np.full((64, 64), 1023, np.uint16)).save("images/train/b.png")
    batches, seen = int8._calibration_batches, []
    monkeypatch.setattr(int8, "_calibration_batches", lambda *given: seen.extend(batches(*given)) or seen)
    weights = saved(lively_model(two_levels(), COLOURS), tmp_path / "lively.pt")
    torch.save(torch.load(weights) | {"pixel_scale": 4095.0}, weights)
    export.run(weights=weights, include="onnx", imgsz=64, int8=True, data="data.yaml")
    np.testing.assert_allclose(seen, np.full((1, 1, 3, 64, 64), 0.25), atol=0.005)


def test_a_model_that_was_trained_with_single_cls_is_scored_as_one_class(detector, tmp_path, capsys):
    write_scene(tmp_path, "val/a", [(0, 1, 1), (0, 4, 2)], labels=[(1, 1, 1), (2, 4, 2)])
    [file] = export.run(weights=save_detector(detector, ["item"], sees=[0]), include="ncnn", imgsz=64, data="data.yaml")
    assert printed_scores(capsys.readouterr().out) == [(0, 100, 100)]
    assert load_exported(tmp_path / file, CPU).names == ["item"]


def test_skip_bad_scores_an_export_without_the_faulty_images(detector, tmp_path, capsys):
    (tmp_path / "images/val/broken.png").write_text("not an image")
    with pytest.raises(UserError, match="pass --skip-bad"):
        export.run(weights=detector, include="ncnn", data="data.yaml")
    export.run(weights=detector, include="ncnn", data="data.yaml", skip_bad=True)
    assert printed_scores(capsys.readouterr().out) == [(0, 100, 100)]


def test_an_export_that_finds_nothing_on_val_fails_and_leaves_no_file(detector, tmp_path, monkeypatch):
    [blind] = export.run(weights=save_detector(tmp_path / "blind.pt", sees=()), include="onnx", imgsz=64)
    monkeypatch.setattr(workflow, "write_int8", lambda network, images, path, *_: shutil.copy(blind, path))
    with pytest.raises(UserError, match=r"on val is 0.0, and the model's is 100.0"):
        export.run(weights=detector, include="onnx", int8=True, data="data.yaml")
    assert not list(tmp_path.glob("*int8*"))


def test_a_large_loss_gets_a_warning(detector, tmp_path, monkeypatch, capsys):
    [partly] = export.run(weights=save_detector(tmp_path / "partly.pt", sees=(0, 1)), include="onnx", imgsz=64)
    monkeypatch.setattr(workflow, "write_int8", lambda network, images, path, *_: shutil.copy(partly, path))
    export.run(weights=detector, include="onnx", int8=True, data="data.yaml")
    output = capsys.readouterr()
    assert printed_scores(output.out) == [(33.33, 100, 66.67)]
    assert "a large loss" in output.err


@pytest.mark.parametrize("kind", ["ncnn", pytest.param("tflite", marks=needs_converter)])
def test_a_mobile_export_is_scored_and_runs_in_val_and_detect(detector, tmp_path, capsys, kind):
    save_detector(detector, options={"imgsz": 64}, pixel_scale=1023.0)
    [file] = export.run(weights=detector, include=kind, data="data.yaml")
    assert printed_scores(capsys.readouterr().out) == [(0, 100, 100)]
    assert load_exported(tmp_path / file, CPU).preprocessing == ((64, 64), 1023, 0)
    assert validate_in(tmp_path / "val", data="data.yaml", weights=file)["map"] == pytest.approx(1)
    assert boxes_of(file) == boxes_of(detector) == [("blue", 20, 52), ("green", 36, 28), ("red", 12, 20)]


@pytest.mark.parametrize("half", [False, True])
def test_ncnn_alone_reads_the_export(tmp_path, half):
    import ncnn

    names = ["007", "08", "1e3", "고양이: no"]
    model = lively_model(two_levels(), names).requires_grad_(False)
    export.run(weights=saved(model, tmp_path / "best.pt"), include="ncnn", imgsz=[48, 80], half=half)
    folder, images = tmp_path / "best_ncnn_model", pictures(1, 48, 80)
    assert read_yaml(folder / "metadata.yaml") == {"names": dict(enumerate(names)), "imgsz": [48, 80], "stride": 16}
    network = ncnn.Net()
    assert network.load_param(str(folder / "model.ncnn.param")) == 0
    assert network.load_model(str(folder / "model.ncnn.bin")) == 0
    with network.create_extractor() as extractor:
        extractor.input("in0", ncnn.Mat(images[0].numpy()).clone())
        output = np.array(extractor.extract("out0")[1])
    np.testing.assert_allclose(output, model(images)[0][0], rtol=0.05, atol=0.1)  # its default is 16 bits on ARM
    weights = sum(tensor.numel() for tensor in model.parameters())
    assert ((folder / "model.ncnn.bin").stat().st_size < 3 * weights) == half
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in folder.iterdir())


def test_ncnn_takes_other_blocks_and_heads(tmp_path):
    rows = [[-1, 1, name, [16]] for name in ("Focus", "BottleneckCSP", "C3Ghost", "SPP")] + [[-1, 1, "CBAM", []]]
    model = lively_model(around(*rows, head=[[[-1], 1, "DecoupledDetect", ["nc", "anchors"]]])).requires_grad_(False)
    export.run(weights=saved(model, tmp_path / "best.pt"), include="ncnn", imgsz=64)
    found = load_exported(tmp_path / "best_ncnn_model", CPU)(pictures(1))
    torch.testing.assert_close(found, model(pictures(1))[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["model.ncnn.param", "model.ncnn.bin", "metadata.yaml"])
def test_a_damaged_ncnn_export_is_refused(detector, tmp_path, name):
    export.run(weights=detector, include="ncnn")
    file = tmp_path / "best_ncnn_model" / name
    file.write_bytes(file.read_bytes()[:12])
    with pytest.raises(UserError, match="damaged"):
        load_exported(file.parent, CPU)


@pytest.mark.parametrize("is_stored", [True, pytest.param(False, marks=needs_converter)])
def test_tflite_has_yolov5s_layout(detector, tmp_path, is_stored):
    """The stored file is the same export, so the runtime is tested where the converter is not installed."""
    from ai_edge_litert.interpreter import Interpreter

    file = REFERENCE / "detector.tflite"
    if not is_stored:
        [file] = export.run(weights=detector, include="tflite", imgsz=[64, 96])
    with zipfile.ZipFile(file) as archive:
        metadata = ast.literal_eval(archive.read("metadata.txt").decode())
    assert metadata == {"names": dict(enumerate(COLOURS)), "imgsz": [64, 96], "stride": 8}

    image = np.zeros((1, 64, 96, 3), np.float32)
    image[0, 16:24, 72:80, 1] = 1
    interpreter = Interpreter(str(file))
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], image)
    interpreter.invoke()
    [rows] = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    np.testing.assert_allclose(rows[rows[:, 4].argmax()], [76 / 96, 20 / 64, 8 / 96, 8 / 64, 0.98, 0, 1, 0], atol=0.005)
    assert boxes_of(file) == boxes_of(detector)


def test_a_damaged_tflite_file_is_refused(tmp_path):
    (tmp_path / "cut.tflite").write_bytes((REFERENCE / "detector.tflite").read_bytes()[:2000])
    with pytest.raises(UserError, match="damaged"):
        load_exported(tmp_path / "cut.tflite", CPU)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"int8": True, "data": "data.yaml"}, "for ONNX and OpenVINO only"),
        ({"int8": True, "include": "onnx"}, "needs --data"),
        ({"int8": True, "include": "onnx", "data": "data.yaml", "half": True}, "not both"),
        ({"int8": True, "include": "onnx", "data": "data.yaml", "opset": 12}, "--opset 13 or later"),
        ({"int8": True, "include": "onnx", "data": "only_val.yaml"}, "no 'train' split"),
        ({"include": ["onnx", "ncnn"], "dynamic": True}, "one input size"),
        ({"include": "ncnn", "batch_size": 2}, "one image at a time"),
        ({"include": "tflite", "half": True}, "float32 only"),
    ],
)
def test_what_cannot_be_done_is_refused(detector, tmp_path, options, message):
    write_yaml(tmp_path / "only_val.yaml", {"val": "images/val", "names": COLOURS})
    with pytest.raises(UserError, match=message):
        export.run(weights=detector, output="out", **options)
    assert not (tmp_path / "out").exists()


def test_an_operator_that_ncnn_lacks_is_named(tmp_path):
    with pytest.raises(UserError, match=r"NCNN has no layer for Tensor\.reshape"):
        export.run(
            weights=saved(lively_model(around([-1, 1, "Contract", []])), tmp_path / "a.pt"), include="ncnn", imgsz=32
        )
