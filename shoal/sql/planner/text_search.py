"""Gives each MATCH the analyzer of the column that it searches, and ties each score() to its table and its MATCHes."""

from collections.abc import Iterator

from sqlglot import exp

from shoal.catalog.schema import Column
from shoal.editlog.errors import InputError
from shoal.expressions.deep_stack import recursive
from shoal.expressions.functions.text import matching
from shoal.expressions.functions.text.matching import ANALYZER, MATCH, OPERATOR, SEARCH_STRING, VALUE
from shoal.expressions.nodes import Call, as_call, quoted_column
from shoal.search.indexes.definitions import TermIndex, searched_type
from shoal.search.picking import SCORE
from shoal.search.text.analyzer import DEFAULT, NONE, Analyzer
from shoal.search.text.query import REGEXP, text_query
from shoal.sql.planner import grouping, shapes
from shoal.sql.planner.plan import QueryPlan, Scan, TableScan, grouping_sets, own_nodes, reference_to, sources_of
from shoal.storage.key_models import merges_on_read


def _joined(node: exp.Expr) -> Iterator[exp.Expr]:
    """All the sources of a SELECT, those within brackets too."""
    first = node.args.get("from_")
    for source in (*([first.this] if first else ()), *(join.this for join in node.args.get("joins") or ())):
        while shapes.is_bracketed_join(source):
            yield from _joined(source)
            source = source.this
        yield source
        yield from _joined(source) if source.args.get("joins") else ()


def _source_of(column: exp.Column) -> exp.Expr | None:
    select = column.parent_select
    while select is not None:
        if found := [each for each in _joined(select) if each.alias_or_name == column.table]:
            return found[0]
        select = select.parent_select
    return None


def _analyzers_of(scan: TableScan, column: Column) -> list[Analyzer]:
    own = (each for each in scan.indexes if isinstance(each, TermIndex) and each.column == column)
    return [each.analyzer for each in own if not each.gram_size]


class _Tracer:
    """Follows a value back through subqueries, unions and views, and finds the analyzers of the texts in it."""

    def __init__(self, plan: QueryPlan, wanted_parser: str | None) -> None:
        self._plan, self._wanted_parser, self._seen = plan, wanted_parser, set[tuple[int, bool]]()
        self.found: set[Analyzer] = set()

    @recursive
    def value(self, node: exp.Expr, *, is_plain: bool) -> None:
        """A plain value is a column's own. An index of whole values says nothing of what is computed from them."""
        if (id(node), is_plain) in self._seen:
            return
        self._seen.add((id(node), is_plain))
        is_plain = is_plain and isinstance(node.unalias().unnest(), exp.Column)
        for each in own_nodes(node):
            if isinstance(each, exp.Query):
                self._result(each, 0, is_plain=False)
            elif isinstance(each, exp.Column) and (source := _source_of(each)) is not None:
                self._column(source, each.name, is_plain=is_plain)

    def _result(self, query: exp.Expr, place: int, *, is_plain: bool) -> None:
        pending = [query]
        while pending:
            query = pending.pop()
            if isinstance(query, exp.Select):
                self.value(query.expressions[place], is_plain=is_plain)
            else:
                pending += [query.this, query.expression] if isinstance(query, exp.Union) else [query.this]

    def _stored(self, scan: TableScan, column: Column, *, is_plain: bool) -> None:
        own = [each for each in _analyzers_of(scan, column) if self._wanted_parser in (None, each.parser)]
        with_parser = [each for each in own if each.parser != NONE]
        if searched_type(column.type).is_text and (own or self._wanted_parser is None):
            self.found.add([*with_parser, *(own if is_plain else ()), DEFAULT][0])

    def _column(self, source: exp.Expr, name: str, *, is_plain: bool) -> None:
        renamed, query = source.alias_column_names, source.this
        if scan := self._plan.table_scan_of(source):
            column = list(scan.columns.values())[renamed.index(name)] if name in renamed else scan.columns[name]
            self._stored(scan, column, is_plain=is_plain)
            return
        if isinstance(source, exp.Table):
            query = next((each.this for each in self._plan.query.find_all(exp.CTE) if each.alias == source.name), None)
        if isinstance(query, exp.Query) and name in (names := [*renamed, *query.named_selects[len(renamed) :]]):
            self._result(query, names.index(name), is_plain=is_plain)
        elif isinstance(source, exp.Lateral | exp.Unnest):
            for each in source.expressions or [source.this]:
                self.value(each, is_plain=False)


