"""val.py's precision, recall, threshold and confusion matrix, against counts made from detect.py's own output."""

import csv
import re
import shutil

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert, box_iou

import detect
import val
from tests.detect_support import PHOTOS, predictions, rows_of
from tests.evaluation_support import describe, read_json, save_detector, validate_in, write_scene
from utils.datasets.description import read_names
from utils.detection.api import load
from utils.errors import UserError
from utils.evaluation import matching
from utils.inference.runtime import NetworkRuntime
from utils.reports.painter import Painter

NAMES = read_names("coco128.yaml")


@pytest.fixture
def photos(shared, tmp_path):
    """Twelve labelled photographs."""
    for kind in "images", "labels":
        (tmp_path / kind / "val").mkdir(parents=True)
    for photo in sorted(shared(PHOTOS).iterdir())[8:20]:
        shutil.copy(photo, tmp_path / "images/val")
        shutil.copy(shared("datasets/coco128/labels/train2017") / f"{photo.stem}.txt", tmp_path / "labels/val")
    return describe(tmp_path, names=NAMES)


@pytest.fixture
def colours(tmp_path):
    write_scene(tmp_path, "val/1", [(0, 1, 1), (1, 4, 2, 200), (1, 6, 6)], labels=[(0, 1, 1), (1, 4, 2)])
    write_scene(tmp_path, "val/2", [(2, 2, 5)])
    return {"data": describe(tmp_path), "weights": save_detector(tmp_path / "colours.pt"), "imgsz": 64}


def paired(folder, least_iou, same_class):
    """(true class, predicted class) for each label and detection, with -1 for none. The confident choose first."""
    pairs = []
    for entry in predictions(folder):
        labels = torch.tensor(np.loadtxt(entry["source"].replace("images", "labels").replace(".jpg", ".txt"), ndmin=2))
        boxes = box_convert(labels[:, 1:], "cxcywh", "xyxy") * torch.tensor([entry["width"], entry["height"]] * 2)
        free = torch.ones(len(labels), dtype=torch.bool)
        for row in torch.tensor(rows_of(entry)):
            overlaps = box_iou(row[None, :4], boxes)[0] * (free & ((labels[:, 0] == row[5]) | (not same_class)))
            best = overlaps.argmax()
            pairs.append((labels[best, 0] if overlaps[best] >= least_iou else -1, row[5]))
            free[best] &= overlaps[best] < least_iou
        pairs += [(index, -1) for index in labels[free, 0]]
    return np.array(pairs).astype(int)


@pytest.mark.parametrize(
    "more", [{}, {"nms": "vote"}, {"nms": "soft", "iou_thres": 0.3}, {"conf_thres": 0.4}, {"tile": 480}], ids=str
)
def test_the_report_is_what_detect_py_delivers(photos, yolov5n, tmp_path, capsys, monkeypatch, more):
    for name in "tune_process", "signal.signal", "gc.freeze":  # they would outlast the test
        monkeypatch.setattr(f"utils.command.{name}", lambda *_: None)
    monkeypatch.setattr(Painter, "draw", lambda *_: None)
    metrics = validate_in(tmp_path / "val", data=photos, weights=yolov5n, imgsz=160, noplots=False, **more)
    flags = re.search(r"detect.py gives with (.*)", capsys.readouterr().out)[1].split()
    assert float(flags[-1]) == metrics["confidence"] > 0.05

    def detections(name, *flags):
        where = "--source", tmp_path / "images/val", "--project", tmp_path, "--name", name
        assert detect.main([*map(str, ("--weights", yolov5n, *where, "--nosave", "--save-json", *flags))]) == 0
        return tmp_path / name

    true, predicted = paired(detections("advised", *flags), 0.5, same_class=True).T
    assert 0.1 < metrics["recall"] < 0.9
    for index, row in enumerate(metrics["per_class"]):
        right, found = ((true == index) & (predicted == index)).sum(), (predicted == index).sum()
        assert row["recall"] == (pytest.approx(right / (true == index).sum()) if row["labels"] else None)
        assert not (row["labels"] and found) or row["precision"] == pytest.approx(right / found)

    true, predicted = paired(detections("usual", *flags[:-1], more.get("conf_thres", 0.25)), 0.45, same_class=False).T
    expected = np.zeros((81, 81), int)
    np.add.at(expected, (predicted, true), 1)
    with (tmp_path / "val/confusion_matrix.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header[1:] == [row[0] for row in rows] == [*NAMES, "background"]
    assert np.array([row[1:] for row in rows], int).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("nms", "expected"),
    [("iou", [(12, 0.98)]), ("vote", [(12 + 8 * 0.63 / (0.98 + 0.63), 0.98)]), ("soft", [(12, 0.98), (20, 0.63 / 3)])],
)
def test_each_interface_votes_and_softens(tmp_path, nms, expected):
    """Left sides and confidences, from two boxes of 40 pixels that lie 8 apart, and so have an IoU of 2/3."""
    write_scene(tmp_path, "val/a", [(0, 3, 3), (0, 4, 3, 200)])
    weights, image = save_detector(tmp_path / "a.pt", side=40), tmp_path / "images/val/a.png"
    options = {"weights": weights, "imgsz": 64, "nms": nms, "conf_thres": 0.1, "save_json": True}
    validate_in(tmp_path / "val", data=describe(tmp_path), **options)
    model = load(weights)
    model.nms, model.conf = nms, 0.1
    for found in (
        [(one["bbox"][0], one["score"]) for one in read_json(tmp_path / "val/a_predictions.json")],
        rows_of(predictions(detect.run(source=image, project=tmp_path, **options))[0])[:, [0, 4]],
        model(image, 64).xyxy[0][:, [0, 4]].numpy(),
    ):
        assert np.array(found) == pytest.approx(np.array(expected), abs=0.03)


