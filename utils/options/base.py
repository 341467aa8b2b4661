"""Typed options, and the argument parser that is derived from them."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, NoReturn, Self, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator
from pydantic.fields import FieldInfo

from utils.errors import UserError, did_you_mean, explain
from utils.files import user_path

MAX_IMAGE_SIDE = 16_384


@dataclass(frozen=True)
class Flag:
    """What the command line needs beyond a field's name and type."""

    aliases: tuple[str, ...] = ()
    bare: str | None = None  # the value of the flag when it stands alone, as in `--cache`
    metavar: str | None = None


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Text = Annotated[str, BeforeValidator(_path_as_text)]  # a name or a path; unlike a Path, it may be empty
OneOrMore = BeforeValidator(_as_list)  # for list fields, so that `run()` also takes a single value
Fraction = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE)]
IMGSZ_FLAG = Flag(aliases=("--img", "--img-size"))


class Options(BaseModel):
    """A field is a flag and a `run()` keyword, and the text under it is its help."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    not_offered: ClassVar[Mapping[str, str]] = {}  # options of YOLOv5 v6.1 that are refused by name, with the reason

    # Left out of every dump, so that no file that we write names code to run.
    plugin: Annotated[list[Text], OneOrMore, Flag(metavar="FILE"), Field(exclude=True)] = []
    """Python files of your own that register blocks, heads, losses, assigners or callbacks"""

    @field_validator("*")
    @classmethod
    def _expand_home(cls, value: Any) -> Any:
        return user_path(value) if isinstance(value, Path) else value

    @classmethod
    def from_keywords(cls, values: Mapping[str, Any]) -> Self:
        for name in values.keys() & cls.not_offered.keys():
            raise UserError(f"{flag_of(name)} is not offered: {cls.not_offered[name]}")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(explain(error, cls.model_fields)) from None

    @classmethod
    def from_arguments(cls, arguments: Sequence[str] | None, program: str | None = None) -> Self:
        parser = _Parser(program, description=cls.__doc__, argument_default=argparse.SUPPRESS)
        for name, field in sorted(cls.model_fields.items(), key=lambda item: item[0] == "plugin"):
            _add_flag(parser, name, field)
        for name in cls.not_offered:
            parser.add_argument(*{flag_of(name), f"--{name}"}, dest=name, nargs="*", help=argparse.SUPPRESS)
        values, unknown = parser.parse_known_args(arguments)
        if unknown:
            hint = did_you_mean(unknown[0].partition("=")[0], map(flag_of, cls.model_fields))
            raise UserError(f"unknown argument '{unknown[0]}'.{hint or ' See --help.'}")
        return cls.from_keywords(vars(values))


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def _add_flag(parser: argparse.ArgumentParser, name: str, field: FieldInfo) -> None:
    """argparse only splits the words; pydantic converts and checks them."""
    flag = next((item for item in field.metadata if isinstance(item, Flag)), Flag())
    kind = field.annotation
    if get_origin(kind) in (Union, UnionType):
        kind = get_args(kind)[0]
    if get_origin(kind) is Annotated:  # pydantic leaves it on within a union
        kind = get_args(kind)[0]
    default = "" if field.is_required() else field.get_default(call_default_factory=True)
    shown = " ".join(map(str, default)) if isinstance(default, list) else str(default)
    description = field.description or ""
    if kind is not bool and default is not None and shown:
        description += f" (default: {shown})"

    settings: dict[str, Any] = {"metavar": flag.metavar}
    if kind is bool:
        settings = {"action": argparse.BooleanOptionalAction if default else "store_true"}
    elif get_origin(kind) is list:
        settings |= {"nargs": "+", "action": "extend"}
    elif flag.bare is not None:
        settings |= {"nargs": "?", "const": flag.bare}
    if get_origin(kind) is Literal:
        settings["metavar"] = "{" + ",".join(get_args(kind)) + "}"
    parser.add_argument(flag_of(name), *flag.aliases, dest=name, help=description.replace("%", "%%"), **settings)
