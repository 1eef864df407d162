"""Loads files and frames into a table, which it creates if it is new."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shoal.catalog import edits
from shoal.catalog.checks import check_label, check_task_key
from shoal.catalog.schema import check_name, split_table_name
from shoal.catalog.sources import Fate, Source
from shoal.catalog.values import Group, Table
from shoal.editlog.errors import InputError
from shoal.ingest import labels
from shoal.ingest.infer_table import check_options, default_bucket_count, design_schema
from shoal.ingest.missing_rows import MigratedKeys, MissingRows
from shoal.ingest.options import LoadOptions, LoadReceipt
from shoal.ingest.reruns.matching import Kinship, Match
from shoal.ingest.reruns.memory import Memory
from shoal.ingest.reruns.plan import Step, erasure_note
from shoal.ingest.reruns.spans import are_within, overlap
from shoal.ingest.sources.base import Input
from shoal.ingest.sources.find import FoundFile
from shoal.ingest.sources.open import InputSet
from shoal.recovery.progress import Progress, silent
from shoal.scheduling.job import Job
from shoal.storage.write.locks import Claim
from shoal.storage.write.manager import TransactionManager
from shoal.storage.write.rowset_writer import StagedRows
from shoal.storage.write.transaction import WriteTransaction


def _check_request(name: str, options: LoadOptions) -> None:
    for kind, part in zip(("database", "table"), split_table_name(name), strict=True):
        check_name(kind, part)
    if options.task_key is not None:
        check_task_key(options.task_key)
        if options.again:
            raise InputError("A task is done once, so --again cannot go with --task-key. Give one of them.")
        if options.overwrite:
            raise InputError("An overwrite is safe to repeat, and takes no --task-key. Leave that out.")
    if options.label is not None:
        check_label(options.label)
        if options.again:
            raise InputError("--again loads under a new label, so it cannot go with --label. Give one of them.")


@contextmanager
def _creating(transactions: TransactionManager, name: str, group: str | None) -> Iterator[None]:
    """Loads that would create the same table or group take turns, as all but one would have to start again."""
    home = transactions.home
    names = transactions.shared.names
    (database, table) = split_table_name(name)
    with ExitStack() as locks:
        if home.snapshot().find_table(name) is None:
            locks.enter_context(names.holding("table", database, table))
            if group and home.snapshot().find_group(group, database) is None:
                locks.enter_context(names.holding("group", database, group))
            if home.snapshot().find_table(name) is not None:
                locks.close()
        yield


def _find_or_create(
    transaction: WriteTransaction, name: str, inputs: Sequence[Input], options: LoadOptions
) -> tuple[Table, Group | None]:
    """A new table is created by the commit of its first load, so a load that fails leaves none behind."""
    snapshot = transaction.draft.snapshot
    if table := snapshot.find_table(name):
        group = snapshot.group_by_id(table.group_id) if table.group_id else None
        check_options(table, group, options)
        return table, group
    group = snapshot.find_group(options.colocate_with, split_table_name(name)[0]) if options.colocate_with else None
    schema = design_schema(name, inputs, options, snapshot, group)
    buckets = options.buckets
    if buckets is None and group is None:
        buckets = default_bucket_count(inputs) if schema.bucket_by else 1
    table, group, creation = transaction.home.plan_table(snapshot, name, schema, buckets, options.colocate_with)
    transaction.draft.add(*creation)
    return table, group


@contextmanager
def _loading_alone(transactions: TransactionManager, name: str, given: InputSet, progress: Progress) -> Iterator[None]:
    """Loads that may have the same file or frame take turns, so that the second finds the first one's rows."""
    marks = [mark for file in given.files for mark in (file.origin.name, file.origin.size_bytes)]
    table = split_table_name(name)
    claim = Claim(frozenset(hash((table, each)) for each in (*marks, *(f.digest for f in given.frames))), True)
    transactions.shared.inputs.acquire(claim, partial(progress, "Waiting for another load", 0, None))
    try:
        yield
    finally:
        transactions.shared.inputs.release(claim)


def _have_copied_rows(memory: Memory, partitions: NDArray[np.void], steps: Sequence[Step]) -> NDArray[np.bool_]:
    """Which partitions have rows from earlier loads of these lake tables. A new copy may have none for them."""
    keys = [each.match.key for each in steps if each.match.input.states]
    spans = (
        span for key in keys for each in memory.snapshot.sources(memory.table, key) for span in memory.spans_of(each)
    )
    return overlap(
        partitions["lower"],
        partitions["upper"] - 1,
        [(each.lower, each.upper) for each in spans if each.fate == Fate.PRESENT],
    )


