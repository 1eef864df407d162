"""SHOW statements that MySQL's tools send, and whose answer never changes."""

from collections.abc import Sequence

import pyarrow as pa

from shoal.sql.show.partitions_tablets import result

_CHARACTER_SETS = "Charset Description Default_collation Maxlen#", [("utf8mb4", "UTF-8 Unicode", "utf8mb4_bin", 4)]
_NO_COMPLAINTS = "Level Code# Message", list[tuple[object, ...]]()
ANSWERS: dict[str, tuple[str, Sequence[tuple[object, ...]]]] = {
    "CHARSET": _CHARACTER_SETS,
    "CHARACTER SET": _CHARACTER_SETS,
    "COLLATION": ("Collation Charset Id# Default Compiled Sortlen#", [("utf8mb4_bin", "utf8mb4", 46, "Yes", "Yes", 1)]),
    "ENGINES": ("Engine Support Comment Transactions XA Savepoints", [("OLAP", "DEFAULT", "Shoal", "NO", "NO", "NO")]),
    "ERRORS": _NO_COMPLAINTS,
    "WARNINGS": _NO_COMPLAINTS,
    "TRIGGERS": ("Trigger Event Table Statement Timing Created", []),
    **dict.fromkeys(("STATUS", "GLOBAL STATUS", "SESSION STATUS"), ("Variable_name Value", [])),
}


def answer(what: str) -> pa.Table:
    titles, rows = ANSWERS[what]
    return result(titles, [dict(zip(titles.replace("#", "").split(), row, strict=True)) for row in rows])
