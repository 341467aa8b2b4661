"""Each flag of val.py, by its effect on a detector whose answers are known."""

import csv
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import export
import val
from tests.evaluation_support import cell_box, describe, read_json, save_detector, validate_in, write_scene
from tests.support import run_script
from utils.errors import UserError
from utils.evaluation.reader import ImageReader
from utils.inference.backends import import_onnxruntime
from utils.inference.runtime import NetworkRuntime
from utils.reports.painter import Painter
from utils.reports.validation_plots import plot_confusion

HALF = 51 / 101  # COCO's AP where one of two objects is found
PICTURES = {"confusion_matrix.png", "val_batch0_labels.jpg", "val_batch0_pred.jpg"}
PICTURES |= {f"{stem}_curve.png" for stem in ("P", "R", "F1", "PR")}
TABLES = {"metrics.json", "thresholds.yaml", "images.csv", "suspects.csv"}


@pytest.fixture
def options(tmp_path):
    """Four objects. One red is invisible, the blue is faint, and a fainter green cell has no label."""
    write_scene(tmp_path, "val/a", [(0, 1, 1), (1, 4, 2, 200)])
    write_scene(tmp_path, "val/b", [(2, 2, 5, 200), (1, 5, 5, 180)], labels=[(2, 2, 5), (0, 0, 0)])
    write_scene(tmp_path, "val/empty", [])
    return {"data": describe(tmp_path), "weights": save_detector(tmp_path / "colours.pt"), "imgsz": 64}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "runs" / "exp"


def detections(folder, **options):
    validate_in(folder, save_json=True, exist_ok=True, **options)
    (file,) = folder.glob("*_predictions.json")
    return read_json(file)


def table(output):
    lines = output.splitlines()
    start = next(number for number, line in enumerate(lines) if line.startswith("Class"))
    return [line.split() for line in itertools.takewhile(lambda line: "P and R" not in line, lines[start:])]


def files_in(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("[!.]*") if file.is_file()}


def test_the_command_prints_the_table_and_fills_the_run_folder(options, tmp_path):
    flags = "--data", options["data"], "--weights", options["weights"], "--img", 64, "--batch", 2, "--device", "cpu"
    result = run_script("val.py", *flags, cwd=tmp_path)
    assert table(result.stdout) == [
        ["Class", "Images", "Labels", "P", "R", "mAP@.5", "mAP@.5:.95", "mAP@.75"],
        ["all", "3", "4", "1.000", "0.833", "0.835", "0.835", "0.835"],
        ["red", "3", "2", "1.000", "0.500", "0.505", "0.505", "0.505"],
        ["green", "3", "1", "1.000", "1.000", "1.000", "1.000", "1.000"],
        ["blue", "3", "1", "1.000", "1.000", "1.000", "1.000", "1.000"],
    ]
    assert result.stderr == ""
    assert files_in(tmp_path / "runs/val/exp") == PICTURES | TABLES | {"confusion_matrix.csv", "errors.html"}
    for name in PICTURES:
        assert np.asarray(Image.open(tmp_path / "runs/val/exp" / name)).std() > 10


def test_an_unlabelled_test_split_serves_for_a_submission_only(options, out, tmp_path):
    write_scene(tmp_path, "test/c", [(0, 1, 1)], labels=[])
    options |= {"data": describe(tmp_path, test="images/test"), "task": "test"}
    assert [found["image_id"] for found in detections(out, **options)] == ["c"]
    with pytest.raises(UserError, match="no image of 'test' has a label"):
        validate_in(out, **options)


def test_run_returns_what_yolov5_does(options, out):
    figures, by_class, times = val.run(**options, project=out.parent, plots=False)
    assert figures == pytest.approx((1, 5 / 6, (2 + HALF) / 3, (2 + HALF) / 3, 0, 0, 0))
    assert by_class == pytest.approx([HALF, 1, 1])
    assert [time > 0 for time in times] == [True] * 3
    assert files_in(out) == TABLES


