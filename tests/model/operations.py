"""Everything that the test does to a home. To add an operation, add a function under `@operation`.

An operation draws its arguments, and returns a `Statement`: the request for Shoal, and its effect on the model.
The effect may be applied after that of a rival, so it must look things up in the model that it is given.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from tests.model.draw import PARTITION_NAMES, Draw, NotNowError
from tests.model.model import (
    AGGREGATE,
    BITMAP_VIEW,
    CORE_COLUMNS,
    DUPLICATE,
    GIVEN,
    REPEATED,
    SORTED_VIEW,
    UNIQUE,
    WHOLE,
    Column,
    Model,
    Partition,
    Row,
    Table,
    bounds_of,
)
from tests.model.system import (
    ASYNCHRONOUS,
    HISTORY_TABLE,
    LOGICAL,
    RESULTS_TABLE,
    Call,
    CompactNewest,
    Cool,
    Erase,
    Load,
    Recall,
    Reopen,
    Request,
    RolledBack,
    RoutineLoad,
    RunProgramme,
    SecondPhase,
    Sql,
    StoreExperiment,
    StreamLoad,
    Transaction,
    given_values,
)

_MAX_TABLE_COUNT, _MAX_COLUMN_COUNT = 5, 9
_LARGE_ROW_COUNT = 400
_BUCKET_COUNTS = (1, 2, 3)
_TYPES = {"grp": "VARCHAR(8)", "n": "INT"}
_INDEXES = {"words": "(grp) USING INVERTED PROPERTIES ('parser' = 'english')", "numbers": "(n)", "items": "(item)"}
_VIEWS = {  # the query, and the kinds of table that can have it
    "totals": ("SELECT part, sum(n) FROM {} GROUP BY part", (DUPLICATE, AGGREGATE)),
    "users": ("SELECT grp, count(DISTINCT uid), count(*) FROM {} GROUP BY grp", (DUPLICATE,)),
    "groups": ("SELECT part, count(DISTINCT grp) FROM {} GROUP BY part", (DUPLICATE,)),
    BITMAP_VIEW: ("SELECT part, bitmap_union(to_bitmap(item)) FROM {} GROUP BY part", (DUPLICATE,)),
    SORTED_VIEW: ("SELECT part, uid, n FROM {}", (DUPLICATE, UNIQUE)),
}


@dataclass
class Statement:
    request: Request
    effect: Callable[[Model], str | None]  # raises RefusedError, or returns REPEATED for a retry that adds nothing
    tables: list[str]  # to check afterwards


@dataclass
class Operation:
    make: Callable[[Draw], Statement]
    weight: float
    topics: tuple[str, ...]  # a run on one of these draws it more often
    writes_rows: bool  # so that it passes the failpoints of a load, and can be interrupted
    reads_rows: bool  # so that a rival can make what it has read stale
    may_race: bool


OPERATIONS: list[Operation] = []


def operation(
    weight: float, *topics: str, writes_rows: bool = False, reads_rows: bool = False, may_race: bool = True
) -> Callable:
    def register(make: Callable[[Draw], Statement]) -> Callable[[Draw], Statement]:
        OPERATIONS.append(Operation(make, weight, topics, writes_rows, reads_rows, may_race))
        return make

    return register


def _sql(table: Table, text: str, effect: Callable[[Model], str | None]) -> Statement:
    return Statement(Sql(text), effect, [table.name])


def _no_effect(model: Model) -> None:
    pass


# Loads


def _load(draw: Draw, table: Table, rows: list[Row], label: str | None) -> Statement:
    form = draw.choice(["frame", "frame", "delta", "csv", "parquet"])
    request = Load(table.name, rows, form, {"label": label} if label else {"again": True})
    return Statement(request, lambda model: model.insert(table.name, rows, label), [table.name])


def _retriable(draw: Draw, statement: Statement) -> Statement:
    draw.labelled.append(statement)
    return statement


def _streamed(table: Table, rows: list[Row]) -> list[Row]:
    """To Stream Load, a name that is not a column's is that of a field to pass over."""
    return [{name: value for name, value in row.items() if name in table.columns} for row in rows]


