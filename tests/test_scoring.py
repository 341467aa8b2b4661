import json

import numpy as np
import pytest

from tests.evaluation_support import FIGURES, found, make_split, pycocotools_figures
from utils.evaluation.scoring import counting_limit, score

HERE, THERE, ELSEWHERE = (10, 10, 50, 50), (100, 100, 200, 200), (300, 300, 340, 340)


def grid(count):
    """Boxes of class 0 that do not touch."""
    return [(0, x * 24, y * 24, x * 24 + 20, y * 24 + 20) for y, x in (divmod(index, 20) for index in range(count))]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("portion", [20, 100_000])
def test_random_scenes_score_as_in_pycocotools(seed, portion, monkeypatch):
    monkeypatch.setattr("utils.evaluation.matching.PORTION", portion)
    random = np.random.default_rng(seed)
    images, detections, annotations, results = [], [], [], []
    for image in range(12):
        labels, guesses = [], []
        for _ in range(random.integers(0, 8)):
            corner, size = random.integers(0, 300, 2), random.integers(8, 200, 2)
            category, crowd = int(random.integers(3)), random.random() < 0.15
            labels.append((category, *corner, *(corner + size), "crowd" if crowd else ""))
            record = {"image_id": image, "category_id": category}
            annotations.append(record | {"bbox": [*corner, *size], "area": size.prod(), "iscrowd": crowd})
            for _ in range(random.integers(0, 4)):
                start, extent = corner + random.normal(0, 0.08, 2) * size, size * random.uniform(0.7, 1.2, 2)
                guesses.append((category if random.random() < 0.8 else 3, *start, *(start + extent), random.random()))
                box = {"bbox": [*start, *extent], "category_id": guesses[-1][0], "score": guesses[-1][-1]}
                results.append(record | box)
        images.append(labels)
        detections.append(found(*guesses))

    metrics = score(make_split(*images), detections, list("abcd"))

    expected = pycocotools_figures(range(12), range(4), annotations, results)
    assert 0.05 < expected["map"] < 0.9
    assert {name: getattr(metrics, name) for name in FIGURES} == pytest.approx(expected, abs=1e-9)
    assert np.mean(metrics.map_by_iou) == pytest.approx(expected["map"])


def test_one_hit_among_ten_objects_scores_eleven_of_101_recall_points():
    metrics = score(make_split(grid(10)), [found((*grid(1)[0], 0.9))], ["a"])
    assert (metrics.map, metrics.precision, metrics.recall) == pytest.approx((11 / 101, 1, 0.1))
    assert metrics.map_small == pytest.approx(11 / 101)
    assert metrics.map_medium is metrics.map_large is None


def test_precision_and_recall_are_taken_where_f1_peaks():
    # By falling confidence: hit, miss, hit, miss, miss. F1 goes 2/4, 2/5, 4/6, 4/7, 4/8.
    objects = grid(3)
    guesses = [(*objects[0], 0.9), (0, *ELSEWHERE, 0.8), (*objects[1], 0.7), (0, *THERE, 0.6), (*objects[0], 0.5)]
    metrics = score(make_split(objects), [found(*guesses)], ["a"])
    assert (metrics.precision, metrics.recall) == pytest.approx((2 / 3, 2 / 3))
    assert 0.6 <= metrics.confidence <= 0.7
    assert metrics.curves.f1[0, [950, 850, 750, 650, 550, 450]] == pytest.approx([0, 2 / 4, 2 / 5, 4 / 6, 4 / 7, 4 / 8])


def test_detections_inside_a_crowd_are_neither_right_nor_wrong():
    split = make_split([(0, *HERE), (0, *THERE, "crowd")])
    metrics = score(split, [found((0, 110, 110, 130, 130, 0.9), (0, 150, 150, 170, 170, 0.8), (0, *HERE, 0.7))], ["a"])
    assert (metrics.labels, metrics.map, metrics.precision) == pytest.approx((1, 1, 1))
    assert metrics.confusion.tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize(
    ("guesses", "precision"),
    [
        ([], 1),  # missing it costs nothing
        ([(0, *THERE, 0.9)], 1),
        ([(0, *THERE, 0.9), (0, *THERE, 0.8), (0, 101, 101, 200, 200, 0.7)], 1),  # VOC forgives repeats
        ([(0, 110, 110, 130, 130, 0.9)], 0.5),  # a crowd would have swallowed this one
    ],
)
def test_difficult_objects_are_ignored_as_in_voc(guesses, precision):
    metrics = score(make_split([(0, *THERE, "difficult"), (0, *HERE)]), [found(*guesses, (0, *HERE, 0.5))], ["a"])
    assert (metrics.labels, metrics.recall) == (1, 1)
    assert (metrics.map, metrics.precision) == pytest.approx((precision, precision))


def test_an_image_of_difficult_objects_may_have_no_detections():
    metrics = score(make_split([(0, *THERE, "difficult")], [(0, *HERE)]), [found(), found((0, *HERE, 0.5))], ["a"])
    assert metrics.map == pytest.approx(1)


@pytest.mark.parametrize("portion", [1, 3, 100_000])
def test_the_confusion_matrix_counts_every_object_and_every_detection(portion, monkeypatch):
    monkeypatch.setattr("utils.evaluation.matching.PORTION", portion)
    split = make_split([(0, *HERE)], [(1, *HERE)], [(0, *HERE), (1, *THERE)], [])
    detections = [
        found((0, *ELSEWHERE, 0.9)),
        found(),
        found((1, *HERE, 0.9), (1, *THERE, 0.9), (0, *HERE, 0.2)),  # the last is under the matrix's threshold
        found((1, *HERE, 0.9)),
    ]
    assert score(split, detections, ["a", "b"]).confusion.tolist() == [[0, 1, 1], [0, 1, 1], [1, 1, 0]]


def test_the_confusion_matrix_counts_detections_past_cocos_limit():
    metrics = score(make_split(grid(1)), [found(*((*box, 0.9) for box in grid(150)))], ["a"])
    assert metrics.confusion.tolist() == [[1, 0], [149, 0]]


def test_cocos_limit_rises_only_where_the_labels_exceed_it():
    assert counting_limit(make_split(grid(100), [(1, *box[1:]) for box in grid(90)] + grid(90))) == 100
    split, detections = make_split(grid(400)), [found(*((*box, 0.9) for box in grid(400)))]
    assert score(split, detections, ["a"]).map == pytest.approx(1)
    assert score(split, detections, ["a"], max_det=100).recall == 0.25


def test_a_class_without_labels_stays_out_of_the_means():
    split = make_split([(0, *HERE), (2, *THERE)])
    metrics = score(split, [found((0, *HERE, 0.9), (1, *THERE, 0.9))], ["a", "b", "c"])
    assert (metrics.map, metrics.precision, metrics.recall, metrics.fitness) == pytest.approx((0.5,) * 4)
    assert [row.map for row in metrics.per_class] == pytest.approx([1, None, 0])
    assert metrics.class_maps == pytest.approx([1, 0.5, 0])


@pytest.mark.parametrize(("labels", "guesses"), [([(0, *HERE)], []), ([], [(0, *HERE, 0.9)]), ([], [])])
def test_nothing_found_or_nothing_to_find_scores_zero(labels, guesses):
    metrics = score(make_split(labels), [found(*guesses)], ["a", "b"])
    figures = json.loads(json.dumps(metrics.as_dict(), allow_nan=False))
    assert [figures[key] for key in ("precision", "recall", "map", "map50", "map75")] == [0] * 5
    assert figures["labels"] == len(labels)
    assert metrics.confusion.sum() == len(labels) + len(guesses)
