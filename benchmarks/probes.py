"""Work that is timed inside its process, which prints the seconds of one call. The peer's Python runs this file too."""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import yaml

SECONDS = 4
WARM_UP_CALLS = 5
SIDE = 640

Call = Callable[[], object]


def our_samples(data: str, cache: str) -> Call:
    from utils.datasets.augment import Augmenter
    from utils.datasets.batches import Planner, make_batch
    from utils.datasets.scan import load_dataset
    from utils.datasets.store import ImageStore
    from utils.hyp import Hyp

    split = load_dataset(data, ["train"]).splits["train"]
    store = ImageStore(split, SIDE)
    store.keep("ram" if cache == "ram" else "none", workers=1)
    augment, planner = Augmenter(split, store, Hyp()), Planner(split, SIDE, stride=32, batch_size=1, seed=0)
    plans = (plan for epoch in itertools.count() for plan in planner.plan(epoch))
    cv2.setNumThreads(0)  # one worker has one core
    return lambda: make_batch(augment, next(plans))


def peer_samples(data: str, cache: str) -> Call:
    from yolov5.utils.dataloaders import LoadImagesAndLabels

    hyp = yaml.safe_load((Path(__file__).parents[1] / "hyp/hyp.scratch-low.yaml").read_bytes())
    folder = yaml.safe_load(Path(data).read_bytes())["train"]
    samples = LoadImagesAndLabels(folder, SIDE, augment=True, hyp=hyp, cache_images=cache == "ram" and cache)
    indices = itertools.cycle(range(len(samples)))
    cv2.setNumThreads(0)
    return lambda: samples[next(indices)]


def our_api(weights: str, image: str, device: str) -> Call:
    from utils.inference.api import load

    model = load(weights, device=device)
    return lambda: model(image).xyxy[0].tolist()


def peer_api(weights: str, image: str, device: str) -> Call:
    from yolov5 import load

    model = load(weights, device=device)
    return lambda: model(image).xyxy[0].tolist()


def mean_seconds(call: Call) -> float:
    for _ in range(WARM_UP_CALLS):
        call()
    times: list[float] = []
    while sum(times) < SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.fmean(times)


def main(arguments: Sequence[str]) -> int:
    is_peer = arguments[0] == "--peer"
    name, *values = arguments[is_peer:]
    probes: dict[str, Sequence[Callable[..., Call]]] = {
        "samples": (our_samples, peer_samples),
        "api": (our_api, peer_api),
    }
    print(mean_seconds(probes[name][is_peer](*values)))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
