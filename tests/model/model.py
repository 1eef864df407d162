"""What a home should hold, in lists and dicts. Nothing here comes from Shoal or DuckDB.

Every table has the columns `uid` and `part`, which are its key, and `grp`, `n` and `item`. Others come and go.
Partitions are ranges of ten values of `part`. Rows merge as they arrive, so compaction has no counterpart here.

A method that raises `RefusedError` may leave the model half changed: callers work on a copy.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]

DUPLICATE, UNIQUE, AGGREGATE = "DUPLICATE", "UNIQUE", "AGGREGATE"
CORE_COLUMNS = ("uid", "part", "grp", "n", "item")
WHOLE = "whole"  # the one partition of a table that is not partitioned
BITMAP_VIEW, SORTED_VIEW = "items", "sorted"  # the kinds of view that make a table refuse something
DONE, REPEATED = "done", "repeated"  # how a statement ends, unless it fails
_IS_DELETED = "is deleted"  # a deleted row stays, since its sequence value still keeps older rows out
GIVEN = "given"  # in a row of a partial update, the names of the values that it gives


class RefusedError(Exception):
    """Shoal must answer with an InputError, and change nothing."""


class LabelTakenError(RefusedError):
    """That error must be a LabelError."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise RefusedError(reason)


def aggregate(function: str, values: Iterable[Any]) -> Any:
    """As in SQL, of values that are given oldest first."""
    values = list(values)
    if function == "REPLACE":
        return values[-1]
    known = [value for value in values if value is not None]
    if not known:
        return None
    return {"SUM": sum, "MIN": min, "MAX": max, "REPLACE_IF_NOT_NULL": lambda known: known[-1]}[function](known)


def grouped(rows: Iterable[Row], *names: str) -> dict[tuple, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[name] for name in names)].append(row)
    return groups


def partition_of(part: int) -> str:
    lower = part // 10 * 10
    return f"p_{lower}_{lower + 10}"


def bounds_of(partition: str) -> tuple[int, int]:
    _, lower, upper = partition.split("_")
    return int(lower), int(upper)


def has_negative_item(rows: Iterable[Row]) -> bool:
    return any((row["item"] or 0) < 0 for row in rows)


@dataclass
class Column:
    is_key: bool = False
    aggregate: str | None = None
    default: int | None = None


@dataclass
class Partition:
    name: str
    rows: list[Row] = field(default_factory=list)
    prepared: dict[str, list[Row]] = field(default_factory=dict)  # by label
    is_promised: bool = True  # false in the recycle bin for what was emptied without having any rows

    def visible_rows(self) -> list[Row]:
        return [row for row in self.rows if _IS_DELETED not in row]


