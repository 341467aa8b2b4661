"""`--visualize`: what each layer of the network makes of an image."""

from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from utils.detection.detections import fresh_file
from utils.errors import UserError
from utils.inference.runtime import NetworkRuntime, Runtime
from utils.media.images import write_image
from utils.reports.feature_maps import draw_feature_maps


class FeatureRecorder:
    """Keeps every layer's output for the next image that `runtime` sees."""

    def __init__(self, runtime: Runtime) -> None:
        if not isinstance(runtime, NetworkRuntime):
            raise UserError("--visualize needs one .pt file as --weights")
        self._features: dict[str, np.ndarray] = {}
        for index, layer in enumerate(runtime.network.model[:-1]):
            layer.register_forward_hook(partial(self._record, f"stage{index}_{type(layer).__name__}_features"))

    def _record(self, name: str, layer: nn.Module, inputs: object, output: object) -> None:
        # A library's backbone gives several maps, which later rows pick. The later passes of --augment are left out.
        if isinstance(output, Tensor) and name not in self._features:
            self._features[name] = output[0].float().cpu().numpy().copy()

    def save(self, folder: Path) -> None:
        """Write a picture of each layer's first channels and an array of all, and be ready for the next image."""
        for name, features in self._features.items():
            write_image(fresh_file(folder / f"{name}.png"), draw_feature_maps(features))
            np.save(fresh_file(folder / f"{name}.npy"), features)
        self._features.clear()
