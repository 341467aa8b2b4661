"""`val: 0.2`."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import export
import train
import val
from tests.dataset_files import load, refusal, write
from tests.training_support import tiny_setup, train_in
from utils.datasets.scan import load_dataset
from utils.errors import UserError
from utils.media.listing import name_of

YAML = "train: images\nval: {}\nnames: [a, b, c]\n"


@pytest.fixture(autouse=True)
def new_machine(tmp_path_factory, monkeypatch):
    def forget():
        monkeypatch.setenv("YOLOV5_IOU_CACHE", str(tmp_path_factory.mktemp("cache")))

    forget()
    return forget


def picture(seed):
    cells = np.random.default_rng(seed).integers(30, 200, (6, 6, 3), np.uint8)
    return Image.fromarray(cells).resize((96, 64), Image.Resampling.BICUBIC)


def add(folder, pictures, classes=lambda name: [0], share=0.2):
    files = {"data.yaml": YAML.format(share)}
    for name, image in pictures.items():
        image.save(content := io.BytesIO(), "JPEG", quality=90)
        files[f"images/{name}.jpg"] = content.getvalue()
        files[f"labels/{name}.txt"] = "".join(f"{index} 0.5 0.5 0.2 0.2\n" for index in classes(name))
    return write(folder, files)


def numbered(numbers):
    return {str(number): picture(number) for number in numbers}


def sides(data, splits=("train", "val")):
    found = [
        (name_of(file)[:-4], name) for name, split in load_dataset(data, splits).splits.items() for file in split.files
    ]
    assert len(dict(found)) == len(found), "an image is in two splits"
    return dict(found)


def count(split, side, names=None):
    return sum(split[str(name)] == side for name in names or split)


def test_each_class_and_the_backgrounds_give_their_share(tmp_path):
    kinds = {range(60): [0], range(60, 70): [0, 1], range(70, 80): [], range(80, 81): [2]}
    classes = {str(number): labels for numbers, labels in kinds.items() for number in numbers}
    data = add(tmp_path, numbered(range(81)), classes.get, share="20%\ntest: 0.1")
    before = sorted(tmp_path.rglob("*"))
    split = sides(data, ("train", "val", "test"))
    assert [count(split, "val", numbers) for numbers in kinds] == [12, 2, 2, 0]
    assert [count(split, "test", numbers) for numbers in kinds] == [6, 1, 1, 0]
    assert len(split) == 81
    assert sorted(tmp_path.rglob("*")) == before
    alone = load(data)  # as val.py reads it
    assert {name_of(file)[:-4] for file in alone.files} == {name for name in split if split[name] == "val"}
    assert not alone.overlaps_train


def test_names_and_machines_have_no_effect(tmp_path, new_machine):
    first = sides(add(tmp_path / "a", numbered(range(30))))
    new_machine()
    renamed = sides(add(tmp_path / "b", {str(99 - number): picture(number) for number in range(30)}))
    assert {str(99 - int(name)): side for name, side in renamed.items()} == first


EDITS = {
    "same": lambda image: image,
    "larger": lambda image: image.resize((150, 100)),
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.6),
    "mirrored": ImageOps.mirror,
    "turned": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "shifted": lambda image: image.crop((1, 0, 96, 64)),
}


def test_near_copies_stay_on_one_side(tmp_path):
    copies = {f"{number}-{way}": edit(picture(number)) for number in range(20) for way, edit in EDITS.items()}
    split = sides(add(tmp_path, numbered(range(20)) | copies))
    assert all(split[name] == split[name.split("-")[0]] for name in copies)
    assert count(split, "val") == 4 * 7


def test_roboflows_versions_of_an_image_stay_on_one_side(tmp_path):
    split = sides(add(tmp_path, {f"{number // 3}_jpg.rf.{number}": picture(number) for number in range(60)}))
    assert len({(name.split("_")[0], side) for name, side in split.items()}) == 20
    assert count(split, "val") == 12


def test_growing_moving_and_relabelling_move_no_image(tmp_path, capsys):
    first = sides(add(tmp_path / "a", numbered(range(20))))
    shutil.move(tmp_path / "a", tmp_path / "b")
    mirrored = {f"{name}-m": ImageOps.mirror(picture(int(name))) for name in first}
    second = sides(add(tmp_path / "b", numbered(range(60)) | mirrored, lambda name: [1]))
    assert "Splitting 60 new images" in capsys.readouterr().out
    assert all(second[name] == second[f"{name}-m"] == side for name, side in first.items())
    assert count(second, "val") == 16
    assert sides(tmp_path / "b/data.yaml") == second
    assert "Splitting" not in capsys.readouterr().out


def test_a_new_image_that_links_two_sides_is_left_out(tmp_path, capsys):
    first = sides(add(tmp_path, {f"{number}.rf.0": picture(number) for number in range(10)}))
    trained, held = (next(name for name in first if first[name] == side) for side in ("train", "val"))
    link = {f"{trained}1": ImageOps.mirror(picture(int(held[0])))}  # named like one, and looking like the other
    assert sides(add(tmp_path, link)) == first
    assert "near-copies of images in two splits: 1" in capsys.readouterr().out


def frames(seed, numbers):
    """A slow pan over one scene."""
    scene = picture(seed).resize((400, 200), Image.Resampling.BICUBIC)
    return {f"{seed}-{number}": scene.crop((number, 0, number + 300, 200)) for number in numbers}


def test_of_two_videos_one_is_held_out(tmp_path):
    split = sides(add(tmp_path, frames(1, range(15)) | frames(2, range(15))))
    assert sorted(count(split, "val", frames(seed, range(15))) for seed in (1, 2)) == [0, 15]


def test_one_video_is_cut_into_stretches_and_can_grow(tmp_path, capsys):
    first = sides(add(tmp_path, frames(1, range(0, 100, 2))))
    assert "50 of 50 images look alike" in capsys.readouterr().err
    in_order = np.array([first[f"1-{number}"] == "val" for number in range(0, 100, 2)])
    assert 8 <= in_order.sum() <= 12
    assert np.diff(in_order).sum() <= 8  # a random choice changes sides 16 times
    second = sides(add(tmp_path, frames(1, range(1, 100, 2))))
    assert len(second) == 100
    assert first.items() <= second.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: 0.8\nval: 0.2", "'train' must name all the images"),
        ("train: images\nval: 0.0", "must be above 0"),
        ("train: images\nval: -0.2", "must be above 0"),
        ("train: images\nval: 100%", "together below 1"),
        ("train: images\nval: 0.6\ntest: 40%", "together below 1"),
        ("train: images\nval: 20", "write 0.2 or 20%"),
        ("train: images\nval: 0,2", "Too few different labelled images"),
    ],
)
def test_what_cannot_be_split_is_refused(tmp_path, text, message):
    add(tmp_path, {"a": picture(0), "b": picture(0)})
    assert message in refusal(write(tmp_path, {"data.yaml": f"{text}\nnames: [a]"}))


def test_weights_are_never_scored_on_their_training_images(tmp_path, new_machine, capsys):
    options = tiny_setup(tmp_path, images=1) | {"data": add(tmp_path / "set", numbered(range(20))), "epochs": 1}
    held = {name for name, side in sides(options["data"]).items() if side == "val"}
    weights = train_in(tmp_path / "run", options) / "weights/best.pt"
    new_machine()
    data = add(tmp_path / "set", {}, share=0.5)
    val.run(data=data, weights=weights, project=tmp_path, name="val", noplots=True, save_txt=True, conf_thres=0.0)
    assert {path.stem for path in (tmp_path / "val/labels").iterdir()} == held
    assert "the weights were trained on them: 6" in capsys.readouterr().out
    export.run(data=data, weights=weights, include="ncnn")
    assert "the weights were trained on them: 6" in capsys.readouterr().out

    for name in held:
        (tmp_path / f"set/images/{name}.jpg").unlink()
    with pytest.raises(UserError, match="trained on every image of 'val'"):
        val.run(data=data, weights=weights, project=tmp_path, noplots=True)


def test_weights_that_go_on_training_on_another_split_are_not_scored_on_earlier_images(tmp_path, new_machine):
    options = tiny_setup(tmp_path, images=1) | {"data": add(tmp_path / "set", numbered(range(20))), "epochs": 1}
    first = train_in(tmp_path / "first", options) / "weights/best.pt"
    new_machine()
    add(tmp_path / "set", {}, share=0.5)
    second = train_in(tmp_path / "second", options, weights=first, cfg="")
    first.unlink()
    train.run(resume=second, epochs=2)
    val.run(data=options["data"], weights=second / "weights/best.pt", project=tmp_path, name="val", noplots=True)
    for folder in second, tmp_path / "val":  # of the ten in val, six were in the first run's train
        assert json.loads((folder / "metrics.json").read_text())["images"] == 4


def test_check_lists_near_copies_in_folders_that_the_user_split(tmp_path, capsys):
    options = tiny_setup(tmp_path, images=4)
    images = tmp_path / "shapes/images"
    ImageOps.mirror(Image.open(images / "train/00002.jpg")).resize((80, 80)).save(images / "val/00005.jpg")
    train.run(**options, check=True)
    output = capsys.readouterr().out
    assert "Images in val with a near-copy in train: 1" in output
    assert f"{images / 'val/00005.jpg'} looks like {images / 'train/00002.jpg'}" in output
