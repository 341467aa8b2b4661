"""From options to a hyp, a model and a batch size that are ready to train."""

import torch
from torch import Tensor

from models.yolo import Model
from utils.boxes import round_up
from utils.checkpoints.loading import load_checkpoint
from utils.checkpoints.transfer import transfer_weights
from utils.console import say, warn
from utils.errors import UserError
from utils.hyp import Hyp, load_hyp
from utils.options.train import AUTOMATIC_BATCH, RunSettings
from utils.training.loop import compute_precision

CPU_BATCH = 16  # a CPU gains no speed from more
MAX_AUTOMATIC_BATCH = 256
GPU_MEMORY_SHARE = 0.6  # for activations; the rest is for their gradients, cuDNN's workspace and fragmentation


def resolve_hyp(options: RunSettings) -> Hyp:
    hyp = load_hyp(options.hyp, options.set)
    return hyp if options.label_smoothing is None else hyp.updated({"label_smoothing": options.label_smoothing})


def starting_model(options: RunSettings, hyp: Hyp, names: list[str]) -> Model:
    """The architecture for these classes, with what fits of the starting weights. The rest is drawn at random."""
    checkpoint = load_checkpoint(options.weights) if options.weights else None
    architecture = checkpoint.architecture if checkpoint and not options.cfg else options.cfg
    model = Model(architecture, nc=len(names), anchors=round(hyp.anchors) if hyp.anchors else None)
    model.names = names
    if checkpoint:
        say(transfer_weights(model, checkpoint, keep_anchors=bool(options.cfg or hyp.anchors)))
    return model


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


def scale_gains(hyp: Hyp, model: Model, imgsz: int) -> Hyp:
    """The gains in a hyp are for three levels, 80 classes and 640 pixels."""
    for_levels = 3 / model.head.nl
    return hyp.updated(
        {
            "box": hyp.box * for_levels,
            "cls": hyp.cls * for_levels * model.head.nc / 80,
            "obj": hyp.obj * for_levels * (imgsz / 640) ** 2,
        }
    )


def choose_batch_size(options: RunSettings, model: Model, device: torch.device, images: int, world: int) -> int:
    """The batch over all ranks."""
    if options.batch_size != AUTOMATIC_BATCH:
        return options.batch_size
    if device.type == "cuda":
        side = options.imgsz * (1.5 if options.multi_scale else 1)
        fitting = largest_batch(model, side, compute_precision(device), torch.cuda.mem_get_info(device)[0])
    else:
        fitting = CPU_BATCH
    batch_size = world * max(min(fitting, MAX_AUTOMATIC_BATCH, images // world), 1)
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
