"""Past readouts, in a table of the home. So they are backed up, replicated and granted like any other rows."""

import hashlib
import json
from collections.abc import Hashable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.schema import READOUTS_TABLE
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError, NotFoundError
from shoal.experiments import decisions
from shoal.experiments.report.result import ABResult
from shoal.ingest.file_load import commit_inputs
from shoal.ingest.options import LoadOptions
from shoal.ingest.sources.arrow import FrameInput
from shoal.ingest.sources.base import ReadOptions
from shoal.ingest.sources.open import InputSet
from shoal.recovery.paths import HomePaths
from shoal.storage.scan.rowsets import empty_rows
from shoal.storage.scan.tablets import Chunk, plan_chunks, read_rows
from shoal.storage.write.manager import TransactionManager
from shoal.storage.write.transaction import WriteTransaction

_FORMAT = 1  # of the JSON in a row
_NOT_DEFINING = ("position", "fail_on", "by_day", "from", "to", "assignments", "events", "users")
_UNQUOTED = "It could not be computed. The output of the run says why."
_REQUIRED = ("experiment", "run", "made_at", "status", "tone", "reason")
_SCHEMA = pa.schema(
    [
        ("experiment", pa.string()),
        ("run", pa.int64()),
        ("made_at", pa.timestamp("us")),
        ("position", pa.int64()),
        ("programme", pa.string()),
        ("status", pa.string()),
        ("users", pa.int64()),
        ("tone", pa.string()),
        ("decision", pa.string()),
        ("reason", pa.string()),
        ("definition", pa.string()),
        ("digest", pa.string()),
        ("result", pa.string()),
    ]
)


class Readout(NamedTuple):
    """A row of the history, without its result."""

    database: str
    experiment: str
    run: int  # Each experiment's readouts are numbered from 1.
    made_at: datetime  # in UTC
    position: int | None  # of the catalog that it was computed from
    programme: str | None
    status: str  # running, ended, waiting or failed
    users: int | None
    tone: str  # better, worse, unclear or untrusted
    decision: str | None
    reason: str
    definition: str | None  # a hash of its settings and metrics
    digest: str


def find_history(snapshot: Snapshot, database: str) -> Table | None:
    """Returns None also if the name is taken by a table of other columns."""
    table = snapshot.find_table(f"{database}.{READOUTS_TABLE}")
    return table if table and empty_rows(table.schema.visible_columns).schema == _SCHEMA else None


def require_room(snapshot: Snapshot, database: str) -> None:
    if snapshot.find_table(f"{database}.{READOUTS_TABLE}") and not find_history(snapshot, database):
        raise InputError(
            f"Table {database}.{READOUTS_TABLE} does not hold readouts. Rename it, or give history another database."
        )


def _chunks(paths: HomePaths, snapshot: Snapshot, table: Table) -> Iterator[Chunk]:
    return chain.from_iterable(plan_chunks(paths, snapshot, table, snapshot.rowsets(table)).values())


def list_readouts(paths: HomePaths, snapshot: Snapshot, database: str, experiment: str | None = None) -> list[Readout]:
    """All of one experiment's readouts, the newest first; or else the newest of each, in each programme."""
    if (table := find_history(snapshot, database)) is None:
        return []
    columns = table.schema.visible_columns[:-1]
    rows = pa.concat_tables([empty_rows(columns), *read_rows(_chunks(paths, snapshot, table), columns)])
    for name in _REQUIRED:  # It is a plain table, into which anyone with the grant can insert anything.
        rows = rows.filter(rows[name].is_valid())
    if experiment is None:
        newest = rows.group_by(["experiment", "programme"]).aggregate([("run", "max")])
        newest = newest.rename_columns({"run_max": "run"}).select(["experiment", "run"])
        rows = rows.join(newest, ["experiment", "run"], join_type="left semi")
    else:
        rows = rows.filter(pc.equal(rows["experiment"], experiment))
    return [
        Readout(database, **each)
        for each in rows.sort_by([("experiment", "ascending"), ("run", "descending")]).to_pylist()
    ]


def find_readouts(
    paths: HomePaths, snapshot: Snapshot, databases: Iterable[str], experiment: str | None
) -> list[Readout]:
    return [each for database in databases for each in list_readouts(paths, snapshot, database, experiment)]


def choose_readout(
    readouts: Sequence[Readout], name: str, run: int | None, at: datetime | None, programme: str | None = None
) -> Readout:
    """The readout with this number, or the newest by this time, or the newest. `readouts` are those of one name."""
    readouts = [each for each in readouts if programme in (None, each.programme or "")]
    if not readouts:
        raise NotFoundError(
            f"There is no readout of an experiment {name!r}. `shoal readout` lists those that are kept."
        )
    if len(databases := sorted({each.database for each in readouts})) > 1:
        raise InputError(f"Experiment {name} has readouts in {' and '.join(databases)}. Say which with --database.")
    if run is None and len(programmes := sorted({each.programme or "" for each in readouts})) > 1:
        known = " and ".join(map(repr, programmes))
        raise InputError(f"The programmes {known} each have an experiment {name}. Say which with --programme.")
    moment = at and at.replace(tzinfo=at.tzinfo or UTC).astimezone(UTC).replace(tzinfo=None)
    for each in readouts:
        if run in (None, each.run) and (moment is None or each.made_at <= moment):
            return each
    kept = (
        f"They are numbered {readouts[-1].run} to {readouts[0].run}, from {readouts[-1].made_at:%Y-%m-%d %H:%M} UTC on"
    )
    raise NotFoundError(f"Experiment {name} has no such readout. {kept}.")


