"""Starting a model from a checkpoint that may have other layers, or other classes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from models.architecture import IMAGE, Layout
from models.backbones import Backbone
from models.levels import FIRST_CLASS
from models.yolo import Model
from utils.checkpoints.alignment import Node, align, align_layers, kernels_that_fit, read_nodes, shared_neighbours
from utils.checkpoints.classes import match_classes
from utils.checkpoints.format import Checkpoint
from utils.wording import counted

LOW_SHARE = 0.5  # below this, a run is closer to training from scratch than to fine-tuning


@dataclass(frozen=True)
class Transfer:
    summary: str  # for the user; empty where nothing was to be loaded
    warning: str  # empty unless the share is low
    share: float  # of the model's learned values, those that are pretrained
    new_parameters: frozenset[str]  # the names of the parameters that got no pretrained value
    classes: dict[int, int]  # the checkpoint's class for each class that kept its weights


@torch.no_grad()
def transfer_weights(model: Model, checkpoint: Checkpoint | None, *, keep_anchors: bool = False) -> Transfer:
    """Give each layer the weights of the matching layer in the checkpoint, and a new Backbone its ImageNet ones.

    With `keep_anchors`, anchors that the model's YAML lists stay. Where it gives only a count, they are copied.
    """
    copier = _Copier(model, checkpoint) if checkpoint else None
    copied = copier.copy_all(keep_anchors) if copier else {}  # how many values each tensor got, by its key
    origins = [checkpoint.source] if checkpoint else []
    for index, layer in enumerate(model.model):
        if isinstance(layer, Backbone) and layer.pretrained and f"model.{index}.mean" not in copied:
            layer.load_pretrained()
            copied |= {key: tensor.numel() for key, tensor in layer.named_parameters(f"model.{index}")}
            origins.append(layer.name)

    sizes = {key: parameter.numel() for key, parameter in model.named_parameters()}
    share = sum(copied.get(key, 0) for key in sizes) / sum(sizes.values())
    new = frozenset(sizes.keys() - copied.keys())
    classes = copier.classes if copier and copier.outputs_kept else {}
    lines = [f"Transferred {share:.1%} of the learned values from {' and '.join(origins)}"] if origins else []
    warning = ""
    if checkpoint and share < LOW_SHARE:
        warning = (
            f"Only {share:.1%} of this model is pretrained, so this is NEARLY TRAINING FROM SCRATCH. "
            f"Check that the model has the size of {checkpoint.source}"
        )
    if checkpoint:
        lines += _new_layers(model, new)
    if copier and copier.outputs_kept and model.names != copier.checkpoint.names:
        lines.append(_classes_kept(len(classes), len(model.names)))
    return Transfer("\n".join(lines), warning, share, new, classes)


class _Copier:
    def __init__(self, model: Model, checkpoint: Checkpoint) -> None:
        self.model, self.checkpoint = model, checkpoint
        self.new = read_nodes(model.rows, model.state_dict())
        self.old = read_nodes(Layout.from_values(checkpoint.architecture, checkpoint.source).rows, checkpoint.weights)
        self.classes = _same_classes(model.names, checkpoint.names)
        self.outputs_kept = False
        # In a model of another width, shapes agree by chance: yolov5n's layer 3 has those of yolov5s's layer 1.
        same_multiple = model.yaml["width_multiple"] == checkpoint.architecture.get("width_multiple")
        self.same_width = same_multiple or any(kernels_that_fit(self.new[0].tensors, self.old[0].tensors))
        layers = align_layers(self.new[:-1], self.old[:-1], by_shapes=self.same_width)
        self.pairs = layers | {len(self.new) - 1: len(self.old) - 1}

    def copy_all(self, keep_anchors: bool) -> dict[str, int]:
        copied: dict[str, int] = {}
        head, levels = len(self.new) - 1, self._align_levels()
        for index, old_index in self.pairs.items():
            new, old = self.new[index], self.old[old_index]
            counts = self._copy_head(levels) if index == head else self._copy_layer(new, old)
            copied |= {f"model.{index}.{key}": count for key, count in counts}
        if not keep_anchors or self.model.head.anchors_are_placeholders:
            self._copy_anchors(levels)
        return copied

    def _copy_layer(self, new: Node, old: Node) -> Iterator[tuple[str, int]]:
        """All tensors if all kernels fit. If only some do, the layer must be the same block in the same place."""
        fits = kernels_that_fit(new.tensors, old.tensors)
        is_same = new.row.block == old.row.block and shared_neighbours(new, old, self.pairs) > 0
        if "Backbone" in (new.row.block, old.row.block) and new.row.arguments[:1] != old.row.arguments[:1]:
            return
        if fits and (all(fits) or is_same):
            yield from _copy_tensors(new.tensors, old.tensors, self._old_channels(new, old))

    def _old_channels(self, new: Node, old: Node) -> list[int]:
        """Where a layer reads a Concat that got more inputs: the new place of each channel that it read before."""
        if len(new.inputs) > 1 or self.pairs.get(new.inputs[0]) != old.inputs[0]:
            return []
        places: dict[int, range] = {}
        start, inputs = 0, self.new[new.inputs[0]].inputs
        for source in inputs:
            if not isinstance(width := self.model.channels[source], int):
                return []
            places.setdefault(self._origin(source), range(start, start + width))
            start += width
        sources = self.old[old.inputs[0]].inputs
        is_wider = start == self.model.channels[new.inputs[0]] and 1 < len(sources) < len(inputs)
        return [place for source in sources for place in places.get(source, [])] if is_wider else []

    def _origin(self, index: int) -> int:
        """The old layer whose output this new one passes on: its own, or that of the nearest one before it."""
        while index != IMAGE and index not in self.pairs:
            index = self.new[index].inputs[0]
        return self.pairs.get(index, IMAGE)

    def _align_levels(self) -> dict[int, int]:
        """The old head's level for each level of the new one, by the layer that it reads and then by its width."""
        new, old = self.new[-1], self.old[-1]

        def score(level: int, old_level: int) -> float:
            kernels = new.tensors.get(f"m.{level}.weight"), old.tensors.get(f"m.{old_level}.weight")
            widths = {kernel.shape[1:] for kernel in kernels if kernel is not None}
            return 1 + 2 * (self._origin(new.inputs[level]) == old.inputs[old_level]) + (len(widths) == 1)

        return align(len(new.inputs), len(old.inputs), score)

    def _copy_head(self, levels: dict[int, int]) -> Iterator[tuple[str, int]]:
        """Tensors under `m.LEVEL` follow their level. The last convolutions keep the rows that still mean the same."""
        head, new = self.model.head, dict(self.new[-1].tensors)
        if not self.same_width and len(self.new[-1].inputs) != len(self.old[-1].inputs):
            return
        old = {key: tensor for key, tensor in self.old[-1].tensors.items() if not key.startswith("m.")}
        for level, old_level in levels.items():
            prefix = f"m.{old_level}."
            given = self.old[-1].tensors.items()
            old |= {f"m.{level}.{key.removeprefix(prefix)}": tensor for key, tensor in given if key.startswith(prefix)}

        names = {module: name for name, module in head.named_modules()}
        old_rows = {row: row for row in range(FIRST_CLASS)}
        old_rows |= {FIRST_CLASS + new: FIRST_CLASS + old for new, old in self.classes.items()}
        for convolution, outputs in (pair for level in range(head.nl) for pair in head.output_rows(level)):
            count = len(outputs) + (len(self.checkpoint.names) - head.nc if outputs.stop > FIRST_CLASS else 0)
            keys = [f"{names[convolution]}.{kind}" for kind in ("weight", "bias")]
            tensors = {key: new.pop(key) for key in keys if key in new}
            if all(key in old and old[key].shape == (head.na * count, *own.shape[1:]) for key, own in tensors.items()):
                rows = [row for row in old_rows if row in outputs]
                for key, tensor in tensors.items():
                    kept = old[key].unflatten(0, (head.na, count))[:, [old_rows[row] - outputs.start for row in rows]]
                    tensor.unflatten(0, (head.na, -1))[:, [row - outputs.start for row in rows]] = kept.to(tensor)
                    self.outputs_kept = True
                    yield from [(key, kept.numel())] if rows else []
        del new["anchors"]
        yield from _copy_tensors(new, old, [])

    def _copy_anchors(self, levels: dict[int, int]) -> None:
        """In cells, so a new level takes its nearest neighbour's anchors at its own scale."""
        head, old = self.model.head, self.old[-1].tensors.get("anchors")
        if old is not None and old.shape == (len(self.old[-1].inputs), head.na, 2):
            nearest = [min(levels, key=lambda paired: abs(paired - level)) for level in range(head.nl)]
            head.anchors.copy_(old[[levels[level] for level in nearest]])
            head.anchors_are_placeholders = False


