"""The mapping of a stream's fields to a table's columns: `columns`, `where`, deletions and the sequence."""

from datetime import UTC, datetime
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from sqlglot import exp
from sqlglot.errors import ParseError

from shoal.catalog.schema import UNIQUE, Column, Schema
from shoal.editlog.errors import InputError
from shoal.expressions import rows
from shoal.expressions.dialect import DIALECT, parse_expression, tokenize
from shoal.expressions.functions.definition import Environment
from shoal.expressions.nodes import quoted_column
from shoal.expressions.word_parser import WordParser
from shoal.ingest.constraints import default_text
from shoal.ingest.partial.given import absence_flag
from shoal.ingest.pipeline import Block, Mapped
from shoal.ingest.stream.spec import StreamSpec
from shoal.storage.key_models import DELETE_SIGN, SEQUENCE, hidden_column
from shoal.types import arrow
from shoal.types.defaults import default_values
from shoal.types.identifiers import fold_header

_OPERATION = "__op"
_UPSERTS, _DELETIONS = ["0", "upsert"], ["1", "delete"]


class _ColumnsParser(WordParser):
    def read(self, text: str) -> list[tuple[str, exp.Expr | None]]:
        found: list[tuple[str, exp.Expr | None]] = []

        def whole(_: object) -> exp.Expr:
            found.extend(self.listed(lambda: (self.name("a column's name"), self.value() if self.take("=") else None)))
            return exp.Null()

        try:
            self._parse(whole, tokenize(text), text)
        except (ParseError, RecursionError) as error:
            raise InputError(f"The option columns is not valid: {str(error).splitlines()[0]}") from None
        return found


def lists_fields(columns: str | None) -> bool:
    """Whether the option names the input's fields. Otherwise those are the table's columns, in their order."""
    return any(value is None for _, value in _ColumnsParser(dialect=DIALECT).read(columns)) if columns else False


def _names_in(tree: exp.Expr) -> set[str]:
    return {fold_header(each.name) for each in tree.find_all(exp.Column)}


