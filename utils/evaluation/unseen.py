"""Keeping a held-out score fair where the split is no longer the one that the weights were trained with."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from utils.checkpoints.loading import load_checkpoint
from utils.console import say
from utils.datasets.split import Dataset
from utils.errors import UserError
from utils.files import user_path
from utils.inference.exported import is_exported


def without_trained_images(dataset: Dataset, name: str, weights: Sequence[str]) -> Dataset:
    """Another share, or another machine's record of the split, can put training images into the split `name`."""
    split = dataset.splits[name]
    unseen = np.ones(len(split), bool)
    for file in weights:
        if not is_exported(user_path(file)) and (trained := load_checkpoint(file).trained_images) is not None:
            unseen &= ~np.isin(np.asarray(split.content_keys), trained.flatten().long().numpy())
    if not unseen.any():
        raise UserError(
            f"The weights were trained on every image of '{name}'. Use the shares that they were trained with"
        )
    if not unseen.all():
        say(f"  images left out, as the weights were trained on them: {(~unseen).sum():,}")
    return replace(dataset, splits={name: split.select(np.flatnonzero(unseen).tolist())})
