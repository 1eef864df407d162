"""Reads the expressions that options hold, before any file is: their columns decide what has to be read."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlglot import TokenType, exp

from shoal.catalog.memory_cache import cached
from shoal.editlog.errors import InputError
from shoal.expressions import dialect
from shoal.expressions.functions import registry
from shoal.expressions.functions.definition import TIMELESS
from shoal.types.identifiers import find_column, match_column, require_column

MAX_EXPRESSION_CHARACTERS = 100_000
MAX_EXPRESSION_DEPTH = 200
RATIO = "ratio"
# Functions that only metrics have. The first are aggregates, and the others say something of one event.
FUNNEL, TIME_TO_FIRST, ACTIVE_DAYS, EVENT_QUANTILE = "funnel", "time_to_first", "active_days", "event_quantile"
SECONDS_SINCE, DAYS_SINCE = "seconds_since_assignment", "days_since_assignment"
_OWN_AGGREGATES = (FUNNEL, TIME_TO_FIRST, ACTIVE_DAYS, EVENT_QUANTILE)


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


def _check(node: exp.Expr, *, is_metric: bool) -> None:
    """Refuses a bad expression early.

    The compiler would refuse the same, but only once the columns' types are known, after all has been read.
    """
    if node.depth > MAX_EXPRESSION_DEPTH:
        raise InputError("It is nested too deeply. Simplify it, for example with IN in place of many ORs.")
    if isinstance(node, exp.Query | exp.Window):
        raise InputError("A subquery or a window is not supported here. See docs/metrics.md.")
    if isinstance(node, exp.Star):
        call = node.parent.parent if isinstance(node.parent, exp.Column) else node.parent
        is_of_source = is_metric and isinstance(node.parent, exp.Column)  # It may be a whole trigger or step.
        is_event = is_of_source and (call is None or is_call(call, FUNNEL))
        if not is_event and not is_call(call, "count", TIME_TO_FIRST, ACTIVE_DAYS):
            raise InputError("It has * outside count(*). Name a column.")
    if is_call(node, *_OWN_AGGREGATES, SECONDS_SINCE, DAYS_SINCE):
        if not is_metric:
            raise InputError(f"{node.name}() is for metrics. See docs/metrics.md.")
    elif isinstance(node, exp.AnonymousAggFunc):
        function = registry.find(node.name, 1 if node.name == "count" else len(node.expressions))
        node.set("this", function.name)
    elif (written := dialect.written_call(node)) and not (is_metric and written.name == RATIO):
        registry.require_allowed(registry.find(written.name, len(written.arguments)), written.name, TIMELESS)


def _own_aggregate(call: exp.Expr) -> exp.Expr:
    """Makes it an aggregate. A funnel's time limit becomes an interval, so that `within` is not taken for a column."""
    arguments = list(call.expressions)
    if call.name == FUNNEL and arguments:
        last = arguments[-1]
        is_named = isinstance(last, exp.EQ) and isinstance(last.this, exp.Column) and last.this.name.lower() == "within"
        if (limit := last.expression if is_named else last).is_string or (is_named and limit.is_number):
            arguments[-1] = exp.Interval(this=limit)
        elif is_named and isinstance(limit, exp.Interval):
            arguments[-1] = limit
    return exp.AnonymousAggFunc(this=call.name, expressions=arguments)


@cached(16 << 20, lambda tree, text, *_: 200 * len(text))
def _checked(text: str, columns: Sequence[str] | None, is_metric: bool) -> exp.Expr:
    tree = _parsed(text, columns)
    for call in reversed(calls(tree, *_OWN_AGGREGATES)):
        replacement = call.replace(_own_aggregate(call))
        tree = replacement if call is tree else tree
    for node in tree.walk():
        _check(node, is_metric=is_metric)
    return tree


def _parse_checked(text: str, columns: Sequence[str] | None, what: str, is_metric: bool) -> exp.Expr:
    if len(text) > MAX_EXPRESSION_CHARACTERS:
        raise InputError(f"{what} is longer than {MAX_EXPRESSION_CHARACTERS:,} characters. Shorten it.")
    try:
        # Only double quotes are read by the columns. Without them, a run's second parse of a text is its first.
        return _checked(text, tuple(columns) if columns is not None and '"' in text else None, is_metric).copy()
    except InputError as error:
        raise InputError(f"{what}: {error}") from None


def _written(column: exp.Column) -> str:
    return ".".join(filter(None, (column.catalog, column.db, column.table, column.name)))


def _rename(column: exp.Column, name: str, source: str | None = None) -> None:
    column.args = {}
    column.set("this", exp.to_identifier(name, quoted=True))
    column.set("table", None if source is None else exp.to_identifier(source, quoted=True))


def parse_option(
    text: str, columns: Sequence[str] | None, what: str, where: str, *, is_metric: bool = False
) -> exp.Expr:
    """A tree, not yet typed, whose columns are spelled as in `columns`. With None for those, any name will do."""
    tree = _parse_checked(text, columns, what, is_metric)
    for column in list(tree.find_all(exp.Column)):
        name = _written(column)
        _rename(column, name if columns is None else require_column(name, columns, where, loosely=True))
    return tree


class SourceColumns(NamedTuple):
    name: str | None  # None for the events of a run that has not named them
    columns: Sequence[str]
    where: str  # for messages


def split_source(name: str, sources: Sequence[str | None]) -> tuple[str | None, str]:
    """Takes the name of a source off the front of a column's, if it is there."""
    first, dot, rest = name.partition(".")
    source = find_column(first, list(filter(None, sources))) if dot else None
    return (source, rest) if source else (None, name)


def _resolve(written: str, sources: Sequence[SourceColumns], what: str) -> tuple[SourceColumns, str]:
    source, name = split_source(written, [each.name for each in sources])
    having = [each for each in sources if each.name == source] if source else sources
    if source is None and written.endswith(".*"):
        names = ", ".join(filter(None, (each.name for each in sources)))
        remedy = f"The sources are: {names}." if names else "Write count(*), or name it: --events NAME=SOURCE."
        raise InputError(f"{what}: there is no source {written[:-2]!r}. {remedy}")
    if len(having) > 1:
        having = [each for each in having if find_column(name, each.columns)] or [
            each for each in having if match_column(name, each.columns)
        ]
    if len(having) > 1:
        raise InputError(f"{what}: {name} may be {' or '.join(f'{each.name}.{name}' for each in having)}. Say which.")
    if not having:
        listed = "; ".join(f"{each.name} has {', '.join(each.columns[:40])}" for each in sources)
        raise InputError(f"{what}: no source has a column {name!r}. {listed}.")
    [own] = having
    return own, name if name == "*" else require_column(name, own.columns, own.where, loosely=True)


def parse_over_events(text: str, sources: Sequence[SourceColumns], what: str) -> exp.Expr:
    """As `parse_option`, for a metric or a trigger. If there are several sources, each column says whose it is."""
    tree = _parse_checked(text, [column for each in sources for column in each.columns], what, True)
    for column in list(tree.find_all(exp.Column)):
        source, name = _resolve(_written(column), sources, what)
        if name == "*" and len(sources) == 1:
            star = column.replace(exp.Star())
            tree = star if column is tree else tree
        else:
            _rename(column, name, source.name if len(sources) > 1 else None)
    return tree


def columns_of(tree: exp.Expr, source: str | None) -> list[exp.Column]:
    """The columns that are of this source, in a tree from `parse_over_events`."""
    return [each for each in tree.find_all(exp.Column) if each.table in ("", source) and each.name != "*"]
