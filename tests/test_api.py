"""The Python API, through torch.hub as its users load it."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import detect
from tests.detect_support import GIRAFFES, PHOTOS, STREET, ZEBRA, files_in, predictions, rows_of, serving
from tests.evaluation_support import save_detector
from tests.support import ROOT
from utils.checkpoints.format import save_checkpoint
from utils.checkpoints.loading import load_checkpoint
from utils.detection.api import load
from utils.hyp import load_hyp
from utils.loss import ComputeLoss

SIZE = 256
BUS = 5


def hub(name, *given, **keywords):
    return torch.hub.load(str(ROOT), name, *given, source="local", **keywords)


@pytest.fixture
def model(yolov5n, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return hub("custom", path=yolov5n, device="cpu")


@pytest.fixture(scope="module")
def zebra(shared):
    return shared(PHOTOS) / ZEBRA


@pytest.fixture(scope="module")
def street(shared):
    return shared(PHOTOS) / STREET


@pytest.fixture
def cached(yolov5n, tmp_path, monkeypatch):
    """Puts yolov5n's weights in the cache under a stock name, so that nothing is downloaded."""
    monkeypatch.setenv("YOLOV5_IOU_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cache/weights").mkdir(parents=True)
    return lambda name: shutil.copyfile(yolov5n, tmp_path / f"cache/weights/{name}.pt")


def test_the_boxes_are_those_of_detect_py(model, yolov5n, shared, zebra, street):
    photos = [zebra, street, shared(PHOTOS) / GIRAFFES]
    folder = detect.run(weights=yolov5n, source=photos, save_json=True, save_conf=True, nosave=True, device="cpu")
    results = model(photos)
    assert len(results) == 3
    for photo, entry, xyxy, xywhn in zip(photos, predictions(folder), results.xyxy, results.xywhn, strict=True):
        assert len(xyxy)
        assert xyxy.numpy() == pytest.approx(rows_of(entry), abs=0.011)
        labels = np.loadtxt(folder / f"labels/{photo.stem}.txt", ndmin=2)
        assert xywhn.numpy() == pytest.approx(np.roll(labels, -1, axis=1), abs=1e-4)


@pytest.mark.parametrize("name", [f"yolov5{size}{levels}" for levels in ("", "6") for size in "nsmlx"])
def test_a_stock_name_loads_its_file_from_the_cache(cached, zebra, name, capsys):
    cached(name)
    assert str(hub(name)(zebra, 128)) == f"{ZEBRA}: 1 zebra"
    assert f"Loaded {name}.pt: 80 classes" in capsys.readouterr().out


def test_without_autoshape_a_network_to_train(cached, capsys):
    cached("yolov5n")
    stock = hub("yolov5n", autoshape=False, _verbose=False)
    assert stock(torch.zeros(1, 3, 64, 64))[0].shape == (1, 252, 85)
    two_classes, untrained = (
        hub("yolov5n", autoshape=False, _verbose=False, classes=2, pretrained=pretrained)
        for pretrained in (True, False)
    )
    assert not capsys.readouterr().out
    assert torch.equal(two_classes.model[0].conv.weight, stock.model[0].conv.weight)
    assert not torch.equal(untrained.model[0].conv.weight, stock.model[0].conv.weight)

    two_classes.hyp = load_hyp("hyp.eiou.yaml")
    levels = two_classes.train()(torch.rand(2, 3, 64, 64))
    ComputeLoss(two_classes)(levels, torch.tensor([[0, 1, 0.5, 0.5, 0.4, 0.4]]))[0].backward()
    assert two_classes.model[0].conv.weight.grad.abs().sum() > 0