def test_metrics_json(options, out):
    metrics, mean = validate_in(out, **options), (2 + HALF) / 3
    red = {"name": "red", "labels": 2, "precision": 1, "recall": 0.5, "map": HALF, "map50": HALF, "map75": HALF}
    assert metrics.pop("per_class")[0] == pytest.approx(red)
    assert metrics.pop("map_by_iou") == pytest.approx([mean] * 10)
    assert 0.3 < metrics.pop("confidence") < 0.64
    assert metrics.pop("overlaps_train") is False
    assert [row["recall"] for row in metrics.pop("advice")] == [0.5, 1, 1]
    assert {kind: cost for kind, cost in metrics.pop("map50_lost").items() if cost} == pytest.approx(
        {"missed": 1 - mean}
    )
    assert metrics == pytest.approx(
        {"images": 3, "labels": 4, "precision": 1, "recall": 5 / 6, "map_medium": None, "map_large": None}
        | dict.fromkeys(("map", "map50", "map75", "map_small"), mean)
    )


def test_the_confusion_matrix_holds_every_object_and_detection(options, out, monkeypatch):
    orders = {}
    monkeypatch.setattr(Painter, "draw", lambda _, function, *arguments: orders.update({function: arguments}))
    validate_in(out, **options, noplots=False)
    assert orders[plot_confusion][0].tolist() == [[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0]]


@pytest.mark.parametrize(("task", "labels"), [("train", 1), ("val", 4), ("test", 2)])
def test_task_picks_the_split(options, out, tmp_path, task, labels):
    write_scene(tmp_path, "train/a", [(0, 1, 1)])
    write_scene(tmp_path, "test/a", [(0, 1, 1), (1, 3, 3)])
    describe(tmp_path, train="images/train", test="images/test")
    assert validate_in(out, **options, task=task)["labels"] == labels


