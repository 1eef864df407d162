"""Doris's SQL as Shoal reads it.

sqlglot supplies the grammar. Calls are left as they were written, by name, since the registry gives them their meaning.
"""

import re
from functools import partial
from itertools import accumulate, takewhile
from typing import Any, ClassVar, NamedTuple, NoReturn

from sqlglot import TokenType, exp
from sqlglot.dialects.dialect import NormalizationStrategy
from sqlglot.dialects.doris import Doris
from sqlglot.errors import ParseError, SqlglotError
from sqlglot.parsers.doris import DorisParser
from sqlglot.tokenizer_core import Token

from shoal.editlog.errors import InputError, SqlSyntaxError
from shoal.expressions.deep_stack import may_pause, recursive
from shoal.expressions.functions import registry
from shoal.expressions.functions.nested.array_numbers import numbers_in
from shoal.expressions.nodes import without_modifiers
from shoal.expressions.type_syntax import TypeParser

TITLE = "title"  # in a projection's meta: how it was written
_OWN_SYNTAX = ("CAST", "TRY_CAST", "EXTRACT", "MID", "POSITION", "SUBSTRING", "SUBSTR", "TRIM")
# These are written as calls and are not functions. Knowing that saves asking DuckDB, which takes a tenth of a second.
_NOT_FUNCTIONS = ("numbers", "dictionary", "ratio")
VECTOR_FUNCTIONS = """
    l1_distance l2_distance l2_distance_approximate inner_product inner_product_approximate cosine_distance
    cosine_similarity
""".split()
_IN_VECTOR = {TokenType.NUMBER, TokenType.COMMA, TokenType.DASH}
_EXTRACTED = {"dow": "dayofweek", "doy": "dayofyear"}


class PlacedError(InputError):
    """An error whose message points at a place in the SQL."""


def pointing_at(sql: str, start: int, end: int, message: str) -> InputError:
    line_start = sql.rfind("\n", 0, start) + 1
    line = sql[line_start:].partition("\n")[0].expandtabs(1).rstrip("\r")
    column = start - line_start
    skipped = max(column - 60, 0)
    marks = " " * (column - skipped) + "^" * max(min(end - start + 1, len(line) - column, 40), 1)
    place = f"Line {sql.count(chr(10), 0, start) + 1}, column {column + 1}"
    sentence = message if message.endswith("?") else f"{message.rstrip('.')}."
    return PlacedError(f"{sentence} {place}:\n{line[skipped : column + 60]}\n{marks}")


def blaming(node: exp.Expr | None, sql: str, message: str) -> InputError:
    """Points at the first part of a tree that knows where it was written."""
    if node:
        for each in node.walk(bfs=False):
            if sql and isinstance(start := each.meta.get("start"), int) and isinstance(each.meta.get("end"), int):
                return pointing_at(sql, start, each.meta["end"], message)
    return InputError(message)


def _by_unit(suffix: str) -> Any:
    """timestampdiff(DAY, a, b) is days_diff(b, a). Left as it is, DAY would be taken for a column."""
    return lambda args: exp.Anonymous(this=f"{args[0].name}s_{suffix}" if args else suffix, expressions=args[:0:-1])


def _date_difference(args: list[exp.Expr]) -> Any:
    return _by_unit("diff")(args) if len(args) == 3 else exp.Anonymous(this="datediff", expressions=args)


