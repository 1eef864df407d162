"""Makes whole rows of one tablet's partial ones: as if each were applied by itself, in order, to what is stored."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.schema import Column
from shoal.editlog.errors import InputError
from shoal.ingest.constraints import ConstraintChecker
from shoal.ingest.partial.given import absence_flag
from shoal.native.working_arrays import Mask
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.dead_rows.key_index import KeyFinder, Keys
from shoal.storage.key_models import DELETE_SIGN, Indexes, last_rows, number_rows
from shoal.storage.scan.live_rows import Tablet
from shoal.storage.scan.lookup import StoredRows
from shoal.types import arrow
from shoal.types.identifiers import find_column


def _sequence_source(finder: KeyFinder) -> Column | None:
    """The column by which rows give their sequence value: the hidden one, or the one that it mirrors."""
    if finder.sequence is None or not finder.sequence.generated:
        return finder.sequence
    by_name = {column.name: column for column in finder.schema.columns}
    return by_name[str(find_column(finder.sequence.generated.strip("`").replace("``", "`"), list(by_name)))]


def _chosen(choices: list[tuple[Mask, pa.Array]], otherwise: pa.Array) -> pa.Array:
    """Takes each row from the first choice that is marked for it."""
    for is_marked, values in reversed(choices):
        if is_marked.any():
            otherwise = values if is_marked.all() else pc.if_else(is_marked, values, otherwise)
    return otherwise


class Fold:
    """The arrays here have an item for each distinct key, unless they are said to be by row."""

    def __init__(self, finder: KeyFinder, tablet: Tablet, rows: pa.Table, checker: ConstraintChecker) -> None:
        self._finder, self._schema, self._checker = finder, finder.schema, checker
        self._given = dict(zip(rows.column_names, map(arrow.one_array, rows.columns), strict=True))
        self._numbers, lasts = number_rows([self._given[key.name] for key in finder.key_columns])
        self._keys = Keys([self._given[key.name].take(lasts) for key in finder.key_columns])
        self._stored = StoredRows(finder, tablet, self._keys)
        self._source = _sequence_source(finder)
        self._is_applied = self._are_in_sequence()  # by row
        is_deletion = np.zeros(len(rows), np.bool_)
        if DELETE_SIGN in self._given:
            is_deletion = arrow.as_mask(pc.not_equal(self._given[DELETE_SIGN], 0))
        self._last, self._last_deletion = self._last_applied(True), self._last_applied(is_deletion)
        self._is_deleted = (self._last_deletion >= 0) & (self._last_deletion == self._last)
        self._keeps_stored = self._stored.is_live & (self._last_deletion < 0)

    def _gives(self, column: Column) -> Mask:
        """By row."""
        if (flags := self._given.get(absence_flag(column).name)) is not None:
            return ~arrow.as_mask(flags)
        return np.full(len(self._numbers), column.name in self._given)

    def _last_applied(self, is_marked: Mask | bool) -> Indexes:
        return last_rows(self._numbers, self._keys.count, np.flatnonzero(self._is_applied & is_marked))

    def _now(self, column: Column, count: int) -> pa.Array:
        """What ON UPDATE gives, or NULL without one."""
        return self._checker.default(column._replace(default=column.on_update), count)

    def _implied_sequences(self, source: Column) -> pa.Array:
        """By row: the least sequence value that a row which gives none leaves its key with."""
        count = len(self._numbers)
        adds_key = np.zeros(count, np.bool_)
        adds_key[np.unique(self._numbers, return_index=True)[1]] = ~self._stored.is_stored
        default = self._checker.default(source, count)
        return pc.if_else(adds_key, default, self._now(source, count))

    def _are_in_sequence(self) -> Mask:
        """A row is passed over if its key has had a higher sequence value. One that gives none keeps the key's."""
        if self._source is None or not (gives := self._gives(self._source)).any():
            return np.ones(len(self._numbers), np.bool_)
        given = pc.if_else(gives, self._given[self._source.name], self._implied_sequences(self._source))
        order = [("", "ascending", "at_start")]
        both = pa.concat_arrays([given, self._stored.sequences])
        ranks = arrow.raw_values(pc.rank(both, sort_keys=order, tiebreaker="dense"), np.int64)
        own, stored = ranks[: len(gives)], ranks[len(gives) :] * self._stored.is_stored
        # Each key's ranks are lifted above those of the keys before it, so one running maximum serves for all.
        by_key, lift = self._numbers.argsort(kind="stable"), self._numbers.astype(np.int64) * (len(ranks) + 1)
        highest = np.empty(len(gives), np.int64)
        highest[by_key] = np.maximum.accumulate((own + lift)[by_key])
        return np.asarray(~gives | (own >= np.maximum(highest - lift, stored[self._numbers])))

    def _name_key(self, at: int) -> str:
        values = (str(each[at].as_py())[:80] for each in self._keys.columns)
        return ", ".join(f"{key.name} = {value}" for key, value in zip(self._finder.key_columns, values, strict=True))

    def _values(self, cache: Cache | None) -> dict[str, pa.Array]:
        count, columns = self._keys.count, [column for column in self._schema.columns if not column.generated]
        sources = {column: self._last_applied(self._gives(column)) for column in columns}
        # A deletion ends what came before it, except for the sequence value.
        is_given = {
            column: own >= np.where(self._is_deleted, 0, self._last_deletion + 1) for column, own in sources.items()
        }
        lacking = [each for each in columns if each != self._source and not each.on_update and each.name != DELETE_SIGN]
        lacking = [each for each in lacking if (self._keeps_stored & ~is_given[each]).any()]
        stored = self._stored.read(lacking, self._keeps_stored, cache)
        arrays = {}
        for column in columns:
            choices = []
            if column.name in self._given:
                is_own = sources[column] >= 0 if column == self._source else is_given[column]
                own = self._given[column.name].take(np.maximum(sources[column], 0))
                if column == self._source and column.on_update:  # A later row without one raises it.
                    choices.append(
                        (is_own & (self._last > sources[column]), pc.max_element_wise(self._now(column, count), own))
                    )
                choices.append((is_own, own))
            if column == self._source:
                if column.on_update:
                    now = self._now(column, count)
                    choices.append((self._stored.is_stored, pc.max_element_wise(now, self._stored.sequences)))
                choices.append((self._stored.is_stored, self._stored.sequences))
            elif column.on_update:
                choices.append((self._keeps_stored, self._now(column, count)))
            elif column in stored:
                choices.append((self._keeps_stored, stored[column]))
            arrays[column.name] = _chosen(choices, self._checker.default(column, count))
        return arrays | {DELETE_SIGN: pa.array(self._is_deleted.astype(np.int8))}

    def whole_rows(self, cache: Cache | None, *, may_add_keys: bool, may_refuse: bool) -> pa.RecordBatch:
        """A new key that cannot be added raises if `may_refuse`, and is otherwise left out."""
        is_kept = self._last >= 0

        def reject(is_bad: Mask, why: Callable[[int], str]) -> None:
            if may_refuse and (is_bad & is_kept).any():
                at = int((is_bad & is_kept).argmax())
                verb = "change the row of" if self._keeps_stored[at] else "add the key"
                raise InputError(f"A partial update would {verb} {self._name_key(at)}, but {why(at)}.")
            is_kept[is_bad] = False

        if not may_add_keys:
            refusal = "partial_update_new_key_behavior is ERROR. Load the whole row first, or say APPEND"
            reject(~self._keeps_stored & ~self._is_deleted, lambda at: refusal)
        given = pa.record_batch(self._values(cache))
        return self._checker.complete(given, lambda at: f"The row of {self._name_key(at)}", reject).filter(is_kept)
