import copy
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO

from tests.dataset_files import IMAGE, assert_valid_or_refused, load, refusal, write
from utils.datasets.description import read_names
from utils.datasets.scan import load_dataset

COCO_SPLIT = "val: {images: images, annotations: val.json}\n"
DOCUMENT = {
    "images": [{"id": 5, "file_name": "a.jpg", "width": 200, "height": 100}],
    "categories": [{"id": 18, "name": "dog"}, {"id": 3, "name": "cat"}],
    "annotations": [
        {"image_id": 5, "category_id": 18, "bbox": [20, 10, 80, 50], "area": 1234, "iscrowd": 0}
        | {"segmentation": [[20, 10, 100, 10, 60, 60]]},
        {"image_id": 5, "category_id": 3, "bbox": [0, 0, 100, 100], "iscrowd": 1, "segmentation": {"counts": "x"}},
    ],
}


def coco(folder, document=DOCUMENT, description=COCO_SPLIT):
    return write(folder, {"images/a.jpg": IMAGE, "val.json": json.dumps(document), "data.yaml": description})


def changed(section, **values):
    document = copy.deepcopy(DOCUMENT)
    document[section][0] |= values
    return document


def test_coco_regions(tmp_path):
    dataset = load_dataset(coco(tmp_path), ["val"])
    split = dataset.splits["val"]
    assert (dataset.names, dataset.category_ids, split.image_ids) == (["cat", "dog"], [3, 18], [5])
    assert (split.classes.tolist(), split.crowd.tolist(), split.areas.tolist()) == ([1, 0], [False, True], [1234, 1e4])
    np.testing.assert_allclose(split.boxes, [[0.1, 0.1, 0.5, 0.6], [0, 0, 0.5, 1]])
    np.testing.assert_allclose(split.polygon(0), [[0.1, 0.1], [0.5, 0.1], [0.3, 0.6]])
    assert read_names(tmp_path / "data.yaml") == ["cat", "dog"]


def test_names_set_the_order_of_coco_categories(tmp_path):
    dataset = load_dataset(coco(tmp_path, description=COCO_SPLIT + "names: [dog, bird, cat]"), ["val"])
    assert dataset.splits["val"].classes.tolist() == [0, 2]
    assert dataset.category_ids[::2] == [18, 3]
    assert dataset.category_ids[1] not in (18, 3)


def test_splits_that_number_categories_differently_agree_by_name(tmp_path):
    data = coco(tmp_path, description=COCO_SPLIT + "train: {images: images, annotations: train.json}")
    categories = [{"id": 3, "name": "dog"}, {"id": 18, "name": "cat"}, {"id": 20, "name": "bird"}]
    write(tmp_path, {"train.json": json.dumps(DOCUMENT | {"categories": categories})})
    both = load_dataset(data, ["train", "val"])
    assert both.names == load_dataset(data, ["val"]).names
    assert dict(zip(both.names, both.category_ids, strict=True)) == {"cat": 3, "dog": 18, "bird": 20}
    assert [both.names[split.classes[0]] for split in both.splits.values()] == ["cat", "dog"]


@pytest.mark.parametrize("group", ["pets", "cat"])
def test_roboflows_supercategory_is_no_class(tmp_path, group):
    categories = [{"id": 0, "name": group, "supercategory": "none"}]
    categories += [category | {"supercategory": group} for category in DOCUMENT["categories"]]
    dataset = load_dataset(coco(tmp_path, DOCUMENT | {"categories": categories}), ["val"])
    assert (dataset.names, dataset.category_ids) == (["cat", "dog"], [3, 18])


