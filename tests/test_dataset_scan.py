import itertools
import os
import sys
import threading
import unicodedata
from pathlib import Path

import pytest

from tests.dataset_files import DESCRIPTION, IMAGE, ROW, load, one_image, refusal, write
from utils.datasets import reading, scan
from utils.datasets.scan import load_dataset
from utils.datasets.summary import describe_dataset

TWO_SPLITS = "train: images/train\nval: images/val\nnames: [cat, dog]\n"


def below(folder, files):
    return [Path(file).relative_to(folder).as_posix() for file in files]


def labelled(*names, row=ROW):
    return {f"images/{name}.jpg": IMAGE for name in names} | {f"labels/{name}.txt": row for name in names}


def test_coco128_as_its_readme_counts_it(coco128):
    split = load(coco128)
    assert (len(split), len(split.boxes), len(split.unlabelled), len(split.orphans)) == (128, 929, 2, 2)
    assert split.image_ids[:2] == [9, 25]
    assert split.size(0) == (480, 640)


def test_images_are_found_and_clutter_is_skipped(tmp_path):
    images = ["1.2.jpeg", "[x] #1.png", "dir.jpg/b.webp", "사진 1.JPG"]
    clutter = ["Thumbs.db", ".DS_Store", "._a.jpg", "a.jpg.bak", ".ipynb_checkpoints/a.jpg", "__MACOSX/a.jpg"]
    files = {f"images/{name}": IMAGE for name in images} | {f"images/{name}": b"\0" for name in clutter}
    files |= {f"labels/{name}": ROW for name in ("1.2.txt", "[X] #1.TXT", "dir.jpg/b.txt")}
    files |= {unicodedata.normalize("NFD", "labels/사진 1.txt"): ROW, "labels/._a.txt": b"\0", "data.yaml": DESCRIPTION}
    split = load(write(tmp_path / ".hidden [1]", files))
    assert below(tmp_path / ".hidden [1]/images", split.files) == images
    assert split.starts.tolist() == [0, 1, 2, 3, 4]
    assert split.orphans == []


def test_links_are_followed_once_and_labels_lie_beside_the_link(tmp_path):
    files = {"store/x.jpg": IMAGE, "labels/a.txt": ROW, "data.yaml": DESCRIPTION} | labelled("real/b")
    data = write(tmp_path, files)
    for link, target in {"a.jpg": "store/x.jpg", "alias": "images/real", "real/loop": "images"}.items():
        (tmp_path / "images" / link).symlink_to(tmp_path / target)
    split = load(data)
    assert below(tmp_path, split.files) == ["images/a.jpg", "images/real/b.jpg"]
    assert len(split.boxes) == 2


@pytest.mark.parametrize(
    ("folder", "label"),
    [("images/x/images/val", "images/x/labels/val/a.txt"), ("photos", "photos/a.txt"), ("images", "images/a.txt")],
)
def test_where_labels_are_sought(tmp_path, folder, label):
    data = write(tmp_path, {f"{folder}/a.jpg": IMAGE, label: ROW, "data.yaml": f"val: {folder}\nnc: 1"})
    assert len(load(data).boxes) == 1


def test_a_split_may_name_its_folder_of_yolo_labels(tmp_path):
    files = {"p/a.jpg": IMAGE, "t/a.txt": ROW, "data.yaml": "val: {images: p, annotations: t}\nnc: 1"}
    assert len(load(write(tmp_path, files)).boxes) == 1


@pytest.mark.parametrize("folder", ["labels", "images"])
def test_a_shared_folder_of_labels_gives_no_image_those_of_another_split(tmp_path, folder):
    files = {f"images/{name}.jpg": IMAGE for name in ("train/1", "train/2", "val/1", "val/2")}
    files |= {f"{folder}/{name}.txt": ROW for name in ("train/1", "train/2")} | {f"{folder}/val/2.txt": "1" + ROW[1:]}
    description = f"val: {{images: images/val, annotations: {folder}}}\nnc: 2"
    split = load(write(tmp_path, files | {"data.yaml": description}))
    assert (split.starts.tolist(), split.classes.tolist(), split.orphans) == ([0, 0, 1], [1], [])


def test_a_stray_xml_file_does_not_hide_yolo_labels(tmp_path):
    data = one_image(tmp_path, description="val: {images: images, annotations: labels}\nnc: 2")
    write(tmp_path, {"labels/project.xml": "<project/>"})
    assert load(data).classes.tolist() == [0]


