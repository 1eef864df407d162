"""A routine load as the catalog keeps it, and what its options mean."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Self

from shoal.catalog import edits
from shoal.catalog.schema import split_table_name
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Feed, Rows, Table
from shoal.editlog import record
from shoal.editlog.errors import InputError, NotFoundError
from shoal.ingest.stream.column_mapping import lists_fields
from shoal.ingest.stream.options import Options, read_spec
from shoal.ingest.stream.spec import StreamSpec
from shoal.scheduling.priority_queues import DEFAULT_PRIORITY, parse_priority
from shoal.storage.partitions.details import find_partitions

RUNNING, PAUSED, STOPPED = "RUNNING", "PAUSED", "STOPPED"
MAX_BATCH_BYTES = 32 << 20  # of messages. Decoding and sorting them takes about five times as much.
# The clauses of CREATE ROUTINE LOAD are kept among its properties, under the names of Stream Load's headers.
CLAUSES = (
    *("merge_type", "column_separator", "line_delimiter", "columns", "preceding_filter", "where"),
    *("partitions", "temporary_partitions", "delete", "function_column.sequence_col"),
)
_HONOURED = """
    compute_group desired_concurrent_number empty_field_as_null enclose envelope escape format json_root jsonpaths
    max_batch_interval max_batch_rows max_batch_size max_error_number max_filter_ratio num_as_string partial_columns
    partial_update_new_key_behavior priority strict_mode strip_outer_array timezone trim_double_quotes trim_space
    unique_key_update_mode
""".split()
# These tune work that Shoal does in its own way, and cannot change a result.
_HARMLESS = """
    exec_mem_limit fuzzy_parse load_to_single_tablet read_json_by_line send_batch_parallelism workload_group
