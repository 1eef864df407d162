"""The small steps that the statement parsers share. Keywords are matched by text, since few of Doris's are reserved."""

from collections.abc import Callable
from typing import NoReturn, TypeVar

from sqlglot import TokenType, exp

from shoal.expressions.dialect import ExpressionParser
from shoal.sql.parser.ast import MAXVALUE, Constants, Name, PartitionNames, Properties, Query

Item = TypeVar("Item")


class WordParser(ExpressionParser):
    def fail(self, message: str) -> NoReturn:
        self.raise_error(message)
        raise AssertionError

    def refuse(self, what: str, remedy: str = "See docs/sql.md") -> NoReturn:
        """Of the word just taken."""
        self._retreat(self._index - 1)
        self.fail(f"{what} is not supported. {remedy}")

    def sees(self, phrase: str) -> bool:
        start, is_there = self._index, self.take(phrase)
        self._retreat(start)
        return is_there

    def take(self, phrase: str) -> bool:
        """The tokenizer makes one token of some pairs of words, such as PARTITION BY."""
        start, wanted = self._index, phrase.split()
        while wanted and self._curr and self._curr.token_type not in (TokenType.STRING, TokenType.IDENTIFIER):
            words = self._curr.text.upper().split()
            if words != wanted[: len(words)]:
                break
            wanted = wanted[len(words) :]
            self._advance()
        if wanted:
            self._retreat(start)
        return not wanted

    def take_any(self, *phrases: str) -> str | None:
        return next((phrase for phrase in phrases if self.take(phrase)), None)

    def expect(self, *phrases: str) -> str:
        return self.take_any(*phrases) or self.fail(f"Expected {' or '.join(phrases)}")

    def name(self, what: str = "a name") -> str:
        token = self._curr
        is_word = bool(token) and token.token_type not in (TokenType.STRING, TokenType.NUMBER)
        if not is_word or not (
            token.token_type == TokenType.IDENTIFIER or token.text.replace("$", "_").replace("_", "a").isalnum()
        ):
            self.fail(f"Expected {what}")
        self._advance()
        return token.text if token.token_type == TokenType.IDENTIFIER else self._find_sql(token, token)

    def table_name(self) -> Name:
        parts = self.listed(lambda: self.name("a table's name"), ".")
        parts = parts[1:] if len(parts) == 3 and parts[0] == "internal" else parts
        return (
            Name(parts[0] if len(parts) == 2 else None, parts[-1])
            if len(parts) < 3
            else self.refuse("An external catalog")
        )

    def text(self) -> str:
        return self._prev.text if self._match(TokenType.STRING) else self.fail("Expected text in quotes")

    def integer(self) -> int:
        if not (self._curr and self._curr.text.isascii() and self._curr.text.isdecimal() and len(self._curr.text) < 19):
            self.fail("Expected a whole number")
        self._advance()
        return int(self._prev.text)

    def constant(self) -> str | None:
        if word := self.take_any("NULL", "MAXVALUE", "TRUE", "FALSE"):
            return {"NULL": None, "MAXVALUE": MAXVALUE, "TRUE": "1", "FALSE": "0"}[word]
        sign = (self.take_any("-", "+") or "").strip("+")
        if self._match(TokenType.NUMBER):
            return sign + self._prev.text
        return self._prev.text if not sign and self._match(TokenType.STRING) else self.fail("Expected a constant")

    def constants(self) -> Constants:
        return tuple(self.bracketed(self.constant)) if self.sees("(") else (self.constant(),)

    def listed(self, item: Callable[[], Item], separator: str = ",") -> list[Item]:
        items = [item()]
        while self.take(separator):
            items.append(item())
        return items

    def bracketed(self, item: Callable[[], Item]) -> list[Item]:
        """Perhaps none, and perhaps with a comma after the last."""
        self.expect("(")
        items = []
        while not self.take(")"):
            items.append(item())
            if not self.take(",") and not self.sees(")"):
                self.fail("Expected , or )")
        return items

    def names(self) -> tuple[str, ...]:
        return tuple(self.bracketed(self.name)) or self.fail("Expected at least one name before this")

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

    def value(self) -> exp.Expr:
        return self._parse_disjunction() or self.fail("Expected an expression")

    def query(self) -> Query:
        if not (self.sees("SELECT") or self.sees("WITH") or self.sees("(")):
            self.fail("Expected SELECT")
        start, tree = self._index, self._parse_statement()
        if not isinstance(tree, exp.Query):
            self._retreat(start)
            self.fail("Expected a query")
        return Query(tree, self.sql)