def redefined(readouts: Sequence[Readout]) -> set[Readout]:
    """Those whose settings or metrics differ from the ones before. `readouts` are one name's, the newest first."""
    changed, latest = set(), dict[Hashable, str]()
    for each in reversed(readouts):
        if each.definition is not None:
            if latest.get((each.database, each.programme), each.definition) != each.definition:
                changed.add(each)
            latest[each.database, each.programme] = each.definition
    return changed


def read_result(paths: HomePaths, snapshot: Snapshot, readout: Readout) -> ABResult:
    table = find_history(snapshot, readout.database)
    assert table is not None
    columns = table.schema.visible_columns
    for chunk in _chunks(paths, snapshot, table):
        keys = pa.concat_tables(read_rows([chunk], columns[:2]))
        at = pc.index(pc.and_(pc.equal(keys[0], readout.experiment), pc.equal(keys[1], readout.run)), True).as_py()
        if at >= 0 and (text := pa.concat_tables(read_rows([chunk], columns[-1:]))[0][at].as_py()):
            try:
                stored = json.loads(text)
                if stored.pop("format") == _FORMAT:
                    return ABResult(**stored)
            except (ValueError, TypeError, KeyError, AttributeError):
                pass
            raise InputError(f"Readout {readout.run} of {readout.experiment} was not written by this version of Shoal.")
    raise NotFoundError(
        f"Run {readout.run} of {readout.experiment} has no results ({readout.status}). {readout.reason}"
    )


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:32]


def _rows(result: ABResult) -> Iterator[dict[str, Any]]:
    for experiment in result.experiments:
        own = result.only(experiment["name"])
        bare = {key: value for key, value in experiment.items() if key not in ("rows", "settings")}
        decision = decisions.decision(experiment, own.settings)
        definition = _digest({key: value for key, value in own.settings.items() if key not in _NOT_DEFINING})
        yield {
            "experiment": experiment["name"],
            "status": "ended" if experiment["has_ended"] else "running",
            "users": sum(experiment["users"].values()),
            "tone": decision.tone,
            "decision": decision.headline,
            "reason": decision.reason,
            "definition": definition,
            "digest": _digest([bare, definition]),
            "result": msgspec.json.encode({"format": _FORMAT, **vars(own)}).decode(),
        }
    for absence in result.absent:
        reason = _UNQUOTED if absence["may_quote_rows"] else absence["reason"]
        tone = "worse" if absence["status"] == "failed" else "unclear"
        yield {
            "experiment": absence["name"],
            "status": absence["status"],
            "tone": tone,
            "reason": reason,
            "digest": _digest(reason),
        }


def _append(transaction: WriteTransaction, database: str, rows: Iterable[dict[str, Any]]) -> None:
    snapshot = transaction.base
    require_room(snapshot, database)
    if table := find_history(snapshot, database):
        transaction.will_rewrite(table)  # Two runs at once must not take the same numbers.
    newest = sorted(list_readouts(transaction.home.paths, snapshot, database), key=attrgetter("run"))
    runs = {each.experiment: each.run for each in newest}  # Programmes that share a name share its numbers.
    digests = {(each.programme, each.experiment): each.digest for each in newest}
    new = [
        row | {"run": runs.get(row["experiment"], 0) + 1}
        for row in rows
        if digests.get((row["programme"], row["experiment"])) != row["digest"]
    ]
    if new:
        source = FrameInput(pa.Table.from_pylist(new, _SCHEMA), ReadOptions(), "the readouts")
        layout = LoadOptions(again=True) if table else LoadOptions(again=True, bucket_by=("run",), buckets=1)
        commit_inputs(transaction, f"{database}.{READOUTS_TABLE}", InputSet(source, source.options), layout)


def keep_readouts(transactions: TransactionManager, database: str, result: ABResult, position: int | None) -> None:
    """Adds each experiment's readout in one commit, unless it says the same as the one before."""
    if any(each["name"] is None for each in result.experiments):
        raise InputError("A history goes by the experiment's name. Give it one with --name.")
    made_at = datetime.now(UTC).replace(tzinfo=None)
    shared = {"made_at": made_at, "position": position, "programme": result.settings["programme"]}
    rows = [row | shared for row in _rows(result)]
    transactions.run(lambda transaction: _append(transaction, database, rows))
