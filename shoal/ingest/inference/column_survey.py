"""Works out a text column's type and spelling from all of its values, since the row that decides may be the last."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.column_type import ColumnType
from shoal.ingest.inference import amounts, dates, text_formats
from shoal.ingest.inference.text_formats import Spelling, Want
from shoal.types import dtypes

# Digits that name something, and would lose a part of themselves as a number: 007, a phone number, a long id.
_CODE = r"^-?0\d+$|^\+\d{8,}$|^\d{20,}$|^\d{5,}[eE]\d+$|" + dates.VERSION_NUMBER
_LONG_INTEGER = r"^-?\d{16,}$|^-?\d{1,3}(\D\d{3}){5,}$"
_FLOAT_ID = r"^-?\d+\.0+$|^-?\d{16,},0$|^-?\d([.,]\d+)?[eE]\+\d+$"
_DECIMAL_QUESTION = "could have a decimal mark or a thousands mark. Say which: --decimal . or --decimal ,"
_DATE_QUESTION = "could have the day or the month first. Say which: --date-order dmy or --date-order mdy"
_NO_UNIT = ""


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


def describe_type(dtype: ColumnType) -> str:
    words = {
        dtypes.BOOLEAN: "true or false",
        dtypes.DATE: "a date",
        dtypes.DATETIME: "a date or time",
    }
    return words.get(dtype) or ("a number" if dtype == dtypes.DOUBLE else f"a value of type {dtype}")


def _first_match(text: pa.Array, pattern: str) -> int | None:
    index: int = pc.index(pc.match_substring_regex(text, pattern), True).as_py()
    return None if index < 0 else index


def _first_fit(text: pa.Array, family: list[Spelling]) -> tuple[Spelling, pa.Array] | None:
    for candidate in family:
        if (values := candidate.try_parse(text)) is not None:
            return candidate, values
    return None


def _kind(spelling: Spelling) -> str:
    """A column may move on from one spelling to a wider one only within a kind."""
    if spelling.type.is_time:
        return "time"
    return "text" if spelling.type.is_text else "number"


def _may_have_units(want: Want | ColumnType) -> bool:
    if isinstance(want, Want):
        return want in (Want.ANY, Want.NUMBER)
    return want.is_number and want != dtypes.BOOLEAN


class ColumnSurvey:
    """Holds the narrowest spelling that fits so far. Conversion checks every row against the final one."""

    def __init__(self, name: str, want: Want | ColumnType, conventions: Collection[str]) -> None:
        self.name, self.want = name, want
        ruled_out = {text_formats.OPPOSITES[each] for each in conventions}
        self._candidates = [each for each in text_formats.candidates(want) if each.convention not in ruled_out]
        self._given = conventions
        self.spelling: Spelling | None = None  # None for text, and for a column without values
        self.is_text = False
        self.has_amounts = False  # some numbers have a unit, or are losses in brackets
        self.unit: str | None = None  # the currency or percent sign that its numbers carry
        self.proven: str | None = None  # a convention that some value leaves no doubt about
        self.problem: Problem | None = None
        self.surprise: Problem | None = None  # no error, but worth saying
        self._likely_type: ColumnType | None = None  # of most values, where some are bad
        self._doubt: Problem | None = None
        self._fitting_count = 0
        self._first_by_unit: dict[str, tuple[int, str]] = {}  # the row and the value
        # Those that fit so far, by convention. Whether 1.234 is whole is known only once that has been settled.
        self._whole = {each.convention: each for each in text_formats.GROUPED_INTEGERS}

    @property
    def is_finished(self) -> bool:
        return self.is_text or self.problem is not None

    @property
    def is_self_checking(self) -> bool:
        """Whether conversion would refuse any later value that could change what the survey has found so far."""
        if self.is_finished:
            return True
        if self.spelling is None or self.has_amounts or self.spelling in text_formats.GROUPED_NUMBERS:
            return False
        return self.proven is not None or text_formats.opposite(self.spelling) is None

    @property
    def may_yet_find_codes(self) -> bool:
        """A later 007 would make the column text, and yet convert to a number."""
        return self.want is Want.ANY and self.spelling is not None and not self.spelling.type.is_time

    def observe(self, raw: pa.Array, first_row: int) -> None:
        text = text_formats.tidy(raw)
        if text.null_count == len(text):
            return
        start = self._candidates.index(self.spelling) if self.spelling else 0
        family = [each for each in self._candidates[start:] if self._may_follow(each)]
        fit = _first_fit(text, family)
        bare = text
        units = None
        if fit is None and _may_have_units(self.want) and self._looks_like_amounts(text):
            self.has_amounts = True
            bare, units = amounts.without_units(text), amounts.units(text)
            family = [each for each in family if each in text_formats.NUMBERS] or family
            fit = _first_fit(bare, family)
        if fit is None:
            problem = self._find_problem(bare, family, first_row)
            if problem is None:
                self._become_text()
                return
            value = text[problem.row - first_row].as_py()  # as it stands in the file
            if self.want is Want.ANY and (self.unit or (units is not None and units.null_count < len(units))):
                self._become_text()  # 10%, 20% and control are labels
                self.surprise = Problem(problem.row, value, f"is not an amount, so {self.name} is text")
            else:
                self.problem = problem._replace(value=value)
            return
        candidate, values = fit
        if candidate is not text_formats.INTEGER:
            self._whole = {at: each for at, each in self._whole.items() if each.try_parse(bare) is not None}
        if self.want is Want.ANY and self._has_codes(bare, self._narrowest(candidate)):
            self._become_text()
            return
        self.spelling = candidate
        self._fitting_count += len(text) - text.null_count
        self._weigh_opposite(bare, text, values, first_row)
        if candidate in text_formats.NUMBERS:
            self._weigh_units(text, units, values, first_row)

    def settle(self, proven: Collection[str], presumed: Collection[str]) -> None:
        self._resolve_doubt(proven, presumed)
        if self.spelling:
            self.spelling = self._narrowest(self.spelling)

    @property
    def type(self) -> ColumnType | None:
        """The column's type, overlooking bad values, or None if it has no values."""
        if self.is_text:
            return dtypes.STRING
        if self.unit:  # the next file may have the cents that this one lacks
            return dtypes.DOUBLE
        return self.spelling.type if self.spelling else self._likely_type

    @property
    def reading(self) -> str | None:
        """What was made of the unit, for the user to check."""
        if not self.has_amounts or self.problem:
            return None
        if self.unit is None:
            return f"column {self.name}: numbers written as (5) or 5- are read as negative"
        if self.unit == amounts.PERCENT:
            return f"column {self.name}: percentages are read as fractions, so 5% is 0.05"
        return f"column {self.name}: amounts in {self.unit} are read as numbers"

    def _become_text(self) -> None:
        self.spelling, self.is_text, self._doubt = None, True, None
        self.has_amounts, self.unit = False, None

    def _looks_like_amounts(self, text: pa.Array) -> bool:
        """Whether the values are amounts of money or the like.

        Brackets mean a loss only beside other numbers. A column of (212) and (415) is something else.
        """
        if self.has_amounts or amounts.is_amount(text).true_count:
            return True
        loss_count: int = amounts.is_loss(text).true_count
        has_others = self._fitting_count > 0 or loss_count < len(text) - text.null_count
        return loss_count > 0 and (has_others or self.want is not Want.ANY)

    def _weigh_units(self, text: pa.Array, units: pa.Array | None, values: pa.Array, first_row: int) -> None:
        """A bare number may stand among amounts of a currency. Among percentages it could be 5 or 0.05, unless 0."""
        firsts = {}
        if _NO_UNIT not in self._first_by_unit:
            is_bare = pc.not_equal(values, 0) if units is None else pc.and_(pc.not_equal(values, 0), units.is_null())
            firsts[_NO_UNIT] = pc.index(is_bare, True).as_py()
        if units is not None:
            firsts |= {unit: pc.index(units, unit).as_py() for unit in pc.unique(units.drop_null())[:2].to_pylist()}
        for unit, index in firsts.items():
            if index >= 0:
                self._first_by_unit.setdefault(unit, (first_row + index, text[index].as_py()))
        self.unit = next(filter(None, self._first_by_unit), None)
        rivals = sorted(first for unit, first in self._first_by_unit.items() if unit or self.unit == amounts.PERCENT)
        if len(rivals) < 2:
            return
        (_, earlier), (row, later) = rivals[:2]
        if self.want is Want.ANY:
            self._become_text()
            self.surprise = Problem(row, later, f"and {earlier!r} differ in their unit, so {self.name} is text")
        else:
            self.problem = Problem(row, later, f"and {earlier!r} differ in their unit. Convert them to one")

    def _narrowest(self, spelling: Spelling) -> Spelling:
        return self._whole.get(spelling.convention, spelling)

    def _resolve_doubt(self, proven: Collection[str], presumed: Collection[str]) -> None:
        """Settles an ambiguous spelling by what the file's other columns prove, or else by what its format presumes."""
        if self._doubt is None or self.proven or self.problem or self.spelling is None:
            return
        ours = self.spelling.convention or ""
        if self.unit not in (None, amounts.PERCENT) and ours not in self._whole:
            presumed = ()  # money seldom has three decimals, so €1.234 may be a thousand in any file
        sides = {ours, text_formats.OPPOSITES[ours]}
        known = sides.intersection(proven) or sides.intersection(presumed, [ours])
        if len(known) != 1:
            self.problem = self._doubt
        elif ours not in known:
            self.spelling = text_formats.opposite(self.spelling)

    def _may_follow(self, candidate: Spelling) -> bool:
        if self.proven and candidate.convention == text_formats.OPPOSITES[self.proven]:
            return False
        return self.spelling is None or _kind(candidate) == _kind(self.spelling)

    @staticmethod
    def _has_codes(text: pa.Array, candidate: Spelling) -> bool:
        if candidate.type in (dtypes.BOOLEAN, dtypes.STRING):
            return False
        if candidate.type.is_time and candidate.convention is None:
            return False
        return _first_match(text, f"{_CODE}|{_LONG_INTEGER}" if candidate.type == dtypes.DOUBLE else _CODE) is not None

    def _weigh_opposite(self, bare: pa.Array, text: pa.Array, values: pa.Array, first_row: int) -> None:
        assert self.spelling is not None
        rival = text_formats.opposite(self.spelling)
        if rival is None or self.proven or self.spelling.convention in self._given:
            return
        if (other := rival.try_parse(bare)) is None:
            self.proven = self.spelling.convention
        elif self._doubt is None and (index := pc.index(pc.not_equal(values, other), True).as_py()) >= 0:
            question = _DATE_QUESTION if self.spelling.type.is_time else _DECIMAL_QUESTION
            self._doubt = Problem(first_row + index, text[index].as_py(), question)

    def _find_problem(self, text: pa.Array, family: list[Spelling], first_row: int) -> Problem | None:
        """Finds the value to blame when no spelling fits them all.

        Either the column is text, or some of its values are bad.
        """
        if self.want in (Want.LABEL, dtypes.STRING):
            return None
        if self.want is Want.KEY:
            return self._find_id_problem(text, first_row)
        counts = [each.matches(text).true_count for each in family]
        is_minority = 2 * (self._fitting_count + max(counts)) <= self._fitting_count + len(text) - text.null_count
        if self.want is Want.ANY and is_minority:
            return None
        tied = [each for each, count in zip(family, counts, strict=True) if count == max(counts)]
        index, best = max(((first_failure(text, each.parse), each) for each in tied), key=lambda pair: pair[0])
        if self.want is Want.ANY and (best.type.is_text or self._has_codes(text, best)):
            return None
        self._likely_type = best.type
        kind = describe_type(dtypes.DOUBLE if best.type == dtypes.BIGINT else best.type)
        if self.want is Want.ANY:
            remedy = f", as most of the column's values are. Correct it, or keep them as text: --type {self.name}=text"
        else:
            remedy = ". Correct it, or leave the field empty"
        return Problem(first_row + index, text[index].as_py(), f"is not {kind}{remedy}")

    def _find_id_problem(self, text: pa.Array, first_row: int) -> Problem | None:
        """Ids that are not all integers are text, unless they are numbers that have been through a float."""
        odd = first_failure(text, text_formats.FLOAT_ID.parse)
        if 2 * (self._fitting_count + text_formats.FLOAT_ID.matches(text).true_count) > self._fitting_count + len(text):
            self.surprise = Problem(first_row + odd, text[odd].as_py(), "makes the ids text")
        index = _first_match(text[odd:], _FLOAT_ID)
        if index is None or pc.all(pc.match_substring_regex(text, rf"{_FLOAT_ID}|^-?\d+(,0)?$")).as_py() is False:
            return None
        complaint = "is an id saved as a float, which may have lost digits. Export the ids as integers or as text"
        return Problem(first_row + odd + index, text[odd + index].as_py(), complaint)
