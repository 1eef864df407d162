"""From text to statements. Nothing is run until all of them have been understood."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import groupby, islice
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from sqlglot import TokenType, exp
from sqlglot.errors import ParseError
from sqlglot.tokenizer_core import Token

from shoal.catalog.schema import INTERNAL_CATALOG
from shoal.editlog.errors import InputError, SqlSyntaxError
from shoal.expressions.dialect import DIALECT, VECTOR_FUNCTIONS, fold_identifier, tokenize
from shoal.sql.parser import ast as s
from shoal.sql.parser.comments import hinted_variables, open_version_comments
from shoal.sql.parser.quoting import identifier
from shoal.sql.parser.routine_loads import RoutineLoadParser
from shoal.sql.parser.secrets import masked
from shoal.sql.parser.session import SessionParser
from shoal.sql.parser.views import ViewParser

MAX_CHARACTERS = 16 << 20


class Parsed(NamedTuple):
    statement: s.Statement
    text: str
    parameters: Sequence[Any] = ()
    hints: Mapping[str, str] = MappingProxyType({})  # variables that it sets for itself alone


def _without_zero_exponent(number: str) -> str:
    """A parameter that is a float has one, which should not end up in a column of text."""
    return number.removesuffix("e0").removesuffix(".0") if number.endswith("e0") else number


class StatementParser(ViewParser, SessionParser, RoutineLoadParser):
    def read(self, tokens: list[Token], sql: str) -> s.Statement:
        found: list[s.Statement] = []

        def whole(_: object) -> exp.Expr:
            found.append(self._statement())
            return exp.Null()

        self._parse(whole, tokens, sql)
        return found[0]

    def _after_ctes(self) -> s.Change | s.Insert | None:
        """WITH may also come before a statement that writes."""
        start, ctes = self._index, self._parse_with()
        if not (verb := self.take_any("DELETE", "UPDATE", "INSERT")):
            self._retreat(start)
            return None
        readers: dict[str, Callable[[], s.Change | s.Insert]] = {"DELETE": self._delete, "UPDATE": self._update}
        statement = readers.get(verb, self._insert)()
        query = statement.source if isinstance(statement, s.Insert) else statement.query
        if not isinstance(query, s.Query) or query.tree.args.get("with_"):
            self.fail("A WITH before INSERT goes with a SELECT that has none", self._tokens[start])
        if isinstance(statement, s.Change) and not statement.table.db:
            assert ctes is not None
            if fold_identifier(statement.table.name) in {fold_identifier(each.alias) for each in ctes.expressions}:
                self.fail(f"{verb} changes a table. Give the WITH another name", self._tokens[start])
        query.tree.set("with_", ctes)
        return statement

    def _statement(self) -> s.Statement:
        if self.sees("WITH") and self._has_write() and (statement := self._after_ctes()):
            return statement
        if self.sees("SELECT") or self.sees("WITH") or self.sees("("):
            query = self.query()
            return self._outfile(query) if self.take("INTO OUTFILE") else query
        if phrase := self.take_any("LOCK TABLES", "LOCK TABLE", "UNLOCK TABLES", "UNLOCK TABLE"):
            return self.lock_tables() if phrase.startswith("LOCK") else s.SetVariables({})
        verb = self.name("a statement").upper()
        self._match(TokenType.HINT)  # `parse` finds the variables that it sets.
        readers: dict[str, Callable[[], s.Statement]] = {
            "CREATE": self._create,
            "DROP": self._drop,
            "ALTER": self._alter,
            "INSERT": self._insert,
            "DELETE": self._delete,
            "UPDATE": self._update,
            "RECOVER": self._recover,
            "EXPORT": self._export,
            "SHOW": self.show,
            "SET": self.set_statement,
            "UNSET": self.unset,
            "USE": lambda: s.Use(self.database_name()),
            "SWITCH": lambda: s.Switch(self.name("a catalog's name")),
            "SYNC": lambda: s.SetVariables({}),  # every statement already sees all that was committed before it
            "TRUNCATE": lambda: s.Truncate(*self._table_and_partitions("TABLE"), self.take("FORCE")),
            "ANALYZE": self._analyze,
            "GRANT": lambda: self.grant(is_revoked=False),
            "REVOKE": lambda: self.grant(is_revoked=True),
            "KILL": self.kill,
            "BUILD": self._build_index,
            "REFRESH": lambda: self.lake_refresh() or self.refresh(),
            "PAUSE": lambda: self.changed_job("PAUSE"),
            "RESUME": lambda: self.changed_job("RESUME"),
            "SAVEPOINT": lambda: s.Savepoint("SAVEPOINT", self.name().lower()),
            "RELEASE": lambda: self.savepoint("RELEASE"),
            "ADMIN": self._compact,
            **dict.fromkeys(("EXPLAIN", "DESC", "DESCRIBE"), self.describe),
        }
        if verb in ("BEGIN", "START", "COMMIT", "ROLLBACK"):
            return self.transaction(verb)
        if verb in ("PAUSE", "RESUME", "STOP", "REPLAY") and (change := self.changed_routine_load(verb)):
            return change
        if verb in ("CREATE", "ALTER") and self.take("ROUTINE LOAD"):
            return self.routine_load(is_new=verb == "CREATE")
        if verb in ("CREATE", "ALTER", "DROP"):
            kinds: dict[str, Callable[[str], s.Statement]] = {
                "USER": self.user,
                "ROLE": self.role,
                "COMPUTE GROUP": self.compute_group,
                "CATALOG": self.lake_catalog,
            }
            for kind, read in kinds.items():
                if self.take(kind):
                    return read(verb)
            if storage := self.take_any("RESOURCE", "EXTERNAL RESOURCE", "STORAGE POLICY"):
                return self.storage(verb, storage.removeprefix("EXTERNAL "))
        if verb == "ADMIN" and self.take_any("SET FRONTEND CONFIG", "SET ALL FRONTENDS CONFIG"):
            return s.SetConfig(self.properties())
        if verb == "CREATE" and self.take("OR REPLACE VIEW"):
            return self.logical_view("CREATE OR REPLACE")
        if verb in ("CREATE", "ALTER") and self.take("VIEW"):
            return self.logical_view(verb)
        return readers[verb]() if verb in readers else self.refuse(f"The statement {verb}")

    def _has_write(self) -> bool:
        """A long query is not to be parsed twice for nothing."""
        return any(each.token_type in (TokenType.DELETE, TokenType.UPDATE, TokenType.INSERT) for each in self._tokens)

    def _build_index(self) -> s.Alter:
        self.expect("INDEX")
        name = None if self.sees("ON") else self.name()
        self.expect("ON")
        return s.Alter(self.table_name(), [s.BuildIndex(name, self.partition_names())])

    def _table_and_partitions(self, phrase: str) -> tuple[s.Name, s.PartitionNames | None]:
        self.expect(phrase)
        return self.table_name(), self.partition_names()

    def _analyze(self) -> s.SetVariables:
        """Parses ANALYZE, which does nothing, since every load keeps its own statistics."""
        self.expect("TABLE", "DATABASE")
        self._advance(len(self._tokens) - self._index)
        return s.SetVariables({})

    def _compact(self) -> s.Compact:
        compaction = s.Compact(*self._table_and_partitions("COMPACT TABLE"))
        if self.take("WHERE"):  # Doris has two kinds of compaction to choose from
            self.value()
        return compaction

    def _dictionary(self) -> tuple[s.Name, str, str]:
        """Parses a dictionary's table and column.

        Also returns the name of the view that counts the column's values, and so holds the dictionary.
        """
        self.expect("ON")
        table, [column, *others] = self.table_name(), self.names()
        if others:
            self.refuse("A dictionary of several columns")
        return table, column, f"dictionary_{column.lower()}"

    def _create(self) -> s.Statement:
        if self.take("DICTIONARY"):
            if_not_exists = self.take("IF NOT EXISTS")
            (table, column, name) = self._dictionary()
            text = (
                f"SELECT count(DISTINCT CAST({identifier(column)} AS STRING)) "
                f"FROM {'.'.join(map(identifier, filter(None, table)))}"
            )
            [(query, *_)] = parse(text)
            assert isinstance(query, s.Query)
            return s.Alter(table, [s.AddView(name, query, text, if_not_exists)])
        if self.take("MATERIALIZED VIEW"):
            return self.materialized_view()
        if self.take("JOB"):
            return self._job()
        kind = self.take_any("TABLE", "DATABASE", "SCHEMA", "INDEX")
        if kind == "TABLE":
            return self.create_table()
        if kind is None:
            self.refuse(f"CREATE {self.name().upper()}")
        if_not_exists = self.take("IF NOT EXISTS")
        name = self.name()
        if kind == "INDEX":
            self.expect("ON")
            return s.Alter(self.table_name(), [s.AddIndex(self.index(name), if_not_exists)])
        self.database_encoding()
        return s.CreateDatabase(name, if_not_exists, self.optional_properties())

    def _job(self) -> s.CreateJob:
        name, _ = self.name_or_text(), self.expect("ON SCHEDULE")
        timing = self.timing()
        comment = self.text() if self.take("COMMENT") else ""
        self.expect("DO")
        start, _ = self._index, self.expect("INSERT")
        self._match(TokenType.HINT)
        return s.CreateJob(name, timing, comment, self._insert(), self.text_since(start))

    def _name_of(self, kind: str) -> s.Name:
        """What is in front of a database's name is its catalog."""
        name = self.table_name()
        if kind in ("DATABASE", "SCHEMA") and name.database not in (None, INTERNAL_CATALOG):
            self.refuse("Changing a database of another catalog", "Do that with the engine that made it")
        return name

    def _drop(self) -> s.Statement:
        if self.sees("JOB"):
            return self.changed_job("DROP")
        if self.take("DICTIONARY"):
            if_exists = self.take("IF EXISTS")
            (table, _, view) = self._dictionary()
            return s.Alter(table, [s.Drop("VIEW", view, if_exists)])
        kind = self.take_any("TABLE", "DATABASE", "SCHEMA", "INDEX", "MATERIALIZED VIEW", "VIEW")
        if kind is None:
            self.refuse(f"DROP {self.name().upper()}")
        if_exists = self.take("IF EXISTS")
        name = self._name_of(kind)
        if kind == "INDEX" or (kind == "MATERIALIZED VIEW" and self.sees("ON")):
            self.expect("ON")
            return s.Alter(self.table_name(), [s.Drop(kind.split()[-1], name.table, if_exists)])
        is_forced = self.take("FORCE")
        return (
            s.DropTable(name, if_exists, is_forced, kind)
            if kind in ("TABLE", "VIEW", "MATERIALIZED VIEW")
            else s.DropDatabase(name.table, if_exists, is_forced)
        )

    def _alter(self) -> s.Statement:
        if self.take("MATERIALIZED VIEW"):
            return self.altered_view()
        kind = self.expect("TABLE", "DATABASE", "COLOCATE GROUP")
        name = self._name_of(kind)
        if kind == "TABLE" and self.take_any("DISABLE KEYS", "ENABLE KEYS"):  # A dump says so, for speed alone.
            return s.SetVariables({})
        if kind == "TABLE":
            options: s.Properties = {}
            return s.Alter(name, self.listed(lambda: self.alter_clause(name.table, options)), options)
        if kind == "DATABASE" and self.take("SET"):
            self.refuse("ALTER DATABASE ... SET", "A database has no quota or property that can be changed")
        self.expect("RENAME" if kind == "DATABASE" else "SET")
        return s.RenameDatabase(name.table, self.name()) if kind == "DATABASE" else s.Rebucket(name, self.properties())

    def _recover(self) -> s.Recover:
        kind = self.expect("DATABASE", "TABLE", "PARTITION")
        name = self._name_of(kind)
        number = self.integer() if self._curr.token_type == TokenType.NUMBER else None
        new_name = self.name() if self.take("AS") else None
        table = self.table_name() if kind == "PARTITION" and self.expect("FROM") else None
        return s.Recover(kind, name, number, new_name, table)

    def _cell(self) -> s.InsertValue:
        """A plain constant stays text, which spares building a tree for each of thousands."""
        start, sign = self._index, "-" if self._match(TokenType.DASH) else ""
        token = self._curr
        is_last = self._next.token_type in (TokenType.COMMA, TokenType.R_PAREN)
        if is_last and self._match(TokenType.NUMBER):
            return sign + _without_zero_exponent(token.text)
        self._retreat(start)
        if is_last and self._match_set((TokenType.STRING, TokenType.NULL)):
            return None if token.token_type == TokenType.NULL else token.text
        return s.Default() if is_last and self.take("DEFAULT") else self.value()

    def _insert(self) -> s.Insert:
        is_overwrite = self.expect("INTO", "OVERWRITE") == "OVERWRITE"
        self.take("TABLE")
        table, partitions = self.table_name(), self.partition_names()
        label = None
        if self.take("WITH LABEL"):
            label = self.text() if self._curr.token_type == TokenType.STRING else self.name()
        has_columns = self.sees("(") and not any(map(self.sees, ("( SELECT", "( WITH", "( (")))
        columns = self.names() if has_columns else None
        source = self.listed(lambda: self.bracketed(self._cell)) if self.take_any("VALUES", "VALUE") else self.query()
        if self.take("ON DUPLICATE KEY"):
            self.refuse("ON DUPLICATE KEY UPDATE", "An INSERT into a UNIQUE table replaces the row with its key")
        digest = hashlib.sha256("\0".join(token.text for token in self._tokens).encode(errors="replace")).digest()
        return s.Insert(table, is_overwrite, partitions, label, columns, source, digest)

    def _target(self) -> exp.Table:
        start, name = self._index, self.table_name()
        table = exp.Table(this=exp.to_identifier(name.table, True), db=exp.to_identifier(name.database, True))
        if name.database and self.catalog != INTERNAL_CATALOG and "." not in name.database:
            table.set("catalog", exp.to_identifier(INTERNAL_CATALOG))
        table.this.meta.update(start=self._tokens[start].start, end=self._prev.end)
        if partitions := self.partition_names():
            table.meta[s.PARTITIONS] = partitions
        if self.take("AS") or (self._curr.token_type in (TokenType.VAR, TokenType.IDENTIFIER) and not self.sees("TO")):
            table.set("alias", exp.TableAlias(this=exp.to_identifier(self.name(), True)))
        return table

    def _change(self, table: exp.Table, assignments: dict[str, exp.Expr] | None) -> s.Change:
        select = exp.Select(from_=exp.From(this=table))
        if self.take("USING" if assignments is None else "FROM"):
            first = self._parse_table() or self.fail("Expected a table")
            joins = [exp.Join(this=first), *self._parse_joins()]
            if any(each.this.alias_or_name == table.alias_or_name for each in joins):  # the target is among them
                select.set("from_", exp.From(this=joins.pop(0).this))
            select.set("joins", joins)
        if self.take("WHERE"):
            select.set("where", exp.Where(this=self.value()))
        if clause := self.take_any("ORDER BY", "LIMIT"):
            self.refuse(f"{clause} in DELETE or UPDATE", "Pick the rows with WHERE key IN (SELECT ...)")
        return s.Change(table.copy(), s.Query(select, self.sql), assignments)

    def _delete(self) -> s.Change:
        self.expect("FROM")
        return self._change(self._target(), None)

    def _update(self) -> s.Change:
        def assignment() -> tuple[str, exp.Expr]:
            first = self._curr
            *qualifiers, column = self.listed(self.name, ".")
            if qualifiers and fold_identifier(qualifiers[-1]) not in map(fold_identifier, (table.name, table.alias)):
                self.fail(f"This UPDATE can set only columns of {table.alias_or_name}", first)
            self.expect("=")
            return column, self.value()

        table = self._target()
        self.expect("SET")
        return self._change(table, dict(self.listed(assignment)))

    def _outfile(self, query: s.Query) -> s.Export:
        path = self.text()
        named = {"format": self.name()} if self.take("FORMAT AS") else {}
        return s.Export(query, path, named | self.optional_properties())

    def _export(self) -> s.Export:
        self.expect("TABLE")
        select = exp.Select(expressions=[exp.Star()], from_=exp.From(this=self._target()))
        if self.take("WHERE"):
            select.set("where", exp.Where(this=self.value()))
        self.expect("TO")
        path, properties = self.text(), self.optional_properties()
        if names := properties.pop("columns", None):
            select.set("expressions", [exp.column(name.strip(), quoted=True) for name in names.split(",")])
        return s.Export(s.Query(select, self.sql), path, properties)


