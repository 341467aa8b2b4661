"""What a checkpoint knows reaches val.py, detect.py, export.py and the Python API: size, classes and pixel scale."""

import cv2
import numpy as np
import pytest
from PIL import Image

import detect
import export
from tests.detect_support import predictions
from tests.evaluation_support import COLOURS, describe, save_detector, validate_in, write_scene
from utils.detection.api import load
from utils.errors import UserError

CELLS = [(0, 1, 1), (1, 4, 2), (2, 2, 5)]
FORMATS = ["onnx", "torchscript", "openvino", "yolov5"]


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """Trained at 64 px. Its boxes have one size, so it is wrong at any other."""
    monkeypatch.chdir(tmp_path)
    write_scene(tmp_path, "val/a", CELLS)
    describe(tmp_path)
    return save_detector(tmp_path / "best.pt", options={"imgsz": 64})


def detected(weights, **options):
    """The class number and name of each detection, from left to right."""
    [entry] = predictions(detect.run(weights=weights, source="images/val", save_json=True, nosave=True, **options))
    return [(one["class"], one["name"]) for one in sorted(entry["detections"], key=lambda one: one["xmin"])]


@pytest.mark.parametrize("kind", ["pt", *FORMATS])
def test_the_training_size_is_the_default_and_is_printed(weights, tmp_path, capsys, kind):
    if kind != "pt":
        [weights] = export.run(weights=weights, include=kind, dynamic=True)
        assert "Image size: 64 (from the weights)" in capsys.readouterr().out
    assert validate_in(tmp_path / "val", data="data.yaml", weights=weights)["map"] == pytest.approx(1)
    assert "Image size: 64 (from the weights)" in capsys.readouterr().out
    assert len(detected(weights)) == 3
    assert "Image size: 64 (from the weights)" in capsys.readouterr().out
    model = load(weights)
    assert "image size 64" in capsys.readouterr().out
    assert [model("images/val/a.png", *size).s for size in ([], [128])] == [(1, 3, 64, 64), (1, 3, 128, 128)]


def test_weights_that_record_no_size_run_at_640_and_an_ensemble_at_its_largest(weights, yolov5n, tmp_path):
    assert load(yolov5n).imgsz == load(save_detector(tmp_path / "bare.pt")).imgsz == (640, 640)
    assert load([weights, save_detector(tmp_path / "96.pt", options={"imgsz": 96})]).imgsz == (96, 96)


@pytest.mark.parametrize(
    ("names", "numbers"),
    [
        (["blue", "red", "green"], [1, 2, 0]),
        (["GREEN", "Red", "blue"], [1, 0, 2]),
        (["green", "red", "navy"], [1, 0, 2]),  # renamed in its place
        (["blue", "red"], [1, None, 0]),
        (["cat", "red", "green", "blue"], [1, 2, 3]),
    ],
    ids=["order", "case", "renamed", "fewer", "more"],
)
def test_classes_are_matched_by_name(weights, tmp_path, names, numbers):
    labels = [(numbers[colour], *place) for colour, *place in CELLS if numbers[colour] is not None]
    write_scene(tmp_path, "val/a", CELLS, labels)
    data = describe(tmp_path, names=names)
    metrics = validate_in(tmp_path / "val", data=data, weights=weights)
    assert (metrics["map"], metrics["precision"], metrics["recall"]) == pytest.approx((1, 1, 1))
    assert detected(weights, data=data) == [
        (number, names[number]) for number, *_ in sorted(labels, key=lambda row: row[1])
    ]
    assert detected(weights, data=data, classes=numbers[0]) == [(numbers[0], names[numbers[0]])]
    [file] = export.run(weights=weights, include="torchscript", data=data)
    assert load(file).names == [own if new is None else names[new] for own, new in zip(COLOURS, numbers, strict=True)]


def test_classes_that_neither_name_nor_place_decides_are_refused(weights, tmp_path):
    with pytest.raises(UserError, match=r"the weights lack 'navy', and .* lacks 'red'"):
        detected(weights, data=describe(tmp_path, names=["green", "navy", "blue"]))


@pytest.mark.parametrize("kind", ["pt", *FORMATS])
def test_16_bit_images_get_the_scale_of_training(weights, tmp_path, kind):
    """Alone, this dim 12-bit image would be taken for a bright 10-bit one."""
    bright = np.array(Image.open("images/val/a.png"), np.uint16)
    cv2.imwrite("images/val/a.png", bright[..., ::-1] << 2)
    for scale, objects in (None, 3), (1023.0, 3), (4095.0, 0):
        file = save_detector(weights, options={"imgsz": 64}, pixel_scale=scale)
        if kind != "pt":
            [file] = export.run(weights=file, include=kind, dynamic=True)
        metrics = validate_in(tmp_path / f"val{scale}", data="data.yaml", weights=file)
        assert (metrics["map50"], metrics["recall"]) == pytest.approx((objects / 3,) * 2)
        assert len(detected(file)) == objects
        assert [len(rows) for rows in load(file)(["images/val/a.png", bright << 2]).xyxy] == [objects] * 2


def test_an_ensemble_needs_one_pixel_scale(tmp_path):
    with pytest.raises(UserError, match="one scale"):
        load([save_detector(tmp_path / f"{scale}.pt", pixel_scale=scale) for scale in (1023.0, 4095.0)])
