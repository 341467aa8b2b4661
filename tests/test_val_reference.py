"""val.py on real data, against pycocotools and YOLOv5's own detections. The first two tests share one full pass."""

import numpy as np
import pytest
from PIL import Image

from tests.evaluation_support import FIGURES, describe, pycocotools_figures, read_json, validate_in
from utils.datasets.scan import load_dataset
from utils.evaluation.predictions import write_coco_results
from utils.evaluation.scoring import score

PHOTOS = "datasets/coco128/images/train2017"
ANNOTATIONS = "datasets/coco128/annotations/instances_train2017.json"


def figures(metrics):
    return {name: metrics[name] for name in FIGURES}


def yolo_annotations(photos, ids):
    """The label files as COCO's records, read by none of our code."""
    for photo in photos:
        labels = photo.parents[2] / "labels/train2017" / f"{photo.stem}.txt"
        with Image.open(photo) as image:
            scale = image.size * 2
        for row in labels.read_text().splitlines() if labels.exists() else ():
            category, *box = row.split()
            x, y, width, height = np.array(box, float) * scale
            record = {
                "image_id": int(photo.stem),
                "category_id": ids[int(category)],
                "iscrowd": 0,
                "area": width * height,
            }
            yield record | {"bbox": [x - width / 2, y - height / 2, width, height]}


@pytest.fixture(scope="module")
def full_pass(coco128, yolov5n, tmp_path_factory):
    """metrics.json and the --save-json records, at the default size."""
    folder = tmp_path_factory.mktemp("val") / "exp"
    metrics = validate_in(folder, data=coco128, weights=yolov5n, save_json=True)
    return metrics, read_json(folder / "yolov5n_predictions.json")


def test_yolov5n_on_coco128(full_pass, shared):
    metrics, results = full_pass
    assert (metrics["images"], metrics["labels"]) == (128, 929)
    assert [metrics[name] for name in FIGURES[:3]] == pytest.approx([0.367, 0.564, 0.371], abs=0.004)

    photos = sorted(shared(PHOTOS).glob("*.jpg"))
    ids = sorted(category["id"] for category in read_json(shared(ANNOTATIONS))["categories"])
    expected = pycocotools_figures([int(photo.stem) for photo in photos], ids, yolo_annotations(photos, ids), results)
    assert figures(metrics) == pytest.approx(expected, abs=0.001)


def test_coco128_from_its_json_with_crowds(full_pass, shared, tmp_path):
    file = shared(ANNOTATIONS)
    data = describe(tmp_path, val={"images": str(shared(PHOTOS)), "annotations": str(file)}, names=None)
    dataset = load_dataset(data, ["val"])
    split = dataset.splits["val"]
    rows = {image: [] for image in split.image_ids}
    for result in full_pass[1]:
        left, top, width, height = result["bbox"]
        index = dataset.category_ids.index(result["category_id"])
        rows[result["image_id"]].append((left, top, left + width, top + height, result["score"], index))
    detections = [np.array(found, np.float32).reshape(-1, 6) for found in rows.values()]

    metrics = score(split, detections, dataset.names).as_dict()
    write_coco_results(tmp_path / "results.json", split, detections, dataset.category_ids)

    truth = read_json(file)
    assert sum(annotation["iscrowd"] for annotation in truth["annotations"]) == 10
    ids = ([record["id"] for record in truth[section]] for section in ("images", "categories"))
    expected = pycocotools_figures(*ids, truth["annotations"], read_json(tmp_path / "results.json"))
    assert expected["map"] > 0.35
    assert figures(metrics) == pytest.approx(expected, abs=0.001)


def test_bccd_scores_the_same_from_xml_and_from_yolo_labels(shared, tmp_path):
    root, names = shared("datasets/bccd"), ["RBC", "WBC", "Platelets"]
    xml = describe(tmp_path, path=str(root), val={"images": "images/val", "annotations": "Annotations"}, names=names)
    from_xml, from_text = (load_dataset(data, ["val"]).splits["val"] for data in (xml, root / "data.yaml"))
    random, detections = np.random.default_rng(0), []
    for index in range(len(from_text)):
        rows = random.choice(from_text.objects(index), 30)
        boxes = from_text.boxes[rows] * (from_text.size(index)[::-1] * 2) + random.normal(0, 4, (30, 4))
        detections.append(np.column_stack([boxes, random.random(30), from_text.classes[rows]]))

    ours, theirs = (score(split, detections, names) for split in (from_xml, from_text))

    assert 0.2 < ours.map < 0.9
    assert (ours.labels, ours.precision, ours.recall) == (theirs.labels, theirs.precision, theirs.recall)
    assert figures(ours.as_dict()) == pytest.approx(figures(theirs.as_dict()), abs=1e-6)
    assert ours.confusion.tolist() == theirs.confusion.tolist()


def test_batch_1_and_32_give_the_same_result(coco128, yolov5n, tmp_path):
    alone, together = (
        validate_in(tmp_path / str(size), data=coco128, weights=yolov5n, imgsz=128, batch_size=size) for size in (1, 32)
    )
    assert alone["map"] > 0.05
    assert figures(alone) == pytest.approx(figures(together), abs=1e-5)  # kernels may round differently by batch size
