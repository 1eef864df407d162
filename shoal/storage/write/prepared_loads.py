"""A prepared load is a promise that its commit will succeed. No statement may break that unless it says FORCE."""

import time
from collections.abc import Collection, Sequence

from shoal.catalog import edits
from shoal.catalog.draft import Draft
from shoal.catalog.service import Catalog
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Transaction
from shoal.editlog.errors import InputError
from shoal.recovery.progress import Progress

PATIENCE_SECONDS = 10.0  # for loads that were prepared while a statement ran
_POLL_SECONDS = 0.05


def waiting(catalog: Catalog, table_ids: Collection[int]) -> list[Transaction]:
    """The loads into these tables that are prepared and have not expired."""
    now_ms = catalog.now_ms()
    return [each for each in catalog.snapshot().prepared() if each.table_id in table_ids and each.until_ms > now_ms]


def stranded_by(catalog: Catalog, commit: Sequence[edits.Edit], table_ids: Collection[int]) -> list[Transaction]:
    """Those that could commit now, and could not after these edits. The caller holds the tables' locks."""
    if not table_ids:
        return []
    draft = Draft(catalog, *commit)
    candidates = set(waiting(catalog, table_ids)).intersection(draft.base.prepared())
    loads = ((each, draft.base.prepared_load(each.id)) for each in sorted(candidates))
    return [each for each, load in loads if draft.base.could_commit(load) and not draft.snapshot.could_commit(load)]


def refusal(snapshot: Snapshot, prepared: Transaction) -> InputError:
    return InputError(
        f"The load {prepared.label} into {snapshot.table_by_id(prepared.table_id).name} is prepared, as transaction "
        f"{prepared.id}, and could not be committed after this. Commit or abort it first, or wait until it expires."
    )


def wait_for(catalog: Catalog, base: Snapshot, prepared: Transaction, deadline: float, progress: Progress) -> None:
    """One that was prepared since `base` is likely to end soon, and by now the statement has done all its work."""
    if prepared in base.prepared() and not prepared.task_key:
        raise refusal(base, prepared)
    while prepared in catalog.snapshot().prepared():
        if time.monotonic() > deadline:
            raise refusal(base, prepared)
        progress("Waiting for a prepared load", 0, None)
        time.sleep(_POLL_SECONDS)
