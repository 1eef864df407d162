"""Names and text as Doris's SQL spells them."""

import re

_CONSTANT_OR_NAME = re.compile(
    r"""(?P<name>`[^`]*`|[^\W\d]\w*) | '(?:[^'\\]|\\.?)*'? | "(?:[^"\\]|\\.?)*"? | \d[\w.]*
    | /\*.*?(?:\*/|$) | (?:--|\#)[^\n]*""",
    re.VERBOSE | re.DOTALL,
)


def identifier(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def literal(text: str, quote: str = '"') -> str:
    return quote + text.replace("\\", "\\\\").replace(quote, quote * 2).replace("\n", "\\n") + quote


def without_constants(sql: str) -> str:
    """Puts a question mark for each text, number and comment. The SQL may be cut short anywhere."""
    return _CONSTANT_OR_NAME.sub(lambda found: found["name"] or "?", sql)
