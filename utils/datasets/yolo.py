"""YOLO label files: a row is a class and a normalised x, y, w, h, or a class and the points of a polygon."""

import re

from utils.datasets.regions import ClassNames, Labels, Region, name_key
from utils.errors import UserError
from utils.files import read_lines
from utils.wording import counted

MAX_BYTES = 16 << 20  # 400,000 boxes in one image
MAX_FAULTS = 1000  # in one file; with more, it is not a label file
LOWEST, HIGHEST = -0.01, 1.01  # what lies between these and [0, 1] is clipped
CORNER_REACH = 0.5  # an oriented box's corners may lie this far outside the image
CLASS_LIST = "classes.txt"  # labelImg leaves it among the labels

WITH_KEYPOINTS = "labels whose keypoints are ignored"
WITH_CONFIDENCE = "confidences in a sixth column ignored"

_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_DECIMAL_COMMA = re.compile(r'[\s;"]-?\d+,\d+(?![\d.])')  # 0,5 in a row that has another separator


def read_yolo_labels(classes: ClassNames, path: str, size: tuple[int, int], keypoint_fields: int = 0) -> Labels:
    """`keypoint_fields` is how many numbers follow the box in the rows of a pose dataset."""
    regions, notes = [], []
    faults: list[str] = []
    for number, line in enumerate(read_lines(path, MAX_BYTES), 1):
        if row := line.partition("#")[0]:
            try:
                values = _numbers(row)
                if keypoint_fields and len(values) > 6:
                    values = _without_keypoints(values, keypoint_fields)
                    notes.append(WITH_KEYPOINTS)
                regions.append(_region(classes, values, size))
            except UserError as error:
                if len(faults) == MAX_FAULTS:
                    return Labels(faults=[*faults, f"{path}:{number}: more faults follow, and were not counted"])
                faults.append(f"{path}:{number}: {error}")
                continue
            if len(values) == 6:
                notes.append(WITH_CONFIDENCE)
    return Labels(regions, faults, notes)


def check_class_list(path: str, names: list[str]) -> list[str]:
    """Compare labelImg's list of classes with `names`. Another order is refused; other spellings give a warning."""
    try:
        listed = [name for name in read_lines(path, MAX_BYTES) if name]
    except UserError as error:
        return [f"{error}. It was not compared with 'names'"]
    places = {name_key(name).casefold(): index for index, name in enumerate(listed)}
    for index, name in enumerate(names):
        there = places.get(key := name_key(name).casefold(), index)
        if there != index and [name_key(other).casefold() for other in listed[index : index + 1]] != [key]:
            raise UserError(
                f"{path}: {name!r:.80} is class {there} there, but class {index} in 'names', so labels could get the "
                "wrong class. Put 'names' in the order of this file, or remove the file if it is out of date"
            )
    for index in range(max(len(listed), len(names))):
        theirs, ours = (repr(side[index]) if index < len(side) else "missing" for side in (listed, names))
        if theirs != ours:
            return [f"{path} disagrees with 'names', which is used: class {index} is {theirs} there, and {ours} here"]
    return []


def _numbers(row: str) -> list[float]:
    if "," in row or ";" in row:
        if _DECIMAL_COMMA.search(row):
            raise UserError("the numbers have decimal commas. Write 0.5, not 0,5")
        fields = _SEPARATOR.split(row.rstrip(",; \t"))
    else:
        fields = row.split()
    try:
        return list(map(float, fields))
    except ValueError:
        raise UserError(f"expected a class number and coordinates, not {row!r:.80}") from None


def _without_keypoints(values: list[float], fields: int) -> list[float]:
    if len(values) - fields not in (5, 6):
        raise UserError(f"{len(values)} fields, but a class, a box and the points of 'kpt_shape' are {5 + fields}")
    return values[:5] + values[5 + fields :]


def _region(classes: ClassNames, values: list[float], size: tuple[int, int]) -> Region:
    is_box = len(values) in (5, 6)
    if not is_box and (len(values) < 7 or len(values) % 2 == 0):
        found = counted(len(values), "field")
        raise UserError(
            f"{found}. A row is a class and x, y, w, h (5 fields), or a class and 3 or more x, y points. "
            "For keypoints, add 'kpt_shape' to the YAML"
        )
    category = classes.by_number(values[0])
    coordinates = values[1:5] if is_box else values[1:]
    lowest, highest = (-CORNER_REACH, 1 + CORNER_REACH) if len(values) == 9 else (LOWEST, HIGHEST)
    for value in coordinates:
        if not lowest <= value <= highest:  # true of NaN too
            raise UserError(_out_of_range(value, coordinates, size))
    if not is_box:
        xs, ys = coordinates[::2], coordinates[1::2]
        return Region(category, min(xs), min(ys), max(xs), max(ys), polygon=tuple(coordinates))
    if len(values) == 6 and not 0 <= values[5] <= 1:
        raise UserError(
            f"a sixth field can only be a confidence from 0 to 1, not {values[5]:g}. "
            "Write an oriented box as its four corners"
        )
    x, y, width, height = coordinates
    return Region(category, x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def _out_of_range(value: float, coordinates: list[float], size: tuple[int, int]) -> str:
    message = f"{value:g} is outside the range of coordinates, 0 to 1"
    if 2 < max(coordinates) < float("inf"):
        return f"{message}. These look like pixels: divide them by the image's width and height, {size[1]}x{size[0]}"
    return f"{message}. For keypoints, add 'kpt_shape' to the YAML" if value == 2 else message  # 2 marks a visible one
