"""The pages of loads: those that are arriving, prepared, or over."""

import time
from collections.abc import Iterator
from contextlib import suppress
from operator import itemgetter

from shoal.auth.grants import LOAD, READ
from shoal.capacity.units import format_bytes
from shoal.catalog.schema import split_table_name
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Status
from shoal.editlog.errors import NotFoundError
from shoal.ingest.kafka.definition import PAUSED, RUNNING, RoutineLoad, all_loads
from shoal.ingest.kafka.status import JobStatus, status_of
from shoal.server.console.parts import (
    Column,
    Facts,
    Figure,
    Note,
    Page,
    Part,
    Tag,
    Text,
    Visit,
    duration,
    link,
    long_list,
    moment,
    short_list,
)
from shoal.server.http.call import HttpCall
from shoal.server.load_log import ABORTED, DUPLICATE, FAIL, LABEL_USED, PREPARED, SUCCESS, FinishedLoad
from shoal.sql import query_log
from shoal.sql.show.transactions import state_of
from shoal.storage import work_log

_STATES = {
    SUCCESS: Tag("committed", "better"),
    FAIL: Tag("failed", "worse"),
    LABEL_USED: Tag("refused", "doubt"),
    PREPARED: Tag("prepared", "doubt"),
    DUPLICATE: Tag("duplicate", "unclear"),
    ABORTED: Tag("aborted", "worse"),
    "": Tag("unknown", "unclear"),
}


def _as_it_stands(load: FinishedLoad, snapshot: Snapshot, now_ms: int) -> FinishedLoad:
    """The log has a load of two phases only as prepared. The catalog knows what became of it."""
    if load["status"] == DUPLICATE:
        return {**load, "cause": "It was loaded before, so nothing was added."}
    if load["status"] != PREPARED or load["transaction_id"] is None:
        return load
    with suppress(NotFoundError):
        transaction = snapshot.transaction(load["transaction_id"])
        state = state_of(transaction, now_ms)
        if state != "ABORTED":
            return {**load, "status": SUCCESS if state == "VISIBLE" else PREPARED}
        cause = "It was not committed." if transaction.status == Status.ABORTED else "It was not committed in time."
        return {**load, "status": ABORTED, "rows": 0, "cause": cause}
    return {**load, "status": "", "cause": "It was prepared, and the catalog no longer keeps what became of it."}


def _inserts(visit: Visit) -> Iterator[FinishedLoad]:
    messages = {key: details.message for key, details in visit.service.details.copy()}
    for entry in query_log.entries(visit.engine.home.paths, visit.user, '"load"'):
        if load := entry.get("load"):
            status = DUPLICATE if load["is_duplicate"] else SUCCESS
            yield {
                "time": entry["time"],
                "id": entry["id"],
                "user": entry["user"],
                "tenure": entry["tenure"],
                "kind": "INSERT",
                "table": load["table"],
                "label": load["label"],
                "transaction_id": None,
                "status": FAIL if "error" in entry else status,
                "rows": 0 if load["is_duplicate"] else load["rows"],
                "rejected_count": 0,
                "seconds": entry["query_time_ms"] / 1000,
                "cause": load.get("cause") or entry.get("error", ""),
                "message": messages.get(visit.service.key_of(entry), ""),
                "rejected": (),
            }


def _finished(visit: Visit) -> list[FinishedLoad]:
    """The newest come first. What may quote rows is left in only for their sender."""
    home, user = visit.engine.home, visit.user
    snapshot, now_ms, loads = home.snapshot(), home.now_ms(), list[FinishedLoad]()
    for load in (*work_log.read(home.paths.load_log, user.mark_of_work), *_inserts(visit)):
        if user.sees_work_of(load["user"], load["tenure"]):
            is_own = user.has_sent(load["user"], load["tenure"])
            loads.append(_as_it_stands(load if is_own else {**load, "message": "", "rejected": ()}, snapshot, now_ms))
    return sorted(loads, key=itemgetter("time"), reverse=True)


def _reason(load: FinishedLoad) -> str:
    rejected = f"{load['rejected_count']:,} rejected." if load["rejected_count"] else ""
    return " ".join(filter(None, [load["cause"] if load["rejected"] else load["message"] or load["cause"], rejected]))


