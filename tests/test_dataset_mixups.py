"""Datasets that could be read wrongly without any error, through `train.py --check` and val.py."""

import json
import re
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

import detect
import train
from tests.dataset_files import ROW, write
from tests.evaluation_support import describe, save_detector, validate_in, write_scene
from utils.errors import UserError

ROBOFLOW = "train: ../train/images\nval: ../valid/images\nnames: [cat, dog]\n"
PLAIN = ROBOFLOW.replace("../", "")
SPLITS = "train: images/train\nval: images/val\nnames: [cat, dog]\n"
XML = (
    "<annotation><object><name>dog</name>"
    "<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>20</xmax><ymax>20</ymax></bndbox></object></annotation>"
)


def picture(name, suffix=".png"):
    """Each name gives other pixels."""
    pixels = np.random.default_rng(list(name.encode())).integers(256, size=(32, 48, 3), dtype=np.uint8)
    return cv2.imencode(suffix, pixels)[1].tobytes()


def images(folder, count=1):
    return {f"{folder}/{number}.png": picture(f"{folder}/{number}") for number in range(count)}


def labels(folder, count=1, text=ROW, suffix=".txt"):
    return {f"{folder}/{number}{suffix}": text for number in range(count)}


def pairs(folder, count=1):
    return images(folder, count) | labels(folder.replace("images", "labels"), count)


def export(count):
    return pairs("train/images", count) | pairs("valid/images")


@pytest.fixture
def check(tmp_path_factory, tmp_path, monkeypatch, capsys):
    """Writes files, and returns what --check prints."""
    weights = save_detector(tmp_path_factory.mktemp("weights") / "tiny.pt")
    monkeypatch.chdir(tmp_path)

    def run(files, data="data.yaml", **options):
        write(tmp_path, files)
        train.run(check=True, data=data, weights=weights, imgsz=64, noautoanchor=True, **options)
        return capsys.readouterr().out

    return run