class ExpressionParser(TypeParser):
    FUNCTIONS: ClassVar = {
        "TIMESTAMPDIFF": _by_unit("diff"),
        "TIMESTAMPADD": _by_unit("add"),
        "DATEDIFF": _date_difference,
        "DATEADD": _by_unit("add"),
    }
    FUNC_TOKENS: ClassVar = TypeParser.FUNC_TOKENS | {TokenType.IGNORE}
    FUNCTION_PARSERS: ClassVar = {
        **{name: DorisParser.FUNCTION_PARSERS[name] for name in _OWN_SYNTAX},
        "CHAR": lambda self: self._parse_characters(),
        "CONVERT": lambda self: self._parse_conversion(),
        "GROUP_CONCAT": lambda self: self._parse_concatenation(),
        "GET_FORMAT": lambda self: self._parse_standard_format(),
        **{name.upper(): partial(lambda name, self: self._parse_of_vectors(name), name) for name in VECTOR_FUNCTIONS},
    }

    _parse_select = recursive(DorisParser._parse_select)

    def fail(self, message: str, token: Token | None = None) -> NoReturn:
        at: Token = token or self._curr or self._prev
        is_at_end = not (token or self._curr)
        start, end = (at.end + 1, at.end + 1) if is_at_end and at else (at.start, at.end)
        raise ParseError.new(str(pointing_at(self.sql, start, end, message)))

    def raise_error(self, message: str, token: Any = None) -> None:
        """sqlglot's messages name its own classes and tokens, so only the place is passed on."""
        self.fail("This is not valid SQL here" if token or self._curr else "The statement ends too soon", token)

    def _match_r_paren(self, expression: exp.Expr | None = None) -> None:
        if not self._match(TokenType.R_PAREN, expression=expression):
            self.fail("Expected )")

    @recursive
    def _parse_unary(self) -> exp.Expr | None:
        self._match(TokenType.BINARY)
        operand = super()._parse_unary()
        if operand and self._match(TokenType.COLLATE):
            self._skip_character_set()
        return operand

    def _parse_characters(self) -> exp.Expr:
        codes = self._parse_csv(self._parse_disjunction)
        if self._match(TokenType.USING):
            self._skip_character_set()
        return exp.Anonymous(this="char", expressions=codes)

    def _parse_conversion(self) -> exp.Expr:
        value = self._parse_disjunction()
        if self._match(TokenType.USING):
            self._skip_character_set()
            return self.expression(exp.Cast(this=value, to=exp.DataType(this=exp.DType.TEXT)))
        self._require(TokenType.COMMA, ", and a type")
        return self._cast_to_type(value)

    def _parse_concatenation(self) -> exp.Expr:
        """Doris's separator is a second argument, and MySQL's follows the word SEPARATOR."""
        start = self._index
        parsed: exp.Expr = self._parse_string_agg()
        if self._curr.token_type != TokenType.SEPARATOR:
            return parsed
        self._retreat(start)
        return self._parse_group_concat() or parsed

    def _parse_standard_format(self) -> exp.Expr:
        """The first argument of get_format(DATE, 'ISO') is a keyword."""
        kind = exp.Literal.string(self._curr.text)
        self._advance()
        self._match(TokenType.COMMA)
        return exp.Anonymous(this="get_format", expressions=[kind, *self._parse_csv(self._parse_disjunction)])

    def _parse_vector(self) -> exp.Expr | None:
        """An array of plain numbers becomes one text, which such a function reads as it would the array."""
        if self._curr.token_type == TokenType.L_BRACKET:
            later = map(self._tokens.__getitem__, range(self._index + 1, len(self._tokens)))
            inner = list(takewhile(lambda each: each.token_type in _IN_VECTOR, later))
            end = self._index + 1 + len(inner)
            following = [each.token_type for each in self._tokens[end : end + 2]]
            is_whole = following in ([TokenType.R_BRACKET, TokenType.COMMA], [TokenType.R_BRACKET, TokenType.R_PAREN])
            text = f"[{' '.join(each.text for each in inner).replace('- ', '-')}]"
            if is_whole and numbers_in(text):
                self._advance(len(inner) + 2)
                return exp.Literal.string(text)
        return self._parse_disjunction()

    def _parse_of_vectors(self, name: str) -> exp.Expr:
        return exp.Anonymous(this=name, expressions=self._parse_csv(self._parse_vector))

    def _has_several_arguments(self) -> bool:
        """Whether the brackets that open at the next token have a comma of their own."""
        depth = 0
        for at in range(self._index + 1, len(self._tokens)):
            depth += _DEPTH_STEPS.get(self._tokens[at].token_type, 0)
            if depth < 1 or (depth == 1 and self._tokens[at].token_type == TokenType.COMMA):
                break
        return depth == 1

    def _parse_interval(self, *arguments: Any, **keywords: Any) -> Any:
        """interval(n, 10, 20) is a function."""
        if self._curr.token_type != TokenType.INTERVAL or not self._has_several_arguments():
            return super()._parse_interval(*arguments, **keywords)
        self._advance()
        return exp.Anonymous(this="interval", expressions=self._parse_wrapped_csv(self._parse_disjunction))

    def _parse_function_call(self, *arguments: Any, **keywords: Any) -> exp.Expr | None:
        first = self._curr
        parsed = super()._parse_function_call(*arguments, **keywords)
        call = without_modifiers(parsed) if parsed else None
        if not isinstance(call, exp.Anonymous):
            return parsed
        name = call.name.lower()
        is_aggregate = name not in _NOT_FUNCTIONS and registry.is_aggregate(name)
        named = (exp.AnonymousAggFunc if is_aggregate else exp.Anonymous)(this=name, expressions=call.expressions)
        named.meta.update(start=first.start, end=first.end)
        if call is parsed:
            return named
        call.replace(named)
        return parsed

    def _parse_projections(self) -> tuple[list[exp.Expr], list[exp.Expr] | None]:
        def titled() -> exp.Expr | None:
            first = self._curr
            if (node := self._parse_expression()) and not node.is_star:
                is_named = isinstance(node, exp.Alias | exp.Column)
                node.meta[TITLE] = node.output_name if is_named else self._find_sql(first, self._prev)
            return node

        return self._parse_csv(titled), None

    def _parse_join(self, *arguments: Any, **keywords: Any) -> exp.Join | None:
        """A lateral view is a join, so that it keeps its place among the others."""
        if self._curr.token_type == TokenType.LATERAL and self._next.token_type == TokenType.VIEW:
            return exp.Join(this=self._parse_lateral(), kind="CROSS")
        return super()._parse_join(*arguments, **keywords)

    def _parse_table(self, *arguments: Any, **keywords: Any) -> exp.Expr | None:
        """JOIN [shuffle] says how Doris should move rows."""
        if self._prev.token_type == TokenType.JOIN and self._curr.token_type == TokenType.L_BRACKET:
            self._advance(3)
        return super()._parse_table(*arguments, **keywords)

    def _parse_cube_or_rollup(self, with_prefix: bool = False) -> exp.Cube | exp.Rollup | None:
        """sqlglot takes no comparison here."""
        if with_prefix or not self._match_set((TokenType.CUBE, TokenType.ROLLUP)):
            return super()._parse_cube_or_rollup(with_prefix)
        kind = exp.Cube if self._prev.token_type == TokenType.CUBE else exp.Rollup
        return kind(expressions=self._parse_wrapped_csv(self._parse_disjunction))

    def _parse_into(self) -> exp.Into | None:
        return None  # INTO OUTFILE follows the whole query

    def _parse_hint(self) -> exp.Hint | None:
        if not self._match(TokenType.HINT):
            return None
        words = re.findall(r"\w+", " ".join(self._prev_comments).upper())
        return exp.Hint(expressions=list(map(exp.var, words)))