def _copy_tensors(
    new: Mapping[str, Tensor], old: Mapping[str, Tensor], channels: list[int]
) -> Iterator[tuple[str, int]]:
    """Copy what fits, and yield each key with its count of values. A bias or a norm goes only with its kernel.

    A kernel with more input channels than before gets the old ones at `channels`, and zeros for the others.
    """
    shared = [key for key in new if key in old]
    wider = [
        key
        for key in shared
        if new[key].ndim == 4
        and channels
        and new[key].shape[1] > max(len(channels), max(channels))
        and old[key].shape == new[key][:, channels].shape
    ]
    mismatched = [key for key in shared if new[key].shape != old[key].shape and key not in wider]
    skipped = tuple(key.removesuffix("weight").removesuffix("conv.") for key in mismatched)
    for key in shared:
        if key in wider:
            new[key].zero_()[:, channels] = old[key].to(new[key])
        elif key.startswith(skipped):
            continue
        else:
            new[key].copy_(old[key])
        yield key, old[key].numel()


def _same_classes(names: list[str], old_names: list[str]) -> dict[int, int]:
    """The old class for each new one: by name. Among equally many classes, the rest were probably renamed."""
    matches = match_classes(names, old_names)
    if len(names) == len(old_names):
        taken = {*matches, *matches.values()}
        matches |= {index: index for index in range(len(names)) if index not in taken}
    return matches


def _new_layers(model: Model, new_parameters: frozenset[str]) -> Iterator[str]:
    layers: dict[str, list[str]] = {"New layers": [], "Partly new": []}
    for index, (row, layer) in enumerate(zip(model.rows, model.model, strict=True)):
        is_new = [key in new_parameters for key, _ in layer.named_parameters(f"model.{index}")]
        if any(is_new):
            layers["New layers" if all(is_new) else "Partly new"].append(f"{index} ({row.block})")
    return (f"{title}: {', '.join(names)}" for title, names in layers.items() if names)


def _classes_kept(kept: int, total: int) -> str:
    if not kept:
        return f"The head keeps its boxes and objectness, and learns {counted(total, 'new class')}"
    new = f", and learns {counted(total - kept, 'new class')}" if kept < total else ""
    return f"The head keeps its boxes, objectness and {counted(kept, 'class')}{new}"
