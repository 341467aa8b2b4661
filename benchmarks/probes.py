"""Work that is timed inside its process, which prints the seconds of one item. The peer's Python runs this file too."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import yaml

SECONDS, WARM_UP_SECONDS = 2, 0.3
SIDE, EPOCHS = 640, 3

Call = Callable[[], int]  # returns how many items it has made


def our_samples(data: str, cache: str) -> Call:
    """With the default cache, the decoding that fills it is timed too."""
    from utils.command import tune_process

    tune_process()
    from utils.hyp import Hyp
    from utils.loading.augment import Augmenter
    from utils.loading.batches import Planner, make_batch
    from utils.options.train import TrainOptions
    from utils.training.data import TrainingData

    loaded = TrainingData.load(TrainOptions.from_keywords({"data": data, "cache": cache or None, "workers": 1}))
    split = loaded.dataset.splits["train"]
    planner = Planner(split, SIDE, stride=32, batch_size=1, seed=0)
    cv2.setNumThreads(0)  # one worker has one core

    def epochs() -> int:
        augment = Augmenter(split, (loaded if cache else replace(loaded, _stores={})).images(SIDE), Hyp())
        return sum(len(make_batch(augment, plan).files) for epoch in range(EPOCHS) for plan in planner.plan(epoch))

    return epochs


def peer_samples(data: str, cache: str) -> Call:
    from yolov5.utils.dataloaders import LoadImagesAndLabels

    hyp = yaml.safe_load((Path(__file__).parents[1] / "hyp/hyp.scratch-low.yaml").read_bytes())
    folder = yaml.safe_load(Path(data).read_bytes())["train"]
    samples = LoadImagesAndLabels(folder, SIDE, augment=True, hyp=hyp, cache_images=cache == "ram" and cache)
    cv2.setNumThreads(0)
    return lambda: sum(bool(samples[index]) for _ in range(EPOCHS) for index in range(len(samples)))


def our_api(weights: str, image: str, device: str) -> Call:
    from utils.detection.api import load

    model = load(weights, device=device)
    return lambda: len([rows.tolist() for rows in model(image).xyxy])


def peer_api(weights: str, image: str, device: str) -> Call:
    from yolov5 import load

    model = load(weights, device=device)
    return lambda: len([rows.tolist() for rows in model(image).xyxy])


def seconds_an_item(call: Call, at_least: float) -> float:
    start, items = time.perf_counter(), 0
    while (took := time.perf_counter() - start) < at_least:
        items += call()
    return took / items


def main(arguments: Sequence[str]) -> int:
    is_peer = arguments[0] == "--peer"
    name, *values = arguments[is_peer:]
    probes: dict[str, Sequence[Callable[..., Call]]] = {
        "samples": (our_samples, peer_samples),
        "api": (our_api, peer_api),
    }
    call = probes[name][is_peer](*values)
    seconds_an_item(call, WARM_UP_SECONDS)
    print(seconds_an_item(call, SECONDS))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
