"""Pages that only read. Each shows what its user's grants would show in SQL, with no script and nothing to fetch."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from html import escape
from string import Template
from typing import Any
from urllib.parse import urlencode

from starlette.responses import HTMLResponse, Response

from shoal.auth import users
from shoal.auth.users import User
from shoal.capacity.forecast import make_forecast
from shoal.capacity.home_history import home_history
from shoal.capacity.page import render_page
from shoal.capacity.units import format_bytes
from shoal.editlog.errors import AccessError, InputError, NotFoundError
from shoal.engine import Engine
from shoal.recovery.status import format_time, read_status
from shoal.server.http.call import Call, LoginError
from shoal.sql.show import cluster, partitions_tablets
from shoal.storage.partitions.details import find_partitions

_MAX_ROW_COUNT = 1000
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"
_PAGES = {"": "Tables", "loads": "Loads", "queries": "Queries", "checkpoints": "Checkpoints", "capacity": "Capacity"}
_PAGE = Template("""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>$title · Shoal</title><style>
:root { color-scheme: light dark; --soft: light-dark(#5b6675, #9aa5b4); --rule: light-dark(#dde2e8, #333c48);
  --line: light-dark(#1f6fc5, #6cb0f5) }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem } h2 { font-size: 1.05rem; margin: 1.8rem 0 .4rem } a { color: var(--line) }
table { border-collapse: collapse; width: 100% } th, p { color: var(--soft); font-weight: normal }
th, td { text-align: left; padding: .3rem 1rem .3rem 0; border-top: 1px solid var(--rule); vertical-align: top }
td { overflow-wrap: break-word; max-width: 32rem } td:first-child { white-space: nowrap }
 .number { text-align: right; white-space: nowrap } pre { white-space: pre-wrap }
.bar { background: var(--line); height: .8em; display: inline-block }
</style></head><body>$navigation<h1>$title</h1>$content</body></html>
""")


class _Html(str):
    """Text that is markup already."""


def _link(text: object, page: str, **query: object) -> _Html:
    return _Html(f'<a href="/{page}{"?" * bool(query)}{escape(urlencode(query))}">{escape(str(text))}</a>')


_NAVIGATION = f"<nav>{' · '.join(_link(title, page) for page, title in _PAGES.items())}</nav>"


def _table(rows: Sequence[Mapping[str, Any]], title: str = "") -> str:
    def cell(tag: str, value: Any, like: Any) -> str:
        text = (
            value
            if isinstance(value, _Html)
            else f"{value:,}"
            if isinstance(value, int | float)
            else escape(str(value or ""))
        )
        return f"<{tag}{' class=number' * isinstance(like, int | float)}>{text}</{tag}>"

    heading = f"<h2>{escape(title)}</h2>" * bool(title)
    if not rows:
        return f"{heading}<p>None.</p>"
    lines = ["".join(cell("th", name, value) for name, value in rows[0].items())]
    lines += ["".join(cell("td", value, value) for value in row.values()) for row in rows[:_MAX_ROW_COUNT]]
    more = f"<p>Only the first {_MAX_ROW_COUNT:,} are shown.</p>" * (len(rows) > _MAX_ROW_COUNT)
    return f"{heading}<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>{more}"


def _picked(rows: Iterable[Mapping[str, Any]], names: str) -> list[dict[str, Any]]:
    return [{name: row[name] for name in names.split()} for row in rows]


def _tables(call: Call, engine: Engine, user: User) -> tuple[str, str]:
    snapshot, parts = engine.home.snapshot(), []
    for database in list(filter(user.sees, snapshot.databases()))[:100]:
        rows = []
        for table in map(snapshot.table_by_id, snapshot.table_ids(database)[: _MAX_ROW_COUNT + 1].tolist()):
            partitions, rowsets = snapshot.partitions(table), snapshot.rowsets(table)
            row = {
                "table": _link(table.name, "table", name=table.name),
                "model": table.schema.model,
                "partitions": len(partitions),
            }
            sizes = {"stored rows": int(rowsets["rows"].sum()), "size": format_bytes(int(rowsets["file_bytes"].sum()))}
            rows.append(row | {"tablets": int(partitions["buckets"].sum())} | sizes)
        parts.append(_table(rows, database))
    return "Tables", "".join(parts) or "<p>There is no database that you have a grant on.</p>"


def _one_table(call: Call, engine: Engine, user: User) -> tuple[str, str]:
    name, snapshot = call.request.query_params.get("name", ""), engine.home.snapshot()
    user.require(users.READ, name.rpartition(".")[0] or "main")
    table = snapshot.table(name)
    if wanted := call.request.query_params.get("partition"):
        chosen = find_partitions(snapshot, table, [wanted])
        tablets = _picked(
            partitions_tablets.tablets(snapshot, table, chosen).to_pylist(),
            "TabletId BackendId Version RowCount LocalDataSize",
        )
        most = max(each["LocalDataSize"] for each in tablets) or 1
        for bucket, each in enumerate(tablets):
            each |= {
                "TabletId": str(each["TabletId"]),
                "Bucket": bucket,
                "Skew": _Html(f'<span class=bar style="width:{240 * each["LocalDataSize"] // most}px"></span>'),
            }
        return f"{table.name}, partition {wanted}", _table(tablets)
    chosen = snapshot.partitions(table)[-_MAX_ROW_COUNT - 1 :]
    tablets_of, rows = snapshot.tablets(table), []
    for each in partitions_tablets.partitions(snapshot, table, chosen).to_pylist():
        counts = tablets_of["rows"][tablets_of["partition_id"] == each["PartitionId"]]
        skew = {"Largest tablet over mean": round(float(counts.max() / (counts.mean() or 1)), 2)}
        link = _link(each["PartitionName"], "table", name=table.name, partition=each["PartitionName"])
        rows.append({"Partition": link} | _picked([each], "Range Buckets VisibleVersion RowCount DataSize")[0] | skew)
    views = _picked(cluster.views(snapshot, [table]).to_pylist(), "ViewName State RowCount CreateStmt")
    return table.name, _table(rows, "Partitions") + _table(views, "Materialized views") * bool(views)


def _own(entries: Iterable[dict[str, Any]], user: User) -> list[dict[str, Any]]:
    return [each for each in list(entries)[::-1] if user.may(users.ADMIN) or each["user"] == user.name]


def _loads(call: Call, engine: Engine, user: User) -> tuple[str, str]:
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
        if snapshot.state.table_row(each.table_id)
        and user.sees((name := snapshot.table_by_id(each.table_id).name).partition(".")[0])
    ]
    recent = [each | {"time": format_time(int(each["time"] * 1000))} for each in _own(call.service.loads, user)]
    return "Loads", _table(prepared, "Prepared") + _table(
        _picked(recent, "time table label status rows seconds user id"), "Latest"
    )


def _queries(call: Call, engine: Engine, user: User) -> tuple[str, str]:
    entries = _own(call.service.queries, user)
    if wanted := call.request.query_params.get("id"):
        found = [each for each in entries if each["id"] == wanted]
        texts = ["\n".join([each["stmt"], "", each.get("error", ""), *each["profile"]]) for each in found]
        return f"Query {wanted}", "".join(
            f"<pre>{escape(text)}</pre>" for text in texts
        ) or "<p>It is no longer kept.</p>"
    running = _picked((each for each in call.service.processes(user) if each["Info"]), "Id User Time Info")
    rows = [
        {
            "time": format_time(each["time"] // 1000),
            "statement": _link(each["stmt"][:120], "queries", id=each["id"]),
            "user": each["user"],
        }
        | {
            "ms": each["query_time_ms"],
            "rows read": each["scan_rows"],
            "rows returned": each["return_rows"],
            "error": each.get("error"),
        }
        for each in entries
    ]
    return "Queries", _table(running, "Running") + _table(rows, "Latest")


def _checkpoints(call: Call, engine: Engine, user: User) -> tuple[str, str]:
    user.require(users.ADMIN)
    status = read_status(engine.home)
    newest = max((each["position"] for each in status["images"]), default=0)
    log = {"position": status["position"], "records since the newest image": status["position"] - newest}
    log |= {
        "first position kept": status["log_first_position"],
        "bytes": status["log_bytes"],
        "last error": status["checkpoint_error"],
    }
    frontends = _picked(call.service.frontends(), "Host HttpPort IsMaster ReplayedJournalId LastStartTime")
    return "Checkpoints", _table(status["images"], "Images") + _table([log], "Log") + _table(frontends, "Frontends")


def _capacity(call: Call, engine: Engine, user: User) -> tuple[str, str]:
    user.require(users.ADMIN)
    limit_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    forecast = make_forecast(*home_history(engine.home), limit_bytes, datetime.now(UTC).date(), None, None)
    return "", render_page(forecast, "This home").replace("<body>", f"<body>{_NAVIGATION}<br>", 1)


_VIEWS: dict[str, Callable[[Call, Engine, User], tuple[str, str]]] = {
    "": _tables,
    "table": _one_table,
    "loads": _loads,
    "queries": _queries,
    "checkpoints": _checkpoints,
    "capacity": _capacity,
}
PATHS = [f"/{each}" for each in _VIEWS]


async def page(call: Call) -> Response:
    name, status = call.request.url.path.strip("/"), 200
    try:
        title, content = await call.run(lambda engine, user: _VIEWS[name](call, engine, user))
    except LoginError:
        raise
    except InputError as error:
        status = 403 if isinstance(error, AccessError) else 404 if isinstance(error, NotFoundError) else 200
        title, content = _PAGES.get(name, "Table"), f"<p>{escape(str(error))}</p>"
    whole = _PAGE.substitute(title=escape(title), navigation=_NAVIGATION, content=content) if title else content
    return HTMLResponse(whole, status, {"Content-Security-Policy": _POLICY})
