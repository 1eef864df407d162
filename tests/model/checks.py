"""What is asked of Shoal after a step, beside the answer that the model gives. To add a query, add a `@question`."""

import random
from collections import Counter
from collections.abc import Callable, Iterator

import shoal
from tests import plain_search
from tests.model.model import AGGREGATE, Model, Table, aggregate, grouped, has_negative_item
from tests.model.system import ASYNCHRONOUS, HISTORY_TABLE, LOGICAL, RESULTS_TABLE, System

Question = tuple[str, list[tuple]]  # a query, and its rows in any order
QUESTIONS: list[Callable[[Table, Table], Question]] = []


def question(make: Callable[[Table, Table], Question]) -> Callable[[Table, Table], Question]:
    """`make` is given the table to check, and a partner: of its colocate group if it has one."""
    QUESTIONS.append(make)
    return make


def _distinct_count(rows: list[dict], name: str) -> int:
    return len({row[name] for row in rows} - {None})


def contents(table: Table) -> Question:
    rows = [tuple(row[name] for name in table.columns) for row in table.rows()]
    return f"SELECT {', '.join(table.columns)} FROM {table.name}", rows


@question
def join(table: Table, partner: Table) -> Question:
    theirs = grouped(partner.rows(), "uid")
    ours = grouped((row for row in table.rows() if row["uid"] is not None), "uid")
    return (
        f"SELECT a.uid, count(*) FROM {table.name} a JOIN {partner.name} b ON a.uid = b.uid GROUP BY a.uid",
        [(*user, len(rows) * len(theirs[user])) for user, rows in ours.items() if user in theirs],
    )


@question
def size_of_join(table: Table, partner: Table) -> Question:
    """It shows no id, so slots can stand in for them."""
    size = sum(count for _, count in join(table, partner)[1])
    return f"SELECT count(*) FROM {table.name} a JOIN {partner.name} b ON a.uid = b.uid", [(size,)]


@question
def users_by_group(table: Table, partner: Table) -> Question:
    return (
        f"SELECT grp, count(DISTINCT uid), count(*) FROM {table.name} GROUP BY grp",
        [(*group, _distinct_count(rows, "uid"), len(rows)) for group, rows in grouped(table.rows(), "grp").items()],
    )


@question
def one_user(table: Table, partner: Table) -> Question:
    user = max((row["uid"] or 0 for row in table.rows()), default=0)
    rows = [(row["part"], row["n"]) for row in table.rows() if row["uid"] == user]
    return f"SELECT part, n FROM {table.name} WHERE uid = {user}", rows


def _by_part(table: Table, expression: str, compute: Callable[[list[dict]], object]) -> Question:
    rows = [(*part, compute(own)) for part, own in grouped(table.rows(), "part").items()]
    return f"SELECT part, {expression} FROM {table.name} GROUP BY part", rows


@question
def totals(table: Table, partner: Table) -> Question:
    return _by_part(table, "sum(n)", lambda rows: aggregate("SUM", (row["n"] for row in rows)))


@question
def distinct_groups(table: Table, partner: Table) -> Question:
    return _by_part(table, "count(DISTINCT grp)", lambda rows: _distinct_count(rows, "grp"))


@question
def distinct_items(table: Table, partner: Table) -> Question:
    expression = "count(DISTINCT item)" if has_negative_item(table.rows()) else "bitmap_union_count(to_bitmap(item))"
    return _by_part(table, expression, lambda rows: _distinct_count(rows, "item"))


@question
def one_partition(table: Table, partner: Table) -> Question:
    rows = [(row["part"], row["uid"], row["n"]) for row in table.rows() if row["part"] == 10]
    return f"SELECT part, uid, n FROM {table.name} WHERE part = 10", rows


@question
def by_indexed_values(table: Table, partner: Table) -> Question:
    rows = [(row["uid"], row["n"]) for row in table.rows() if row["item"] == 3 or (row["n"] or 0) > 90]
    return f"SELECT uid, n FROM {table.name} WHERE item = 3 OR n > 90", rows


@question
def search(table: Table, partner: Table) -> Question:
    """With the parser named, the answer is the same whichever indexes the table has."""
    texts, where = [row["grp"] for row in table.rows()], "grp MATCH 'a c' USING ANALYZER english"
    found = [row for row in table.rows() if plain_search.matches("ANY", "a c", row["grp"])]
    if table.kind == AGGREGATE:
        return f"SELECT uid FROM {table.name} WHERE {where}", [(row["uid"],) for row in found]
    score = plain_search.scorer("ANY", "a c", texts)
    return f"SELECT uid, score() FROM {table.name} WHERE {where}", [(row["uid"], score(row["grp"])) for row in found]


def _totals_of_logical_view(table: Table, partner: Table) -> Question:
    sql, rows = totals(table, partner)
    return sql.replace(table.name, LOGICAL + table.name), rows


# The question that each kind of view can answer.
_OF_VIEW = {
    "totals": totals,
    "users": users_by_group,
    "groups": distinct_groups,
    "items": distinct_items,
    "sorted": one_partition,
}


def _rounded(row: tuple) -> tuple:
    return tuple(float(f"{value:.9g}") if isinstance(value, float) else value for value in row)


def _compare(what: str, got: list[tuple], expected: list[tuple]) -> Iterator[str]:
    got, expected = Counter(map(_rounded, got)), Counter(map(_rounded, expected))
    if got != expected:
        lacking, extra = list((expected - got).elements()), list((got - expected).elements())
        yield f"{what}\n    lacks {lacking[:12]}\n    and has, beyond the model, {extra[:12]}"