def _make_room(transaction: WriteTransaction, memory: Memory, staged: StagedRows, steps: Sequence[Step]) -> list[str]:
    """Empties the partitions that an overwrite has rows for. Returns what there is to say of that."""
    table, base = memory.table, transaction.base
    partitions = base.partitions(table)
    is_replaced = np.isin(partitions["upper"], [upper for _, upper in staged.rowsets])
    partitions = partitions[is_replaced | _have_copied_rows(memory, partitions, steps)]
    # A file that was corrected in place replaces only itself, so the other files of its days may be loaded again.
    # Where rows are upserted, they would undo it.
    is_correction = not memory.is_upserted and any(memory.files_with("name", each.match.origin.name) for each in steps)
    transaction.empty(table, partitions, Fate.EMPTIED if is_correction else Fate.KEPT_OUT, is_recoverable=True)
    remarks = [f"Stored rows that were replaced: {base.row_counts(base.rowsets(table, partitions)).sum():,}"]
    for match in (each.match for each in steps):
        spans = memory.spans_of(match.source) if match.source and match.kinship is Kinship.CHANGED else []
        lowers = np.array([each.lower for each in spans if each.fate == Fate.PRESENT], np.int64)
        if not match.input.states and not are_within(lowers, list(staged.rowsets)).all():
            remarks.append(f"{match.input.name} once had rows in other partitions too, and those stay")
        if match.source and memory.is_older_than_an_erasure(match.source):
            remarks.append(erasure_note(match))
    return remarks


def _has_equal(memory: Memory, match: Match) -> bool:
    return match.sketch is not None and bool(memory.files_with("content", match.sketch.content))


def _remarks(memory: Memory, steps: Sequence[Step]) -> Iterator[str]:
    for step in steps:
        source, kinship = step.match.input, step.match.kinship
        yield from source.guesses
        if kinship is Kinship.NEW and step.match.is_file and step.row_count and _has_equal(memory, step.match):
            yield f"{source.name} has the same rows as a file that was loaded before, and both count"
        elif kinship is Kinship.GROWN and step.selection and step.selection.left_out and step.row_count:
            yield f"{source.name} has grown, so only the rows that the table lacks are added"
        elif step.is_refill and step.row_count:
            yield f"{source.name}: rows that had been removed are loaded again ({step.row_count:,})"
        if any(each.fate == Fate.KEPT_OUT for each in step.spans):
            yield f"{source.name}: its rows in the oldest days were dropped, and stay out. To load them, name it alone"


def commit_inputs(
    transaction: WriteTransaction,
    name: str,
    given: InputSet,
    options: LoadOptions,
    job: Job | None = None,
    migrated_keys: MigratedKeys | None = None,
    replaces: tuple[edits.RowsetRef, ...] = (),
) -> LoadReceipt:
    """Commit those rows of the inputs that the table does not have yet."""
    _check_request(name, options)
    base, unread = transaction.base, dict[FoundFile, list[Source]]()
    memory = None
    if existing := transaction.draft.snapshot.find_table(name):
        memory = Memory(base, existing)
        unread = memory.unchanged(given.files) if options.skips_known else {}
        if options.overwrite:
            transaction.will_rewrite(existing)
    inputs = given.open(unread)
    table, group = _find_or_create(transaction, name, inputs, options)
    receipt = base.task_receipt(table, options.task_key) if options.task_key else None
    if receipt is None and options.label is not None:
        receipt = labels.look_back(base, table, inputs, options.label)
    if receipt is not None:
        return LoadReceipt(table.name, receipt.label, receipt.transaction_id, receipt.rows, duplicate=True)

    known = [source for own in unread.values() for source in own]
    missing = MissingRows(transaction, memory or Memory(base, table), group, inputs, known, options)
    staged = missing.stage(job, migrated_keys)
    steps, transaction_id = missing.steps, transaction.home.reserve_ids()
    notes, guesses = missing.notes(transaction_id, given.copies), tuple(dict.fromkeys(_remarks(missing.memory, steps)))
    if staged is None:
        transaction.commit(*filter(None, [notes]))
        known += [each.match.source for each in steps if each.match.source and each.match.kinship is Kinship.SAME]
        last_id, row_count = max(each.transaction_id for each in known), sum(each.rows for each in known)
        return LoadReceipt(table.name, labels.automatic_name(last_id), last_id, row_count, True, (), guesses)

    if options.overwrite and memory:
        guesses += tuple(_make_room(transaction, memory, staged, steps))
    label = labels.label_of(options, inputs, transaction_id, sum(each.row_count for each in steps))
    task_key = options.task_key or ""
    transaction.load(
        staged, [label], transaction_id=transaction_id, task_key=task_key, replaces=replaces, sources=notes
    )
    receipt = transaction.commit()
    assert receipt is not None
    skipped = (*(each.name for each in unread), *(each.match.input.name for each in steps if each.selection is None))
    return LoadReceipt(
        table.name, receipt.label, receipt.transaction_id, receipt.rows, receipt.duplicate, skipped, guesses
    )


def load_inputs(
    transactions: TransactionManager,
    name: str,
    given: InputSet,
    options: LoadOptions,
    progress: Progress = silent,
    job: Job | None = None,
    migrated_keys: MigratedKeys | None = None,
) -> LoadReceipt:
    transactions.refresh_partitions(name)
    with ExitStack() as stack:
        if given.files or options.skips_known:
            stack.enter_context(_loading_alone(transactions, name, given, progress))
        stack.enter_context(_creating(transactions, name, options.colocate_with))
        return transactions.run(
            lambda transaction: commit_inputs(transaction, name, given, options, job, migrated_keys), progress, job
        )
