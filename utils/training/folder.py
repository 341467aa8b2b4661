"""A run's folder: its settings, checkpoints, results and pictures."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from models.yolo import Model
from utils.boxes import box_scale, xywh2xyxy, xyxy2xywh
from utils.checkpoints.format import Checkpoint, as_stored
from utils.datasets.split import Split
from utils.errors import require_extra
from utils.evaluation.outputs import PICTURES
from utils.files import exclusively, remove_partial_files, replacing
from utils.hyp import Hyp
from utils.loading.batches import Batch
from utils.options.train import TrainOptions
from utils.reports.batches import draw_batch
from utils.reports.painter import Painter
from utils.reports.training_plots import plot_labels
from utils.yaml_file import write_yaml

DRAWN_BATCHES = 3
PLACES = {"weights", "cfg", "data", "hyp", "project", "name"}  # options that tell of the user's disk
_RESULTS = "results.csv", "results.png", "metrics.json", "labels.jpg", "train_batch?.jpg", "events.out.tfevents.*"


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
        """Exists while last.pt is that of an earlier run in this folder."""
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
        if self.last.exists():
            self.superseded.touch()
        for pattern in *_RESULTS, *PICTURES:
            for file in self.path.glob(pattern):
                file.unlink()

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

    def open_tensorboard(self, first_epoch: int) -> Any:
        require_extra("tensorboard", "tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(str(self.path), purge_step=first_epoch)


def ema_checkpoint(average: Model, hyp: Hyp, options: TrainOptions) -> Checkpoint:
    """What best.pt holds, and what is validated: the average."""
    weights = {key: as_stored(tensor).to("cpu", copy=True).contiguous() for key, tensor in average.state_dict().items()}
    settings = {name: value for name, value in options.as_dict().items() if name not in PLACES}
    return Checkpoint(average.yaml, list(average.names), weights, hyp.as_dict(), settings)