@pytest.mark.parametrize(
    "document",
    [
        changed("images", file_name="C:\\Users\\x\\images\\A.JPG"),
        changed("images", id="5", width=0, height=None),
        changed("annotations", category_id=18.0, bbox=["20", "10", "80", "50"], iscrowd=False, segmentation=[]),
        changed("annotations", segmentation=[[20, 10, 30, 10, 30, 20]]),  # an outline that misses its box
    ],
)
def test_coco_as_exporters_write_it(tmp_path, document):
    split = load(coco(tmp_path, document))
    assert (split.image_ids, split.classes.tolist()) == ([5], [1, 0])
    np.testing.assert_allclose(split.boxes[0], [0.1, 0.1, 0.5, 0.6])
    assert len(split.polygon(0)) == 0 or split.polygon(0).max(0).tolist() == split.boxes[0, 2:].tolist()


def test_coco_orphans_both_ways(tmp_path):
    data = coco(tmp_path, changed("annotations", image_id=6))
    write(tmp_path, {"images/b.jpg": IMAGE})
    split = load(data)
    assert len(split) == 1
    assert split.unlisted == [str(tmp_path / "images/b.jpg")]
    assert split.orphans == [f"{tmp_path / 'val.json'}: image_id 6"]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (changed("annotations", bbox=[1, 2, 3]), "val.json:annotations[0]: bbox is [1, 2, 3]"),
        (changed("annotations", bbox=[1, 2, -3, 4]), "negative width"),
        (changed("annotations", bbox=[300, 2, 3, 4]), "outside the image of 200x100"),
        (changed("annotations", bbox=[0.1, 0.1, 0.5, 0.5]), "looks normalised"),
        (changed("annotations", bbox=[1, 2, 3, float("nan")]), "not a number"),
        (changed("annotations", category_id=7), "category_id 7 is not among"),
        (changed("images", file_name="gone.jpg"), "val.json:images[0]: no image 'gone.jpg'"),
        (changed("images", width=100, height=200), "EXIF orientation"),
        (changed("images", width=400, height=200), "for 400x200 pixels, but the image has 200x100"),
        (changed("categories", name=" "), "categories[0] has no 'name'"),
        (changed("categories", id=3), "categories[1] repeats the id 3"),
        (DOCUMENT | {"annotations": []}, "has no annotations"),
        (DOCUMENT["annotations"], "COCO annotations are an object"),
    ],
)
def test_coco_faults(tmp_path, document, cause):
    assert cause in refusal(coco(tmp_path, document))


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{\n"images": [', "val.json:2: this is not valid JSON"), ("[" * 10**5, "too deep"), (b'"\xe9"', "as UTF-8")],
    ids=["cut", "deep", "latin"],
)
def test_broken_json(tmp_path, content, cause):
    coco(tmp_path)
    assert cause in refusal(write(tmp_path, {"val.json": content}))


def test_coco128_from_json_is_what_pycocotools_reads(tmp_path, shared):
    root, file = shared("datasets/coco128"), "annotations/instances_train2017.json"
    data = write(tmp_path, {"data.yaml": f"path: {root}\nval: {{images: images/train2017, annotations: {file}}}"})
    dataset, oracle = load_dataset(data, ["val"]), COCO(root / file)
    split = dataset.splits["val"]
    assert dataset.names == read_names("coco128.yaml")
    assert (len(split), split.ordinary.sum(), split.crowd.sum()) == (128, 929, 10)
    expected = [annotation for id in split.image_ids for annotation in oracle.imgToAnns[id]]
    pixels = split.boxes * np.tile(split.sizes[split.image_of_row, ::-1], 2)
    pixels[:, 2:] -= pixels[:, :2]
    np.testing.assert_allclose(pixels, [annotation["bbox"] for annotation in expected], atol=1e-3)
    np.testing.assert_allclose(split.areas, [annotation["area"] for annotation in expected], rtol=1e-6)
    assert [dataset.category_ids[index] for index in split.classes] == [row["category_id"] for row in expected]


VOC_SPLIT = "val: {images: images, annotations: xml}\nnames: [cat, dog]"
XML = """<annotation>
<filename>an old name.jpg</filename>
<size><width>200</width><height>100</height></size>
<object><name> dog </name>
  <part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>
  <bndbox><xmin>21</xmin><ymin>11.0</ymin><xmax>100</xmax><ymax>60</ymax></bndbox></object>
<object><name>cat</name><difficult>1</difficult>
  <bndbox><xmin>0</xmin><ymin>1</ymin><xmax>200</xmax><ymax>100</ymax></bndbox></object>
</annotation>"""


def voc(folder, xml=XML, description=VOC_SPLIT):
    return write(folder, {"images/a.jpg": IMAGE, "xml/a.xml": xml, "data.yaml": description})


@pytest.mark.parametrize("xml", [XML, "\ufeff" + XML.replace("\n", "\r\n"), XML.encode("utf-16")])
def test_voc_regions(tmp_path, xml):
    split = load(voc(tmp_path, xml))
    assert (split.classes.tolist(), split.difficult.tolist()) == ([1, 0], [False, True])
    np.testing.assert_allclose(split.boxes, [[0.1, 0.1, 0.5, 0.6], [0, 0, 1, 1]])
    assert split.objects(0).tolist() == [0]


def test_a_class_name_matches_however_its_accents_are_encoded(tmp_path):
    joined, apart = "caf\u00e9", "cafe\u0301"
    data = voc(tmp_path, XML.replace("dog", apart), VOC_SPLIT.replace("dog", joined))
    assert load(data).classes.tolist() == [1, 0]
    data = coco(tmp_path, changed("categories", name=joined), f"{COCO_SPLIT}names: [cat, {apart}]")
    dataset = load_dataset(data, ["val"])
    assert (dataset.names, dataset.category_ids) == (["cat", apart], [3, 18])
    assert dataset.splits["val"].classes.tolist() == [1, 0]


def test_voc_lists_pick_images_by_name(tmp_path):
    data = voc(tmp_path, description="val: {images: images, annotations: xml, list: val.txt}\nnames: [cat, dog]")
    write(tmp_path, {f"images/{name}.jpg": IMAGE for name in ("b", "c", "c 1", "d")} | {"xml/b.xml": XML})
    write(tmp_path, {"val.txt": "a  -1\r\nc 1\r\nd.jpg\r\n"})
    split = load(data)
    assert (split.image_ids, split.orphans, len(split.unlabelled)) == (["a", "c 1", "d"], [], 2)
    write(tmp_path, {"val.txt": "a\ngone"})
    assert "val.txt:2: no image 'gone'" in refusal(data)


def test_an_annotation_that_two_images_could_own_is_a_fault(tmp_path):
    files = {"images/x/a.jpg": IMAGE, "images/y/a.jpg": IMAGE, "xml/a.xml": XML, "data.yaml": VOC_SPLIT}
    assert "a.xml: these could be the labels of" in refusal(write(tmp_path, files))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("cat", "Cat", "a.xml:7: class 'Cat' is not among the dataset's names. Did you mean 'cat'?"),
        ("<xmin>21</xmin>", "", "a.xml:4: <xmin> is missing"),
        ("11.0", "11,0", "<ymin> is '11,0', not a number"),
        ("<xmin>21", "<xmin>101", "less than"),
        ("<difficult>1", "<difficult>2", "not 0 or 1"),
        ("<width>200", "<width>640", "a.xml:3: the labels are for 640x100"),
        ("</annotation>", "", "not valid XML"),
        ("annotation>", "annotations>", "starts with <annotation>"),
        ("<annotation>", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>', "entity declarations are not read"),
        ("<annotation>", '<?xml version="1.0" encoding="gbk"?><annotation>', "UTF-8"),
    ],
)
def test_voc_faults(tmp_path, old, new, cause):
    assert cause in refusal(voc(tmp_path, XML.replace(old, new)))


