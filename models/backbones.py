"""Backbones from timm and torchvision. Building one never downloads anything; `load_pretrained` does."""

import logging
import re

import torch
from torch import Tensor, nn

from models.common import Conv, Stride
from utils.errors import UserError, did_you_mean, require_extra

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# torchvision's families whose modules run one after the other, in the order in which they are defined.
_TORCHVISION_FAMILIES = ("convnext", "efficientnet", "mnasnet", "mobilenet", "regnet", "resne", "shufflenet", "wide_")


class Backbone(nn.Module):
    """An ImageNet classifier without its head, named `timm/MODEL` or `torchvision/MODEL`.

    It takes RGB in [0, 1], and returns its last feature map at each stride. `Feature` rows pick from them.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, c1: int, name: str, pretrained: bool = True) -> None:
        super().__init__()
        if c1 != 3:
            raise UserError("a Backbone reads the RGB image, so it must be the first row")
        self.name, self.pretrained = name, pretrained
        self.body, self.strides, mean, std = _create(name, download=False)
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("std", torch.tensor(std))

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        normalised = (images - self.mean.view(-1, 1, 1)) / self.std.view(-1, 1, 1)
        return dict(zip(self.strides, self.body(normalised.type_as(images)), strict=True))

    def load_pretrained(self) -> None:
        """Take the ImageNet weights from the library's cache, or download them to it."""
        try:
            with torch.random.fork_rng(devices=[]):
                body, *_ = _create(self.name, download=True)
        except Exception as error:  # each library and HTTP client has its own types
            raise UserError(
                f"Could not get the ImageNet weights of {self.name}: {str(error).partition(chr(10))[0]}\n"
                "Check the network. To train the backbone from scratch, add 'pretrained: false' to its edit"
            ) from None
        self.body.load_state_dict(body.state_dict())


class Feature(nn.Module):
    """A Backbone's feature map at `stride`, brought to `c2` channels by a 1x1 Conv."""

    def __init__(self, c1: dict[int, int], c2: int, stride: Stride) -> None:
        super().__init__()
        if stride not in c1:
            raise ValueError(f"the backbone has no feature map at stride {stride}. Its strides are {list(c1)}")
        self.stride, self.projection = stride, Conv(c1[stride], c2)

    def forward(self, features: dict[int, Tensor]) -> Tensor:
        return self.projection(features[self.stride])


class _Stages(nn.ModuleList):
    def forward(self, x: Tensor) -> list[Tensor]:
        return [x := stage(x) for stage in self]


_Parts = tuple[nn.Module, list[int], tuple[float, ...], tuple[float, ...]]  # body, its outputs' strides, mean, std


def _create(name: str, *, download: bool) -> _Parts:
    # timm would fetch a name such as `hf-hub:...`, so only the plain names in the libraries' own lists pass.
    parts = re.fullmatch(r"(timm|torchvision)/(\w+(?:\.[\w-]+)?)", str(name))
    if not parts:
        raise UserError(f"a backbone is named timm/MODEL or torchvision/MODEL, not {name!r:.80}")
    require_extra("backbones", parts[1])
    return (_from_timm if parts[1] == "timm" else _from_torchvision)(parts[2], download)


def _from_timm(name: str, download: bool) -> _Parts:
    import timm

    if not timm.is_model(name):
        raise UserError(f"timm has no model {name!r:.80}.{did_you_mean(name, timm.list_models())}")
    log = logging.getLogger("timm")
    level = log.level
    log.setLevel(logging.ERROR)  # it would warn that the classifier's weights are not used
    try:
        body = timm.create_model(name, pretrained=download, features_only=True, exportable=True)
    finally:
        log.setLevel(level)
    # timm hides activations inside its batch norms. Conversion to SyncBatchNorm would drop them, so we split them off.
    for path, norm in list(body.named_modules()):
        if isinstance(norm, timm.layers.BatchNormAct2d):
            plain = nn.BatchNorm2d(norm.num_features, norm.eps, norm.momentum)
            plain.load_state_dict(norm.state_dict(), strict=False)
            body.set_submodule(path, nn.Sequential(plain, norm.drop, norm.act))
    config, strides = body.pretrained_cfg, body.feature_info.reduction()  # type: ignore[union-attr, operator]
    return body, strides, config.get("mean", IMAGENET_MEAN), config.get("std", IMAGENET_STD)  # type: ignore[union-attr, operator]


def _from_torchvision(name: str, download: bool) -> _Parts:
    from torchvision import models

    valid = [known for known in models.list_models(models) if known.startswith(_TORCHVISION_FAMILIES)]
    if name not in valid:
        hint = did_you_mean(name, valid) or f" Valid: {', '.join(valid)}"
        raise UserError(f"torchvision has no backbone {name!r:.80}.{hint}")
    classifier = models.get_model(name, weights="DEFAULT" if download else None).eval()
    stages: dict[int, nn.Sequential] = {}
    x = torch.zeros(1, 3, 64, 64)
    for key, child in classifier.named_children():
        if key not in ("avgpool", "fc", "classifier"):
            for module in child if key in ("features", "layers", "trunk_output") else [child]:
                x = module(x).detach()
                stages.setdefault(64 // x.shape[-1], nn.Sequential()).append(module)
    preprocessing = models.get_model_weights(name).DEFAULT.transforms()
    return _Stages(stages.values()), list(stages), preprocessing.mean, preprocessing.std
