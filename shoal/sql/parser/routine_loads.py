"""The grammar of Routine Load."""

from shoal.sql.parser import ast as s
from shoal.sql.parser.base import ClauseParser

_SEPARATORS = {
    "COLUMNS TERMINATED BY": "column_separator",
    "COLUMN TERMINATED BY": "column_separator",
    "ROWS TERMINATED BY": "line_delimiter",
}
_CONDITIONS = {"PRECEDING FILTER": "preceding_filter", "WHERE": "where", "DELETE ON": "delete"}


class RoutineLoadParser(ClauseParser):
    def _column_mapping(self) -> str:
        start = self._index
        self.name("a column's name")
        if self.take("="):
            self.value()
        return self.text_since(start)

    def _load_clause(self) -> tuple[str, str] | None:
        if phrase := self.take_any(*_SEPARATORS):
            return _SEPARATORS[phrase], self.text()
        if self.take("COLUMNS"):
            return "columns", ", ".join(self.one_or_more(self._column_mapping))
        if phrase := self.take_any(*_CONDITIONS):
            start, _ = self._index, self.value()
            return _CONDITIONS[phrase], self.text_since(start)
        if self.take("ORDER BY"):
            return "function_column.sequence_col", self.name("a column's name")
        if (named := self.partition_names()) is not None:
            return "temporary_partitions" if named.are_temporary else "partitions", ",".join(named.names)
        return None

    def routine_load(self, *, is_new: bool) -> s.DefineRoutineLoad:
        if not is_new:
            self.expect("FOR")
        name, table, clauses = self.table_name(), None, {}
        if is_new:
            if not self.take("ON"):
                self.fail("Expected ON and a table. A job for several tables is not supported: make one for each")
            table = self.table_name()
        if self.take("WITH"):
            merge_type = self.expect("APPEND", "MERGE", "DELETE")
            clauses["merge_type"] = "" if merge_type == "APPEND" else merge_type
        while (clause := self._load_clause()) is not None:
            if clause[0] in clauses:
                self.fail("The clause before this is given twice")
            clauses[clause[0]] = clause[1]
            self.take(",")
        properties, source = self.optional_properties(), {}
        if is_new or self.sees("FROM"):
            self.expect("FROM")
            if not self.take("KAFKA"):
                self.refuse(f"A routine load from {self.name().upper()}", "It reads from KAFKA")
            source = self.properties()
        comment = self.text() if is_new and self.take("COMMENT") else ""
        return s.DefineRoutineLoad(name, table, clauses, properties, source, comment)

    def changed_routine_load(self, verb: str) -> s.ChangeRoutineLoad | None:
        if verb in ("PAUSE", "RESUME") and self.take("ALL ROUTINE LOAD"):
            return s.ChangeRoutineLoad(verb, None)
        if not self.take("ROUTINE LOAD"):
            return None
        self.expect("FOR")
        return s.ChangeRoutineLoad(verb, self.table_name())
