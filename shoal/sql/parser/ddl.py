"""The grammar of CREATE TABLE and ALTER TABLE."""

import math

from sqlglot import TokenType

from shoal.catalog.schema import AGGREGATE, DUPLICATE, UNIQUE
from shoal.ingest.constraints import NOW, TODAY
from shoal.sql.parser import ast as s
from shoal.sql.parser.base import ClauseParser
from shoal.storage import key_models
from shoal.types import dtypes

_MODELS = {"DUPLICATE KEY": DUPLICATE, "UNIQUE KEY": UNIQUE}
_MODELS |= {"AGGREGATE KEY": AGGREGATE, "AGG KEY": AGGREGATE, "PRIMARY KEY": UNIQUE}
_UNITS = ("HOUR", "DAY", "WEEK", "MONTH", "QUARTER", "YEAR")
_INDEX_KINDS = ("INVERTED", "BITMAP", "NGRAM_BF", "BLOOMFILTER", "ANN", "BTREE")
_NAMED_NUMBERS = {"PI": repr(math.pi), "E": repr(math.e)}
_CONSTRAINTS = ("FOREIGN KEY", "UNIQUE KEY", "UNIQUE INDEX", "UNIQUE (", "CHECK (", "FULLTEXT INDEX", "FULLTEXT KEY")
_COLUMN_OPTIONS = (
    "QUANTILE_UNION", "GENERIC", "UNSIGNED", "ZEROFILL", "COLLATE", "CHARACTER SET", "CHARSET", "UNIQUE", "REFERENCES",
    "CHECK", "INVISIBLE",
)  # fmt: skip