class Shoal(Doris):
    NORMALIZATION_STRATEGY = NormalizationStrategy.CASE_INSENSITIVE  # tables are found before names are folded

    class Tokenizer(Doris.Tokenizer):
        COMMANDS: ClassVar = set()
        # Jinja's {{- would be found in a struct of structs.
        KEYWORDS: ClassVar = {
            word: kind for word, kind in Doris.Tokenizer.KEYWORDS.items() if not {"{", "}"} & set(word)
        }
        KEYWORDS |= {"MINUS": TokenType.EXCEPT, "CHARSET": TokenType.VAR}

    Parser = ExpressionParser

    def normalize_identifier(self, expression: Any) -> Any:
        may_pause()  # sqlglot's long passes over a tree come by here for each name
        return super().normalize_identifier(expression)

    def quote_identifier(self, expression: Any, identify: bool = True) -> Any:
        may_pause()
        return super().quote_identifier(expression, identify)

    def to_json_path(self, path: exp.Expr | None) -> exp.Expr | None:
        """The path after -> stays text, as it is in a call."""
        return path


DIALECT = Shoal()
MAX_DEPTH = 100
MAX_TOKEN_COUNT = 1_000_000  # each takes about 300 bytes
# An unclosed quote is one token. Otherwise each quote after it would start another search to the end.
_TOKEN = re.compile(
    r"""/\*.*?(?:\*/|\Z)|(?:--|#)[^\n]*|'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|`[^`]*`?|\w+|\S""", re.DOTALL
)
_DEPTH_STEPS = {TokenType.L_PAREN: 1, TokenType.L_BRACKET: 1, TokenType.L_BRACE: 1}
_DEPTH_STEPS |= {TokenType.R_PAREN: -1, TokenType.R_BRACKET: -1, TokenType.R_BRACE: -1}


