"""`--folds K`: dividing train and val into K parts, each of which is held out in turn."""

from dataclasses import replace

import numpy as np

from utils.datasets.near_copies import copy_groups, read_thumbnails
from utils.datasets.split import Dataset, Split
from utils.errors import UserError


def pooled(dataset: Dataset) -> Dataset:
    """With each image of train and val once in train."""
    train, val = dataset.splits["train"], dataset.splits["val"]
    pool = train.joined(val.select(val.indices_without(set(train.files))))
    return replace(dataset, splits=dataset.splits | {"train": replace(pool, overlaps_train=False)}, whole_train=None)


def fold_dataset(pool: Dataset, is_held_out: np.ndarray) -> Dataset:
    images = pool.splits["train"]
    sides = {"train": ~is_held_out, "val": is_held_out}
    splits = {name: images.select(np.flatnonzero(side).tolist()) for name, side in sides.items()}
    return replace(pool, splits=pool.splits | splits)


def assign_folds(images: Split, count: int) -> np.ndarray:
    """(images,) each one's fold. Near-copies stay together, and each class is spread as evenly as that allows."""
    firsts = copy_groups(read_thumbnails(images, range(len(images))), images.files).firsts
    _, group_of, sizes = np.unique(firsts, return_inverse=True, return_counts=True)
    classes, owners = images.classes[images.ordinary], group_of[images.image_of_row[images.ordinary]]
    totals = np.bincount(classes)
    classes_of = np.split(classes[owners.argsort(kind="stable")], np.bincount(owners, minlength=len(sizes)).cumsum())
    rarity = np.full(len(sizes), len(classes) + 1)  # the label count of each group's rarest class
    np.minimum.at(rarity, owners, totals[classes])

    # Rare classes and large groups go first, each to the fold that holds the smallest shares of what it brings.
    class_shares, image_shares, fold_of = np.zeros((count, len(totals))), np.zeros(count), np.empty(len(sizes), int)
    for group in np.lexsort((np.random.RandomState(0).permutation(len(sizes)), -sizes, rarity)):
        own, labels = np.unique(classes_of[group], return_counts=True)
        shares, image_share = labels / totals[own], sizes[group] / len(images)
        fold_of[group] = fold = (class_shares[:, own] @ shares + image_shares * image_share).argmin()
        class_shares[fold, own] += shares
        image_shares[fold] += image_share
    if not class_shares.any(1).all():
        raise UserError(f"There are too few different labelled images for {count} folds. Lower --folds")
    return fold_of[group_of]
