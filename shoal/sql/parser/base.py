"""The clauses that the statement parsers share: names of tables and partitions, constants, properties and queries."""

from typing import Any

from sqlglot import TokenType, exp

from shoal.catalog.schema import INTERNAL_CATALOG
from shoal.expressions.word_parser import WordParser
from shoal.sql.parser.ast import (
    AS_OF,
    INDEX,
    INFORMATION_SCHEMA,
    MAXVALUE,
    PARTITIONS,
    TABLETS,
    AsOf,
    Constants,
    Name,
    PartitionNames,
    Properties,
    Query,
    in_catalog,
)
from shoal.sql.parser.secrets import MASK


class ClauseParser(WordParser):
    catalog = INTERNAL_CATALOG  # the session's, in which a name without one is

    def table_name(self) -> Name:
        *places, table = self.listed(lambda: self.name("a table's name"), ".")
        if len(places) > 2:
            self.fail("A table's name is at most catalog.database.table", self._prev)
        if len(places) == 1 and places[0].lower() != INFORMATION_SCHEMA:
            places.insert(0, self.catalog)
        return Name(in_catalog(*places) if len(places) == 2 else next(iter(places), None), table)

    def text_since(self, start: int) -> str:
        tokens = self._tokens[start : self._index]
        if any(self.sql[token.start : token.end + 1] == "?" for token in tokens):
            self.fail("A statement that is kept cannot have parameters. Write their values into it", tokens[0])
        if any(token.token_type == TokenType.STRING and self.sql[token.start] == MASK for token in tokens):
            self.fail("A statement that is kept cannot have a key. Use CREATE CATALOG, or the environment", tokens[0])
        return self._find_sql(tokens[0], tokens[-1])

    def constant(self) -> str | None:
        if word := self.take_any("NULL", "MAXVALUE", "TRUE", "FALSE"):
            return {"NULL": None, "MAXVALUE": MAXVALUE, "TRUE": "1", "FALSE": "0"}[word]
        sign = (self.take_any("-", "+") or "").strip("+")
        if self._match(TokenType.NUMBER):
            return sign + self._prev.text
        return self._prev.text if not sign and self._match(TokenType.STRING) else self.fail("Expected a constant")

    def constants(self) -> Constants:
        return self.one_or_more(self.constant) if self.sees("(") else (self.constant(),)

    def properties(self) -> Properties:
        def pair() -> tuple[str, str]:
            key = self.text() if self._curr.token_type == TokenType.STRING else self.name("a property")
            self.expect("=")
            return key.strip().lower(), self.constant() or ""

        return dict(self.bracketed(pair))

    def optional_properties(self) -> Properties:
        return self.properties() if self.take("PROPERTIES") else {}

    def partition_names(self) -> PartitionNames | None:
        are_temporary = self.take("TEMPORARY")
        if not self.take_any("PARTITIONS", "PARTITION"):
            return self.fail("Expected PARTITION") if are_temporary else None
        if self.take("( * )"):
            return PartitionNames((), are_temporary)
        return PartitionNames(self.names() if self.sees("(") else (self.name(),), are_temporary)

    def moment(self) -> AsOf:
        is_time = self.expect("TIME", "VERSION") == "TIME"
        self.take("AS OF")
        if not is_time:
            return AsOf(None, self.text() if self._curr.token_type == TokenType.STRING else self.integer(digits=19))
        self.take_any("TIMESTAMP", "DATETIME")
        if self._curr.token_type != TokenType.STRING:
            self.fail("Expected a time in quotes, as in '2026-01-31 14:30:00'")
        return AsOf(self.text(), None)

    def _take_as_of(self, table: Any) -> None:
        if table and AS_OF not in table.meta and (self.sees("FOR TIME AS OF") or self.sees("FOR VERSION AS OF")):
            self.expect("FOR")
            table.meta[AS_OF] = self.moment()

    def _parse_table_parts(self, *arguments: Any, **keywords: Any) -> Any:
        """Doris lets a table's name be followed by one of its views, a moment, some partitions and some tablets."""
        table = super()._parse_table_parts(*arguments, **keywords)
        if table and self.take("INDEX"):
            table.meta[INDEX] = self.name("a materialized view's name")
        self._take_as_of(table)
        if table and any(map(self.sees, ("TEMPORARY PARTITION", "PARTITIONS (", "PARTITION"))):
            table.meta[PARTITIONS] = self.partition_names()
        if table and self.sees("TABLET ("):
            self.expect("TABLET")
            table.meta[TABLETS] = self.one_or_more(self.integer)
        self._take_as_of(table)
        self.take("[ PREAGGOPEN ]")  # a hint that changes no result
        return table

    def _parse_star_ops(self) -> exp.Expr | None:
        """EXCEPT and REPLACE may come in either order. Before a query, EXCEPT is the set operation."""
        star = exp.Star().update_positions(self._prev)
        while not self.sees("EXCEPT ( SELECT") and (word := self.take_any("EXCEPT (", "EXCLUDE (", "REPLACE (")):
            for item in self.listed(lambda: self._parse_expression() or self.fail("Expected a column")):
                star.append("replace" if word == "REPLACE (" else "except_", item)
            self.expect(")")
        return star

    def query(self) -> Query:
        if not (self.sees("SELECT") or self.sees("WITH") or self.sees("(")):
            self.fail("Expected SELECT")
        start, tree = self._index, self._parse_statement()
        if not isinstance(tree, exp.Query):
            self._retreat(start)
            self.fail("Expected a query")
        return Query(tree, self.sql)
