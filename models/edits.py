"""A model YAML that names a `base` and lists edits to it. We do the renumbering."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from models.architecture import IMAGE, MAX_BLOCKS, Architecture, Argument, Layout, Repeats, Row, Sources, label
from models.layers import build_layers
from utils.errors import UserError, explain
from utils.yaml_file import ROOT, find_yaml, read_yaml

SIZES = {"n": (0.33, 0.25), "s": (0.33, 0.5), "m": (0.67, 0.75), "l": (1.0, 1.0), "x": (1.33, 1.25)}  # depth, width
IMAGENET_STRIDE = 32  # where a classifier's feature maps end
MAX_BASES = 16

_Targets = int | str | list[int | str]  # the base's rows, by number or by module


class Edit(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    before: _Targets | None = None
    after: _Targets | None = None
    replace: _Targets | None = None
    remove: _Targets | None = None
    backbone: str | None = None
    pretrained: bool = True
    sources: Sources | None = Field(None, alias="from")
    repeats: Repeats | None = None
    module: str | None = None
    args: list[Argument] | None = None

    @model_validator(mode="after")
    def _one_action(self) -> Self:
        if [self.before, self.after, self.replace, self.remove, self.backbone].count(None) != 4:
            raise ValueError("it needs exactly one of before, after, replace, remove and backbone")
        if self.action in ("before", "after") and not self.module:
            raise ValueError("it needs the module to insert")
        if self.action == "replace" and [self.sources, self.repeats, self.module, self.args].count(None) == 4:
            raise ValueError("it changes nothing. Give a new module, args, repeats or from")
        allowed = {"remove": set(), "backbone": {"pretrained"}}.get(
            self.action, {"sources", "repeats", "module", "args"}
        )
        if self.model_fields_set - allowed - {self.action}:
            raise ValueError(f"it has a key that does not go with '{self.action}'")
        return self

    @property
    def action(self) -> str:
        return next(
            key for key in ("before", "after", "replace", "remove", "backbone") if getattr(self, key) is not None
        )

    def applied_to(self, row: Row) -> Row:
        """`row` with the parts that this edit gives."""
        given = self.sources, self.repeats, self.module, self.args
        return Row._make(old if new is None else new for old, new in zip(row, given, strict=True))


def read_model_yaml(name: str | Path, depth: int = 0) -> tuple[dict[str, Any], str]:
    """The resolved values of a file or a bundled name, and the name to use in errors.

    A bundled variant comes in every size: `yolov5n-p2.yaml` is `yolov5-p2.yaml` at size n.
    """
    sized = re.fullmatch(r"(yolov\d)([nsmlx])(-[\w-]+\.yaml)", str(name))
    if sized and not Path(name).is_file():
        for path in sorted((ROOT / "models").rglob(f"{sized[1]}*{sized[3]}")):
            if path.name != str(name):
                return resolve_edits(read_yaml(path) | _multiples(sized[2], str(name)), str(name), path), str(name)
    path = find_yaml(name, "models")
    return resolve_edits(read_yaml(path), str(path), path, depth), str(path)


def resolve_edits(values: Mapping[str, Any], source: str, file: Path | None = None, depth: int = 0) -> dict[str, Any]:
    """The plain model YAML that `values` describe. The files that they name are looked for beside `file` first."""

    def locate(name: Any) -> str | Path:
        beside = file and file.parent / str(name)
        return beside if beside and beside != file and beside.is_file() else str(name)

    if "base" not in values and "edits" not in values:
        return dict(values)
    if depth > MAX_BASES:
        raise UserError(f"{source}: its bases form a circle, or a chain of more than {MAX_BASES}")
    base = values.get("base", {})  # a file, or from Python a whole model's values
    resolved = dict(base) if isinstance(base, Mapping) else read_model_yaml(locate(base), depth + 1)[0]
    entries = []
    for entry in _as_list(values.get("edits") or []):
        if isinstance(entry, str):  # another file's edits and settings, without its base
            other = read_yaml(find_yaml(locate(entry), "models"))
            if "head" in other:
                raise UserError(f"{source}: {entry} is a whole model, so it can be the base but not an edit")
            entries += _as_list(other.get("edits") or [])
            resolved |= other
        else:
            entries.append(entry)
        if len(entries) > MAX_BLOCKS:
            raise UserError(f"{source}: a model may have at most {MAX_BLOCKS:,} edits")
    if unknown := values.keys() - {"base", "size", "edits", *Architecture.model_fields}:
        raise UserError(f"{source}: unknown key '{min(unknown)}'. Changes to rows go in a list under 'edits'")
    resolved |= (_multiples(values["size"], source) if "size" in values else {}) | dict(values)
    resolved = {key: value for key, value in resolved.items() if key not in ("base", "size", "edits")}
    return resolved | _apply([_parse(entry, source) for entry in entries], resolved, source)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _multiples(size: Any, source: str) -> dict[str, float]:
    if str(size) not in SIZES:
        raise UserError(f"{source}: size is {size!r:.40}. Valid: {', '.join(SIZES)}")
    return dict(zip(("depth_multiple", "width_multiple"), SIZES[size], strict=True))


def _parse(entry: Any, source: str) -> Edit:
    try:
        return Edit.model_validate(entry)
    except ValidationError as error:
        keys = [field.alias or name for name, field in Edit.model_fields.items()]
        raise UserError(f"{source}: the edit {entry!r:.100}: {explain(error, keys).splitlines()[0]}") from None


def _apply(edits: list[Edit], values: Mapping[str, Any], source: str) -> dict[str, list[list[Any]]]:
    """The new `backbone` and `head`. All numbers in `edits` are those of the rows in `values`."""
    layout = Layout.from_values(values, source)
    if edits and values.get("module_settings"):
        raise UserError(f"{source}: a base with module_settings cannot be edited, since they name its rows by number")
    rows: dict[int, Row | None] = dict(enumerate(layout.rows))  # None for a row that is removed
    emitted: list[list[Any]] = []
    outputs = {IMAGE: IMAGE}  # for each row of the base, the new row that its readers now read

    def emit(row: Row, inputs: list[int]) -> int:
        if len(emitted) > 2 * MAX_BLOCKS:
            raise UserError(f"{source}: a model may have at most {MAX_BLOCKS:,} blocks")
        sources = [-1 if earlier == len(emitted) - 1 else earlier for earlier in inputs]
        emitted.append([sources if isinstance(row.sources, list) else sources[0], *row[1:]])
        return len(emitted) - 1

    def read(earlier: int, index: int) -> int:
        if earlier not in outputs:
            row = label(source, index, layout.rows[index])
            raise UserError(f"{row}: its edit reads layer {earlier}, but must name an earlier layer that is left")
        return outputs[earlier]

    def insert(edit: Edit, index: int, previous: int) -> int:
        row = edit.applied_to(Row(-1, 1, "", []))
        return emit(row, [previous if given == -1 else read(given, index) for given in _as_list(row.sources)])

    inserted: dict[tuple[str, int], list[Edit]] = defaultdict(list)
    features: dict[int, Row] = {}
    for edit in sorted(edits, key=lambda edit: edit.action != "backbone"):
        if edit.backbone is not None:
            if features:
                raise UserError(f"{source}: only one edit may name a backbone")
            emit(Row(-1, 1, "Backbone", [edit.backbone, edit.pretrained]), [IMAGE])
            features = _backbone_features(Architecture.from_values(values, source), source)
            rows = {
                index: features.get(index, row)
                for index, row in rows.items()
                if index in features or index > max(features)
            }
            continue
        for index in _find(getattr(edit, edit.action), rows, source):
            if edit.action in ("before", "after"):
                inserted[edit.action, index].append(edit)
            elif row := rows[index]:
                rows[index] = edit.applied_to(row) if edit.action == "replace" else None

    backbone_rows = len(emitted)
    for index, row in rows.items():
        wiring = row or layout.rows[index]
        earlier = [given if given >= 0 else index + given for given in _as_list(wiring.sources)]
        inputs = [0] if index in features else [read(given, index) for given in earlier]
        for edit in inserted["before", index]:
            inputs = [insert(edit, index, previous) for previous in inputs]
        outputs[index] = emit(row, inputs) if row else inputs[0]
        for edit in inserted["after", index]:
            outputs[index] = insert(edit, index, outputs[index])
        if index < len(layout.backbone):
            backbone_rows = len(emitted)
    return {"backbone": emitted[:backbone_rows], "head": emitted[backbone_rows:]}


def _find(targets: _Targets, rows: Mapping[int, Row | None], source: str) -> list[int]:
    found = []
    for target in _as_list(targets):
        matches = [index for index, row in rows.items() if str(target) in (str(index), row and row.block)]
        if not matches:
            modules = ", ".join(dict.fromkeys(row.block for row in rows.values() if row))
            raise UserError(
                f"{source}: an edit names {target!r:.40}, but the base has no such row or module left. "
                f"Its modules: {modules:.200}"
            )
        found += matches
    return found


def _backbone_features(base: Architecture, source: str) -> dict[int, Row]:
    """For each replaced row that a later row reads, a `Feature` row with the same channels and stride.

    The pooling block and any stage beyond stride 32 stay, since a classifier has neither.
    """
    layers = build_layers(base, source)
    stays = (
        "SPP" in row.block or layer.stride > IMAGENET_STRIDE for row, layer in zip(base.backbone, layers, strict=False)
    )
    first_kept = next((index for index, kept in enumerate(stays) if kept), len(base.backbone))
    needed = {
        earlier
        for index, row in enumerate(base.rows)
        for earlier in row.inputs(index)
        if 0 <= earlier < first_kept <= index
    }
    return {
        index: Row(0, 1, "Feature", [int(layers[index].channels / base.width_multiple), layers[index].stride])
        for index in needed
    }