def below(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def counts(printed, split="train"):
    """Images and labels."""
    return tuple(map(int, re.search(rf"^{split}: (\d+) images?, (\d+) labels?", printed, re.MULTILINE).groups()))


@pytest.mark.parametrize(
    ("older", "newer", "inner"),
    [
        ({"data.yaml": ROBOFLOW}, ROBOFLOW, "v2"),
        ({}, ROBOFLOW + "roboflow: {version: 2}", "v2"),
        ({"old.yml": ROBOFLOW}, ROBOFLOW.replace("/", "\\") + "roboflow: {version: 2}", "Pets v2 (1)"),
        ({"data.yaml": PLAIN}, PLAIN, "v2"),
    ],
)
@pytest.mark.parametrize("start", [".", "proj"])
def test_a_newer_export_inside_an_older_one(check, tmp_path, monkeypatch, older, newer, inner, start):
    write(tmp_path / "proj", export(2) | older | below(inner, export(3) | {"data.yaml": newer}))
    monkeypatch.chdir(start)
    printed = check({}, tmp_path / "proj" / inner / "data.yaml")
    assert counts(printed) == (3, 3)
    assert f"images in {tmp_path / 'proj' / inner / 'train/images'}" in printed


def test_a_split_that_the_newer_export_lacks_is_not_taken_from_the_older(check):
    newer = export(3) | {"data.yaml": ROBOFLOW + "test: ../test/images\nroboflow: {version: 2}"}
    assert "test:" not in check(below("proj", pairs("test/images") | below("v2", newer)), "proj/v2/data.yaml")


def test_two_places_that_could_be_meant_are_both_named(check, tmp_path):
    with pytest.raises(UserError) as error:
        check(below("proj", export(2) | below("v2", export(3) | {"data.yaml": ROBOFLOW})), "proj/v2/data.yaml")
    assert f"{tmp_path / 'proj/train/images'} or {tmp_path / 'proj/v2/train/images'}" in str(error.value)


@pytest.mark.parametrize(
    ("yaml", "text"),
    [
        ("cats/data.yaml", PLAIN),
        ("cats/data.yaml", ROBOFLOW),
        ("cats/data.yaml", "path: .\n" + PLAIN),
        ("dogs/cats/data.yaml", PLAIN),
        ("dogs/cats/data.yaml", ROBOFLOW + "roboflow: {version: 1}"),
    ],
)
@pytest.mark.parametrize("own", [PLAIN, ROBOFLOW])
def test_the_images_of_the_dataset_in_the_working_directory_are_not_taken(
    check, tmp_path, monkeypatch, yaml, text, own
):
    write(tmp_path, below("dogs", export(2) | {"data.yaml": own}) | {yaml: text})
    monkeypatch.chdir("dogs")
    with pytest.raises(UserError, match="was not found"):
        check({}, tmp_path / yaml)


@pytest.mark.parametrize(("root", "place"), [("", "clone"), ("path: ../datasets/pets\n", "datasets/pets")])
def test_a_clone_s_root_and_its_datasets_folder_work(check, tmp_path, monkeypatch, root, place):
    write(tmp_path / "clone", {"train.py": "", "models/yolo.py": "", "data/pets.yaml": root + PLAIN})
    monkeypatch.chdir("clone")
    assert counts(check(below(place, export(2)), "data/pets.yaml")) == (2, 2)


@pytest.mark.parametrize(
    ("description", "files", "advice"),
    [
        (
            PLAIN.replace(": train", ": /content/set/train").replace(": valid", ": /content/set/valid"),
            {},
            "train/images",
        ),
        ("path: /kaggle/input/set\n" + PLAIN, {}, "remove 'path' and write the paths like this: train/images"),
        (PLAIN.replace(": train/", r": C:\Users\me\set\train/"), {}, "like this: train/images"),
        (PLAIN.replace("train/images", "train.txt"), {"train.txt": "data/train/images/0.png"}, "this: train/images/0"),
        (PLAIN.replace("train/images", "t.txt"), {"t.txt": r"D:\set\train\images\0.png"}, "this: train/images/0"),
    ],
)
def test_paths_from_another_machine_get_one_message_with_the_folder_found(check, tmp_path, description, files, advice):
    with pytest.raises(UserError, match="has 1 fault") as error:
        check(below("set", export(2) | files | {"data.yaml": description}), "set/data.yaml")
    assert str(tmp_path / "set/train/images") in str(error.value)
    assert advice in str(error.value)


TWO_PARTS = {"data.yaml": "train: [a/images, b/images]\nval: v/images\nnames: [cat, dog]"}
TWO_PARTS |= pairs("a/images", 2) | pairs("v/images") | images("b/images", 3)


@pytest.mark.parametrize(
    ("files", "found"),
    [
        (labels("b/Labels", 3), 3),
        (labels("b/LABELS", 3, suffix=".TXT"), 3),
        (labels("b/labels", 3, suffix=".png.txt"), 3),
        (labels("b/labels", 2, XML, ".xml") | {"b/labels/2.txt": ROW}, 3),
        (labels("b/images", 2, XML, ".xml") | {"b/labels/2.txt": ROW}, 3),
        (labels("b/images", 3) | {"b/labels/classes.txt": "cat\ndog"}, 3),
        ({}, 0),
        (labels("b/labels", 3, ""), 0),
    ],
    ids=["Labels", "capitals", "two suffixes", "XML", "XML beside", "beside", "backgrounds", "empty files"],
)
def test_labels_are_read_wherever_they_are_certain(check, files, found):
    assert counts(check(TWO_PARTS | files)) == (5, 2 + found)


@pytest.mark.parametrize(
    "files",
    [
        labels("b/label", 3),
        labels("b/Annotations", 3, XML, ".xml"),
        labels("b/labels/train", 3),
        labels("b/images", 3, "{}", ".json"),
    ],
    ids=["label", "Annotations", "deeper", "LabelMe"],
)
def test_labels_in_another_place_are_named_and_do_not_become_backgrounds(check, tmp_path, files):
    with pytest.raises(UserError, match="has 3 faults") as error:
        check(TWO_PARTS | files)
    assert all(str(tmp_path / name) in str(error.value) for name in files)


@pytest.mark.parametrize("listed", ["dog\ncat", "Dog\r\nCat\r\n", "bird\ncat\ndog"])
def test_labels_that_were_drawn_with_another_order_of_classes_are_refused(check, listed):
    with pytest.raises(UserError, match=r"classes\.txt: 'cat' is class 1 there, but class 0 in 'names'"):
        check(export(1) | {"data.yaml": PLAIN, "valid/labels/classes.txt": listed})
    assert counts(check({}, single_cls=True)) == (1, 1)


def test_one_xml_among_the_yolo_files_of_annotations(check):
    description = "train: {images: p, annotations: t}\nval: v/images\nnames: [cat, dog]"
    files = images("p", 3) | labels("t", 2) | {"t/2.xml": XML, "data.yaml": description} | pairs("v/images")
    assert counts(check(files)) == (3, 3)


COPY = picture("images/val/0")


@pytest.mark.parametrize(
    ("description", "files", "left_out"),
    [
        (SPLITS.replace("images/train", "images"), {}, 2),
        (SPLITS, {"images/train/copy of 0.png": COPY, "labels/train/copy of 0.txt": ROW}, 1),
        (SPLITS, {"images/train/a/0.jpg": COPY, "images/train/b/0.png": COPY}, 2),
        (SPLITS.replace("images/train", "."), {}, 2),
        (SPLITS.replace("images/train", "all.txt"), {"all.txt": "\n".join(images("images/train", 3))}, 0),
    ],
)
def test_images_of_val_are_left_out_of_train_and_counted(check, description, files, left_out):
    printed = check(pairs("images/train", 3) | pairs("images/val", 2) | {"data.yaml": description} | files)
    assert (counts(printed), counts(printed, "val")) == ((3, 3), (2, 2))
    assert re.findall(r"left out, as they are also in val: (\d)", printed) == [str(left_out)] * bool(left_out)


def test_splits_that_are_copies_of_each_other_say_so(check, tmp_path):
    write(tmp_path, pairs("images/train", 2))
    for kind in "images", "labels":
        shutil.copytree(tmp_path / kind / "train", tmp_path / kind / "val")
    assert "so val will score too high" in check({"data.yaml": SPLITS})
    weights = save_detector(tmp_path / "a.pt", ["cat", "dog"], sees=[0])
    assert validate_in(tmp_path / "out", data="data.yaml", weights=weights, imgsz=64)["overlaps_train"]


@pytest.mark.parametrize("project", ["runs/detect", "results", "photos/out"])
def test_the_pictures_of_a_run_are_no_training_images(check, tmp_path, project):
    files = images("photos", 2) | labels("photos", 2) | {"data.yaml": "train: .\nval: .\nnames: [cat, dog]"}
    write(tmp_path, files)
    detect.run(weights=save_detector(tmp_path / "a.pt"), source="photos", project=project, imgsz=64)
    printed = check({})
    assert counts(printed) == (2, 2)
    assert "1 run folder" in printed


def test_files_that_are_not_read_whole_are_counted(check, tmp_path):
    write(tmp_path, export(1) | {"data.yaml": PLAIN, "train/images/a.dng": "", "train/images/b.CR2": ""})
    pages = [Image.new("RGB", (48, 32), colour) for colour in ("red", "green", "blue")]
    pages[0].save(tmp_path / "train/images/pages.tif", save_all=True, append_images=pages[1:])
    printed = check({})
    assert "skipped: 1 .dng file, 1 .cr2 file" in printed
    assert "only the first is read: 1" in printed


def coco(crowds, others, names=("0.png",)):
    annotations = [
        {
            "image_id": number % len(names),
            "category_id": 1,
            "bbox": [number, 2, 10, 10],
            "iscrowd": int(number < crowds),
        }
        for number in range(crowds + others)
    ]
    records = [{"id": number, "file_name": name} for number, name in enumerate(names)]
    return json.dumps({"images": records, "categories": [{"id": 1, "name": "cat"}], "annotations": annotations})


@pytest.mark.parametrize(("crowds", "others"), [(4, 0), (5, 2), (2, 1)])
def test_a_class_of_mostly_crowds_needs_a_key_that_says_how_to_read_it(check, crowds, others):
    description = "train: {images: t, annotations: t.json}\nval: {images: v, annotations: v.json}\n"
    files = images("t") | images("v") | {"t.json": coco(crowds, others), "v.json": coco(1, 3)}
    with pytest.raises(UserError, match=f"{crowds} of the {crowds + others} 'cat' labels .* 'iscrowd: object'"):
        check(files | {"data.yaml": description})
    assert counts(check({"data.yaml": description + "iscrowd: object"})) == (1, crowds + others)
    assert counts(check({"data.yaml": description + "iscrowd: ignore"})) == (1, others)


@pytest.mark.parametrize(
    "names",
    [
        ["a.png", "b.png", "0.png"],
        ["train/a.png", "train/b.png", "val/0.png"],
        ["C:\\set\\images\\train\\a.png", "C:\\set\\images\\train\\b.png", "C:\\set\\images\\val\\0.png"],
    ],
)
def test_one_coco_file_serves_splits_in_separate_folders(check, names):
    files = {f"images/train/{name}.png": picture(name) for name in "ab"} | images("images/val")
    description = (
        "train: {images: images/train, annotations: all.json}\nval: {images: images/val, annotations: all.json}"
    )
    printed = check(files | {"all.json": coco(0, 6, names), "data.yaml": description})
    assert (counts(printed), counts(printed, "val")) == ((2, 4), (1, 2))


@pytest.fixture
def score(tmp_path):
    """The metrics of a detector that finds the red cell at 0.25, 0.25 of a picture."""
    write_scene(tmp_path, "val/a", [(0, 1, 1)])

    def run(files=None, own_names=("red", "green", "blue"), **keys):
        write(tmp_path, files or {})
        weights = save_detector(tmp_path / "colours.pt", own_names)
        return validate_in(tmp_path / "run", data=describe(tmp_path, **keys), weights=weights, imgsz=64, exist_ok=True)

    return run


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ("0 0.25 0.25 0.125 0.125" + " 0.9 0.8" * 4, {"kpt_shape": [4, 2]}),
        ("0 0.25 0.25 0.125 0.125" + " 0.2 0.3 2" * 16 + " 0 0 0", {"kpt_shape": [17, 3]}),
        ("0 0.25 0.25 0.125 0.125 0.3 0.3", {"kpt_shape": [1, 2]}),
        ("0 0.25 0.25 0.125 0.125", {"kpt_shape": [4, 2]}),
        ("0 0.25 0.1875 0.3125 0.25 0.25 0.3125 0.1875 0.25", {}),
    ],
    ids=["four points", "person", "one point", "no points", "oriented"],
)
def test_rows_with_keypoints_or_corners_give_their_box(score, row, keys):
    assert score({"labels/val/a.txt": row}, **keys)["map"] == pytest.approx(1)


