"""What every input does the same way: settle its columns' types, and deliver rows of the types that a table has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shoal.capacity.units import format_bytes
from shoal.catalog.column_type import ColumnType
from shoal.editlog.errors import InputError
from shoal.ingest.inference import amounts, text_formats
from shoal.ingest.inference.column_survey import ColumnSurvey, Problem, describe_type, first_failure
from shoal.ingest.inference.text_formats import Spelling, Want
from shoal.recovery.progress import Progress, silent
from shoal.storage.format.reader import ValueRange
from shoal.types import arrow, dtypes
from shoal.types.identifiers import fold_header

Converter = Callable[[pa.Array], pa.Array]
LEAST_GLANCED_BYTES = 2 << 20
_GLANCED_ROWS = 2000
_ENCODED_TEXT = pa.dictionary(pa.int32(), pa.string())


class SurveyCutShortError(Exception):
    """A survey that stopped early has turned out wrong. Survey the input again, to its end."""


@dataclass(frozen=True)
class ReadOptions:
    decimal: str | None = None
    date_order: str | None = None
    expected_columns: tuple[str, ...] = ()  # names to look for: in a header below title rows, and in folders' names
    excluded_columns: tuple[str, ...] = ()
    most_bytes: int | None = None  # that one input may decode to
    progress: Progress = silent

    def __reduce__(self) -> tuple[object, ...]:
        """Leaves the progress callback out of a pickle, since it belongs to the process that shows it."""
        return ReadOptions, (
            self.decimal,
            self.date_order,
            self.expected_columns,
            self.excluded_columns,
            self.most_bytes,
        )

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"The decimal mark is . or , and not {self.decimal!r}.")
        if self.date_order not in (None, "dmy", "mdy"):
            raise InputError(f"The date order is dmy or mdy, and not {self.date_order!r}.")


class Target(NamedTuple):
    """A column that an input is asked to deliver."""

    name: str
    type: ColumnType  # a stored type
    is_key: bool = False
    remedy: str | None = None  # for a value that does not fit
    is_strict: bool = False  # text is trimmed, and NaN and infinity are refused
    may_be_encoded: bool = False  # text may come as a dictionary array
    is_nested: bool = False  # its text will be read as an array, a map or a struct


class Input(ABC):
    """One file or frame. It can be read several times, in bounded memory."""

    is_text = False  # its values are all text, and their types have to be worked out
    compression = 1  # about how many times larger its rows would be as text
    is_table = False  # it may be of any size, and is not read whole only to ask a question
    is_sparse = False  # a column that it does not mention is NULL, rather than a mistake
    presumed_conventions: tuple[str, ...] = (".",)

    def __init__(self, name: str, size_bytes: int, options: ReadOptions) -> None:
        self.name, self.size_bytes, self.options = name, size_bytes, options
        self.guesses: list[str] = []
        self.rows_read = self._passed_over_count = 0
        self._surveys: dict[str, ColumnSurvey] = {}
        self._cut_short: set[str] = set()  # the columns whose surveys stopped early
        self._nested: Collection[str] = ()  # the columns that `read` delivers for nested targets

    @property
    @abstractmethod
    def schema(self) -> pa.Schema:
        """The columns, under their trimmed names."""

    @property
    @abstractmethod
    def digest(self) -> bytes:
        """Returns a hash of the content, whatever its name or place."""

    @property
    def known_digests(self) -> list[bytes]:
        """Every digest under which an earlier load may have added these rows. The first is that of the bare file."""
        return [self.digest]

    @property
    def states(self) -> Sequence[int]:
        """For an input that grows: a hash of each beginning of it that it may once have been, and last of the whole."""
        return ()

    @property
    def partition_columns(self) -> Sequence[str]:
        """The columns whose one value comes from the name of a folder."""
        return ()

    @abstractmethod
    def raw_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]: ...

    def parts(self, encoded: Sequence[str]) -> Sequence["Input"]:
        """Cuts it into inputs that threads can read at once. Text in `encoded` is best read with a dictionary."""
        return [self]

    def value_range(self, target: Target) -> ValueRange | None:
        """The range of a column of times or numbers, if that is known without reading it."""
        return None

    def locate(self, row: int) -> str:
        """Where a row is, as a person would look for it."""
        return f"row {row + 1}"

    @cached_property
    def columns(self) -> list[str]:
        return list(self._names.values())

    @cached_property
    def _names(self) -> dict[str, str]:
        names: dict[str, str] = {}
        excluded = set(map(fold_header, self.options.excluded_columns))
        for name in self.schema.names:
            if fold_header(name) in excluded:
                continue
            if fold_header(name) in names:
                raise InputError(f"{self.name} has two columns named {name!r}. Rename one of them.")
            names[fold_header(name)] = name
        return names

    def own_name(self, name: str) -> str | None:
        return self._names.get(fold_header(name))

    def holds_text(self, name: str) -> bool:
        own = self.own_name(name)
        return own is not None and arrow.column_type(self.schema.field(own).type) == dtypes.STRING

    def unit(self, name: str) -> str | None:
        """Returns the currency or percent sign that a column's numbers carry. Call `survey` first."""
        survey = self._surveys.get(self.own_name(name) or "")
        return survey.unit if survey else None

    def spelling_of(self, own: str) -> str:
        """Tells how a column of text is read from any other way to read it. Call `survey` first."""
        survey = self._surveys.get(own)
        if survey is None or (spelling := survey.spelling) is None:
            return ""
        return f"{spelling.pattern} {spelling.convention} {survey.unit}"

    def note(self, guess: str) -> None:
        if guess not in self.guesses:
            self.guesses.append(guess)

    @property
    def was_cut_short(self) -> bool:
        """Whether the type of some column rests on its first rows alone."""
        return bool(self._cut_short)

    def _notes_of(self, survey: ColumnSurvey) -> list[str]:
        surprise = survey.surprise and f"{self.name}: {survey.surprise.value!r} {survey.surprise.complaint}"
        return [each for each in (surprise, survey.reading) if each]

    def is_untyped(self, own: str) -> bool:
        """Whether a column's type has yet to be worked out.

        A partition column has been given its type already, from the values of all the files.
        """
        return self.is_text and own not in self.partition_columns

    def survey(self, wants: Mapping[str, Want | ColumnType], used: Collection[str] | None = None) -> None:
        """Read the text columns among these to their end, or until each is known to be just text.

        A caller that will itself read all rows of the columns that it has `used` lets a large input's survey stop
        early, where reading checks the rest. It must be ready for `SurveyCutShortError`.
        """
        given = [each for each in (self.options.decimal, self.options.date_order) if each]
        surveys = {}
        for name, want in wants.items():
            if (own := self.own_name(name)) is None or not self.holds_text(own):
                continue
            # Where the source has types, its text is text unless something else is asked of it.
            if self.is_untyped(own) or want not in (Want.ANY, Want.KEY, Want.LABEL, dtypes.STRING):
                surveys[own] = ColumnSurvey(own, want, given)
        outdated = {note for own in surveys.keys() & self._surveys for note in self._notes_of(self._surveys[own])}
        self.guesses[:] = [each for each in self.guesses if each not in outdated]
        self._surveys |= surveys
        names = [name for name, survey in surveys.items() if not survey.is_finished]
        may_stop = used is not None and self.size_bytes >= LEAST_GLANCED_BYTES
        used_names = set(map(self.own_name, used or ()))
        self._cut_short -= surveys.keys()
        first_row = 0
        for batch in _with_short_first(self.raw_batches(names), may_stop) if names else ():
            for name in names:
                if not surveys[name].is_finished:
                    surveys[name].observe(_plain_text(batch.column(name)), first_row)
            first_row += len(batch)
            self.options.progress(f"Checking {self.name}", first_row, None)
            unfinished = [survey for survey in surveys.values() if not survey.is_finished]
            may_end = all(
                s.is_self_checking and not (s.may_yet_find_codes and s.name in used_names) for s in unfinished
            )
            if not unfinished or (may_stop and may_end):
                self._cut_short.update(survey.name for survey in unfinished)
                break
        proven = {survey.proven for survey in self._surveys.values() if survey.proven}
        for survey in surveys.values():
            survey.settle(proven, self.presumed_conventions)
            for note in self._notes_of(survey):
                self.note(note)

    def likely_type(self, name: str) -> ColumnType | None:
        """Returns a column's type, overlooking bad values, or None if it has no values. Call `survey` first."""
        own = self.own_name(name)
        if own is None:
            return None
        if (survey := self._surveys.get(own)) is None:
            return arrow.column_type(self.schema.field(own).type)
        return survey.type

    def checked_type(self, name: str, want: Want | ColumnType) -> ColumnType | None:
        """As `likely_type`, but raises for a column that cannot be loaded."""
        own = self.own_name(name)
        if own is None:
            return None
        self._check_column(own)
        dtype = self.likely_type(own)
        if want in (Want.ANY, Want.KEY, Want.LABEL) and self.schema.field(own).type == pa.uint64():
            is_signed = all((pc.max(batch[0]).as_py() or 0) < 2**63 for batch in self.raw_batches([own]))
            return dtypes.BIGINT if is_signed else dtypes.STRING
        return dtypes.BIGINT if want is Want.KEY and dtype and dtype.is_float else dtype

    def _check_column(self, own: str) -> None:
        if (survey := self._surveys.get(own)) and survey.problem:
            raise self._bad_value(own, survey.problem)
        arrow_type = self.schema.field(own).type
        if pa.types.is_binary(arrow_type):  # a table's BITMAP or HLL column
            raise InputError(f"Column {own} of {self.name} has the type {arrow_type}, which cannot be read here.")

    def survey_for(self, targets: Sequence[Target]) -> None:
        """Surveys those of the targets' columns that have not been surveyed yet."""
        self.survey({each.name: _want(each) for each in targets if self.own_name(each.name) not in self._surveys})

    def pass_over(self, row_count: int) -> int:
        """Up to so many of the first rows are not wanted. Returns how many `read` will leave out."""
        return 0

    def read(self, targets: Sequence[Target]) -> Iterator[pa.RecordBatch]:
        self.survey_for(targets)
        present = {target: own for target in targets if (own := self.own_name(target.name))}
        converters = {target: self._converter(own, target) for target, own in present.items()}
        self._nested = {own for target, own in present.items() if target.is_nested}
        self.rows_read, size_bytes = self._passed_over_count, 0
        for batch in self.raw_batches(list(dict.fromkeys(present.values())) or self.columns[:1]):
            arrays = [
                self._convert(batch.column(present[target]), converters[target], target)
                if target in present
                else pa.nulls(len(batch), arrow.data_type(target.type))
                for target in targets
            ]
            self.rows_read += len(batch)
            if (most_bytes := self.options.most_bytes) is not None:
                size_bytes += sum(each.nbytes for each in arrays)
                if size_bytes > most_bytes:
                    raise InputError(f"{self.name} is over {format_bytes(most_bytes)} when decoded. Send it in parts.")
            yield pa.record_batch(arrays, [target.name for target in targets])

    def _converter(self, own: str, target: Target) -> Converter:
        self._check_column(own)
        source_type = self.likely_type(own)
        if not self.holds_text(own):
            is_same_kind = source_type is None or dtypes.holding_both(source_type, target.type) is not None
            if not is_same_kind and not target.type.is_text:
                raise InputError(
                    f"Column {own} of {self.name} is {source_type}, but the table's is {target.type}. "
                    + (target.remedy or "Convert the column first.")
                )
            return partial(_cast_key if target.is_key else text_formats.cast_exactly, dtype=target.type)
        surveyed = self._surveys[own].spelling if own in self._surveys else None
        if target.type.is_text and own in self._cut_short:
            raise SurveyCutShortError
        if target.type.is_text:
            return _text_converter(surveyed, target) if self.is_untyped(own) else _unchanged
        if _want(target) is Want.KEY:
            if not self.is_untyped(own):
                return partial(text_formats.EXACT_INTEGER.parse, dtype=target.type)
            # Ids that are text as a whole are tried as floats too, so that the error names one that is truly odd.
            integers = text_formats.EXACT_INTEGER if surveyed is text_formats.EXACT_INTEGER else text_formats.FLOAT_ID
            return lambda text: integers.parse(text_formats.tidy(text), target.type)
        is_usable = surveyed is not None and (surveyed.type.is_time) == (target.type.is_time)
        spelling = surveyed if surveyed and is_usable else text_formats.candidates(target.type)[0]
        if is_usable and self._surveys[own].has_amounts:
            unit = self.unit(own)
            return lambda text: text_formats.parse_amounts(text_formats.tidy(text), spelling, unit, target.type)
        return lambda text: spelling.parse(text_formats.tidy(text), target.type)

    def _convert(self, raw: pa.Array, convert: Converter, target: Target) -> pa.Array:
        if (
            target.may_be_encoded
            and convert is _unchanged
            and raw.type == _ENCODED_TEXT
            and not raw.dictionary.null_count
        ):
            return raw
        raw = _plain_text(raw.dictionary_decode() if pa.types.is_dictionary(raw.type) else raw)
        try:
            values = convert(raw)
        except pa.ArrowInvalid:
            if self.own_name(target.name) in self._cut_short:
                raise SurveyCutShortError from None
            index = first_failure(raw, convert)
            remedy = target.remedy or f"Correct it, or load into a new table with --type {target.name}=TYPE."
            complaint = f"is not {describe_type(target.type)}. {remedy.rstrip('.')}"
        except pa.ArrowNotImplementedError as error:
            raise InputError(
                f"Column {target.name} of {self.name} cannot become {target.type}. Convert it first."
            ) from error
        else:
            if not target.is_strict or not target.type.is_float:
                return values
            if (index := pc.index(pc.is_finite(values), False).as_py()) < 0:
                return values
            complaint = "is not a finite number. Correct it, or leave the field empty"
        raise self._bad_value(target.name, Problem(self.rows_read + index, raw[index].as_py(), complaint))

    def _bad_value(self, column: str, problem: Problem) -> InputError:
        place = f"{self.name}, {self.locate(problem.row)}, column {column}"
        return InputError(f"{place}: {str(problem.value)[:80]!r} {problem.complaint.rstrip('.')}.")


