"""`python -m benchmarks.plain PROGRAM ARGUMENTS` runs our own PROGRAM without its fast paths.

This is the baseline where there is no peer: the default allocator and thread settings, contiguous tensors, no
bfloat16, the whole head, whole JPEGs decoded for every sample, and all of a mosaic's canvas.
"""

import sys
from importlib import import_module
from unittest.mock import patch


def turn_off_fast_paths() -> None:
    import torch

    from models.heads import Head
    from models.yolo import Model

    run_model = Model.forward

    replacements = {
        "torch.channels_last": torch.contiguous_format,
        "models.yolo.Model.forward": lambda model, x, lazy=False: run_model(model, x.contiguous(), lazy),
        "models.heads.Detect.levels": Head.levels,
        "utils.inference.fused.HAS_KERNEL": False,
        "models.common.with_dense_gradient": lambda x: x,
        "utils.training.precision.has_bfloat16": lambda device: False,
        "utils.inference.predictor.CPU_BATCH_PIXELS": sys.maxsize,
        "utils.media.images._REDUCTIONS": {},
        "utils.loading.augment.visible_window": lambda warp, canvas, output: (0, 0, canvas[1], canvas[0]),
        "utils.training.data.AUTOMATIC_CACHE_BYTES": 0,
        "utils.loading.store.ImageStore.gains_from_scratch": lambda *_: False,
        "utils.command.tune_process": lambda: None,
    }
    for name, replacement in replacements.items():
        patch(name, replacement).start()  # fails where the name no longer exists


if __name__ == "__main__":
    turn_off_fast_paths()
    sys.exit(import_module(sys.argv[1]).main(sys.argv[2:]))