def test_keypoints_without_their_key_are_refused_where_the_row_shows_them(score):
    with pytest.raises(UserError, match="add 'kpt_shape'"):
        score({"labels/val/a.txt": "0 0.25 0.25 0.125 0.125" + " 0.2 0.3 2" * 4})


@pytest.mark.parametrize("names", [["a", "a", "b"], ["a", "A", "a"]])
def test_classes_of_one_name_keep_their_numbers(score, tmp_path, names):
    write_scene(tmp_path, "val/a", [(0, 1, 1), (1, 3, 3), (2, 5, 5)])
    assert [row["map"] for row in score(own_names=names, names=names)["per_class"]] == pytest.approx([1, 1, 1])


@pytest.mark.parametrize(
    ("bits", "stuck"),
    [(12, np.s_[60, 3]), (10, np.s_[:, 62]), (14, np.s_[60:62, :2])],
    ids=["pixel", "line", "cluster"],
)
def test_deep_images_share_one_scale_that_stuck_pixels_do_not_move(score, check, tmp_path, bits, stuck):
    """Scaled alone, the dim cell would be as bright as the others, and be found."""
    write_scene(tmp_path, "val/b", [(2, 2, 2), (1, 4, 4, 200)])
    write_scene(tmp_path, "val/c", [(1, 3, 3, 63)], labels=[])
    for number, file in enumerate(sorted((tmp_path / "images/val").iterdir())):
        pixels = cv2.imread(str(file)).astype(np.uint16) << bits - 8
        if number == 0:
            pixels[stuck] = 65535
        cv2.imwrite(str(file), pixels)
    assert [row["map"] for row in score()["per_class"]] == pytest.approx([1, 1, 1])
    describe(tmp_path, train="images/val")
    assert f"scaled from 0 to {2**bits - 1:,}" in check({})
