"""Everything that learning changes, and one epoch of it."""

from collections.abc import Collection, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from models.yolo import Model
from utils.checkpoints.format import as_stored
from utils.console import progress
from utils.devices import memory_format
from utils.errors import UserError
from utils.loading.batches import Batch
from utils.loss import ComputeLoss
from utils.training.ema import ModelEMA
from utils.training.history import EpochSummary, History
from utils.training.precision import DTYPES, autocast
from utils.training.ranks import Ranks
from utils.training.recipe import Recipe

MAX_GRADIENT_NORM = 10
GPU_READBACK_STEPS = 25  # reading the losses makes the host wait for the device
MAX_BAD_STEPS = 5  # in a row; float16 may overflow now and then, and its scaler skips those updates


class Diverged(UserError):  # noqa: N818
    """The loss or the weights are no longer finite."""

    history: History  # the epochs before it


class Learner:
    """`precision` is a key of `DTYPES`. `new_parameters` names those that the starting weights did not fill."""

    def __init__(
        self, model: Model, recipe: Recipe, ranks: Ranks, precision: str, new_parameters: Collection[str] = ()
    ) -> None:
        self.recipe, self.ranks, self.precision, self.new_parameters = recipe, ranks, precision, sorted(new_parameters)
        options, device = recipe.options, ranks.device
        self.model = model.to(device).to(memory_format=memory_format(device))
        model.head.to(memory_format=torch.contiguous_format)  # as its gradients are, or DDP warns of their strides
        self.loss = ComputeLoss(model)
        self.optimizer = recipe.build_optimizer(model, new_parameters, DTYPES[precision])
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
        self.average = ModelEMA(model, recipe.ema_decay)
        if options.sync_bn and ranks.world > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(model)  # the new modules share the tensors that the EMA follows
        if options.compile:
            model.compile()
        self.network: nn.Module = model
        if ranks.world > 1:
            self.network = DistributedDataParallel(model, [device] if device.type == "cuda" else None)
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def begin_epoch(self) -> None:
        self.model.train()
        for layer in self.model.model:
            if {parameter.requires_grad for parameter in layer.parameters()} == {False}:
                layer.eval()  # a frozen layer keeps its batch-norm statistics too
        self.loss.train()

    def backward(self, batch: Batch, *, last_of_update: bool) -> Tensor:
        """Add this batch's gradients. Returns, still on the device: box, obj and cls loss, IoU sum, matches."""
        device = self.ranks.device
        images = batch.images.to(device, non_blocking=True).permute(0, 3, 1, 2)
        images = images.to(DTYPES[self.precision], memory_format=memory_format(device)).div_(255)
        unshared = isinstance(self.network, DistributedDataParallel) and not last_of_update
        with self.network.no_sync() if unshared else nullcontext():  # type: ignore[operator]
            with autocast(device, self.precision):
                levels = self.network(images, lazy=True)
            total, parts = self.loss(levels, batch.targets)
            self.scaler.scale(total * self.ranks.world).backward()  # DDP averages what one process would sum
        return torch.cat([parts, self.loss.matched_iou])

    def update(self) -> None:
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.average.update()

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()} | {"updates": self.average.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            if state[name]:  # a scaler's state is empty on a device that needs none
                part.load_state_dict(state[name])
        self.average.updates = state["updates"]
        # Fused optimizers read their state in the order of the parameter's memory, which another device may change.
        for parameter, tensors in self.optimizer.state.items():
            for name, tensor in tensors.items():
                if tensor.ndim == 4:
                    tensors[name] = torch.empty_like(parameter).copy_(tensor)

    def _parts(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "average": self.average.model,
            "optimizer": self.optimizer,
            "scaler": self.scaler,
            "loss": self.loss,
        }


def train_epoch(learner: Learner, batches: Iterable[Batch], epoch: int) -> EpochSummary:
    ranks, recipe, steps = learner.ranks, learner.recipe, learner.recipe.steps_per_epoch
    readback_steps = 1 if ranks.device.type == "cpu" else GPU_READBACK_STEPS
    tally, accumulated = _Tally(epoch, recipe.rate_keys), 0
    learner.begin_epoch()
    with progress(batches, f"Epoch {epoch + 1}/{recipe.options.epochs}", total=steps) as bar:
        for step, batch in enumerate(bar):
            accumulated += 1
            # The epoch's last batch always updates, so that a checkpoint has no gradients in flight.
            updates = accumulated >= recipe.apply(learner.optimizer, epoch, step) or step + 1 == steps
            tally.add(learner.backward(batch, last_of_update=updates), batch.files)
            if updates:
                learner.update()
                accumulated = 0
            if (step + 1) % readback_steps == 0 or step + 1 == steps:
                tally.read_back()
                box, obj, cls, iou = _means(tally.sums)
                bar.set_postfix_str(f"box {box:.4f}, obj {obj:.4f}, cls {cls:.4f}, IoU {iou:.3f}", refresh=False)

    # Each rank has batch-norm statistics of its own samples, and unlike processors round Muon's products differently.
    # All validate and go on with the first rank's tensors.
    ranks.copy_from_first([*learner.model.state_dict().values(), *learner.average.model.state_dict().values()])
    if not all(as_stored(tensor).isfinite().all() for tensor in learner.average.model.state_dict().values()):
        raise tally.divergence()
    *losses, iou = _means(ranks.all_reduce(tally.sums))
    return EpochSummary(losses, iou, [group["lr"] for group in learner.optimizer.param_groups[:3]])


class _Tally:
    """Adds up the steps' losses, and notices when they stay non-finite."""

    def __init__(self, epoch: int, rate_keys: str) -> None:
        self.epoch, self.rate_keys = epoch, rate_keys
        self.sums = torch.zeros(6, dtype=torch.float64)  # box, obj, cls, IoU, matches, steps
        self._unread: list[tuple[Tensor, list[str]]] = []
        self._bad_steps = 0
        self._suspects: list[str] = []  # the files of the first bad batch in a row, or else of the latest

    def add(self, values: Tensor, files: list[str]) -> None:
        self._unread.append((values, files))

    def read_back(self) -> None:
        values, batches = zip(*self._unread, strict=True)
        self._unread.clear()
        for row, files in zip(torch.stack(values).cpu(), batches, strict=True):
            if not self._bad_steps:
                self._suspects = files
            if row.isfinite().all():
                self.sums += torch.cat([row, torch.ones(1)])
                self._bad_steps = 0
            else:
                self._bad_steps += 1
            if self._bad_steps == MAX_BAD_STEPS:
                raise self.divergence()

    def divergence(self) -> Diverged:
        return Diverged(
            f"Training diverged in epoch {self.epoch + 1}: the loss or the weights are not finite. Checkpoints of "
            f"earlier epochs are kept. Try to lower the hyp's {self.rate_keys}. It began at the batch of:\n  "
            + "\n  ".join(self._suspects)
        )


def _means(sums: Tensor) -> list[float]:
    """Box, obj and cls loss a step, and IoU a match."""
    return (sums[:4] / sums[[5, 5, 5, 4]].clamp(min=1)).tolist()