def _bind_analyzer(plan: QueryPlan, match: Call) -> None:
    """USING ANALYZER picks among a column's indexes, with all their properties, and otherwise is that parser alone."""
    written = match.expressions[ANALYZER].name
    named = Analyzer.from_text(written) if written else None
    (tracer := _Tracer(plan, named.parser if named else None)).value(match.expressions[VALUE], is_plain=True)
    found = {each for each in tracer.found if named is None or each.parser == named.parser}
    if len(found) > 1 and named is None:
        parsers = ", ".join(sorted(each.parser for each in found))
        raise InputError(f"This MATCH is of texts with different parsers ({parsers}). Add USING ANALYZER and one.")
    analyzer = found.pop() if len(found) == 1 else named or DEFAULT
    analyzer.require_usable()
    match.expressions[ANALYZER].set("this", analyzer.text)
    if (search_string := match.expressions[SEARCH_STRING]).is_string:  # Its mistakes show before any row is read.
        text_query(
            match.expressions[OPERATOR].name, search_string.name, analyzer, match.arguments[VALUE].dtype.is_array
        )


def _scoring(condition: exp.Expr | None) -> Iterator[Call]:
    """As in Doris, a MATCH adds no score if it is negated, is of a regular expression, or is of whole values."""
    joining = exp.Where | exp.Paren | exp.And | exp.Or
    for node in condition.walk(bfs=False, prune=lambda node: not isinstance(node, joining)) if condition else ():
        match = as_call(node, MATCH)
        if match is None or match.expressions[OPERATOR].name == REGEXP:
            continue
        if Analyzer.from_text(match.expressions[ANALYZER].name).parser != NONE:
            yield match


def _scored_table(plan: QueryPlan, select: exp.Select) -> str:
    """Notes the MATCHes on their scan, and returns its alias."""
    if not (matches := list(_scoring(select.args.get("where")))):
        raise InputError(
            "score() needs a MATCH of words as a condition in the WHERE of its own SELECT. One that is negated, "
            "MATCH_REGEXP, and one on an index without a parser give no score."
        )
    aliases = {(reference_to(each.expressions[VALUE]) or [""])[0] for each in matches}
    sources = [each for each in sources_of(select) if {each.alias_or_name} == aliases and not each.alias_column_names]
    if not sources or (scan := plan.table_scan_of(sources[0])) is None:
        raise InputError(
            "With score(), every MATCH must be of a plain column of one table, and not of a view, a subquery or a "
            "join in brackets. Select score() beside that table, in a subquery of its own."
        )
    if isinstance(scan, Scan) and merges_on_read(scan.table.schema):
        raise InputError(f"score() is not supported on {scan.table.name}, an AGGREGATE table. Search a UNIQUE one.")
    scan.scored = [each.copy() for each in matches]
    scan.columns = scan.columns | {SCORE.name: SCORE}
    return aliases.pop()


def _bind_scores(plan: QueryPlan, select: exp.Select, scores: list[Call]) -> None:
    alias = _scored_table(plan, select)
    for each in scores:
        each.replace(quoted_column(SCORE.name, alias))
    if (sets := grouping_sets(select)) is not None:
        keys = {key.unnest() for own in sets for key in own}
        clauses = filter(None, (*select.expressions, *map(select.args.get, ("having", "qualify", "order"))))
        if any(grouping.loose_column(each, keys, [alias]) for each in clauses):
            raise InputError("score() is neither grouped by nor aggregated. Use max(score()) or sum(score()).")


def bind_searches(plan: QueryPlan) -> None:
    calls = [each for each in plan.query.find_all(Call) if each.this in (MATCH, matching.SCORE)]
    scores: dict[int, tuple[exp.Select, list[Call]]] = {}
    for each in calls:
        if each.this == MATCH:
            plan.has_match = True
            _bind_analyzer(plan, each)
        elif select := each.parent_select:
            scores.setdefault(id(select), (select, []))[1].append(each)
    for select, own in scores.values():
        _bind_scores(plan, select, own)