def _under_way(visit: Visit) -> Iterator[Part]:
    snapshot = visit.engine.home.snapshot()
    calls = [each for each in visit.service.visible(visit.user).values() if isinstance(each, HttpCall) and each.loading]
    if calls:
        columns = [
            Column("table", lambda call: call.loading[0], is_long=True),
            Column("label", lambda call: call.loading[1], is_long=True),
            Column("user", lambda call: call.user.name),
            Column("received", lambda call: Figure(format_bytes(call.received_bytes)), is_number=True),
            Column("for", lambda call: duration(1000 * (time.monotonic() - call.started)), is_number=True),
        ]
        yield short_list("Under way", columns, calls)
    prepared = [
        (table.name, each)
        for each in snapshot.prepared()
        if (table := snapshot.find_table_by_id(each.table_id)) and visit.user.sees(*split_table_name(table.name))
    ]
    if prepared:
        columns = [
            Column("table", itemgetter(0), is_long=True),
            Column("label", lambda each: each[1].label, is_long=True),
            Column("transaction", lambda each: Figure(str(each[1].id))),
            Column("rows", lambda each: each[1].rows, is_number=True),
            Column("expires (UTC)", lambda each: moment(each[1].until_ms * 1000)),
        ]
        yield short_list("Prepared, and waiting for a commit", columns, prepared)


def _routine_loads(visit: Visit) -> Iterator[Part]:
    engine, snapshot = visit.engine, visit.engine.home.snapshot()
    loads = [each for each in all_loads(snapshot) if not each.has_ended(snapshot)]
    jobs = [
        (load, status_of(engine.routine_loads, snapshot, load))
        for load in loads
        if visit.user.may(LOAD, *load.place(snapshot))
    ]

    def state(status: JobStatus) -> Tag:
        if status.state == RUNNING:
            return Tag("waiting", "doubt") if status.trouble else Tag("running", "better")
        return Tag("paused", "worse") if status.state == PAUSED else Tag("on the leader", "unclear")

    def reason(load: RoutineLoad, status: JobStatus) -> str:
        if status.state == RUNNING:
            return status.trouble
        return status.reason_for(may_read=visit.user.may(READ, *load.place(snapshot)))

    if jobs:
        columns = [
            Column("job", lambda job: job[0].definition.name, is_long=True),
            Column("table", lambda job: ".".join(job[0].place(snapshot)), is_long=True),
            Column("topic", lambda job: job[0].definition.source.topic, is_long=True),
            Column("state", lambda job: state(job[1])),
            Column("lag", lambda job: None if job[1].lag is None else sum(job[1].lag.values()), is_number=True),
            Column("messages a second", lambda job: round(job[1].rate), is_number=True),
            Column("rows", lambda job: job[0].feed.totals.loaded_rows, is_number=True),
            Column("rejected", lambda job: job[0].feed.totals.rejected_messages, is_number=True),
            Column("reason", lambda job: reason(*job), is_long=True),
        ]
        yield short_list("Routine loads", columns, jobs)


def _one_load(visit: Visit, wanted: str) -> Page:
    """One request may have had several INSERTs."""
    parts = [part for load in reversed(_finished(visit)) if load["id"] == wanted for part in _described(load)]
    if not parts:
        raise NotFoundError(f"There is no load {wanted} among those that are kept.")
    return Page(f"Load {wanted}", parts)


def _described(load: FinishedLoad) -> list[Part]:
    facts = Facts(
        "",
        {
            "state": _STATES[load["status"]],
            "reason": load["message"] or load["cause"] or None,
            "table": load["table"],
            "label": load["label"],
            "kind": load["kind"],
            "transaction": None if load["transaction_id"] is None else str(load["transaction_id"]),
            "user": load["user"],
            "started (UTC)": moment(load["time"]),
            "time": duration(1000 * load["seconds"]),
            "rows": load["rows"],
            "rows rejected": load["rejected_count"],
        },
    )
    parts: list[Part] = [facts]
    if load["rejected"]:
        parts.append(Text("The first rejected rows", "\n".join(load["rejected"])))
    elif load["rejected_count"]:
        parts.append(Note("The rejected rows are shown only to the user who sent them."))
    return parts


def loads(visit: Visit) -> Page:
    if wanted := visit.query.get("id"):
        return _one_load(visit, wanted)
    columns = [
        Column("started (UTC)", itemgetter("time"), lambda load: moment(load["time"])),
        Column("table", itemgetter("table"), is_searched=True, is_long=True),
        Column(
            "label",
            lambda load: f"{load['label'] or ''} {load['id']}",
            lambda load: link(load["label"] or load["id"], "/loads", id=load["id"]),
            True,
            is_long=True,
        ),
        Column("kind", itemgetter("kind"), is_searched=True),
        Column("user", itemgetter("user"), is_searched=True),
        Column("state", lambda load: _STATES[load["status"]].text, lambda load: _STATES[load["status"]], True),
        Column("rows", itemgetter("rows"), is_number=True),
        Column("time", itemgetter("seconds"), lambda load: duration(1000 * load["seconds"]), is_number=True),
        Column("reason", _reason, lambda load: _reason(load)[:200], is_searched=True, is_long=True),
    ]
    if_empty = "There are none yet. Stream Loads, INSERTs and loads by `shoal load --server` are listed here."
    if_empty = visit.if_no_work(if_empty)
    latest = long_list(visit, "Latest", columns, _finished(visit), if_empty)
    return Page("Loads", [*_routine_loads(visit), *_under_way(visit), latest])