@operation(7, "failures", "races", writes_rows=True)
def load(draw: Draw) -> Statement:
    table = draw.table()
    return _load(draw, table, draw.rows(table), None)


@operation(1, "recycling", writes_rows=True, reads_rows=True)
def load_with_overwrite(draw: Draw) -> Statement:
    table = draw.table()
    rows = draw.rows(table)
    request = Load(table.name, rows, draw.one_of(["frame", "csv", "parquet"]), {"overwrite": True})

    def effect(model: Model) -> str:
        found = model.table(table.name)
        model.truncate(table.name, [name for name in found.route(rows) if name in found.partitions])
        return model.insert(table.name, rows)

    return Statement(request, effect, [table.name])


@operation(0.5, "recycling", "views", writes_rows=True, reads_rows=True)
def erase(draw: Draw) -> Statement:
    user = draw.one_of(sorted({row["uid"] for row in draw.table().rows()} - {None}))
    return Statement(Erase(user), lambda model: model.erase(user), list(draw.model.tables))


@operation(2, "failures", "labels", writes_rows=True)
def load_with_label(draw: Draw) -> Statement:
    table = draw.table()
    return _retriable(draw, _load(draw, table, draw.rows(table), draw.name("load")))


@operation(0.1, writes_rows=True)
def load_many_users(draw: Draw) -> Statement:
    table = draw.table(lambda table: len(table.rows()) < _LARGE_ROW_COUNT)
    rows = [draw.row(table, draw.randint(1, _LARGE_ROW_COUNT)) for _ in range(_LARGE_ROW_COUNT)]
    return _load(draw, table, rows + draw.rows(table), None)


@operation(0.5, "labels", writes_rows=True)
def load_other_rows_under_a_used_label(draw: Draw) -> Statement:
    table = draw.table(lambda table: table.labels)
    return _load(draw, table, draw.rows(table), draw.one_of(table.labels))


@operation(2, "labels", writes_rows=True)
def retry(draw: Draw) -> Statement:
    return draw.one_of(each for each in draw.labelled[-4:] if each.tables[0] in draw.model.tables)


@operation(3, "failures", writes_rows=True)
def stream_load(draw: Draw) -> Statement:
    table = draw.table()
    rows, label = draw.rows(table), draw.name("stream")

    def effect(model: Model) -> str:
        found = model.table(table.name)
        return REPEATED if label in found.labels else model.insert(table.name, _streamed(found, rows), label)

    return _retriable(draw, Statement(StreamLoad(table.name, rows, label), effect, [table.name]))


@operation(0.7, "failures", "upserts", writes_rows=True)
def routine_load(draw: Draw) -> Statement:
    table = draw.table()
    rows = draw.rows(table)
    return Statement(
        RoutineLoad(table.name, rows),
        lambda model: model.insert(table.name, _streamed(model.table(table.name), rows)),
        [table.name],
    )


@operation(2, "prepared", "upserts", writes_rows=True)
def prepare(draw: Draw) -> Statement:
    table = draw.table(lambda table: len(table.prepared_labels()) < 2)
    rows, label = draw.rows(table), draw.name("prepared")
    return Statement(
        StreamLoad(table.name, rows, label, is_two_phase=True),
        lambda model: model.prepare(table.name, _streamed(model.table(table.name), rows), label),
        [table.name],
    )


def _partial_rows(draw: Draw, table: Table, *, are_alike: bool) -> list[Row]:
    """Several have keys that the table has, and one key comes twice."""
    rows = [draw.row(table, draw.known_user(table)) for _ in range(2)]
    for old in draw.sample(table.rows(), min(len(table.rows()), 3)):
        rows.append(draw.row(table, old["uid"]) | {name: old[name] for name in table.key})
    rows.append(draw.row(table, None) | {name: rows[-1][name] for name in table.key})
    choices = [tuple(draw.sample(["grp", "n", "item"], draw.randint(1, 2))) for _ in rows]
    names = [*table.key, "grp", "n", "item"]
    return [
        {name: row[name] for name in names} | {GIVEN: choices[0 if are_alike else at]} for at, row in enumerate(rows)
    ]