def test_list_files(tmp_path, monkeypatch):
    lines = ["\ufeff./images/a.jpg", "", "# b", "images\\b.jpg ", f'"{tmp_path}/set/images/c.jpg"', "set/images/d.jpg"]
    files = labelled(*"abcde") | {"labels/z.txt": ROW, "images/Thumbs.db": b"", "data.yaml": "val: val.txt\nnc: 1"}
    monkeypatch.chdir(tmp_path)
    split = load(write(tmp_path / "set", files | {"val.txt": "\r\n".join([*lines, "images/Thumbs.db"])}))
    assert split.image_ids == list("abcd")
    assert len(split.boxes) == 4
    assert below(tmp_path, split.orphans) == ["set/labels/z.txt"]  # e.txt has an image, which is merely not listed


def test_lines_of_a_list_that_lead_nowhere_are_faults(tmp_path):
    files = labelled("a") | {"data.yaml": "val: val.txt\nnc: 1", "val.txt": "images/a.jpg\nimages/gone.jpg\nb"}
    message = refusal(write(tmp_path, files))
    assert f"val.txt:2: 'images/gone.jpg' was not found. Tried {tmp_path / 'images/gone.jpg'}" in message
    assert "val.txt:3: 'b' is not an image's path" in message


def test_an_image_listed_twice_is_trained_on_twice_and_scored_once(tmp_path):
    description = "train: [images, images/b]\nval: [images, images/b]\nnc: 1"
    dataset = load_dataset(write(tmp_path, labelled("1", "b/2") | {"data.yaml": description}), ["train", "val"])
    train, val = dataset.splits.values()
    assert below(tmp_path / "images", train.files) == ["1.jpg", "b/2.jpg", "b/2.jpg"]
    assert len(set(train.image_ids)) == 3
    assert train.notes == {scan.REPEATS_KEPT: 1}
    assert (val.image_ids, val.notes) == ([1, 2], {scan.REPEATS_DROPPED: 1})


def test_an_image_with_two_sets_of_labels_is_a_fault(tmp_path):
    data = one_image(tmp_path, description="val: [images, {images: images, annotations: other}]\nnc: 1")
    write(tmp_path, {"other/a.txt": ROW})
    assert "a.jpg: it is listed twice in a split" in refusal(data)


def test_two_formats_of_one_image_share_its_labels(tmp_path):
    one_image(tmp_path)
    split = load(write(tmp_path, {"images/a.png": IMAGE}))
    assert (split.image_ids, len(split.boxes), split.notes) == (["a.jpg", "a.png"], 2, {scan.SHARED_LABELS: 1})


def test_ids_stay_distinct(tmp_path):
    files = labelled("007", "7", "a/1", "b/1", "0042", "x", "9" * 20) | {"data.yaml": DESCRIPTION}
    assert load(write(tmp_path, files)).image_ids == [42, "007.jpg", "7.jpg", "9" * 20, "a/1.jpg", "b/1.jpg", "x"]


def test_one_folder_for_two_splits_is_read_once(tmp_path, monkeypatch):
    opened, read_header = [], reading.read_header
    monkeypatch.setattr(reading, "read_header", lambda path: opened.append(path) or read_header(path))
    load_dataset(one_image(tmp_path), ["train", "val"])
    assert len(opened) == 1


def test_a_slow_disk_is_read_by_threads_in_the_same_order(tmp_path, monkeypatch):
    files = {"data.yaml": DESCRIPTION}
    for number in range(10):
        files |= labelled(str(number), row=f"0 0.5 0.5 0.{number}1 0.2")
    data, threads, read_header = write(tmp_path, files), set(), reading.read_header
    plain = load(data)
    monkeypatch.setattr(reading, "CHUNK", 3)
    monkeypatch.setattr(reading.time, "perf_counter", itertools.count(step=100).__next__)
    monkeypatch.setattr(reading, "read_header", lambda path: threads.add(threading.get_ident()) or read_header(path))
    assert load(data).boxes.tolist() == plain.boxes.tolist()
    assert len(threads) > 1


