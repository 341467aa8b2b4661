"""Augmentation, on pictures whose objects can be found again by their colour."""

import multiprocessing
import os
import subprocess

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.colors import hsv_to_rgb, rgb_to_hsv

from utils.boxes import xywh2xyxy, xyxy2xywh
from utils.datasets.noise import with_label_noise
from utils.datasets.scan import load_dataset
from utils.errors import UserError
from utils.hyp import Hyp
from utils.loading import augment as augment_module
from utils.loading.augment import Augmenter, shift_colours
from utils.loading.batches import Planner, ProcessLoader, ThreadLoader, make_batch, weigh_images
from utils.loading.store import ImageStore
from utils.loading.warp import Objects, shift, warp_objects
from utils.media.images import write_image

SIDE = 128
NO_COLOUR = {"hsv_h": 0, "hsv_s": 0, "hsv_v": 0}
STILL = NO_COLOUR | {"translate": 0, "scale": 0, "fliplr": 0, "mosaic": 0}


def painted_split(folder, outlined=False):
    """Black pictures of varied proportions. Class 0 is a red box or triangle, and class 1 a green one."""
    rng = np.random.default_rng(0)
    (folder / "images").mkdir(parents=True)
    (folder / "labels").mkdir()
    for number in range(10):
        height, width = [(256, 256), (160, 256), (256, 192)][number % 3]
        image, rows = np.zeros((height, width, 3), np.uint8), []
        for category in 0, 1:
            x1, y1 = rng.integers(10, 30) + category * width // 2, rng.integers(10, height // 2)
            x2, y2 = x1 + rng.integers(40, 60), y1 + rng.integers(40, 70)
            if outlined:
                points = np.array([[x1, y1], [x2, y1 + 10], [x1 + 15, y2]])
                cv2.fillPoly(image, [points.astype(np.int32)], (255 * (1 - category), 255 * category, 0))
                values = ((points + 0.5) / (width, height)).ravel()
            else:
                image[y1:y2, x1:x2, category] = 255
                values = xyxy2xywh(np.array([x1, y1, x2, y2])) / (width, height, width, height)
            rows.append(" ".join(map(str, [category, *values])))
        write_image(folder / f"images/{number}.png", image)
        (folder / f"labels/{number}.txt").write_text("\n".join(rows))
    (folder / "data.yaml").write_text("train: images\nnames: [red, green]")
    return load_dataset(folder / "data.yaml", ["train"]).splits["train"]


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    return {outlined: painted_split(tmp_path_factory.mktemp("painted"), outlined) for outlined in (False, True)}


def augmenter(split, **hyp):
    return Augmenter(split, ImageStore(split, SIDE), Hyp.from_values(hyp))


def sample(augment, seed, index=0, side=SIDE):
    image = np.empty((side, side, 3), np.uint8)
    return image, augment(index, (SIDE, SIDE), image, np.random.default_rng(seed), mosaic=True)


def colour_mask(image, category):
    return image[..., category].astype(int) - image[..., 2] > 50


@settings(max_examples=200)
@given(
    seed=st.integers(0, 10**6),
    outlined=st.booleans(),
    side=st.sampled_from([96, SIDE, 192]),
    hyp=st.fixed_dictionaries(
        {key: st.sampled_from([0, limit]) for key, limit in {"degrees": 45, "shear": 10, "perspective": 0.001}.items()}
        | {key: st.sampled_from([0, 1]) for key in ("mosaic", "mixup", "copy_paste", "flipud", "fliplr")}
    ),
)
def test_boxes_stay_on_their_objects(splits, seed, outlined, side, hyp):
    image, objects = sample(augmenter(splits[outlined], **hyp | NO_COLOUR), seed, seed % 10, side)
    slanted_box = not outlined and (hyp["degrees"] or hyp["shear"] or hyp["perspective"])
    for category in 0, 1:
        painted, boxed = colour_mask(image, category), np.zeros((side, side), bool)
        for x1, y1, x2, y2 in objects.boxes[objects.classes == category]:
            inside = np.s_[max(int(y1) - 1, 0) : int(y2) + 2, max(int(x1) - 1, 0) : int(x2) + 2]
            boxed[inside] = True
            at_edge = min(x1, y1) < 1 or max(x2, y2) > side - 1
            if (at_edge and slanted_box) or min(x2 - x1, y2 - y1) < 6 or hyp["copy_paste"]:
                continue  # these may be loose: a cut corner, a tip thinner than a pixel, an object pasted over
            rows, columns = np.nonzero(painted[inside])
            slack = 5 if outlined else 2.5
            assert np.ptp(columns) + 1 >= x2 - x1 - slack
            assert np.ptp(rows) + 1 >= y2 - y1 - slack
        # What has no box is a sliver, cut off by the edge.
        margin = side // 5
        assert (painted & ~boxed)[margin:-margin, margin:-margin].sum() <= 4


