"""The grammar of views, and of jobs."""

from sqlglot import exp

from shoal.scheduling.timetable import UNIT_MS
from shoal.sql.parser import ast as s
from shoal.sql.parser.ddl import TableParser

_OF_ASYNC_VIEW = ("(", "BUILD", "REFRESH", "KEY", "DUPLICATE", "COMMENT", "PARTITION BY", "DISTRIBUTED", "PROPERTIES")


class ViewParser(TableParser):
    def stored_query(self) -> tuple[s.Query, str]:
        """A query, and its text as it is to be kept."""
        start, query = self._index, self.query()
        return query, self.text_since(start)

    def _commented_columns(self) -> list[tuple[str, str]]:
        if not self.sees("("):
            return []
        return self.bracketed(lambda: (self.name("a column's name"), self.text() if self.take("COMMENT") else ""))

    def logical_view(self, verb: str) -> s.CreateView | s.Alter:
        if_not_exists = verb == "CREATE" and self.take("IF NOT EXISTS")
        name = self.table_name()
        if verb == "ALTER" and self.take("MODIFY COMMENT"):
            return s.Alter(name, [s.SetComment(self.text())])
        columns = self._commented_columns()
        comment = self.text() if self.take("COMMENT") else None
        self.expect("AS")
        return s.CreateView(name, verb, if_not_exists, columns, comment, *self.stored_query())

    def _moment(self) -> str:
        if self.take("CURRENT_TIMESTAMP"):
            self.take("( )")
            return ""
        return self.text() or self.fail("Expected a time", self._prev)

    def timing(self) -> s.Timing:
        if self.expect("EVERY", "AT") == "AT":
            return s.Timing(0, "SECOND", self._moment())
        count = self.integer() or self.fail("Expected a number above 0", self._prev)
        unit = self.expect(*UNIT_MS)
        starts = self._moment() if self.take("STARTS") else None
        return s.Timing(count, unit, starts, self._moment() if self.take("ENDS") else None)

    def _refreshing(self) -> s.Refreshing:
        method = self.take_any("AUTO", "COMPLETE")
        if not self.take("ON"):
            return s.Refreshing(method)
        if (trigger := self.expect("MANUAL", "COMMIT", "SCHEDULE")) != "SCHEDULE":
            return s.Refreshing(method, trigger)
        timing = self.timing()
        if not timing.every or timing.ends is not None:
            self.refuse("AT or ENDS for a view", "Say EVERY, and perhaps STARTS")
        return s.Refreshing(method, timing)

    def materialized_view(self) -> s.CreateAsyncView | s.Alter:
        """As in Doris, it is asynchronous if anything stands between its name and AS."""
        if_not_exists = self.take("IF NOT EXISTS")
        name = self.table_name()
        if any(map(self.sees, _OF_ASYNC_VIEW)):
            return self._async_view(s.CreateTable(name, if_not_exists))
        self.expect("AS")
        query, text = self.stored_query()
        self.optional_properties()
        tables = list(query.tree.find_all(exp.Table))
        if len(tables) != 1:
            self.refuse("A synchronous view that is not over one table", "Say REFRESH AUTO ON COMMIT before AS")
        return s.Alter(s.Name.of(tables[0], ""), [s.AddView(name.table, query, text, if_not_exists)])

    def _async_view(self, table: s.CreateTable) -> s.CreateAsyncView:
        columns = self._commented_columns()
        is_deferred = self.take("BUILD") and self.expect("IMMEDIATE", "DEFERRED") == "DEFERRED"
        refreshing = self._refreshing() if self.take("REFRESH") else s.Refreshing()
        while not self.take("AS"):
            if self.take_any("DUPLICATE KEY", "KEY"):
                table.key = self.names()
            elif any(map(self.sees, _OF_ASYNC_VIEW[5:])):
                self._table_clause(table)
            else:
                self.fail("Expected KEY, COMMENT, PARTITION BY, DISTRIBUTED BY, PROPERTIES or AS")
        table.query, text = self.stored_query()
        return s.CreateAsyncView(table, columns, is_deferred, refreshing, text)

    def altered_view(self) -> s.AlterAsyncView:
        name = self.table_name()
        if self.take("REFRESH"):
            return s.AlterAsyncView(name, self._refreshing())
        if self.take("REPLACE WITH MATERIALIZED VIEW"):
            return s.AlterAsyncView(name, self._replacement())
        if self.expect("RENAME", "SET") == "SET":
            return s.AlterAsyncView(name, s.SetProperties(self.properties()))
        return s.AlterAsyncView(name, s.Rename("TABLE", "", self.name()))

    def refresh(self) -> s.RefreshView:
        if not self.take("MATERIALIZED VIEW"):
            self.refuse(f"REFRESH {self.name().upper()}")
        name = self.table_name()
        if partitions := self.partition_names():
            return s.RefreshView(name, True, partitions)
        return s.RefreshView(name, self.expect("AUTO", "COMPLETE") == "COMPLETE")

    def changed_job(self, verb: str) -> s.ChangeJob | s.AlterAsyncView:
        if verb != "DROP" and self.take("MATERIALIZED VIEW JOB ON"):
            return s.AlterAsyncView(self.table_name(), verb == "PAUSE")
        if not self.take("JOB"):
            self.refuse(f"{verb} {self.name().upper()}")
        if_exists = verb == "DROP" and self.take("IF EXISTS")
        self.expect("WHERE JOBNAME =")
        return s.ChangeJob(verb, self.text(), if_exists)
