"""What a user should know about a dataset: one line a split for every run, and the full text of `--check`."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from utils.datasets.near_copies import near_copies, read_thumbnails
from utils.datasets.overlap import checksums_of, common_images
from utils.datasets.split import Dataset, Split
from utils.media.listing import Skipped
from utils.reports.tables import text_table
from utils.wording import counted, listed

SIZE_BOUNDS = (32**2, 96**2)  # COCO's, between small, medium and large, in square pixels
EXAMPLES = 5


def summarise_split(name: str, split: Split, places: Sequence[str], skipped: Skipped) -> str:
    counts = [counted(len(split), "image"), counted(int(split.ordinary.sum()), "label")]
    extras = {"background": _backgrounds(split), "crowd region": split.crowd, "difficult object": split.difficult}
    counts += [counted(int(flags.sum()), noun) for noun, flags in extras.items() if flags.any()]
    notes = split.notes | {
        "labels without an image": len(split.orphans),
        "images left out, as the annotations do not list them": len(split.unlisted),
    }
    lines = [f"{phrase}: {count:,}" for phrase, count in notes.items() if count]
    if skipped:
        lines.append(f"skipped: {skipped}")
    if split.overlaps_train:
        lines.append("also used for training")
    return "\n".join([f"{name}: {', '.join(counts)}", listed(places), *map("  {}".format, lines)])


def describe_pixel_scale(pixel_scale: float) -> str:
    return f"Images of more than 8 bits are scaled from 0 to {pixel_scale:,.0f}"


def describe_dataset(dataset: Dataset) -> str:
    """Counts by class and size, backgrounds, orphans both ways, and images that are in two splits."""
    tables = [f"\nDataset {dataset.description}", _split_table(dataset), _class_table(dataset)]
    splits = dataset.splits.items()
    findings = [
        *_findings("Classes without a label", {name: _absent(split, dataset.names) for name, split in splits}),
        *_findings("Images without a label file (backgrounds)", {name: split.unlabelled for name, split in splits}),
        *_findings("Labels without an image", {name: split.orphans for name, split in splits}),
    ]
    if any(split.unlisted for _, split in splits):
        findings += _findings("Images without a COCO entry (left out)", {name: s.unlisted for name, s in splits})
    for name, split in splits:
        if name != "train" and "train" in dataset.splits:
            effect = f", so {name} will score too high" if split.overlaps_train else ", left out of train"
            findings.append(_finding(f"Images in both train and {name}", _pairs(dataset.overlap.get(name, {})), effect))
    findings += _near_copy_findings(dataset)
    if {"val", "test"} <= dataset.splits.keys():
        copies = common_images(*(checksums_of(dataset.splits[name].files) for name in ("val", "test")))
        findings.append(_finding("Images in both val and test", _pairs(copies)))
    return "\n\n".join([*tables, "\n".join(findings)])


def _near_copy_findings(dataset: Dataset) -> list[str]:
    """The images of val and test that train has resized, re-encoded or mirrored."""
    scored = {name: split for name, split in dataset.splits.items() if name != "train" and not split.overlaps_train}
    if not scored or "train" not in dataset.splits:
        return []
    train, findings = dataset.splits["train"], []
    trained = read_thumbnails(train, range(len(train)))
    for name, split in scored.items():
        pairs = near_copies(read_thumbnails(split, range(len(split))), trained).tolist()
        twins = {split.files[own]: train.files[other] for own, other in pairs}
        effect = f", so {name} may score too high. 'val: 0.2' keeps near-copies on one side"
        lines = [f"{file} looks like {twin}" for file, twin in sorted(twins.items())]
        findings.append(_finding(f"Images in {name} with a near-copy in train", lines, effect))
    return findings


def _findings(title: str, by_split: dict[str, list[str]]) -> list[str]:
    """What is the same for several splits is said once."""
    names = defaultdict(list)
    for name, lines in by_split.items():
        if lines:
            names[tuple(lines)].append(name)
    found = [_finding(f"{title} in {' and '.join(group)}", lines) for lines, group in names.items()]
    return found or [_finding(title, [])]


def _finding(title: str, lines: Sequence[str], effect: str = "") -> str:
    return f"{title}: {len(lines):,}{effect}\n{listed(lines, EXAMPLES)}" if lines else f"{title}: none"


def _absent(split: Split, names: list[str]) -> list[str]:
    present = set(split.classes[split.ordinary].tolist())
    return [name for index, name in enumerate(names) if index not in present]


def _pairs(copies: dict[str, str]) -> list[str]:
    return [file if file == twin else f"{twin} = {file}" for file, twin in copies.items()]


def _labels_by_image(split: Split) -> np.ndarray:
    return np.bincount(split.image_of_row[split.ordinary], minlength=len(split))


def _backgrounds(split: Split) -> np.ndarray:
    return np.diff(split.starts) == 0


def _by_size(split: Split, class_count: int) -> np.ndarray:
    """(classes, 3) counts of small, medium and large labels."""
    cells = split.classes * 3 + np.digitize(split.areas, SIZE_BOUNDS)
    return np.bincount(cells[split.ordinary], minlength=class_count * 3).reshape(-1, 3)


def _split_table(dataset: Dataset) -> str:
    header = ["Split", "Images", "Backgrounds", "Labels", "Small", "Medium", "Large", "Most/image", "Median image"]
    rows = []
    for name, split in dataset.splits.items():
        labels, sizes = _labels_by_image(split), _by_size(split, len(dataset.names)).sum(0)
        height, width = split.size(int(np.argsort(split.sizes.prod(1))[len(split) // 2]))
        counts = [len(split), _backgrounds(split).sum(), labels.sum(), *sizes, labels.max()]
        rows.append([name, *(f"{count:,}" for count in counts), f"{width}x{height}"])
    return f"{text_table(header, rows)}\nA label is small under 32x32 pixels of its image, and large from 96x96."


def _class_table(dataset: Dataset) -> str:
    by_split = [_by_size(split, len(dataset.names)) for split in dataset.splits.values()]
    counts = np.column_stack([*(sizes.sum(1) for sizes in by_split), by_split[0]])
    rows = [[name, *(f"{count:,}" for count in row)] for name, row in zip(dataset.names, counts, strict=True)]
    sizes = [f"{size} in {next(iter(dataset.splits))}" for size in ("Small", "Medium", "Large")]
    return text_table(["Class", *dataset.splits, *sizes], rows)
