"""CSV and TSV. Every field is read as text; the survey decides what it means."""

import atexit
import csv
import time
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from itertools import islice
from weakref import WeakSet

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shoal.catalog.schema import MAX_COLUMN_COUNT
from shoal.editlog.errors import InputError
from shoal.ingest.inference import text_formats, totals_row
from shoal.ingest.inference.csv_header import SEPARATORS, find_header
from shoal.ingest.sources.base import ReadOptions
from shoal.ingest.sources.file import MAX_LINE_BYTES, FileInput, open_text
from shoal.ingest.sources.find import FoundFile

NULL_MARKS = ["", "\\N", "null", "NULL"]
_HEAD_CHARACTERS = 1 << 20
_HEAD_LINE_COUNT = 2000
_PARSER_EXIT_SECONDS = 0.25
_JUDGES = WeakSet[Callable[[pyarrow.csv.InvalidRow], str]]()


class DelimitedInput(FileInput):
    is_text = True

    def __init__(self, file: FoundFile, options: ReadOptions, separators: str = SEPARATORS) -> None:
        super().__init__(file, options)
        lines = self._head()
        self._header = find_header(lines, separators, options.expected_columns, self.name, self._place)
        if len(self._header.names) > MAX_COLUMN_COUNT:
            raise InputError(f"{self.name} has over {MAX_COLUMN_COUNT:,} columns. Check its line ends.")
        self._header_bytes = len("".join(lines[: self._header.line_count]).encode())
        if self._header.skipped_count:
            self.note(f"{self.name}: the header is on {self._place(self._header.line_count)}")
        # In a file with semicolons, 1.234 is as likely to be a thousand as a one.
        self.presumed_conventions = () if self._header.separator == ";" else (".",)
        self._field_names = [name or f"column{index + 1}" for index, name in enumerate(self._header.names)]
        self._data_count: int | None = None  # of the rows above any totals; known once the end has been read

    @cached_property
    def _file_schema(self) -> pa.Schema:
        """A column with neither a name nor values is what a separator at the end of each line leaves."""
        unused = {name for name, given in zip(self._field_names, self._header.names, strict=True) if not given}
        if unused:
            for batch in self._checked(self._file_batches(sorted(unused))):
                unused = {name for name in unused if batch.column(name).null_count == len(batch)}
                if not unused:
                    break
        return pa.schema([(name, pa.string()) for name in self._field_names if name not in unused])

    def locate(self, row: int) -> str:
        record = next(islice(self._numbered_records(), row, None), None)
        return self._place(record[0]) if record else "an unknown line"

    def _place(self, line: int) -> str:
        return f"line {line}"

    def _head(self) -> list[str]:
        lines, size = [], 0
        for line in islice(self._lines(), _HEAD_LINE_COUNT):
            lines.append(line)
            if (size := size + len(line)) >= _HEAD_CHARACTERS:
                break
        return lines

    def _file_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        chosen = [self._field_names.index(name) for name in columns]
        for batch in self._without_total(self._rows()):
            arrays = batch.select(chosen).columns
            yield pa.record_batch(list(map(_unspaced, arrays)) if self._header.is_spaced else arrays, list(columns))

    def _without_total(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        last, first_row = None, 0
        for batch in filter(len, batches):
            if last is not None and len(batch) <= totals_row.MAX_FOOTER_ROWS:  # it may be the end of a footer
                last = pa.concat_batches([last, batch])
                continue
            if last is not None:
                yield last
                first_row += len(last)
            last = batch
        if last is not None:
            if self._data_count is None:
                self._data_count = self._count_data(last, first_row)
            yield last[: self._data_count - first_row]

    def _count_data(self, last: pa.RecordBatch, first_row: int) -> int:
        """How many rows come before the file's totals. Only a last row that is labelled so costs another pass."""
        if (total := totals_row.find_total(last)) is None:
            return first_row + len(last)
        count = first_row + total.row
        if totals_row.adds_up(total, self._first_rows(count)):
            self.note(f"{self.name}: the row {total.label!r} at the end is left out, as it holds totals")
            return count
        subtotal = totals_row.first_subtotal(total, self._first_rows(count))
        if subtotal and subtotal[1] != total.label:  # a label that recurs is a kind of row
            raise InputError(
                f"{self.name}, {self.locate(subtotal[0])}: {subtotal[1][:80]!r} is a subtotal, "
                "which would be counted as data. Remove the rows of subtotals and totals."
            )
        self.note(
            f"{self.name}: the row {total.label!r} at the end is not the sum of the others, so it is read as data"
        )
        return first_row + len(last)

    def _first_rows(self, count: int) -> Iterator[pa.RecordBatch]:
        for batch in self._rows():
            yield batch[:count]
            count = max(count - len(batch), 0)

    def _rows(self) -> Iterator[pa.RecordBatch]:
        """Yields the rows with all their fields. Blank rows, and rows of bare separators, are left out."""
        positions = [str(index) for index in range(len(self._field_names))]
        separator = self._header.separator

        with open_text(self.path) as probe:
            head = probe.read(len(BOM_UTF8) + self._header_bytes + 1)
        start_bytes = self._header_bytes + (len(BOM_UTF8) if head.startswith(BOM_UTF8) else 0)
        if len(head) <= start_bytes:  # Arrow refuses to parse nothing.
            return
        stream = open_text(self.path)  # closed by its last reference, since the parser reads ahead on a thread
        stream.read(start_bytes)
        last_value = None
        try:
            for batch in pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(use_threads=False, block_size=MAX_LINE_BYTES, column_names=positions),
                pyarrow.csv.ParseOptions(
                    delimiter=separator, newlines_in_values=True, invalid_row_handler=_judge(separator)
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(positions, pa.string()), null_values=NULL_MARKS, strings_can_be_null=True
                ),
            ):
                last_value = batch.columns[-1][-1].as_py() if len(batch) else last_value
                yield _without_blank_rows(batch)
        except pa.ArrowInvalid as error:
            raise self._find_malformed(is_strict=False) or self.unreadable(error) from error
        # A quote left open in the last column swallows the rest of the file, and Arrow does not object.
        if {"\r", "\n"} & set(last_value or "") and (malformed := self._find_malformed(is_strict=True)):
            raise malformed

    def _numbered_records(self, *, is_strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Yields each row with the line that it starts on, and no fields if it cannot be parsed.

        This is slow, and only for errors.
        """
        line, row_size = self._header.line_count + 1, 0

        def body() -> Iterator[str]:
            nonlocal row_size
            for text in islice(self._lines(), self._header.line_count, None):
                if (row_size := row_size + len(text)) > MAX_LINE_BYTES:  # quoted line ends let a row span lines
                    raise csv.Error
                yield text

        usual_limit = csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
        reader = csv.reader(body(), delimiter=self._header.separator, strict=is_strict)
        try:
            for fields in reader:
                if any(field.strip() and field not in NULL_MARKS for field in fields):
                    yield line, fields
                line = self._header.line_count + reader.line_num + 1
                row_size = 0
        except csv.Error:
            yield line, []
        finally:
            csv.field_size_limit(usual_limit)  # it is the host program's

    def _find_malformed(self, *, is_strict: bool) -> InputError | None:
        width = len(self._field_names)
        for line, fields in self._numbered_records(is_strict=is_strict):
            if not fields:
                return InputError(
                    f"{self.name}, line {line}: a quote is never closed, or the row is over "
                    f"{MAX_LINE_BYTES >> 20} MB. Correct the line."
                )
            if len(fields) != width:
                return InputError(
                    f"{self.name}, line {line}: there are {len(fields)} fields, but the header has {width}. Correct "
                    f"the line; a value with {self._header.separator!r} in it needs a double quote at each end."
                )
        return None


def _judge(separator: str) -> Callable[[pyarrow.csv.InvalidRow], str]:
    """Makes the parser's handler for rows of another width, which lets only blank ones pass."""

    def judge(row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.replace(separator, "").strip() else "skip"

    _JUDGES.add(judge)
    return judge


@atexit.register
def _wait_for_parsers() -> None:
    """A parser's own thread may be the last to hold its handler. If it lets go while Python shuts down, that aborts."""
    deadline = time.monotonic() + _PARSER_EXIT_SECONDS
    while _JUDGES and time.monotonic() < deadline:
        time.sleep(0.001)


def _unspaced(text: pa.Array) -> pa.Array:
    text = pc.utf8_ltrim(text, " ")
    return pc.if_else(pc.is_in(text, value_set=pa.array(NULL_MARKS)), None, text)


def _without_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    def is_blank(column: pa.Array) -> pa.Array:
        return pc.utf8_is_space(column).fill_null(True)

    first = batch.column(0)
    if not first.null_count and text_formats.trimmed(first) is first:
        return batch
    if not is_blank(first).true_count:
        return batch
    return batch.filter(pc.invert(reduce(pc.and_, map(is_blank, batch.columns))))
