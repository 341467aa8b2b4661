import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dataset_files import BOX, IMAGE, ROW, assert_valid, assert_valid_or_refused, load, one_image, refusal, write
from utils.datasets.scan import load_dataset

SECOND_ROW, SECOND_BOX = "1 0.25 0.75 0.1 0.3", [0.2, 0.6, 0.3, 0.9]


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{ROW}{SECOND_ROW}",
        f"\ufeff{ROW}\ufeff{SECOND_ROW}",
        f"{ROW} \n{SECOND_ROW}\n\n",
        f"{ROW}{SECOND_ROW}".replace(" ", "\t"),
        f"{ROW}{SECOND_ROW}".replace(" ", "\u00a0 "),
        f"{ROW}{SECOND_ROW}\n".replace("\n", "\r\n"),
        f"{ROW}{SECOND_ROW}".replace("\n", "\r"),
        f"{ROW}{SECOND_ROW}".replace(" ", ","),
        f"{ROW}{SECOND_ROW},".replace(" ", ", "),
        f"{ROW}{SECOND_ROW}".replace(" ", ";"),
        "0.0 .5 +0.5 2e-1 0.20\n1.000e+00 0.25 0.75 0.1 0.3",
        f"# class x y w h\n{ROW}{SECOND_ROW} # a dog",
    ],
)
def test_rows_as_people_save_them(tmp_path, text):
    split = load(one_image(tmp_path, text))
    assert split.classes.tolist() == [0, 1]
    np.testing.assert_allclose(split.boxes, [BOX, SECOND_BOX], atol=1e-7)
    np.testing.assert_allclose(split.areas, [40 * 20, 20 * 30], rtol=1e-5)
    assert split.notes == {}


def test_confidences_get_one_notice(tmp_path, capsys):
    data = one_image(tmp_path, "0 0.5 0.5 0.2 0.2 0.91")
    write(tmp_path, {"images/b.jpg": IMAGE, "labels/b.txt": "0 0.5 0.5 0.2 0.2 0.3"})
    np.testing.assert_allclose(load(data).boxes, [BOX, BOX], atol=1e-7)
    assert capsys.readouterr().out.count("\n  confidences in a sixth column ignored: 2\n") == 1


@pytest.mark.parametrize(
    ("row", "box", "notes"),
    [
        ("0 0.5 0.5 1.000001 0.2", [0, 0.4, 1, 0.6], {"boxes clipped to the image": 1}),
        ("0 0.9 -0.01 0.4 0.2", [0.7, 0, 1, 0.09], {"boxes clipped to the image": 1}),
        ("0 0.833334 0.5 0.333333 0.2", [0.6666675, 0.4, 1, 0.6], {}),  # rounding alone is not worth a notice
    ],
)
def test_boxes_are_clipped_and_counted(tmp_path, row, box, notes):
    split = load(one_image(tmp_path, row))
    np.testing.assert_allclose(split.boxes, [box], atol=1e-7)
    assert split.notes == notes


def test_boxes_and_polygons_are_told_apart_row_by_row(tmp_path):
    flat = "0 0.1 0.1 0.1 0.2 0.1 0.3\n"
    split = load(one_image(tmp_path, f"{flat}{ROW}1 0.1 0.2 0.7 0.3 0.4 0.9"))
    np.testing.assert_allclose(split.boxes, [BOX, [0.1, 0.2, 0.7, 0.9]], atol=1e-7)
    assert len(split.polygon(0)) == 0
    np.testing.assert_allclose(split.polygon(1), [[0.1, 0.2], [0.7, 0.3], [0.4, 0.9]])


