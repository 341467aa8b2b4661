"""The network that a model YAML describes. `python models/yolo.py --cfg NAME.yaml` prints its layers."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from models.summary import main

    sys.exit(main())

import torch
from torch import Tensor, nn

from models.architecture import IMAGE, Architecture
from models.catalog import REGISTERED
from models.common import Conv
from models.edits import read_model_yaml, resolve_edits
from models.heads import Detect, Head
from models.layers import build_layers
from utils.errors import UserError

__all__ = ["Detect", "Model"]


class Model(nn.Module):
    """A detector, from a YAML file, a bundled file's name, or such a file's values.

    `nc` and `anchors` replace the YAML's. `weights` is a whole state dict, which takes the place of a random start.
    Errors name `source`.
    """

    def __init__(
        self,
        cfg: str | Path | Mapping[str, Any] = "yolov5s.yaml",
        ch: int = 3,
        nc: int | None = None,
        anchors: float | list[list[float]] | None = None,
        *,
        weights: Mapping[str, Tensor] | None = None,
        source: str = "the model's YAML",
    ) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[], enabled=weights is not None):
            values, source = (resolve_edits(cfg, source), source) if isinstance(cfg, Mapping) else read_model_yaml(cfg)
            replaced = {key: value for key, value in {"nc": nc, "anchors": anchors}.items() if value}
            architecture = Architecture.from_values({"ch": ch, **values, **replaced}, source)
            if architecture.ch != ch:
                raise UserError(f"{source}: ch is {architecture.ch}, but the images have {ch} channels")
            layers = build_layers(architecture, source)

        self.rows = rows = architecture.rows
        registered = {
            row.block for row, layer in zip(rows, layers, strict=True) if layer.block is REGISTERED.get(row.block)
        }
        settings = {path: entry for layer in layers for path, entry in layer.settings.items()}
        resolved = architecture.model_copy(
            update={"registered_blocks": sorted(registered), "module_settings": settings}
        )
        self.yaml = resolved.model_dump(mode="json")
        self.names = [str(index) for index in range(architecture.nc)]
        self.hyp: Any = None  # set by the trainer, read by the loss
        self.channels = [layer.channels for layer in layers]  # of each layer's output
        inputs = [row.inputs(index) for index, row in enumerate(rows)]
        self.sources: list[Any] = [
            earlier if isinstance(row.sources, list) or row is rows[-1] else earlier[0]
            for row, earlier in zip(rows, inputs, strict=True)
        ]
        self.last_readers = {source: index for index, earlier in enumerate(inputs) for source in earlier}

        if weights is None:
            self.model = nn.Sequential(*(layer.build() if layer.block.builtin else layer.module for layer in layers))
            self.head.add_priors()
        else:
            self.model = nn.Sequential(*(layer.module for layer in layers))
            self._load(weights, source)
        self.train()

    @property
    def head(self) -> Head:
        head = self.model[-1]
        assert isinstance(head, Head)
        return head

    @property
    def stride(self) -> Tensor:
        return self.head.stride

    def forward(self, x: Tensor, lazy: bool = False) -> Any:
        """From (batch, 3, height, width) RGB in [0, 1], with sides that are multiples of the largest stride.

        In training, a list of (batch, anchors, height, width, 5 + nc) logits. In evaluation, the decoded
        (batch, boxes, 5 + nc) and that list. With `lazy`, in either mode, a list of `Level`.
        """
        outputs = {IMAGE: x}
        *layers, _ = self.model
        for index, layer in enumerate(layers):
            outputs[index] = layer(self._inputs(index, outputs))
        features = self._inputs(len(layers), outputs)
        return self.head.levels(features) if lazy else self.head(features)

    def fuse(self) -> Self:
        """Fold batch norms into their convolutions, in place. The model is then for inference only."""
        for block in [module for module in self.modules() if isinstance(module, Conv)]:
            block.fuse()
        return self

    def _inputs(self, index: int, outputs: dict[int, Tensor]) -> Any:
        """What layer `index` reads. Outputs that no later layer reads are freed."""
        sources = self.sources[index]
        inputs = [outputs[source] for source in sources] if isinstance(sources, list) else outputs[sources]
        for source in [source for source in outputs if self.last_readers.get(source, index) <= index]:
            del outputs[source]
        return inputs

    def _load(self, weights: Mapping[str, Tensor], source: str) -> None:
        expected = self.state_dict()
        for key in [*expected, *weights]:
            wanted, found = (tuple(group[key].shape) if key in group else "none" for group in (expected, weights))
            if wanted != found:
                raise UserError(f"{source}: its weights do not fit its layers. {key} should be {wanted}, not {found}")
        self.load_state_dict(weights)
        self.head.anchors_are_placeholders = False
