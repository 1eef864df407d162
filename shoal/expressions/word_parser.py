"""Small steps for parsers of Doris's words. Keywords are matched by text, since few of Doris's are reserved."""

from collections.abc import Callable
from typing import NoReturn, TypeVar

from sqlglot import TokenType, exp

from shoal.editlog.errors import NotSupportedError
from shoal.expressions.dialect import ExpressionParser, pointing_at

Item = TypeVar("Item")


class WordParser(ExpressionParser):
    def refuse(self, what: str, remedy: str = "See docs/sql.md") -> NoReturn:
        """Raises, pointing at the word just taken, to say that it is not supported."""
        self._retreat(self._index - 1)
        placed = pointing_at(self.sql, self._curr.start, self._curr.end, f"{what} is not supported. {remedy}")
        raise NotSupportedError(str(placed))

    def sees(self, phrase: str) -> bool:
        start, is_there = self._index, self.take(phrase)
        self._retreat(start)
        return is_there

    def take(self, phrase: str) -> bool:
        """Takes a phrase if it comes next.

        The tokenizer makes one token of some pairs of words, such as PARTITION BY.
        """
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

    def text(self) -> str:
        return self._prev.text if self._match(TokenType.STRING) else self.fail("Expected text in quotes")

    def integer(self, digits: int = 18) -> int:
        if not (
            self._curr and self._curr.text.isascii() and self._curr.text.isdecimal() and len(self._curr.text) <= digits
        ):
            self.fail("Expected a whole number")
        self._advance()
        return int(self._prev.text)

    def listed(self, item: Callable[[], Item], separator: str = ",") -> list[Item]:
        items = [item()]
        while self.take(separator):
            items.append(item())
        return items

    def bracketed(self, item: Callable[[], Item]) -> list[Item]:
        """Parses a list in brackets, which may be empty or have a comma after its last item."""
        self.expect("(")
        items = []
        while not self.take(")"):
            items.append(item())
            if not self.take(",") and not self.sees(")"):
                self.fail("Expected , or )")
        return items

    def one_or_more(self, item: Callable[[], Item]) -> tuple[Item, ...]:
        return tuple(self.bracketed(item)) or self.fail("Expected something in the brackets before this")

    def names(self) -> tuple[str, ...]:
        return self.one_or_more(self.name)

    def value(self) -> exp.Expr:
        return self._parse_disjunction() or self.fail("Expected an expression")