@dataclass
class Table:
    name: str
    kind: str
    columns: dict[str, Column]
    partitions: dict[str, Partition]
    has_sequence: bool = False  # `item` is the sequence column
    is_hashed: bool = True
    is_automatic: bool = False  # a partition is added when rows arrive for it
    group: str | None = None
    buckets: int | None = None  # None where Shoal is free to choose
    dropped_partitions: list[Partition] = field(default_factory=list)  # oldest first
    views: set[str] = field(default_factory=set)
    may_have_failed_view: bool = False  # its bitmap view was made while it had a row that such a view refuses
    labels: dict[str, tuple[object, list[str]]] = field(default_factory=dict)  # the content, and the columns then

    @property
    def is_partitioned(self) -> bool:
        return WHOLE not in self.partitions

    def rows(self) -> list[Row]:
        return [row for partition in self.partitions.values() for row in partition.visible_rows()]

    def all_partitions(self) -> list[Partition]:
        return [*self.partitions.values(), *self.dropped_partitions]

    def prepared_labels(self) -> set[str]:
        return {label for partition in self.all_partitions() for label in partition.prepared}

    def partition(self, name: str) -> Partition:
        require(name in self.partitions, f"there is no partition {name}")
        return self.partitions[name]

    def last_dropped(self, name: str) -> Partition | None:
        return next((each for each in reversed(self.dropped_partitions) if each.name == name), None)

    def forget_recycle_bin(self) -> None:
        """What is in it now is never asked for again."""
        self.dropped_partitions = [
            Partition(each.name, [], each.prepared, is_promised=False)
            for each in self.dropped_partitions
            if each.prepared
        ]

    def route(self, rows: list[Row]) -> dict[str, list[Row]]:
        """The rows with their defaults, by the name of their partition."""
        routed = defaultdict(list)
        for row in rows:
            require(row.keys() - {GIVEN} <= self.columns.keys(), "a column is unknown")
            require(not isinstance(row["n"], str), "n is not a number")
            name = WHOLE
            if self.is_partitioned:
                require(row["part"] is not None, "no partition takes NULL")
                name = partition_of(row["part"])
                require(self.is_automatic or name in self.partitions, f"there is no partition {name}")
            whole = {name: row.get(name, column.default) for name, column in self.columns.items()}
            if GIVEN in row:
                require(all(name in row for name in self.key), "a partial update lacks a column of the key")
                whole[GIVEN] = row[GIVEN]
            routed[name].append(whole)
        return routed

    @property
    def key(self) -> list[str]:
        return [name for name, column in self.columns.items() if column.is_key]

    def _completed(self, partition: Partition, row: Row) -> Row:
        """A deleted row leaves only its sequence value to the next."""
        old = next((each for each in partition.rows if all(each[name] == row[name] for name in self.key)), None)
        whole = {name: column.default for name, column in self.columns.items()}
        if old is not None:
            whole |= {"item": old["item"]} if _IS_DELETED in old else old
        return whole | {name: row[name] for name in (*self.key, *row[GIVEN])}

    def merge_into(self, partition: Partition, rows: list[Row]) -> None:
        if rows and GIVEN in rows[0]:
            for row in rows:
                self.merge_into(partition, [self._completed(partition, row)])
            return
        rows = partition.rows + rows
        if self.kind != DUPLICATE:
            rows = [self._merged(versions) for versions in grouped(rows, *self.key).values()]
        partition.rows = sorted(rows, key=repr)  # so that models with the same rows are equal

    def _merged(self, versions: list[Row]) -> Row:
        if self.kind == AGGREGATE:
            return {
                name: aggregate(column.aggregate or "REPLACE", (row[name] for row in versions))
                for name, column in self.columns.items()
            }
        if self.has_sequence:  # NULL is lowest, and a tie goes to the later row
            versions = sorted(versions, key=lambda row: (row["item"] is not None, row["item"] or 0))
        return versions[-1]

    def update(self, matches: Callable[[Row], bool], change: Callable[[Row], Row]) -> None:
        for partition in self.partitions.values():
            self.merge_into(partition, [row | change(row) for row in partition.visible_rows() if matches(row)])

    def delete(self, matches: Callable[[Row], bool]) -> None:
        if self.has_sequence:
            self.update(matches, lambda row: {_IS_DELETED: True, "grp": None, "n": None})
            return
        for partition in self.partitions.values():
            partition.rows = [row for row in partition.rows if not matches(row)]

    def reshape_rows(self, reshape: Callable[[Row], Row]) -> None:
        for partition in self.all_partitions():
            partition.rows = list(map(reshape, partition.rows))
            partition.prepared = {label: list(map(reshape, rows)) for label, rows in partition.prepared.items()}