@pytest.mark.parametrize("hyp", [{}, {"degrees": 30, "shear": 5, "scale": 0.9}, {"mosaic": 0, "translate": 1}])
def test_warping_the_visible_window_equals_warping_the_whole_canvas(splits, hyp, monkeypatch):
    augment = augmenter(splits[False], **hyp | NO_COLOUR)
    fast = [sample(augment, seed) for seed in range(20)]
    monkeypatch.setattr(augment_module, "visible_window", lambda warp, canvas, output: (0, 0, canvas[1], canvas[0]))
    for seed, (image, objects) in enumerate(fast):
        plain_image, plain_objects = sample(augment, seed)
        # OpenCV before 5 rounds positions to 1/32 pixel, which is 8 levels on an edge from 0 to 255.
        assert np.abs(image.astype(int) - plain_image).max() <= 8
        assert np.abs(image.astype(int) - plain_image).mean() < 0.05
        np.testing.assert_array_equal(objects.boxes, plain_objects.boxes)


def test_without_augmentation_a_sample_is_the_letterboxed_image_and_flips_are_exact(splits):
    split = splits[False]
    image, objects = sample(augmenter(split, **STILL), 0, index=1)
    expected = np.full((SIDE, SIDE, 3), 114, np.uint8)
    expected[24:104] = cv2.resize(cv2.imread(split.files[1], cv2.IMREAD_COLOR_RGB), (128, 80))
    np.testing.assert_array_equal(image, expected)
    np.testing.assert_allclose(objects.boxes, split.boxes[2:4] * (128, 80, 128, 80) + (0, 24, 0, 24), atol=1e-3)
    flipped, _ = sample(augmenter(split, **STILL | {"fliplr": 1, "flipud": 1}), 0, index=1)
    np.testing.assert_array_equal(flipped, expected[::-1, ::-1])


@pytest.mark.parametrize(("key", "outlined", "gain"), [("mixup", False, 1.7), ("copy_paste", True, 1.2)])
def test_mixup_and_copy_paste_add_objects(splits, key, outlined, gain):
    def count(value):
        return sum(len(sample(augmenter(splits[outlined], **{key: value}), seed)[1].boxes) for seed in range(30))

    assert count(1) > gain * count(0)


@pytest.mark.parametrize(
    ("box", "survives"),
    [
        ((10, 10, 13, 13), True),
        ((10, 10, 12, 30), False),  # 2 pixels wide
        ((0, 0, 400, 3), False),  # side ratio over 100
        ((489, 0, 589, 50), True),  # 11% visible
        ((491, 0, 591, 50), False),
    ],
)
def test_which_boxes_survive(box, survives):
    objects = Objects(np.zeros(1), np.array([box], float), {})
    assert len(warp_objects(objects, shift(0, 0), (1000, 1000), (500, 500)).boxes) == survives


def test_a_cut_polygon_gets_the_box_of_what_is_left():
    triangle = np.array([[80.0, 50], [180, 0], [180, 100]])
    objects = Objects(np.zeros(1), np.array([[80.0, 0, 180, 100]]), {0: triangle})
    np.testing.assert_allclose(warp_objects(objects, shift(0, 0), (200, 200), (100, 100)).boxes, [[80, 40, 100, 60]])


@pytest.mark.parametrize("gains", [(1.015, 1.7, 0.6), (0.985, 0.3, 1.4), (1.4, 1, 1), (1.9, 1.2, 1.1)])
def test_colours_shift_as_in_floating_point(gains):
    image = np.random.default_rng(0).integers(0, 256, (40, 64, 3), np.uint8)
    hsv = rgb_to_hsv(image / 255)
    is_red = hsv[..., 0] > 0.99  # 360 degrees round to 0, which no gain moves
    hsv *= gains
    expected = 255 * hsv_to_rgb(np.dstack([hsv[..., 0] % 1, hsv[..., 1:].clip(0, 1)]))
    shift_colours(image, np.array(gains))
    error = np.abs(image - expected)[~is_red]
    assert error.max() <= 20  # a hue step of two degrees is 8.5 levels, and is rounded twice
    assert error.mean() < 1.5


def test_colour_gains():
    image = np.array([[[0, 200, 0], [200, 100, 100]]], np.uint8)
    shift_colours(image, np.array([2, 0.5, 0.5]))  # green at 120 degrees turns to blue at 240
    np.testing.assert_allclose(image, [[[50, 50, 100], [100, 75, 75]]], atol=1)


def test_batches_depend_on_seed_and_epoch_but_not_on_workers(splits):
    split = splits[False]
    augment = augmenter(split, mixup=0.5)

    def epoch(load, seed=0, number=0):
        batches = list(load(Planner(split, SIDE, 32, 4, seed).plan(number)))
        return torch.cat([batch.images for batch in batches]), torch.cat([batch.targets for batch in batches])

    alone = ThreadLoader(augment, 0, ahead=False)
    loaders = [ThreadLoader(augment, 4, ahead=False), ThreadLoader(augment, 2, ahead=True)]
    for load in loaders + ([ProcessLoader(augment, 2, pin=False)] if hasattr(os, "fork") else []):
        for number in 0, 1:
            torch.testing.assert_close(epoch(load, number=number), epoch(alone, number=number), rtol=0, atol=0)
    assert not torch.equal(epoch(alone)[0], epoch(alone, seed=1)[0])
    assert not torch.equal(epoch(alone)[0], epoch(alone, number=1)[0])


