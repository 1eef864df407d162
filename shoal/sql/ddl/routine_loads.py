"""CREATE, ALTER, PAUSE, RESUME, STOP and REPLAY ROUTINE LOAD."""

from collections.abc import Mapping

import pyarrow as pa

from shoal.auth.grants import LOAD, READ
from shoal.auth.users import ROOT
from shoal.catalog import edits
from shoal.catalog.schema import REJECTED_TABLE, check_name
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Feed, FeedTotals, Table
from shoal.editlog.errors import AlreadyExistsError, InputError
from shoal.ingest.kafka.definition import (
    PAUSED,
    RUNNING,
    STOPPED,
    Definition,
    RoutineLoad,
    all_loads,
    check_properties,
    loads_of,
    no_such_load,
    read_settings,
)
from shoal.ingest.kafka.replay import Replay
from shoal.ingest.kafka.source import read_source
from shoal.ingest.kafka.staging import check_mapping
from shoal.scheduling.compute_groups import find_group
from shoal.sql.context import Context
from shoal.sql.parser import ast as s
from shoal.storage.write.transaction import WriteTransaction

MAX_JOB_COUNT = 200  # that have not been stopped. Each has a few threads and connections.
_MAX_STOPPED_COUNT = 200
_MAX_OPTION_CHARACTERS = 200_000


def visible_loads(context: Context, snapshot: Snapshot, database: str, name: str | None = None) -> list[RoutineLoad]:
    """As in Doris, a job is for those who may load its table."""
    return [each for each in loads_of(snapshot, database, name) if context.user.may(LOAD, *each.place(snapshot))]


def _find(context: Context, snapshot: Snapshot, name: s.Name, *, may_have_stopped: bool = False) -> RoutineLoad:
    database = name.database or context.database
    found = visible_loads(context, snapshot, database, name.table)
    found = [each for each in found if snapshot.is_live(each.feed.table_id)]
    if not found:
        raise no_such_load(database, name.table)
    if found[-1].definition.state == STOPPED and not may_have_stopped:
        raise InputError(f"The routine load {name.table} has been stopped, which is for good. Create another.")
    return found[-1]


def _check(context: Context, snapshot: Snapshot, table: Table, options: Mapping[str, str]) -> None:
    if sum(map(len, options.values())) > _MAX_OPTION_CHARACTERS:
        raise InputError(f"A routine load's clauses and properties have up to {_MAX_OPTION_CHARACTERS:,} characters.")
    settings = read_settings(options)
    if settings.compute_group:
        find_group(snapshot, settings.compute_group)
    check_mapping(snapshot, table, settings, context.engine.home.now_ms())


def _changed(options: dict[str, str], statement: s.DefineRoutineLoad) -> dict[str, str]:
    """An empty value removes an option."""
    if statement.clauses.keys() & {"partitions", "temporary_partitions"}:
        options = options | {"partitions": "", "temporary_partitions": ""}
    if statement.clauses.get("merge_type", "MERGE") != "MERGE":
        options = options | {"delete": ""}
    return {name: value for name, value in (options | statement.properties | statement.clauses).items() if value}


def _making_room(snapshot: Snapshot, database: str, name: str, now_ms: int) -> list[edits.PutFeed]:
    """Stops a namesake whose table is in the recycle bin, and forgets the oldest of the jobs that have stopped."""
    namesakes = [each for each in loads_of(snapshot, database, name) if each.definition.state != STOPPED]
    if not all(each.has_ended(snapshot) for each in namesakes):
        raise AlreadyExistsError(f"There is already a routine load {database}.{name}. STOP it, or choose another name.")
    loads = all_loads(snapshot)
    stopped = [each for each in loads if each.definition.state == STOPPED]
    if sum(not each.has_ended(snapshot) for each in loads) >= MAX_JOB_COUNT:
        raise InputError(f"A home has up to {MAX_JOB_COUNT} routine loads. STOP one first.")
    return [
        *(each.putting(each.definition.in_state(STOPPED, now_ms, "Its table was dropped.")) for each in namesakes),
        *(each.putting(None) for each in stopped[:-_MAX_STOPPED_COUNT]),
    ]


