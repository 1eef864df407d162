"""Doris's SQL as Shoal reads it, and DuckDB's as Shoal writes it.

sqlglot supplies the grammar. Calls are left as they were written, by name, since functions.py gives them their meaning.
"""

import re
import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, ClassVar

from sqlglot import TokenType, exp
from sqlglot.dialects.dialect import NormalizationStrategy
from sqlglot.dialects.doris import Doris
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import ErrorLevel, ParseError, SqlglotError
from sqlglot.generators.duckdb import DuckDBGenerator
from sqlglot.parsers.doris import DorisParser
from sqlglot.tokenizer_core import Token

from shoal.editlog.errors import InputError
from shoal.expressions import duckdb_pool
from shoal.expressions.functions.registry import AGGREGATES, is_known

MAX_GENERATED_CHARACTERS = 64 << 20
TITLE = "title"  # in a projection's meta: how it was written
_OWN_SYNTAX = ("CAST", "TRY_CAST", "CONVERT", "EXTRACT", "GROUP_CONCAT", "POSITION", "SUBSTRING", "SUBSTR", "TRIM")
_PLACES = re.compile(r"\{(\d+|\*)\}")


class Template(exp.Expression, exp.Condition):
    """DuckDB's SQL, in which {0} stands for the first of `expressions`, and {*} for all."""

    arg_types: ClassVar = {"this": True, "expressions": False}


def template(text: str, *arguments: exp.Expr) -> Template:
    return Template(this=text, expressions=list(arguments))


def pointing_at(sql: str, start: int, end: int, message: str) -> InputError:
    line_start = sql.rfind("\n", 0, start) + 1
    line = sql[line_start:].partition("\n")[0].expandtabs(1).rstrip("\r")
    column = start - line_start
    skipped = max(column - 60, 0)
    marks = " " * (column - skipped) + "^" * max(min(end - start + 1, len(line) - column, 40), 1)
    place = f"Line {sql.count(chr(10), 0, start) + 1}, column {column + 1}"
    return InputError(
        f"{message.rstrip('.')}{'.' * (message[-1] != '?')} {place}:\n{line[skipped : column + 60]}\n{marks}"
    )


def blaming(node: exp.Expr | None, sql: str, message: str) -> InputError:
    """Points at the first part of a tree that knows where it was written."""
    for each in node.walk(bfs=False) if node else ():
        if sql and isinstance(start := each.meta.get("start"), int) and isinstance(each.meta.get("end"), int):
            return pointing_at(sql, start, each.meta["end"], message)
    return InputError(message)


def _by_unit(suffix: str) -> Any:
    """timestampdiff(DAY, a, b) is days_diff(b, a). Left as it is, DAY would be taken for a column."""
    return lambda args: exp.Anonymous(this=f"{args[0].name}s_{suffix}" if args else suffix, expressions=args[:0:-1])


class ExpressionParser(DorisParser):
    FUNCTIONS: ClassVar = {"TIMESTAMPDIFF": _by_unit("diff"), "TIMESTAMPADD": _by_unit("add")}
    FUNCTION_PARSERS: ClassVar = {name: DorisParser.FUNCTION_PARSERS[name] for name in _OWN_SYNTAX}

    def raise_error(self, message: str, token: Any = None) -> None:
        at: Token = token or self._curr or self._prev
        is_at_end = not (token or self._curr)
        start, end = (at.end + 1, at.end + 1) if is_at_end and at else (at.start, at.end)
        if re.search(r"Required keyword|Unexpected token|<Token|<class", message):
            message = "The statement ends too soon" if is_at_end else "This is not valid SQL here"
        raise ParseError(str(pointing_at(self.sql, start, end, message)))

    def _parse_function_call(self, *arguments: Any, **keywords: Any) -> exp.Expr | None:
        first = self._curr
        parsed = super()._parse_function_call(*arguments, **keywords)
        call = parsed
        while isinstance(call, exp.Window | exp.Filter | exp.WithinGroup | exp.IgnoreNulls | exp.RespectNulls):
            call = call.this
        if isinstance(call, exp.Anonymous):
            name = call.name.lower()
            is_aggregate = name in AGGREGATES or (not is_known(name) and duckdb_pool.pure_functions().get(name))
            named = (exp.AnonymousAggFunc if is_aggregate else exp.Anonymous)(this=name, expressions=call.expressions)
            named.meta.update(start=first.start, end=first.end)
            return named if call is parsed else call.replace(named) and parsed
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
        KEYWORDS: ClassVar = Doris.Tokenizer.KEYWORDS | {"MINUS": TokenType.EXCEPT, "CHARSET": TokenType.VAR}

    Parser = ExpressionParser