@operation(2, "upserts", "races", writes_rows=True, reads_rows=True)
def insert_partial(draw: Draw) -> Statement:
    table = draw.table(lambda table: table.kind == UNIQUE)
    rows = _partial_rows(draw, table, are_alike=True)
    source, hint = (
        draw.spelled(list(map(given_values, rows))),
        "/*+ SET_VAR(enable_unique_key_partial_update = true) */",
    )
    text = f"INSERT {hint} INTO {table.name} ({source.columns}) {source.sql}"
    return _sql(table, text, lambda model: model.insert(table.name, rows))


@operation(2, "upserts", "prepared", writes_rows=True, reads_rows=True)
def stream_partial(draw: Draw) -> Statement:
    table = draw.table(lambda table: table.kind == UNIQUE and len(table.prepared_labels()) < 2)
    rows, label, is_two_phase = _partial_rows(draw, table, are_alike=False), draw.name("partial"), draw.chance(0.5)

    def effect(model: Model) -> None:
        if is_two_phase:
            model.prepare(table.name, rows, label)
        else:
            model.insert(table.name, rows)

    return Statement(StreamLoad(table.name, rows, label, is_two_phase), effect, [table.name])


@operation(0.3, "upserts", writes_rows=True)
def upsert_many(draw: Draw) -> Statement:
    """So many are marked as soon as they are committed, and a few only when the partition is next compacted."""
    table = draw.table(lambda table: table.kind == UNIQUE and table.partitions)
    part = draw.row(table, None)["part"]
    return _load(draw, table, [draw.row(table, user) | {"part": part} for user in range(1, 261)], None)


def second_phase(model: Model, label: str, verb: str) -> Statement:
    return Statement(
        SecondPhase(label, verb),
        lambda model: model.finish_prepared(label, is_commit=verb == "commit"),
        [table.name for table in model.all_tables() if label in table.prepared_labels()],
    )


@operation(2, "prepared", "upserts")
def commit_or_abort(draw: Draw) -> Statement:
    label = draw.one_of(sorted(draw.model.prepared))
    return second_phase(draw.model, label, "commit" if draw.chance(0.8) else "abort")


# Rows, by SQL


def _insert(draw: Draw, make_source: Callable, label: str | None = None) -> Statement:
    table = draw.table()
    source = make_source(table)
    labelled = f" WITH LABEL {label}" if label else ""
    text = f"INSERT INTO {table.name}{labelled} ({source.columns}) {source.sql}"
    return _sql(table, text, lambda model: model.insert(table.name, source.rows(model), label))


@operation(5, "failures", "columns", "races", writes_rows=True)
def insert_values(draw: Draw) -> Statement:
    return _insert(draw, draw.values)


@operation(1.5, writes_rows=True, reads_rows=True)
def insert_select(draw: Draw) -> Statement:
    return _insert(draw, draw.select)


@operation(1.5, "labels", writes_rows=True)
def insert_with_label(draw: Draw) -> Statement:
    return _retriable(draw, _insert(draw, draw.choice([draw.values, draw.select]), draw.name("insert")))


@operation(3, writes_rows=True, reads_rows=True)
def overwrite(draw: Draw) -> Statement:
    table = draw.table()
    partitions, named, clause = None, None, ""
    if table.is_partitioned and draw.chance(0.4):
        partitions = named = draw.partitions(table)
        clause = f" PARTITION ({', '.join(named)})"
    elif table.is_partitioned and draw.chance(0.5):
        partitions, clause = "*", " PARTITION (*)"
    source = draw.select(table, named) if draw.chance(0.75) else draw.values(table, named)
    text = f"INSERT OVERWRITE TABLE {table.name}{clause} ({source.columns}) {source.sql}"
    return _sql(table, text, lambda model: model.overwrite(table.name, source.rows(model), partitions))


