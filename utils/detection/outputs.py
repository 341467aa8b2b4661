"""The files that detect.py writes in a run's folder."""

import csv
import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self, TextIO

import numpy as np

from utils.detection.detections import CORNER_COLUMNS, SCORE_COLUMNS, Detections, fresh_file, write_label_file
from utils.errors import UserError
from utils.media.images import write_image
from utils.media.names import without_number
from utils.media.sources import Source
from utils.media.video import Frame, VideoWriter
from utils.options.detect import DetectOptions
from utils.reports.tables import spreadsheet_text


def protect_sources(folder: Path, sources: Sequence[Source]) -> None:
    """Refuse a used folder whose files could be the sources themselves, through links too."""
    places = {(folder / source.name).parent for source in sources} | {folder, folder / "crops"}
    written = {place.resolve() for place in places}
    for source in sources:
        if isinstance(path := source.location, Path):
            holders = {*path.resolve().parents, *(path.parent.resolve() / path.name).parents}
            if written & holders:
                raise UserError(
                    f"The source {source.shown} lies in {folder}, where results could replace it. Choose another --name"
                )


class Outputs:
    """Takes frames in order. Leaving the `with` block, for any reason, leaves every file whole."""

    def __init__(self, folder: Path, sources: Sequence[Source], options: DetectOptions) -> None:
        self.folder, self.options = folder, options
        self._saves_labels = options.save_txt or options.save_conf
        self._videos: dict[Source, VideoWriter] = {}
        self._frames = 0
        self._remove_earlier_results(sources)
        with ExitStack() as stack:
            stack.callback(self._close_videos)
            self._csv = self._json = None
            if options.save_csv:
                self._csv = csv.writer(stack.enter_context(self._open("predictions.csv")))
                self._csv.writerow(("source", "frame", *CORNER_COLUMNS, *SCORE_COLUMNS))
            if options.save_json:
                self._json = stack.enter_context(self._open("predictions.json"))
                self._json.write("[")
                stack.callback(self._json.write, "\n]\n")
            self._cleanup = stack.pop_all()

    def picture(self, found: Detections) -> np.ndarray:
        options = self.options
        return found.picture(options.line_thickness, labels=not options.hide_labels, confidences=not options.hide_conf)

    def write(self, frame: Frame, found: Detections) -> None:
        if not self.options.nosave:
            self._write_picture(frame, self.picture(found))
        if self._saves_labels:
            path = self.folder / "labels" / f"{frame.stem}.txt"
            write_label_file(path, found.rows, frame.image.shape[:2], with_confidence=self.options.save_conf)
        if self.options.save_crop:
            found.save_crops(self.folder / "crops", frame.stem)
        if self._json:
            height, width = frame.image.shape[:2]
            entry = {"source": frame.source.shown, "frame": frame.number, "width": width, "height": height}
            text = json.dumps(entry | {"detections": found.records()}, ensure_ascii=False)
            self._json.write(f"{',' if self._frames else ''}\n{text}")
        if self._csv:
            blank = [""] * len(CORNER_COLUMNS + SCORE_COLUMNS)  # so that a frame without detections has a row too
            for values in [list(record.values()) for record in found.records()] or [blank]:
                cells = frame.source.shown, frame.number, *values
                self._csv.writerow(spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in cells)
        self._frames += 1

    def _write_picture(self, frame: Frame, picture: np.ndarray) -> None:
        source = frame.source
        if frame.number is None:
            write_image(fresh_file(self.folder / source.name), picture)
            return
        if source not in self._videos:
            if source.kind == "video":  # files come one after the other, and only streams side by side
                self._close_videos()
            self._videos[source] = VideoWriter(fresh_file(self.folder / source.name), frame, self.options.vid_stride)
        self._videos[source].write(picture, frame.number)

    def _remove_earlier_results(self, sources: Sequence[Source]) -> None:
        """A frame in which nothing is found this time must not keep the labels and crops of an earlier run."""
        stills = {source.stem for source in sources if source.kind == "image"}
        filmed = {source.stem for source in sources} - stills

        def is_ours(stem: str) -> bool:
            return stem in stills or (without_number(stem) != stem and without_number(stem) in filmed)

        labels, crops = self.folder / "labels", self.folder / "crops"
        if self._saves_labels:
            labels.mkdir(exist_ok=True)
            for file in list(labels.rglob("*.txt")):
                if is_ours(file.relative_to(labels).with_suffix("").as_posix()):
                    file.unlink()
        if self.options.save_crop:
            for file in list(crops.glob("*/**/*_*.jpg")):
                if is_ours(without_number("/".join(file.relative_to(crops).with_suffix("").parts[1:]))):
                    file.unlink()

    def _open(self, name: str) -> TextIO:
        return fresh_file(self.folder / name).open("w", encoding="utf-8", newline="")

    def _close_videos(self) -> None:
        with ExitStack() as stack:  # each is closed, even where another fails
            while self._videos:
                stack.callback(self._videos.popitem()[1].close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()