DIALECT = Shoal()
MAX_DEPTH = 100
_FRAMES_PER_LEVEL = 60  # that sqlglot may need
_DEPTH_STEPS = {TokenType.L_PAREN: 1, TokenType.L_BRACKET: 1, TokenType.R_PAREN: -1, TokenType.R_BRACKET: -1}


def tokenize(sql: str) -> list[Token]:
    try:
        tokens = DIALECT.tokenize(sql)
    except SqlglotError as error:
        raise InputError(f"A quote or a comment is not closed, near: {sql[-60:]}") from error
    depth = max(accumulate(_DEPTH_STEPS.get(each.token_type, 0) for each in tokens), default=0)
    if depth > MAX_DEPTH:
        raise InputError(f"The SQL is nested too deeply: brackets may go {MAX_DEPTH} deep. Split it up with WITH.")
    if (frame_count := depth * _FRAMES_PER_LEVEL) > sys.getrecursionlimit():
        sys.setrecursionlimit(frame_count)
    return tokens


def parse_expression(sql: str) -> exp.Expr:
    try:
        [tree] = ExpressionParser(dialect=DIALECT).parse_into(exp.Condition, tokenize(sql), sql)
    except ParseError as error:
        raise InputError(f"{sql[:200]} is not a valid expression.") from error
    assert tree is not None
    return tree


def folded(name: str) -> str:
    return str(DIALECT.normalize_identifier(exp.Identifier(this=name, quoted=True)).name)


def _write_template(writer: DuckDBGenerator, node: Template) -> str:
    texts = [writer.sql(each) for each in node.expressions]
    if len(_PLACES.findall(node.this)) * max(map(len, texts), default=0) > MAX_GENERATED_CHARACTERS:
        raise InputError("The statement nests too many functions. Compute the inner ones in a subquery.")
    filled = _PLACES.sub(lambda place: ", ".join(texts) if place[1] == "*" else f"({texts[int(place[1])]})", node.this)
    return f"({filled})"


def _write_lateral(writer: DuckDBGenerator, node: exp.Lateral) -> str:
    if not node.args.get("view"):
        return writer.lateral_sql(node)
    return f"UNNEST({writer.sql(node.this)}) AS {writer.sql(node, 'alias')}"


def _write_call(writer: DuckDBGenerator, node: exp.Expr) -> str:
    return f"{node.name}({', '.join(writer.sql(each) for each in node.expressions)})"


class _Writer(DuckDBGenerator):
    TRANSFORMS: ClassVar = {
        **DuckDBGenerator.TRANSFORMS,
        Template: _write_template,
        exp.Lateral: _write_lateral,
        exp.Anonymous: _write_call,
        exp.AnonymousAggFunc: _write_call,
    }


_DUCKDB = DuckDB()


def for_duckdb(tree: exp.Expr) -> str:
    try:
        return _Writer(dialect=_DUCKDB, unsupported_level=ErrorLevel.RAISE, comments=False).generate(tree)
    except SqlglotError as error:
        raise InputError(f"That cannot be run here: {error}") from error


def quoted_column(name: str, table: str | None = None) -> exp.Column:
    return exp.column(name, table, quoted=True)


def conjuncts(condition: exp.Expr | None) -> Sequence[exp.Expr]:
    found, pending = [], [condition] if condition else []
    while pending:
        node = pending.pop()
        if isinstance(node, exp.And):
            pending += [node.right, node.left]
        elif isinstance(node, exp.Paren | exp.Where):
            pending.append(node.this)
        else:
            found.append(node)
    return found
