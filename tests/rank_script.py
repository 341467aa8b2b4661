"""Started by torchrun for test_distributed.py: trains in several ways, and leaves each rank's record."""

import json
import os
import sys
from pathlib import Path

import torch

from utils.loading.store import ImageStore
from utils.options.train import TrainOptions
from utils.training import loop, workflow


def record_training(options, stop_after=None, coarse_rank=None):
    """The files seen, the first update's gradients, the final weights, and the files of decoded images.

    The `coarse_rank` rounds Muon's updates otherwise, as another kind of processor would.
    """
    record = {"files": [], "caches": []}
    backward, update, map_file = loop.Learner.backward, loop.Learner.update, ImageStore._map

    def recording_map(self, file):
        status = os.stat(file if isinstance(file, Path) else file.fileno())  # noqa: PTH116
        record["caches"].append((status.st_dev, status.st_ino, status.st_size))
        map_file(self, file)

    def recording_backward(self, batch, **settings):
        record["files"] += batch.files
        return backward(self, batch, **settings)

    def recording_update(self):
        record.setdefault("gradients", [p.grad.clone() for p in self.model.parameters() if p.requires_grad])
        if self.ranks.rank == coarse_rank:
            self.optimizer.dtype = torch.bfloat16
        update(self)
        record["final"] = self.model.state_dict(), self.average.model.state_dict()  # these follow later changes
        record["weights"] = [parameter.detach().clone() for parameter in self.model.parameters()]

    def stop(finished):
        if finished == stop_after:
            raise StopIteration

    loop.Learner.backward, loop.Learner.update, ImageStore._map = recording_backward, recording_update, recording_map
    try:
        record["metrics"] = workflow.train(TrainOptions.from_keywords(options), on_epoch=stop).last.as_dict()
    except StopIteration:
        pass
    finally:
        loop.Learner.backward, loop.Learner.update, ImageStore._map = backward, update, map_file
    return record


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    folder = Path(sys.argv[1])
    jobs = json.loads((folder / "jobs.json").read_text())
    records = {}
    for name, job in jobs.items():
        records[name] = record_training(*job)
        torch.distributed.barrier()
    torch.save(records, folder / f"rank{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
