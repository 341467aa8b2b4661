"""Keeping a held-out score fair where the split is no longer the one that the weights were trained with."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from utils.checkpoints.loading import load_checkpoint
from utils.console import say
from utils.datasets.split import Dataset, Split
from utils.errors import UserError
from utils.files import user_path
from utils.inference.exported import is_exported


def without_trained_images(dataset: Dataset, weights: Sequence[str]) -> Dataset:
    """Another share, or another machine's record of the split, can put training images into val and test.

    Train keeps the list of those images, so that weights which start from these `weights` inherit it.
    """
    held_out = {name: split for name, split in dataset.splits.items() if split.content_keys is not None}
    if not held_out:
        return dataset
    lists = (load_checkpoint(file).trained_images for file in weights if not is_exported(user_path(file)))
    trained = np.concatenate([np.empty(0, np.int64), *(keys.long().ravel() for keys in lists if keys is not None)])
    changed = {
        name: replace(split, inherited_keys=trained) if name == "train" else _unseen(split, name, trained)
        for name, split in held_out.items()
    }
    return replace(dataset, splits=dataset.splits | changed)


def _unseen(split: Split, name: str, trained: np.ndarray) -> Split:
    seen = np.isin(np.asarray(split.content_keys), trained)
    if seen.all():
        raise UserError(
            f"The weights were trained on every image of '{name}'. Use the shares that they were trained with"
        )
    if seen.any():
        say(f"Images left out of {name}, as the weights were trained on them: {seen.sum():,}")
    return split.select(np.flatnonzero(~seen).tolist())
