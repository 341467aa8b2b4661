"""The one YAML reader: plain values only, spelled as people spell them, within stated limits."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from utils.errors import UserError, did_you_mean
from utils.files import user_path

ROOT = Path(__file__).resolve().parents[1]  # the clone, or the installed package

MAX_BYTES = 1 << 20  # a description of 20,000 classes takes about half of this
MAX_VALUES = 200_000  # counted with every alias expanded
CHARACTERS_PER_VALUE = 100  # longer text counts as several values
MAX_DEPTH = 32

BACKSLASH_ADVICE = "In double quotes a backslash is an escape: use / or single quotes"
_ADVICE: dict[str | None, str] = {  # by PyYAML's message
    "found character '\\t' that cannot start any token": ". Replace the tab with spaces",
    "found character '`' that cannot start any token": ". Delete the lines with ```",
}


class _TextLoader(yaml.SafeLoader):
    """Every scalar stays as typed, but for an empty one, which is None."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:  # PyYAML would silently keep the last
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^$"), [""])
_TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])


class _TypedLoader(_TextLoader):
    """Scalars as YAML 1.2 reads them: `1e-3` is a number and `no` is text, the reverse of PyYAML's own rules."""

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value)  # PyYAML reads 010 as eight


class _Dumper(yaml.SafeDumper):
    """Also quotes text that only YAML 1.2 reads as a number, such as `08` and `1e3`."""


for _tag, _pattern in {
    "null": r"~|null|Null|NULL",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]{1,30}",
    "float": r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?",
}.items():
    for _kind in _TypedLoader, _Dumper:
        _kind.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)
_TypedLoader.add_constructor("tag:yaml.org,2002:int", _TypedLoader.construct_decimal)


def find_yaml(name: str | Path, folder: str) -> Path:
    """`name` where it exists; otherwise the file of that name in the bundled `folder` (hyp, data or models)."""
    path = user_path(name)
    if path.is_file():
        return path
    bundled = {file.name: file for file in sorted((ROOT / folder).rglob("*.yaml"))}
    if file := bundled.get(path.name):
        place = file.relative_to(ROOT)
        if path.parent in (Path(), Path(folder), place.parent):
            return file
        raise UserError(f"{name} does not exist. The bundled file of that name is {place.as_posix()}")
    raise UserError(f"{name} does not exist, and is not bundled in {folder}/.{did_you_mean(path.name, bundled)}")


def read_yaml(path: Path, *, as_text: bool = False) -> dict[str, Any]:
    """The mapping in a file. With `as_text` no scalar is converted, so a class named `007` keeps its name."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UserError(f"{path}: a YAML file may have at most {MAX_BYTES:,} bytes")
    values = parse_yaml(content, str(path), as_text=as_text)
    if not isinstance(values, dict | None):
        raise UserError(f"{path}: expected lines of 'key: value'{_odd_spaces(content)}")
    return {str(key): value for key, value in (values or {}).items()}


def parse_yaml(content: str | bytes, source: str, *, as_text: bool = False) -> Any:
    """The value in `content`. Errors name `source`."""
    try:
        _check_expansion(content)
        return yaml.load(content, _TextLoader if as_text else _TypedLoader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        is_escape = "double-quoted" in (error.context or "") and "escape" in (error.problem or "")  # "C:\Users"
        advice = f". {BACKSLASH_ADVICE}" if is_escape else _ADVICE.get(error.problem) or _odd_spaces(content)
        raise UserError(f"{source}{line}: {error.problem}{advice}") from None
    except (ValueError, OverflowError):  # an escape such as \Uabcdef01, which is not a character
        raise UserError(f"{source}: a value cannot be read. {BACKSLASH_ADVICE}") from None
    except yaml.YAMLError:  # the reader's, which has no line
        raise UserError(f"{source}: this is not readable text. Save it as UTF-8") from None


def write_yaml(path: Path, values: dict[str, Any]) -> None:
    path.write_text(yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True), encoding="utf-8")


def _odd_spaces(content: str | bytes) -> str:
    """Text that is pasted from a web page often has them, and the parser's own message then misleads."""
    has_them = isinstance(content, bytes) and "\N{NO-BREAK SPACE}".encode() in content
    return ". The file holds no-break spaces; replace them with ordinary ones" if has_them else ""


def _check_expansion(content: str | bytes) -> None:
    """Count values from the parser's events, so that nested aliases are refused before anything is built."""
    count = 0
    anchor_sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # anchor, and the count where it began
    for event in yaml.parse(content, yaml.SafeLoader):
        problem = None
        if isinstance(event, yaml.AliasEvent):
            count += anchor_sizes.get(event.anchor, 0)
            if event.anchor not in anchor_sizes:
                problem = f"the alias *{event.anchor} names nothing that ends before it"
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchor_sizes[anchor] = count - start
        elif isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent):
            if isinstance(event, yaml.CollectionStartEvent):
                open_collections.append((event.anchor, count))
                count += 1
            else:
                anchor_sizes[event.anchor] = 1 + len(event.value) // CHARACTERS_PER_VALUE
                count += anchor_sizes[event.anchor]
            if event.tag:
                problem = f"the tag {event.tag} is not read: only plain values are"
        if count > MAX_VALUES:
            problem = f"more than {MAX_VALUES:,} values, with aliases expanded"
        if len(open_collections) > MAX_DEPTH:
            problem = f"nested more than {MAX_DEPTH} deep"
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