def _spelled(value: Any) -> list[tuple[TokenType, str]]:
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool):
        kinds = [
            (
                {None: TokenType.NULL, True: TokenType.TRUE, False: TokenType.FALSE}[value],
                str(value).replace("None", "NULL"),
            )
        ]
    elif isinstance(value, int | float | Decimal) and (isinstance(value, int) or math.isfinite(value)):
        digits = repr(value) if isinstance(value, float) else f"{Decimal(value):f}"
        if isinstance(value, float) and "e" not in digits:
            digits += "e0"  # Without an exponent it would be a decimal.
        kinds = [(TokenType.NUMBER, digits.lstrip("-"))]
        if digits.startswith("-"):
            kinds.insert(0, (TokenType.DASH, "-"))
    elif isinstance(value, str | date):
        if isinstance(value, datetime) and value.tzinfo is not None:
            value = value.astimezone(UTC).replace(tzinfo=None)
        kinds = [(TokenType.STRING, str(value))]
    elif isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim):
        items = value.tolist() if isinstance(value, np.ndarray) else value
        kinds = [each for item in items for each in (*_spelled(item), (TokenType.COMMA, ","))]
        kinds = [(TokenType.L_BRACKET, "["), *kinds[:-1], (TokenType.R_BRACKET, "]")]
    else:
        raise InputError(
            f"{value!r:.80} cannot be a parameter. Give text, a finite number, a date, a time, None or a list of those."
        )
    return kinds


