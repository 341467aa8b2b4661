"""Large images in tiles: the grid, the seams, and tiles in detect.py, val.py, the API and training."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import detect
import export
import train
from tests.detect_support import predictions, rows_of
from tests.evaluation_support import cell_box, describe, read_json, save_detector, validate_in, write_scene
from tests.training_support import assert_same_run, results, stop_after_one_epoch, tiny_setup, train_in
from utils.boxes import box_scale, tile_windows
from utils.datasets.scan import load_dataset
from utils.detection.api import load
from utils.errors import UserError
from utils.inference.runtime import NetworkRuntime
from utils.inference.tiles import merge_views, view_windows
from utils.loading import tiles
from utils.loading.store import ImageStore


@given(st.integers(1, 700), st.integers(1, 700), st.integers(32, 300))
def test_the_fewest_tiles_cover_the_image_and_overlap_by_a_fifth(height, width, side):
    windows, covered = tile_windows((height, width), (side, side)), np.zeros((height, width), bool)
    for left, top, right, bottom in windows:
        assert covered[top:bottom, left:right].shape == (min(side, height), min(side, width))
        covered[top:bottom, left:right] = True
    assert covered.all()
    for axis, length in enumerate((width, height)):
        starts = np.unique(windows[:, axis])
        assert (np.diff(starts) <= 0.8 * side + 1).all()
        assert len(starts) == 1 or side + (len(starts) - 2) * 0.8 * side < length


def seen_in(window, objects, confidence=0.9):
    """What a perfect detector finds of (n, 5) xyxy and class, in the window's pixels."""
    boxes = (objects[:, :4] - np.tile(window[:2], 2)).clip(0, np.tile(window[2:] - window[:2], 2))
    rows = np.column_stack([boxes, np.broadcast_to(confidence, len(boxes)), objects[:, 4]])
    return rows[(boxes[:, 2:] - boxes[:, :2] > 2).all(1)].astype(np.float32)


def scattered(rng, size):
    """Boxes of two classes that do not touch, from a few pixels to several tiles long."""
    objects = np.zeros((0, 5))
    for sides in sorted(np.exp(rng.uniform(2.3, 6.5, (150, 2))).round(), key=lambda sides: -sides.prod()):
        corner = rng.integers(0, np.maximum(size[::-1] - sides, 1))
        box = np.array([*corner, *np.minimum(corner + sides, size[::-1])])
        if not ((objects[:, :2] < box[2:]) & (objects[:, 2:4] > box[:2])).all(1).any():
            objects = np.vstack([objects, [*box, rng.integers(2)]])
    return objects


def as_set(rows):
    return sorted(map(tuple, np.round(rows).tolist()))


@pytest.mark.parametrize("whole_image_helps", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_objects_of_any_size_come_back_once_and_whole(seed, whole_image_helps):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(200, 1300, 2).tolist())
    objects, windows = scattered(rng, size), view_windows(size, (256, 256))
    found = [seen_in(window, objects, rng.uniform(0.4, 1, len(objects))) for window in windows]
    found[-1] = found[-1] if whole_image_helps else found[-1][:0]
    merged = merge_views(found, windows, 0.45, agnostic=False)
    assert as_set(merged[:, [0, 1, 2, 3, 5]]) == as_set(objects)
    assert (np.diff(merged[:, 4]) <= 0).all()


@pytest.mark.parametrize("error", [0, 2])
def test_an_object_that_fills_the_overlap_is_found(error):
    """Both tiles see it end near their edge. With `error`, they disagree by some pixels."""
    windows = view_windows((640, 1152), (640, 640))  # the tiles share x from 512 to 640
    for left, right in product(range(508, 536, 3), range(618, 646, 3)):
        boxes = [np.array([[left + shift, 10, right + shift, 90, 0]]) for shift in (error, -error)]
        found = [*map(seen_in, windows[:2], boxes), np.zeros((0, 6), np.float32)]
        (merged,) = merge_views(found, windows, 0.45, agnostic=False)
        assert merged[:4] == pytest.approx([left, 10, right, 90], abs=4 * error)


def merged_pair(left, right, whole=(), agnostic=False):
    """Rows in the pixels of an image of 180x100, whose two tiles share x from 80 to 100."""
    windows = view_windows((100, 180), (100, 100))
    found = [np.array(rows, np.float32).reshape(-1, 6) for rows in (left, right, whole)]
    found[1][:, [0, 2]] -= 80
    return merge_views(found, windows, 0.45, agnostic).astype(float).round(2).tolist()


def test_neighbours_at_a_seam_stay_apart():
    one, other, inside = [82, 10, 92, 30, 0.9, 0], [87, 10, 97, 30, 0.8, 0], [84, 12, 88, 16, 0.7, 0]
    assert merged_pair([one, inside], [other]) == [one, other, inside]
    other = [*one[:4], 0.8, 1]
    assert merged_pair([one], [other]) == [one, other]
    assert merged_pair([one], [other], agnostic=True) == [one]