class TableParser(ClauseParser):
    def create_table(self) -> s.CreateTable:
        if_not_exists = self.take("IF NOT EXISTS")
        table = s.CreateTable(self.table_name(), if_not_exists)
        if self.take("LIKE"):
            table.like = self.table_name()
            if self.take("WITH ROLLUP") and self.sees("("):
                self.names()
            return table
        if self.sees("(") and not self.sees("( SELECT"):
            self.bracketed(lambda: self._member(table))
        while self._curr and not table.query:
            self._table_clause(table)
        return table

    def _member(self, table: s.CreateTable) -> None:
        if self._next and self._next.token_type in (TokenType.COMMA, TokenType.R_PAREN):
            table.column_names += (self.name(),)
        elif self.take("INDEX"):
            self.take("IF NOT EXISTS")
            table.indexes.append(self.index(self.name()))
        elif self.take("CONSTRAINT"):
            self.name()
            if not (self.sees("PRIMARY KEY") or any(map(self.sees, _CONSTRAINTS))):
                self.fail("Expected PRIMARY KEY")
            self._member(table)
        elif self.take("PRIMARY KEY"):
            self._set_key(table, UNIQUE, self.names())
        elif word := self.take_any(*_CONSTRAINTS):
            self.refuse(f"The constraint {word.strip(' (')}", "A table has one UNIQUE KEY (...), after its columns")
        elif self.sees("KEY") and self._peek(2).text == "(" and not dtypes.from_sql(self._next.text):
            self.fail("KEY with a name is not supported. Write INDEX in its place")
        else:
            table.columns.append(self._column(table))

    def _set_key(self, table: s.CreateTable, model: str, key: tuple[str, ...]) -> None:
        """A PRIMARY KEY is a UNIQUE KEY, and may be stated again as one."""
        if table.key and (table.model, {each.lower() for each in table.key}) != (model, {each.lower() for each in key}):
            self.fail("The table has been given another key already. Keep one of them", self._prev)
        table.model, table.key = model, key

    def _table_clause(self, table: s.CreateTable) -> None:
        if self.take("ENGINE"):
            self.take("=")
            if (engine := self.name()).upper() != "OLAP":
                self.refuse(f"ENGINE={engine}", "Load its rows into an OLAP table")
        elif model := self.take_any(*_MODELS):
            self._set_key(table, _MODELS[model], self.names())
        elif self.take_any("CLUSTER BY", "ORDER BY"):  # these only tune the order on disk
            self.names()
        elif self.take("COMMENT"):
            self.take("=")
            table.comment = self.text()
        elif not table.partitioning and (word := self.take_any("AUTO PARTITION BY", "PARTITION BY")):
            table.partitioning = self._partitioning(is_auto=word.startswith("AUTO"))
        elif not table.distribution and self.take("DISTRIBUTED BY"):
            table.distribution = self._distribution()
        elif self.take("ROLLUP"):
            self.bracketed(self._skip_created_rollup)
        elif self.take("PROPERTIES"):
            table.properties |= self.properties()
        elif self.take("AS") or self.sees("SELECT"):
            table.query = self.query()
        else:
            self.fail("Expected a KEY, PARTITION BY, DISTRIBUTED BY, PROPERTIES or AS")

    def index(self, name: str) -> s.IndexSpec:
        columns = self.names()
        kind = self.name().upper() if self.take("USING") else "INVERTED"
        if kind not in _INDEX_KINDS:
            self.refuse(f"An index USING {kind}", f"The kinds are {', '.join(_INDEX_KINDS)}")
        return s.IndexSpec(name, kind, columns, self.optional_properties(), self.text() if self.take("COMMENT") else "")

    def _default(self, column: s.ColumnSpec) -> str | None:
        if word := self.take_any(NOW, TODAY):
            if self.sees("("):
                self.bracketed(self.integer)
            return word if column.type.is_time else self.refuse(f"{word} for a {column.type}")
        if column.type.is_sketch and self.take(f"{column.type}_EMPTY"):
            self.take("( )")
            return ""
        if word := self.take_any(*_NAMED_NUMBERS):
            return _NAMED_NUMBERS[word]
        if column.type.is_array and self.take("[ ]"):
            return "[]"
        if self._curr.token_type == TokenType.VAR:
            self.refuse(f"DEFAULT {self.name()}", "Give a constant")
        return self.constant()

    def _column(self, table: s.CreateTable | None = None) -> s.ColumnSpec:
        column = s.ColumnSpec(self.name("a column's name"), self.column_type())
        while True:
            if self.take("KEY"):
                column.is_key = True
            elif table is not None and self.take("PRIMARY KEY"):
                self._set_key(table, UNIQUE, (column.name,))
            elif word := self.take_any(*key_models.AGGREGATES, "NONE"):
                column.aggregate = None if word == "NONE" else word
            elif word := self.take_any("NOT NULL", "NULL"):
                column.is_nullable = word == "NULL"
            elif self.take("DEFAULT"):
                column.default = self._default(column)
            elif self.take("AUTO_INCREMENT"):
                column.counts_from = self.one_or_more(self.integer)[0] if self.sees("(") else 1
            elif self.take_any("GENERATED ALWAYS AS", "AS"):
                self.expect("(")
                first, _ = self._curr, self.value()
                column.generated = self._find_sql(first, self._prev)
                self.expect(")")
                self.take_any("STORED", "VIRTUAL")  # Either gives the same values.
            elif self.take("ON UPDATE"):
                if not self.sees(NOW):
                    self.fail(f"Expected {NOW}")
                column.on_update = self._default(column)
            elif self.take("COMMENT"):
                column.comment = self.text()
            elif word := self.take_any(*_COLUMN_OPTIONS):
                self.refuse(word)
            else:
                return column

    def _distribution(self) -> s.DistributedBy:
        columns = self.names() if self.expect("HASH", "RANDOM") == "HASH" else ()
        if not self.take("BUCKETS"):
            return s.DistributedBy(columns, None)
        return s.DistributedBy(columns, None, True) if self.take("AUTO") else s.DistributedBy(columns, self.integer())

    def _partitioning(self, *, is_auto: bool) -> s.Partitioning:
        kind, units = self.take_any("RANGE", "LIST"), list[str]()

        def column() -> str:
            if not self.take("DATE_TRUNC ("):
                return self.name("a column's name")
            parts = self.listed(
                lambda: units.append(self.text()) if self._curr.token_type == TokenType.STRING else self.name()
            )
            self.expect(")")
            return next(filter(None, parts), None) or self.fail("Expected a column in date_trunc before this")

        columns = self.one_or_more(column) if self.sees("(") else (column(),)
        partitions = self.bracketed(self._partition) if self.sees("(") and not self.sees("( SELECT") else []
        is_list = kind == "LIST" or (kind is None and not units)
        return s.Partitioning(is_list, is_auto or bool(units), columns, units[0].lower() if units else None, partitions)

    def _series(self) -> s.PartitionSeries:
        start = self.constants()
        self.expect("TO")
        stop = self.constants()
        self.expect("INTERVAL")
        step, unit = self.integer(), self.take_any(*_UNITS)
        return s.PartitionSeries(start, stop, step, unit.lower() if unit else None)

    def _partition(self) -> s.PartitionSpec | s.PartitionSeries:
        if self.expect("PARTITION", "FROM") == "FROM":
            return self._series()
        if_not_exists = self.take("IF NOT EXISTS")
        spec = s.PartitionSpec(self.name("a partition's name"), if_not_exists=if_not_exists)
        if self.take("VALUES LESS THAN"):
            spec = spec._replace(upper=self.constants())
        elif self.take("VALUES IN"):
            spec = spec._replace(values=tuple(self.bracketed(self.constants)))
        elif self.take("VALUES"):
            self.expect("[")
            lower = self.constants()
            self.expect(",")
            spec = spec._replace(lower=lower, upper=self.constants())
            self.expect(")")
        if self.take("PROPERTIES") or self.sees("("):
            spec = spec._replace(properties=self.properties())
        return spec

    def _skip_created_rollup(self) -> None:
        self.name()
        self.names()
        if self.take("DUPLICATE KEY"):
            self.names()
        self.optional_properties()

    def _skip_altered_rollup(self) -> None:
        self.name()
        if self.sees("("):
            self.names()
        self.optional_properties()

    def alter_clause(self, table: str, options: s.Properties) -> s.Clause:
        """Adds to `options` the properties that follow the clause."""
        if self.take("ORDER BY"):
            names = self.names()
            options |= self.optional_properties()
            return s.ReorderColumns(names)
        if self.take("ROLLBACK TO"):
            return s.RollBack(self.moment())
        if self.take("ENABLE FEATURE"):
            self.refuse("ENABLE FEATURE", "Give a table its sequence column when it is created")
        verb = self.expect("ADD", "DROP", "RENAME", "REPLACE", "MODIFY", "SET")
        if verb in ("ADD", "DROP") and self.take("ROLLUP"):  # as in CREATE TABLE, it would change no answer
            self.listed(self._skip_altered_rollup)
            return s.SetProperties({})
        if verb == "REPLACE" and self.take("WITH TABLE"):
            return self._replacement()
        if word := self.take_any("ROLLUP", "CONSTRAINT", "ENGINE"):
            self.refuse(f"ALTER TABLE {verb} {word}")
        if verb == "SET":
            return s.SetProperties(self.properties())
        if verb == "RENAME":
            kind = self.take_any("COLUMN", "PARTITION")
            name = self.name() if kind else ""
            self.take("TO")
            return s.Rename(kind or "TABLE", name, self.name())
        if verb == "REPLACE":
            self.expect("PARTITIONS", "PARTITION")
            old = self.names()
            self.expect("WITH TEMPORARY PARTITIONS", "WITH TEMPORARY PARTITION")
            new, _ = self.names(), self.take("FORCE")
            return s.ReplacePartitions(old, new, self.optional_properties())
        if verb == "DROP":
            kind = self.expect("COLUMN", "INDEX", "PARTITION", "TEMPORARY PARTITION")
            if_exists = self.take("IF EXISTS")
            clause: s.Clause = s.Drop(kind, self.name(), if_exists, self.take("FORCE"))
        else:
            clause = self._addition() if verb == "ADD" else self._modification()
        if self.take("FROM"):
            if self.name() != table:  # the base table has the table's own name
                self.refuse(f"{verb} ... FROM a rollup", "To change the table itself, leave out FROM and the name")
        elif verb == "ADD" and self.take("TO"):  # in Doris too, a rollup's new column is also the table's
            self.name()
        options |= self.optional_properties()
        return clause

    def _replacement(self) -> s.ReplaceTable:
        other = self.name("a table's name")
        if self.sees("."):
            self.fail(
                "REPLACE WITH TABLE takes a table of the same database. Leave out the database's name", self._prev
            )
        given = self.optional_properties()
        swap = given.pop("swap", "true").lower()
        if given or swap not in ("true", "false"):
            self.fail('REPLACE WITH TABLE has one property, "swap", which is "true" or "false"', self._prev)
        return s.ReplaceTable(other, swap == "true", self.take("FORCE"))

    def _position(self) -> str | None:
        if self.take("FIRST"):
            return ""
        return self.name() if self.take("AFTER") else None

    def _addition(self) -> s.Clause:
        if self.take("INDEX"):
            if_not_exists = self.take("IF NOT EXISTS")
            return s.AddIndex(self.index(self.name()), if_not_exists)
        is_temporary = self.take("TEMPORARY")
        if is_temporary or self.sees("PARTITION") or self.take("PARTITIONS"):
            spec = self._partition()
            return s.AddPartitions(spec, is_temporary, self._distribution() if self.take("DISTRIBUTED BY") else None)
        self.take("COLUMN")
        return s.AddColumns(self.bracketed(self._column) if self.sees("(") else [self._column()], self._position())

    def _modification(self) -> s.Clause:
        if self.take("COMMENT"):
            return s.SetComment(self.text())
        if self.take("DISTRIBUTION DISTRIBUTED BY"):
            return self._distribution()
        if partitions := self.partition_names():
            self.expect("SET")
            return s.SetProperties(self.properties(), partitions)
        self.take("COLUMN")
        start, name = self._index, self.name()
        if self.take("COMMENT"):
            return s.ModifyColumn(name, None, self.text())
        self._retreat(start)
        return s.ModifyColumn(name, self._column(), None, self._position())
