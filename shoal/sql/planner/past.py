"""Tables as they were: what FOR TIME AS OF and FOR VERSION AS OF read, and who may."""

import re
from collections.abc import Callable
from datetime import datetime

from shoal.auth.grants import PAST, READ
from shoal.auth.users import User
from shoal.catalog.schema import split_table_name
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import AccessError, InputError, NotFoundError
from shoal.lake.table import Moment
from shoal.recovery.home import Home
from shoal.recovery.past.history import format_time
from shoal.sql.parser.ast import AsOf
from shoal.types.time_zones import find_zone


def _time_ms(written: str, zone: str) -> int:
    """A time without a zone of its own is in the session's."""
    try:
        time = datetime.fromisoformat(written.strip())
        return round(time.replace(tzinfo=time.tzinfo or find_zone(zone)).timestamp() * 1e6) // 1000
    except (ValueError, OverflowError):
        raise InputError(f"{written[:80]!r} is not a time. Write it as '2026-01-31 14:30:00'.") from None


def snapshot_at(home: Home, moment: AsOf, zone: str) -> Snapshot:
    if isinstance(moment.position, str):
        raise InputError("Only Iceberg tables have tags and branches. A version of the home's is a number.")
    if moment.time is None:
        return home.past_snapshot(position=moment.position)
    return home.past_snapshot(time_ms=_time_ms(moment.time, zone))


def lake_moment(moment: AsOf | None, zone: str) -> Moment | None:
    """As in Doris, a time may also be one of Hudi's commits, which is all digits."""
    if moment is None:
        return None
    if moment.time is None or re.fullmatch(r"\d{14,17}", moment.time):
        return Moment(None, moment.time or moment.position)
    return Moment(_time_ms(moment.time, zone), None)


def require_past(now: Snapshot, past: Snapshot, user: User, table_id: int) -> None:
    """Grants go by name, so they must hold for the name that the table had then, and for any that it has now."""
    for snapshot in (past, now):
        if snapshot.is_live(table_id):
            for privilege in (READ, PAST):
                if not user.may(privilege, *split_table_name(snapshot.table_by_id(table_id).name)):
                    raise AccessError(
                        "Access denied: that table has been renamed, and its past needs READ and PAST under both names."
                    )


def find_past_table(now: Snapshot, user: User, name: str, take_past: Callable[[], Snapshot]) -> tuple[Snapshot, Table]:
    """The table that had the name then; or if there was none, the one that has it now, under its earlier name.

    Grants on columns are not enough, since a column may have had another's name.
    """
    for privilege in (READ, PAST):
        user.require(privilege, *split_table_name(name))
    past = take_past()
    table = past.find_table(name)
    if table is None and (present := now.find_table(name)) and past.is_live(present.id):
        table = past.table_by_id(present.id)._replace(name=present.name)
    if table is None:
        raise NotFoundError(f"There was no table {name} at position {past.position}, at {format_time(past.time_ms)}.")
    require_past(now, past, user, table.id)
    return past, table
