"""Muon against an SVD, and against torch's own optimizers."""

import copy

import pytest
import torch
from torch import nn

from utils.training.muon import Muon, orthogonalize


@pytest.mark.parametrize("shape", [(8, 72), (72, 8), (1, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalizing_keeps_the_singular_vectors_and_evens_out_the_values(shape, dtype):
    matrices = (
        torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)) * torch.tensor([1e-4, 1, 1e4])[:, None, None]
    )
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    in_their_basis = left.mT @ orthogonalize(matrices, dtype).float() @ right.mT
    values = in_their_basis.diagonal(dim1=1, dim2=2)
    assert 0.65 < values.min() <= values.max() < 1.25
    assert (in_their_basis - values.diag_embed()).abs().max() < 0.08


@pytest.mark.parametrize("rank", [1, 8, 64])
def test_the_short_way_for_wide_matrices_equals_the_long_one_in_float64(rank):
    """A low rank is the hard case: the steps magnify what rounding adds in the other directions."""
    torch.manual_seed(0)
    matrices = torch.randn(2, 64, rank) @ torch.randn(2, rank, 576)
    expected = orthogonalize(matrices.double(), torch.float64)
    assert (orthogonalize(matrices) - expected).norm() < 1e-3 * expected.norm()


def test_a_gradient_of_zero_moves_nothing():
    assert not orthogonalize(torch.zeros(1, 4, 9)).any()


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_steps_are_those_of_torchs_muon_and_adam(layout):
    torch.manual_seed(0)
    layers = nn.ModuleList([nn.Conv2d(4, 8, 3), nn.Conv2d(4, 8, 3), nn.Conv2d(4, 32, 1)]).to(memory_format=layout)
    start = copy.deepcopy(layers)
    kernels, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    groups = [{"params": kernels, "muon": True, "lr": 0.01}, {"params": biases, "muon": False, "lr": 0.02}]
    ours = Muon(groups, torch.float32)

    matrices, vectors = (
        [nn.Parameter(p.detach().clone().flatten(min(p.ndim - 1, 1))) for p in part] for part in (kernels, biases)
    )
    theirs = (
        torch.optim.Muon(matrices, 0.01, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(vectors, 0.02, (0.9, 0.99)),
    )
    for _ in range(3):
        for one, other in zip(kernels + biases, matrices + vectors, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.reshape(other.shape).clone()
        for optimizer in ours, *theirs:
            optimizer.step()

    torch.testing.assert_close(biases, vectors)
    for kernel, matrix, before in zip(kernels, matrices, start, strict=True):
        moved = matrix - before.weight.flatten(1)
        assert (kernel.flatten(1) - matrix).norm() < 0.03 * moved.norm()  # torch orthogonalizes in bfloat16
