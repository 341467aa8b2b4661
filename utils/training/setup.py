"""From options to a hyp, a model and a batch size that are ready to train."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from models.yolo import Model
from utils.boxes import round_up
from utils.checkpoints.format import Checkpoint
from utils.checkpoints.transfer import Transfer, transfer_weights
from utils.console import say, warn
from utils.errors import UserError
from utils.hyp import V61, Hyp, load_hyp
from utils.options.train import AUTOMATIC_BATCH, RunSettings
from utils.training.anchors import GOOD_COVERAGE, adapt_anchors
from utils.training.auto_recipe import AutoRecipe, output_parameters
from utils.training.precision import DTYPES, resolve_precision, unrecorded_precision
from utils.training.ranks import Ranks
from utils.training.recipe import Recipe
from utils.training.v61_recipe import V61Recipe

Settings = TypeVar("Settings", bound=RunSettings)

CPU_BATCH = 16  # a CPU gains no speed from more
MAX_AUTOMATIC_BATCH = 256
GPU_MEMORY_SHARE = 0.6  # for activations; the rest is for their gradients, cuDNN's workspace and fragmentation


def resolve_hyp(options: RunSettings) -> Hyp:
    """Its recipe is still open, unless it has a key of one: see `Hyp.with_optimizer`."""
    hyp = load_hyp(options.hyp, options.set)
    hyp.with_optimizer(options.optimizer)  # a conflict is refused before any data is read
    return hyp if options.label_smoothing is None else hyp.updated({"label_smoothing": options.label_smoothing})


def recipe_class(hyp: Hyp) -> type[Recipe]:
    return V61Recipe if hyp.recipe == V61 else AutoRecipe


def continuing(options: Settings, stored: Mapping[str, Any] | None, device: torch.device) -> Settings:
    """For a study or a search, whose runs must be alike: the precision is settled, and open options are as `stored`."""
    began = {"precision": unrecorded_precision(device)} | dict(stored) if stored else {}
    open_options = {"optimizer", "close_mosaic", "patience"} & {name for name, value in options if value is None}
    kept = {name: began[name] for name in open_options if name in began}
    precision = began.get("precision", "auto") if options.precision == "auto" else options.precision
    return options.model_copy(update=kept | {"precision": resolve_precision(precision, device)})


def starting_model(
    options: RunSettings, hyp: Hyp, names: list[str], start: Checkpoint | None
) -> tuple[Model, Transfer]:
    """The architecture for these classes, with what fits of the starting weights. The rest is drawn at random."""
    architecture = start.architecture if start and not options.cfg else options.cfg
    model = Model(architecture, nc=len(names))
    if hyp.anchors and round(hyp.anchors) != model.head.na:
        model = Model(architecture, nc=len(names), anchors=round(hyp.anchors))
    model.names = names
    transfer = transfer_weights(model, start, keep_anchors=bool(options.cfg))
    if transfer.summary:
        say(transfer.summary)
    if transfer.warning:
        warn(transfer.warning)
    return model, transfer


def settle_anchors(model: Model, transfer: Transfer, sizes: np.ndarray, hyp: Hyp, seed: int) -> str:
    """Keep the anchors, or refit them to the objects' `sizes`. Says what was done."""
    is_trained = bool(output_parameters(model) - transfer.new_parameters)
    enough = recipe_class(hyp).trained_coverage if is_trained else GOOD_COVERAGE
    return adapt_anchors(model.head, sizes, hyp.anchor_t, seed, enough)


def freeze_layers(model: Model, freeze: list[int]) -> None:
    """One number is a count of layers from the first; several name the layers."""
    layers = set(freeze if len(freeze) > 1 else range(min(sum(freeze), len(model.model))))
    head = len(model.model) - 1
    if max(layers, default=0) >= head:
        raise UserError(f"--freeze takes layers 0 to {head - 1}. Layer {head} is the head, which has to learn")
    for layer in layers:
        model.model[layer].requires_grad_(False)


def fitting_imgsz(imgsz: int, model: Model) -> int:
    stride = int(model.stride.max())
    fitting = max(round_up(imgsz, stride), 2 * stride)
    if fitting != imgsz:
        warn(f"--imgsz {imgsz} becomes {fitting}: this model needs two or more whole cells of {stride} pixels")
    return fitting


def choose_batch_size(options: RunSettings, model: Model, ranks: Ranks, precision: str, images: int) -> int:
    """The batch over all ranks."""
    if options.batch_size != AUTOMATIC_BATCH:
        return options.batch_size
    if ranks.device.type == "cuda":
        side = options.imgsz * (1.5 if options.multi_scale else 1)
        fitting = largest_batch(model, side, DTYPES[precision], torch.cuda.mem_get_info(ranks.device)[0])
    else:
        fitting = CPU_BATCH
    batch_size = ranks.world * max(min(fitting, MAX_AUTOMATIC_BATCH, images // ranks.world), 1)
    say(f"Batch size: {batch_size}")
    return batch_size


def largest_batch(model: Model, side: float, precision: torch.dtype, free_bytes: int) -> int:
    """From what autograd keeps for one small image, which grows with the area. Nothing has to run out of memory."""
    kept: dict[int, int] = {}
    own = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}

    def count(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in own:
            kept[storage.data_ptr()] = storage.nbytes() // tensor.element_size()
        return tensor

    probe = 4 * int(model.stride.max())
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        model.eval()(torch.zeros(1, 3, probe, probe), lazy=True)
    image_bytes = sum(kept.values()) * precision.itemsize * (side / probe) ** 2
    weight_bytes = 5 * 4 * sum(map(torch.numel, model.parameters()))  # weights, gradients, two moments, average
    return int((free_bytes - weight_bytes) * GPU_MEMORY_SHARE / image_bytes)
