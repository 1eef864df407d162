"""Works out a text column's type and spelling from all of its values, since the row that decides may be the last."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shoal.expressions import types
from shoal.storage.inputs import dates, spellings
from shoal.storage.inputs.spellings import Spelling, Want

# Digits that name something, and would lose a part of themselves as a number: 007, a phone number, a long id.
_CODE = r"^-?0\d+$|^\+\d{8,}$|^\d{20,}$|^\d{5,}[eE]\d+$|" + dates.VERSION_NUMBER
_LONG_INTEGER = r"^-?\d{16,}$|^-?\d{1,3}(\D\d{3}){5,}$"
_FLOAT_ID = r"^-?\d+\.0+$|^-?\d([.,]\d+)?[eE]\+\d+$"
_DECIMAL_QUESTION = "could have a decimal mark or a thousands mark. Say which: --decimal . or --decimal ,"
_DATE_QUESTION = "could have the day or the month first. Say which: --date-order dmy or --date-order mdy"


class Problem(NamedTuple):
    row: int
    value: object
    complaint: str  # follows the value in a sentence


def first_failure(values: pa.Array, convert: Callable[[pa.Array], object]) -> int:
    """The index of the first value that a conversion refuses, found by halving."""
    start, stop = 0, len(values)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            convert(values[start:middle])
            start = middle
        except pa.ArrowInvalid:
            stop = middle
    return start


def describe_type(type_name: str) -> str:
    words = {types.BOOLEAN: "true or false", types.DATE: "a date", types.DATETIME: "a date or time"}
    return words.get(type_name) or ("a number" if type_name == types.DOUBLE else f"a value of type {type_name}")


def _first_match(text: pa.Array, pattern: str) -> int | None:
    index: int = pc.index(pc.match_substring_regex(text, pattern), True).as_py()
    return None if index < 0 else index


class ColumnSurvey:
    """Holds the narrowest spelling that fits so far. Conversion checks every row against the final one."""

    def __init__(self, name: str, want: Want | str, conventions: Collection[str]) -> None:
        self.name, self.want = name, want
        ruled_out = {spellings.OPPOSITES[each] for each in conventions}
        self._candidates = [each for each in spellings.candidates(want) if each.convention not in ruled_out]
        self._given = conventions
        self.spelling: Spelling | None = None  # None for text, and for a column without values
        self.is_text = not self._candidates
        self.proven: str | None = None  # a convention that some value leaves no doubt about
        self.problem: Problem | None = None
        self.surprise: Problem | None = None  # no error, but worth saying
        self.likely_type: str | None = None  # of most values, where some are bad
        self._doubt: Problem | None = None
        self._fitting_count = 0
        # Those that fit so far, by convention. Whether 1.234 is whole is known only once that has been settled.
        self._whole = {each.convention: each for each in spellings.GROUPED_INTEGERS}

    @property
    def is_finished(self) -> bool:
        return self.is_text or self.problem is not None

    def observe(self, raw: pa.Array, first_row: int) -> None:
        text = spellings.tidy(raw, is_key=self.want is Want.KEY)
        if text.null_count == len(text):
            return
        start = self._candidates.index(self.spelling) if self.spelling else 0
        family = [each for each in self._candidates[start:] if self._may_follow(each)]
        for candidate in family:
            if (values := candidate.try_parse(text)) is not None:
                if candidate is not spellings.INTEGER:
                    self._whole = {at: each for at, each in self._whole.items() if each.try_parse(text) is not None}
                if self.want is Want.ANY and self._has_codes(text, self._narrowest(candidate)):
                    break
                self.spelling = candidate
                self._fitting_count += len(text) - text.null_count
                self._weigh_opposite(text, values, first_row)
                return
        else:
            self.problem = self._find_problem(text, family, first_row)
        if self.problem is None:
            self.spelling, self.is_text, self._doubt = None, True, None

    def settle(self, proven: Collection[str], presumed: Collection[str]) -> None:
        self._resolve_doubt(proven, presumed)
        self.spelling = self.spelling and self._narrowest(self.spelling)

    def _narrowest(self, spelling: Spelling) -> Spelling:
        return self._whole.get(spelling.convention, spelling)

    def _resolve_doubt(self, proven: Collection[str], presumed: Collection[str]) -> None:
        """By what the file's other columns prove, else by what its format presumes."""
        if self._doubt is None or self.proven or self.problem or self.spelling is None:
            return
        ours = self.spelling.convention or ""
        sides = {ours, spellings.OPPOSITES[ours]}
        known = sides.intersection(proven) or sides.intersection(presumed, [ours])
        if len(known) != 1:
            self.problem = self._doubt
        elif ours not in known:
            self.spelling = spellings.opposite(self.spelling)

    def _may_follow(self, candidate: Spelling) -> bool:
        if self.proven and candidate.convention == spellings.OPPOSITES[self.proven]:
            return False
        return self.spelling is None or (candidate.type in types.TIMES) == (self.spelling.type in types.TIMES)

    @staticmethod
    def _has_codes(text: pa.Array, candidate: Spelling) -> bool:
        if candidate.type == types.BOOLEAN or (candidate.type in types.TIMES and candidate.convention is None):
            return False
        return _first_match(text, f"{_CODE}|{_LONG_INTEGER}" if candidate.type == types.DOUBLE else _CODE) is not None

    def _weigh_opposite(self, text: pa.Array, values: pa.Array, first_row: int) -> None:
        assert self.spelling is not None
        rival = spellings.opposite(self.spelling)
        if rival is None or self.proven or self.spelling.convention in self._given:
            return
        if (other := rival.try_parse(text)) is None:
            self.proven = self.spelling.convention
        elif self._doubt is None:
            differs = pc.and_(pc.not_equal(values, other), pc.equal(values, values))  # NaN differs from itself
            if (index := pc.index(differs, True).as_py()) >= 0:
                question = _DATE_QUESTION if self.spelling.type in types.TIMES else _DECIMAL_QUESTION
                self._doubt = Problem(first_row + index, text[index].as_py(), question)

    def _find_problem(self, text: pa.Array, family: list[Spelling], first_row: int) -> Problem | None:
        """No spelling fits every value. Either the column is text, or some of its values are bad."""
        if self.want is Want.LABEL:
            return None
        if self.want is Want.KEY:
            if 2 * (self._fitting_count + family[0].matches(text).true_count) > self._fitting_count + len(text):
                odd = first_failure(text, family[0].parse)
                self.surprise = Problem(first_row + odd, text[odd].as_py(), "makes the ids text")
            index = _first_match(text, _FLOAT_ID)
            if index is None or pc.all(pc.match_substring_regex(text, rf"{_FLOAT_ID}|^-?\d+$")).as_py() is False:
                return None
            complaint = "is an id saved as a float, which may have lost digits. Export the ids as integers or as text"
            return Problem(first_row + index, text[index].as_py(), complaint)
        counts = [each.matches(text).true_count for each in family]
        tied = [each for each, count in zip(family, counts, strict=True) if count == max(counts)]
        index, best = max(((first_failure(text, each.parse), each) for each in tied), key=lambda pair: pair[0])
        if self.want is Want.ANY:
            is_minority = 2 * (self._fitting_count + max(counts)) <= self._fitting_count + len(text) - text.null_count
            if is_minority or self._has_codes(text, best):
                return None
        self.likely_type = best.type
        kind = describe_type(types.DOUBLE if best.type == types.BIGINT else best.type)
        if self.want is Want.ANY:
            remedy = f", as most of the column's values are. Correct it, or keep them as text: --type {self.name}=text"
        else:
            remedy = ". Correct it, or leave the field empty"
        return Problem(first_row + index, text[index].as_py(), f"is not {kind}{remedy}")