@operation(2, "columns", writes_rows=True, reads_rows=True)
def update(draw: Draw) -> Statement:
    def change(row: Row) -> Row:
        return {"n": (row["n"] or 0) + 1}

    table = draw.table(lambda table: table.kind == UNIQUE)
    where = draw.condition(table)
    text = f"UPDATE {table.name} SET n = coalesce(n, 0) + 1 WHERE {where.sql}"
    return _sql(table, text, lambda model: model.table(table.name).update(where.matches, change))


@operation(2, "upserts", writes_rows=True, reads_rows=True)
def delete(draw: Draw) -> Statement:
    table = draw.table()
    where = draw.condition(table)
    text = f"DELETE FROM {table.name} WHERE {where.sql}"
    return _sql(table, text, lambda model: model.table(table.name).delete(where.matches))


@operation(3, "races", "failures", writes_rows=True, reads_rows=True)
def transaction(draw: Draw) -> Statement:
    steps = [draw.choice([overwrite, insert_values, delete])(draw)]
    for _ in range(draw.randint(1, 4)):
        steps.append(draw.choice([insert_values, insert_values, insert_select, delete, delete, update])(draw))
    ending = "COMMIT" if draw.chance(0.85) else "ROLLBACK"

    def effect(model: Model) -> None:
        if ending == "ROLLBACK":
            model.allow_refusal()
            return
        before = {name: set(table.partitions) for name, table in model.tables.items()}
        for step in steps:
            step.effect(model)
        for name, table in model.tables.items():  # Rows that never were committed have made no partition.
            table.partitions = {own: each for own, each in table.partitions.items() if each.rows or own in before[name]}

    text = "; ".join(["BEGIN", *(step.request.text for step in steps), ending])
    return Statement(Transaction(text), effect, [name for step in steps for name in step.tables])


@operation(0.7, "recycling")
def truncate(draw: Draw) -> Statement:
    table = draw.table()
    partitions = draw.partitions(table) if table.is_partitioned and draw.chance(0.7) else None
    clause = f" PARTITION ({', '.join(partitions)})" if partitions else ""
    is_forced = draw.chance(0.2)
    text = f"TRUNCATE TABLE {table.name}{clause}{' FORCE' if is_forced else ''}"
    return _sql(table, text, lambda model: model.truncate(table.name, partitions, is_forced=is_forced))


@operation(1, writes_rows=True)
def store_experiment(draw: Draw) -> Statement:
    events = draw.table(Table.rows).name
    assignments, metric = draw.one_of(draw.model.tables), draw.choice(["first", "second"])

    def effect(model: Model) -> None:
        model.results[metric] = model.experiment(assignments, events)

    return Statement(StoreExperiment(assignments, events, metric), effect, [RESULTS_TABLE])


@operation(1, writes_rows=True)
def run_programme(draw: Draw) -> Statement:
    events = draw.table(Table.rows).name
    assignments, hypothesis = draw.one_of(draw.model.tables), draw.name("h")

    def effect(model: Model) -> None:
        model.readouts[hypothesis] = model.experiment(assignments, events)

    return Statement(RunProgramme(assignments, events, hypothesis), effect, [HISTORY_TABLE])


# Tables


def _range(partition: str) -> str:
    lower, upper = bounds_of(partition)
    return f"PARTITION {partition} VALUES [('{lower}'), ('{upper}'))"


def _column(name: str, column: Column) -> str:
    default = "" if column.default is None else f"DEFAULT '{column.default}'"
    return " ".join(filter(None, [name, _TYPES.get(name, "BIGINT"), column.aggregate, default]))


