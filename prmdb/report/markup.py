"""Rendering of the Jinja templates in `files`. Every value is escaped unless it is a `Markup`."""

import re
from pathlib import Path
from typing import Any

import jinja2

ASSET_DIRECTORY = Path(__file__).with_name("files")

_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def render_template(template_name: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSET_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_finalize_value,
    )
    return environment.get_template(template_name).render(values)


def _finalize_value(value: Any) -> Any:
    """Round a float to one decimal, and replace the characters of a string that XML forbids."""
    if isinstance(value, float):
        return f"{value:.1f}".removesuffix(".0")
    return _INVALID_XML_CHARACTERS.sub("\ufffd", value) if type(value) is str else value