@pytest.mark.parametrize(("images", "objects", "classes"), [(12, 100, 1), (12, 100, 3), (40, 30, 1)])
def test_scoring_takes_a_portion_at_a_time_whatever_the_classes(tmp_path, monkeypatch, images, objects, classes):
    for number in range(images):
        cells = [(i % classes, 2 * (i // 10), 2 * (i % 10), 175 + (7 * i + number) % 80) for i in range(objects)]
        write_scene(tmp_path, f"val/{number}", cells[3:], labels=cells[:-3], side=168)
    options = {"data": describe(tmp_path), "weights": save_detector(tmp_path / "a.pt"), "imgsz": 168}
    at_once, sizes, evaluator = validate_in(tmp_path / "whole", **options), [], matching._evaluator
    monkeypatch.setattr(matching, "PORTION", 400)
    monkeypatch.setattr(matching, "_evaluator", lambda *given: sizes.append(len(given[1])) or evaluator(*given))
    assert validate_in(tmp_path / "portions", **options) == at_once
    assert 0.5 < at_once["map"] < 1
    assert max(sizes) < 400 < images * objects


def test_map_only_has_the_same_map_and_advises_no_threshold(photos, yolov5n, tmp_path):
    full, quick = (
        validate_in(tmp_path / str(flag), data=photos, weights=yolov5n, imgsz=96, map_only=flag)
        for flag in (False, True)
    )
    assert quick["map_by_iou"] == full["map_by_iou"]
    assert full["map"] > 0.01
    assert quick["confidence"] is None


@pytest.mark.parametrize(("cut", "advised"), [(0.72, 0.72), (0.7205, 0.721), (0.05, 0.05), (1, 1)])
def test_the_advised_threshold_is_never_below_the_cut(colours, tmp_path, cut, advised):
    assert validate_in(tmp_path / "out", **colours, conf_thres=cut)["confidence"] == advised


def test_scores_on_the_training_images_say_so(colours, tmp_path, capsys):
    describe(tmp_path, train="images/val")
    assert validate_in(tmp_path / "out", **colours)["overlaps_train"] is True
    assert "also in the train split" in capsys.readouterr().err
    val.run(**colours, task="speed", project=tmp_path)
    assert "also in the train split" in capsys.readouterr().err


def test_an_image_that_fails_late_is_not_scored(colours, tmp_path):
    image = tmp_path / "images/val/2.png"
    image.write_bytes(image.read_bytes()[:70])  # its header is whole
    metrics = validate_in(tmp_path / "out", **colours, skip_bad=True)
    assert (metrics["images"], metrics["labels"], metrics["recall"]) == (1, 2, 1)


@pytest.mark.parametrize(
    ("names", "stem", "ids"),
    [
        (NAMES, "139", [1, 2, 3]),
        (NAMES[::-1], "139", [90, 89, 88]),
        ([{"couch": "sofa", "tv": "tvmonitor"}.get(name, name.title()) for name in NAMES], "139", [1, 2, 3]),
        (NAMES, "photo", [0, 1, 2]),
        ([f"c{index}" for index in range(80)], "139", [0, 1, 2]),
    ],
    ids=["coco", "reversed", "respelled", "no numbers", "other classes"],
)
def test_label_files_of_coco_get_coco_s_category_ids(tmp_path, names, stem, ids):
    write_scene(tmp_path, f"val/{stem}", [(0, 1, 1), (1, 3, 3, 200), (2, 5, 5, 180)])
    weights = save_detector(tmp_path / "a.pt", names)
    validate_in(tmp_path / "out", data=describe(tmp_path, names=names), weights=weights, imgsz=64, save_json=True)
    assert [record["category_id"] for record in read_json(tmp_path / "out/a_predictions.json")] == ids


def test_a_batch_that_does_not_fit_the_gpu_is_halved(colours, tmp_path, monkeypatch, capsys):
    """With a stand-in for the GPU's error."""
    for number in range(3, 8):
        write_scene(tmp_path, f"val/{number}", [(number % 3, number - 2, 2)])
    expected, candidates, room = validate_in(tmp_path / "roomy", **colours), NetworkRuntime.candidates, 2

    def cramped(runtime, batch, conf):
        if len(batch) > room:
            raise torch.OutOfMemoryError
        return candidates(runtime, batch, conf)

    monkeypatch.setattr(NetworkRuntime, "candidates", cramped)
    assert validate_in(tmp_path / "cramped", **colours) == expected
    assert "A batch of 7 does not fit in the GPU's memory, so the batch size is 3" in capsys.readouterr().out
    room = 0
    with pytest.raises(UserError, match="does not fit in the GPU's memory"):
        validate_in(tmp_path / "full", **colours)