""".split()

Pairs = tuple[tuple[str, str], ...]


class Source(NamedTuple):
    brokers: str
    topic: str
    partitions: tuple[int, ...]  # none for all that the topic has, now and later
    settings: Pairs  # of the Kafka client, other than its secrets
    secret_names: tuple[str, ...]
    sealed: bytes  # the secret ones, encrypted
    topic_id: str = ""  # which tells the topic from another of the same name; empty if the brokers give none


class Definition(NamedTuple):
    name: str
    created_ms: int
    user: str
    comment: str
    options: Pairs
    source: Source
    first_offsets: tuple[tuple[int, int], ...]  # at which it began to read this topic
    state: str = RUNNING
    reason: str = ""
    changed_ms: int = 0  # when it came into that state
    columns: tuple[
        tuple[int, str], ...
    ] = ()  # the ids and names that its table's had when its mapping was last seen to

    def knowing(self, table: Table) -> Self:
        return self._replace(columns=tuple((each.id, each.name) for each in table.schema.visible_columns))

    def misfit(self, table: Table) -> str | None:
        """How the table has changed, if fields could now go to other columns than before, or to none."""
        names, options = dict(self.knowing(table).columns), dict(self.options)
        for column_id, name in self.columns:
            if names.get(column_id, name).lower() != name.lower():
                return f"Column {name} has been renamed {names[column_id]}."
        is_by_key = options.get("format", "").lower() == "json" or options.get("envelope", "").lower() == "debezium"
        has_moved = list(names) != [column_id for column_id, _ in self.columns]
        if has_moved and ("jsonpaths" in options or not is_by_key) and not lists_fields(options.get("columns")):
            return "Its table's columns have changed, and it takes them by their places."
        return None

    def in_state(self, state: str, now_ms: int, reason: str = "") -> Self:
        return self._replace(state=state, reason=reason, changed_ms=now_ms)


class Settings(NamedTuple):
    spec: StreamSpec
    interval_seconds: float
    batch_rows: int
    batch_bytes: int
    most_tasks: int
    most_errors: float  # within a window of ten times `batch_rows` messages
    most_error_share: float
    partitions: list[str]
    are_temporary: bool
    compute_group: str | None
    priority: int

    def allowed_partitions(self, snapshot: Snapshot, table: Table) -> Rows | None:
        if not self.partitions:
            return None
        return find_partitions(snapshot, table, self.partitions, are_temporary=self.are_temporary)


def check_properties(properties: Mapping[str, str]) -> None:
    for name in properties:
        if name not in (*_HONOURED, *_HARMLESS):
            raise InputError(f"The property {name} is not supported by a routine load. See docs/kafka.md.")


def read_settings(given: Mapping[str, str]) -> Settings:
    options = Options(given, "property")
    options.choice("format", ("csv", "json"))
    is_debezium = options.choice("envelope", ("none", "debezium")) == "debezium"
    if is_debezium:
        if given.get("jsonpaths") or given.get("json_root") or options.flag("strip_outer_array"):
            raise InputError("The envelope debezium finds the row by itself. Leave out jsonpaths and the like.")
        if given.keys() & {"where", "preceding_filter"}:
            raise InputError("A filter could miss Debezium's deletions, which may have only the key. Filter in a view.")
        if options.choice("format", ("json", "csv")) != "json" or "merge_type" in given:
            raise InputError("Debezium's events are JSON, and say what they delete. Leave out format and WITH.")
    spec = read_spec(Options({**given, "format": "json"} if is_debezium else given, "property"), "UTC")
    # The job weighs bad messages itself, over many batches.
    spec = replace(spec, is_debezium=is_debezium, policy=spec.policy._replace(max_bad_ratio=1))
    has_only_ratio = "max_filter_ratio" in given and "max_error_number" not in given
    return Settings(
        replace(spec, preceding_filter=given.get("preceding_filter")),
        interval_seconds=options.number("max_batch_interval", 1, 0.01, 86_400),
        batch_rows=int(options.number("max_batch_rows", 200_000, 1, 1e12)),
        batch_bytes=int(min(options.number("max_batch_size", MAX_BATCH_BYTES, 1, 1e15), MAX_BATCH_BYTES)),
        most_tasks=int(options.number("desired_concurrent_number", 256, 1, 1e6)),
        most_errors=math.inf if has_only_ratio else options.number("max_error_number", 0, 0, 1e19),
        most_error_share=options.number("max_filter_ratio", 1, 0, 1),
        partitions=options.names("partitions") or options.names("temporary_partitions"),
        are_temporary="temporary_partitions" in given,
        compute_group=given.get("compute_group") or None,
        priority=parse_priority(given["priority"]) if given.get("priority") else DEFAULT_PRIORITY,
    )


class RoutineLoad(NamedTuple):
    feed: Feed
    definition: Definition

    @property
    def settings(self) -> Settings:
        return read_settings(dict(self.definition.options))

    def putting(self, definition: Definition | None, offsets: Mapping[int, int] | None = None) -> edits.PutFeed:
        """The edit that gives it this definition, or with None forgets it."""
        content = record.encode(definition) if definition else b""
        pairs = None if offsets is None else tuple(sorted(offsets.items()))
        return edits.PutFeed(self.feed.table_id, self.feed.id, self.feed.epoch, content, pairs)

    def is_running(self, snapshot: Snapshot) -> bool:
        """Whether it may load, and has not been changed since this was read."""
        is_current = snapshot.feed_epoch(self.feed) == self.feed.epoch
        return is_current and self.definition.state == RUNNING and snapshot.is_live(self.feed.table_id)

    def has_ended(self, snapshot: Snapshot) -> bool:
        return self.definition.state == STOPPED or not snapshot.is_live(self.feed.table_id)

    def place(self, snapshot: Snapshot) -> tuple[str, str]:
        """Its table's database and name."""
        return split_table_name(snapshot.table_by_id(self.feed.table_id).name)


def all_loads(snapshot: Snapshot) -> list[RoutineLoad]:
    """The oldest first."""
    definitions = ((feed, Definition(*record.decode(feed.definition))) for feed in snapshot.feeds())
    loads = (RoutineLoad(feed, each._replace(source=Source(*each.source))) for feed, each in definitions)
    return sorted(loads, key=lambda load: load.feed.id)


def loads_of(snapshot: Snapshot, database: str, name: str | None = None) -> list[RoutineLoad]:
    named = (each for each in all_loads(snapshot) if name in (None, each.definition.name))
    return [each for each in named if each.place(snapshot)[0] == database]


def no_such_load(database: str, name: str) -> NotFoundError:
    return NotFoundError(f"There is no routine load {database}.{name}. SHOW ALL ROUTINE LOAD lists them.")
