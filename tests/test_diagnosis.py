"""The kinds of error against hotcoco's TIDE, and images.csv, suspects.csv and errors.html on known scenes."""

import base64
import csv
import io
from html.parser import HTMLParser

import numpy as np
import pytest
from hotcoco import COCO, COCOeval
from PIL import Image

from tests.evaluation_support import (
    SIDE,
    cell_box,
    describe,
    found,
    make_split,
    save_detector,
    validate_in,
    write_scene,
)
from utils.evaluation import matching
from utils.evaluation.error_kinds import error_costs
from utils.evaluation.scenes import Scenes
from utils.evaluation.scoring import score
from utils.evaluation.suspects import SUSPICIONS, find_suspects
from utils.reports import errors_page
from utils.reports.painter import Painter

TIDE_NAMES = {"class": "Cls", "location": "Loc", "class_and_location": "Both", "duplicate": "Dupe"}
TIDE_NAMES |= {"background": "Bkg", "missed": "Miss"}


def scenes_of(labels, detections, names="abc"):
    split, detections = make_split(*labels), [found(*sorted(rows, key=lambda row: -row[5])) for rows in detections]
    return Scenes(split, detections, score(split, detections, names).matches)


def random_scenes(seed):
    rng, labels, detections = np.random.default_rng(seed), [], []
    for count in rng.integers(8, size=30):
        corners = rng.integers(20, 300, (count, 2))
        boxes, classes = np.hstack([corners, corners + rng.integers(60, 150, (count, 2))]), rng.integers(3, size=count)
        labels.append([(index, *box) for index, box in zip(classes, boxes, strict=True)])
        detections.append([(0, 450, 450, 500, 500, rng.random())])
        for row in np.repeat(range(count), rng.integers(3, size=count)):
            index = classes[row] if rng.random() < 0.7 else rng.integers(3)
            detections[-1].append((index, *boxes[row] + rng.uniform(-28, 28, 4), rng.random()))
    return labels, detections


@pytest.mark.parametrize("seed", range(4))
def test_the_costs_are_those_of_hotcoco_s_tide(seed, monkeypatch):
    monkeypatch.setattr(matching, "PORTION", 50)
    monkeypatch.setattr("utils.evaluation.scenes._BOXES_AT_ONCE", [1, 40, 100, 10_000][seed])
    monkeypatch.setattr("utils.evaluation.scenes._ROWS_AT_ONCE", 16)
    labels, detections = random_scenes(seed)

    def records(images):
        rows = [(image, *map(float, row)) for image, own in enumerate(images) for row in own]
        return [
            {"id": number, "image_id": image, "category_id": int(index), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            | {"area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            | ({"score": more[0]} if more else {})
            for number, (image, index, x1, y1, x2, y2, *more) in enumerate(rows, 1)
        ]

    images = [{"id": image, "width": SIDE, "height": SIDE} for image in range(len(labels))]
    categories = [{"id": index, "name": name} for index, name in enumerate("abc")]
    truth = COCO({"images": images, "categories": categories, "annotations": records(labels)})
    evaluator = COCOeval(truth, truth.load_res(records(detections)), "bbox")
    evaluator.evaluate()
    expected = {ours: evaluator.tide_errors()["delta_ap"][theirs] for ours, theirs in TIDE_NAMES.items()}
    assert min(expected.values()) > 0
    assert error_costs(scenes_of(labels, detections), 3).as_dict() == pytest.approx(expected)


def test_ignored_regions_cause_no_error_and_no_suspect():
    labels = [[(0, 0, 0, 200, 200, "crowd"), (0, 300, 0, 350, 50, "difficult"), (0, 300, 300, 350, 350)]]
    detections = [[(0, 10, 10, 50, 50, 0.9), (0, 300, 0, 350, 50, 0.8), (0, 300, 300, 350, 350, 0.7)]]
    scenes = scenes_of(labels, detections)
    assert scenes[0].support.tolist() == pytest.approx([0.7])
    assert not error_costs(scenes, 3).lost.any()
    assert not len(find_suspects(scenes, np.full(3, 0.25)))


def test_each_kind_of_bad_label_is_named_and_a_usual_miss_is_not():
    right = [(0, 0, 0, 100, 100)], [(0, 0, 0, 100, 100, 0.9)]
    tiny = [(0, 0, 0, 4, 4)], []  # no label of this size is found
    cases = {
        "wrong class": ([(1, 0, 0, 100, 100)], right[1]),
        "wrong box": ([(0, 50, 0, 150, 100)], right[1]),
        "missing label": ([], right[1]),
        "double label": ([*right[0], (0, 1, 1, 100, 100)], right[1]),
        "no object": (right[0], []),
    }
    scenes = scenes_of(*zip(*cases.values(), *[right] * 150, *[tiny] * 5, strict=True))
    suspects = find_suspects(scenes, np.full(3, 0.25))
    assert {SUSPICIONS[one["suspicion"]]: one["image"] for one in suspects} == {k: i for i, k in enumerate(cases)}
    assert len(suspects) == len(cases)
    assert suspects["score"].tolist() == sorted(suspects["score"], reverse=True)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def boxes(self, kind):
        rects = [values for tag, values in self.tags if tag == "rect" and values["class"] == kind]
        return sorted([round(float(rect[key])) for key in ("x", "y", "width", "height")] for rect in rects)


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def validate(tmp_path, monkeypatch):
    monkeypatch.setattr(Painter, "draw", lambda *_: None)

    def run(names=("red", "green", "blue"), **options):
        data, weights = describe(tmp_path, names=list(names)), save_detector(tmp_path / "colours.pt", names)
        validate_in(tmp_path / "out", data=data, weights=weights, **{"imgsz": 64, "noplots": False} | options)
        return tmp_path / "out"

    return run


def test_the_tables_and_the_page_show_each_error(validate, tmp_path):
    write_scene(tmp_path, "val/clean", [(0, 1, 1), (1, 3, 3), (2, 5, 5)])
    write_scene(tmp_path, "val/faulty", [(0, 1, 1), (1, 3, 3), (2, 5, 1)], labels=[(0, 1, 1), (2, 3, 3), (1, 1, 5)])
    out = validate()
    assert [list(row.values()) for row in table(out / "images.csv")] == [
        [str(tmp_path / "images/val/clean.png"), "3", "3", "0", "0", "0"],
        [str(tmp_path / "images/val/faulty.png"), "3", "1", "2", "2", "2"],
    ]
    suspects = table(out / "suspects.csv")
    assert [(row["suspicion"], row["label_class"], row["label_xmin"], row["model_class"]) for row in suspects] == [
        ("wrong class", "blue", "28.0", "green"),
        ("missing label", "", "", "blue"),
    ]
    page = Page(out / "errors.html")
    assert page.boxes("hit") == [cell_box(1, 1)]
    assert page.boxes("alarm") == page.boxes("model") == [cell_box(3, 3), cell_box(5, 1)]
    assert page.boxes("miss") == [cell_box(1, 5), cell_box(3, 3)]
    assert "clean.png" not in page.text
    address = next(values["href"] for tag, values in page.tags if tag == "image")
    assert np.asarray(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))))[16, 16].argmax() == 0


