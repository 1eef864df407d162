"""The grammar of what a client asks about the home and sets for itself: SHOW, DESCRIBE, EXPLAIN and SET."""

from sqlglot import TokenType, exp

from shoal.catalog.schema import INTERNAL_CATALOG
from shoal.expressions.variables import USER_PREFIX
from shoal.sql.parser import ast as s
from shoal.sql.parser.admin import ServiceParser

_OF_TABLE = ("TEMPORARY PARTITIONS", "PARTITIONS", "TABLETS", "DATA SKEW", "FULL COLUMNS", "COLUMNS", "INDEX", "KEYS")
_OF_HOME = ("DATABASES", "CATALOGS", "CATALOG RECYCLE BIN", "VARIABLES", "GLOBAL VARIABLES", "BUILTIN FUNCTIONS")
_OF_SERVICE = ("BACKENDS", "FRONTENDS", "COMPUTE GROUPS", "PROCESSLIST", "ALL GRANTS", "GRANTS", "ROLES")
_OF_STORAGE = ("RESOURCES", "STORAGE POLICY")
_OF_MYSQL = (
    "CHARSET", "COLLATION", "ENGINES", "ERRORS", "EVENTS", "FUNCTION STATUS", "FUNCTIONS", "OPEN TABLES", "PLUGINS",
    "PROCEDURE STATUS", "STATUS", "TRIGGERS", "WARNINGS",
)  # fmt: skip
_OTHER_SPELLINGS = {
    "ALTER TABLE ROLLUP": "ALTER TABLE MATERIALIZED VIEW",
    "CHARACTER SET": "CHARSET",
    "FIELDS": "COLUMNS",
    "FULL FIELDS": "FULL COLUMNS",
    "FULL FUNCTIONS": "FUNCTIONS",
    "FULL PROCESSLIST": "PROCESSLIST",
    "FULL TRIGGERS": "TRIGGERS",
    "GLOBAL FUNCTIONS": "FUNCTIONS",
    "GLOBAL STATUS": "STATUS",
    "INDEXES": "INDEX",
    "KEY": "KEYS",
    "LOCAL VARIABLES": "VARIABLES",
    "SCHEMAS": "DATABASES",
    "SESSION STATUS": "STATUS",
    "SESSION VARIABLES": "VARIABLES",
    "STORAGE ENGINES": "ENGINES",
}
_SHOWN = (*_OF_TABLE, *s.SHOWN_OF_DATABASE, *_OF_HOME, *_OF_SERVICE, *_OF_STORAGE, *_OF_MYSQL, *_OTHER_SPELLINGS)
# Doris has a plan for each stage of its planner, and several ways to draw it. Shoal has one.
_PLAN_STAGES = "PARSED ANALYZED REWRITTEN LOGICAL OPTIMIZED PHYSICAL SHAPE MEMO DISTRIBUTED ALL".split()
_PLAN_FORMS = ("VERBOSE", "TREE", "GRAPH", "PLAN")
_SCOPES = ("GLOBAL", "SESSION", "LOCAL")
_CHARACTER_SETS = ("character_set_client", "character_set_connection", "character_set_results")

_Given = str | s.Query | None


