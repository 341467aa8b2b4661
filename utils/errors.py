"""The one error that users are meant to see, and the wording that goes into it."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec

from pydantic import ValidationError


class UserError(Exception):
    """Input that we refuse. The command line prints the message, without a traceback, and exits with 2."""


class OutOfMemory(UserError):  # noqa: N818
    """The work may succeed where it shares its device with less other work."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, with a leading space; empty where none is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def explain(error: ValidationError, known_keys: Iterable[str]) -> str:
    """One line for each value that pydantic refused."""
    known = list(known_keys)
    lines = []
    for fault in error.errors():
        key = str(fault["loc"][0]) if fault["loc"] else ""
        if fault["type"] == "extra_forbidden":
            lines.append(f"unknown key '{key}'.{did_you_mean(key, known) or ' Valid: ' + ', '.join(known)}")
        elif fault["type"] == "value_error":  # our own validators write whole sentences
            lines.append(f"{key}: {fault['ctx']['error']}".removeprefix(": "))
        elif fault["type"] == "missing":
            lines.append(f"{key} is required")
        elif fault["input"] is None:
            lines.append(f"{key} has no value")
        else:
            lines.append(f"{key}: {fault['msg']}, not {fault['input']!r:.80}")
    return "\n".join(dict.fromkeys(lines))


def require_extra(extra: str, *modules: str) -> None:
    """Refuse to go on unless the optional `modules`, which `extra` installs, are there."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise UserError(f"This needs {', '.join(missing)}. In the clone, run: pip install '.[{extra}]'")
