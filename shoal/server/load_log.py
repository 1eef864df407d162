"""The loads that came over HTTP. Why one failed may quote its rows, so only its sender is shown all of that."""

import re
from collections.abc import Sequence
from typing import TypedDict

from shoal.catalog.values import Receipt
from shoal.editlog.errors import AccessError, CancelledError, LabelError, ShoalError, UnavailableError
from shoal.ingest.options import LoadReceipt

# Its states. Those that Doris's reply has too keep its words.
SUCCESS, FAIL, LABEL_USED = "Success", "Fail", "Label Already Exists"
PREPARED, DUPLICATE, ABORTED = "Prepared", "Duplicate", "Aborted"

MOST_REJECTED_COUNT = 20
_WITHOUT_ROWS = (AccessError, CancelledError, LabelError, UnavailableError)
# A message may quote a row anywhere, so a cause takes only these from it: a place, and a fault in fixed words.
_PLACE = re.compile(r"(?i)(?:^|\b((?:line|row) \d+), )(?:(column \w+)[: ])?")
_FAULTS = {
    "does not fit": "A value does not fit its column's type",
    "is NOT NULL": "A value is missing",
    "has more bytes than": "A value is too long",
    "fields, not": "A row has the wrong number of fields",
    "no partition for": "A row has no partition",
}


class FinishedLoad(TypedDict):
    time: int  # when it began, in microseconds since 1970
    id: str
    user: str | None
    tenure: str
    kind: str
    table: str
    label: str | None
    transaction_id: int | None
    status: str
    rows: int
    rejected_count: int
    seconds: float
    cause: str  # why it failed, without any value
    # These two are for its sender alone.
    message: str
    rejected: Sequence[str]


def without_values(message: str) -> str:
    words = next((words for sign, words in _FAULTS.items() if sign in message), "It was refused")
    place = next((each.groups() for each in _PLACE.finditer(message) if each.lastindex), ())
    where = ", ".join(each[0].lower() + each[1:] for each in place if each)
    return f"{words}{f', at {where}' if where else ''}. Its sender can see more."


def cause_of(error: Exception | None, rejected: Sequence[str], *, has_read_rows: bool = True) -> str:
    if error is None:
        return ""
    if not isinstance(error, ShoalError):
        return "The server failed unexpectedly."
    if isinstance(error, _WITHOUT_ROWS) or not has_read_rows:
        return str(error)[:500]
    return without_values(rejected[0].removeprefix("Reason: ") if rejected else str(error))


def with_receipt(entry: FinishedLoad, receipt: Receipt | LoadReceipt) -> FinishedLoad:
    """A duplicate has the receipt of the load that came first, and has added no row itself."""
    status, row_count = (DUPLICATE, 0) if receipt.duplicate else (SUCCESS, receipt.rows)
    return {
        **entry,
        "label": entry["label"] or receipt.label,
        "transaction_id": receipt.transaction_id,
        "status": status,
        "rows": row_count,
    }
