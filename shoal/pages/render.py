"""Fills in a template. Every value is escaped, and a name that the template was not given is an error."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jinja2 import Environment
    from markupsafe import Markup


# A stretch of right-to-left text, with the spaces and digits within it and a number that ends it.
# Or a word that sets its own direction.
_RIGHT_TO_LEFT = "\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc"
_STRETCH = rf"[{_RIGHT_TO_LEFT}](?:[{_RIGHT_TO_LEFT}\d _\u200c-]*[{_RIGHT_TO_LEFT}])?(?:[ _-]?\d+(?![\d%]|[.,]\d))?"
_TURNING = re.compile(rf"([\u202a-\u202e\u2066-\u2069\u200f]\S*|{_STRETCH})")


class Link(NamedTuple):
    text: str
    url: str


class Frame(NamedTuple):
    """What stands above a page that is one of several."""

    links: Sequence[Link] = ()
    current: str | None = None  # the text of the link to this part
    user: str | None = None  # who is signed in to the console
    sign_out_url: str = ""


def _isolated(text: object) -> "Markup":
    """Keeps a right-to-left name within a sentence from turning the words and numbers around it."""
    from markupsafe import Markup

    parts = _TURNING.split(str(text))
    return Markup().join(Markup("<bdi>{}</bdi>").format(each) if at % 2 else each for at, each in enumerate(parts))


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
    environment.filters["isolated"] = _isolated
    return environment


def render(template: str, /, *, frame: Frame | None = None, **values: object) -> str:
    """`template` is a path within shoal/pages/templates."""
    return _environment().get_template(template).render(values, frame=frame or Frame())
