"""A run's folder: its settings, checkpoints, results and pictures."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from models.yolo import Model
from utils.boxes import box_scale, xywh2xyxy, xyxy2xywh
from utils.checkpoints.format import Checkpoint, as_stored, save_checkpoint
from utils.console import warn
from utils.datasets.split import Split
from utils.errors import UserError
from utils.evaluation.outputs import REPORTS
from utils.files import FileInUse, exclusively, remove_partial_files, replacing, when_free
from utils.hyp import Hyp
from utils.loading.batches import Batch
from utils.options.train import TrainOptions
from utils.reports.batches import draw_batch
from utils.reports.painter import Painter
from utils.reports.training_plots import plot_labels
from utils.tracking import TRACKING_FILES
from utils.yaml_file import write_yaml

DRAWN_BATCHES = 3
_RESULTS = "results.csv", "results.png", "metrics.json", "labels.jpg", "train_batch?.jpg"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def last(self) -> Path:
        return self.path / "weights" / "last.pt"

    @property
    def best(self) -> Path:
        return self.path / "weights" / "best.pt"

    @property
    def superseded(self) -> Path:
        """Exists while the checkpoints are those of an earlier run in this folder."""
        return self.last.with_name(".superseded")

    @property
    def options(self) -> Path:
        return self.path / "opt.yaml"

    @property
    def hyp(self) -> Path:
        return self.path / "hyp.yaml"

    @property
    def results(self) -> Path:
        return self.path / "results.csv"

    @contextmanager
    def occupied(self) -> Iterator[None]:
        with exclusively(self.path):
            self.last.parent.mkdir(exist_ok=True)
            for folder in self.path, self.last.parent:
                remove_partial_files(folder)
            yield

    def clear_results(self) -> None:
        """An earlier run's weights stay until new ones replace them: this run may have started from them."""
        if self._checkpoints():
            self.superseded.touch()
        for pattern in *_RESULTS, *REPORTS, *TRACKING_FILES:
            for file in self.path.glob(pattern):
                with optional_file():
                    when_free(file, file.unlink)

    def save_checkpoints(self, checkpoints: Mapping[Path, Checkpoint], *, is_final: bool) -> list[Path]:
        """Save in this order, and return what was saved. The first save deletes an earlier run's checkpoints.

        A file that another program holds ends the call, as the next epoch tries again. After the final epoch, its
        checkpoint goes beside it.
        """
        saved = []
        for path, checkpoint in checkpoints.items():
            try:
                save_checkpoint(checkpoint, path)
                saved.append(path)
            except FileInUse as error:
                if not is_final:
                    warn(f"{error}. It will be saved after the next epoch")
                    break
                save_checkpoint(checkpoint, beside := path.with_stem(f"{path.stem}-new"))
                warn(f"{error}, so it is out of date. Replace it with {beside}")
        if saved and self.superseded.exists():
            with optional_file():
                for file in self._checkpoints() - {*saved}:
                    when_free(file, file.unlink)
            if self.last in saved or not self.last.exists():
                self.superseded.unlink()
        return saved

    def _checkpoints(self) -> set[Path]:
        return {file for file in self.last.parent.iterdir() if re.fullmatch(r"(best|last|epoch\d+)\.pt", file.name)}

    def save_settings(self, options: TrainOptions, hyp: Hyp) -> None:
        for path, values in (self.hyp, hyp.as_dict()), (self.options, options.as_dict()):
            with replacing(path) as partial:
                write_yaml(partial, values)

    def draw_labels(self, painter: Painter, split: Split, names: list[str]) -> None:
        boxes = xyxy2xywh(split.boxes[split.ordinary])
        painter.draw(plot_labels, split.classes[split.ordinary], boxes, names, self.path / "labels.jpg")

    def draw_batches(
        self, painter: Painter, batches: Iterable[Batch], names: list[str], first_step: int
    ) -> Iterator[Batch]:
        """Pass `batches` on, drawing those that are among the run's first."""
        for step, batch in enumerate(batches, first_step):
            if step < DRAWN_BATCHES:
                images, targets = batch.images.numpy(), batch.targets.numpy()
                rows = np.column_stack([xywh2xyxy(targets[:, 2:]) * box_scale(images.shape[1:3]), targets[:, 1]])
                boxes = [rows[targets[:, 0] == image] for image in range(len(images))]
                painter.draw(draw_batch, images, boxes, batch.files, names, self.path / f"train_batch{step}.jpg")
            yield batch


@contextmanager
def optional_file() -> Iterator[None]:
    """For writing a table or a picture, which is never worth ending a run."""
    try:
        yield
    except (OSError, UserError) as error:
        warn(f"a report could not be written: {error}")


def ema_checkpoint(average: Model, hyp: Hyp, options: TrainOptions, train: Split) -> Checkpoint:
    """What best.pt holds, and what is validated."""
    weights = {key: as_stored(tensor).to("cpu", copy=True).contiguous() for key, tensor in average.state_dict().items()}
    checkpoint = Checkpoint(average.yaml, list(average.names), weights, hyp.as_dict(), options.without_paths())
    checkpoint.pixel_scale = train.pixel_scale
    if train.content_keys is not None:
        checkpoint.trained_images = torch.from_numpy(np.union1d(train.content_keys, train.inherited_keys))
    return checkpoint
