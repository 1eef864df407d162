"""MATCH, tokenize() and score(). A query's planner gives MATCH its column's analyzer, and score() its meaning."""

import re

from sqlglot import exp

from shoal.editlog.errors import InputError
from shoal.expressions.functions.conversions import text_literal, to_text
from shoal.expressions.functions.definition import CallSite, Function, Udf, Volatility, as_is, constant, strict
from shoal.expressions.nodes import Call, Typed, call
from shoal.search import properties
from shoal.search.text.analyzer import analyzer_of, built_in
from shoal.types import dtypes

MATCH, SCORE = "$match", "score"
# The arguments of MATCH. Where the SQL names no analyzer, that is empty text until the planner has found it.
VALUE, SEARCH_STRING, OPERATOR, ANALYZER = range(4)

_UDFS = "shoal.expressions.functions.text.matching_udfs"
_OF_TEXT = Udf("shoal_match", ["VARCHAR"] * 4, "BOOLEAN", _UDFS, "match")
_OF_ARRAY = Udf("shoal_match_items", ["VARCHAR[]", *["VARCHAR"] * 3], "BOOLEAN", _UDFS, "match")
_TOKENS = Udf("shoal_tokens", ["VARCHAR"] * 2, 'STRUCT(token VARCHAR, "position" BIGINT)[]', _UDFS, "tokens")
_PROPERTY = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|(\w+))\s*=\s*(?:"([^"]*)"|'([^']*)'|(\w+))\s*(?:,|\Z)""")


def match(value: Typed, search_string: Typed, operator: str | None, analyzer_name: str) -> Typed:
    kind = dtypes.item_type(value.dtype) if value.dtype.is_array else value.dtype
    if not (kind.is_text or kind == dtypes.NULL):
        raise InputError(f"MATCH searches text, and not {value.dtype}. Compare it with = or IN.")
    if search_string.node.find(exp.Column, exp.Query):
        raise InputError("MATCH takes a constant search string. Give it as text or as a parameter.")
    searched = value if value.dtype.is_array else to_text(value)
    analyzer = built_in(analyzer_name).text if analyzer_name else ""
    options = text_literal(operator or "ANY"), text_literal(analyzer)
    return call(MATCH, dtypes.BOOLEAN, searched, to_text(search_string), *options)


def _match_sql(node: Call) -> str:
    if not node.expressions[ANALYZER].name:
        raise InputError(
            "Outside a query, MATCH has no index to take its parser from. Add USING ANALYZER and a parser."
        )
    return f"{(_OF_ARRAY if node.arguments[VALUE].dtype.is_array else _OF_TEXT).name}({{*}})"


def _read_properties(text: str) -> dict[str, str]:
    given, at = {}, 0
    while text[at:].strip():
        if (found := _PROPERTY.match(text, at)) is None:
            raise InputError("""tokenize() takes an index's properties as one text, such as '"parser" = "english"'.""")
        name, value = (each for each in found.groups() if each is not None)
        given[name.lower()], at = value, found.end()
    return given


def _tokenize(site: CallSite, text: Typed, written: Typed) -> Typed:
    given = _read_properties(written.node.name)
    (analyzer := analyzer_of(given)).require_usable()
    name = "$tokens_with_positions" if properties.flag(given, "support_phrase", default=False) else "tokenize"
    return call(name, dtypes.STRING, text, text_literal(analyzer.text))


def _unplanned_score(node: Call) -> str:
    raise InputError("score() is not supported here. It goes in a SELECT whose WHERE has a MATCH.")


_WITHOUT_POSITIONS = "list_transform(shoal_tokens({0}, {1}), lambda __item: {'token': __item.token})"

FUNCTIONS = [
    Function(MATCH, [as_is] * 4, dtypes.BOOLEAN, _match_sql, udfs=[_OF_TEXT, _OF_ARRAY]),
    Function(
        "tokenize",
        [to_text, constant("The properties")],
        sql=strict(f"CAST(to_json({_WITHOUT_POSITIONS}) AS VARCHAR)", 1),
        rewrite=_tokenize,
        udfs=[_TOKENS],
    ),
    Function(
        "$tokens_with_positions",
        [as_is] * 2,
        sql=strict("CAST(to_json(shoal_tokens({0}, {1})) AS VARCHAR)", 1),
        udfs=[_TOKENS],
    ),
    # It changes with other rows than its own, so nothing that is stored may use it.
    Function(SCORE, [], dtypes.DOUBLE, _unplanned_score, volatility=Volatility.PER_STATEMENT),
]