@dataclass
class Model:
    tables: dict[str, Table] = field(default_factory=dict)
    dropped_tables: dict[str, Table] = field(default_factory=dict)  # no name is used twice
    results: dict[str, dict[str, tuple[int, float]]] = field(default_factory=dict)  # of `ab(into=...)`, by metric
    readouts: dict[str, dict[str, tuple[int, float]]] = field(default_factory=dict)  # of a programme, by hypothesis
    prepared: set[str] = field(default_factory=set)  # labels
    # Shoal may carry out the latest statement, or refuse it with an InputError that has one of these texts.
    excuses: set[str] = field(default_factory=set, compare=False)

    def copy(self) -> "Model":
        copied = pickle.loads(pickle.dumps(self))
        copied.excuses = set()
        return copied

    def allow_refusal(self) -> None:
        self.excuses.add("")

    def allow_refusal_for_prepared(self, table: Table) -> None:
        self.excuses |= table.prepared_labels()

    def table(self, name: str) -> Table:
        require(name in self.tables, f"there is no table {name}")
        return self.tables[name]

    def all_tables(self) -> list[Table]:
        return [*self.tables.values(), *self.dropped_tables.values()]

    def members(self, group: str) -> list[Table]:
        return [table for table in self.tables.values() if table.group == group]

    # Rows

    def _admit(self, table: Table, rows: list[Row]) -> dict[str, list[Row]]:
        routed = table.route(rows)
        if BITMAP_VIEW in table.views and has_negative_item(rows):
            require(table.may_have_failed_view, "to_bitmap refuses a negative item")
            self.allow_refusal()
        return routed

    def insert(self, name: str, rows: list[Row], label: str | None = None) -> str:
        table = self.table(name)
        content = sorted(map(repr, rows))
        if label in table.labels:
            return self._repeat(table, rows, label, content)
        for partition, own in self._admit(table, rows).items():
            table.merge_into(table.partitions.setdefault(partition, Partition(partition)), own)
        if label is not None:
            table.labels[label] = content, list(table.columns)
        return DONE

    def _repeat(self, table: Table, rows: list[Row], label: str, content: object) -> str:
        """Shoal may look at the rows before the label, and so refuse a retry whose rows no longer fit."""
        first_content, first_columns = table.labels[label]
        try:
            self._admit(table, rows)
        except RefusedError:
            require(content == first_content, "neither the rows nor the label will do")
            self.allow_refusal()
        if content != first_content:
            raise LabelTakenError(label)
        if first_columns != list(table.columns):
            self.allow_refusal()
        return REPEATED

    def overwrite(self, name: str, rows: list[Row], partitions: list[str] | str | None) -> None:
        """`partitions` are names, or "*" for those that get rows, or None for all."""
        table = self.table(name)
        routed = self._admit(table, rows)
        require(routed.keys() <= table.partitions.keys(), "an overwrite adds no partition")
        if partitions == "*":
            partitions = list(routed)
        require(partitions is None or routed.keys() <= set(partitions), "a row is outside the named partitions")
        self.truncate(name, partitions)
        self.insert(name, rows)

    def truncate(self, name: str, partitions: list[str] | None, *, is_forced: bool = False) -> None:
        table = self.table(name)
        for partition in map(table.partition, table.partitions if partitions is None else partitions):
            if table.is_partitioned and not is_forced:
                has_rows = bool(partition.visible_rows())
                table.dropped_partitions.append(Partition(partition.name, partition.rows, is_promised=has_rows))
            partition.rows = []

    def erase(self, user: int) -> None:
        require(self.all_tables(), "no table has the column")
        require(not self.prepared, "a prepared load could not commit afterwards")
        for partition in (each for table in self.all_tables() for each in table.all_partitions()):
            partition.rows = [row for row in partition.rows if row["uid"] != user]

    # Loads in two phases

    def prepare(self, name: str, rows: list[Row], label: str) -> None:
        table = self.table(name)
        for partition, own in self._admit(table, rows).items():
            table.partitions.setdefault(partition, Partition(partition)).prepared[label] = own
        self.prepared.add(label)

    def finish_prepared(self, label: str, *, is_commit: bool) -> None:
        require(label in self.prepared, f"{label} is not prepared")
        self.prepared.remove(label)
        for table in self.all_tables():
            for partition in table.all_partitions():
                rows = partition.prepared.pop(label, [])
                if is_commit:
                    table.merge_into(partition, rows)

    def _strand(self, labels: set[str], *, is_forced: bool) -> None:
        """The place where these prepared loads would go is being dropped."""
        require(is_forced or not labels, "a prepared load could not commit afterwards")
        for label in labels:
            self.finish_prepared(label, is_commit=False)

    # Tables and groups

    def create_table(self, table: Table) -> None:
        table = pickle.loads(pickle.dumps(table))
        if table.group is not None and self.members(table.group):
            table.buckets = self.members(table.group)[0].buckets
        self.tables[table.name] = table

    def drop_table(self, name: str, *, is_forced: bool) -> None:
        table = self.table(name)
        self._strand(table.prepared_labels(), is_forced=is_forced)
        del self.tables[name]
        if not is_forced:
            self.dropped_tables[name] = table

    def recover_table(self, name: str) -> None:
        require(name in self.dropped_tables, f"no dropped table is called {name}")
        self.tables[name] = self.dropped_tables.pop(name)

    def swap_tables(self, first: str, second: str) -> None:
        one, other = self.table(first), self.table(second)
        self._strand(one.prepared_labels() | other.prepared_labels(), is_forced=False)
        one.name, other.name = second, first
        self.tables |= {second: one, first: other}

    def join_group(self, name: str, group: str) -> None:
        table = self.table(name)
        self.allow_refusal_for_prepared(table)
        buckets = next((each.buckets for each in self.members(group)), table.buckets)
        if buckets is None or table.buckets is None:
            self.allow_refusal()
        else:
            require(buckets == table.buckets, "the bucket counts differ")
        table.group, table.buckets = group, buckets

    def rebucket(self, group: str, buckets: int) -> None:
        self.excuses |= self.prepared
        if not self.members(group):
            self.allow_refusal()
        for table in self.members(group):
            table.buckets = buckets
        for table in self.dropped_tables.values():
            if table.group == group:  # it must come back with its rows, in whatever layout
                table.group = table.buckets = None

    # Partitions

    def add_partition(self, name: str, partition: str) -> None:
        table = self.table(name)
        require(partition not in table.partitions, "the range is taken")
        table.partitions[partition] = Partition(partition)

    def drop_partition(self, name: str, partition: str, *, is_forced: bool) -> None:
        table = self.table(name)
        dropped = table.partition(partition)
        self._strand(set(dropped.prepared), is_forced=is_forced)
        del table.partitions[partition]
        if not is_forced:
            table.dropped_partitions.append(dropped)

    def recover_partition(self, name: str, partition: str) -> None:
        table = self.table(name)
        dropped = table.last_dropped(partition)
        require(dropped, f"no dropped partition is called {partition}")
        require(partition not in table.partitions, "the range is taken")
        table.dropped_partitions = [each for each in table.dropped_partitions if each is not dropped]
        table.partitions[partition] = dropped

    # Columns

    def add_column(self, name: str, column_name: str, column: Column) -> None:
        table = self.table(name)
        if column.is_key:
            require(table.kind == DUPLICATE or SORTED_VIEW not in table.views, "a view merges its rows by the key")
        table.columns[column_name] = column
        table.reshape_rows(lambda row: row | {column_name: column.default})

    def drop_column(self, name: str, column_name: str) -> None:
        table = self.table(name)
        require(table.columns.pop(column_name, None), f"there is no column {column_name}")
        table.reshape_rows(lambda row: {each: value for each, value in row.items() if each != column_name})

    def rename_column(self, name: str, old: str, new: str) -> None:
        def renamed(by_name: dict) -> dict:
            return {new if each == old else each: value for each, value in by_name.items()}

        table = self.table(name)
        require(old in table.columns, f"there is no column {old}")
        if table.columns[old].is_key:
            require(table.kind == DUPLICATE or SORTED_VIEW not in table.views, "a view merges its rows by the key")
        table.columns = renamed(table.columns)
        table.reshape_rows(renamed)

    # Views, which change no answer

    def create_view(self, name: str, view: str) -> None:
        table = self.table(name)
        require(view not in table.views, "the name is taken")
        table.views.add(view)
        if view == BITMAP_VIEW:
            batches = [rows for each in table.all_partitions() for rows in (each.rows, *each.prepared.values())]
            table.may_have_failed_view = any(map(has_negative_item, batches))
            if has_negative_item(table.rows()):
                self.allow_refusal()

    def drop_view(self, name: str, view: str) -> None:
        table = self.table(name)
        require(view in table.views, f"there is no view {view}")
        table.views.remove(view)

    # Experiments

    def walk(self, assignments: str, events: str) -> list[tuple[str, str, float]]:
        """Each group's means of the metrics of `System.walk`, for which `part` is a day's number."""
        firsts, seconds = (
            grouped((row for row in self.table(name).rows() if None not in (row["uid"], row["part"])), "uid")
            for name in (events, assignments)
        )
        values = defaultdict(list)
        for user, rows in seconds.items():
            assigned = [row for row in rows if row["grp"] is not None]
            if len(grouped(assigned, "grp")) != 1:
                continue
            group, start = assigned[0]["grp"], min(row["part"] for row in assigned)
            own = [row for row in firsts.get(user, []) if row["part"] >= start]
            values[group, "days"].append(len({row["part"] for row in own}))
            values[group, "last"].append(max([(r["part"], r["n"]) for r in own if r["n"] is not None] or [(0, 0)])[1])
            values[group, "funnel"].append(any(one["part"] < other["part"] for one in own for other in rows))
        if len({group for group, _ in values}) < 2:
            self.allow_refusal()
        return [(*key, sum(own) / len(own)) for key, own in values.items()]

    def experiment(self, assignments: str, events: str) -> dict[str, tuple[int, float]]:
        """For each group, its users and the mean of their sums of `n`."""
        assigned = [row for row in self.table(assignments).rows() if None not in (row["uid"], row["grp"])]
        events_of = grouped((row for row in self.table(events).rows() if row["uid"] is not None), "uid")
        totals, has_match = defaultdict(list), False
        for user, rows in grouped(assigned, "uid").items():
            if len(grouped(rows, "grp")) == 1:  # a user in two groups is left out
                totals[rows[0]["grp"]].append(sum(row["n"] or 0 for row in events_of.get(user, [])))
                has_match = has_match or user in events_of
        if len(totals) < 2 or not has_match:
            self.allow_refusal()
        return {group: (len(own), sum(own) / len(own)) for group, own in totals.items()}