def _tokens_for(value: Any, at: Token) -> Iterator[Token]:
    """A parameter becomes tokens, and so can never be read as SQL."""
    return (Token(kind, text, at.line, at.col, at.start, at.end) for kind, text in _spelled(value))


def _checked_tokens(sql: str) -> tuple[str, list[Token]]:
    """Also returns the text that the tokens are of."""
    if len(sql) > MAX_CHARACTERS:
        raise InputError(f"The SQL is longer than {MAX_CHARACTERS:,} characters. For many rows, use `shoal load`.")
    sql = open_version_comments(sql)
    return sql, tokenize(sql)


def _place_count(tokens: list[Token]) -> int:
    return sum(token.token_type == TokenType.PLACEHOLDER for token in tokens)


def count_parameters(sql: str) -> int:
    return _place_count(_checked_tokens(sql)[1])


def _counts_rows(tokens: list[Token], at: int) -> bool:
    """Whether a token is one of the numbers of a LIMIT."""
    before = [token.token_type for token in tokens[max(at - 3, 0) : at]]
    is_second = before[::2] == [TokenType.LIMIT, TokenType.COMMA]
    return is_second or before[-1:] in ([TokenType.LIMIT], [TokenType.OFFSET])


def stand_in_parameters(sql: str) -> list[int | None]:
    """Values with which a statement's columns can be found before its own are known."""
    tokens = _checked_tokens(sql)[1]
    places = (at for at, token in enumerate(tokens) if token.token_type == TokenType.PLACEHOLDER)
    return [0 if _counts_rows(tokens, at) else None for at in places]


