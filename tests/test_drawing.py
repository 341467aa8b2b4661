import numpy as np
import pytest
from matplotlib.ft2font import FT2Font

from utils.reports import drawing, fonts
from utils.reports.drawing import class_colour, draw_boxes
from utils.reports.fonts import can_show, font_file

BOX = np.array([[20.2, 40, 180, 89.7]])


def drawn(label, box=BOX, index=0):
    return draw_boxes(np.zeros((100, 200, 3), np.uint8), box, [index], label and [label], 3)


@pytest.fixture
def only_dejavu(monkeypatch):
    caches = fonts._best_font, fonts._advise_once, drawing._caption
    monkeypatch.setattr(fonts, "_installed_fonts", list)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_a_box_is_drawn_where_it_lies_on_a_copy():
    image = np.zeros((100, 200, 3), np.uint8)
    picture = draw_boxes(image, BOX, [7], None, 1)
    outline = np.zeros((100, 200), bool)
    outline[40:91, 20:181] = True
    outline[41:90, 21:180] = False
    assert np.array_equal((picture == class_colour(7)).all(2), outline)
    assert not image.any()


def test_eighty_classes_have_eighty_colours():
    assert len({class_colour(index) for index in range(80)}) == 80


def test_a_caption_stays_inside_the_picture():
    corner = np.array([[195, 0, 200, 5]])
    assert (drawn("cat 0.91", corner)[10:] != drawn(None, corner)[10:]).any(2).sum() > 1000
    assert draw_boxes(np.zeros((3, 2, 3), np.uint8), corner, [0], ["a\nvery long name " * 999]).shape == (3, 2, 3)


@pytest.mark.parametrize(("one", "other"), [("кот", "пёс"), ("قطة", "كلب"), ("猫", "犬"), ("고양이", "강아지")])
def test_names_in_other_scripts_get_their_own_glyphs(one, other):
    if not can_show(one + other):
        pytest.skip("no installed font has this script")
    assert all(FT2Font(str(font_file(one))).get_char_index(ord(letter)) for letter in one)
    assert not np.array_equal(drawn(one), drawn(other))  # placeholder boxes would be equal


def test_without_a_font_the_class_number_stands_in(only_dejavu, capsys):
    assert can_show("кот")
    assert not can_show("猫")
    captioned, numbered = drawn("猫 0.91", index=12), drawn("#12 0.91", index=12)
    assert np.abs(captioned.astype(int) - numbered).mean() < 0.5
    drawn("犬 0.5")
    assert capsys.readouterr().err.count("No installed font") == 1
