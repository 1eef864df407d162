"""Which views would serve a log of queries: dimensions ranked by use, and tiers of them under a budget of rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, NotRequired, TypedDict

from sqlglot import exp

from shoal.catalog.schema import View
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError, ShoalError
from shoal.recovery.progress import Progress
from shoal.sql.advisor.workload import Need, Subject, needs_of
from shoal.sql.optimizer import choose_view
from shoal.sql.optimizer.view_rewrite import MismatchError
from shoal.sql.parser.ast import AddView, Alter, Query
from shoal.sql.parser.quoting import identifier, literal
from shoal.sql.parser.statements import count_parameters, parse
from shoal.sql.planner.views import define_view
from shoal.sql.session import Session
from shoal.storage.partitions.details import described

DEFAULT_COVERAGE, DEFAULT_MAX_VALUES = 0.8, 500
BUDGET_FACTOR = 8  # the default budget, in the table's rows
_SAMPLE_ROWS = 1_000_000
_MAX_TIER_COUNT, _MIN_SAVING = 3, 0.3
_MAX_DIMENSION_COUNT, _MAX_MEASURE_COUNT = 40, 100
_TAG = "item"


class Limits(NamedTuple):
    coverage: float = DEFAULT_COVERAGE
    row_budget: int | None = None
    max_values: int = DEFAULT_MAX_VALUES


class DimensionAdvice(TypedDict):
    dimension: str
    uses: int
    values: int
    left_out: bool


class CurvePoint(TypedDict):
    dimensions: int
    rows: int
    coverage: float
    added: str | None  # The dimension that the point before this one lacks.


class ProposedView(TypedDict):
    dimensions: int
    rows: int
    coverage: float
    sql: str
    exists: NotRequired[bool]  # `advise` fills this in.


class TableAdvice(TypedDict):
    table: str
    exploded: str | None
    queries: int
    table_rows: int
    row_budget: int
    dimensions: list[DimensionAdvice]
    curve: list[CurvePoint]
    views: list[ProposedView]


class Advice(TypedDict):
    """What `shoal advise` prints as JSON."""

    queries: int
    coverage: float | None
    tables: list[TableAdvice]
    notes: list[str]


class Point(NamedTuple):
    """The size and the coverage of a view that has the first so many dimensions."""

    dimensions: int
    rows: int
    coverage: float


def _full_name(table: Table) -> str:
    return ".".join(map(identifier, table.name.split(".")))


def _lateral(subject: Subject) -> str:
    return (
        f" LATERAL VIEW explode_split({subject.listed}, {literal(subject.separator)}) items AS {_TAG}"
        if subject.listed
        else ""
    )


class _Estimator:
    """Estimates the sizes of views from the largest partition.

    Groups are sampled whole, by item or by hash, so that counts scale up fairly.
    """

    def __init__(self, session: Session, table: Table, subject: Subject) -> None:
        snapshot = session.engine.home.snapshot()
        partitions, rowsets = snapshot.partitions(table), snapshot.rowsets(table)
        sizes = Counter[int]()
        rowsets["rows"] = snapshot.row_counts(rowsets)
        for partition_id, rows in rowsets[["partition_id", "rows"]].tolist():
            sizes[partition_id] += rows
        [(largest, self._rows)] = sizes.most_common(1) or [(0, 0)]
        names = [name for name, *_ in described(snapshot, table, partitions[partitions["id"] == largest])]
        self._source = _full_name(table) + "".join(f" PARTITION ({identifier(name)})" for name in names)
        self._session = session
        self._subject = subject
        self.table_rows = sizes.total()

    def _row(self, items: Iterable[str], rest: str = "") -> list[Any]:
        return [
            each[0].as_py()
            for each in self._session.sql(f"SELECT {', '.join(items)} FROM {self._source}{rest}").columns
        ]

    def value_counts(self, dimensions: Sequence[str]) -> list[int]:
        return [self._row([f"count(DISTINCT {each})"])[0] for each in dimensions]

    def view_rows(self, dimensions: Sequence[str]) -> list[int]:
        """Estimates the rows of a view with none of the dimensions, with the first, and so on."""
        rest = _lateral(self._subject)
        share = 1.0
        step = self._rows // _SAMPLE_ROWS + 1
        if rest:
            found = self._session.sql(
                f"SELECT {_TAG}, count(*) FROM {self._source}{rest} GROUP BY 1 ORDER BY 2 DESC, 1"
            )
            items, counts = (each.to_pylist() for each in found.columns)
            step = max(min(sum(counts) // _SAMPLE_ROWS + 1, len(items)), len(items) // 1000 + 1)
            chosen = slice(step // 2, None, step)
            rest += f" WHERE {_TAG} IN ({', '.join(map(literal, items[chosen])) or 'NULL'})"
            share = sum(counts[chosen]) / max(sum(counts), 1) or 1
            step = 1
        hashes = [f"hash({each})" for each in accumulate([_TAG if rest else "0", *dimensions], "{}, {}".format)]
        counts = self._row((f"count(DISTINCT if({each} % {step} = 0, {each}, NULL))" for each in hashes), rest)
        scaled = (math.ceil(max(each * step, 1) / share * self.table_rows / max(self._rows, 1)) for each in counts)
        return list(accumulate(scaled, max))


def _choose_tiers(curve: list[Point], query_count: int, target: float, budget: int, most_rows: float) -> list[Point]:
    """Chooses the views to propose.

    The widest has some room to spare, since the next queries will not be quite these.
    """

    def is_enough(point: Point) -> bool:
        return point.coverage - 2 * math.sqrt(point.coverage * (1 - point.coverage) / query_count) >= target

    possible = [each for each in curve if each.coverage and each.rows <= min(budget, most_rows)]
    if not possible:
        return []
    tiers = [next(filter(is_enough, possible), None) or max(possible, key=lambda each: each.coverage)]

    def rows_read(chosen: list[Point]) -> float:
        """Returns the rows that the average query reads, if it takes the narrowest view that covers it."""
        return sum(
            (wide.coverage - narrow.coverage) * wide.rows
            for narrow, wide in pairwise([Point(0, 0, 0), *sorted(chosen)])
        )

    while len(tiers) < _MAX_TIER_COUNT:
        room = budget - sum(each.rows for each in tiers)
        options = [[*tiers, each] for each in possible if each < max(tiers) and each.rows <= room]
        if rows_read(best := min(options, key=rows_read, default=tiers)) > (1 - _MIN_SAVING) * rows_read(tiers):
            break
        tiers = best
    return sorted(tiers)


def _statement(
    table: Table, subject: Subject, dimensions: Sequence[str], measures: Sequence[str], taken: set[str]
) -> str:
    key_list = [_TAG, *dimensions] if subject.listed else dimensions
    stem = f"{table.name.partition('.')[2][:200]}_by_{len(key_list)}"
    name = next(each for each in (stem, *(f"{stem}_{n}" for n in range(2, 999))) if each not in taken)
    taken.add(name)
    keys = ", ".join(key_list)
    select = f"SELECT {', '.join(filter(None, [keys, *measures]))}\nFROM {_full_name(table)}{_lateral(subject)}"
    if keys:
        select += f"\nGROUP BY {keys}"
    return f"CREATE MATERIALIZED VIEW {identifier(name)} AS\n{select}"


def _advise_on(
    session: Session, table: Table, subject: Subject, needs: list[Need], limits: Limits, taken: set[str]
) -> TableAdvice:
    uses = Counter(each for need in needs for each in sorted(need.dimensions))
    estimator = _Estimator(session, table, subject)
    ranked = [each for each, _ in uses.most_common(_MAX_DIMENSION_COUNT)]
    values = dict(zip(ranked, estimator.value_counts(ranked), strict=True))
    kept = [each for each in ranked if values[each] <= limits.max_values]
    servable = [need for need in needs if need.is_servable]
    curve = [
        Point(count, rows, sum(need.dimensions <= set(kept[:count]) for need in servable) / len(needs))
        for count, rows in enumerate(estimator.view_rows(kept))
    ]
    budget = limits.row_budget or BUDGET_FACTOR * estimator.table_rows
    # An exploded view is read one item at a time. Any other has to be smaller than its table to be of use.
    tiers = _choose_tiers(
        curve, len(needs), limits.coverage, budget, math.inf if subject.listed else estimator.table_rows / 2
    )
    measures = Counter(each for need in servable for each in sorted(need.measures))
    wanted = [each for each, _ in measures.most_common(_MAX_MEASURE_COUNT)] or ["count(*)"]
    return {
        "table": table.name,
        "exploded": subject.listed or None,
        "queries": len(needs),
        "table_rows": estimator.table_rows,
        "row_budget": budget,
        "dimensions": [
            {"dimension": each, "uses": uses[each], "values": values[each], "left_out": each not in kept}
            for each in ranked
        ],
        "curve": [
            {"dimensions": count, "rows": rows, "coverage": coverage, "added": kept[count - 1] if count else None}
            for count, rows, coverage in curve
        ],
        "views": [
            {
                "dimensions": count,
                "rows": rows,
                "coverage": coverage,
                "sql": _statement(table, subject, kept[:count], wanted, taken),
            }
            for count, rows, coverage in tiers
        ],
    }


def _trial_view(session: Session, sql: str) -> View:
    [(statement, *_)] = parse(sql)
    assert isinstance(statement, Alter)
    [clause] = statement.clauses
    assert isinstance(clause, AddView)
    context = session.context()
    schema = context.table(session.engine.home.snapshot(), statement.table).schema
    definition = define_view(clause.query, schema, context.variables.zone, lambda sql: 1)
    return View(0, clause.name, clause.text, definition.encode())


def _is_answered(session: Session, database: str, query: Query, views: dict[int, list[View]]) -> bool:
    """Whether the planner would answer the query from one of these views."""
    session.database = database
    plan = session.context().bind(query, session.engine.home.snapshot())
    for select in plan.query.find_all(exp.Select):
        if (first := select.args.get("from_")) and (scan := plan.scan_of(first.this)):
            for view in views.get(scan.table.id, ()):
                with suppress(MismatchError):
                    return bool(choose_view.match(select, scan, view))
    return False


def _understood(statements: Iterable[tuple[str, str]], notes: Counter[str]) -> Iterator[tuple[str, Query, int]]:
    for (database, text), count in Counter(statements).items():
        try:
            yield from (
                (database, each.statement, count)
                for each in parse(text, ["0"] * count_parameters(text))
                if isinstance(each.statement, Query)
            )
        except InputError:
            notes["could not be parsed, and were left out"] += count


def advise(session: Session, statements: Iterable[tuple[str, str]], limits: Limits, progress: Progress) -> Advice:
    """`statements` are pairs of a default database and SQL."""
    snapshot = session.engine.home.snapshot()
    notes = Counter[str]()
    by_subject = defaultdict[Subject, list[Need]](list)
    queries = []
    for database, query, count in _understood(statements, notes):
        found = list(needs_of(query.tree, database, snapshot))
        if found:
            queries.append((database, query, count))
        for subject, need in found:
            by_subject[subject] += [need] * count
            notes.update(dict.fromkeys(need.remarks, count))
    advice = []
    views = defaultdict[int, list[View]](list)
    taken = defaultdict[int, set[str]](set)
    for done, (subject, needs) in enumerate(sorted(by_subject.items(), key=lambda pair: -len(pair[1]))):
        progress("Estimating rollups", done, len(by_subject))
        table = snapshot.table_by_id(subject.table_id)
        taken[table.id] |= {view.name for view in table.schema.views}
        advice.append(own := _advise_on(session, table, subject, needs, limits, taken[table.id]))
        for each in own["views"]:
            views[table.id].append(view := _trial_view(session, each["sql"]))
            each["exists"] = any(view.text == other.text for other in table.schema.views)
    answered = 0
    for database, query, count in queries:
        with suppress(ShoalError):
            if _is_answered(session, database, query, views):
                answered += count
    total = sum(count for *_, count in queries)
    remarks = [f"{count:,} queries {text}" for text, count in notes.items()]
    if total and answered < limits.coverage * total:
        remarks.append(
            f"The views cover less than {limits.coverage:.0%} of the queries. See the curve, "
            f"--row-budget and --max-values"
        )
    return {
        "queries": total,
        "coverage": answered / total if total else None,
        "tables": advice,
        "notes": [f"{each}." for each in remarks],
    }
