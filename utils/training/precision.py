"""`--precision`: the type in which the network's layers compute. Logits, the loss and validation stay in float32."""

import copy

import torch

from models.yolo import Model
from utils.console import warn
from utils.devices import memory_format
from utils.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_precision(precision: str, device: torch.device) -> str:
    """A key of `DTYPES`. `auto` is the fastest that the hardware offers."""
    if precision == "auto":
        return "bf16" if has_bfloat16(device) else "fp16" if device.type == "cuda" else "fp32"
    if precision == "bf16" and device.type == "cuda" and not has_bfloat16(device):
        raise UserError("--precision bf16 needs a GPU of the Ampere generation or later. Use fp16 or fp32")
    return precision


def unrecorded_precision(device: torch.device) -> str:
    """The option for a run, study or search that stores none: version 0.1 mixed precisions on CUDA only."""
    return "auto" if device.type == "cuda" else "fp32"


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return device.type == "cpu" and native and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def autocast(device: torch.device, precision: str) -> torch.autocast:
    mixed = precision != "fp32"
    return torch.autocast(device.type, DTYPES[precision] if mixed else None, enabled=mixed)


def working_precision(precision: str, model: Model, device: torch.device, imgsz: int) -> str:
    """`precision`, or fp32 where float16 gives NaN on a trial batch, as cuDNN does on GTX 16xx cards."""
    if precision != "fp16":
        return precision
    trial = copy.deepcopy(model).to(device).to(memory_format=memory_format(device)).train()
    images = torch.rand(2, 3, imgsz, imgsz, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), autocast(device, precision):
        levels = trial(images.to(device, memory_format=memory_format(device)), lazy=True)
    if all(level.objectness.isfinite().all() for level in levels):
        return precision
    warn("float16 gives NaN with this model on this device, so the run uses float32")
    return "fp32"