def _create(context: Context, statement: s.DefineRoutineLoad, table_name: s.Name) -> None:
    home, name = context.engine.home, statement.name.table
    database = statement.name.database or table_name.database or context.database
    check_name("routine load", name)
    if table_name.database not in (None, database):
        raise InputError(f"A routine load is in its table's database. Call it {table_name.database}.{name}.")
    options = {"timezone": context.variables.zone} | _changed({}, statement)
    table = context.writable_table(home.snapshot(), table_name._replace(database=database))
    _check(context, home.snapshot(), table, options)
    _making_room(home.snapshot(), database, name, 0)
    source, offsets, _ = read_source(home.paths, statement.source, options["timezone"])
    definition = Definition(
        name,
        home.now_ms(),
        context.user.name or ROOT,
        statement.comment,
        (*options.items(),),
        source,
        (*offsets.items(),),
    ).knowing(table)
    load = RoutineLoad(Feed(table.id, home.reserve_ids(), 0, 0, FeedTotals(), b""), definition)
    with context.engine.transactions.shared.names.holding("routine loads"):
        context.transact(
            lambda transaction: transaction.commit(
                *_making_room(transaction.base, database, name, home.now_ms()), load.putting(definition, offsets)
            )
        )


def _alter(context: Context, statement: s.DefineRoutineLoad) -> None:
    home = context.engine.home
    load = _find(context, snapshot := home.snapshot(), statement.name)
    if load.definition.state != PAUSED:
        raise InputError(
            f"Only a paused routine load can be altered. Say PAUSE ROUTINE LOAD FOR {statement.name.table}."
        )
    options, table = _changed(dict(load.definition.options), statement), snapshot.table_by_id(load.feed.table_id)
    _check(context, snapshot, table, options)
    definition, offsets = load.definition._replace(options=(*options.items(),)), snapshot.offsets(load.feed)
    if "columns" in statement.clauses:
        definition = definition.knowing(table)
    if statement.source:
        source, moved, is_new = read_source(
            home.paths, statement.source, options.get("timezone", "UTC"), definition.source
        )
        offsets = moved if is_new else offsets | moved
        first_offsets = (*moved.items(),) if is_new else definition.first_offsets
        definition = definition._replace(source=source, first_offsets=first_offsets)
    home.commit_edits(load.putting(definition, offsets))


def define(context: Context, statement: s.DefineRoutineLoad) -> None:
    context.engine.home.require_writable()
    check_properties(statement.properties)
    if statement.table is None:
        _alter(context, statement)
    else:
        _create(context, statement, statement.table)


def _replay(context: Context, name: s.Name) -> pa.Table:
    snapshot = context.engine.home.snapshot()
    load = _find(context, snapshot, name, may_have_stopped=True)
    for privilege in (READ, LOAD):
        context.user.require(privilege, load.place(snapshot)[0], REJECTED_TABLE)
    context.wait_for_turn()
    replay = Replay(context.engine, load)
    replay.run(context.job, context.job.watching(context.progress))
    return pa.table({"loaded_messages": [replay.loaded_count], "rejected_messages": [replay.rejected_count]})


def change(context: Context, statement: s.ChangeRoutineLoad) -> pa.Table:
    """Once it has returned, no task that began before it can commit."""
    context.engine.home.require_writable()
    if statement.verb == "REPLAY":
        assert statement.name is not None
        return _replay(context, statement.name)
    state = {"PAUSE": PAUSED, "RESUME": RUNNING, "STOP": STOPPED}[statement.verb]

    def attempt(transaction: WriteTransaction) -> None:
        snapshot, now_ms = transaction.base, transaction.home.now_ms()
        if statement.name is None:
            loads = [
                each for each in visible_loads(context, snapshot, context.database) if not each.has_ended(snapshot)
            ]
        else:
            loads = [_find(context, snapshot, statement.name)]
        changed = (each for each in loads if each.definition.state != state)
        transaction.commit(*(each.putting(each.definition.in_state(state, now_ms)) for each in changed))

    context.transact(attempt)
    return pa.table({})
