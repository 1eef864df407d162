"""Pages that only read. Each shows what its user's grants would show in SQL, with no script and nothing to fetch."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import urlencode

from starlette.responses import HTMLResponse, Response

from shoal.auth import users
from shoal.auth.users import User
from shoal.capacity.forecast import make_forecast
from shoal.capacity.home_history import home_history
from shoal.capacity.machine import memory_limit_bytes
from shoal.capacity.page import render_page
from shoal.capacity.units import format_bytes
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import AccessError, InputError, NotFoundError
from shoal.engine import Engine
from shoal.pages.render import Link, render
from shoal.recovery.status import format_time, read_status
from shoal.server.http.call import HttpCall, LoginError
from shoal.server.service import RecentQuery
from shoal.sql.show import cluster, partitions_tablets
from shoal.storage.partitions.details import find_partitions

_MAX_ROW_COUNT = 1000
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"
_PAGES = {"": "Tables", "loads": "Loads", "queries": "Queries", "checkpoints": "Checkpoints", "capacity": "Capacity"}
_NAVIGATION = [Link(title, f"/{name}") for name, title in _PAGES.items()]

PageRow = Mapping[str, object]  # by the column's title; a value is a number, text, None, a `Link` or a `_Bar`


class _Bar(NamedTuple):
    width_px: int


class _Table(NamedTuple):
    title: str
    rows: Sequence[PageRow]


class _Page(NamedTuple):
    title: str
    tables: Sequence[_Table] = ()
    message: str = ""
    listings: Sequence[str] = ()  # texts whose lines and indentation are kept

    def to_html(self) -> str:
        return render("console.html", navigation=_NAVIGATION, page=self, max_row_count=_MAX_ROW_COUNT)


def _link(text: str, page: str, **query: str) -> Link:
    return Link(text, f"/{page}?{urlencode(query)}")


def _picked(row: PageRow, names: str) -> PageRow:
    return {name: row[name] for name in names.split()}


def _as_seen_by(user: User, query: RecentQuery) -> RecentQuery:
    """An error, and the plan of a statement that writes, may quote values that are for its sender alone."""
    if (query["user"], query["tenure"]) == (user.name, user.tenure):
        return {**query, "error": query["message"]} if query["message"] else query
    return query if query["kind"] == "Query" else {**query, "profile": []}


def _tables(call: HttpCall, engine: Engine, user: User) -> str:
    snapshot, tables = engine.home.snapshot(), []
    for database in list(filter(user.sees, snapshot.databases()))[:100]:
        rows: list[PageRow] = []
        for table in map(snapshot.table_by_id, snapshot.table_ids(database)[: _MAX_ROW_COUNT + 1].tolist()):
            partitions, rowsets = snapshot.partitions(table), snapshot.rowsets(table)
            rows.append(
                {
                    "table": _link(table.name, "table", name=table.name),
                    "model": table.schema.model,
                    "partitions": len(partitions),
                    "tablets": int(partitions["buckets"].sum()),
                    "stored rows": int(rowsets["rows"].sum()),
                    "size": format_bytes(int(rowsets["file_bytes"].sum())),
                }
            )
        tables.append(_Table(database, rows))
    if not tables:
        return _Page("Tables", message="There is no database that you have a grant on.").to_html()
    return _Page("Tables", tables).to_html()


def _tablet_rows(snapshot: Snapshot, table: Table, partition: str) -> list[PageRow]:
    tablets = partitions_tablets.tablets(snapshot, table, find_partitions(snapshot, table, [partition])).to_pylist()
    most_bytes = max(each["LocalDataSize"] for each in tablets) or 1
    return [
        {
            "TabletId": str(each["TabletId"]),  # An id is text, so that it gets no thousands marks.
            **_picked(each, "BackendId Version RowCount LocalDataSize"),
            "Bucket": bucket,
            "Skew": _Bar(240 * each["LocalDataSize"] // most_bytes),
        }
        for bucket, each in enumerate(tablets)
    ]


def _partition_rows(snapshot: Snapshot, table: Table) -> list[PageRow]:
    newest = snapshot.partitions(table)[-_MAX_ROW_COUNT - 1 :]
    tablets = snapshot.tablets(table)
    rows: list[PageRow] = []
    for each in partitions_tablets.partitions(snapshot, table, newest).to_pylist():
        counts = tablets["rows"][tablets["partition_id"] == each["PartitionId"]]
        rows.append(
            {
                "Partition": _link(each["PartitionName"], "table", name=table.name, partition=each["PartitionName"]),
                **_picked(each, "Range Buckets VisibleVersion RowCount DataSize"),
                "Largest tablet over mean": round(float(counts.max() / (counts.mean() or 1)), 2),
            }
        )
    return rows


def _one_table(call: HttpCall, engine: Engine, user: User) -> str:
    name = call.request.query_params.get("name", "")
    snapshot = engine.home.snapshot()
    user.require(users.READ, name.rpartition(".")[0] or "main")
    table = snapshot.table(name)
    if partition := call.request.query_params.get("partition"):
        tablets = _Table("", _tablet_rows(snapshot, table, partition))
        return _Page(f"{table.name}, partition {partition}", [tablets]).to_html()
    tables = [_Table("Partitions", _partition_rows(snapshot, table))]
    if views := cluster.views(snapshot, [table]).to_pylist():
        rows = [_picked(each, "ViewName State RowCount CreateStmt") for each in views]
        tables.append(_Table("Materialized views", rows))
    return _Page(table.name, tables).to_html()


def _loads(call: HttpCall, engine: Engine, user: User) -> str:
    snapshot = engine.home.snapshot()
    prepared = [
        {
            "transaction": str(each.id),
            "label": each.label,
            "table": name,
            "rows": each.rows,
            "expires": format_time(each.until_ms),
        }
        for each in snapshot.prepared()
        if snapshot.find_table_by_id(each.table_id)
        and user.sees((name := snapshot.table_by_id(each.table_id).name).partition(".")[0])
    ]
    latest = [
        {"time": format_time(time_ms), **_picked(load, "table label status rows seconds user id")}
        for time_ms, load in reversed(call.service.loads.copy())
        if user.sees_work_of(load["user"], load["tenure"])
    ]
    return _Page("Loads", [_Table("Prepared", prepared), _Table("Latest", latest)]).to_html()


def _queries(call: HttpCall, engine: Engine, user: User) -> str:
    queries = [
        _as_seen_by(user, each)
        for each in reversed(call.service.queries.copy())
        if user.sees_work_of(each["user"], each["tenure"])
    ]
    if wanted := call.request.query_params.get("id"):
        listings = [
            "\n".join([each["stmt"], "", each.get("error", ""), *each["profile"]])
            for each in queries
            if each["id"] == wanted
        ]
        if not listings:
            return _Page(f"Query {wanted}", message="It is no longer kept.").to_html()
        return _Page(f"Query {wanted}", listings=listings).to_html()
    running = [_picked(each, "Id User Time Info") for each in call.service.processes(user) if each["Info"]]
    latest = [
        {
            "time": format_time(each["time"] // 1000),
            "statement": _link(each["stmt"][:120], "queries", id=each["id"]),
            "user": each["user"],
            "ms": each["query_time_ms"],
            "rows read": each["scan_rows"],
            "rows returned": each["return_rows"],
            "error": each.get("error"),
        }
        for each in queries
    ]
    return _Page("Queries", [_Table("Running", running), _Table("Latest", latest)]).to_html()


def _checkpoints(call: HttpCall, engine: Engine, user: User) -> str:
    user.require(users.ADMIN)
    status = read_status(engine.home)
    newest = max((each["position"] for each in status["images"]), default=0)
    log = {
        "position": status["position"],
        "records since the newest image": status["position"] - newest,
        "first position kept": status["log_first_position"],
        "bytes": status["log_bytes"],
        "last error": status["checkpoint_error"],
    }
    frontends = [
        _picked(each, "Host HttpPort IsMaster ReplayedJournalId LastStartTime") for each in call.service.frontends()
    ]
    tables = [_Table("Images", status["images"]), _Table("Log", [log]), _Table("Frontends", frontends)]
    return _Page("Checkpoints", tables).to_html()


def _capacity(call: HttpCall, engine: Engine, user: User) -> str:
    user.require(users.ADMIN)
    limit_bytes = memory_limit_bytes()
    history, profile = home_history(engine.home)
    forecast = make_forecast(history, profile, limit_bytes, datetime.now(UTC).date())
    return render_page(forecast, "This home", _NAVIGATION)


_VIEWS: dict[str, Callable[[HttpCall, Engine, User], str]] = {
    "": _tables,
    "table": _one_table,
    "loads": _loads,
    "queries": _queries,
    "checkpoints": _checkpoints,
    "capacity": _capacity,
}
PATHS = [f"/{each}" for each in _VIEWS]


def _status_of(error: InputError) -> int:
    if isinstance(error, AccessError):
        return 403
    if isinstance(error, NotFoundError):
        return 404
    return 200  # The request was sound, as when a forecast still lacks history. The page says what is missing.


async def page(call: HttpCall) -> Response:
    name, status = call.request.url.path.strip("/"), 200
    try:
        html = await call.run(lambda engine, user: _VIEWS[name](call, engine, user))
    except LoginError:
        raise
    except InputError as error:
        status = _status_of(error)
        html = _Page(_PAGES.get(name, "Table"), message=str(error)).to_html()
    return HTMLResponse(html, status, {"Content-Security-Policy": _POLICY})
