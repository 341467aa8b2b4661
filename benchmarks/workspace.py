"""The inputs of the benchmarks, each made on first use in a scratch folder. The peer rewrites what it is given."""

import itertools
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from utils.boxes import xyxy2xywh
from utils.console import silence
from utils.datasets.scan import load_dataset
from utils.yaml_file import write_yaml

LARGE_IMAGES, LARGE_SIZE = 8, (4000, 3000)
VIDEO_SIZE, VIDEO_SCENES, SCENE_FRAMES = (1280, 720), 10, 30


@dataclass(frozen=True)
class Workspace:
    folder: Path
    data_name: str
    other_data_name: str
    weights_name: str
    device: str

    @cached_property
    def weights(self) -> Path:
        from utils.checkpoints.loading import find_weights

        return Path(shutil.copy(find_weights(self.weights_name), self.folder))

    @cached_property
    def data(self) -> Path:
        return copy_dataset(self.data_name, self.folder / "data")

    @cached_property
    def other_data(self) -> Path:
        return copy_dataset(self.other_data_name, self.folder / "other")

    @cached_property
    def large_data(self) -> Path:
        """The first images, enlarged to 12 megapixels, with a sensor's noise so that they compress as photos do."""
        description = copy_dataset(self.data_name, self.folder / "large", LARGE_IMAGES)
        rng = np.random.default_rng(0)
        for file in description.parent.glob("images/train/*"):
            image = cv2.resize(_read(file), LARGE_SIZE, interpolation=cv2.INTER_CUBIC)
            cv2.imwrite(str(file), cv2.add(image, rng.integers(0, 8, (*LARGE_SIZE[::-1], 3), np.uint8)))
        return description

    @property
    def images(self) -> Path:
        return self.data.parent / "images/val"

    @cached_property
    def video(self) -> Path:
        """Slow pans over the first images."""
        path = self.folder / "video.mp4"
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, VIDEO_SIZE)
        for file in sorted(self.images.iterdir())[:VIDEO_SCENES]:
            scene = cv2.resize(_read(file), VIDEO_SIZE)
            for frame in range(SCENE_FRAMES):
                writer.write(np.roll(scene, 2 * frame, axis=1))
        writer.release()
        return path


def copy_dataset(data: str, folder: Path, limit: int | None = None) -> Path:
    """The train and val splits with YOLO labels, whatever their source's format. Returns the description."""
    with silence():
        dataset = load_dataset(data, ["train", "val"])
    for name, split in dataset.splits.items():
        for kind in "images", "labels":
            (folder / kind / name).mkdir(parents=True)
        for index, file in itertools.islice(enumerate(split.files), limit):
            shutil.copyfile(file, folder / f"images/{name}/{index:06}{Path(file).suffix}")
            rows = split.objects(index)
            labels = np.column_stack([split.classes[rows], xyxy2xywh(split.boxes[rows])])
            np.savetxt(folder / f"labels/{name}/{index:06}.txt", labels, "%d %.6f %.6f %.6f %.6f")
    splits = {name: str(folder / "images" / name) for name in dataset.splits}
    write_yaml(folder / "data.yaml", splits | {"nc": len(dataset.names), "names": dataset.names})
    return folder / "data.yaml"


def _read(file: Path) -> np.ndarray:
    image = cv2.imread(str(file))
    assert image is not None
    return image
