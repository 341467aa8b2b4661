"""Small datasets on disk, and what the scan makes of them."""

import numpy as np
import pytest
from PIL import Image

from utils.datasets.scan import load_dataset
from utils.errors import UserError

ROW = "0 0.5 0.5 0.2 0.2\n"
BOX = [0.4, 0.4, 0.6, 0.6]  # that row, as corners
DESCRIPTION = "train: images\nval: images\nnames: [cat, dog]\n"
IMAGE = object()  # stands for a picture of 200x100 pixels


def write(folder, files):
    """`files` maps paths to text, bytes or IMAGE. Returns the folder's data.yaml."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is IMAGE:
            Image.new("RGB", (200, 100), (200, 30, 60)).save(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / "data.yaml"


def one_image(folder, labels=ROW, description=DESCRIPTION):
    return write(folder, {"images/a.jpg": IMAGE, "labels/a.txt": labels, "data.yaml": description})


def load(data, split="val", **settings):
    return load_dataset(data, [split], **settings).splits[split]


def refusal(data, splits=("val",), **settings):
    with pytest.raises(UserError) as error:
        load_dataset(data, splits, **settings)
    return str(error.value)


def assert_valid(split, class_count=2):
    assert ((split.classes >= 0) & (split.classes < class_count)).all()
    assert ((split.boxes >= 0) & (split.boxes <= 1)).all()
    assert (split.boxes[:, 2:] > split.boxes[:, :2]).all()
    assert np.isfinite(split.areas).all()
    assert ((split.points >= 0) & (split.points <= 1)).all()
    assert split.starts[-1] == len(split.boxes) == len(split.point_starts) - 1
    assert split.point_starts[-1] == len(split.points)


def assert_valid_or_refused(data):
    try:
        split = load(data)
    except UserError:
        return
    assert_valid(split)