class SessionParser(ServiceParser):
    def describe(self) -> s.Statement:
        is_explain, start = self._prev.text.upper() == "EXPLAIN", self._index
        is_analysed = self.take("ANALYZE")
        self.take_any(*_PLAN_STAGES)
        self.take_any(*_PLAN_FORMS)
        if verb := is_explain and self.take_any("INSERT", "UPDATE", "DELETE"):
            self.refuse(f"EXPLAIN {verb}", "Explain the SELECT that finds its rows")
        if is_explain or self.sees("SELECT") or self.sees("WITH") or self.sees("("):
            return s.Explain(self.query(), is_analysed)
        self._retreat(start)  # One of those words may be a table's name.
        table = self.table_name()
        return s.Show("DESCRIBE ALL" if self.take("ALL") else "DESCRIBE", table=table)

    def _show_one(self) -> s.Show | None:
        """Parses those that are about one thing, and take no LIKE or WHERE."""
        if what := self.take_any("CREATE TABLE", "CREATE VIEW"):
            return s.Show(what, table=self.table_name())
        if self.take_any("CREATE DATABASE", "CREATE SCHEMA"):
            return s.Show("CREATE DATABASE", subject=self.take_any("IF NOT EXISTS"), database=self.database_name())
        if not self.sees("CATALOG RECYCLE BIN") and (what := self.take_any("CREATE CATALOG", "CATALOG")):
            return s.Show(what, subject=self.name("a catalog's name"))
        if self.take("CREATE MATERIALIZED VIEW"):
            view = self.table_name()
            if not self.take("ON"):
                return s.Show("CREATE MATERIALIZED VIEW", table=view)
            return s.Show("MATERIALIZED VIEWS", table=self.table_name(), subject=view.table)
        if self.take_any("MATERIALIZED VIEWS ON", "MATERIALIZED VIEW ON"):
            return s.Show("MATERIALIZED VIEWS", table=self.table_name())
        if self.take_any("VIEW FROM", "VIEW IN"):
            return s.Show("VIEW", table=self._table_within_database())
        if self.take("GRANTS FOR"):
            is_own = self.take_any("CURRENT_USER ( )", "CURRENT_USER")
            return s.Show("GRANTS", subject=None if is_own else self.user_name())
        return s.Show("PROC", subject=self.text()) if self.take("PROC") else None

    def show(self) -> s.Show:
        if (show := self._show_one()) is not None:
            return show
        phrase = self.take_any(*s.SHOWN_OF_ROUTINE_LOADS, *_SHOWN) or self.refuse(f"SHOW {self.name().upper()}")
        show = self._shown_place(s.Show(_OTHER_SPELLINGS.get(phrase, phrase)))
        if self.take("LIKE"):
            show = show._replace(text=self.text())
        if self._curr:
            select = self._parse_query_modifiers(exp.Select(expressions=[exp.Star()]))
            show = show._replace(narrowing=s.Query(select, self.sql))
        return show

    def _table_within_database(self) -> s.Name:
        table = self.table_name()
        return table._replace(database=self.database_name()) if self.take_any("FROM", "IN") else table

    def _shown_place(self, show: s.Show) -> s.Show:
        if show.what in _OF_TABLE:
            self.expect("FROM", "IN")
            return show._replace(table=self._table_within_database(), partitions=self.partition_names())
        if show.what in s.SHOWN_OF_ROUTINE_LOADS and self.take("FOR"):
            database, name = self.table_name()
            return show._replace(database=database, subject=name)
        if not self.take_any("FROM", "IN"):
            return show
        if show.what == "DATABASES":
            return show._replace(database=f"{self.name()}.")
        if show.what == "DATA":
            return show._replace(table=self.table_name())
        return show._replace(database=self.database_name())

    def database_name(self) -> str:
        """Clients put the catalog in front, and some of them quote the two names as one."""
        *places, database = ".".join(self.listed(lambda: self.name("a database's name"), ".")).split(".")
        if len(places) > 1:
            self.fail("A database's name is at most catalog.database", self._prev)
        if database.lower() == s.INFORMATION_SCHEMA and places in ([], [INTERNAL_CATALOG]):
            return s.INFORMATION_SCHEMA
        return s.in_catalog(places[0] if places else self.catalog, database)

    def lake_refresh(self) -> s.RefreshLake | None:
        if (kind := self.take_any("CATALOG", "DATABASE", "TABLE")) is None:
            return None
        if kind == "TABLE":
            name = self.table_name()
            refresh = s.RefreshLake(name.database, name.table)
        else:
            refresh = s.RefreshLake(self.database_name() if kind == "DATABASE" else f"{self.name()}.", "")
        self.optional_properties()  # Doris asks whether to drop cached rows too. Those cannot be stale here.
        return refresh

    def database_encoding(self) -> None:
        """MySQL's tools say which a new database has. As in Doris, any collation of UTF-8 compares bytes."""
        while self.take_any(
            "DEFAULT CHARACTER SET", "DEFAULT CHARSET", "DEFAULT COLLATE", "CHARACTER SET", "CHARSET", "COLLATE"
        ):
            self.take("=")
            if not self.name_or_text().lower().startswith("utf8"):
                self.refuse("That character set", "Text is always utf8mb4")

    def lock_tables(self) -> s.SetVariables:
        """As in Doris it locks nothing, since neither a query nor a load is disturbed by another."""

        def table() -> None:
            self.table_name()
            if not any(map(self.sees, ("READ", "WRITE", "LOW_PRIORITY"))):
                self.take("AS")
                self.name("an alias, READ or WRITE")
            self.expect("READ LOCAL", "READ", "LOW_PRIORITY WRITE", "WRITE")

        self.listed(table)
        return s.SetVariables({})

    def unset(self) -> s.Statement:
        is_global = self.take_any(*_SCOPES) == "GLOBAL"
        self.expect("VARIABLE")
        name = s.EVERY_VARIABLE if self.take("ALL") else self._variable_name()
        return s.SetGlobalVariables({name: None}, (name,)) if is_global else s.SetVariables({name: None})

    def set_statement(self) -> s.Statement:
        if word := self.take_any("PASSWORD", "PROPERTY"):
            return self.set_password() if word == "PASSWORD" else self.set_property()
        values: dict[str, _Given] = {}
        global_names: list[str] = []

        def assignment() -> None:
            if self.take("@"):
                name = self._advance_text() if self._curr.token_type == TokenType.NUMBER else self.name_or_text()
                self.expect("=", ":=")
                values[USER_PREFIX + name.lower()] = self._computed()
                return
            self.take("@@")
            if scope := self.take_any(*_SCOPES):
                self.take(".")
            own = self._transaction_settings(scope) if self.take("TRANSACTION") else self._system_assignment()
            values.update(own)
            if scope == "GLOBAL":
                global_names.extend(own)

        self.listed(assignment)
        return s.SetGlobalVariables(values, tuple(global_names)) if global_names else s.SetVariables(values)

    def _advance_text(self) -> str:
        self._advance()
        return self._prev.text

    def _computed(self) -> s.Query:
        return s.Query(exp.Select(expressions=[self.value()]), self.sql)

    def _variable_name(self) -> str:
        name = self.name("a variable's name").lower()
        if name.startswith(USER_PREFIX) or name == s.EVERY_VARIABLE:  # It was in backquotes.
            self.refuse("That name of a variable", "SHOW VARIABLES lists them")
        return name

    def _transaction_settings(self, scope: str | None) -> dict[str, _Given]:
        values: dict[str, _Given] = {}

        def characteristic() -> None:
            if self.take("ISOLATION LEVEL"):
                level = self.expect("READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE")
                values["transaction_isolation"] = level.replace(" ", "-")
                return
            is_read_only = self.expect("READ ONLY", "READ WRITE") == "READ ONLY"
            if scope:
                values["transaction_read_only"] = "1" if is_read_only else "0"
            elif is_read_only:
                self.refuse("READ ONLY without SESSION", "Add it, or say START TRANSACTION READ ONLY")

        self.listed(characteristic)
        return values

    def _system_assignment(self) -> dict[str, _Given]:
        if self.take_any("NAMES", "CHARACTER SET", "CHAR SET", "CHARSET"):
            character_set = None if self.take("DEFAULT") else self.name_or_text().lower()
            values: dict[str, _Given] = dict.fromkeys(_CHARACTER_SETS, character_set)
            if self.take("COLLATE") and not self.take("DEFAULT"):
                values["collation_connection"] = self.name_or_text()
            return values
        name = self._variable_name()
        self.expect("=", ":=")
        if self.take_any("DEFAULT", "NULL"):
            return {name: None}
        if not self._curr or (self._next and self._next.token_type != TokenType.COMMA):
            return {name: self._computed()}
        if self._curr.token_type in (TokenType.STRING, TokenType.NUMBER):
            return {name: self._advance_text()}
        return {name: self.name("a value").lower()}  # a bare word, such as ON