def _design(draw: Draw, kind: str, layout: str) -> tuple[Table, str]:
    """A new table, and what follows the columns in its definition. `layout` is colocated, hash or random."""
    if len(draw.model.tables) >= _MAX_TABLE_COUNT:
        raise NotNowError
    columns = {name: Column(is_key=name in ("uid", "part")) for name in CORE_COLUMNS}
    if kind == AGGREGATE:
        columns["grp"].aggregate = draw.choice(["REPLACE", "REPLACE_IF_NOT_NULL"])
        columns["n"].aggregate = "SUM"
        columns["item"].aggregate = draw.choice(["MIN", "MAX"])
    partitions = PARTITION_NAMES if draw.chance(0.65) else [WHOLE]
    table = Table(draw.name("t"), kind, columns, {name: Partition(name) for name in partitions})
    table.has_sequence = kind == UNIQUE and draw.chance(0.5)
    table.is_hashed = layout != "random"
    table.buckets = draw.choice(_BUCKET_COUNTS) if table.is_hashed else 4
    clauses, properties = [f"{kind} KEY(uid, part)"], []
    if table.is_partitioned:
        clauses.append(f"PARTITION BY RANGE(part) ({', '.join(map(_range, partitions))})")
    clauses.append("DISTRIBUTED BY HASH(uid)" if table.is_hashed else "DISTRIBUTED BY RANDOM")
    if layout == "colocated" and any(each.group for each in draw.model.tables.values()):
        table.group, table.buckets = draw.group(), None
    else:
        table.group = draw.name("g") if layout == "colocated" else None
        clauses.append(f"BUCKETS {table.buckets}")
    if table.group:
        properties.append(f"'colocate_with' = '{table.group}'")
    if table.has_sequence:
        properties.append("'function_column.sequence_col' = 'item'")
    if properties:
        clauses.append(f"PROPERTIES ({', '.join(properties)})")
    return table, " ".join(clauses)


def _layout(draw: Draw) -> str:
    return draw.choice(["colocated", "colocated", "hash", "random"])


@operation(1)
def create_table(draw: Draw, kind: str | None = None, layout: str | None = None) -> Statement:
    table, clauses = _design(draw, kind or draw.choice([DUPLICATE, UNIQUE, AGGREGATE]), layout or _layout(draw))
    columns = ", ".join(_column(name, column) for name, column in table.columns.items())
    columns += "".join(f", INDEX {name} {index}" for name, index in _INDEXES.items() if draw.chance(0.5))
    draw.focus = table.name
    return _sql(table, f"CREATE TABLE {table.name} ({columns}) {clauses}", lambda model: model.create_table(table))


@operation(1, writes_rows=True)
def create_table_as_select(draw: Draw) -> Statement:
    table, clauses = _design(draw, draw.choice([DUPLICATE, UNIQUE]), _layout(draw))
    source = draw.select(table)

    def effect(model: Model) -> None:
        model.create_table(table)
        model.insert(table.name, source.rows(model))

    return _sql(table, f"CREATE TABLE {table.name} {clauses} AS {source.sql}", effect)


@operation(1.5, writes_rows=True)
def load_new_table(draw: Draw) -> Statement:
    table, _ = _design(draw, DUPLICATE, draw.choice(["colocated", "colocated", "hash"]))
    options = {"bucket_by": "uid", "buckets": table.buckets, "colocate_with": table.group}
    if table.is_partitioned:
        table.partitions, table.is_automatic = {}, True
        options |= {"partition_by": "part", "partition_unit": 10}
    rows = [draw.row(table, user) for user in (draw.known_user(table), draw.new_user())]
    draw.focus = table.name

    def effect(model: Model) -> None:
        model.create_table(table)
        model.insert(table.name, rows)

    return Statement(Load(table.name, rows, "frame", options), effect, [table.name])


@operation(0.8, "recycling")
def drop_table(draw: Draw) -> Statement:
    table = draw.table(lambda table: len(draw.model.tables) > 2)
    is_forced = draw.chance(0.3)
    text = f"DROP TABLE {table.name}{' FORCE' if is_forced else ''}"
    return _sql(table, text, lambda model: model.drop_table(table.name, is_forced=is_forced))


