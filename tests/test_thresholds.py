"""A threshold for each class: what val.py advises, and that detect.py and the Python API deliver it."""

import numpy as np
import pytest
import torch

import detect
from tests.detect_support import names_in, predictions
from tests.evaluation_support import describe, found, make_split, save_detector, validate_in, write_scene
from tests.test_nms import crowd
from utils.detection.api import load
from utils.errors import UserError
from utils.evaluation.advice import advise
from utils.evaluation.scoring import score
from utils.inference.nms import NmsSettings, suppress
from utils.yaml_file import read_yaml

BRIGHT, DIM, FAINT = 255, 200, 180  # confidences 0.98, 0.63 and 0.31


def advice_for(outcomes, min_precision=None, names="ab"):
    """`outcomes` are each class's (confidence, has a label), each in an image of its own."""
    cases = [(index, *case) for index, own in enumerate(outcomes) for case in own]
    split = make_split(*([(index, 0, 0, 9, 9)] * is_right for index, _, is_right in cases))
    detections = [found((index, 0, 0, 9, 9, confidence)) for index, confidence, _ in cases]
    metrics = score(split, detections, names)
    return advise(metrics.curves, names, range(len(names)), min_precision).classes, metrics.confidence


def random_outcomes(seed):
    rng = np.random.default_rng(seed)
    return [[(c, bool(rng.random() < c**power)) for c in rng.integers(1, 99, 150) / 100 + 0.0005] for power in (0.4, 2)]


def counted_at(outcomes, threshold):
    """Precision, recall and F1."""
    passing, labels = [right for confidence, right in outcomes if confidence > threshold], sum(r for _, r in outcomes)
    return sum(passing) / max(len(passing), 1), sum(passing) / labels, 2 * sum(passing) / (len(passing) + labels)


@pytest.mark.parametrize("seed", range(3))
def test_no_other_threshold_meets_the_aim_better(seed):
    outcomes = random_outcomes(seed)
    for own, for_f1, for_precision in zip(outcomes, advice_for(outcomes)[0], advice_for(outcomes, 0.8)[0], strict=True):
        everywhere = [counted_at(own, step / 100) for step in range(100)]
        assert counted_at(own, for_f1.threshold)[2] == max(f1 for *_, f1 in everywhere)
        assert for_precision.precision >= 0.8
        assert for_precision.recall == max(recall for precision, recall, _ in everywhere if precision >= 0.8)
        for row in for_f1, for_precision:
            assert (row.precision, row.recall) == counted_at(own, row.threshold)[:2]


def test_a_threshold_lies_midway_and_a_rare_class_gets_the_shared_one():
    many, few = [(0.8, True), (0.4, False)] * 20, [(0.5, True), (0.1, False)]
    (common, rare, unlabelled), shared = advice_for([many, few], names="abc")
    assert common.threshold == pytest.approx(0.6, abs=0.002)
    assert rare.threshold == unlabelled.threshold == shared == pytest.approx(0.4, abs=0.002)
    assert (unlabelled.precision, unlabelled.recall) == (None, None)


def test_a_class_that_cannot_reach_the_precision_is_turned_off():
    rows, _ = advice_for([[(0.8, True), (0.4, False)], [(0.9, False), (0.5, True)]], 0.9, names="abc")
    assert [row.threshold for row in rows] == pytest.approx([0.6, 1, 0.6], abs=0.002)
    assert (rows[1].precision, rows[1].recall) == (None, 0)


def test_classes_of_one_name_share_a_threshold():
    rows, _ = advice_for([[(0.8, True), (0.4, False)], [(0.9, True), (0.7, False)]], 1, names="aa")
    assert rows[0].threshold == rows[1].threshold == pytest.approx(0.8, abs=0.002)


@pytest.mark.parametrize("kind", ["iou", "diou", "vote", "soft"])
def test_nms_gives_each_class_what_its_threshold_alone_would(kind):
    candidates, thresholds = crowd(0, 1500), [0.02, 0.9, 0.3, 1]
    (together,) = suppress([candidates], NmsSettings(kind=kind, class_conf=thresholds, max_det=5000))
    assert together[:, 5].unique().tolist() == [0, 1, 2]
    for index, conf in enumerate(thresholds):
        (alone,) = suppress([candidates], NmsSettings(conf, kind=kind, classes=[index], max_det=5000))
        torch.testing.assert_close(together[together[:, 5] == index], alone)


@pytest.fixture
def scene(tmp_path):
    """Each colour is bright, dim and faint. The faint red and the dim and faint green have no label."""
    cells = [
        (colour, 2 * colour, 2 * row, value) for colour in range(3) for row, value in enumerate((BRIGHT, DIM, FAINT))
    ]
    write_scene(tmp_path, "val/a", cells, labels=[cells[index] for index in (0, 1, 3, 6, 7, 8)])
    return {"weights": save_detector(tmp_path / "colours.pt"), "imgsz": 64}


def detected(folder, **options):
    run = detect.run(source=folder / "images/val", project=folder / "runs", save_json=True, nosave=True, **options)
    return sorted(names_in(predictions(run)[0]))


@pytest.mark.parametrize("names", [["red", "green", "blue"], ["007", "a: b # c", "猫\n<<"]], ids=["plain", "odd"])
def test_detect_and_the_api_deliver_what_val_advises(scene, tmp_path, names):
    save_detector(scene["weights"], names)
    metrics = validate_in(tmp_path / "val", data=describe(tmp_path, names=names), min_precision=1, **scene)
    assert [(row["precision"], row["recall"]) for row in metrics["advice"]] == [(1, 1)] * 3
    expected, file = sorted([names[0]] * 2 + [names[1]] + [names[2]] * 3), tmp_path / "val/thresholds.yaml"
    assert detected(tmp_path, thresholds=file, **scene) == expected
    model = load(scene["weights"])
    model.thresholds = file
    assert sorted(model(tmp_path / "images/val/a.png", size=64).pandas().xyxy[0]["name"]) == expected