def _as_row_count(value: Any) -> Any:
    """JavaScript's drivers send every number as a double, or else as text."""
    is_digits = isinstance(value, str) and value.isascii() and value.isdecimal() and len(value) < 20
    return int(value) if is_digits or (isinstance(value, float) and value.is_integer()) else value


def _is_vector(tokens: list[Token], at: int) -> bool:
    """Whether a token is all of the first argument of a function such as l2_distance, or follows a column there."""
    if at + 1 == len(tokens) or tokens[at + 1].token_type not in (TokenType.COMMA, TokenType.R_PAREN):
        return False
    start = at - 1
    if start > 0 and tokens[start].token_type == TokenType.COMMA:
        start -= 2
        while start > 1 and tokens[start].token_type == TokenType.DOT:
            start -= 2
    if start < 1 or tokens[start].token_type != TokenType.L_PAREN:
        return False
    return tokens[start - 1].token_type == TokenType.VAR and tokens[start - 1].text.lower() in VECTOR_FUNCTIONS


def _as_vector(value: Any) -> Any:
    """Such a function reads text as a vector. With a token for each number, parsing would outlast the search."""
    items = value.tolist() if isinstance(value, np.ndarray) else value
    is_plain = isinstance(items, list) and set(map(type, items)) == {float} and math.isfinite(sum(items))
    return repr(items) if is_plain else value