def all_columns(inputs: Sequence[Input]) -> list[str]:
    """Returns the columns of all the inputs, in the first input's order and spelling."""
    names: dict[str, str] = {}
    for each in inputs:
        for name in each.columns:
            names.setdefault(fold_header(name), name)
    if not names and inputs[0].schema.names:
        raise InputError(f"Every column of {inputs[0].name} is excluded. Leave at least one in.")
    if not names:
        raise InputError(f"{inputs[0].name} is empty: it does not even name its columns. Export it again.")
    return list(names.values())


def settle_types(
    inputs: Sequence[Input], columns: Sequence[str], wants: Mapping[str, Want | ColumnType]
) -> dict[str, ColumnType]:
    """Chooses one type for each column of these inputs, which must have been surveyed."""
    settled = {}
    for column in columns:
        want = wants.get(column, Want.ANY)
        found = {source: each for source in inputs if (each := source.checked_type(column, want))}
        settled[column] = merge_types(list(found.values()), want)
        if any(each == dtypes.STRING and not source.holds_text(column) for source, each in found.items()):
            settled[column] = dtypes.STRING  # unsigned integers that are too large for BIGINT
        if want != dtypes.STRING and (conflict := unit_conflict(inputs, column)):
            if want is not Want.ANY:
                raise InputError(f"{conflict}. Convert them to one.")
            settled[column] = dtypes.STRING
            for source in inputs:
                source.guesses[:] = [each for each in source.guesses if not each.startswith(f"column {column}: ")]
            inputs[0].note(f"{conflict}, so it is text")
    return settled


