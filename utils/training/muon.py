"""Muon for convolution kernels (Jordan et al., 2024), scaled as in arXiv 2502.16982, and Adam for all else."""

import math
from collections import defaultdict
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

MOMENTUM = 0.9  # Muon's, and Adam's first beta
ADAM_BETA2 = 0.99
UPDATE_RMS = 0.2  # about that of Adam's updates, so that the two rates compare
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """(n, rows, columns) with the same singular vectors, and singular values moved to between about 0.7 and 1.2."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype).mT
    x = (matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    if dtype == torch.float32 and x.shape[2] >= 2 * x.shape[1]:
        return _product_of_steps(x @ x.mT) @ x
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _product_of_steps(gram: Tensor) -> Tensor:
    """The same steps as one (n, rows, rows) factor, from the Gram matrices alone.

    For a 3x3 kernel that is about a third of the work. It magnifies rounding errors, so 16 bits are too few for it.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    factors: list[Tensor] = []
    for _ in range(NEWTON_SCHULZ_STEPS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    return reduce(torch.matmul, reversed(factors))


class Muon:
    """Each group has `params` and `lr`. Those with `muon` hold kernels, and the others get Adam.

    Both rules are in one optimizer, so that float16's scaler skips a step for all parameters or none. This is no
    subclass of `torch.optim.Optimizer`, whose constructor takes over a second to import the compiler.
    """

    def __init__(self, param_groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        self.param_groups, self.dtype = param_groups, dtype
        self.state = {
            parameter: _new_state(parameter, group["muon"]) for group in param_groups for parameter in group["params"]
        }

    @torch.no_grad()
    def step(self) -> None:
        self._orthogonalize_gradients()
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if parameters and group["muon"]:
                torch._foreach_add_(parameters, [kernel.grad for kernel in parameters], alpha=-group["lr"])
            elif parameters:
                self._adam(parameters, group["lr"])

    def zero_grad(self) -> None:
        for parameter in self.state:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"state": list(self.state.values())}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for own, stored in zip(self.state.values(), saved["state"], strict=True):
            for name, tensor in own.items():
                tensor.copy_(stored[name])

    def _orthogonalize_gradients(self) -> None:
        """Turn each kernel's gradient into its update. Kernels of one shape go together, as (out, rest) matrices."""
        groups = [group for group in self.param_groups if group["muon"]]
        if not (kernels := [kernel for group in groups for kernel in group["params"] if kernel.grad is not None]):
            return
        gradients = [kernel.grad for kernel in kernels]
        momenta = [self.state[kernel]["momentum"] for kernel in kernels]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, MOMENTUM)  # Nesterov
        by_shape = defaultdict(list)
        for kernel in kernels:
            by_shape[kernel.shape].append(kernel)
        for alike in by_shape.values():
            views = [kernel.grad.permute(0, 2, 3, 1) for kernel in alike]  # in the order of channels-last memory
            stacked = torch.stack(views)
            updates = orthogonalize(matrices := stacked.flatten(2), self.dtype)
            stacked.copy_(updates.unflatten(2, stacked.shape[2:])).mul_(UPDATE_RMS * math.sqrt(max(matrices.shape[1:])))
            torch._foreach_copy_(views, stacked.unbind())

    def _adam(self, parameters: list[Any], lr: float) -> None:
        momenta, squares, steps = (
            [self.state[parameter][name] for parameter in parameters] for name in ("momentum", "square", "step")
        )
        gradients = [parameter.grad for parameter in parameters]
        settings: dict[str, Any] = {"beta1": MOMENTUM, "beta2": ADAM_BETA2, "eps": 1e-8, "weight_decay": 0}
        adam(
            parameters,
            gradients,
            momenta,
            squares,
            [],
            steps,
            lr=lr,
            fused=True,
            amsgrad=False,
            maximize=False,
            **settings,
        )


def _new_state(parameter: Tensor, is_muon: bool) -> dict[str, Tensor]:
    state = {"momentum": torch.zeros_like(parameter)}
    if not is_muon:
        state |= {"square": torch.zeros_like(parameter), "step": torch.zeros((), device=parameter.device)}
    return state