def _with_parameters(tokens: list[Token], parameters: Sequence[Any]) -> Iterator[Token]:
    unused = iter(parameters)
    for at, token in enumerate(tokens):
        if token.token_type != TokenType.PLACEHOLDER:
            yield token
        elif _counts_rows(tokens, at):
            yield from _tokens_for(_as_row_count(next(unused)), token)
        elif _is_vector(tokens, at):
            yield from _tokens_for(_as_vector(next(unused)), token)
        else:
            yield from _tokens_for(next(unused), token)


def _runs(tokens: list[Token]) -> Iterator[list[Token]]:
    """The tokens of each statement."""
    runs = groupby(tokens, lambda token: token.token_type == TokenType.SEMICOLON)
    return (list(run) for is_end, run in runs if not is_end)


def split_statements(sql: str) -> list[str]:
    sql = open_version_comments(sql)
    return [sql[run[0].start : run[-1].end + 1] for run in _runs(tokenize(sql))]


def parse(sql: str, parameters: Sequence[Any] = (), catalog: str = INTERNAL_CATALOG) -> list[Parsed]:
    """`catalog` is that of names without one. A query's tables stay as they were written."""
    sql, tokens = _checked_tokens(sql)
    if (count := _place_count(tokens)) != len(parameters):
        raise InputError(f"The SQL has {count} places for parameters (?), and {len(parameters)} were given.")
    values, has_hints, quotable = iter(parameters), "/*+" in sql, masked(sql, tokens)

    def parsed(run: list[Token]) -> Parsed:
        own = list(islice(values, _place_count(run))) if parameters else []
        text = sql[run[0].start : run[-1].end + 1]
        parser = StatementParser(dialect=DIALECT)
        parser.catalog = catalog
        statement = parser.read(list(_with_parameters(run, own)) if own else run, quotable)
        return Parsed(statement, text, own, hinted_variables(run) if has_hints else {})

    try:
        return list(map(parsed, _runs(tokens)))
    except (ParseError, RecursionError) as error:
        if isinstance(error, ParseError) and not isinstance(error.__context__, RecursionError):
            raise SqlSyntaxError(str(error)) from None
        raise InputError("The statement is nested too deeply. Split it up with WITH, or use IN for many ORs.") from None
