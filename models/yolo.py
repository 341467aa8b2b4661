"""The detection head, and the network that a model YAML describes."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from models.activations import model_activation
from models.architecture import Architecture
from models.common import Conv
from models.heads import Detect
from models.plan import IMAGE, Plan, blamed_on, make_plan
from utils.errors import UserError
from utils.yaml_file import find_yaml, read_yaml

MAX_PARAMETERS = 1_000_000_000  # yolov5-p7 has 144 million
MAX_PADDING = 16  # cells by which a layer's output may exceed the image's side over its stride


class Model(nn.Module):
    """A detector, from a YAML file, a bundled file's name, or such a file's values.

    `nc` and `anchors` replace the YAML's. With `weights`, a whole state dict, nothing is initialised at random.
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
        if not isinstance(cfg, Mapping):
            path = find_yaml(cfg, "models")
            cfg, source = read_yaml(path), str(path)
        replaced = {key: value for key, value in {"nc": nc, "anchors": anchors}.items() if value}
        architecture = Architecture.from_values({"ch": ch, **cfg, **replaced}, source)
        if architecture.ch != ch:
            raise UserError(f"{source}: ch is {architecture.ch}, but the images have {ch} channels")
        plan = make_plan(architecture, source)

        self.yaml = architecture.as_dict()
        self.names = [str(index) for index in range(architecture.nc)]
        self.hyp: Any = None  # set by the trainer, read by the loss
        self.sources = [*(layer.sources for layer in plan.layers), plan.levels]
        self.last_readers = {
            source: index
            for index, sources in enumerate(self.sources)
            for source in (sources if isinstance(sources, list) else [sources])
        }

        channels, strides = zip(*(plan.layers[level].output for level in plan.levels), strict=True)

        def head() -> Detect:
            detect = Detect(architecture.nc, architecture.anchors, channels)
            detect.set_strides(strides, architecture.anchors)
            return detect

        builders: list[Callable[[], nn.Module]] = [*(layer.build for layer in plan.layers), head]
        with model_activation(architecture.activation):
            with torch.device("meta"):  # shapes without memory
                self.model = nn.Sequential(*(build() for build in builders))
            if (count := sum(parameter.numel() for parameter in self.parameters())) > MAX_PARAMETERS:
                raise UserError(f"{source}: the model has {count:,} parameters; the limit is {MAX_PARAMETERS:,}")
            if weights is None:
                self.model = nn.Sequential(*(build() for build in builders))
                self.head.add_priors()
            else:
                self._adopt(weights, builders, source)
        self._check_wiring(plan, ch)

    @property
    def head(self) -> Detect:
        head = self.model[-1]
        assert isinstance(head, Detect)
        return head

    @property
    def stride(self) -> Tensor:
        return self.head.stride

    def forward(self, x: Tensor, lazy: bool = False) -> Any:
        """From (batch, 3, height, width) RGB in [0, 1], with sides that are multiples of the largest stride.

        In training, a list of (batch, anchors, height, width, 5 + nc) logits. In evaluation, the decoded
        (batch, boxes, 5 + nc) and that list. With `lazy`, in either mode, a list of `LazyLevel`.
        """
        outputs = {IMAGE: x}
        *layers, head = self.model
        for index, layer in enumerate(layers):
            outputs[index] = layer(self._inputs(index, outputs))
        features = self._inputs(len(layers), outputs)
        return head.levels(features) if lazy else head(features)

    def fuse(self) -> Self:
        """Fold batch norms into their convolutions, in place. The model is then for inference only."""
        for block in [module for module in self.modules() if isinstance(module, Conv)]:
            block.fuse()
        return self

    def _inputs(self, index: int, outputs: dict[int, Tensor]) -> Tensor | list[Tensor]:
        """What layer `index` reads. Outputs that no later layer reads are let go."""
        sources = self.sources[index]
        inputs = [outputs[source] for source in sources] if isinstance(sources, list) else outputs[sources]
        for source in [source for source in outputs if self.last_readers.get(source, index) <= index]:
            del outputs[source]
        return inputs

    def _adopt(self, weights: Mapping[str, Tensor], builders: Sequence[Callable[[], nn.Module]], source: str) -> None:
        """Give the layers, which have shapes only, copies of `weights`."""
        expected = self.state_dict()
        for key in [*expected, *weights]:
            wanted, found = (tuple(group[key].shape) if key in group else "none" for group in (expected, weights))
            if wanted != found:
                raise UserError(f"{source}: its weights do not fit its layers. {key} should be {wanted}, not {found}")
        with torch.random.fork_rng(devices=[]):
            for index, build in enumerate(builders):
                if _has_unsaved_tensors(self.model[index]):
                    self.model[index] = build()
        copies = {
            key: weights[key].detach().to("cpu", blank.dtype, copy=True, memory_format=torch.contiguous_format)
            for key, blank in expected.items()
        }
        self.load_state_dict(copies, assign=True)
        self.head.anchors_are_placeholders = False

    @torch.no_grad()
    def _check_wiring(self, plan: Plan, ch: int) -> None:
        """Run an image of two of the coarsest cells a side, so that a row that cannot work is named now."""
        side = 2 * int(max(layer.output.stride for layer in plan.layers))
        outputs = {IMAGE: torch.zeros(1, ch, side, side)}
        self.eval()
        for index, layer in enumerate(plan.layers):
            with blamed_on(layer.label):
                outputs[index] = self.model[index](self._inputs(index, outputs))
                _, channels, *size = outputs[index].shape
                cells, slack = int(side / layer.output.stride), 0 if index in plan.levels else MAX_PADDING
                if channels != layer.output.channels or not all(0 <= length - cells <= slack for length in size):
                    raise ValueError(
                        f"a {side} px image gives {channels} channels of {size[0]}x{size[1]} cells, "
                        f"where its arguments imply {layer.output.channels} of {cells}x{cells}"
                    )
        self.train()


def _has_unsaved_tensors(layer: nn.Module) -> bool:
    """Whether `layer` holds a tensor that is not in its state dict, so that only its constructor can make it."""
    attributes = (value for module in layer.modules() for value in vars(module).values())
    unsaved_buffers = dict(layer.named_buffers()).keys() - layer.state_dict().keys()
    return bool(unsaved_buffers) or Tensor in map(type, attributes)
