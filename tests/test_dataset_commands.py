"""Datasets as people have them, through train.py and val.py."""

import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

import train as train_script
from tests.dataset_files import IMAGE, write
from tests.evaluation_support import describe, save_detector, validate_in, write_scene
from tests.support import run_script
from tests.training_support import as_flags, assert_same_run, results, tiny_setup, train_in
from utils.checkpoints.loading import load_checkpoint
from utils.errors import UserError
from utils.media.images import read_image
from utils.options.train import TrainOptions
from utils.training.workflow import train


@pytest.fixture
def tiny(tmp_path):
    return tiny_setup(tmp_path, images=8)


def store_otherwise(path, way):
    """The same upright pixels under the same name: the content decides the format."""
    pixels, exif = read_image(path), Image.Exif()
    if way == 0:
        path.write_bytes(path.read_bytes() + b"\0")
    elif way == 1:
        exif[0x0112] = 6
        Image.fromarray(np.rot90(pixels)).save(path, "PNG", exif=exif)
    elif way == 2:
        Image.fromarray(pixels).convert("RGBA").save(path, "PNG")
    else:
        cv2.imencode(".png", pixels[..., ::-1].astype(np.uint16) << 4)[1].tofile(path)


def untidy_copy(clean, folder):
    """In Roboflow's layout, and saved on Windows."""
    for split in ("train", "val"):
        images, labels = (shutil.copytree(clean / kind / split, folder / split / kind) for kind in ("images", "labels"))
        for number, image in enumerate(sorted(images.iterdir())):
            store_otherwise(image, number % 4)
            image.rename(images / f"사진 {number}.JPG")
            label = (labels / f"{image.stem}.txt").rename(labels / f"사진 {number}.txt")
            rows = [f"{row} 0.91".replace(" ", ",\t "[number % 3]) for row in label.read_text().splitlines()]
            label.write_bytes("\r\n \r\n".join([*rows, rows[0], "1.0e0 0.5 0.5 0 0.2"]).encode("utf-8-sig"))
        (images / "Thumbs.db").touch()
        (labels / "classes.txt").write_text("ellipse\nrectangle\ntriangle")
    text = "train: ../train/images\r\nval: ..\\val\\images\r\nnames: {0: ellipse, 1: rectangle, 2: triangle}"
    (folder / "data.yaml").write_bytes(text.encode("utf-8-sig"))
    return folder / "data.yaml"


def test_an_untidy_dataset_trains_like_the_clean_one_and_is_left_as_it_was(tiny, tmp_path):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in data.parent.rglob("*")}

    data = untidy_copy(tiny["data"].parent, tmp_path / "untidy")
    before = contents()
    assert_same_run(train_in(tmp_path / "first", tiny), train_in(tmp_path / "second", tiny, data=data, cache="disk"))
    assert contents() == before


@pytest.mark.parametrize("command", ["train", "val"])
def test_faults_end_a_command_before_it_has_a_folder(tiny, tmp_path, command):
    labels = tiny["data"].parent / "labels/val"
    (labels / "00001.txt").write_text("0 320 240 50 80")
    (labels / "00002.txt").write_text("\n0 0,5 0,5 0,2 0,2")
    options = {"data": tiny["data"], "weights": tmp_path / "unread.pt", "project": tmp_path / "runs", "noplots": True}
    ended = run_script(f"{command}.py", *as_flags(options), status=2)
    assert f"{labels / '00001.txt'}:1: 320 is outside" in ended.stderr
    assert f"{labels / '00002.txt'}:2: the numbers have decimal commas" in ended.stderr
    assert not (tmp_path / "runs").exists()


def test_damage_found_during_a_run_names_the_file_and_keeps_the_checkpoint(tiny, tmp_path):
    image = tiny["data"].parent / "images/train/00003.jpg"
    options = TrainOptions.from_keywords(tiny | {"project": tmp_path, "name": "run", "cache": "none", "epochs": 9})
    with pytest.raises(UserError, match=r"00003\.jpg: .*truncated"):
        train(options, on_epoch=lambda finished: finished == 1 and image.write_bytes(image.read_bytes()[:-400]))
    assert 1 <= len(results(tmp_path / "run")) < 9
    assert load_checkpoint(str(tmp_path / "run/weights/last.pt")).training


