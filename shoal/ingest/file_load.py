"""Loads files and frames into a table, which it creates if it is new."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from shoal.catalog import edits
from shoal.catalog.checks import check_label, check_task_key
from shoal.catalog.schema import check_name, split_table_name
from shoal.catalog.values import Group, Table
from shoal.editlog.errors import InputError
from shoal.ingest import labels
from shoal.ingest.constraints import constraints_in
from shoal.ingest.file_rows import RemoteSources, is_portable, read_sources
from shoal.ingest.infer_table import check_options, default_bucket_count, design_schema, match_columns
from shoal.ingest.options import LoadOptions, LoadReceipt
from shoal.ingest.sources.base import Input
from shoal.recovery.progress import Progress, silent
from shoal.scheduling.job import Job
from shoal.storage.partitions.router import Router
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


def _stage(
    transaction: WriteTransaction, table: Table, group: Group | None, inputs: Sequence[Input], job: Job | None
) -> StagedRows:
    sources = [(each, match_columns(table, group, each)) for each in inputs]
    if job and job.dispatcher and is_portable(table, inputs):
        staged, accounts = transaction.stage_on_backend(table, job, RemoteSources(sources, transaction.home.now_ms()))
        for source, account in zip(inputs, accounts, strict=True):
            source.rows_read, source.guesses = account
        return staged
    router = Router(table, transaction.draft.snapshot)
    batches = read_sources(router, sources, constraints_in(transaction, table))
    return transaction.stage(transaction.sort(router, batches))


def commit_inputs(
    transaction: WriteTransaction,
    name: str,
    inputs: Sequence[Input],
    options: LoadOptions,
    job: Job | None = None,
    replaces: tuple[edits.RowsetRef, ...] = (),
) -> LoadReceipt:
    """Commit those of the inputs that the table does not have yet."""
    _check_request(name, options)
    table, group = _find_or_create(transaction, name, inputs, options)
    task_key = options.task_key or ""
    label_name = labels.label_name(options)
    receipt = transaction.base.task_receipt(table, task_key)
    fresh = list(inputs)
    if receipt is None and not options.again:
        receipt, fresh = labels.look_back(transaction.base, table, inputs, label_name)
    if receipt is None:
        if label_name is None:
            transaction.assume_epoch(table)
        staged = _stage(transaction, table, group, fresh, job)
        own_labels = labels.labels_of(table, inputs, fresh, label_name)
        transaction.load(staged, own_labels, task_key=task_key, replaces=replaces)
        receipt = transaction.commit()
        assert receipt is not None
    added = set(fresh)
    skipped = () if receipt.duplicate else tuple(each.name for each in inputs if each not in added)
    guesses = tuple(dict.fromkeys(guess for each in inputs for guess in each.guesses))
    return LoadReceipt(
        table.name, receipt.label, receipt.transaction_id, receipt.rows, receipt.duplicate, skipped, guesses
    )


def load_inputs(
    transactions: TransactionManager,
    name: str,
    inputs: Sequence[Input],
    options: LoadOptions,
    progress: Progress = silent,
    job: Job | None = None,
) -> LoadReceipt:
    transactions.refresh_partitions(name)
    with _creating(transactions, name, options.colocate_with):
        return transactions.run(
            lambda transaction: commit_inputs(transaction, name, inputs, options, job), progress, job
        )
