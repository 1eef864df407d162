"""Parses one SQL expression in Doris's dialect, and admits only what computes a value from a row's own columns."""

from collections.abc import Sequence

import sqlglot
from sqlglot import TokenType, exp
from sqlglot.errors import ErrorLevel, ParseError, SqlglotError

from shoal.editlog.errors import InputError
from shoal.types.identifiers import find_column, require_column

MAX_EXPRESSION_CHARACTERS = 100_000
MAX_EXPRESSION_DEPTH = 200

# By sqlglot's lower-cased class names. Nothing here reads a file, a setting, the clock or a random number.
_SYNTAX = """
    add and between bitwiseand bitwiseleftshift bitwiseor bitwiserightshift bitwisexor boolean case cast column
    datatype datatypeparam distinct div dpipe eq escape filter gt gte identifier if ilike in intdiv interval is like
    literal lt lte mod mul neg neq not null nullsafeeq nullsafeneq or order ordered paren star sub trycast var where
    withingroup xor
"""
_FUNCTIONS = """
    abs ceil coalesce concat concatws contains date dateadd datediff datesub datestrtodate datetrunc day dayofmonth
    dayofweek dayofyear endswith exp extract floor greatest hour jsonextract jsonextractscalar jsonpath jsonpathkey
    jsonpathroot jsonpathsubscript least left length ln log lower minute month nullif pow quarter regexpextract
    regexplike replace right round second sign splitpart sqrt startswith strposition substring timestampdiff
    timestamptrunc trim tsordstodate tsordstotimestamp upper week weekofyear year
"""
_AGGREGATES = """
    argmax argmin avg count countif logicaland logicalor max median min percentilecont percentiledisc quantile stddev
    stddevpop stddevsamp sum variance variancepop
"""
_ALLOWED = frozenset((_SYNTAX + _FUNCTIONS + _AGGREGATES).split())


def parse_expression(
    text: str, columns: Sequence[str] | None, what: str, where: str, own_functions: Sequence[str] = ()
) -> exp.Expr:
    """A checked tree whose columns are spelled as in `columns`. With None for those, any name will do."""
    if len(text) > MAX_EXPRESSION_CHARACTERS:
        raise InputError(f"{what} is longer than {MAX_EXPRESSION_CHARACTERS:,} characters. Shorten it.")
    too_deep = InputError(f"{what} is nested too deeply. Simplify it, for example with IN in place of many ORs.")
    dialect = sqlglot.Dialect.get_or_raise("doris")
    try:
        tokens = dialect.tokenize(text)
        for token in tokens:  # Doris reads "x" as text and standard SQL as a column: take the column if there is one
            is_double_quoted = token.token_type == TokenType.STRING and text[token.start] == '"'
            if is_double_quoted and (columns is None or find_column(token.text, columns)):
                token.token_type = TokenType.IDENTIFIER
        trees = dialect.parser().parse(tokens, text)
    except ParseError as error:
        near = error.errors[0].get("highlight") if error.errors else None
        raise InputError(f"{what} is not valid SQL{f' near {near!r}' if near else ''}: {text[:200]}") from error
    except SqlglotError as error:
        raise InputError(f"{what} is not valid SQL; check its quotes: {text[:200]}") from error
    except RecursionError:
        raise too_deep from None
    if len(trees) != 1 or trees[0] is None:
        raise InputError(f"{what} must be one SQL expression, such as sum(spent).")
    for node in trees[0].walk():
        if node.depth > MAX_EXPRESSION_DEPTH:
            raise too_deep
        is_own = isinstance(node, exp.Anonymous) and node.name.lower() in own_functions
        if node.key not in _ALLOWED and not is_own:
            raise InputError(f"{what} uses {node.sql('doris')[:80]}, which is not supported here. See docs/ab.md.")
        if isinstance(node, exp.Star) and not isinstance(node.parent, exp.Count):
            raise InputError(f"{what} uses * outside count(*). Name a column.")
    for column in list(trees[0].find_all(exp.Column)):
        name = ".".join(part.name for part in column.parts)
        name = name if columns is None else require_column(name, columns, where, loosely=True)
        column.args = {}
        column.set("this", exp.to_identifier(name, quoted=True))
    return trees[0]


def column_names(tree: exp.Expr) -> list[str]:
    return list(dict.fromkeys(column.name for column in tree.find_all(exp.Column)))


def to_duckdb(tree: exp.Expr) -> str:
    try:
        return tree.sql("duckdb", unsupported_level=ErrorLevel.RAISE, comments=False)
    except SqlglotError as error:
        raise InputError(f"{tree.sql('doris')[:200]} cannot be evaluated: {error}") from error
