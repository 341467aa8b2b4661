"""Starting a model from a checkpoint that may have other classes, or other layers."""

import torch

from models.levels import OBJECTNESS
from models.yolo import Model
from utils.checkpoints.format import Checkpoint

FIRST_CLASS = OBJECTNESS + 1


@torch.no_grad()
def transfer_weights(model: Model, checkpoint: Checkpoint, *, keep_anchors: bool) -> str:
    """Copy the tensors whose names and shapes fit, and the head's rows that still mean the same. Returns a summary.

    With `keep_anchors` the model's own anchors stay.
    """
    head, own, given = model.head, model.state_dict(), checkpoint.weights
    head_prefix = f"model.{len(model.model) - 1}."
    classes = _same_classes(model.names, checkpoint.names)
    new_rows = [*range(FIRST_CLASS), *(FIRST_CLASS + new for new in classes)]
    old_rows = [*range(FIRST_CLASS), *(FIRST_CLASS + old for old in classes.values())]
    old_outputs = FIRST_CLASS + len(checkpoint.names)

    copied = []
    for key, tensor in own.items():
        if key not in given or (keep_anchors and key == f"{head_prefix}anchors"):
            continue
        if key.startswith(f"{head_prefix}m."):  # (anchors x outputs, ...) weights or biases
            if given[key].shape == (head.na * old_outputs, *tensor.shape[1:]):
                rows = given[key].unflatten(0, (head.na, old_outputs))[:, old_rows]
                tensor.unflatten(0, (head.na, head.no))[:, new_rows] = rows.to(tensor)
                copied.append(key)
        elif given[key].shape == tensor.shape:
            tensor.copy_(given[key])
            copied.append(key)

    if f"{head_prefix}anchors" in copied:
        head.anchors_are_placeholders = False
    summary = f"Transferred {len(copied)} of {len(own)} tensors from {checkpoint.source}"
    if not any(key.startswith(f"{head_prefix}m.") for key in copied):
        return f"{summary}; the head starts anew"
    if model.names != checkpoint.names:
        return f"{summary}; the head keeps boxes, objectness and {len(classes)} of {head.nc} classes"
    return summary


def _same_classes(names: list[str], old_names: list[str]) -> dict[int, int]:
    """The old class for each new one that has it: by name, and among equally many classes else by position."""
    exact = {name: index for index, name in enumerate(old_names)}
    folded = {name.casefold(): index for name, index in exact.items()}
    matches = {
        new: new if old_names[new : new + 1] == [name] else exact.get(name, folded[name.casefold()])
        for new, name in enumerate(names)
        if name.casefold() in folded
    }
    if len(names) == len(old_names):  # the others were probably renamed
        taken = {*matches, *matches.values()}
        matches |= {index: index for index in range(len(names)) if index not in taken}
    return matches