@pytest.mark.parametrize(("depth", "repeats"), [(2_000_000, 1), (1, 2_000_000)])
def test_xml_that_would_fill_the_memory_is_refused(tmp_path, depth, repeats):
    filler = ("<a>" * depth + "</a>" * depth) * repeats
    message = refusal(voc(tmp_path, XML.replace("<size>", filler + "<size>")))
    assert "a.xml: a VOC file may have at most 600,000 elements, 32 deep" in message


def test_annotations_of_a_split_that_is_not_read_are_no_orphans(tmp_path):
    others = "train: {images: others, annotations: ./xml/}\ntest: {images: absent, annotations: xml}\n"
    data = voc(tmp_path, description=others + VOC_SPLIT)
    write(tmp_path, {"others/b.jpg": IMAGE, "xml/b.xml": "not read", "xml/lost.xml": XML})
    assert load(data).orphans == [str(tmp_path / "xml/lost.xml")]


def test_images_of_a_split_that_is_not_read_are_not_left_out(tmp_path):
    def annotations(name):
        images, categories = [{"id": 1, "file_name": name}], [{"id": 1, "name": "cat"}]
        labels = [{"image_id": 1, "category_id": 1, "bbox": [5, 5, 20, 20]}]
        return json.dumps({"images": images, "categories": categories, "annotations": labels})

    lines = [f"{name}: {{images: images, annotations: {name}.json}}" for name in ("train", "val")]
    files = {f"images/{name}.jpg": IMAGE for name in ("a", "b", "lost")} | {"data.yaml": "\n".join(lines)}
    data = write(tmp_path, files | {"val.json": annotations("a.jpg"), "train.json": annotations("b.jpg")})
    assert load(data).unlisted == [str(tmp_path / "images/lost.jpg")]


