"""Pascal VOC XML: one file an image, with corners that count pixels from 1 and include both ends."""

from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from utils.datasets.regions import ClassNames, Labels, Region, check_stated_size, normalised, rotated, to_number
from utils.errors import UserError
from utils.files import read_bytes

MAX_BYTES = 16 << 20  # 50,000 objects in one image
MAX_ELEMENTS = 600_000  # a dozen for each of those
MAX_DEPTH = 32

_DIFFICULT = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def read_voc_labels(classes: ClassNames, path: str, size: tuple[int, int]) -> Labels:
    """The file belongs to the image of its own name: the <filename> inside is too often out of date."""
    root = _parse(path)
    regions, faults = [], []
    for element in root:  # not deeper: an object's <part> has a box too
        try:
            if element.tag == "size":
                check_stated_size(_text(element, "height"), _text(element, "width"), size)
            elif element.tag == "object":
                regions.append(_region(classes, element, size))
        except UserError as error:
            faults.append(f"{path}:{element.get('line')}: {error}")
    return Labels(regions, faults)


def _parse(path: str) -> Element:
    """ElementTree's own parser keeps no line numbers, and expands entities."""
    builder, parser = TreeBuilder(), expat.ParserCreate()
    elements = depth = 0

    def start(tag: str, _: object) -> None:
        nonlocal elements, depth
        elements, depth = elements + 1, depth + 1
        if elements > MAX_ELEMENTS or depth > MAX_DEPTH:
            raise UserError(f"{path}: a VOC file may have at most {MAX_ELEMENTS:,} elements, {MAX_DEPTH} deep")
        builder.start(tag, {"line": str(parser.CurrentLineNumber)} if tag in ("size", "object") else {})

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def refuse_entity(*_: object) -> None:
        raise UserError(f"{path}:{parser.CurrentLineNumber}: entity declarations are not read")

    parser.StartElementHandler = start
    parser.EndElementHandler = end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = refuse_entity
    parser.buffer_text = True
    try:
        parser.Parse(read_bytes(path, MAX_BYTES), True)
    except (expat.ExpatError, ValueError, LookupError) as error:  # the last two are for encodings that expat lacks
        raise UserError(f"{path}:{parser.CurrentLineNumber}: this is not valid XML in UTF-8: {error}") from None
    root = builder.close()
    if root.tag != "annotation":
        raise UserError(f"{path}: a Pascal VOC file starts with <annotation>, not <{root.tag}>")
    return root


def _text(element: Element, tag: str) -> str | None:
    return (element.findtext(tag) or "").strip() or None


def _region(classes: ClassNames, element: Element, size: tuple[int, int]) -> Region:
    category = classes.by_name(_text(element, "name") or "")
    if len(boxes := element.findall("bndbox")) != 1:
        raise UserError(f"an <object> needs one <bndbox>, and this has {len(boxes)}")
    xmin, ymin, xmax, ymax = (to_number(_text(boxes[0], tag), f"<{tag}>") for tag in ("xmin", "ymin", "xmax", "ymax"))
    if xmax < xmin or ymax < ymin:
        raise UserError("<xmax> or <ymax> is less than <xmin> or <ymin>")
    difficult = _text(element, "difficult") or ""
    if difficult.lower() not in _DIFFICULT:
        raise UserError(f"<difficult> is {difficult!r:.40}, not 0 or 1")
    attributes = element.find("attributes")
    rotation = None if attributes is None else _text(attributes, "attribute[name='rotation']/value")
    degrees = to_number(rotation or 0, "the rotation")
    left, top, right, bottom = normalised(*rotated(xmin - 1, ymin - 1, xmax, ymax, degrees), size)
    return Region(category, left, top, right, bottom, difficult=_DIFFICULT[difficult.lower()])
