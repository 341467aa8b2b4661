import pytest

from tests.dataset_files import IMAGE, ROW, load, one_image, refusal, write
from utils.datasets.description import read_description, read_names
from utils.datasets.scan import load_dataset

FILES = {"train/images/a.jpg": IMAGE, "train/labels/a.txt": ROW}


@pytest.fixture(autouse=True)
def places(tmp_path, monkeypatch):
    write(tmp_path / "work/clone", {"train.py": "", "models/__init__.py": ""})
    monkeypatch.chdir(tmp_path / "work/clone")
    monkeypatch.setenv("YOLOv5_DATASETS_DIR", str(tmp_path / "store"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.mark.parametrize(
    ("lines", "place"),
    [
        ("val: train/images", "yaml"),
        ("val: ../train/images\nroboflow: {version: 1}", "yaml"),
        ("val: .\\train\\images\\", "yaml"),
        ("path:\nval: [./train/images/]\ntest: null\ndownload:", "yaml"),
        ("path: ../pets\nval: train/images", "pets"),
        ("val: train/images", "work/clone"),
        ("path: ../datasets/pets\nval: train/images", "work/datasets/pets"),
        ("path: ../datasets/pets\nval: train/images", "store/pets"),
        ("path: pets\nval: train/images", "store/pets"),
        ("path: ~/pets\nval: train/images", "home/pets"),
        ("path: TMP/far\nval: train/images", "far"),
        ("path: nowhere\nval: TMP/far/train/images", "far"),
    ],
)
def test_paths_are_found(tmp_path, lines, place):
    write(tmp_path / place, FILES)
    data = write(tmp_path / "yaml", {"data.yaml": lines.replace("TMP", str(tmp_path)) + "\nnc: 1"})
    assert load(data).files == [str(tmp_path / place / "train/images/a.jpg")]


def test_the_yamls_own_folder_comes_first_and_copies_are_not_mixed(tmp_path):
    write(tmp_path / "work/clone", FILES | {"valid/images/b.jpg": IMAGE, "valid/labels/b.txt": ROW})
    data = write(tmp_path / "yaml", FILES | {"data.yaml": "train: train/images\nval: valid/images\nnc: 1"})
    assert load(data, "train").files == [str(tmp_path / "yaml/train/images/a.jpg")]
    assert str(tmp_path / "yaml/valid/images") in refusal(data)


def test_the_error_lists_each_path_tried_for_every_split(tmp_path):
    data = write(tmp_path / "yaml", {"data.yaml": "train: ../a\nval: b\nnc: 1"})
    lines = [line.strip() for line in refusal(data, ["train", "val"]).splitlines()]
    for path in ("a", "yaml/a", "work/a", "work/clone/a", "store/a", "yaml/b", "work/clone/b", "store/b"):
        assert str(tmp_path / path) in lines


@pytest.mark.parametrize(
    ("lines", "names"),
    [
        ("names: {0: cat}", ["cat"]),
        ("names:\n  1: dog\n  0: cat\nnc: 2", ["cat", "dog"]),
        (
            "names: [고양이, 007, no, 1e3, null, '$x$', =SUM(A1)]",
            ["고양이", "007", "no", "1e3", "null", "$x$", "=SUM(A1)"],
        ),
        ("nc: 2", ["class0", "class1"]),
        ("nc: 2e0\nnames: [a, b]", ["a", "b"]),
    ],
)
def test_names_stay_as_typed(tmp_path, lines, names):
    data = one_image(tmp_path, description=f"\ufeffval: images\n{lines}\n".replace("\n", "\r\n"))
    assert read_names(data) == load_dataset(data, ["val"]).names == names


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("val: images\nnc: 3\nnames: [a, b]", "'nc' is 3, but 'names' has 2"),
        ("val: images", "the classes are not given"),
        ("val: images\nnc: 1.5", "'nc' takes whole numbers"),
        ("val: images\nnc: 1e12", "from 1 to 100,000"),
        ("val: images\nnames: {1: a, 2: b}", "0 is missing"),
        ("val: images\nnames: a, b", "must be a list"),
        ("val: images\nnames: [a, [b]]", "class 1 in 'names'"),
        ("valid: images\nnc: 1", "no 'val' split. Rename 'valid'"),
        ("Path: other\nval: images\nnc: 1", "Did you mean 'path'"),
        ("val: images\nnc: 1\nNames: [cat]", "Did you mean 'names'"),
        ("val: images\nnc: 1\nkpt-shape: [4, 2]", "Did you mean 'kpt_shape'"),
        ('val: "images\\train"\nnc: 1', "a backslash is an escape"),
        ("val: a.json", "{images: FOLDER, annotations: FILE.json}"),
        ("val: {images: images, anotations: x}\nnc: 1", "'anotations'"),
        ("val: {images: images, annotations: labels/a.txt}\nnc: 1", "or a folder"),
        ("val: labels\nnc: 1", "found no images"),
        ("val: images/a.jpg\nnc: 1", "is one image"),
        (f"val: {'x' * 300}\nnc: 1", "was not found"),
        ("val: !!python/object/apply:os.getcwd []", "is not read"),
        ("val: gone\nnc: 1\ngenerate: cats", "can only be 'shapes'"),
    ],
)
def test_faulty_descriptions(tmp_path, text, cause):
    assert cause in refusal(one_image(tmp_path, description=text))


@pytest.mark.parametrize("script", ["|\n  open('ran', 'w')\n  print(1)", "bash -c 'touch ran'", "https://; touch ran"])
def test_a_download_script_is_never_run_and_matters_only_without_the_data(tmp_path, script):
    data = write(tmp_path, {"data.yaml": f"val: train/images\nnc: 1\ndownload: {script}"})
    message = refusal(data)
    assert "only URLs are followed" in message
    assert str(tmp_path / "train/images") in message
    write(tmp_path, FILES)
    assert len(load(data)) == 1
    assert not list(tmp_path.rglob("ran"))


def test_the_bundled_descriptions():
    assert read_names("coco.yaml") == read_names("data/coco128.yaml")
    assert [len(read_names(name)) for name in ("coco.yaml", "VOC.yaml", "shapes.yaml")] == [80, 20, 3]
    assert [len(parts) for parts in read_description("VOC.yaml").splits.values()] == [2, 1]
