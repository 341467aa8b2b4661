"""Matching a model's layers to a checkpoint's, when rows were inserted, removed or replaced."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from models.architecture import IMAGE, Row


@dataclass(frozen=True)
class Node:
    """A layer as alignment sees it."""

    row: Row
    inputs: list[int]
    readers: list[int]
    tensors: dict[str, Tensor]  # by their keys within the layer


def read_nodes(rows: list[Row], weights: Mapping[str, Tensor]) -> list[Node]:
    nodes = [Node(row, row.inputs(index), [], {}) for index, row in enumerate(rows)]
    by_number = {str(index): node for index, node in enumerate(nodes)}
    for index, node in enumerate(nodes):
        for source in set(node.inputs) - {IMAGE}:
            nodes[source].readers.append(index)
    for key, tensor in weights.items():
        number, _, name = key.removeprefix("model.").partition(".")
        if number in by_number:
            by_number[number].tensors[name] = tensor
    return nodes


def align_layers(new: list[Node], old: list[Node], *, by_shapes: bool) -> dict[int, int]:
    """The old layer for each new one that has one. Layers keep their order, as lines do in a diff.

    A first pass goes by block, arguments and shapes. A second also counts the neighbours that the first one paired.
    """
    similarity = [[_similarity(one, other, by_shapes) for other in old] for one in new]
    pairs = align(len(new), len(old), lambda i, j: similarity[i][j])
    return align(len(new), len(old), lambda i, j: similarity[i][j] + shared_neighbours(new[i], old[j], pairs) / 4)


def align(new: int, old: int, score: Callable[[int, int], float]) -> dict[int, int]:
    """The pairs of indices, rising on both sides, with the highest total score. Ties go to the earliest."""
    best = [[0.0] * (old + 1) for _ in range(new + 1)]  # best[i][j] is for the items from i and from j on
    for i in reversed(range(new)):
        for j in reversed(range(old)):
            best[i][j] = max(best[i + 1][j], best[i][j + 1], score(i, j) + best[i + 1][j + 1])
    pairs, i, j = {}, 0, 0
    while i < new and j < old:
        if (gain := score(i, j)) > 0 and gain + best[i + 1][j + 1] >= best[i][j] - 1e-9:
            pairs[i] = j
            i, j = i + 1, j + 1
        elif best[i + 1][j] >= best[i][j + 1]:
            i += 1
        else:
            j += 1
    return pairs


def shared_neighbours(new: Node, old: Node, pairs: Mapping[int, int]) -> int:
    """How many of the new layer's inputs and readers are paired with those of the old layer."""
    inputs = sum(source in old.inputs if source == IMAGE else pairs.get(source) in old.inputs for source in new.inputs)
    return inputs + sum(pairs.get(reader) in old.readers for reader in new.readers)


def kernels_that_fit(new: Mapping[str, Tensor], old: Mapping[str, Tensor]) -> list[bool]:
    """For each kernel that both have, whether its shapes agree. A layer without kernels is judged by all tensors."""
    kernels = [key for key, tensor in new.items() if tensor.ndim > 1] or [key for key in new if new[key].ndim]
    return [new[key].shape == old[key].shape for key in kernels if key in old]


def _similarity(new: Node, old: Node, by_shapes: bool) -> float:
    fits = kernels_that_fit(new.tensors, old.tensors) if by_shapes else []
    same_block = new.row.block == old.row.block
    shapes = sum(fits) / len(fits) if fits and (same_block or all(fits)) else 0
    same_row = same_block and (new.row.repeats, new.row.arguments) == (old.row.repeats, old.row.arguments)
    both_join = len(new.inputs) > 1 and len(old.inputs) > 1
    return 4 * shapes + (same_block or both_join) + same_row
