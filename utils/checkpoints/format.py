"""Our checkpoint: a versioned dict of tensors and plain values, which `torch.load` opens with none of our classes."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint

from utils.errors import UserError
from utils.files import replacing
from utils.wording import counted
from utils.yaml_file import MAX_DEPTH, MAX_VALUES

FORMAT = "yolov5-iou"
VERSION = 2  # 2 added `pixel_scale` and `trained_images`, and `module_settings` and `registered_blocks` in the model
MAX_CHARACTERS = 1 << 24  # of text in one part, counted at each reference to it

_FIELDS: dict[str, Any] = {
    "architecture": dict,
    "names": list,
    "weights": dict,
    "hyp": dict | None,
    "options": dict | None,
    "training": dict | None,
    "pixel_scale": float | None,
    "trained_images": Tensor | None,
}


@dataclass
class Checkpoint:
    architecture: dict[str, Any]  # the model YAML's values
    names: list[str]
    weights: dict[str, Tensor] = field(repr=False)  # the EMA's state dict
    hyp: dict[str, Any] | None = None  # resolved, before the trainer scales the gains
    options: dict[str, Any] | None = None  # the run's
    training: dict[str, Any] | None = field(default=None, repr=False)  # what the trainer needs to resume
    pixel_scale: float | None = None  # the 16-bit value that was white in training; None where images had 8 bits
    trained_images: Tensor | None = field(default=None, repr=False)  # content keys, with `val: 0.2`
    source: str = field(default="the checkpoint", compare=False)  # the file that it came from, for errors


def as_stored(tensor: Tensor) -> Tensor:
    """Training stores kernels in float16, to halve the file."""
    return tensor.half() if tensor.ndim == 4 else tensor


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Replace `path` in one step. If anything fails, the file that was there stays."""
    content = io.BytesIO()  # torch reports a full disk as an obscure RuntimeError, so we write the bytes ourselves
    torch.save({"format": FORMAT, "version": VERSION} | {key: getattr(checkpoint, key) for key in _FIELDS}, content)
    content.seek(0)
    if classes := get_unsafe_globals_in_checkpoint(content):
        raise TypeError(f"A checkpoint holds tensors and plain values only, not {', '.join(classes)}")
    try:
        with replacing(path) as partial:
            partial.write_bytes(content.getbuffer())
    except OSError as error:
        raise UserError(f"Could not write {path}: {error.strerror}") from None


def from_saved(saved: dict[str, Any], source: str) -> Checkpoint:
    """The checkpoint in a dict of our format."""
    version = saved.get("version")
    if not isinstance(version, int) or not 1 <= version <= VERSION:
        raise UserError(f"{source} is in a newer checkpoint format than version {VERSION}. Upgrade {FORMAT} to open it")
    return checked(Checkpoint(**{key: saved.get(key) for key in _FIELDS}, source=source))  # type: ignore[arg-type]


def checked(checkpoint: Checkpoint) -> Checkpoint:
    """`checkpoint`, after checking the type of each part."""
    for key, kind in _FIELDS.items():
        value = getattr(checkpoint, key)
        if not isinstance(value, kind) or not (key in ("weights", "training") or _is_dense(value) or _is_plain(value)):
            raise UserError(f"{checkpoint.source}: '{key}' is missing, too large, or not made of plain values")
    if not all(isinstance(key, str) and _is_dense(tensor) for key, tensor in checkpoint.weights.items()):
        raise UserError(f"{checkpoint.source}: its weights are not all ordinary tensors")
    if len(checkpoint.names) != checkpoint.architecture.get("nc"):
        classes = checkpoint.architecture.get("nc")
        raise UserError(
            f"{checkpoint.source} has {counted(len(checkpoint.names), 'class name')}, but nc is {classes!r:.40}"
        )
    for key in "base", "edits":  # a stored model is resolved already, and must not make us read other files
        checkpoint.architecture.pop(key, None)
    checkpoint.names = [str(name) for name in checkpoint.names]
    return checkpoint


def _is_dense(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout == torch.strided and tensor.is_cpu and not tensor.is_quantized


def _is_plain(value: Any) -> bool:
    """Whether YAML could hold `value` within its limits. Like aliases there, a pickle's references can nest."""
    layer, count, characters = [value], 0, 0
    for _ in range(MAX_DEPTH):
        inner: list[Any] = []
        for item in layer:
            if isinstance(item, dict):
                inner += [*item, *item.values()]
            elif isinstance(item, list | tuple):
                inner += item
            elif isinstance(item, str):
                characters += len(item)
            elif not isinstance(item, int | float | None):
                return False
            if count + len(inner) > MAX_VALUES or characters > MAX_CHARACTERS:
                return False
        layer, count = inner, count + len(inner)
    return not layer