@pytest.mark.parametrize("source", ["images: images/{0}", "images: images, list: ImageSets/Main/{0}.txt"])
def test_bccd_from_xml_equals_its_yolo_labels(tmp_path, shared, source):
    root, names = shared("datasets/bccd"), ["train", "val", "test"]
    lines = [f"{name}: {{{source.format(name)}, annotations: Annotations}}" for name in names]
    data = write(tmp_path, {"data.yaml": "\n".join([*lines, f"path: {root}", "names: [RBC, WBC, Platelets]"])})
    from_xml, from_text = load_dataset(data, names).splits, load_dataset(root / "data.yaml", names).splits
    assert [len(split) for split in from_xml.values()] == [205, 87, 72]
    for ours, theirs in zip(from_xml.values(), from_text.values(), strict=True):
        assert (ours.files, ours.image_ids, ours.orphans) == (theirs.files, theirs.image_ids, [])
        assert (ours.starts.tolist(), ours.classes.tolist()) == (theirs.starts.tolist(), theirs.classes.tolist())
        np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=1e-6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("annotations")


NUMBERS = st.floats(-10, 210) | st.floats() | st.integers()
VALUES = st.recursive(NUMBERS | st.none() | st.booleans() | st.text(max_size=3), st.lists, max_leaves=6)
PLACES = [(section, key) for section, records in DOCUMENT.items() for key in records[0]]


@pytest.mark.parametrize(("section", "key"), PLACES)
def test_any_kind_of_json_value_gives_valid_boxes_or_our_error(folder, section, key):
    for value in (None, True, -1, 1e300, 10**400, "", "²", [], [[]], [["x"] * 6], [[1e300] * 6], [None] * 4, {}):
        assert_valid_or_refused(coco(folder, changed(section, **{key: value})))


@given(st.lists(NUMBERS, min_size=4, max_size=4), st.sampled_from(["area", "iscrowd", "segmentation"]), VALUES)
def test_any_coco_annotation_gives_valid_boxes_or_our_error(folder, box, key, value):
    assert_valid_or_refused(coco(folder, changed("annotations", bbox=box, **{key: value})))


@given(st.sampled_from(["21", "11.0", "60", "200", "<name>", "</object>"]), NUMBERS | st.text())
def test_any_xml_gives_valid_boxes_or_our_error(folder, old, new):
    assert_valid_or_refused(voc(folder, XML.replace(old, str(new))))
