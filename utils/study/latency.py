"""How long each network takes for one image."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np
import torch
from pydantic import BaseModel, PositiveFloat

from utils.console import progress
from utils.inference.runtime import NetworkRuntime
from utils.study.networks import Network
from utils.wording import counted

WARM_UP_CALLS = 5
ROUNDS = 30


class Latencies(BaseModel):
    """Figures of one sitting. Those of two cannot be compared, so a new network has all measured again."""

    device: str
    seconds: dict[str, PositiveFloat]  # by the network's identity


def measure_latencies(networks: Sequence[Network], device: torch.device) -> Latencies:
    """Of the network as detect.py runs it, in float32 on one square image. NMS depends on the scene and is left out."""
    calls: dict[str, Callable[[], object]] = {}
    for identity, network in {network.identity: network for network in networks}.items():
        image = np.random.default_rng(0).integers(0, 256, (1, network.imgsz, network.imgsz, 3), np.uint8)
        # No cell passes a confidence of 1. Looking for one waits for the device.
        calls[identity] = partial(NetworkRuntime(network.model, device).candidates, image, 1.0)
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"the CPU with {counted(torch.get_num_threads(), 'thread')}" if device.type == "cpu" else str(device)
    return Latencies(device=name, seconds=median_seconds(calls))


def median_seconds(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The calls take turns, so a machine that warms up or gets busy slows them all alike."""
    for call in calls.values():
        for _ in range(WARM_UP_CALLS):
            call()
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in progress(range(ROUNDS), "Measuring latency"):
        for name, call in calls.items():
            call()  # brings its weights back into the caches, as in a stream of images
            start = perf_counter()
            call()
            seconds[name].append(perf_counter() - start)
    return {name: median(times) for name, times in seconds.items()}
