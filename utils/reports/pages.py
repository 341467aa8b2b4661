"""HTML from a template, in which users' text stays text."""

import base64
from pathlib import Path
from typing import Any


def render_template(path: Path, **values: Any) -> str:
    """In the template, `picture | data_url("png")` embeds a picture's bytes."""
    from jinja2 import Environment, FileSystemLoader, StrictUndefined  # a validation without a page never loads it

    environment = Environment(
        loader=FileSystemLoader(path.parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_url"] = lambda data, kind: f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return environment.get_template(path.name).render(values)
