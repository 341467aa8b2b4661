"""From one part of a split to its images, each paired with its labels."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from utils.datasets.coco import CocoFile
from utils.datasets.description import Description, SplitPart
from utils.datasets.faults import Faults
from utils.datasets.image_sets import ImageSet, find_images, not_one_image
from utils.datasets.label_files import default_label_folder, pair_by_convention, pair_with_folder
from utils.datasets.locations import Locator
from utils.datasets.regions import ClassNames, Item, Labels, PartContents
from utils.datasets.voc import read_voc_labels
from utils.datasets.yolo import CLASS_LIST, check_class_list, read_yolo_labels
from utils.errors import UserError
from utils.media.listing import absolute, common_folder, name_of, without_suffix

UNREAD = "label files not read, as their image also has a YOLO file"


class PartReader:
    """Lists files and parses COCO JSON. It opens no image and no other label file."""

    def __init__(self, description: Description, locator: Locator, single_cls: bool) -> None:
        self.description, self.locator = description, locator
        self.open_coco = cache(CocoFile)
        self.classes = ClassNames(description.class_names(self.open_coco), single_cls)

    def __call__(self, part: SplitPart, faults: Faults) -> PartContents:
        images = find_images(part, self.locator, faults)
        contents = (self._with_coco if part.coco_file else self._with_files)(part, images, faults)
        contents.skipped = images.skipped
        return contents

    def paths(self, part: SplitPart) -> tuple[Path | None, ...]:
        """Equal for parts that name the same files in other words."""
        return tuple(self.locator.find(entry) if entry else None for entry in part)

    def _with_coco(self, part: SplitPart, images: ImageSet, faults: Faults) -> PartContents:
        coco = self.open_coco(self.locator.require(part.coco_file or ""))
        everywhere = images
        for other in self._sharing_annotations(part):  # one file may list the images of all splits
            everywhere = everywhere._replace(whole=everywhere.whole and bool(other and other.whole))
            if other:
                folder = common_folder(f"{absolute(one.folder)}{os.sep}" for one in (everywhere, other))
                everywhere = everywhere._replace(present=list({*everywhere.present, *other.present}), folder=folder)
        index, items = everywhere.by_path(), defaultdict(list)
        for position, (image_id, record) in enumerate(coco.images.items()):
            name, origin = str(record["file_name"]), f"{coco.path}:images[{position}]"
            matches = index.find_by_ending(name)
            if len(matches) == 1:
                items[matches[0]].append(Item(matches[0], image_id, origin, partial(coco.read, self.classes, image_id)))
            elif matches or everywhere.whole:
                faults.of_images.append(f"{origin}: {not_one_image(name, sorted(matches), everywhere.folder)}")
        return PartContents(
            items=[item for image in images.chosen for item in items.get(image, ())],
            orphans=coco.orphans,
            places=f"images in {images.folder}, labels in {coco.path}",
            no_labels=f"{coco.path} has no annotations for them",
            unlisted=[image for image in images.chosen if image not in items],
        )

    def _sharing_annotations(self, part: SplitPart) -> Iterator[ImageSet | None]:
        """The images in other places that have this part's annotations too. None stands for an absent place."""
        images, annotations, _ = self.paths(part)
        for other in self.description.parts():
            other_images, other_annotations, _ = self.paths(other)
            if other_annotations == annotations and other_images != images:
                found = None
                with suppress(UserError):
                    found = find_images(other, self.locator, Faults())
                yield found

    def _with_files(self, part: SplitPart, images: ImageSet, faults: Faults) -> PartContents:
        first = Path(images.chosen[0])
        if not part.annotations:
            pairing, folder = pair_by_convention(images), default_label_folder(first.parent)
        elif (folder := self.locator.require(part.annotations)).is_dir():
            pairing = pair_with_folder(images, folder)
        else:
            raise UserError(f"{folder}: 'annotations' is a COCO .json file, or a folder of VOC .xml or YOLO .txt files")

        faults.of_images += [pairing.faults[image] for image in images.chosen if image in pairing.faults]
        usable, read = (image for image in images.chosen if image not in pairing.faults), self._read_file
        items = [Item(image, _id(image), pairing.files.get(image, ""), read) for image in usable]
        labels = os.path.dirname(common_folder(item.origin for item in items if item.origin))  # noqa: PTH120
        contents = PartContents(
            items,
            orphans=[],
            places=f"images in {Path(images.folder)}, " + (f"labels in {labels}" if labels else "no label files"),
            no_labels=f"The labels of {first.name} were expected at {folder / first.stem}.txt and .xml. "
            "For another folder or a COCO file, set 'annotations'",
            notes={UNREAD: pairing.unread},
        )
        for file in pairing.orphans:
            if name_of(file).lower() != CLASS_LIST:
                contents.orphans.append(file)
            elif not self.classes.single_cls:
                contents.warnings += check_class_list(file, self.classes.names)
        return contents

    def _read_file(self, path: str, size: tuple[int, int]) -> Labels:
        if path[-4:].lower() == ".xml":
            return read_voc_labels(self.classes, path, size)
        return read_yolo_labels(self.classes, path, size, self.description.keypoint_fields)


def _id(image: str) -> int | str:
    stem = without_suffix(name_of(image))
    return int(stem) if stem.isascii() and stem.isdigit() and len(stem) < 19 else stem  # 19 digits can pass an int64