@operation(1, "recycling")
def recover_table(draw: Draw) -> Statement:
    table = draw.one_of(
        each for each in draw.model.dropped_tables.values() if len(draw.model.tables) < _MAX_TABLE_COUNT
    )
    return _sql(table, f"RECOVER TABLE {table.name}", lambda model: model.recover_table(table.name))


@operation(0.8, "views", "prepared", may_race=False)
def swap_tables(draw: Draw) -> Statement:
    """Labels stay with their rows, so tables that have some are left out: a retry would meet the other table."""
    first = draw.table(lambda table: not table.labels)
    second = draw.one_of(each for each in draw.model.tables.values() if not each.labels and each is not first)
    names = first.name, second.name
    text = f"ALTER TABLE {first.name} REPLACE WITH TABLE {second.name}"
    return Statement(Sql(text), lambda model: model.swap_tables(*names), list(names))


# Colocate groups


@operation(1, "prepared", writes_rows=True, reads_rows=True)
def join_group(draw: Draw) -> Statement:
    table = draw.table(lambda table: table.is_hashed)
    others = [each for each in draw.model.tables.values() if each.group not in (None, table.group)]
    groups = [each.group for each in others if each.buckets == table.buckets or draw.chance(0.2)]
    if table.group and not groups and draw.chance(0.7):
        raise NotNowError
    group = draw.choice(groups or [draw.name("g")])
    text = f"ALTER TABLE {table.name} SET ('colocate_with' = '{group}')"
    return _sql(table, text, lambda model: model.join_group(table.name, group))


@operation(0.4)
def leave_group(draw: Draw) -> Statement:
    def effect(model: Model) -> None:
        model.table(table.name).group = None

    table = draw.table(lambda table: table.group)
    return _sql(table, f"ALTER TABLE {table.name} SET ('colocate_with' = '')", effect)


@operation(1.2, "prepared", "recycling", writes_rows=True, reads_rows=True)
def rebucket(draw: Draw) -> Statement:
    table = draw.table(lambda table: table.group)
    group, buckets = table.group, draw.choice([count for count in _BUCKET_COUNTS if count != table.buckets])
    return Statement(
        Sql(f"ALTER COLOCATE GROUP {group} SET ('buckets' = '{buckets}')"),
        lambda model: model.rebucket(group, buckets),
        [each.name for each in draw.model.members(group)],
    )


# Partitions


def _free_ranges(table: Table) -> list[str]:
    return [name for name in PARTITION_NAMES if table.is_partitioned and name not in table.partitions]


def _recoverable(table: Table) -> list[str]:
    return [name for name in _free_ranges(table) if (dropped := table.last_dropped(name)) and dropped.is_promised]


@operation(1)
def add_partition(draw: Draw) -> Statement:
    table = draw.table(_free_ranges)
    partition = draw.choice(_free_ranges(table))
    text = f"ALTER TABLE {table.name} ADD {_range(partition)}"
    return _sql(table, text, lambda model: model.add_partition(table.name, partition))


@operation(1.5, "recycling")
def drop_partition(draw: Draw) -> Statement:
    table = draw.table(lambda table: table.is_partitioned and len(table.partitions) > 1)
    partition = draw.one_of(table.partitions)
    # Only FORCE frees the range without hiding what the recycle bin has under this name already.
    is_forced = draw.chance(0.7 if table.last_dropped(partition) else 0.1)
    text = f"ALTER TABLE {table.name} DROP PARTITION {partition}{' FORCE' if is_forced else ''}"
    return _sql(table, text, lambda model: model.drop_partition(table.name, partition, is_forced=is_forced))


@operation(1.5, "recycling")
def recover_partition(draw: Draw) -> Statement:
    table = draw.table(_recoverable)
    partition = draw.choice(_recoverable(table))
    text = f"RECOVER PARTITION {partition} FROM {table.name}"
    return _sql(table, text, lambda model: model.recover_partition(table.name, partition))


