"""YOLOv5 v6.1's training recipe: SGD or Adam, with settings that were made for 300 epochs of COCO."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from utils.training.recipe import Recipe, interpolate

NORMS, KERNELS, BIASES = 0, 1, 2  # v6.1's parameter groups, in the order of results.csv's x/lr columns
MIN_WARMUP_STEPS = 100


class V61Recipe(Recipe):
    default_optimizer, rate_keys, nominal_batch = "SGD", "lr0", 64
    default_patience = 100

    def describe(self) -> str:
        return f"{self.options.optimizer} with lr0 {self.hyp.lr0:g}"

    @property
    def warmup_steps(self) -> float:
        return max(round(self.hyp.warmup_epochs * self.steps_per_epoch), MIN_WARMUP_STEPS)

    def build_optimizer(self, model: nn.Module, new_parameters: Collection[str], dtype: torch.dtype) -> Any:
        groups: list[dict[str, Any]] = [{"params": []} for _ in (NORMS, KERNELS, BIASES)]
        for key, parameter in model.named_parameters():
            if parameter.requires_grad:
                group = BIASES if key.endswith("bias") else KERNELS if parameter.ndim > 1 else NORMS
                groups[group]["params"].append(parameter)
        if self.options.optimizer in ("Adam", "AdamW"):
            kind = {"Adam": torch.optim.Adam, "AdamW": torch.optim.AdamW}[self.options.optimizer]
            return kind(groups, self.hyp.lr0, (self.hyp.momentum, 0.999), weight_decay=0, fused=True)
        optimizer = torch.optim.SGD(groups, self.hyp.lr0, self.hyp.momentum, nesterov=True, fused=True)
        # Fused SGD fills its buffers in its first step. Where float16's scaler skips that, they would hold garbage.
        for parameter in (parameter for group in groups for parameter in group["params"]):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def apply(self, optimizer: Any, epoch: int, step: int) -> int:
        hyp, batch_size = self.hyp, self.options.batch_size
        warmup_fraction = min((epoch * self.steps_per_epoch + step) / self.warmup_steps, 1)
        rate = hyp.lr0 * interpolate(1, hyp.lrf, self._decayed(epoch / self.options.epochs))
        decay = hyp.weight_decay * batch_size * self.accumulation / self.nominal_batch
        for index, group in enumerate(optimizer.param_groups):
            group["lr"] = interpolate(hyp.warmup_bias_lr if index == BIASES else 0, rate, warmup_fraction)
            group["weight_decay"] = decay if index == KERNELS else 0
            if "momentum" in group:
                group["momentum"] = interpolate(hyp.warmup_momentum, hyp.momentum, warmup_fraction)
        return max(round(interpolate(1, self.nominal_batch / batch_size, warmup_fraction)), 1)

    def ema_decay(self, updates: int) -> float:
        return 0.9999 * (1 - math.exp(-updates / 2000))