def unit_conflict(inputs: Sequence[Input], column: str) -> str | None:
    """Says so if these surveyed inputs have a column's numbers in different units."""
    firsts: dict[str | None, Input] = {}
    for source in inputs:
        if (dtype := source.likely_type(column)) and dtype.is_number:
            firsts.setdefault(source.unit(column), source)
    if amounts.PERCENT not in firsts:  # bare numbers may go with a currency
        firsts.pop(None, None)
    if len(firsts) < 2:
        return None
    first, second, *_ = (f"{unit or 'no unit'} in {source.name}" for unit, source in firsts.items())
    return f"Column {column} has {first} and {second}"


def merge_types(found: Sequence[ColumnType], want: Want | ColumnType) -> ColumnType:
    """Where inputs disagree, ids and labels become text. Elsewhere the odd input's values will be refused by line."""
    if not found:
        empty: dict[Want | ColumnType, ColumnType] = {Want.NUMBER: dtypes.DOUBLE, Want.TIME: dtypes.DATE}
        return empty.get(want, dtypes.STRING if isinstance(want, Want) else want)
    merged, *others = sorted(found, key=lambda each: each == dtypes.STRING)
    for other in others:
        common = dtypes.holding_both(merged, other)
        if want in (Want.KEY, Want.LABEL) and (common is None or common == dtypes.DOUBLE != other):
            return dtypes.STRING
        merged = common or merged
    return merged