def test_names_stay_text_and_the_page_loads_nothing(validate, tmp_path):
    names = ["</title><script>alert(1)</script>", '=1+1"><img src=x>', "{{ 7 * 7 }}"]
    write_scene(tmp_path, "val/<b onclick=x>&amp;", [(0, 1, 1), (1, 3, 3), (2, 5, 5)], labels=[(1, 1, 1), (2, 5, 5)])
    out = validate(names)
    page = Page(out / "errors.html")
    assert all(name in page.text for name in [*names, "<b onclick=x>&amp;.png"])
    assert not {tag for tag, _ in page.tags} & {"script", "img", "b", "link"}
    assert all(values["href"].startswith(("#", "data:")) for _, values in page.tags if "href" in values)
    assert str(tmp_path) not in page.text
    assert "'" + names[1] in [row["label_class"] for row in table(out / "suspects.csv")]


def test_the_page_has_a_bound_and_the_tables_have_everything(validate, tmp_path, monkeypatch):
    monkeypatch.setattr(errors_page, "MAX_MARKS", 3)
    cells = [(0, column, 1) for column in (0, 2, 4, 6)] + [(0, column, 4) for column in (0, 2, 4)]
    for number in range(30):
        write_scene(tmp_path, f"val/{number}", [(0, number % 7, 6), *cells], labels=cells[2:])
    out = validate()
    page = Page(out / "errors.html")
    assert (len(table(out / "images.csv")), len(table(out / "suspects.csv"))) == (30, 90)
    assert sum(tag == "image" for tag, _ in page.tags) == 12 + 12
    assert (len(page.boxes("alarm")), page.boxes("hit")) == (12 * 3, [])
    assert "12 of 90" in page.text


def test_a_model_that_finds_nothing_gets_a_page(validate, tmp_path):
    write_scene(tmp_path, "val/dark", [], labels=[(0, 1, 1)])
    assert "finds too little" in Page(validate() / "errors.html").text


def test_map_only_leaves_no_diagnosis_of_an_earlier_run(validate, tmp_path):
    write_scene(tmp_path, "val/a", [(0, 1, 1)])
    assert "No image has an error" in Page(validate() / "errors.html").text
    assert [file.name for file in validate(map_only=True, exist_ok=True).glob("[!.]*")] == ["metrics.json"]