def test_task_speed_times_each_of_the_weights_at_detections_thresholds(options, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scene(tmp_path, "val/faint", [(1, 1, 1, 150)])  # under 0.25
    weights = ["colours.pt", save_detector(tmp_path / "=red.pt", sees=[0]).name]
    results = val.run(**options | {"weights": weights}, project=out.parent, task="speed")
    assert np.array([by_class for _, by_class, _ in results]) == pytest.approx(
        np.array([[HALF] * 2 + [1], [HALF, 0, 0]])
    )
    assert files_in(out) == {"speed.csv"}
    rows = list(csv.DictReader((out / "speed.csv").read_text().splitlines()))
    assert [row["weights"] for row in rows] == ["colours.pt", "'=red.pt"]
    assert [float(row["inference_ms"]) for row in rows] == [times[1] for *_, times in results]


def test_task_study_scores_each_size(options, out, tmp_path):
    write_scene(tmp_path, "large/a", [(0, 3, 3)], side=256)
    describe(tmp_path, val="images/large")
    val.run(data=options["data"], weights=options["weights"], project=out.parent, task="study")
    assert files_in(out) == {"study.csv", "study.png"}
    rows = list(csv.DictReader((out / "study.csv").read_text().splitlines()))
    assert [int(row["imgsz"]) for row in rows] == [256, 384, 512, 640, 768, 896, 1024, 1152, 1280, 1408, 1536]
    assert [float(rows[index]["map"]) for index in (0, -1)] == pytest.approx([1, 0])  # it knows one size of object


def test_imgsz_is_rounded_up_to_the_stride(options, out, capsys):
    assert validate_in(out, **options | {"imgsz": 60})["map"] == pytest.approx((2 + HALF) / 3)
    assert "so --imgsz is 64" in capsys.readouterr().err


@pytest.mark.parametrize(("batch_size", "workers", "batches"), [(1, 0, [1, 1, 1]), (2, 1, [2, 1]), (32, 8, [3])])
def test_batch_size_and_workers_change_no_result(options, out, monkeypatch, batch_size, workers, batches):
    sizes, readers, candidates = [], [], NetworkRuntime.candidates
    monkeypatch.setattr(NetworkRuntime, "candidates", lambda *given: sizes.append(len(given[1])) or candidates(*given))
    monkeypatch.setattr(
        "utils.evaluation.workflow.ImageReader", lambda *given: readers.append(given[1]) or ImageReader(*given)
    )
    assert validate_in(out, **options, batch_size=batch_size, workers=workers)["map"] == pytest.approx((2 + HALF) / 3)
    assert (sizes, readers) == (batches * 2, [workers])


@pytest.mark.parametrize(("verbose", "rows"), [(False, ["all"]), (True, ["all", "c0", "c1", "c2"])])
def test_many_classes_have_rows_only_with_verbose(options, out, tmp_path, capsys, verbose, rows):
    names = [f"c{index}" for index in range(50)]
    describe(tmp_path, names=names)
    save_detector(options["weights"], names)
    validate_in(out, **options, verbose=verbose)
    assert [row[0] for row in table(capsys.readouterr().out)[1:]] == rows


@pytest.mark.parametrize(("flag", "columns"), [("save_txt", 5), ("save_conf", 6)])
def test_saved_labels(options, out, flag, columns):
    validate_in(out, **options | {flag: True})
    assert files_in(out / "labels") == {"a.txt", "b.txt"}
    expected = np.array([[0, 0.25, 0.25, 0.125, 0.125, 0.98], [1, 0.625, 0.375, 0.125, 0.125, 0.63]])
    assert np.loadtxt(out / "labels/a.txt") == pytest.approx(expected[:, :columns], rel=0.01)


def test_images_of_one_name_keep_their_own_results(options, out, tmp_path):
    write_scene(tmp_path, "x/1", [(0, 1, 1)])
    write_scene(tmp_path, "y/1", [(2, 1, 1)])
    describe(tmp_path, val=["images/x", "images/y"])
    records = detections(out, **options, save_txt=True)
    assert [(record["image_id"], record["category_id"]) for record in records] == [("x/1.png", 0), ("y/1.png", 2)]
    assert [np.loadtxt(out / f"labels/{folder}/1.txt")[0] for folder in "xy"] == [0, 2]


def test_save_json_names_images_by_stem_and_classes_by_number(options, out):
    validate_in(out, **options, save_json=True)
    first, *others = read_json(out / "colours_predictions.json")
    assert first == {"image_id": "a", "category_id": 0, "bbox": cell_box(1, 1), "score": pytest.approx(0.98, abs=0.01)}
    assert [(record["image_id"], record["category_id"]) for record in others] == [("a", 1), ("b", 2), ("b", 1)]


def test_save_json_uses_the_ids_of_coco_annotations(options, out, tmp_path):
    annotations = {
        "images": [{"id": 907, "file_name": "a.png"}, {"id": 12, "file_name": "b.png"}],
        "categories": [{"id": 3, "name": "blue"}, {"id": 40, "name": "red"}, {"id": 7, "name": "green"}],
        "annotations": [{"image_id": 907, "category_id": 40, "bbox": cell_box(1, 1)}],
    }
    (tmp_path / "val.json").write_text(json.dumps(annotations))
    describe(tmp_path, val={"images": "images/val", "annotations": "val.json"})
    ids = {(record["image_id"], record["category_id"]) for record in detections(out, **options)}
    assert ids == {(907, 40), (907, 7), (12, 3), (12, 7)}


def test_conf_thres_drops_detections_and_warns_of_the_lower_map(options, out, capsys):
    assert [record["category_id"] for record in detections(out, **options, conf_thres=0.7)] == [0]
    assert "mAP is lower" in capsys.readouterr().err
    assert detections(out, **options, conf_thres=1) == []


def test_max_det_keeps_the_best_of_each_image(options, out, capsys):
    assert [record["category_id"] for record in detections(out, **options, max_det=1)] == [0, 2]
    assert "--max-det 1 leaves no room" in capsys.readouterr().err


def test_limits_rise_for_400_objects_in_an_image(options, out, tmp_path, capsys):
    write_scene(tmp_path, "crowded/a", [(0, 2 * (index // 20), 2 * (index % 20)) for index in range(400)], side=328)
    describe(tmp_path, val="images/crowded")
    metrics = validate_in(out, **options | {"imgsz": 328})
    assert (metrics["labels"], metrics["recall"], metrics["map"]) == pytest.approx((400, 1, 1))
    assert "An image has 400 objects, so NMS keeps up to 800" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "kept"),
    [({}, 1), ({"iou_thres": 0.7}, 2), ({"iou_thres": 0.66}, 1), ({"iou_thres": 0.66, "nms": "diou"}, 2)],
)
def test_nms(options, out, tmp_path, flags, kept):
    # Two boxes of 40 pixels, 8 apart: IoU is 32/48 = 0.667, and DIoU is less by 8²/(48² + 40²), so 0.650.
    write_scene(tmp_path, "pair/a", [(0, 3, 3), (0, 4, 3, 200)])
    describe(tmp_path, val="images/pair")
    save_detector(options["weights"], side=40)
    assert len(detections(out, **options, **flags, conf_thres=0.1)) == kept


def test_augment_adds_the_detections_of_smaller_views(out, yolov5n, shared, tmp_path):
    photos = sorted(shared("datasets/coco128/images/train2017").iterdir())[:4]
    (tmp_path / "four.txt").write_text("\n".join(map(str, photos)))
    options = {"data": describe(tmp_path, val="four.txt", names=None, nc=80), "weights": yolov5n, "imgsz": 160}
    plain, augmented = (detections(out, **options, augment=augment, conf_thres=0.05) for augment in (False, True))
    assert len(augmented) > len(plain) > 0
    assert read_json(out / "metrics.json")["map50"] > 0.3


def test_half_on_a_cpu_warns_and_changes_nothing(options, out, capsys):
    assert detections(out, **options, half=True) == detections(out, **options)
    assert capsys.readouterr().err.count("--half needs a GPU") == 1


def test_single_cls_scores_the_boxes_alone(options, out, tmp_path):
    write_scene(tmp_path, "swapped/a", [(0, 1, 1), (1, 3, 3)], labels=[(1, 1, 1), (0, 3, 3)])
    describe(tmp_path, val="images/swapped")
    assert validate_in(out, **options)["map"] == 0
    describe(tmp_path, val="images/swapped", names=["cat", "dog"])
    metrics = validate_in(out, **options, single_cls=True, exist_ok=True)
    assert [(row["name"], row["labels"], row["map"]) for row in metrics["per_class"]] == [("item", 2, pytest.approx(1))]


def test_an_ensemble_finds_what_its_members_do(options, out, tmp_path):
    members = [save_detector(tmp_path / f"{number}.pt", sees=sees) for number, sees in enumerate([(0, 1), (1, 2)])]
    assert validate_in(out.with_name("one"), **options | {"weights": members[0]})["per_class"][2]["map"] == 0
    assert [record["category_id"] for record in detections(out, **options | {"weights": members})] == [0, 1, 2, 1]


@pytest.mark.parametrize("dnn", [False, True])
def test_an_onnx_export_is_scored_at_its_own_size(options, out, tmp_path, monkeypatch, capsys, dnn):
    runtime = import_onnxruntime()  # a plain import starts its telemetry
    write_scene(tmp_path, "unpadded/a", [(0, 0.5, 0.5), (2, 3.5, 1.5)])  # a fixed input has no margin
    describe(tmp_path, val="images/unpadded")
    export.run(weights=options["weights"], include="onnx", imgsz=64)
    if dnn:
        monkeypatch.delattr(runtime, "InferenceSession")
    exported = {"data": options["data"], "weights": tmp_path / "colours.onnx", "dnn": dnn}
    assert validate_in(out, **exported, imgsz=320)["map"] == pytest.approx(1)
    assert "takes one size, so --imgsz is 64" in capsys.readouterr().err
    with pytest.raises(UserError, match="--dynamic"):
        validate_in(out, **exported, task="study")


def test_skip_bad_goes_on_and_lists_the_faults(options, out, tmp_path):
    (tmp_path / "labels/val/b.txt").write_text("9 0.5 0.5 0.1 0.1\n")
    with pytest.raises(UserError, match=r"b\.txt:1"):
        validate_in(out, **options)
    assert not out.exists()
    assert validate_in(out, **options, skip_bad=True)["images"] == 2
    assert "b.txt:1" in (out / "skipped.txt").read_text()


def test_each_run_gets_its_own_folder(options, out):
    for _ in range(3):
        val.run(**options, project=out.parent, name="alpha0.5", noplots=True)
    assert files_in(out.parent) == {f"alpha0.5{number}/{name}" for number in ("", 2, 3) for name in TABLES}


def test_runs_that_start_at_once_get_their_own_folders(options, out):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: val.run(**options, project=out.parent, noplots=True), range(4)))
    assert files_in(out.parent) == {f"exp{number}/{name}" for number in ("", 2, 3, 4) for name in TABLES}


def test_exist_ok_leaves_nothing_stale(options, out, tmp_path):
    (tmp_path / "images/val/broken.png").touch()
    validate_in(out, **options, save_txt=True, skip_bad=True, noplots=False)
    (tmp_path / "images/val/broken.png").unlink()
    validate_in(out, **options, save_txt=True, exist_ok=True, conf_thres=0.7)
    assert files_in(out) == TABLES | {"labels/a.txt"}
    assert (out / "labels/a.txt").read_text() == "0 0.25 0.25 0.125 0.125\n"


def test_save_txt_never_replaces_a_datasets_labels(options, tmp_path):
    validate_in(tmp_path, **options, exist_ok=True)
    with pytest.raises(UserError, match="not from an earlier validation"):
        validate_in(tmp_path, **options, exist_ok=True, save_txt=True)
    assert files_in(tmp_path / "labels") == {"val/a.txt", "val/b.txt", "val/empty.txt"}


def test_weights_with_other_classes_are_refused(options, out, tmp_path):
    describe(tmp_path, names=list("abcde"))
    with pytest.raises(UserError, match=r"the weights lack 'a', .* and .*data\.yaml lacks 'red', "):
        validate_in(out, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--save-hybrid", "--save-hybrid is not offered"),
        ("--task test", "there is no 'test' split"),
        ("--task speed --save-txt", "keeps no detections"),
        ("--task study --img 320", "takes no --imgsz"),
        ("--device 99", "There is no device '99'"),
        ("--dnn", "--dnn runs ONNX files"),
        ("--conf 25", "conf_thres"),
    ],
)
def test_refusals_are_one_line_and_leave_no_folder(options, out, capsys, monkeypatch, flags, message):
    for name in "tune_process", "signal.signal", "gc.freeze":  # they would outlast the test
        monkeypatch.setattr(f"utils.command.{name}", lambda *_: None)
    usual = "--data", options["data"], "--weights", options["weights"], "--project", out.parent, "--noplots"
    assert val.main([*map(str, usual), *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not out.parent.exists()


@pytest.mark.parametrize("names", [["$x$", "<b>x</b>", "=SUM(A1)"], ["고양이", "_cat", r"$\nothing{$"]])
def test_class_names_stay_text(options, out, tmp_path, capsys, names):
    describe(tmp_path, names=names)
    metrics = validate_in(out, **options, noplots=False)
    assert [row[0] for row in table(capsys.readouterr().out)[2:]] == names
    assert [row["name"] for row in metrics["per_class"]] == names
    assert names[0] in (out / "metrics.json").read_text(encoding="utf-8")
    assert files_in(out) > PICTURES