# Columns


def _added_columns(table: Table) -> list[str]:
    return [name for name in table.columns if name not in CORE_COLUMNS]


def _added_values(table: Table) -> list[str]:
    return [name for name in _added_columns(table) if not table.columns[name].is_key]


@operation(1, "columns")
def add_value_column(draw: Draw) -> Statement:
    table = draw.table(lambda table: len(table.columns) < _MAX_COLUMN_COUNT)
    function = draw.choice(["SUM", "MAX", "REPLACE"]) if table.kind == AGGREGATE else None
    name, column = draw.name("v"), Column(aggregate=function, default=0 if function == "SUM" else 7)
    text = f"ALTER TABLE {table.name} ADD COLUMN {_column(name, column)}"
    return _sql(table, text, lambda model: model.add_column(table.name, name, column))


@operation(1.5, "columns")
def add_key_column(draw: Draw) -> Statement:
    table = draw.table(lambda table: table.rows() and len(_added_columns(table)) - len(_added_values(table)) < 2)
    name, column = draw.name("k"), Column(is_key=True, default=0)
    text = f"ALTER TABLE {table.name} ADD COLUMN {name} BIGINT KEY DEFAULT '0'"
    return _sql(table, text, lambda model: model.add_column(table.name, name, column))


@operation(0.8, "columns")
def drop_column(draw: Draw) -> Statement:
    table = draw.table(_added_values)
    name = draw.choice(_added_values(table))
    return _sql(
        table, f"ALTER TABLE {table.name} DROP COLUMN {name}", lambda model: model.drop_column(table.name, name)
    )


@operation(1.5, "columns", writes_rows=True)
def change_type(draw: Draw) -> Statement:
    """To a wider type it reads old files as they are, and to a narrower one it rewrites them. No value changes."""

    def effect(model: Model) -> None:
        found = model.table(table.name)
        model.allow_refusal_for_prepared(found)
        if found.views:
            model.allow_refusal()

    table = draw.table()
    aggregate = table.columns["n"].aggregate or ""
    return _sql(table, f"ALTER TABLE {table.name} MODIFY COLUMN n {draw.choice(['INT', 'BIGINT'])} {aggregate}", effect)


@operation(0.6, "columns")
def rename_column(draw: Draw) -> Statement:
    table = draw.table(_added_columns)
    old = draw.choice(_added_columns(table))
    new = draw.name(old[0])
    text = f"ALTER TABLE {table.name} RENAME COLUMN {old} {new}"
    return _sql(table, text, lambda model: model.rename_column(table.name, old, new))


# Views


@operation(2, "views", writes_rows=True, reads_rows=True)
def create_view(draw: Draw) -> Statement:
    table = draw.table()
    views = [view for view, (_, kinds) in _VIEWS.items() if table.kind in kinds and view not in table.views]
    view = BITMAP_VIEW if BITMAP_VIEW in views and draw.chance(0.5) else draw.one_of(views)
    text = f"CREATE MATERIALIZED VIEW {view} AS {_VIEWS[view][0].format(table.name)}"
    return _sql(table, text, lambda model: model.create_view(table.name, view))


@operation(0.6, "views")
def drop_view(draw: Draw) -> Statement:
    table = draw.table(lambda table: table.views)
    view = draw.choice(sorted(table.views))
    return _sql(
        table, f"DROP MATERIALIZED VIEW {view} ON {table.name}", lambda model: model.drop_view(table.name, view)
    )


