"""What the Python API returns, under the names that YOLOv5's users know."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from utils.console import say
from utils.detection.detections import CENTRE_COLUMNS, CORNER_COLUMNS, SCORE_COLUMNS, Detections, fresh_file
from utils.errors import UserError
from utils.files import new_run_folder, user_path
from utils.media.images import write_image


class Names(list[str]):
    """Class names. Scripts for YOLOv5's later releases treat them as a dict by class number, which works too."""

    def __init__(self, names: Iterable[str] | Mapping[int, str] = ()) -> None:
        super().__init__([names[key] for key in sorted(names)] if isinstance(names, Mapping) else names)

    def keys(self) -> range:
        return range(len(self))

    def values(self) -> list[str]:
        return list(self)

    def items(self) -> list[tuple[int, str]]:
        return list(enumerate(self))

    def get(self, index: int, default: str | None = None) -> str | None:
        return self[int(index)] if index in self.keys() else default


class Results:
    """The detections of some images. Each list has an item for each image, and each tensor is (n, 6) on the CPU:
    a box, the confidence and the class, with the most confident first.
    """

    def __init__(
        self,
        found: list[Detections],
        files: list[str],
        names: Sequence[str],
        sources: list[Path],
        *,
        times: tuple[float, ...],
        shape: tuple[int, ...],
    ) -> None:
        self._found, self._sources = found, sources
        self.files, self.names, self.n = files, names, len(found)
        self.imgs = self.ims = [one.image for one in found]  # RGB; drawn on once `render` is called
        self.t = times  # milliseconds an image: preparation, inference and NMS
        self.s = shape  # images, channels, and the largest height and width that the network saw

    @cached_property
    def xyxy(self) -> list[Tensor]:
        """Corners in pixels."""
        return self._tensors()

    @cached_property
    def xywh(self) -> list[Tensor]:
        """Centres and sizes in pixels."""
        return self._tensors(centred=True)

    @cached_property
    def xyxyn(self) -> list[Tensor]:
        """Corners in shares of the image's sides."""
        return self._tensors(normalised=True)

    @cached_property
    def xywhn(self) -> list[Tensor]:
        """Centres and sizes in shares of the image's sides, as in label files."""
        return self._tensors(centred=True, normalised=True)

    @property
    def pred(self) -> list[Tensor]:
        return self.xyxy

    def pandas(self) -> SimpleNamespace:
        """`xyxy`, `xywh`, `xyxyn` and `xywhn` as lists of DataFrames, each with a column of class names."""
        from utils.reports.data_frames import detection_frame

        layouts = {"xyxy": CORNER_COLUMNS, "xyxyn": CORNER_COLUMNS, "xywh": CENTRE_COLUMNS, "xywhn": CENTRE_COLUMNS}
        frames = {
            name: [detection_frame(rows.numpy(), columns + SCORE_COLUMNS, self.names) for rows in getattr(self, name)]
            for name, columns in layouts.items()
        }
        return SimpleNamespace(**frames)

    def render(self, labels: bool = True) -> list[np.ndarray]:
        """Draw on `imgs`, and return them. So a contiguous, writable RGB array that was passed in is drawn on."""
        self._found = [replace(one, image=one.image.copy()) for one in self._found]  # crops stay undrawn
        for index, one in enumerate(self._found):
            if self.imgs[index].flags.writeable:
                self.imgs[index][...] = one.picture(labels=labels)
            else:
                self.imgs[index] = one.picture(labels=labels)
        return self.imgs

    def show(self, labels: bool = True) -> None:
        """Show each drawn image in a window, until that is closed."""
        from utils.reports.viewer import Viewer

        for file, one in zip(self.files, self._found, strict=True):
            with Viewer() as viewer:
                viewer.show(file, file, one.picture(labels=labels))
                viewer.wait()

    def save(self, save_dir: str | Path | None = None, labels: bool = True, exist_ok: bool | None = None) -> Path:
        """Write the drawn images as `files`, by default in a new runs/detect/exp. Returns the folder."""
        folder = _folder(save_dir, exist_ok)
        sources = {path.resolve() for path in self._sources}
        for file in self.files:
            if (folder / file).resolve() in sources:
                raise UserError(f"Saving would replace the source {folder / file}. Choose another save_dir")
        for file, one in zip(self.files, self._found, strict=True):
            write_image(fresh_file(folder / file), one.picture(labels=labels))
        say(f"Pictures are in {folder}")
        return folder

    def crop(
        self, save: bool = True, save_dir: str | Path | None = None, exist_ok: bool | None = None
    ) -> list[dict[str, Any]]:
        """Each detection's `box`, `conf`, `cls`, `label` and RGB pixels `im`. `save` writes them to crops/CLASS/."""
        if save:
            folder = _folder(save_dir, exist_ok) / "crops"
            for file, one in zip(self.files, self._found, strict=True):
                one.save_crops(folder, Path(file).stem)
            say(f"Crops are in {folder}")
        return [
            {"box": row[:4], "conf": row[4], "cls": row[5], "label": f"{self.names[index]} {row[4]:.2f}", "im": pixels}
            for rows, one in zip(self._tensors(), self._found, strict=True)
            for row, index, pixels in zip(rows, one.classes, one.crops(), strict=True)
        ]

    def tolist(self) -> list["Results"]:
        """The results of each image alone."""
        return [
            Results([one], [file], self.names, self._sources, times=self.t, shape=self.s)
            for file, one in zip(self.files, self._found, strict=True)
        ]

    def print(self) -> None:
        say(str(self))

    def __len__(self) -> int:
        return len(self._found)

    def __repr__(self) -> str:
        return "\n".join(f"{file}: {one.summary()}" for file, one in zip(self.files, self._found, strict=True))

    def _tensors(self, **layout: bool) -> list[Tensor]:
        return [torch.from_numpy(one.table(**layout)) for one in self._found]


def _folder(save_dir: str | Path | None, exist_ok: bool | None) -> Path:
    """Unless `exist_ok` says otherwise, a named folder is reused, and the default one is numbered."""
    if save_dir is not None and exist_ok is not False:
        return user_path(save_dir)
    folder = user_path(save_dir or "runs/detect/exp")
    return new_run_folder(folder.parent, folder.name, bool(exist_ok))
