"""What each flag of detect.py does. Sources are in test_detect_sources.py, and --vid-stride is in test_video.py."""

import csv
import os
import shutil
from pathlib import Path

import cv2
import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

import detect
import export
from tests.detect_support import GIRAFFES, PHOTOS, STREET, ZEBRA, files_in, names_in, predictions, rows_of
from tests.support import run_script
from utils.checkpoints.format import save_checkpoint
from utils.checkpoints.loading import load_checkpoint
from utils.errors import UserError
from utils.inference.runtime import NetworkRuntime
from utils.options.detect import DetectOptions
from utils.reports.drawing import class_colour, draw_boxes
from utils.yaml_file import write_yaml

PERSON, BUS, ZEBRA_CLASS = 0, 5, 22


@pytest.fixture
def run(yolov5n, shared, tmp_path, monkeypatch):
    """Detects in a working directory with zebra.png, street.jpg and blank.png."""
    monkeypatch.chdir(tmp_path)
    Image.open(shared(PHOTOS) / ZEBRA).save("zebra.png", compress_level=0)
    shutil.copyfile(shared(PHOTOS) / STREET, "street.jpg")
    Image.new("RGB", (96, 64), "gray").save("blank.png")
    return lambda source, **options: detect.run(**{"weights": yolov5n, "source": source, "imgsz": 256} | options)


@pytest.fixture
def found(run):
    return lambda source, **options: rows_of(predictions(run(source, save_json=True, nosave=True, **options))[0])


def pixels(path):
    return np.array(Image.open(path))


def overlaps(one, other):
    return box_iou(torch.tensor(one[:, :4]), torch.tensor(other[:, :4])).numpy()


def pair_overlaps(rows, same_class):
    return np.triu(overlaps(rows, rows) * ((rows[:, 5, None] == rows[:, 5]) == same_class), 1)


