"""Generated and downloaded datasets. Downloads come from a server on the loopback interface."""

import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.dataset_files import IMAGE, ROW, load, refusal, write
from utils.datasets import provision
from utils.datasets.scan import load_dataset
from utils.datasets.shapes import COUNTS, NAMES, generate_shapes
from utils.media.images import read_image
from utils.yaml_file import ROOT, read_yaml, write_yaml

FILES = {"images/train2017/1.jpg": IMAGE, "labels/train2017/1.txt": ROW}


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    (tmp_path / "clone").mkdir()
    monkeypatch.chdir(tmp_path / "clone")
    monkeypatch.setenv("YOLOv5_DATASETS_DIR", str(tmp_path / "store"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "store"


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".lock")


def test_shapes_are_generated_once_for_callers_that_start_together(store, capsys):
    with ThreadPoolExecutor(2) as pool:  # each takes the file lock for itself, as a process does
        datasets = list(pool.map(lambda _: load_dataset("shapes.yaml", list(COUNTS)), range(2)))
    for dataset in datasets:
        assert {name: len(split) for name, split in dataset.splits.items()} == COUNTS
        assert dataset.names == list(NAMES)
    assert capsys.readouterr().out.count("Generating") == 1
    assert visible(store) == ["shapes"]


def test_an_interrupted_generation_leaves_nothing(store, monkeypatch):
    def interrupted(folder):
        generate_shapes(folder, {"train": 1, "val": 1})
        raise KeyboardInterrupt

    monkeypatch.setattr(provision, "generate_shapes", interrupted)
    with pytest.raises(KeyboardInterrupt):
        load("shapes.yaml")
    assert visible(store) == []


def test_shapes_are_the_same_each_time_and_differ_between_splits(tmp_path):
    def pictures(name):
        generate_shapes(tmp_path / name, {"train": 3, "val": 3})
        return [path.read_bytes() for path in sorted((tmp_path / name).rglob("*.jpg"))]

    first = pictures("first")
    assert first == pictures("second")
    assert len(set(first)) == 6


def test_the_labels_of_shapes_match_their_pixels(tmp_path):
    split, checked = load(generate_shapes(tmp_path / "shapes", {"val": 24})), set()
    share_of_box = {"ellipse": np.pi / 4, "rectangle": 1, "triangle": 0.5}
    for index, file in enumerate(split.files):
        _, _, blobs, _ = cv2.connectedComponentsWithStats((read_image(file).max(2) > 150).astype(np.uint8))
        blobs, rows = blobs[1:][blobs[1:, 4] > 20], split.objects(index)
        if len(blobs) < len(rows):  # two shapes touch
            continue
        for row in rows:
            box, name = split.boxes[row] * 128, NAMES[split.classes[row]]
            errors = np.abs(np.hstack([blobs[:, :2], blobs[:, :2] + blobs[:, 2:4]]) - box).max(1)
            assert errors.min() < 2
            assert blobs[errors.argmin(), 4] / (box[2:] - box[:2]).prod() == pytest.approx(share_of_box[name], abs=0.09)
            checked.add(name)
    assert checked == set(NAMES)


@pytest.fixture
def served(tmp_path):
    """The bundled coco128.yaml, with its address changed to a server for the folder `served`."""
    (tmp_path / "served").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}/coco128.zip"
        write_yaml(data := tmp_path / "clone/mine.yaml", read_yaml(ROOT / "data/coco128.yaml") | {"download": address})
        yield data
        server.shutdown()


def publish(tmp_path, wrapper="coco128", files=FILES):
    write(tmp_path / "packed" / wrapper, files)
    return shutil.make_archive(tmp_path / "served/coco128", "zip", tmp_path / "packed")


@pytest.mark.parametrize("wrapper", ["coco128", "another name", ""])
def test_a_missing_dataset_is_downloaded_once(tmp_path, store, served, wrapper):
    publish(tmp_path, wrapper)
    assert load(served).files == [str(store / "coco128/images/train2017/1.jpg")]
    assert visible(store) == ["coco128"]
    (tmp_path / "served/coco128.zip").unlink()
    assert len(load(served)) == 1


def test_a_copy_where_v61_keeps_it_is_used(tmp_path, store, served):
    write(tmp_path / "datasets/coco128", FILES)
    assert load(served).files == [str(tmp_path / "datasets/coco128/images/train2017/1.jpg")]
    assert not store.exists()


def test_a_failed_download_says_where_to_put_the_archive(tmp_path, store, served):
    message = refusal(served)
    assert read_yaml(served)["download"] in message
    assert "--data shapes.yaml" in message
    assert visible(store) == []

    [place] = re.findall(rf"{re.escape(str(store))}\S+\.zip", message)
    shutil.move(publish(tmp_path), place)
    assert len(load(served)) == 1
    assert Path(place).exists()


def test_descriptions_of_one_name_do_not_share_a_download(tmp_path, served):
    address = read_yaml(served)["download"]
    for number in (0, 1):
        publish(tmp_path, files=FILES | {"labels/train2017/1.txt": f"{number}{ROW[1:]}"})
        text = f"val: images/train2017\nnc: 2\ndownload: {address}?version={number}"
        assert load(write(tmp_path / str(number), {"data.yaml": text})).classes.tolist() == [number]


@pytest.mark.parametrize("path", ["TMP/elsewhere", "../../elsewhere", "a/../../elsewhere"])
def test_a_download_stays_in_the_datasets_folder(tmp_path, store, served, path):
    publish(tmp_path)
    write_yaml(served, read_yaml(served) | {"path": path.replace("TMP", str(tmp_path))})
    assert Path(load(served).files[0]).is_relative_to(store)
    assert visible(tmp_path) == ["clone", "packed", "served", "store"]


def test_the_wrong_archive_leaves_nothing(tmp_path, store, served):
    publish(tmp_path, files={"README.txt": ""})
    assert "does not hold 'images/train2017'" in refusal(served)
    assert visible(store) == []


def test_a_download_never_replaces_a_folder_with_files(tmp_path, store, served):
    publish(tmp_path)
    write(store / "coco128", {"notes.txt": "mine"})
    assert "was not found" in refusal(served)
    assert visible(store / "coco128") == ["notes.txt"]