def _want(target: Target) -> Want | ColumnType:
    return Want.KEY if target.is_key and (target.type.is_integer or target.type.is_text) else target.type


def _text_converter(surveyed: Spelling | None, target: Target) -> Converter:
    """Returns the converter from a text file's column to a text column."""
    if surveyed is text_formats.FLOAT_ID:  # 1000.0 has to meet the 1000 of another input
        return lambda text: text_formats.FLOAT_ID.plain(text_formats.tidy(text))
    if surveyed is text_formats.TIME_OF_DAY:
        return text_formats.tidy
    if target.is_key or target.is_strict:
        return lambda text: text_formats.tidy_words(_trimmed(text))
    return text_formats.tidy_words


def _with_short_first(batches: Iterator[pa.RecordBatch], is_wanted: bool) -> Iterator[pa.RecordBatch]:
    if is_wanted and (first := next(batches, None)) is not None:
        yield from filter(len, (first[:_GLANCED_ROWS], first[_GLANCED_ROWS:]))
    yield from batches


def _unchanged(text: pa.Array) -> pa.Array:
    return text


def _plain_text(array: pa.Array) -> pa.Array:
    return array.cast(pa.string()) if arrow.column_type(array.type) == dtypes.STRING else array


def _trimmed(text: pa.Array) -> pa.Array:
    text = text_formats.trimmed(text)
    is_empty = pc.equal(pc.binary_length(text), 0)
    return pc.if_else(is_empty, None, text) if is_empty.true_count else text


def _cast_key(values: pa.Array, dtype: ColumnType) -> pa.Array:
    if pa.types.is_floating(values.type):  # as pandas holds integers with gaps
        exact_below = 2.0 ** (53 if values.type == pa.float64() else 24)
        if pc.any(pc.greater_equal(pc.abs(values.cast(pa.float64())), exact_below)).as_py():
            raise pa.ArrowInvalid("the float may have lost digits")
        values = values.cast(pa.int64())
    return text_formats.cast_exactly(values, dtype)