class ColumnMapping:
    """Turns a Stream Load's fields into the table's columns. Threads may share it."""

    def __init__(self, spec: StreamSpec, schema: Schema, now_ms: int) -> None:
        self._spec, self._schema, self._now_ms = spec, schema, now_ms
        self._environment = Environment(datetime.fromtimestamp(now_ms / 1000, UTC), spec.policy.zone)
        self._columns = {fold_header(column.name): column for column in schema.columns if not column.generated}
        listed = _ColumnsParser(dialect=DIALECT).read(spec.columns) if spec.columns else []
        self.names = [name for name, value in listed if value is None]
        self.names = self.names or [
            *(c.name for c in schema.visible_columns if not c.generated),
            *(name for name in spec.hidden_columns if fold_header(name) in self._columns),  # Flink sends them anyway.
        ]
        self.is_flexible = spec.partial is not None and spec.partial.is_flexible
        if self.is_flexible and not (listed or spec.hidden_columns):  # A row may then mention the hidden ones too.
            self.names += [each.name for each in self._columns.values() if each.is_hidden]
        if spec.is_debezium:
            if hidden_column(schema, DELETE_SIGN) is None:
                raise InputError("Debezium's events update and delete rows, so they need a UNIQUE KEY table.")
            if hidden_column(schema, SEQUENCE) is not None:
                raise InputError(
                    "A deletion of Debezium's may have only its key, and would lose to a stored sequence value. "
                    "Its events are in order already, so use a table without a sequence column."
                )
            if DELETE_SIGN not in self.names:
                self.names.append(DELETE_SIGN)
        if len(set(map(fold_header, self.names))) < len(self.names):
            raise InputError("The option columns names a field twice. Give each a name of its own.")
        self._derived = [(name, value) for name, value in listed if value is not None]
        if spec.delete is not None:
            if hidden_column(schema, DELETE_SIGN) is None:
                raise InputError("merge_type DELETE and MERGE need a UNIQUE KEY table. Leave it out.")
            self._derived.append(
                (
                    DELETE_SIGN,
                    exp.Case(
                        ifs=[exp.If(this=parse_expression(spec.delete), true=exp.Literal.number(1))],
                        default=exp.Literal.number(0),
                    ),
                )
            )
        self._require_sequence(hidden_column(schema, SEQUENCE))
        self._where = parse_expression(spec.where) if spec.where else None
        self._preceding = parse_expression(spec.preceding_filter) if spec.preceding_filter else None
        self._is_operation_named = _OPERATION in map(fold_header, [*self.names, *dict(self._derived)])
        self._follows_operations = self._adopt_operations(schema)
        self._require_known()
        self._required = self._required_fields()

    def _used_names(self) -> set[str]:
        trees = [*(value for _, value in self._derived), *filter(None, [self._where, self._preceding])]
        return set(self._columns).union(*map(_names_in, trees))

    def _adopt_operations(self, schema: Schema) -> bool:
        """Whether `__op` says which rows are deletions, as in StarRocks, rather than being a field like any other."""
        has_sign = fold_header(DELETE_SIGN) in map(fold_header, [*self.names, *dict(self._derived)])
        is_sign_named = has_sign and (not self.is_flexible or self._spec.columns or self._spec.delete)
        if is_sign_named or _OPERATION in self._used_names():
            return False
        if hidden_column(schema, DELETE_SIGN) is None:
            if self._is_operation_named:
                raise InputError("The field __op needs a UNIQUE KEY table. To pass it over, give it another name.")
            return False
        is_by_keys = self._spec.format == "json" and not (self._spec.json_paths or self._spec.columns)
        if is_by_keys:
            self.names.append(_OPERATION)
        return is_by_keys or self._is_operation_named

    def _delete_signs(self, operations: pa.Array) -> pa.Array:
        """A JSON key that the load does not name may be another tool's, so its other values are passed over."""
        words = pc.utf8_lower(operations.cast(pa.string())).fill_null(_UPSERTS[0])
        if self._is_operation_named and pc.is_in(words, pa.array(_UPSERTS + _DELETIONS)).false_count:
            raise InputError("The field __op is 0, 1, upsert or delete. To pass it over, give it another name.")
        return pc.is_in(words, pa.array(_DELETIONS)).cast(pa.int8())

    def _require_sequence(self, sequence: Column | None) -> None:
        if self._spec.sequence and sequence is None:
            raise InputError("The table has no sequence column. Leave the option function_column.sequence_col out.")
        if sequence is not None and not sequence.generated:
            self._derived += [(SEQUENCE, quoted_column(self._spec.sequence))] if self._spec.sequence else []
            is_named = fold_header(SEQUENCE) in map(fold_header, [*self.names, *dict(self._derived)])
            if not is_named and self._spec.partial is None:
                raise InputError(
                    "The table has a sequence type. Name its field in the option function_column.sequence_col."
                )

    def _require_known(self) -> None:
        """A field that is no column is passed over, but a derived one that nothing uses is a misspelling."""
        used = self._used_names() | {_OPERATION}
        if unused := [name for name, _ in self._derived if fold_header(name) not in used]:
            raise InputError(
                f"The option columns derives {unused[0]}, which is not a column of the table that takes values."
            )
        if not self._columns.keys() & map(fold_header, [*self.names, *dict(self._derived)]):
            raise InputError("The option columns names none of the table's columns.")
        strays = [name for name in self.names if fold_header(name) not in used and not name.startswith("_")]
        if strays and self._spec.partial is not None:  # The update would succeed, and leave the meant column as it was.
            raise InputError(
                f"The option columns names {strays[0]}, which is not a column of the table that takes values. "
                "Correct it; or, to pass a field over in a partial update, begin its name with _."
            )

    def _required_fields(self) -> list[str]:
        """The fields that each row has to mention. Rows without one would share a NULL key, and replace one another."""
        if self._schema.model != UNIQUE or self.is_flexible:  # A flexible update checks its own keys.
            return []
        keys = map(self._schema.column, self._schema.sort_by)
        bare = [key for key in keys if key.default is None and key.counts_from is None and not key.generated]
        if (unnamed := [key for key in bare if key not in self.columns]) and self._spec.partial is None:
            raise InputError(f"The option columns lacks {unnamed[0].name}, which is in the table's UNIQUE KEY. Add it.")
        return [name for name in self.names if self.column_of(name) in bare]

    @property
    def columns(self) -> list[Column]:
        """Those that it gives values."""
        names = {*map(fold_header, [*self.names, *dict(self._derived)])}
        if self._follows_operations:
            names.add(fold_header(DELETE_SIGN))
        return [column for name, column in self._columns.items() if name in names]

    @property
    def key_fields(self) -> set[str]:
        """The folded names of the fields from which the table's key is made."""
        keys = [self._schema.column(each) for each in self._schema.sort_by]
        generated = [(each.name, parse_expression(each.generated)) for each in keys if each.generated]
        fields, found = set(map(fold_header, self.names)), set[str]()
        used = {fold_header(each.name) for each in keys}
        for name, tree in reversed(generated):
            used = used - {fold_header(name)} | _names_in(tree)
        for name, tree in reversed(self._derived):
            if fold_header(name) in used:  # In an expression, a field's name means the field.
                used = used - {fold_header(name)} | (_names_in(tree) - fields)
                found |= _names_in(tree)
        return (used | found) & fields

    def column_of(self, field: str) -> Column | None:
        """The column that takes a field as it is."""
        is_derived = fold_header(field) in map(fold_header, dict(self._derived))
        return None if is_derived else self._columns.get(fold_header(field))

    @property
    def defaulted(self) -> set[str]:
        """The fields for which it matters whether a row leaves them out, or gives NULL."""
        if self.is_flexible:
            return set(self.names)
        return {
            name
            for name in self.names
            if (column := self._columns.get(fold_header(name))) and column.default is not None
        }.union(self._required)

    def _default(self, column: Column) -> str | None:
        return default_text(column, self._now_ms, self._spec.policy.zone)

    def _evaluate(
        self, tree: exp.Expr, known: dict[str, pa.Array], row_count: int, *, is_condition: bool = False
    ) -> pa.Array:
        try:
            return rows.evaluate(
                tree, known, row_count, "the load's expressions", self._environment, is_condition=is_condition
            )
        except rows.UnknownColumnError as error:
            raise InputError(f"There is no field {error.name} in the load. Name it in the option columns.") from None

    def _given(self, block: Block) -> dict[str, pa.Array]:
        """Returns a block's fields and the values computed from them, by folded name."""
        known = {fold_header(name): values for name, values in block.fields.items()}
        for name, is_absent in (block.is_absent or {}).items():
            if (column := self._columns.get(fold_header(name))) and column.default is not None:
                known[fold_header(name)] = pc.if_else(is_absent, self._default(column), known[fold_header(name)])
        fields = dict.fromkeys(map(fold_header, self.names), pa.nulls(block.row_count, pa.string())) | known
        for name, tree in self._derived:  # a field keeps its name, even once a column has been derived under it
            known[fold_header(name)] = self._evaluate(tree, known | fields, block.row_count)
        if self._follows_operations and _OPERATION in known:
            signs = self._delete_signs(known[_OPERATION])
            if (given := known.get(fold_header(DELETE_SIGN))) is not None:
                signs = pc.if_else(pc.equal(signs, 0), given, "1")
            known[fold_header(DELETE_SIGN)] = signs
        return known

    def filtered(self, block: Block) -> Block:
        """Leaves out the rows that fail the preceding filter."""
        if self._preceding is None:
            return block
        fields = dict.fromkeys(map(fold_header, self.names), pa.nulls(block.row_count, pa.string()))
        fields |= {fold_header(name): values for name, values in block.fields.items()}
        is_kept = arrow.as_mask(self._evaluate(self._preceding, fields, block.row_count, is_condition=True))
        return block._replace(
            fields={name: values.filter(is_kept) for name, values in block.fields.items()},
            row_count=int(is_kept.sum()),
            unselected_count=int((~is_kept).sum()),
            is_absent={name: flags.filter(is_kept) for name, flags in (block.is_absent or {}).items()},
            origins=None if block.origins is None else block.origins[is_kept],
        )

    def check(self) -> None:
        """Raises if an expression is wrong, whatever the rows will be."""
        mapped = self(self.filtered(Block({name: pa.array([], pa.string()) for name in self.names}, 0)))
        if mapped.select is not None:
            mapped.select({column: pa.array([], arrow.data_type(column.type)) for column in mapped.values})

    def __call__(self, block: Block) -> Mapped:
        known = self._given(block)
        values = {self._columns[name]: each for name, each in known.items() if name in self._columns}
        select = None if self._where is None else partial(self._select, self._where, known, block.row_count)
        return Mapped(values, select, self._absence_flags(block) if self.is_flexible else None, self._keyless(block))

    def _keyless(self, block: Block) -> dict[str, NDArray[np.bool_]]:
        found = {}
        for name in self._required:
            why = f"it lacks {name}, which is in the table's UNIQUE KEY; give it, as null if it has no value"
            if name not in block.fields:
                found[why] = np.ones(block.row_count, np.bool_)
            elif block.is_absent and name in block.is_absent:
                found[why] = arrow.as_mask(block.is_absent[name])
        return found

    def _absence_flags(self, block: Block) -> dict[str, pa.Array]:
        """A column that is derived is given by every row. The sign of one that leaves it out is 0."""
        always = {fold_header(name) for name in (*dict(self._derived), DELETE_SIGN)}
        return {
            absence_flag(self._columns[fold_header(name)]).name: is_absent
            for name, is_absent in (block.is_absent or {}).items()
            if fold_header(name) in self._columns.keys() - always
        }

    def _select(
        self, where: exp.Expr, known: dict[str, pa.Array], row_count: int, converted: dict[Column, pa.Array]
    ) -> NDArray[np.bool_]:
        """The condition sees columns as they will be stored, and other fields as they came."""
        values = dict.fromkeys(map(fold_header, self.names), pa.nulls(row_count))
        for name, column in self._columns.items():
            if name not in known:
                values[name] = default_values(self._default(column), column.type, row_count)
        values |= known | {fold_header(column.name): each for column, each in converted.items()}
        return arrow.as_mask(self._evaluate(where, values, row_count, is_condition=True))
