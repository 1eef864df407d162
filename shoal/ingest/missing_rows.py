"""Reads those rows of a load's inputs that its table lacks."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np

from shoal.catalog import edits
from shoal.catalog.sources import Fate, Source, Span
from shoal.catalog.values import MAX_BOUND, MIN_BOUND, Group, Table
from shoal.editlog.errors import InputError
from shoal.ingest.constraints import constraints_in
from shoal.ingest.file_rows import Account, InputRows, Reading, is_portable
from shoal.ingest.infer_table import match_columns
from shoal.ingest.options import LoadOptions
from shoal.ingest.reruns.matching import Kinship, Match, Matcher
from shoal.ingest.reruns.memory import Memory
from shoal.ingest.reruns.plan import Selection, Step, describe, notes_of, plan_steps
from shoal.ingest.reruns.sketch import Sketch
from shoal.ingest.sources.base import Input
from shoal.ingest.sources.file import FileInput
from shoal.scheduling.job import Job
from shoal.storage.partitions import dynamic
from shoal.storage.partitions.details import WHOLE_TABLE
from shoal.storage.partitions.router import NoPartitionError, Router
from shoal.storage.write.rowset_writer import StagedRows
from shoal.storage.write.transaction import WriteTransaction

# The keys of the sources that a migration may have made for an input, of which nothing else is known.
MigratedKeys = Callable[[Table, Input], Sequence[int]]


class MissingRows:
    """For one attempt at one load."""

    def __init__(
        self,
        transaction: WriteTransaction,
        memory: Memory,
        group: Group | None,
        inputs: Sequence[Input],
        unread: Sequence[Source],
        options: LoadOptions,
    ) -> None:
        """`unread` are the sources of the load's files that are known to be unchanged."""
        self._transaction, self.memory, self._table, self._group = transaction, memory, memory.table, group
        self._unread, self._options = unread, options
        self._matches = list(map(Match, inputs))
        self.steps: list[Step] = []

    def stage(self, job: Job | None, migrated_keys: MigratedKeys | None) -> StagedRows | None:
        """Returns None if no input has to be read.

        Most files that look new are new, so they are loaded as they are sketched. If the sketches then show that one
        was not, the rows are read again.
        """
        if migrated_keys is not None and self._options.skips_known:
            self._adopt(migrated_keys)
        for each in self._matches:
            if isinstance(each.input, FileInput):
                each.input.take_digest()
        self.steps = self._plan()
        while read := [each for each in self.steps if each.selection is not None]:
            try:
                staged, accounts = self._stage(read, job)
            except NoPartitionError:  # it may be a known file in another form, whose days have expired
                unseen = [each.match for each in read if each.match.is_file and each.match.sketch is None]
                if not (unseen and self.memory.files and self._options.skips_known):
                    raise
                for each in unseen:
                    each.sketch = self._sketch(each)
                self.steps = self._plan()
                continue
            for step, account in zip(read, accounts, strict=True):
                step.match.sketch = account.sketch
            earlier, self.steps = self.steps, self._plan() if any(each.sketch for each in accounts) else self.steps
            if [each.selection for each in earlier] == [each.selection for each in self.steps]:
                read, ranges = [each for each in self.steps if each.selection is not None], sorted(staged.rowsets)
                for step, account in zip(read, accounts, strict=True):
                    step.row_count = account.selected_count
                    step.spans += [Span(0, *each) for each in account.extent.spans(sorted(account.ranges) or ranges)]
                return staged
        return None

    def notes(self, transaction_id: int, copies: Iterable[Input]) -> edits.NoteSources | None:
        """A frame that its caller has given a name is known by that alone. `copies` are files that were left out."""
        keeps_frames = self._options.skips_known or self._options.overwrite
        steps = [each for each in self.steps if keeps_frames or each.match.is_file or each.match.input.states]
        steps += [Step(Match(each, kinship=Kinship.COPY), None) for each in copies]
        return notes_of(self.memory, steps, transaction_id, self._transaction.home.reserve_ids)

    def _plan(self) -> list[Step]:
        options = self._options
        if options.skips_known or options.overwrite or any(each.is_file for each in self._matches):
            Matcher(self.memory, self._unread, self._sketch).match(self._matches)
        if self._unread or any(each.source for each in self._matches):
            self._transaction.assume_sources(self._table)
        if options.skips_known:
            return plan_steps(self.memory, self._matches, has_unread=bool(self._unread))
        for each in self._matches:  # all rows are added, and only a file of the same name is the same source
            if each.kinship is Kinship.COPY or (each.source and each.source.name != each.origin.name):
                each.kinship, each.source = Kinship.NEW, None
        return list(map(Step, self._matches))

    def _rows(self, steps: Sequence[Step]) -> InputRows:
        readings = [
            Reading(each.match.input, match_columns(self._table, self._group, each.match.input), each.selection)
            for each in steps
            if each.selection is not None
        ]
        has_files = any(each.match.is_file for each in steps)
        return InputRows(readings, self.memory.known_rows if has_files else None, self._transaction.home.now_ms())

    def _stage(self, steps: Sequence[Step], job: Job | None) -> tuple[StagedRows, list[Account]]:
        transaction, table, rows = self._transaction, self._table, self._rows(steps)
        inputs = [each.match.input for each in steps]
        if job and job.backends_share_disk and is_portable(table, inputs):
            staged, accounts = transaction.stage_on_backend(table, job, rows)
            for source, account in zip(inputs, accounts, strict=True):
                source.rows_read, source.guesses = account.rows_read, list(account.guesses)
            return staged, accounts
        router = Router(table, transaction.draft.snapshot)
        batches = rows.batches(router, constraints_in(transaction, table))
        return transaction.stage(transaction.sort(router, batches)), rows.outcome()

    def _measure(self, match: Match) -> Account:
        """Reads an input without loading it."""
        rows = self._rows([Step(match, Selection())])
        for _ in rows.batches(Router(self._table, self._transaction.draft.snapshot)):
            self._transaction.progress(f"Comparing {match.input.name}", match.input.rows_read, None)
        return rows.outcome()[0]

    def _sketch(self, match: Match) -> Sketch:
        sketch = self._measure(match).sketch
        assert sketch is not None
        return sketch

    def _adopt(self, migrated_keys: MigratedKeys) -> None:
        """Makes a whole source of each input that the table knows only from a migration."""
        memory, table, draft = self.memory, self._table, self._transaction.draft
        sources, samples, spans = [], [], list[Span]()
        for match in self._matches:
            found = [each for key in migrated_keys(table, match.input) for each in memory.snapshot.sources(table, key)]
            if not found or memory.files_with("digest", match.digest):
                continue
            if not match.is_file and memory.snapshot.sources(table, match.key):
                continue
            source_id, row_count, own = draft.catalog.reserve_ids(), found[0].rows, [Span(0, *WHOLE_TABLE)]
            with suppress(InputError):  # it may no longer fit the table, though its rows are there
                account = self._measure(match)
                match.sketch, row_count, own = account.sketch, account.rows_read, self._spans_now(account)
            sources.append(describe(match, source_id, row_count)._replace(transaction_id=found[0].transaction_id))
            if match.sketch and row_count:
                samples.append((source_id, match.sketch.samples))
            spans += [each._replace(source_id=source_id) for each in own]
        if sources:
            draft.add(edits.NoteSources(table.id, tuple(sources), tuple(samples), tuple(spans)))
            self.memory = Memory(draft.snapshot, table)

    def _spans_now(self, account: Account) -> list[Span]:
        """An input's rows are taken to be there wherever their partition has any."""
        snapshot, table = self.memory.snapshot, self._table
        partitions = snapshot.partitions(table)
        is_filled = np.isin(partitions["id"], snapshot.rowsets(table)["partition_id"])
        filled = set(partitions[is_filled][["lower", "upper"]].tolist())
        ranges = list(pairwise(sorted({MIN_BOUND, MAX_BOUND}.union(*partitions[["lower", "upper"]].tolist()))))
        fate = Fate.KEPT_OUT if dynamic.has_rule(table.schema) else Fate.DROPPED
        present = account.extent.spans([each for each in ranges if each in filled])
        absent = account.extent.spans([each for each in ranges if each not in filled])
        return [*(Span(0, *each) for each in present), *(Span(0, *each, fate) for each in absent)]
