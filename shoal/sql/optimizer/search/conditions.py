"""Turns the conditions of SQL on one table into those that a search can test."""

import re
from collections.abc import Sequence
from datetime import date
from decimal import Context, Decimal
from typing import Any, NamedTuple

import numpy as np
from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.catalog.schema import Column
from shoal.catalog.values import MAX_BOUND
from shoal.editlog.errors import InputError
from shoal.expressions.functions.nested.array_numbers import VECTOR, numbers_in
from shoal.expressions.functions.text.matching import ANALYZER, MATCH, OPERATOR, SEARCH_STRING, VALUE
from shoal.expressions.nodes import Call, as_call
from shoal.native.working_arrays import Floats
from shoal.search.conditions import And, Condition, HasValue, IsNull, Match, MayContain, Near, Not, Or
from shoal.search.indexes.definitions import L2_DISTANCE, SearchIndex, TermIndex, VectorIndex, has_terms, searched_type
from shoal.search.indexes.vectors import MAX_MAGNITUDE, Effort
from shoal.search.nearness import Nearness
from shoal.search.terms import Between, OneOf, TermTest, has_surrogate
from shoal.search.text.analyzer import WHOLE_VALUES, Analyzer
from shoal.search.text.query import text_query
from shoal.sql.optimizer.predicate_pushdown import MIRRORED, OPERATORS, constant, written
from shoal.sql.planner.domains import Test, domain_of
from shoal.sql.planner.plan import reference_to
from shoal.types import dtypes

_EXACT = Context(prec=200)


class Translated(NamedTuple):
    condition: Condition
    is_exact: bool = True  # Otherwise it marks every row that passes, and perhaps others.


def _of_text(operator: str, text: str) -> TermTest:
    following = f"{text}\0"
    bounds = {"<": ("", text), "<=": ("", following), ">": (following, None), ">=": (text, None)}
    return OneOf((text,)) if operator == "==" else Between(*bounds[operator])


def _term_test(operator: str, value: Any, dtype: ColumnType) -> TermTest | None:
    """It is None unless the comparison of terms is surely that of the values."""
    if dtype.is_plain_text:
        return _of_text(operator, value) if isinstance(value, str) and not has_surrogate(value) else None
    if not isinstance(value, date if dtype.is_time else int | Decimal) or getattr(value, "tzinfo", None):
        return None
    if dtype.is_decimal and not isinstance(value, date):
        value = Decimal(value).scaleb(dtype.stored.scale or 0, _EXACT)
    stored_as = Column(0, "", dtype if dtype.is_time else dtypes.BIGINT)
    for low, high in domain_of(Test(operator, value), stored_as).intervals:
        return OneOf((low,)) if low == high else Between(low, None if high >= MAX_BOUND else high + 1)
    return OneOf(())


def _one_of(values: Sequence[Any], dtype: ColumnType) -> TermTest | None:
    tests = [_term_test("==", each, dtype) for each in values]
    if None in tests:
        return None
    return OneOf(tuple(term for each in tests if isinstance(each, OneOf) for term in each.values))


def _unconverted(node: exp.Expr) -> exp.Expr:
    return vector.expressions[0] if (vector := as_call(node, VECTOR)) else node


def _vector(node: exp.Expr) -> list[Any] | None:
    if (text := _unconverted(node)).is_string:
        return numbers_in(text.name)
    return value if isinstance(value := constant(node), list) and None not in value else None