def read_csv(folder):
    with (folder / "predictions.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_command_finds_the_labelled_objects(yolov5n, shared, tmp_path):
    photo = shared(PHOTOS) / GIRAFFES
    flags = "--img", 640, "--conf", 0.4, "--iou", 0.5, "--save-txt"  # prefixes, as people type them
    result = run_script("detect.py", "--weights", yolov5n, "--source", photo, *flags, cwd=tmp_path)
    assert f"{photo}: 2 giraffe" in result.stdout
    assert files_in(tmp_path) == [f"runs/detect/exp/{GIRAFFES}", "runs/detect/exp/labels/000000000025.txt"]
    labels = np.loadtxt(shared("datasets/coco128/labels/train2017/000000000025.txt"))
    assert np.loadtxt(tmp_path / "runs/detect/exp/labels/000000000025.txt") == pytest.approx(labels, abs=0.05)


def test_conf_thres_and_max_det_cut_the_same_ranking(found):
    rows = found("street.jpg", conf_thres=0.02)
    assert (np.diff(rows[:, 4]) <= 0).all()
    assert 0.02 < rows[-1, 4] < 0.25 < rows[0, 4]
    assert np.array_equal(found("street.jpg"), rows[rows[:, 4] > 0.25])
    assert np.array_equal(found("street.jpg", conf_thres=0.02, max_det=3), rows[:3])


def test_iou_thres_bounds_the_overlap_within_a_class(found):
    assert pair_overlaps(found("street.jpg", iou_thres=0.45), same_class=True).max() <= 0.45
    loose = found("street.jpg", iou_thres=0.9)  # clipping to the image follows NMS, and can add a little overlap
    assert 0.8 < pair_overlaps(loose, same_class=True).max() < 0.92


def test_diou_nms_spares_boxes_that_iou_drops(found):
    plain, diou = (found("street.jpg", conf_thres=0.003, iou_thres=0.2, nms=kind) for kind in ("iou", "diou"))
    assert pair_overlaps(plain, same_class=True).max() < 0.21 < pair_overlaps(diou, same_class=True).max()


def test_agnostic_nms_bounds_the_overlap_between_classes(found):
    assert pair_overlaps(found("street.jpg", conf_thres=0.003), same_class=False).max() > 0.5
    assert pair_overlaps(found("street.jpg", conf_thres=0.003, agnostic_nms=True), same_class=False).max() < 0.5


def test_classes(found):
    rows = found("street.jpg")
    assert set(rows[:, 5]) >= {PERSON, BUS}
    assert np.array_equal(found("street.jpg", classes=[BUS, 79]), rows[rows[:, 5] == BUS])
    with pytest.raises(UserError, match="no class 80: the model's classes are 0 to 79"):
        found("street.jpg", classes=80)


@pytest.mark.parametrize(
    ("imgsz", "canvas", "warning"),
    [(320, (224, 320), ""), ([128, 320], (128, 224), ""), (150, (128, 160), "--imgsz is 160")],
)
def test_imgsz_sets_the_canvas_and_boxes_stay_in_the_image_s_pixels(found, monkeypatch, capsys, imgsz, canvas, warning):
    seen, candidates = [], NetworkRuntime.candidates
    monkeypatch.setattr(
        NetworkRuntime, "candidates", lambda *given: seen.append(given[1].shape[1:3]) or candidates(*given)
    )
    assert overlaps(found("zebra.png", imgsz=imgsz), np.array([[1.0, 20, 442, 399]]))[0, 0] > 0.8  # COCO's label
    assert seen == [canvas]
    errors = capsys.readouterr().err
    assert warning in errors
    assert bool(errors) == bool(warning)


def test_augment_adds_candidates_for_the_same_object(found):
    plain, augmented = (found("zebra.png", augment=augment, iou_thres=1) for augment in (False, True))
    assert len(augmented) > len(plain)
    assert overlaps(augmented, plain[:1]).min() > 0.5


def test_several_weights_are_an_ensemble(found, yolov5n):
    checkpoint = load_checkpoint(yolov5n)
    for level in range(3):
        checkpoint.weights[f"model.24.m.{level}.bias"].view(3, 85)[:, 4] = -30  # objectness
    save_checkpoint(checkpoint, Path("blind.pt"))
    assert not len(found("zebra.png", weights="blind.pt"))
    assert np.array_equal(found("zebra.png", weights=["blind.pt", yolov5n]), found("zebra.png"))


def test_device_and_half(found, capsys):
    assert np.array_equal(found("zebra.png", device="cpu", half=True), found("zebra.png", device="cpu"))
    assert capsys.readouterr().err.count("--half needs a GPU") == 1
    with pytest.raises(UserError, match="no device '99'"):
        found("zebra.png", device=99)


def test_dnn_runs_an_onnx_file_with_opencv(found, yolov5n, monkeypatch):
    [onnx] = export.run(weights=yolov5n, include="onnx", imgsz=[128, 192], output="exported")
    opened, read = [], cv2.dnn.readNetFromONNX
    monkeypatch.setattr(cv2.dnn, "readNetFromONNX", lambda content: opened.append(True) or read(content))
    rows = found("zebra.png", imgsz=[128, 192], weights=onnx, dnn=True)
    assert opened
    assert rows == pytest.approx(found("zebra.png", imgsz=[128, 192]), abs=0.1)
    with pytest.raises(UserError, match="--dnn runs ONNX files"):
        found("zebra.png", dnn=True)


def test_labels_json_and_csv_hold_the_same_boxes(run):
    folder = run("street.jpg", save_txt=True, save_json=True, save_csv=True)
    [entry] = predictions(folder)
    assert (entry["source"], entry["frame"]) == ("street.jpg", None)
    assert (entry["width"], entry["height"]) == Image.open("street.jpg").size
    assert len(entry["detections"]) > 2
    as_text = [{key: str(value) for key, value in one.items()} for one in entry["detections"]]
    assert read_csv(folder) == [{"source": "street.jpg", "frame": ""} | one for one in as_text]

    left, top, right, bottom = (rows_of(entry)[:, :4] / ([entry["width"], entry["height"]] * 2)).T
    confidence, classes = rows_of(entry)[:, 4:].T
    expected = np.stack([classes, (left + right) / 2, (top + bottom) / 2, right - left, bottom - top, confidence], 1)
    assert np.loadtxt(folder / "labels/street.txt") == pytest.approx(expected[:, :5], abs=1e-4)
    assert np.loadtxt(run("street.jpg", save_conf=True) / "labels/street.txt") == pytest.approx(expected, abs=1e-4)


def test_an_image_without_detections_is_in_json_and_csv_and_has_no_labels(run, capsys):
    folder = run(["blank.png", "zebra.png"], save_txt=True, save_json=True, save_csv=True)
    assert [(one["source"], names_in(one)) for one in predictions(folder)] == [
        ("blank.png", []),
        ("zebra.png", ["zebra"]),
    ]
    assert [(row["source"], row["name"]) for row in read_csv(folder)] == [("blank.png", ""), ("zebra.png", "zebra")]
    assert files_in(folder / "labels") == ["zebra.txt"]
    assert np.array_equal(pixels(folder / "blank.png"), pixels("blank.png"))
    assert "blank.png: no detections" in capsys.readouterr().out


def test_nosave_leaves_out_only_the_pictures_and_a_crop_is_the_box_with_a_margin(run):
    folder = run("zebra.png", nosave=True, save_crop=True, save_json=True)
    assert files_in(folder) == ["crops/zebra/zebra_1.jpg", "predictions.json"]
    left, top, right, bottom = rows_of(predictions(folder)[0])[0, :4]
    across, down = (right - left) * 0.01 + 5, (bottom - top) * 0.01 + 5
    window = np.clip([left - across, top - down, right + across, bottom + down], 0, [640, 425] * 2)
    expected = np.array(Image.open("zebra.png").crop(tuple(window)), int)
    assert np.abs(pixels(folder / "crops/zebra/zebra_1.jpg") - expected).mean() < 8  # JPEG


@pytest.mark.parametrize("thickness", [1, 3, 9])
def test_line_thickness_and_hide_labels(run, thickness):
    folder = run("zebra.png", line_thickness=thickness, hide_labels=True, save_json=True)
    left, top, right, bottom = rows_of(predictions(folder)[0])[0, :4].round().astype(int)
    picture = pixels(folder / "zebra.png")
    changed = (picture != pixels("zebra.png")).any(2)
    assert (picture[changed] == class_colour(ZEBRA_CLASS)).all()  # no text
    assert changed[[top, bottom], (left + right) // 2].all()
    assert thickness <= changed[(top + bottom) // 2, right - 20 :].sum() <= thickness + 2


@pytest.mark.parametrize(("hide_conf", "caption"), [(False, "zebra {:.2f}"), (True, "zebra")])
def test_hide_conf(run, hide_conf, caption):
    folder = run("zebra.png", hide_conf=hide_conf, save_json=True)
    rows = rows_of(predictions(folder)[0])
    expected = draw_boxes(pixels("zebra.png"), rows[:, :4], [ZEBRA_CLASS], [caption.format(rows[0, 4])], 3)
    assert np.array_equal(pixels(folder / "zebra.png"), expected)


@pytest.mark.parametrize(
    ("name", "cell", "crops"),
    [
        ("../x", "../x", "_._x"),
        ("=SUM(A1)", "'=SUM(A1)", "=SUM(A1)"),
        ("$x$", "$x$", "$x$"),
        ("얼룩말", "얼룩말", "얼룩말"),
        ('a,"b"', 'a,"b"', "a,_b_"),
    ],
)
def test_names_from_data_stay_text(run, tmp_path, name, cell, crops):
    write_yaml(Path("data.yaml"), {"names": [name if index == ZEBRA_CLASS else f"c{index}" for index in range(80)]})
    shutil.copyfile("zebra.png", "=사진.png")
    before = files_in(tmp_path)
    folder = run("=사진.png", data="data.yaml", save_json=True, save_csv=True, save_crop=True, hide_conf=True)
    [entry], [row] = predictions(folder), read_csv(folder)
    assert (entry["source"], names_in(entry)) == ("=사진.png", [name])
    assert (row["source"], row["name"]) == ("'=사진.png", cell)
    written = "=사진.png", f"crops/{crops}/=사진_1.jpg", "predictions.csv", "predictions.json"
    assert files_in(tmp_path) == sorted([*before, *(f"runs/detect/exp/{file}" for file in written)])
    expected = draw_boxes(pixels("zebra.png"), rows_of(entry)[:, :4], [ZEBRA_CLASS], [name], 3)
    assert np.array_equal(pixels(folder / "=사진.png"), expected)


def test_data_with_other_classes_is_refused(run):
    write_yaml(Path("data.yaml"), {"names": ["cat", "yeti"]})
    with pytest.raises(UserError, match="yaml lacks 'person'"):
        run("zebra.png", data="data.yaml")


def test_visualize_writes_each_layer_of_each_image(run):
    folder = run(["zebra.png", "blank.png"], visualize=True, imgsz=96) / "features"
    assert [len(files_in(folder / name)) for name in ("zebra", "blank")] == [2 * 24, 2 * 24]
    zebra, blank = (np.load(folder / name / "stage0_Conv_features.npy") for name in ("zebra", "blank"))
    assert zebra.shape == blank.shape == (16, 32, 48)
    assert blank[:, 1:-1, 1:-1].std((1, 2)).max() < 1e-3 < zebra.std((1, 2)).mean()
    assert pixels(folder / "zebra/stage9_SPPF_features.png").std() > 20


def test_view_img_shows_the_pictures_until_the_window_is_closed(run, monkeypatch):
    from utils.reports.viewer import Viewer

    shown = []
    monkeypatch.setattr(Viewer, "__init__", lambda viewer: setattr(viewer, "_windows", {}))
    monkeypatch.setattr(Viewer, "show", lambda viewer, key, title, picture, seconds: shown.append((title, picture)))
    monkeypatch.setattr(Viewer, "closed", property(lambda viewer: len(shown) == 2))
    folder = run(["blank.png", "zebra.png", "street.jpg"], view_img=True)
    assert [title for title, _ in shown] == files_in(folder) == ["blank.png", "zebra.png"]
    assert np.array_equal(shown[1][1], pixels(folder / "zebra.png"))


def test_view_img_without_a_display_is_refused_before_any_work(run):
    matplotlib.use("agg")  # what matplotlib falls back on there
    with pytest.raises(UserError, match="no display"):
        run("zebra.png", view_img=True)
    assert not Path("runs").exists()


def test_project_and_name(run):
    folders = [run("blank.png", project="out", name="alpha0.5") for _ in range(3)]
    assert folders == [Path("out/alpha0.5"), Path("out/alpha0.52"), Path("out/alpha0.53")]
    assert all(files_in(folder) == ["blank.png"] for folder in folders)


def test_a_project_may_start_at_the_home_folder(run, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    assert run("blank.png", project="~/runs") == tmp_path / "home/runs/exp"
    with pytest.raises(UserError, match="results could replace it"):
        run("~/runs/exp/blank.png", project="~/runs", exist_ok=True)


def test_a_log_in_a_legacy_encoding_takes_any_name(yolov5n, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "사진.jpg")
    flags = "--weights", yolov5n, "--source", "사진.jpg", "--img", 64
    result = run_script("detect.py", *flags, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert r"\uc0ac\uc9c4.jpg" in result.stdout


def test_exist_ok_leaves_no_rows_of_the_earlier_run(run):
    options = {"exist_ok": True, "nosave": True, "save_txt": True, "save_crop": True, "save_csv": True}
    folder = run(["street.jpg", "zebra.png"], **options)
    assert len(np.loadtxt(folder / "labels/street.txt")) > 2
    zebra = ["crops/zebra/zebra_1.jpg", "labels/zebra.txt", "predictions.csv"]

    assert run("street.jpg", classes=BUS, max_det=1, **options) == folder
    assert np.loadtxt(folder / "labels/street.txt", ndmin=2)[:, 0].tolist() == [BUS]
    assert [row["name"] for row in read_csv(folder)] == ["bus"]
    assert files_in(folder) == sorted(["crops/bus/street_1.jpg", "labels/street.txt", *zebra])

    run("street.jpg", conf_thres=1, **options)
    assert files_in(folder) == zebra


def test_exist_ok_never_writes_over_a_source(run, tmp_path):
    original = Path("zebra.png").read_bytes()
    with pytest.raises(UserError, match="results could replace it"):
        run("zebra.png", project=tmp_path.parent, name=tmp_path.name, exist_ok=True)
    Path("out").mkdir()
    Path("out/zebra.png").hardlink_to("zebra.png")
    run("zebra.png", project=".", name="out", exist_ok=True)
    assert Path("zebra.png").read_bytes() == original != Path("out/zebra.png").read_bytes()


def test_the_flags_of_v6_1_are_taken_with_their_defaults():
    switches = "view-img save-txt save-conf save-crop nosave agnostic-nms augment visualize exist-ok hide-labels"
    switches = [*switches.split(), "hide-conf", "half", "dnn"]
    line = "--source a --weights a.pt b.pt --img-size 320 640 --classes 0 2 --device 0 --data d.yaml"
    options = DetectOptions.from_arguments([*line.split(), *(f"--{switch}" for switch in switches)])
    assert all(getattr(options, switch.replace("-", "_")) for switch in switches)
    assert (options.weights, options.imgsz, options.classes) == (["a.pt", "b.pt"], [320, 640], [0, 2])
    assert (options.conf_thres, options.iou_thres, options.max_det, options.line_thickness) == (0.25, 0.45, 1000, 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--source a --update", "--update is not offered"),
        ("--source a --save-text", "Did you mean '--save-txt'"),
        ("--source a --conf 25", "conf_thres"),
        ("--source a --img 1 2 3", "one number, or height and width"),
    ],
)
def test_a_bad_command_line_is_refused_by_name(line, message):
    with pytest.raises(UserError, match=message):
        DetectOptions.from_arguments(line.split())
