"""The entry points that hubconf.py offers, with YOLOv5's keywords. `torch.hub.load` keeps `verbose` for itself."""

from collections.abc import Callable
from pathlib import Path

from models.yolo import Model
from utils.checkpoints.loading import build_model, load_checkpoint
from utils.checkpoints.transfer import transfer_weights
from utils.console import say, silence
from utils.detection.api import Detector, Device, Files, as_device, load
from utils.errors import UserError
from utils.inference.runtime import LoadedModel
from utils.plugins import load_plugins

STOCK_CHANNELS, STOCK_CLASSES = 3, 80


def custom(
    path: str | Path, autoshape: bool = True, _verbose: bool = True, device: Device = None, plugin: Files = ()
) -> Detector | Model:
    """A Detector from a checkpoint or an exported model. Without `autoshape`, the checkpoint's bare network."""
    load_plugins(plugin)
    if autoshape:
        return load(path, device=device, verbose=_verbose)
    with silence(not _verbose):
        return build_model(load_checkpoint(path)).to(as_device(device))


def stock(name: str) -> Callable[..., Detector | Model]:
    """The entry point for a stock architecture such as `yolov5n`."""

    def create(
        pretrained: bool = True,
        channels: int = STOCK_CHANNELS,
        classes: int = STOCK_CLASSES,
        autoshape: bool = True,
        _verbose: bool = True,
        device: Device = None,
        plugin: Files = (),
    ) -> Detector | Model:
        """A Detector, or without `autoshape` the bare network. `pretrained` takes the COCO weights that fit."""
        load_plugins(plugin)
        if pretrained and (channels, classes) == (STOCK_CHANNELS, STOCK_CLASSES):
            return custom(f"{name}.pt", autoshape, _verbose, device)
        if autoshape and channels != STOCK_CHANNELS:
            raise UserError(f"A detector reads RGB images. For {channels} channels, pass autoshape=False")
        model = Model(f"{name}.yaml", ch=channels, nc=classes)
        if pretrained:
            with silence(not _verbose):
                say(transfer_weights(model, load_checkpoint(f"{name}.pt"), keep_anchors=True).summary)
        return Detector([LoadedModel(model)], device) if autoshape else model.to(as_device(device))

    create.__name__ = create.__qualname__ = name
    return create
