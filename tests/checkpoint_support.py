"""Files as YOLOv5 and its forks save them."""

import pytest

from utils.checkpoints.loading import build_model, load_checkpoint
from utils.errors import UserError


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def pickled(model):
    """`model` as YOLOv5 saves one: whole, with classes from `models`, and without what only ours have."""
    del model.head.stride, model.rows
    return model


def refusal(path):
    with pytest.raises(UserError) as error:
        build_model(load_checkpoint(path))
    assert str(path) in str(error.value)
    assert "\n" not in str(error.value)
    return str(error.value)
