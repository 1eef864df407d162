"""Time zones, as Doris names them: Asia/Shanghai, or +08:00."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

from shoal.editlog.errors import InputError


def find_zone(name: str) -> tzinfo:
    if match := re.fullmatch(r"([-+])(0?\d|1[0-4]):([0-5]\d)", name):
        return timezone(timedelta(hours=int(match[2]), minutes=int(match[3])) * int(f"{match[1]}1"))
    try:
        return UTC if name.upper() in ("UTC", "GMT", "Z", "SYSTEM") else ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InputError(f"There is no time zone {name[:80]!r}. Write it as Asia/Shanghai, or as +08:00.") from None


def offset_seconds(name: str, at_ms: int) -> int:
    offset = datetime.fromtimestamp(at_ms / 1000, find_zone(name)).utcoffset()
    return int(offset.total_seconds()) if offset else 0


def conversions(name: str) -> tuple[str, str]:
    """DuckDB's SQL that takes {0} from UTC to this zone, and back."""
    zone = find_zone(name)
    if isinstance(zone, ZoneInfo):
        key = zone.key.replace("'", "''")
        return f"timezone('{key}', timezone('UTC', {{0}}))", f"timezone('UTC', timezone('{key}', {{0}}))"
    return f"{{0}} + to_seconds({offset_seconds(name, 0)})", f"{{0}} - to_seconds({offset_seconds(name, 0)})"
