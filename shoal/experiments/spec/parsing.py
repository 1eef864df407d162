"""Reads the expressions that options hold, before any file is: their columns decide what has to be read."""

from collections.abc import Sequence

from sqlglot import TokenType, exp

from shoal.catalog.memory_cache import cached
from shoal.editlog.errors import InputError
from shoal.expressions import dialect
from shoal.expressions.functions import registry
from shoal.expressions.functions.definition import TIMELESS
from shoal.types.identifiers import find_column, require_column

MAX_EXPRESSION_CHARACTERS = 100_000
MAX_EXPRESSION_DEPTH = 200
RATIO = "ratio"


def is_call(node: exp.Expr | None, *names: str) -> bool:
    """Whether a node calls one of these functions.

    The tree is from `parse_option`, in which an aggregate has the first of its names.
    """
    return isinstance(node, exp.Anonymous | exp.AnonymousAggFunc) and node.name in names


def calls(tree: exp.Expr, *names: str) -> list[exp.Expr]:
    return [node for node in tree.walk() if is_call(node, *names)]


def _parsed(text: str, columns: Sequence[str] | None) -> exp.Expr:
    """Doris reads "x" as text, and standard SQL as a column. Here it is the column, if there is one."""
    tokens = dialect.tokenize(text)
    for token in tokens:
        is_double_quoted = token.token_type == TokenType.STRING and text[token.start] == '"'
        if is_double_quoted and (columns is None or find_column(token.text, columns)):
            token.token_type = TokenType.IDENTIFIER
    return dialect.parse_expression(text, tokens)


def _check(node: exp.Expr, *, may_be_ratio: bool) -> None:
    """Refuses a bad expression early.

    The compiler would refuse the same, but only once the columns' types are known, after all has been read.
    """
    if node.depth > MAX_EXPRESSION_DEPTH:
        raise InputError("It is nested too deeply. Simplify it, for example with IN in place of many ORs.")
    if isinstance(node, exp.Query | exp.Window):
        raise InputError("A subquery or a window is not supported here. See docs/ab.md.")
    if isinstance(node, exp.Star) and not is_call(node.parent, "count"):
        raise InputError("It has * outside count(*). Name a column.")
    if isinstance(node, exp.AnonymousAggFunc):
        function = registry.find(node.name, 1 if node.name == "count" else len(node.expressions))
        node.set("this", function.name)
    elif (written := dialect.written_call(node)) and not (may_be_ratio and written.name == RATIO):
        registry.require_allowed(registry.find(written.name, len(written.arguments)), written.name, TIMELESS)


@cached(16 << 20, lambda tree, text, *_: 200 * len(text))
def _checked(text: str, columns: Sequence[str] | None, may_be_ratio: bool) -> exp.Expr:
    tree = _parsed(text, columns)
    for node in tree.walk():
        _check(node, may_be_ratio=may_be_ratio)
    return tree


def parse_option(
    text: str, columns: Sequence[str] | None, what: str, where: str, *, may_be_ratio: bool = False
) -> exp.Expr:
    """A tree, not yet typed, whose columns are spelled as in `columns`. With None for those, any name will do."""
    if len(text) > MAX_EXPRESSION_CHARACTERS:
        raise InputError(f"{what} is longer than {MAX_EXPRESSION_CHARACTERS:,} characters. Shorten it.")
    try:
        # Only double quotes are read by the columns. Without them, a run's second parse of a text is its first.
        known = tuple(columns) if columns is not None and '"' in text else None
        tree = _checked(text, known, may_be_ratio).copy()
    except InputError as error:
        raise InputError(f"{what}: {error}") from None
    for column in list(tree.find_all(exp.Column)):
        name = ".".join(part.name for part in column.parts)
        name = name if columns is None else require_column(name, columns, where, loosely=True)
        column.args = {}
        column.set("this", exp.to_identifier(name, quoted=True))
    return tree
