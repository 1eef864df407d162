"""From a block of fields to rows of a table: derived columns, conversion, `where`, and sorting out the bad rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from sqlglot import exp
from sqlglot.errors import ParseError

from shoal.catalog.column_type import ColumnType
from shoal.catalog.schema import Column
from shoal.editlog.errors import InputError
from shoal.expressions import casts, column_values, duckdb_pool
from shoal.expressions.dialect import DIALECT, for_duckdb, parse_expression, quoted_column, tokenize
from shoal.expressions.functions.resolve import Calls
from shoal.expressions.translate import Meaning
from shoal.ingest.constraints import Completer, default_text
from shoal.ingest.stream.decode import MAX_LISTED_COUNT, Block, complaint
from shoal.server.http.stream_load_headers import LoadHeaders
from shoal.sql.parser.base import WordParser
from shoal.storage.key_models import DELETE_SIGN, SEQUENCE, hidden_column
from shoal.storage.partitions.router import NoPartitionError, Router
from shoal.types import arrow
from shoal.types.identifiers import fold


@dataclass
class Tally:
    loaded: int = 0
    filtered: int = 0
    unselected: int = 0
    reasons: list[str] = field(default_factory=list)

    def add(self, other: "Tally") -> None:
        self.loaded, self.filtered = self.loaded + other.loaded, self.filtered + other.filtered
        self.unselected, self.reasons = (
            self.unselected + other.unselected,
            (self.reasons + other.reasons)[:MAX_LISTED_COUNT],
        )


class _ColumnsParser(WordParser):
    def read(self, text: str) -> list[tuple[str, exp.Expr | None]]:
        found: list[tuple[str, exp.Expr | None]] = []

        def whole(_: object) -> exp.Expr:
            found.extend(self.listed(lambda: (self.name("a column's name"), self.value() if self.take("=") else None)))
            return exp.Null()

        try:
            self._parse(whole, tokenize(text), text)
        except (ParseError, RecursionError) as error:
            raise InputError(f"The header columns is not valid: {str(error).splitlines()[0]}") from None
        return found


def _cut(values: pa.Array, column: Column) -> pa.Array:
    most = column.type.length
    if not most or not (is_long := pc.greater(pc.binary_length(values), most).fill_null(False)).true_count:
        return values
    shortened = [each.encode()[:most].decode(errors="ignore") for each in values.filter(is_long).to_pylist()]
    return pc.replace_with_mask(values, is_long, pa.array(shortened, pa.string()))


class Mapping:
    """Threads may share it."""

    def __init__(self, headers: LoadHeaders, router: Router, completer: Completer, now_ms: int) -> None:
        self._headers, self._router, self._completer, self._now_ms = headers, router, completer, now_ms
        schema, self._calls = router.table.schema, Calls(datetime.fromtimestamp(now_ms / 1000, UTC), headers.zone)
        self._columns = {fold(column.name): column for column in schema.columns if not column.generated}
        listed = _ColumnsParser(dialect=DIALECT).read(headers.columns) if headers.columns else []
        self.names = [name for name, value in listed if value is None]
        self.names = self.names or [
            *(c.name for c in schema.visible_columns if not c.generated),
            *headers.hidden_columns,
        ]
        if len(set(map(fold, self.names))) < len(self.names):
            raise InputError("The header columns names a field twice. Give each a name of its own.")
        self._derived = [(name, value) for name, value in listed if value is not None]
        if headers.delete is not None:
            if hidden_column(schema, DELETE_SIGN) is None:
                raise InputError("merge_type DELETE and MERGE need a UNIQUE KEY table. Leave the header out.")
            self._derived.append(
                (
                    DELETE_SIGN,
                    exp.Case(
                        ifs=[exp.If(this=parse_expression(headers.delete), true=exp.Literal.number(1))],
                        default=exp.Literal.number(0),
                    ),
                )
            )
        self._require_sequence(hidden_column(schema, SEQUENCE))
        self._where = parse_expression(headers.where) if headers.where else None
        self._require_known()

    def _require_sequence(self, sequence: Column | None) -> None:
        if self._headers.sequence and sequence is None:
            raise InputError("The table has no sequence column. Leave the header function_column.sequence_col out.")
        if sequence is not None and not sequence.generated:
            self._derived += [(SEQUENCE, quoted_column(self._headers.sequence))] if self._headers.sequence else []
            if fold(SEQUENCE) not in map(fold, [*self.names, *dict(self._derived)]):
                raise InputError(
                    "The table has a sequence type. Name its field in the header function_column.sequence_col."
                )

    def _require_known(self) -> None:
        """A field that is no column is passed over, but a derived one that nothing uses is a misspelling."""
        trees = [*(value for _, value in self._derived), *filter(None, [self._where])]
        used = {fold(each.name) for tree in trees for each in tree.find_all(exp.Column)} | self._columns.keys()
        if unused := [name for name, _ in self._derived if fold(name) not in used]:
            raise InputError(
                f"The header columns derives {unused[0]}, which is not a column of the table that takes values."
            )
        if not self._columns.keys() & map(fold, [*self.names, *dict(self._derived)]):
            raise InputError("The header columns names none of the table's columns.")

    @property
    def defaulted(self) -> set[str]:
        return {name for name in self.names if (column := self._columns.get(fold(name))) and column.default is not None}

    def _evaluate(
        self, tree: exp.Expr, known: dict[str, pa.Array], row_count: int, *, is_condition: bool = False
    ) -> pa.Array:
        used = {"row": pa.nulls(row_count)}

        def kind_of(column: exp.Column) -> ColumnType:
            if fold(column.name) not in known:
                raise InputError(f"There is no field {column.name} in the load. Name it in the header columns.")
            used[name := f"c{len(used)}"] = known[fold(column.name)]
            column.args = quoted_column(name).args
            return arrow.expression_type(used[name].type)

        if tree.find(exp.AggFunc, exp.Window):
            raise InputError("A load's expressions take one row at a time, and no aggregates.")
        meaning = Meaning(self._calls, "", kind_of)
        node = meaning.condition(tree.copy()) if is_condition else meaning(tree.copy()).node
        casts.localise(node, self._headers.zone)
        return arrow.one_array(
            duckdb_pool.query(f"SELECT {for_duckdb(node)} FROM input", pa.table(used), "the load's headers")[0]
        )

    def _given(self, block: Block) -> dict[str, pa.Array]:
        """By folded name."""
        known = {fold(name): values for name, values in block.fields.items()}
        for name, is_absent in (block.is_absent or {}).items():
            known[fold(name)] = pc.if_else(
                is_absent, default_text(self._columns[fold(name)], self._now_ms), known[fold(name)]
            )
        fields = dict.fromkeys(map(fold, self.names), pa.nulls(block.row_count, pa.string())) | known
        for name, tree in self._derived:  # a field keeps its name, even once a column has been derived under it
            known[fold(name)] = self._evaluate(tree, known | fields, block.row_count)
        return known

    def rows(self, block: Block) -> tuple[pa.RecordBatch | None, Tally]:
        tally = Tally(0, block.bad_count, 0, list(block.reasons))
        if not block.row_count:
            return None, tally
        sources, is_kept = np.arange(block.row_count), np.ones(block.row_count, np.bool_)

        def reject(is_bad: NDArray[np.bool_], why: Callable[[int], str]) -> None:
            for row in np.flatnonzero(is_bad & is_kept)[: max(MAX_LISTED_COUNT - len(tally.reasons), 0)].tolist():
                line = " ".join(str(each[int(sources[row])].as_py()) for each in block.fields.values())
                tally.reasons.append(complaint(why(row), line))
            tally.filtered += int((is_bad & is_kept).sum())
            is_kept[is_bad] = False

        known = self._given(block)
        arrays = self._converted({self._columns[n]: each for n, each in known.items() if n in self._columns}, reject)
        if self._where:
            unset = {
                name: arrow.constant(default_text(c, self._now_ms), c.type, block.row_count)
                for name, c in self._columns.items()
                if name not in known
            }
            every = (
                dict.fromkeys(map(fold, self.names), pa.nulls(block.row_count))
                | unset
                | known
                | {fold(n): each for n, each in arrays.items()}
            )
            is_unselected = is_kept & ~arrow.as_mask(
                self._evaluate(self._where, every, block.row_count, is_condition=True)
            )
            tally.unselected, is_kept[is_unselected] = int(is_unselected.sum()), False
        batch = pa.record_batch(arrays or {"": pa.nulls(block.row_count)})
        for step in (
            partial(self._completer.complete, place=lambda row: "A row", reject=reject),
            partial(self._placed, reject=reject),
            None,
        ):
            if not is_kept.all():
                batch, sources, is_kept = batch.filter(is_kept), sources[is_kept], is_kept[is_kept]
            batch = step(batch) if step and len(batch) else batch
        tally.loaded = len(batch)
        return batch if len(batch) else None, tally

    def _converted(self, given: dict[Column, pa.Array], reject: Callable[..., None]) -> dict[str, pa.Array]:
        for column, values in given.items():  # an empty field is no number, and no mistake
            if (
                not column.type.is_text
                and pa.types.is_string(values.type)
                and pc.min(pc.binary_length(values)).as_py() == 0
            ):
                given[column] = pc.if_else(pc.equal(values, ""), None, values)
        converted = column_values.try_convert(given, self._headers.zone)
        for column, values in given.items():
            if self._headers.is_strict and converted[column].null_count > values.null_count:
                is_bad = arrow.as_mask(pc.and_(converted[column].is_null(), values.is_valid()))
                reject(is_bad, lambda row: column_values.describe_misfit(column, values[row].as_py()))  # noqa: B023
        return {
            c.name: each if self._headers.is_strict or not c.type.is_text else _cut(each, c)
            for c, each in converted.items()
        }

    def _placed(self, batch: pa.RecordBatch, reject: Callable[..., None]) -> pa.RecordBatch:
        try:
            self._router.route(batch)
        except NoPartitionError as error:
            reject(error.rows, lambda row: "no partition for this row")
        return batch