def test_repeated_and_empty_boxes_are_dropped_and_the_image_kept(tmp_path):
    data = one_image(tmp_path, f"{ROW}1 0.5 0.5 0.2 0.2\n0 .50 .5 .2 .2\n0 0.3 0.3 0 0.1")
    write(tmp_path, {"images/b.jpg": IMAGE, "labels/b.txt": "0 0.5 0.5 0.1 0", "images/c.jpg": IMAGE})
    write(tmp_path, {"labels/c.txt": ROW})
    split = load(data)
    assert split.classes.tolist() == [0, 1, 0]
    assert split.starts.tolist() == [0, 2, 2, 3]
    assert split.notes == {"repeated labels dropped": 1, "boxes without area dropped": 2}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0 320 240 50 80", "look like pixels"),
        ("0 0.5 0.5 1.02 0.2", "1.02 is outside the range of coordinates, 0 to 1"),
        ("0 0.5 0.5 -0.2 0.2", "-0.2 is outside"),
        ("0 0.5 nan 0.2 0.2", "nan is outside the range of coordinates, 0 to 1"),
        ("0 0.5 0.5 0.2 inf", "inf is outside"),
        ("15 0.5 0.5 0.2 0.2", "class 15 is not a whole number from 0 to 1"),
        ("1.7 0.5 0.5 0.2 0.2", "class 1.7 is not a whole number from 0 to 1"),
        ("-1 0.5 0.5 0.2 0.2", "class -1"),
        ("nan 0.5 0.5 0.2 0.2", "class nan"),
        ("cat 0.5 0.5 0.2 0.2", "expected a class number"),
        ("0 0.5 0.5 0.2", "4 fields"),
        ("0 0.5 0.5 0.2 0.2 0 0.1 0.1 0.1 0.1", "10 fields"),
        ("0 0.5 0.5 0.2 0.2 17", "confidence"),
        ("0,0.5,,0.2,0.2,0.9", "expected a class number"),
        ("0 0,5 0,5 0,2 0,2", "decimal commas"),
        ("0;0,5;0,5;0,2;0,2", "decimal commas"),
        ("0 0.5 0,1 0.2 0.2", "decimal commas"),
    ],
)
def test_faults_name_the_file_the_line_and_the_cause(tmp_path, row, cause):
    message = refusal(one_image(tmp_path, f"{ROW}\n{row}"))
    [line] = [line for line in message.splitlines() if f"{tmp_path / 'labels/a.txt'}:3: " in line]
    assert cause in line


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_are_refused(tmp_path, encoding):
    message = refusal(one_image(tmp_path, f"# café\n{ROW}".encode(encoding)))
    assert "a.txt: this is not UTF-8 text. Save it as UTF-8" in message


def test_a_huge_label_file_is_refused_unread(tmp_path):
    data = one_image(tmp_path)
    with (tmp_path / "labels/a.txt").open("wb") as file:
        file.truncate(17 << 20)
    assert "at most 16,777,216 bytes" in refusal(data)


def test_a_file_of_other_text_is_not_read_to_its_end(tmp_path):
    one_image(tmp_path)
    data = write(tmp_path, {"images/b.jpg": IMAGE, "labels/b.txt": "x\n" * 5000})
    assert "b.txt:1001: more faults follow" in load_dataset(data, ["val"], skip_bad=True).skipped[-1]


@pytest.mark.parametrize(("listed", "warning"), [("cat\r\ndog\r\n", ""), ("kitten\ndog", "class 0 is 'kitten' there")])
def test_the_class_list_of_labelimg_is_no_label_file(tmp_path, capsys, listed, warning):
    data = one_image(tmp_path)
    write(tmp_path, {"labels/classes.txt": listed})
    assert load(data).orphans == []
    printed = capsys.readouterr().err
    assert warning in printed if warning else not printed


def test_an_edit_between_two_runs_is_seen(tmp_path):
    data = one_image(tmp_path)
    assert load(data).classes.tolist() == [0]
    write(tmp_path, {"labels/a.txt": "1" + ROW[1:]})
    assert load(data).classes.tolist() == [1]


def test_single_cls_takes_any_class_as_the_one(tmp_path):
    dataset = load_dataset(one_image(tmp_path, f"{ROW}79 0.2 0.2 0.1 0.1"), ["val"], single_cls=True)
    assert (dataset.names, dataset.category_ids) == (["item"], [0])
    assert dataset.splits["val"].classes.tolist() == [0, 0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rows")


FIELDS = st.floats(-0.02, 1.02) | st.floats() | st.sampled_from([0, 1, 1e-45, "", ",", ";", "x", "1e999"])
ROWS = st.lists(FIELDS, min_size=3, max_size=8).map(lambda fields: " ".join(map(str, [0, *fields])))


@given(st.lists(ROWS, max_size=2).map("\n".join) | st.text() | st.binary())
def test_any_file_gives_valid_boxes_or_our_error(folder, content):
    assert_valid_or_refused(one_image(folder, content))


@given(st.lists(st.sampled_from([4, 6, 10]).flatmap(lambda n: st.tuples(*[st.floats(-0.01, 1.01)] * n)), max_size=6))
def test_every_row_in_range_is_kept_or_counted(folder, rows):
    split = load(one_image(folder, ROW + "\n".join(" ".join(map(str, [1, *row])) for row in rows)))
    assert_valid(split)
    dropped = sum(count for phrase, count in split.notes.items() if "dropped" in phrase)
    assert len(split.boxes) + dropped == 1 + len(rows)