def test_the_whole_image_completes_a_piece_and_adds_only_objects_longer_than_a_tile():
    piece, whole = [40, 10, 100, 50, 0.9, 0], [41, 11, 150, 51, 0.5, 0]
    large, small = [10, 60, 170, 95, 0.4, 0], [5, 5, 95, 8, 0.8, 1]
    assert merged_pair([piece], [], [small, whole, large]) == [[*whole[:4], 0.9, 0], large]
    assert merged_pair([piece], [[80, 10, 148, 50, 0.6, 0]], [whole]) == [[40, 10, 148, 50, 0.9, 0]]
    assert merged_pair([piece], [[80, 10, 148, 50, 0.1, 0]]) == [piece]  # too weak to trust


CELLS = [
    (index % 3, column, row) for index, (column, row) in enumerate((c, r) for c in range(0, 19, 2) for r in (1, 6, 12))
]


@pytest.fixture
def large(tmp_path):
    """Squares of 8 pixels on an image of 160. Its tiles of 64 start at 0, 48 and 96, so some squares are cut."""
    write_scene(tmp_path, "val/a", CELLS, side=160)
    return {"weights": save_detector(tmp_path / "colours.pt"), "imgsz": 64}


def detected(folder, **options):
    run = detect.run(source=folder / "images/val", project=folder / "runs", save_json=True, nosave=True, **options)
    return rows_of(predictions(run)[0])


def boxes_and_classes(rows):
    return as_set(np.column_stack([rows[:, :2], rows[:, 2:4] - rows[:, :2], rows[:, 5]]))


EXPECTED = as_set([[*cell_box(column, row), colour] for colour, column, row in CELLS])


@pytest.mark.parametrize("nms", ["iou", "vote", "soft"])
def test_detect_val_and_the_api_find_in_tiles_what_shrinking_loses(large, tmp_path, nms):
    assert len(detected(tmp_path, **large)) == 0
    assert boxes_and_classes(detected(tmp_path, **large, tile=64, nms=nms)) == EXPECTED
    model = load(large["weights"])
    model.nms = nms
    small, whole = model([np.zeros((20, 30, 3), np.uint8), tmp_path / "images/val/a.png"], 64, tile=64).xyxy
    assert (len(small), boxes_and_classes(whole.numpy())) == (0, EXPECTED)
    metrics = validate_in(tmp_path / "val", data=describe(tmp_path), **large, tile=64, nms=nms)
    assert (metrics["precision"], metrics["recall"], metrics["map"]) == pytest.approx((1, 1, 1))


def test_tiles_are_batched_and_each_has_the_limit_and_the_thresholds(large, tmp_path, monkeypatch, capsys):
    batches, candidates = [], NetworkRuntime.candidates
    monkeypatch.setattr(
        NetworkRuntime, "candidates", lambda *given: batches.append(len(given[1])) or candidates(*given)
    )
    assert len(detected(tmp_path, **large, tile=64, max_det=20)) == len(CELLS) > 20
    assert (batches, capsys.readouterr().err) == ([3 * 3 + 1], "")
    assert len(detected(tmp_path, **large, tile=64, max_det=1)) <= 3 * 3
    assert "1 image had more than 1 detection in a tile" in capsys.readouterr().err
    (tmp_path / "own.yaml").write_text("red: 0.99\n")
    rows = detected(tmp_path, **large, tile=64, thresholds=tmp_path / "own.yaml")
    assert boxes_and_classes(rows) == [row for row in EXPECTED if row[4] != 0]


@pytest.mark.parametrize("kind", ["pt", "onnx", "torchscript"])
def test_weights_that_were_trained_on_tiles_use_them(large, tmp_path, capsys, kind):
    weights = save_detector(large["weights"], options={"imgsz": 64, "tile": 64})
    if kind != "pt":
        [weights] = export.run(weights=weights, include=kind)
    assert boxes_and_classes(detected(tmp_path, weights=weights)) == EXPECTED
    assert "Tiles: 64 pixels (from the weights)" in capsys.readouterr().out
    assert len(load(weights)(tmp_path / "images/val/a.png").xyxy[0]) == len(CELLS)
    assert len(detected(tmp_path, weights=weights, tile=0)) == 0
    validate_in(tmp_path / "val", data=describe(tmp_path), weights=weights, tile=0)
    assert "--imgsz 64 --tile 0" in capsys.readouterr().out


