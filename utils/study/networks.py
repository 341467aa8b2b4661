"""Each arm's network before any training: whether it builds, what it costs, and how much of it is pretrained."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from models.flops import count_flops
from models.yolo import Model
from utils.checkpoints.loading import load_checkpoint
from utils.console import silence, warn
from utils.errors import UserError
from utils.hyp import Hyp
from utils.options.train import RunSettings
from utils.study.arms import Arm
from utils.study.conditions import architecture_digest
from utils.study.probes import Probe, probe_model
from utils.training.setup import fitting_imgsz, freeze_layers, starting_model


@dataclass(frozen=True, eq=False)
class Network:
    """Arms that differ only in their training share one."""

    model: Model
    imgsz: int
    pretrained_share: float
    pretraining_hyp: dict[str, object] | None  # of the starting weights; None from scratch

    @cached_property
    def identity(self) -> str:
        """Equal for networks that do the same work."""
        shapes = [tuple(tensor.shape) for tensor in self.model.state_dict().values()]
        layout = {key: self.model.yaml[key] for key in ("backbone", "head", "activation", "module_settings")}
        return architecture_digest(layout | {"shapes": shapes, "imgsz": self.imgsz})[:16]

    @cached_property
    def probe(self) -> Probe:
        return probe_model(self.model)

    @cached_property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    @cached_property
    def flops(self) -> int:
        return sum(count_flops(self.model, self.imgsz))


def build_networks(arms: Sequence[Arm], names: list[str]) -> list[Network]:
    """One for each arm. They are built before the study gets a folder, so a refused study leaves none."""
    built: dict[str, Network] = {}
    networks = []
    for arm in arms:
        options = arm.options.model_copy(update={"cfg": arm.edited or arm.options.cfg})  # Model takes either
        key = ascii([options.weights, options.cfg, options.imgsz, arm.hyp.anchors])
        try:
            if key not in built:
                built[key] = build_network(options, arm.hyp, names, arm.label)
            freeze_layers(built[key].model, options.freeze)  # refuses layers that the model lacks
            built[key].model.requires_grad_()
        except UserError as error:
            raise UserError(f"{arm.request.source}: {error}") from None
        networks.append(built[key])
    return networks


def build_network(options: RunSettings, hyp: Hyp, names: list[str], label: str) -> Network:
    start = load_checkpoint(options.weights) if options.weights else None
    with torch.random.fork_rng([]), silence():
        model, transfer = starting_model(options, hyp, names, start)
    if transfer.warning:
        warn(f"{label}: {transfer.warning}")
    return Network(model, fitting_imgsz(options.imgsz, model), transfer.share, (start.hyp or {}) if start else None)