@pytest.mark.parametrize(
    ("split", "kind", "kept"), [("train", "JPEG", 0.9), ("val", "JPEG", 0.7), ("train", "PNG", 0.5)]
)
def test_check_and_skip_bad_find_damage_past_the_header(tiny, tmp_path, split, kind, kept):
    image = tiny["data"].parent / f"images/{split}/00003.jpg"
    Image.fromarray(read_image(image)).save(image, kind)
    content = image.read_bytes()
    image.write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(UserError, match=r"has 1 fault:\n.*00003\.jpg: .*truncated"):
        train_script.run(**tiny, check=True)
    folder = train_in(tmp_path / "run", tiny, skip_bad=True)
    assert len(results(folder)) == 2
    assert str(image) in (folder / "skipped.txt").read_text()


@pytest.fixture
def scene(tmp_path):
    """Validates one image with a red and a green cell, after replacing the files that it is given."""
    write_scene(tmp_path, "val/a", [(0, 1, 1), (1, 3, 3)])
    options = {"data": describe(tmp_path), "weights": save_detector(tmp_path / "colours.pt"), "imgsz": 64}

    def validate(files):
        write(tmp_path, files)
        return validate_in(tmp_path / "run", **options, exist_ok=True)

    return validate


LABELS = "labels/val/a.txt"
RED = "0 0.25 0.25 0.125 0.125\n"


@pytest.mark.parametrize(
    "green", ["1.000e+00 0.5 0.5 0.125 0.125", "1 0.4375 0.4375 0.5625 0.5 0.5 0.5625"], ids=["exponent", "polygon"]
)
def test_val_finds_an_object_however_its_row_is_spelled(scene, green):
    metrics = scene({LABELS: RED + green})
    assert [row["map"] for row in metrics["per_class"]] == [pytest.approx(1), pytest.approx(1), None]


def test_val_counts_a_clipped_box_and_warns_of_another_class_list(scene, capsys):
    assert scene({LABELS: "0 0.5 0.5 1.000001 0.2", "labels/val/classes.txt": "cat"})["labels"] == 1
    printed = capsys.readouterr()
    assert "boxes clipped to the image: 1" in printed.out
    assert "classes.txt disagrees with 'names'" in printed.err


def test_val_sees_a_label_that_was_edited_since_its_last_run(scene):
    assert [scene({LABELS: row})["map"] for row in (RED, "1" + RED[1:])] == [pytest.approx(1), 0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({LABELS: "15 0.5 0.5 0.2 0.2"}, r"a\.txt:1: class 15 .* from 0 to 2"),
        ({LABELS: "1.7 0.5 0.5 0.2 0.2"}, r"a\.txt:1: class 1\.7 .* from 0 to 2"),
        ({LABELS: "0 nan 0.5 0.2 0.2"}, r"a\.txt:1: nan .* 0 to 1"),
        ({LABELS: "0 0.5 0.5 0.2"}, r"a\.txt:1: 4 fields"),
        ({LABELS: RED.encode("utf-16")}, r"a\.txt: .*Save it as UTF-8"),
        ({"images/val/b.jpg": ""}, r"b\.jpg: .*empty"),
        ({"data.yaml": "val: images/val\nnc: 3\nnames: [a, b]"}, "'nc' is 3, but 'names' has 2"),
        ({"data.yaml": "val: bare\nnc: 3", "bare/b.jpg": IMAGE}, r"expected at .*bare.b\.txt"),
        ({"data.yaml": "val: gone\nnc: 3\ndownload: touch ran"}, "only URLs are followed"),
    ],
)
def test_val_refuses_a_fault_by_name(scene, tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        scene(files)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_the_checkpoint_carries_the_training_images_pixel_scale(tiny, tmp_path, bits):
    for number, image in enumerate(sorted(tiny["data"].parent.glob("images/*/*"))):
        pixels = cv2.imread(str(image)).astype(np.uint16) << bits - 8
        pixels[0, 0] = 65535 * (number % 2)
        cv2.imencode(".png", pixels)[1].tofile(image)
    folder = train_in(tmp_path / "run", tiny, epochs=1)
    assert load_checkpoint(folder / "weights/best.pt").pixel_scale == 2**bits - 1