def test_an_image_that_fits_a_tile_is_seen_as_without_tiles(large, tmp_path):
    plain = detected(tmp_path, **large | {"imgsz": 160})
    assert len(plain) == len(CELLS)
    assert detected(tmp_path, **large | {"imgsz": 160}, tile=160).tolist() == plain.tolist()


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"tile": 4}, "from 32"), ({"tile": -1}, "tile"), ({"tile": 64, "visualize": True}, "--tile 0")],
)
def test_refusals(large, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        detected(tmp_path, **large, **flags)
    assert not (tmp_path / "runs").exists()


def painted_split(folder, shapes):
    """One image of 300x200, with a polygon in each of the three colours. One of four points is labelled as a box."""
    write_scene(folder, "val/a", [])
    image, lines = Image.new("RGB", (300, 200)), []
    for colour, points in enumerate(shapes):
        ImageDraw.Draw(image).polygon(points, tuple(255 * (channel == colour) for channel in range(3)))
        shares = np.array(points) / (300, 200)
        values = [*shares.mean(0), *np.ptp(shares, axis=0)] if len(points) == 4 else shares.ravel()
        lines.append(" ".join(map(str, [colour, *values])))
    image.save(folder / "images/val/a.png")
    (folder / "labels/val/a.txt").write_text("\n".join(lines))
    return load_dataset(describe(folder), ["val"]).splits["val"]


SQUARE, TRIANGLE = [(70, 20), (130, 20), (130, 60), (70, 60)], [(160, 110), (250, 190), (160, 190)]


@pytest.mark.parametrize("cache", ["none", "ram", "disk"])
def test_each_tile_s_labels_frame_what_its_pixels_show(tmp_path, monkeypatch, cache):
    split, decoded, read = tiles.tile_split(painted_split(tmp_path, [SQUARE, TRIANGLE]), 100), [], tiles.read_image
    monkeypatch.setattr(tiles, "read_image", lambda file, **more: decoded.append(file) or read(file, **more))
    (store := ImageStore(split, 200)).keep(cache, 2)
    assert len(split) == 4 * 3
    for index in range(len(split)):
        pixels, rows = store[index], split.objects(index)
        for colour in range(2):
            y, x = (pixels[..., colour] > 127).nonzero()
            boxes = split.boxes[rows[split.classes[rows] == colour]] * box_scale(pixels.shape[:2])
            assert len(boxes) or len(x) < 0.12 * 4 * (60 * 40, 90 * 80)[colour]
            assert not len(boxes) or boxes[0] == pytest.approx([x.min(), y.min(), x.max(), y.max()], abs=4)
    assert len(split.boxes) > 6
    assert len(decoded) == (len(split) if cache == "none" else 1)


def test_an_object_larger_than_a_tile_is_also_learned_whole(tmp_path):
    split = tiles.tile_split(whole := painted_split(tmp_path, [SQUARE, TRIANGLE]), 80)
    assert split.size(-1) == (200, 300)
    assert split.boxes[split.objects(len(split) - 1)] == pytest.approx(whole.boxes)


def test_the_disk_cache_tells_tile_sizes_apart(tmp_path):
    whole = painted_split(tmp_path, [SQUARE])
    for side in 100, 104:
        kept, fresh = (ImageStore(tiles.tile_split(whole, side), 64) for _ in range(2))
        kept.keep("disk", 1)
        assert np.array_equal(kept[0], fresh[0])


def test_training_on_tiles_resumes_and_is_scored_as_val_scores_it(tmp_path, capsys):
    options = tiny_setup(tmp_path, images=4) | {"tile": 40}
    folder = train_in(tmp_path / "whole", options)
    assert "from 4 images" in capsys.readouterr().out
    assert all(row["val/box_loss"] > 0 for row in results(folder))
    stop_after_one_epoch(tmp_path / "broken", options)
    assert_same_run(folder, train.run(resume=tmp_path / "broken").folder)
    metrics = validate_in(tmp_path / "val", data=options["data"], weights=folder / "weights/best.pt")
    assert "--imgsz 64 --tile 40" in capsys.readouterr().out
    assert metrics["map"] == pytest.approx(read_json(folder / "metrics.json")["map"], rel=1e-3)
    assert metrics["map"] > 0
    assert torch.load(folder / "weights/best.pt", weights_only=True)["options"]["tile"] == 40


@pytest.mark.parametrize(
    ("more", "notice"),
    [
        ({}, "only 3.2 pixels a side, and are hard to find. With --tile 64 they have 8.0"),
        ({"tile": 128}, "only 4.0 pixels a side, and are hard to find. With --tile 64 they have 8.0"),
        ({"imgsz": 128}, "only 6.4 pixels a side, and are hard to find. Try a larger --imgsz"),
        ({"tile": 32}, None),
    ],
)
def test_training_says_when_objects_are_too_small(large, tmp_path, capsys, more, notice):
    options = {"data": describe(tmp_path, train="images/val"), "weights": large["weights"], "imgsz": 64} | more
    train.run(**options, check=True)
    errors = capsys.readouterr().err
    assert notice in errors if notice else "hard to find" not in errors
    if not more:
        train_in(tmp_path / "run", options, epochs=1, noplots=True, device="cpu")
        assert notice in capsys.readouterr().err
