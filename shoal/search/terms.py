"""A term is what an inverted index looks up: a word, a whole value, or a hash of an n-gram. It is text or an int64."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from shoal.editlog.errors import InputError
from shoal.native.working_arrays import Longs

Range = tuple[int, int]

_LAST_CHARACTER, _BEFORE_SURROGATES, _AFTER_SURROGATES = "\U0010ffff", "\ud7ff", "\ue000"


class Dictionary(Protocol):
    """The sorted terms of an index. All their occurrences are in one list, term after term."""

    def start_of(self, term: Any, *, is_after: bool = False) -> int:
        """Where the occurrences of a term begin or end, or would if it were there. None is after all terms."""

    def ranges_where(self, marks: Callable[[pa.Array], pa.BooleanArray]) -> list[Range]:
        """It reads every term."""


class TermTest(Protocol):
    def __hash__(self) -> int: ...

    def marks(self, terms: pa.Array) -> pa.BooleanArray: ...

    def ranges(self, dictionary: Dictionary) -> list[Range]:
        """Where the occurrences of the terms that pass are, in order."""


@dataclass(frozen=True)
class OneOf:
    values: tuple[Any, ...]

    @cached_property
    def _array(self) -> pa.Array:
        return pa.array(self.values)

    def marks(self, terms: pa.Array) -> pa.BooleanArray:
        if len(self.values) == 1:
            return pc.equal(terms, self._array[0])
        return pc.is_in(terms, self._array.cast(terms.type))

    def ranges(self, dictionary: Dictionary) -> list[Range]:
        return sorted({(dictionary.start_of(each), dictionary.start_of(each, is_after=True)) for each in self.values})


@dataclass(frozen=True)
class Between:
    low: Any
    high: Any = None  # It is excluded, and None is no end.

    def marks(self, terms: pa.Array) -> pa.BooleanArray:
        from_low = pc.greater_equal(terms, pa.scalar(self.low, terms.type))
        return from_low if self.high is None else pc.and_(from_low, pc.less(terms, pa.scalar(self.high, terms.type)))

    def ranges(self, dictionary: Dictionary) -> list[Range]:
        return [(dictionary.start_of(self.low), dictionary.start_of(self.high))]


@dataclass(frozen=True)
class Pattern:
    """A regular expression that matches anywhere in a term."""

    text: str

    def marks(self, terms: pa.Array) -> pa.BooleanArray:
        try:
            return pc.match_substring_regex(terms, f"(?s){self.text}")
        except pa.ArrowInvalid as error:
            raise InputError(
                f"MATCH_REGEXP cannot take {self.text[:80]!r}. {str(error).replace('(?s)', '')[:200]}"
            ) from None

    def ranges(self, dictionary: Dictionary) -> list[Range]:
        return dictionary.ranges_where(self.marks)


def has_surrogate(text: str) -> bool:
    return re.search("[\ud800-\udfff]", text) is not None


def escaped(text: str) -> str:
    """Spells text so that a regular expression takes each character as it is."""
    return "".join(f"\\x{{{ord(each):x}}}" for each in text)


def starting_with(prefix: str) -> Between:
    if not (stem := prefix.rstrip(_LAST_CHARACTER)):
        return Between(prefix)
    following = _AFTER_SURROGATES if stem[-1] == _BEFORE_SURROGATES else chr(ord(stem[-1]) + 1)
    return Between(prefix, stem[:-1] + following)


class Postings(Protocol):
    """Where the terms of one column occur in some rows: as an index has it, or as it has just been worked out."""

    @property
    def row_count(self) -> int: ...

    @property
    def validity(self) -> pa.BooleanArray | None:
        """Marks the rows that are not NULL, unless all are."""

    @property
    def lengths(self) -> Any:
        """How many words each row has, as a NumPy array."""

    def find(self, test: TermTest, *, is_sorted: bool = True) -> Longs:
        """The occurrences of the terms that pass."""
