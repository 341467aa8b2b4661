"""CUDA graphs for a training step. A GPU runs a small network faster than Python can start its thousands of kernels.

A graph records the kernels once, with the addresses of their tensors, and replays them in one call. So gradients stay
allocated between updates, and each graph is recorded only after its work has run once in the ordinary way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from models.catalog import BLOCKS
from models.hooks import has_hooks
from models.yolo import Model


def can_record(model: Model) -> bool:
    """A replay skips all Python code, so only blocks that are known to have no side effects qualify."""
    blocks = {row.block for row in model.rows[:-1]}
    return (
        not model.yaml["registered_blocks"]
        and all(BLOCKS[name].builtin for name in blocks)
        and not any(map(has_hooks, model.modules()))
    )


class Replayed:
    """`work`, which takes nothing and changes tensors in place."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work, self._has_run = work, False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if not self._has_run:
            self._has_run = True
            return self._work()
        self._graph = self._graph or _record(self._work)[0]
        self._graph.replay()


class ReplayedFeatures:
    """`model.features`, forward and backward, for batches of one `shape`. Others run in the ordinary way."""

    def __init__(self, model: Model, shape: tuple[int, ...]) -> None:
        self._model, self._shape, self._has_run = model, shape, False
        self._graphs: _Graphs | None = None

    def __call__(self, images: Tensor) -> list[Tensor]:
        fits = images.shape == self._shape
        if not (fits and self._has_run):
            self._has_run |= fits
            return self._model.features(images)
        self._graphs = self._graphs or _Graphs(self._model, images)
        return list(_Replay.apply(images.requires_grad_(), self._graphs))  # or autograd would not call its backward


class _Graphs:
    def __init__(self, model: Model, images: Tensor) -> None:
        self.images = images.clone()
        self.forward, features = _record(lambda: model.features(self.images))
        self.features = [level.detach() for level in features]
        self.gradients = [torch.zeros_like(level) for level in features]
        learning = [pair for pair in zip(features, self.gradients, strict=True) if pair[0].requires_grad]
        with torch.autocast("cuda", enabled=False):
            self.backward, _ = _record(lambda: torch.autograd.backward(*zip(*learning, strict=True)), self.forward)


class _Replay(torch.autograd.Function):
    """The backward graph adds to the parameters' gradients by itself."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, graphs: _Graphs) -> tuple[Tensor, ...]:
        ctx.graphs = graphs
        graphs.images.copy_(images)
        graphs.forward.replay()
        return tuple(level.detach() for level in graphs.features)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        torch._foreach_copy_(ctx.graphs.gradients, gradients)
        ctx.graphs.backward.replay()
        return None, None


def _record(work: Callable[[], Any], after: torch.cuda.CUDAGraph | None = None) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Nothing runs yet. A graph that always follows another one shares its memory."""
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as the one that pins batches, may go on calling CUDA.
    with torch.cuda.graph(graph, after.pool() if after else None, capture_error_mode="thread_local"):
        return graph, work()