def test_faults_of_all_splits_are_listed_together_and_can_be_skipped(tmp_path):
    files = labelled("train/ok", "val/ok") | labelled("train/bad", row="5 0.5 0.5 0.2 0.2")
    files |= labelled("val/bad", row="0 9 9 9 9\n" * 21) | {
        "images/train/empty.jpg": b"",
        "images/train/x.png": "<html>",
    }
    data = write(tmp_path, files | {"data.yaml": TWO_SPLITS})
    (tmp_path / "images/train/link.jpg").symlink_to(tmp_path / "gone.jpg")

    message = refusal(data, ["train", "val"])
    for part in ("25 faults", "train/bad.txt:1:", "empty.jpg: ", "link.jpg: ", "x.png: ", "val/bad.txt:16:"):
        assert part in message
    assert "bad.txt:17:" not in message
    assert "... and 5 more\nFix the files, or pass --skip-bad" in message

    dataset = load_dataset(data, ["train", "val"], skip_bad=True)
    assert [split.image_ids for split in dataset.splits.values()] == [["ok"], ["ok"]]
    assert len(dataset.skipped) == 25


def test_skipping_every_image_is_refused(tmp_path):
    assert "a.txt:1: class 9" in refusal(one_image(tmp_path, "9 0.5 0.5 0.2 0.2"), skip_bad=True)


def test_a_split_without_labels_names_a_path_that_was_tried(tmp_path):
    data = write(tmp_path, {"images/a.jpg": IMAGE, "label/a.txt": ROW, "data.yaml": DESCRIPTION})
    assert str(tmp_path / "labels/a.txt") in refusal(data, skip_bad=True)


@pytest.mark.parametrize("test_files", [{}, {"test/b.jpg": IMAGE}, {"test/.keep": b""}])
def test_an_optional_split_may_be_missing_unlabelled_or_empty(tmp_path, capsys, test_files):
    data = one_image(tmp_path, description=DESCRIPTION + "test: test")
    write(tmp_path, test_files)
    assert list(load_dataset(data, ["val"], optional=["test"]).splits) == ["val"]
    assert "going on without the test split" in capsys.readouterr().err


def test_nothing_is_written_into_a_dataset(tmp_path):
    data = one_image(tmp_path, f"\ufeff{ROW}{ROW}0 0.5 0.5 1.000001 0.2")
    with (tmp_path / "images/a.jpg").open("ab") as image:
        image.write(b"\0")

    def state():
        return {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}

    before = state()
    describe_dataset(load_dataset(data, ["train", "val"]))
    assert state() == before


def test_the_description_of_a_dataset(tmp_path):
    files = labelled("train/a", row="0 0.5 0.5 0.1 0.1\n0 0.5 0.5 0.3 0.5\n1 0.5 0.5 1 1") | labelled("val/copy")
    files |= {"images/train/bare.png": IMAGE, "labels/train/lost/b.txt": ROW, "data.yaml": TWO_SPLITS}
    data = write(tmp_path, files)
    same_length = bytearray((tmp_path / "images/train/a.jpg").read_bytes())
    same_length[-5] ^= 1
    write(tmp_path, {"images/val/a.jpg": bytes(same_length), "labels/val/a.txt": ROW})

    text = describe_dataset(load_dataset(data, ["train", "val"])).replace(str(tmp_path), "")
    rows = [line.split() for line in text.splitlines()]
    assert ["train", "2", "1", "3", "1", "1", "1", "3", "200x100"] in rows
    assert ["cat", "2", "2", "1", "1", "0"] in rows
    assert ["dog", "1", "0", "0", "0", "1"] in rows
    assert "Classes without a label in val: 1\n  dog" in text
    assert "(backgrounds) in train: 1\n  /images/train/bare.png" in text
    assert "Labels without an image in train: 1\n  /labels/train/lost/b.txt" in text
    assert "train and val: 1, so val will score too high\n  /images/val/copy.jpg = /images/train/a.jpg" in text


def test_what_splits_share_is_described_once_and_what_is_absent_is_said(tmp_path):
    text = describe_dataset(load_dataset(one_image(tmp_path), ["train", "val"]))
    assert text.count("Classes without a label") == 1
    assert "Classes without a label in train and val: 1\n  dog" in text
    assert "Labels without an image: none" in text


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_utf8_is_read_and_printable(tmp_path):
    one_image(tmp_path)
    dataset = load_dataset(write(tmp_path, {os.fsdecode(b"images/caf\xe9.jpg"): IMAGE}), ["val"])
    assert len(dataset.splits["val"]) == 2
    assert b"images/caf" in describe_dataset(dataset).encode()
