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
# From the first quote or bracket to the last, since a value may have such marks in it; and any number but a line's.
_VALUES = re.compile(r"""(?s)['"\[(].*['"\])]|(?<!line )(?<!row )\b\d[\d\w:.,-]*""")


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


def cause_of(error: Exception | None, rejected: Sequence[str], *, has_read_rows: bool = True) -> str:
    if error is None:
        return ""
    if not isinstance(error, ShoalError):
        return "The server failed unexpectedly."
    if isinstance(error, _WITHOUT_ROWS) or not has_read_rows:
        return str(error)[:500]
    first = rejected[0].partition(". src line")[0].removeprefix("Reason: ") if rejected else ""
    words = f"Too many rows were rejected. The first: {first}." if first else str(error)
    return _VALUES.sub("...", words)[:500]


def with_receipt(entry: FinishedLoad, receipt: Receipt | LoadReceipt) -> FinishedLoad:
    """A duplicate has the receipt of the load that came first, and has added no row itself."""
    status, row_count = (DUPLICATE, 0) if receipt.duplicate else (SUCCESS, receipt.rows)
    return {
        **entry,
        "label": receipt.label,
        "transaction_id": receipt.transaction_id,
        "status": status,
        "rows": row_count,
    }