@operation(2.5, "views", "recycling", writes_rows=True, reads_rows=True)
def derive(draw: Draw) -> Statement:
    """Makes or refreshes a logical and an asynchronous view of a table. No answer may come out of date."""
    table = draw.table()
    partitioning = "PARTITION BY (part)" if table.is_partitioned else ""
    text = (
        f"CREATE OR REPLACE VIEW {LOGICAL}{table.name} AS SELECT * FROM (SELECT part, n FROM {table.name}) own; "
        f"CREATE MATERIALIZED VIEW IF NOT EXISTS {ASYNCHRONOUS}{table.name} REFRESH AUTO {partitioning} "
        f"DISTRIBUTED BY RANDOM BUCKETS 1 AS SELECT part, sum(n) FROM {table.name} GROUP BY part; "
        f"REFRESH MATERIALIZED VIEW {ASYNCHRONOUS}{table.name} AUTO"
    )

    def effect(model: Model) -> None:
        model.table(table.name)
        model.allow_refusal()  # The table may have changed places with one of another layout.

    return _sql(table, text, effect)


# The past


@operation(2, "recycling", may_race=False)
def recall(draw: Draw) -> Statement:
    return Statement(Recall(draw.table().name), _no_effect, [])


@operation(2, "recycling", "labels", may_race=False)
def roll_back(draw: Draw) -> Statement:
    """Some statements, and a rollback to before them. Their labels may be drawn again, and must then be free."""
    table = draw.table(lambda table: not table.prepared_labels())
    writes = [load, load_with_label, insert_values, overwrite, update, delete, truncate, add_partition, drop_partition]
    requests, was_fixed, draw.is_focus_fixed = [], draw.is_focus_fixed, True
    for make in draw.sample(writes, 3):
        draw.focus = table.name
        with suppress(NotNowError):
            if (statement := make(draw)).tables[:1] == [table.name]:
                requests.append(statement.request)
    draw.is_focus_fixed = was_fixed

    def effect(model: Model) -> None:
        found = model.table(table.name)
        found.dropped_partitions += [Partition(name) for name in found.partitions]
        found.forget_recycle_bin()

    return Statement(RolledBack(table.name, requests), effect, [table.name])


# Upkeep, which changes no answer


@operation(1.5, "columns", "upserts")
def add_or_drop_index(draw: Draw) -> Statement:
    """An index changes no answer, so the model knows nothing of it."""

    def effect(model: Model) -> None:
        model.table(table.name)

    table, name = draw.table(), draw.choice(list(_INDEXES))
    clause = f"ADD INDEX IF NOT EXISTS {name} {_INDEXES[name]}" if draw.chance(0.8) else f"DROP INDEX IF EXISTS {name}"
    return _sql(table, f"ALTER TABLE {table.name} {clause}", effect)


@operation(1, "columns", "upserts", writes_rows=True, reads_rows=True)
def build_indexes(draw: Draw) -> Statement:
    def effect(model: Model) -> None:
        model.table(table.name)

    table = draw.table()
    return _sql(table, f"BUILD INDEX ON {table.name}", effect)


@operation(1.5, "views", "upserts", writes_rows=True, reads_rows=True)
def compact(draw: Draw) -> Statement:
    def effect(model: Model) -> None:
        model.table(table.name)

    table = draw.table()
    return _sql(table, f"ADMIN COMPACT TABLE {table.name}", effect)


@operation(1.5, "upserts", writes_rows=True, reads_rows=True)
def compact_newest(draw: Draw) -> Statement:
    def effect(model: Model) -> None:
        model.table(table.name)

    table = draw.table()
    return Statement(CompactNewest(table.name), effect, [table.name])


@operation(1, "views")
def maintain(draw: Draw) -> Statement:
    return Statement(Call("maintain"), _no_effect, [draw.table().name])


@operation(1, "views", may_race=False)
def cool(draw: Draw) -> Statement:
    table = draw.table()
    return Statement(Cool(table.name), _no_effect, [table.name])


@operation(1)
def checkpoint(draw: Draw) -> Statement:
    return Statement(Call("checkpoint"), _no_effect, [])


@operation(1, may_race=False)
def reopen(draw: Draw) -> Statement:
    return Statement(Reopen(), _no_effect, list(draw.model.tables))
