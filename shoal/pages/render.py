"""Fills in a template. Every value is escaped, and a name that the template was not given is an error."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jinja2 import Environment


class Link(NamedTuple):
    text: str
    url: str


@cache
def _environment() -> "Environment":
    import jinja2  # Most commands make no page, and should not wait for this import.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.filters["formatted"] = format  # Python's own, as in {{ count|formatted(",") }}.
    return environment


def render(template: str, /, *, navigation: Sequence[Link] = (), **values: object) -> str:
    """`template` is a path within shoal/pages/templates. `navigation` is shown at the top of a whole page."""
    return _environment().get_template(template).render(values, navigation=navigation)