def tokenize(sql: str) -> list[Token]:
    if len(sql) > MAX_TOKEN_COUNT and _TOKEN.subn("", sql, MAX_TOKEN_COUNT)[1] == MAX_TOKEN_COUNT:
        raise InputError(f"The SQL has over {MAX_TOKEN_COUNT:,} words and signs. For many rows, use a load.")
    try:
        tokens = DIALECT.tokenize(sql)
    except SqlglotError as error:
        raise SqlSyntaxError(f"A quote or a comment is not closed, near: {sql[-60:]}") from error
    depth = max(accumulate(_DEPTH_STEPS.get(each.token_type, 0) for each in tokens), default=0)
    if depth > MAX_DEPTH:
        raise InputError(f"The SQL is nested too deeply: brackets may go {MAX_DEPTH} deep. Split it up with WITH.")
    return tokens


def parse_expression(sql: str, tokens: list[Token] | None = None) -> exp.Expr:
    try:
        trees = ExpressionParser(dialect=DIALECT).parse_into(exp.Condition, tokens or tokenize(sql), sql)
    except ParseError as error:
        raise InputError(f"This is not valid SQL, or is not one SQL expression: {sql[:200]}") from error
    except RecursionError:
        raise InputError("The expression is nested too deeply. Simplify it.") from None
    if len(trees) != 1 or trees[0] is None:
        raise InputError(f"This must be one SQL expression: {sql[:200]}")
    return trees[0]


def fold_identifier(name: str) -> str:
    """Folds a name as SQL compares names, which ignores letter case and nothing else."""
    return str(DIALECT.normalize_identifier(exp.Identifier(this=name, quoted=True)).name)


class WrittenCall(NamedTuple):
    name: str
    arguments: list[exp.Expr]


# Scalar functions that have a syntax of their own: the function's name, and the keys of its arguments in the node.
CALL_SYNTAX: dict[type[exp.Expr], tuple[str, ...]] = {
    exp.Anonymous: ("",),
    exp.Concat: ("concat",),  # of texts that are written side by side
    exp.Substring: ("substring", "this", "start", "length"),
    exp.Trim: ("trim", "this", "expression"),
    exp.StrPosition: ("locate", "substr", "this", "position"),
    exp.Extract: ("", "expression"),
    exp.RegexpLike: ("regexp", "this", "expression"),
    exp.JSONExtract: ("json_extract", "this", "expression"),
    exp.JSONExtractScalar: ("json_extract_string", "this", "expression"),
    exp.TsOrDsToDatetime: ("timestamp", "this"),
    exp.CurrentTimestamp: ("now", "this"),
    exp.Localtimestamp: ("now", "this"),
    exp.Localtime: ("now", "this"),
    exp.CurrentDate: ("curdate",),
    exp.CurrentTime: ("curtime", "this"),
    exp.CurrentUser: ("user",),
}


def written_call(node: exp.Expr) -> WrittenCall | None:
    """A parsed node as a plain call, if it is a scalar function in any syntax."""
    if type(node) not in CALL_SYNTAX:
        return None
    name, *keys = CALL_SYNTAX[type(node)]
    if isinstance(node, exp.Anonymous):
        name = node.name.lower()
    elif isinstance(node, exp.Extract):
        name = _EXTRACTED.get(node.name.lower(), node.name.lower())
    elif isinstance(node, exp.Trim):
        name = {"LEADING": "ltrim", "TRAILING": "rtrim"}.get(node.text("position").upper(), name)
    return WrittenCall(name, [node.args[key] for key in keys if node.args.get(key)] + node.expressions)