class Inspection:
    """Of the home as a step has left it. Several models can be held against it, and each query is run once."""

    def __init__(self, system: System, tables: list[str], seed: str, *, is_thorough: bool) -> None:
        self._system, self._tables, self._seed, self._is_thorough = system, tables, seed, is_thorough
        self._answers: dict[tuple[str, str], list[dict]] = {}
        self._experiments: dict[tuple[str, str], dict] = {}
        self._walks: dict[tuple[str, str], list] = {}

    def first_difference(self, model: Model) -> str | None:
        try:
            return next(self._differences(model), None)
        except shoal.InputError as error:  # such as a column that only this model has
            return f"A check was refused: {error}"

    def _rows(self, sql: str, rules: str = "on") -> list[dict]:
        if (sql, rules) not in self._answers:
            self._answers[sql, rules] = self._system.sessions[rules].sql(sql).to_pylist()
        return self._answers[sql, rules]

    def _ask(self, sql: str, expected: list[tuple]) -> Iterator[str]:
        for rules in ("on", "off"):
            got = [tuple(row.values()) for row in self._rows(sql, rules)]
            yield from _compare(f"With rules {rules}, {sql}", got, expected)

    def _show(self, sql: str, columns: list[str], expected: list[tuple]) -> Iterator[str]:
        yield from _compare(sql, [tuple(row[name] for name in columns) for row in self._rows(sql)], expected)

    def _differences(self, model: Model) -> Iterator[str]:
        choices = random.Random(self._seed)
        yield from self._catalog(model)
        for name in sorted(model.tables if self._is_thorough else model.tables.keys() & self._tables):
            table = model.tables[name]
            others = [model.tables[each] for each in sorted(model.tables) if each != name]
            partner = choices.choice([each for each in others if each.group == table.group] or others or [table])
            yield from self._definition(table)
            yield from self._ask(*contents(table))
            questions = QUESTIONS if self._is_thorough else [choices.choice(QUESTIONS)]
            if self._rows(f"SHOW INDEX FROM {name}"):
                questions = [*questions, choices.choice([search, by_indexed_values])]
            if table.views:
                questions = [*questions, _OF_VIEW[choices.choice(sorted(table.views))]]
            if f"main.{LOGICAL}{name}" in self._system.db.tables():
                questions = [*questions, totals, _totals_of_logical_view]
            for make in questions:
                yield from self._ask(*make(table, partner))
            yield from self._experiment(model, *choices.sample([name, partner.name], 2))
        if model.results and (self._is_thorough or RESULTS_TABLE in self._tables):
            rows = [(metric, group, *own) for metric, groups in model.results.items() for group, own in groups.items()]
            yield from self._ask(f"SELECT metric, `group`, users, mean FROM {RESULTS_TABLE} WHERE users > 0", rows)
        if model.readouts and (self._is_thorough or HISTORY_TABLE in self._tables):
            yield from self._history(model)

    def _history(self, model: Model) -> Iterator[str]:
        """Every past readout is as it was, whatever has become of its tables."""
        readouts = self._system.db.readouts("kept")[::-1]
        runs = [each.run for each in readouts]
        yield from _compare("The numbers of the readouts", [tuple(runs)], [tuple(range(1, len(runs) + 1))])
        results = [self._system.db.readout("kept", run=each.run) for each in readouts if each.status != "failed"]
        kept = {each.settings["hypothesis"]: each.experiments[0]["metrics"]["total"] for each in results}
        got = [(name, group, own["users"], own["mean"]) for name in kept for group, own in kept[name].items()]
        expected = [(name, group, *own) for name, groups in model.readouts.items() for group, own in groups.items()]
        yield from _compare("The history of readouts", got, expected)

    def _catalog(self, model: Model) -> Iterator[str]:
        names = [*model.tables, RESULTS_TABLE] if model.results else model.tables
        # A programme that fails keeps that in the history too.
        listed = (name.removeprefix("main.") for name in self._system.db.tables())
        tables = [(name,) for name in listed if not name.startswith((HISTORY_TABLE, LOGICAL, ASYNCHRONOUS))]
        yield from _compare("The list of tables", tables, [(name,) for name in names])
        prepared = [(each.label,) for each in self._system.db.catalog.snapshot().prepared()]
        yield from _compare("The list of prepared loads", prepared, [(label,) for label in model.prepared])

    def _definition(self, table: Table) -> Iterator[str]:
        yield from self._show(f"DESC {table.name}", ["Field"], [(name,) for name in table.columns])
        yield from self._show(
            f"SHOW MATERIALIZED VIEWS ON {table.name}", ["ViewName"], [(view,) for view in table.views]
        )
        partitions = f"SHOW PARTITIONS FROM {table.name}"
        if table.is_partitioned:
            yield from self._show(partitions, ["PartitionName"], [(name,) for name in table.partitions])
        if table.buckets is not None:
            yield from self._show(partitions, ["Buckets"], [(table.buckets,)] * len(table.partitions))

    def _experiment(self, model: Model, assignments: str, events: str) -> Iterator[str]:
        model = model.copy()
        expected, walked = model.experiment(assignments, events), model.walk(assignments, events)
        if model.excuses:  # there is nothing to compare
            return
        if (assignments, events) not in self._experiments:
            [experiment] = self._system.ab(assignments, events, "total").to_dict()["experiments"]
            self._experiments[assignments, events] = experiment["metrics"]["total"]
            self._walks[assignments, events] = self._system.walk(assignments, events)
        yield from _compare(f"The walk of {assignments} and {events}", self._walks[assignments, events], walked)
        got = [(group, own["users"], own["mean"]) for group, own in self._experiments[assignments, events].items()]
        yield from _compare(
            f"ab of {assignments} and {events}", got, [(group, *own) for group, own in expected.items()]
        )