@pytest.mark.parametrize(("batch_size", "world"), [(4, 2), (3, 3), (8, 4)])
def test_ranks_see_each_sample_once_and_none_is_left_idle(splits, batch_size, world):
    ranks = [Planner(splits[False], SIDE, 32, batch_size, 0, rank=rank, world=world).plan(0) for rank in range(world)]
    assert len({len(plans) for plans in ranks}) == 1
    assert all(len(plan.indices) for plans in ranks for plan in plans)
    assert sorted(index for plans in ranks for plan in plans for index in plan.indices) == list(range(10))


def test_rect_batches_like_proportions_without_cutting_objects(splits):
    plans = Planner(splits[False], SIDE, 32, 3, 0, rect=True).plan(0)
    assert sorted(plan.size for plan in plans) == [(96, 128), (128, 96), (128, 128), (128, 128)]
    for plan in plans:
        batch = make_batch(augmenter(splits[False], **STILL | {"mosaic": 1}), plan)
        assert batch.images.shape[1:3] == plan.size
        assert len(batch.targets) == 2 * len(plan.indices)


def test_multi_scale_spans_half_to_one_and_a_half(splits):
    planner = Planner(splits[False], 256, 32, 1, 0, multi_scale=True)
    assert {plan.output_size[0] for epoch in range(10) for plan in planner.plan(epoch)} == set(range(160, 385, 32))


def test_image_weights_favour_classes_that_score_badly(tmp_path):
    painted_split(tmp_path)
    for number in range(10):
        (tmp_path / f"labels/{number}.txt").write_text(f"{int(number == 9)} 0.5 0.5 0.2 0.2")
    split = load_dataset(tmp_path / "data.yaml", ["train"]).splits["train"]
    assert weigh_images(split, np.array([0, 0]))[9] == pytest.approx(0.5)
    assert weigh_images(split, np.array([0.5, 0]))[9] == pytest.approx(0.8)


def test_label_noise_is_bounded_seeded_and_in_memory(splits):
    split = splits[True]
    clean = xyxy2xywh(split.boxes)
    noisy = with_label_noise(split, 0.1, seed=1)
    change = np.abs(xyxy2xywh(noisy.boxes) - clean) / np.tile(clean[:, 2:], 2)
    assert 0.08 < change.max() <= 0.1001
    np.testing.assert_allclose(split.boxes, xywh2xyxy(clean), atol=1e-6)
    np.testing.assert_array_equal(noisy.boxes, with_label_noise(split, 0.1, seed=1).boxes)
    assert not np.array_equal(noisy.boxes, with_label_noise(split, 0.1, seed=2).boxes)
    np.testing.assert_allclose([*noisy.polygon(3).min(0), *noisy.polygon(3).max(0)], noisy.boxes[3], atol=1e-5)


@pytest.mark.parametrize("cache", ["ram", "disk", "scratch"])
def test_caches_hold_the_same_pixels_and_see_edits(tmp_path, cache):
    for folder, level in ("a", 50), ("b", 200):
        for kind in "images", "labels":
            (tmp_path / kind / folder).mkdir(parents=True)
        write_image(tmp_path / f"images/{folder}/1.png", np.full((40, 80, 3), level, np.uint8))
        (tmp_path / f"labels/{folder}/1.txt").write_text("0 0.5 0.5 0.2 0.2")
    (tmp_path / "data.yaml").write_text("train: images\nnames: [thing]")
    split = load_dataset(tmp_path / "data.yaml", ["train"]).splits["train"]
    files = sorted(tmp_path.rglob("*"))

    def levels():
        store = ImageStore(split, 64)
        store.keep(cache, 2)
        assert store[0].shape == (32, 64, 3)
        return store[0].mean(), store[1].mean()

    assert levels() == levels() == (50, 200)
    write_image(tmp_path / "images/a/1.png", np.full((40, 80, 3), 60, np.uint8))
    assert levels() == (60, 200)
    assert sorted(tmp_path.rglob("*")) == files


@pytest.mark.skipif(not hasattr(os, "fork"), reason="worker processes are forked")
def test_damage_that_a_worker_finds_is_one_line(tmp_path):
    split = painted_split(tmp_path)
    (tmp_path / "images/3.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"^[^\n]*3\.png[^\n]*$"):
        list(ProcessLoader(augmenter(split), 1, pin=False)(Planner(split, SIDE, 32, 4, 0).plan(0)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="worker processes are forked")
def test_a_worker_takes_sigterm_for_no_crash(splits):
    others, load = set(multiprocessing.active_children()), ProcessLoader(augmenter(splits[False]), 1, pin=False)
    list(load(Planner(splits[False], SIDE, 32, 4, 0).plan(0)))
    (worker,) = set(multiprocessing.active_children()) - others
    subprocess.run(["sh", "-c", f"kill {worker.pid}"], check=True)  # DataLoader excuses a signal from the parent
    worker.join(60)
    assert worker.exitcode == 0