def test_the_caller_s_own_utils_and_models_are_left_alone(yolov5n, zebra, tmp_path):
    """One is imported before the model is loaded, and the other after."""
    for module in ("utils", "models"):
        (tmp_path / f"{module}.py").write_text("owner = 'user'")
    script = f"""
import torch, utils
model = torch.hub.load({str(ROOT)!r}, "custom", path={str(yolov5n)!r}, source="local", _verbose=False)
import models, utils
print(utils.owner, models.owner, *model({str(zebra)!r}, 128).pandas().xyxy[0]["name"])
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.stdout == "user user zebra\n", result.stderr


def test_load_takes_a_list_as_an_ensemble(model, yolov5n, zebra):
    ensemble = load([yolov5n, str(yolov5n)], device="cpu")
    assert torch.equal(ensemble(zebra, SIZE).xyxy[0], model(zebra, SIZE).xyxy[0])
    model.iou = ensemble.iou = 1
    assert len(ensemble(zebra, SIZE).xyxy[0]) > len(model(zebra, SIZE).xyxy[0])


def test_every_kind_of_input_gives_the_same_boxes(model, zebra):
    picture = Image.open(zebra)
    array = np.array(picture)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture.rotate(90, expand=True).save("turned.png", exif=exif, compress_level=0)
    flipped_view = array[..., ::-1].copy()[..., ::-1]  # as cv2.imread(...)[..., ::-1] is
    with serving({"/web.jpg": zebra.read_bytes()}) as host:
        named = [str(zebra), picture, "turned.png", Image.open("turned.png"), f"http://{host}/web.jpg"]
        unnamed = [picture.convert("RGBA"), array, flipped_view, array.transpose(2, 0, 1), array / 255]
        results = model([*named, *unnamed, array.astype(np.uint16) << 4], SIZE)
    [expected] = model(zebra, SIZE).xyxy
    assert expected[:, 5].tolist() == [22]
    for rows in results.xyxy:
        assert rows.numpy() == pytest.approx(expected.numpy(), abs=0.2)
    stems = zebra.stem, f"{zebra.stem}-2", "turned", "turned-2", "web", *(f"image{index}" for index in range(5, 11))
    assert results.files == [f"{stem}.jpg" for stem in stems]


def test_conf_max_det_and_classes_apply_from_the_next_call(model, street):
    [default] = model(street, SIZE).xyxy
    model.conf = 0.02
    [rows] = model(street, SIZE).xyxy
    assert len(rows) > len(default) > 2
    assert torch.equal(rows[rows[:, 4] > 0.25], default)
    model.max_det = 2
    assert torch.equal(model(street, SIZE).xyxy[0], rows[:2])
    model.classes = [BUS]
    assert torch.equal(model(street, SIZE).xyxy[0], rows[rows[:, 5] == BUS][:2])


@pytest.mark.parametrize(
    ("name", "value", "sign"), [("iou", 0.9, 1), ("multi_label", True, 1), ("nms", "diou", 1), ("agnostic", True, -1)]
)
def test_nms_attributes_keep_more_or_fewer_boxes(model, street, name, value, sign):
    model.conf, model.iou = 0.003, 0.2
    before = len(model(street, SIZE).xyxy[0])
    setattr(model, name, value)
    assert np.sign(len(model(street, SIZE).xyxy[0]) - before) == sign


def test_size_and_augment_are_detect_py_s(model, yolov5n, street):
    folder = detect.run(weights=yolov5n, source=street, imgsz=[160, 320], augment=True, save_json=True, device="cpu")
    [rows] = model(street, size=(160, 320), augment=True).xyxy
    assert rows.numpy() == pytest.approx(rows_of(predictions(folder)[0]), abs=0.011)


def test_layouts_and_pandas(model, zebra):
    results = model([zebra, np.zeros((40, 60), np.uint8)], SIZE)
    left, top, right, bottom, confidence, _ = results.xyxy[0][0].tolist()
    corners = np.array([left, top, right, bottom])
    centred = np.array([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top])
    scale = np.array([640, 425] * 2)
    expected = {"xyxy": corners, "xyxyn": corners / scale, "xywh": centred, "xywhn": centred / scale}
    for layout, box in expected.items():
        assert getattr(results, layout)[0].tolist() == [pytest.approx([*box, confidence, 22], rel=1e-5)]
        assert getattr(results, layout)[1].shape == (0, 6)
        table, empty = getattr(results.pandas(), layout)
        sides = "xmin ymin xmax ymax" if layout.startswith("xyxy") else "xcenter ycenter width height"
        assert list(table) == [*sides.split(), "confidence", "class", "name"]
        assert table.to_numpy().tolist() == [[*getattr(results, layout)[0][0].tolist(), "zebra"]]
        assert empty.empty
        assert empty.dtypes.equals(table.dtypes)


def test_render_draws_boxes_and_captions(model, zebra):
    array = np.array(Image.open(zebra))
    results = model(zebra, SIZE)
    bare, [captioned] = results.render(labels=False)[0].copy(), results.render()
    assert results.imgs[0] is results.ims[0] is captioned
    _, top, right, bottom = results.xyxy[0][0, :4].round().int().tolist()
    lines, lines_and_caption = ((picture != array).any(2) for picture in (bare, captioned))
    assert lines[top:bottom, right].all()
    assert lines.sum() < lines_and_caption.sum() < 0.1 * lines.size


def test_save_writes_each_drawn_image_and_spares_the_sources(model, zebra, street):
    for folder, photo in (("a", zebra), ("b", street)):
        Path(folder).mkdir()
        shutil.copyfile(photo, f"{folder}/1.jpg")
    results = model(["a/1.jpg", "b/1.jpg"], SIZE)
    assert [results.save(), results.save(), results.save("out")] == [
        *sorted(Path("runs/detect").iterdir()),
        Path("out"),
    ]
    assert files_in(Path("out")) == ["1-2.jpg", "1.jpg"]
    saved = np.array(Image.open("out/1-2.jpg"), int)
    assert np.abs(saved - results.render()[1]).mean() < np.abs(saved - np.array(Image.open(street))).mean() / 2
    with pytest.raises(model.Error, match="would replace the source"):
        results.save(save_dir="a")
    assert Path("a/1.jpg").read_bytes() == zebra.read_bytes()


def test_crop_gives_undrawn_pixels_and_names_lead_nowhere(model, zebra, tmp_path):
    canvas = np.zeros((600, 800, 3), np.uint8)
    canvas[100:525, 100:740] = Image.open(zebra)
    model.names[22] = "../x"
    results = model(canvas.copy(), SIZE)
    results.render()
    [crop] = results.crop(save=False)
    assert not files_in(tmp_path)
    assert (crop["cls"], crop["label"]) == (22, f"../x {crop['conf']:.2f}")
    left, top, right, bottom = crop["box"].tolist()
    across, down = (right - left) * 0.01 + 5, (bottom - top) * 0.01 + 5
    expected = Image.fromarray(canvas).crop((left - across, top - down, right + across, bottom + down))
    assert np.array_equal(crop["im"], expected)
    results.crop(save_dir="out")
    assert files_in(tmp_path) == ["out/crops/_._x/image0_1.jpg"]


def test_print_and_tolist(model, zebra, capsys):
    results = model((zebra, Image.new("RGB", (32, 32))), SIZE)
    capsys.readouterr()
    results.print()
    assert capsys.readouterr().out == f"{ZEBRA}: 1 zebra\nimage1.jpg: no detections\n"
    assert [str(one) for one in results.tolist()] == [f"{ZEBRA}: 1 zebra", "image1.jpg: no detections"]
    assert model([]).xyxy == []


@pytest.mark.parametrize("make", [set, np.array, torch.tensor, lambda pair: range(pair[0], pair[1] + 1)])
def test_classes_may_be_any_collection(model, zebra, make):
    for pair, found in ([21, 22], [22]), ([0, 1], []):
        model.classes = make(pair)
        assert model(zebra, size=SIZE).xyxy[0][:, 5].tolist() == found


def test_names_must_fit_the_classes(model, zebra):
    model.names = ["zebra"]
    with pytest.raises(model.Error, match="80 classes, but names has 1"):
        model(zebra)


def test_bad_input_names_its_fault(model, zebra):
    faults = [
        ("gone.jpg", r"gone\.jpg: cannot read"),
        (None, "not a NoneType"),  # what cv2.imread returns for a missing file
        (torch.zeros(1, 3, 32, 32), "not a Tensor"),
        (np.zeros((2, 32, 32, 3), np.uint8), "height, width"),
    ]
    for image, message in faults:
        with pytest.raises(model.Error, match=message):
            model(image)
    model.conf = 25
    with pytest.raises(model.Error, match=r"conf: .* not 25"):
        model(zebra)
    with pytest.raises(model.Error, match=r"gone\.pt does not exist"):
        hub("custom", "gone.pt")


def test_render_draws_on_the_array_of_a_webcam_script(model, zebra):
    original = np.array(Image.open(zebra))
    frame, read_only, flipped = original.copy(), original.copy(), original[..., ::-1].copy()[..., ::-1]
    read_only.flags.writeable = False
    results = model([frame, read_only, flipped], SIZE)
    for _ in range(2):
        pictures = results.render()
        assert [np.array_equal(array, original) for array in (frame, read_only, flipped)] == [False, True, True]
        assert all(np.array_equal(picture, frame) for picture in pictures)


def test_what_hub_scripts_ask_of_a_model_and_its_results(model, zebra, street):
    assert model.float() is model
    assert next(model.parameters()).dtype == torch.float32
    assert model.model(torch.zeros(1, 3, 64, 64))[0].shape == (1, 252, 85)
    assert (dict(model.names.items())[22], model.names.get(80), model.names[:2]) == (
        "zebra",
        None,
        ["person", "bicycle"],
    )
    results = model([zebra, zebra], SIZE)
    assert (results.n, results.s, results.ims[1].shape) == (2, (2, 3, 192, 256), (425, 640, 3))
    assert [time > 0 for time in results.t] == [True] * 3
    model.names = {index: f"c{index}" for index in range(80)}
    assert str(model(zebra, SIZE)).endswith("1 c22")

    assert results.save(exist_ok=True) == results.save(exist_ok=True) == Path("runs/detect/exp")
    assert [results.save(save_dir="out", exist_ok=flag).name for flag in (True, True, False)] == ["out", "out", "out2"]
    results.crop(exist_ok=True)
    assert Path("runs/detect/exp/crops/zebra").is_dir()


def test_a_cap_is_reported(model, street, capsys):
    model.max_det = 1
    model(street, SIZE)
    assert "1 image had more than 1 detection" in capsys.readouterr().err


def test_a_plugin_brings_the_blocks_of_a_checkpoint(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from models.catalog import register_block\n"
        "from models.common import Conv\n"
        "class ConvOfMine(Conv): pass\n"
        "register_block(ConvOfMine)\n"
    )
    checkpoint = load_checkpoint(save_detector(tmp_path / "best.pt"))
    checkpoint.architecture["backbone"][0][2] = "ConvOfMine"
    save_checkpoint(checkpoint, tmp_path / "best.pt")
    with pytest.raises(Exception, match="ConvOfMine"):
        hub("custom", tmp_path / "best.pt")
    model = hub("custom", tmp_path / "best.pt", plugin=tmp_path / "mine.py")
    assert type(model.model.model[0]).__name__ == "ConvOfMine"