class ConditionReader:
    def __init__(self, alias: str, columns: dict[str, Column], indexes: Sequence[SearchIndex], effort: Effort) -> None:
        self._alias, self._columns, self._indexes, self._effort = alias, columns, indexes, effort

    def column(self, node: exp.Expr) -> Column | None:
        alias, name = reference_to(node.unnest()) or ("", "")
        return self._columns.get(name) if alias == self._alias else None

    def _index(self, column: Column, analyzer: Analyzer = WHOLE_VALUES) -> TermIndex:
        """The declared one, or else one without a name, whose terms are worked out from the column."""
        wanted = TermIndex("", column, analyzer)
        return next((each for each in self._indexes if each[1:] == wanted[1:] and isinstance(each, TermIndex)), wanted)

    def match(self, node: Call) -> Match | None:
        column, text = self.column(node.expressions[VALUE]), constant(node.expressions[SEARCH_STRING])
        if column is None or not isinstance(text, str):
            return None
        analyzer = Analyzer.from_text(node.expressions[ANALYZER].name)
        return Match(
            self._index(column, analyzer),
            text_query(node.expressions[OPERATOR].name, text, analyzer, column.type.is_array),
        )

    def nearness(self, node: exp.Expr) -> Nearness | None:
        """That of an approximate distance between an indexed column and a constant."""
        for index in self._indexes:
            if isinstance(index, VectorIndex) and (call := as_call(node.unnest(), f"{index.metric}_approximate")):
                for column, other in (call.expressions, call.expressions[::-1]):
                    if self.column(_unconverted(column)) == index.column and (numbers := _vector(other)):
                        return self._nearness_to(index, np.array(numbers, np.float64))
        return None

    def _nearness_to(self, index: VectorIndex, query: Floats) -> Nearness | None:
        if len(query) != index.dimension_count:
            lengths = f"{index.dimension_count} numbers, and the query's has {len(query)}"
            raise InputError(f"The vectors of {index.column.name} have {lengths}. Give one of that length.")
        return Nearness(index, query, self._effort) if (abs(query) <= MAX_MAGNITUDE).all() else None

    def near(self, node: exp.Expr) -> Near | None:
        """A bound on a distance. What is far is most rows, so an index would not help with that."""
        if not isinstance(node, exp.LT | exp.LTE | exp.GT | exp.GTE):
            return None
        operator = OPERATORS[type(node)]
        for value, other, own in (
            (node.this, node.expression, operator),
            (node.expression, node.this, operator.translate(MIRRORED)),
        ):
            nearness = self.nearness(value)
            if nearness is None or (own[0] == "<") != (nearness.index.metric == L2_DISTANCE):
                continue
            if isinstance(bound := constant(other), int | float | Decimal):
                return Near(nearness, float(bound), includes_bound=own.endswith("="))
        return None

    def _has_value(self, column: Column | None, test: TermTest | None) -> Condition | None:
        return HasValue(self._index(column), test) if column and test else None

    def _comparison(self, operator: str, left: exp.Expr, right: exp.Expr) -> Condition | None:
        if self.column(left) is None:
            left, right, operator = right, left, operator if operator == "<>" else operator.translate(MIRRORED)
        if (column := self.column(left)) is None or not has_terms(column.type):
            return None
        found = self._has_value(column, _term_test(operator.replace("<>", "=="), constant(right), column.type))
        return Not(found) if found and operator == "<>" else found

    def _of_values(self, node: exp.Expr) -> Condition | None:
        """Leaves out the NOT of NOT IN, NOT BETWEEN and IS NOT NULL."""
        if type(node) in OPERATORS and not isinstance(node, exp.NullSafeEQ):
            return self._comparison(OPERATORS[type(node)], node.this, node.expression)
        if isinstance(node, exp.Between) and not node.args.get("symmetric"):
            low = self._comparison(">=", node.this, node.args["low"])
            high = self._comparison("<=", node.this, node.args["high"])
            return one_range(low, high) or And((low, high)) if low and high else None
        contains = as_call(node, "array_contains")
        if contains and (array := self.column(contains.expressions[0])) and has_terms(searched_type(array.type)):
            return self._has_value(array, _one_of([constant(contains.expressions[1])], searched_type(array.type)))
        if not isinstance(node, exp.In | exp.Is) or (column := self.column(node.this)) is None:
            return None
        if isinstance(node, exp.Is):
            is_null_test = isinstance(node.expression, exp.Null) and has_terms(searched_type(column.type))
            return IsNull(self._index(column)) if is_null_test else None
        if not node.expressions or not has_terms(column.type):
            return None
        return self._has_value(column, _one_of(list(map(written, node.expressions)), column.type))

    def _may_contain(self, node: exp.Expr) -> Condition | None:
        """A pattern with an escape in it is within an `Escape`, and so is left alone."""
        if not isinstance(node, exp.Like) or node.args.get("negate") or not node.expression.is_string:
            return None
        column, substrings = self.column(node.this), re.split("[%_]", node.expression.name)
        own = (each for each in self._indexes if isinstance(each, TermIndex) and each.column == column)
        return next(filter(None, (MayContain.of(each, substrings) for each in own if each.gram_size)), None)

    def _may_overlap(self, node: exp.Expr) -> Condition | None:
        """A NULL item makes arrays_overlap() NULL, and the index has none of those."""
        overlap = as_call(node, "arrays_overlap")
        if not (overlap and (array := self.column(overlap.expressions[0])) and has_terms(searched_type(array.type))):
            return None
        items = constant(overlap.expressions[1])
        return self._has_value(array, _one_of(items, searched_type(array.type))) if isinstance(items, list) else None

    def _joined(self, node: exp.And | exp.Or) -> Translated | None:
        parts = [self.read(each) for each in node.flatten()]
        known = [each for each in parts if each]
        is_exact = len(known) == len(parts) and all(each.is_exact for each in known)
        if isinstance(node, exp.And):
            return Translated(And(tuple(each.condition for each in known)), is_exact) if known else None
        return Translated(Or(tuple(each.condition for each in known)), is_exact) if len(known) == len(parts) else None

    def read(self, node: exp.Expr) -> Translated | None:
        node = node.unnest()
        if isinstance(node, exp.And | exp.Or):
            return self._joined(node)
        if isinstance(node, exp.Not):
            inner = self.read(node.this)
            return Translated(Not(inner.condition)) if inner and inner.is_exact else None
        match = as_call(node, MATCH)
        if exact := self.match(match) if match else self._of_values(node):
            return Translated(Not(exact) if node.args.get("negate") else exact)
        likely = self._may_contain(node) or self._may_overlap(node)
        return Translated(likely, is_exact=False) if likely else None


def one_range(first: Condition, second: Condition) -> HasValue | None:
    """Makes two ends of a range one look-up, since each alone may have half the rows."""
    if not (isinstance(first, HasValue) and isinstance(second, HasValue) and first.index == second.index):
        return None
    ours, theirs = first.test, second.test
    if not (isinstance(ours, Between) and isinstance(theirs, Between)) or first.index.column.type.is_array:
        return None
    high = min((each.high for each in (ours, theirs) if each.high is not None), default=None)
    return HasValue(first.index, Between(max(ours.low, theirs.low), high))