def test_the_file_follows_a_dataset_s_classes_and_leaves_out_those_that_the_weights_lack(scene, tmp_path):
    data = describe(tmp_path, names=["RED", "green", "blue", "pink"])
    validate_in(tmp_path / "val", data=data, min_precision=1, **scene)
    assert list(read_yaml(file := tmp_path / "val/thresholds.yaml")) == ["RED", "green", "blue"]
    assert detected(tmp_path, thresholds=file, **scene) == ["blue"] * 3 + ["green", "red", "red"]
    data = describe(tmp_path, names=["blue", "red", "green"])
    assert detected(tmp_path, thresholds=file, data=data, **scene) == ["blue"] * 3 + ["green", "red", "red"]


def test_the_file_still_applies_where_classes_are_renamed_or_left_out(scene, tmp_path):
    (file := tmp_path / "own.yaml").write_text("red: 0.5\ngreen: 0.9\nblue: 0.1\n")
    fewer = describe(tmp_path, names=["blue"])
    assert detected(tmp_path, thresholds=file, data=fewer, conf_thres=0.9, **scene) == ["blue"] * 3
    renamed, expected = describe(tmp_path, names=["a", "b", "c"]), ["a", "a", "b", "c", "c", "c"]
    assert detected(tmp_path, thresholds=file, data=renamed, **scene) == expected
    model = load(scene["weights"])
    model.thresholds, model.names = file, ["a", "b", "c"]
    assert sorted(model(tmp_path / "images/val/a.png", size=64).pandas().xyxy[0]["name"]) == expected
    model.names = ["green", "red", "c"]  # the new names come first
    assert np.bincount(model(tmp_path / "images/val/a.png", size=64).xyxy[0][:, 5].int()).tolist() == [1, 2, 3]


def test_with_single_cls_the_file_gives_every_class_of_the_weights_the_one_threshold(scene, tmp_path):
    validate_in(tmp_path / "val", data=describe(tmp_path), single_cls=True, min_precision=1, **scene)
    assert detected(tmp_path, thresholds=tmp_path / "val/thresholds.yaml", **scene) == ["blue", "green", "red"]


def test_other_classes_keep_the_common_threshold_and_the_limit_counts_only_what_passes(scene, tmp_path):
    (file := tmp_path / "own.yaml").write_text("red: 0.1\ngreen: 1\n")
    assert detected(tmp_path, thresholds=file, conf_thres=0.9, **scene) == ["blue", "red", "red", "red"]
    assert detected(tmp_path, thresholds=file, conf_thres=1, max_det=3, **scene) == ["red"] * 3


def test_the_api_takes_a_dict_that_may_be_edited(scene, tmp_path):
    model, image = load(scene["weights"]), tmp_path / "images/val/a.png"
    model.conf, model.thresholds = 0.9, {"red": 0.5}
    assert np.bincount(model(image, size=64).xyxy[0][:, 5].int()).tolist() == [2, 1, 1]
    model.thresholds[2] = np.float32(0.1)
    assert np.bincount(model(image, size=64).xyxy[0][:, 5].int()).tolist() == [2, 1, 3]
    model.thresholds = None
    assert len(model(image, size=64).xyxy[0]) == 3
    with pytest.raises(UserError, match="takes a file"):
        model.thresholds = [0.1, 0.2, 0.3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gren: 0.5", "no class named 'gren'. Did you mean 'green'"),
        ("yeti: 0.5", "give detect.py that --data"),
        ("red: 50", "from 0 to 1, such as 0.25, not '50'"),
        ("red: 0,5", "not '0,5'"),
        ("red: nan", "not 'nan'"),
        ("red:", "not None"),
        ("red: 0.5\nRed: 0.6", "'Red' is given twice"),
        ("", "expected a line such as"),
        (None, "There is no file"),
    ],
)
def test_a_faulty_file_is_refused_before_any_work(scene, tmp_path, text, message):
    if text is not None:
        (tmp_path / "own.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        detected(tmp_path, thresholds=tmp_path / "own.yaml", **scene)
    assert not (tmp_path / "runs").exists()


def test_min_precision_needs_the_second_pass(scene, tmp_path):
    with pytest.raises(UserError, match="--map-only"):
        validate_in(tmp_path / "val", data=describe(tmp_path), min_precision=0.9, map_only=True, **scene)


def test_the_flags_for_detect_include_augment(scene, tmp_path):
    validate_in(tmp_path / "val", data=describe(tmp_path), augment=True, **scene)
    assert "detect.py --augment --imgsz 64 " in (tmp_path / "val/thresholds.yaml").read_text()


@pytest.mark.parametrize("labels", [[], [(2, 6, 6)]], ids=["no labels", "no hits"])
def test_without_a_hit_the_file_has_the_usual_threshold(scene, tmp_path, capsys, labels):
    write_scene(tmp_path, "test/a", [(0, 1, 1), (1, 3, 3, 150)], labels=labels)
    validate_in(tmp_path / "val", data=describe(tmp_path, test="images/test"), task="test", save_json=True, **scene)
    assert read_yaml(tmp_path / "val/thresholds.yaml") == {"red": 0.25, "green": 0.25, "blue": 0.25}
    assert "not measured" in capsys.readouterr().err
    suspects = (tmp_path / "val/suspects.csv").read_text()
    assert (",red," in suspects, ",green," in suspects) == (True, False)
