"""How many runs go side by side on each device.

One run cannot keep many cores busy, and a small model leaves a GPU waiting for its images.
"""

from collections import Counter
from collections.abc import Sequence

import psutil
import torch

from utils.study.folder import ArmFolder
from utils.study.networks import Network
from utils.training.precision import DTYPES, resolve_precision
from utils.training.setup import largest_batch

MOST_JOBS = {"cpu": 16, "cuda": 8, "mps": 1}
CORES_A_GPU_JOB = 2
PROCESS_BYTES = {"cpu": 10**9, "cuda": 3 * 10**9, "mps": 10**9}  # of the machine's memory, before any activations
CONTEXT_BYTES = 10**9  # of a GPU's memory, for each process that uses it


def count_jobs(
    devices: Sequence[torch.device],
    given: int | None,
    arms: Sequence[ArmFolder],
    networks: Sequence[Network],
    runs: int,
) -> Counter[torch.device]:
    """No more than `runs` in all. A device that is listed twice gets at least two."""
    listed = Counter(devices)
    limits = {
        device: times * given if given else max(times, _fitting_jobs(device, len(listed), arms, networks))
        for device, times in listed.items()
    }
    in_turn = [device for turn in range(max(limits.values())) for device, limit in limits.items() if turn < limit]
    return Counter(in_turn[:runs])


def _fitting_jobs(device: torch.device, devices: int, arms: Sequence[ArmFolder], networks: Sequence[Network]) -> int:
    cores, memory = torch.get_num_threads() // devices, psutil.virtual_memory().available // devices
    most = min(MOST_JOBS[device.type], memory // PROCESS_BYTES[device.type])
    if device.type == "cuda":
        most, free, own = min(most, cores // CORES_A_GPU_JOB), torch.cuda.mem_get_info(device)[0], CONTEXT_BYTES
    else:
        most, free, own = min(most, cores), memory, PROCESS_BYTES[device.type]

    jobs = most
    needs = {
        (network, arm.options.multi_scale, arm.options.precision, arm.options.batch_size)
        for arm, network in zip(arms, networks, strict=True)
    }
    for network, multi_scale, precision, batch_size in needs:
        side, dtype = network.imgsz * (1.5 if multi_scale else 1), DTYPES[resolve_precision(precision, device)]
        while jobs > 1 and largest_batch(network.model, side, dtype, free // jobs - own) < batch_size:
            jobs -= 1
    return jobs
