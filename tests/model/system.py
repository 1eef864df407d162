"""The real thing: one home, open in this process and served over HTTP, and the requests that can be sent to it.

Requests are plain values, so that they can be printed, and handed to a child process.
"""

import contextlib
import io
import json
import runpy
import socket
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import requests
from deltalake import write_deltalake

import shoal
from shoal.catalog.registers import Register, read_register
from shoal.drills.kafka_mock import MockKafka
from shoal.recovery.bucket.layout import Bucket
from shoal.recovery.copies.moves import create_in_bucket
from shoal.recovery.paths import HomePaths
from shoal.recovery.store.location import Location
from shoal.storage.erasure.run import take_out
from shoal.storage.order import run_policy, run_store
from tests.model.model import DONE, GIVEN, REPEATED, Row

PATIENCE_SECONDS = 120  # after which something is taken to hang
RESULTS_TABLE, HISTORY_TABLE = "results", "shoal_readouts"
LOGICAL, ASYNCHRONOUS = "logical_", "asynchronous_"  # before a table's name, those of its views
_USER, _PASSWORD = "loader", "only on loopback"

Progress = Callable[..., None]


@contextlib.contextmanager
def serving(system: "System") -> Iterator[str]:
    """Serves whichever database the system has open, on loopback, and yields the URL.

    This alone reaches into Shoal. `shoal serve` would keep the home to itself, whereas here Stream Loads share
    locks, caches and failpoints with the other statements.
    """
    import uvicorn

    from shoal.server.serve import _application
    from shoal.server.service import Service
    from shoal.server.settings import Settings

    frontend = SimpleNamespace(
        engine=lambda: contextlib.nullcontext(system.db._engine), paths=system.db.catalog.paths, is_replicated=False
    )
    application = _application(
        Service(Settings(home=system.home, memory_bytes=8 << 30, query_memory_bytes=2 << 30), frontend)
    )
    server = uvicorn.Server(uvicorn.Config(application, http="h11", ws="none", lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(PATIENCE_SECONDS)


class System:
    def __init__(self, folder: Path, *, is_in_bucket: bool = False) -> None:
        self.folder, self.home = folder, folder / "home"
        self.recollections: dict[str, list[str]] = {}  # queries on the past, with their answers then
        self._url, self._server, self._starting = None, contextlib.ExitStack(), threading.Lock()
        is_new = not self.home.exists()
        if is_new and is_in_bucket:
            create_in_bucket(HomePaths(self.home), Bucket(Location.of(f"file://{folder}/bucket")))
        self.open()
        if is_new:
            self.db.sql(f"CREATE USER {_USER} IDENTIFIED BY '{_PASSWORD}'; GRANT ADMIN ON *.* TO {_USER}")

    def open(self) -> None:
        # Retired files go as soon as Shoal believes that nothing needs them, so that a wrong belief shows.
        self.db = shoal.open(self.home, retention=shoal.Retention(garbage_seconds=0))
        self.sessions = {"on": self.db.session(), "off": self.db.session()}
        self.sessions["off"].sql("SET disable_rules = 'all'")

    def stop(self) -> None:
        self._server.close()
        self.db.close()

    def close_and_verify(self) -> None:
        self.db.close()
        arguments = ["shoal", "meta", "verify", "--home", str(self.home), "--format", "json"]
        output = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
        with mock.patch("sys.argv", arguments), contextlib.redirect_stdout(output), contextlib.suppress(SystemExit):
            runpy.run_module("shoal", run_name="__main__")
        findings = json.loads(output.buffer.getvalue())
        assert not findings["problems"], f"verify finds: {findings['problems']}"
        assert not findings["orphans"], f"A clean close has left orphans: {findings['orphans']}"

    def put(self, path: str, headers: dict[str, str], body: str = "") -> dict:
        with self._starting:
            self._url = self._url or self._server.enter_context(serving(self))
        with requests.Session() as http:
            http.auth, http.trust_env = (_USER, _PASSWORD), False
            return http.put(f"{self._url}/api/main/{path}", body, headers=headers, timeout=PATIENCE_SECONDS).json()

    def ab(self, assignments: str | None, events: str, metric: str, **options: object) -> "shoal.ABResult":
        settled = {"assigned_at": "none", "event_time": "none", "repeats": "keep"}
        roles = {"unit": "uid", "group": "grp", "control": "A"}
        return self.db.ab(assignments, events, metrics={metric: "sum(n)"}, **roles, **settled, **options)

    def walk(self, assignments: str, events: str) -> list[tuple[str, str, float]]:
        """Ordered metrics over two sources. However few the rows are, their order goes into the cache."""
        metrics = {
            "days": "active_days(first.*)",
            "last": "coalesce(last(first.n), 0)",
            "funnel": "funnel(first.uid is not null, second.uid is not null)",
        }
        sources = {"first": events, "second": assignments}
        roles = {"unit": "uid", "group": "grp", "control": "A", "assigned_at": "part", "event_time": "part"}
        with mock.patch.object(run_store, "MIN_CACHED_ROWS", 1), mock.patch.object(run_policy, "MIN_CACHED_ROWS", 1):
            [experiment] = self.db.ab(assignments, sources, metrics=metrics, repeats="keep", **roles).experiments
        figures = experiment["metrics"]
        return [(group, name, own["mean"]) for name in metrics for group, own in figures[name].items() if own["users"]]


class HttpError(Exception):
    """HTTP tells what went wrong, but not the kind of error."""


def csv_text(rows: list[Row]) -> str:
    return "".join(",".join(r"\N" if value is None else str(value) for value in row.values()) + "\n" for row in rows)


def given_values(row: Row) -> Row:
    """The key of a partial update's row, and the values that it gives."""
    left_out = {GIVEN, "grp", "n", "item"} - set(row[GIVEN])
    return {name: value for name, value in row.items() if name not in left_out}


def _shown(rows: list[Row]) -> str:
    rest = f" and {len(rows) - 12} more" if len(rows) > 12 else ""
    return f"({', '.join(rows[0])}) {[tuple(row.values()) for row in rows[:12]]}{rest}"


@dataclass
class Sql:
    text: str

    def __str__(self) -> str:
        return self.text

    def send(self, system: System, progress: Progress) -> str:
        receipts = system.db.sql(self.text, progress=progress).to_pylist()
        return REPEATED if receipts and receipts[0].get("duplicate") else DONE


class Transaction(Sql):
    def send(self, system: System, progress: Progress) -> str:
        """Shoal cannot start a client's statements again, so after a conflict the client does."""
        for _ in range(5):
            with contextlib.suppress(shoal.ConflictError):
                return super().send(system, progress)
        return super().send(system, progress)


@dataclass
class Erase:
    user: int

    def __str__(self) -> str:
        return f"db.erase uid {self.user}"

    def send(self, system: System, progress: Progress) -> str:
        """An older reader would hold the second step up, and a rival that has been stopped half-way is one."""
        take_out(system.db._engine.transactions, "uid", [str(self.user)], progress)
        return DONE


@dataclass
class Load:
    table: str
    rows: list[Row]
    form: str  # frame, csv, parquet or delta
    options: dict[str, object]  # of `db.load`

    def __str__(self) -> str:
        return f"db.load {self.table}, {self.form}, {self.options}: {_shown(self.rows)}"

    def _frame(self) -> pa.Table:
        columns = {}
        for name in self.rows[0]:
            values = [row[name] for row in self.rows]
            if name == "grp" or any(isinstance(value, str) for value in values):
                columns[name] = pa.array([None if value is None else str(value) for value in values], pa.string())
            else:
                columns[name] = pa.array(values, pa.int64())
        return pa.table(columns)

    def send(self, system: System, progress: Progress) -> str:
        source = system.folder / f"{uuid.uuid4().hex}.{self.form}"
        if self.form == "csv":
            source.write_text(",".join(self.rows[0]) + "\n" + csv_text(self.rows))
        elif self.form == "parquet":
            pq.write_table(self._frame(), source)
        elif self.form == "delta":
            for _ in range(2):  # The first version's file stays there, and must not count.
                write_deltalake(source, self._frame(), mode="overwrite")
            # A lake table is known by its files, so a retry has to name the same one.
            written, source = source, source.with_stem(self.options.get("label", source.stem))
            with contextlib.suppress(OSError):
                written.rename(source)
        else:
            source = self._frame()
        receipt = system.db.load(self.table, source, progress=progress, **self.options)
        return REPEATED if receipt.duplicate else DONE


@dataclass
class StreamLoad:
    table: str
    rows: list[Row]
    label: str
    is_two_phase: bool = False

    def __str__(self) -> str:
        verb = "prepare" if self.is_two_phase else "Stream Load"
        return f"{verb} {self.table}, label {self.label}: {_shown(self.rows)}"

    def send(self, system: System, progress: Progress) -> str:
        headers = {"label": self.label, "column_separator": ",", "columns": ",".join(self.rows[0])}
        body = csv_text(self.rows)
        if GIVEN in self.rows[0]:
            headers = {"label": self.label, "format": "json", "unique_key_update_mode": "UPDATE_FLEXIBLE_COLUMNS"}
            body = "\n".join(json.dumps(given_values(row)) for row in self.rows)
        headers["two_phase_commit"] = str(self.is_two_phase).lower()
        reply = system.put(f"{self.table}/_stream_load", headers, body)
        if reply.get("ExistingJobStatus") == "FINISHED":
            return REPEATED
        if reply["Status"] != "Success":
            raise HttpError(reply["Message"])
        return DONE


@dataclass
class RoutineLoad:
    table: str
    rows: list[Row]

    def __str__(self) -> str:
        return f"consume one message into {self.table}: {_shown(self.rows)}"

    def send(self, system: System, progress: Progress) -> str:
        """A second run follows the first, and has to find nothing."""
        name = f"j{uuid.uuid4().hex}"
        with MockKafka() as kafka:
            kafka.create_topic(name)
            kafka.produce(name, [csv_text(self.rows)])
            system.db.sql(
                f"CREATE ROUTINE LOAD {name} ON {self.table} COLUMNS TERMINATED BY ',', "
                f"COLUMNS ({', '.join(self.rows[0])}) FROM KAFKA ('kafka_broker_list' = '{kafka.address()}', "
                f"'kafka_topic' = '{name}', 'property.kafka_default_offsets' = 'OFFSET_BEGINNING')"
            )
            try:
                if not system.db.consume(name, progress=progress):
                    raise shoal.InputError("Its table was dropped before the message came.")
                with contextlib.suppress(shoal.InputError):
                    assert not system.db.consume(name)
            finally:
                with contextlib.suppress(shoal.ShoalError):
                    system.db.sql(f"STOP ROUTINE LOAD FOR {name}")
        return DONE


@dataclass
class SecondPhase:
    label: str
    operation: str  # commit or abort

    def __str__(self) -> str:
        return f"{self.operation} {self.label}"

    def send(self, system: System, progress: Progress) -> str:
        reply = system.put("_stream_load_2pc", {"label": self.label, "txn_operation": self.operation})
        if reply["status"] != "Success":
            raise HttpError(reply["msg"])
        return DONE


@dataclass
class StoreExperiment:
    assignments: str
    events: str
    metric: str

    def __str__(self) -> str:
        return f"db.ab {self.assignments}, {self.events}, {self.metric}=sum(n), into {RESULTS_TABLE}"

    def send(self, system: System, progress: Progress) -> str:
        system.ab(self.assignments, self.events, self.metric, into=RESULTS_TABLE, progress=progress)
        return DONE


@dataclass
class RunProgramme:
    assignments: str
    events: str
    hypothesis: str

    def __str__(self) -> str:
        return f"db.ab, a programme on {self.assignments} and {self.events}, with hypothesis {self.hypothesis}"

    def send(self, system: System, progress: Progress) -> str:
        experiments = {"kept": {"assignments": self.assignments, "hypothesis": self.hypothesis}}
        result = system.ab(
            None, self.events, "total", experiments=experiments, experiment_column="none", progress=progress
        )
        for absence in result.absent:
            raise shoal.InputError(absence["reason"])
        return DONE


@dataclass
class Recall:
    """What the table holds now has been held against the model. From now on, its past must give the same."""

    table: str

    def __str__(self) -> str:
        return f"read all that has been noted of the past, and note {self.table}"

    def send(self, system: System, progress: Progress) -> str:
        def answer(query: str) -> list[str]:
            return sorted(map(repr, system.db.sql(query).to_pylist()))

        query = f"SELECT * FROM {self.table}"
        system.recollections[f"{query} FOR VERSION AS OF {system.db.catalog.snapshot().position}"] = answer(query)
        for past_query, rows in list(system.recollections.items()):
            try:
                assert answer(past_query) == rows, f"{past_query} has changed."
            except shoal.InputError as error:  # Only the sweep of an erasure, which may come late, ends the past.
                assert "reaches back only" in str(error), error
                assert "forgotten" in read_register(system.db.catalog.snapshot(), Register.PAST) or read_register(
                    system.db.catalog.snapshot(), Register.ERASURE
                )
        return DONE


@dataclass
class RolledBack:
    table: str
    requests: list["Request"]

    def __str__(self) -> str:
        return "".join(f"{each}\n      " for each in self.requests) + f"and roll {self.table} back to before those"

    def send(self, system: System, progress: Progress) -> str:
        system.db._engine._sweeper.run()  # or that might end the past meanwhile
        position = system.db.catalog.snapshot().position
        for request in self.requests:
            with contextlib.suppress(shoal.InputError, HttpError):
                request.send(system, progress)
        system.db.sql(f"ALTER TABLE {self.table} ROLLBACK TO VERSION {position}")
        return DONE


@dataclass
class Cool:
    table: str

    def __str__(self) -> str:
        return f"give {self.table} a storage policy, and cool what is due"

    def send(self, system: System, progress: Progress) -> str:
        if not system.db.catalog.paths.in_bucket:
            system.db.sql(
                "CREATE RESOURCE IF NOT EXISTS r PROPERTIES ('type' = 's3', 'url' = ?);"
                "CREATE STORAGE POLICY IF NOT EXISTS p PROPERTIES ('storage_resource' = 'r', 'cooldown_ttl' = '0')",
                [f"file://{system.folder}/cold"],
            )
        policy = "" if system.db.catalog.paths.in_bucket else "p"
        system.db.sql(f"ALTER TABLE {self.table} SET ('storage_policy' = '{policy}')")
        system.db.maintain()
        return DONE


@dataclass
class CompactNewest:
    table: str

    def __str__(self) -> str:
        return f"compact the two newest files of each partition of {self.table}"

    def send(self, system: System, progress: Progress) -> str:
        """The background does that too, but only at eight files. It may yield to a rival."""
        engine, snapshot = system.db._engine, system.db.catalog.snapshot()
        table = snapshot.table(self.table)
        for lower, upper in snapshot.partitions(table)[["lower", "upper"]].tolist():
            with contextlib.suppress(shoal.ConflictError, shoal.NotFoundError):
                target, job = (table.id, lower, upper), engine._upkeep_job()
                engine.compactor.compact_now(target, lambda snapshot, rowsets: rowsets[-2:], job, progress)
        return DONE


@dataclass
class Call:
    method: str

    def __str__(self) -> str:
        return f"db.{self.method}()"

    def send(self, system: System, progress: Progress) -> str:
        getattr(system.db, self.method)()
        return DONE


@dataclass
class Reopen:
    def __str__(self) -> str:
        return "close, verify and reopen"

    def send(self, system: System, progress: Progress) -> str:
        system.close_and_verify()
        system.open()
        return DONE


Request = (
    Sql
    | Load
    | Erase
    | StreamLoad
    | RoutineLoad
    | SecondPhase
    | StoreExperiment
    | RunProgramme
    | CompactNewest
    | Call
    | Reopen
    | Recall
    | RolledBack
    | Cool
)
