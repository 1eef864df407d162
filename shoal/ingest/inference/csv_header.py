"""Finds a delimited file's separator and header, below whatever a spreadsheet or an exporter put above them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import dropwhile, islice
from typing import NamedTuple

from shoal.editlog.errors import InputError
from shoal.types.identifiers import fold_header

SEPARATORS = "\t;,|"  # in order of preference, since commas are also decimal marks
_SAMPLE_RECORDS = 200
_VALUE = re.compile(r"[-+]?\d[\d.,:/ TZ+-]*|true|false", re.IGNORECASE)


class Header(NamedTuple):
    separator: str
    names: list[str]  # one for each field; empty for a column without a name
    line_count: int  # up to and including the header
    skipped_count: int  # of the lines above it, those that said something
    is_spaced: bool  # a space follows each separator, and is no part of a value


class _Record(NamedTuple):
    last_line: int
    fields: list[str]

    @property
    def filled(self) -> list[str]:
        return [field for field in self.fields if field]


def _records(lines: Sequence[str], separator: str) -> list[_Record]:
    reader = csv.reader(lines, delimiter=separator)
    records = []
    try:
        for fields in islice(reader, _SAMPLE_RECORDS):
            records.append(_Record(reader.line_num, [field.strip() for field in fields]))
    except csv.Error:  # a field too long for this module; the records before it will do
        pass
    return records


def _find(records: list[_Record], expected: set[str]) -> tuple[tuple[int, ...], _Record] | None:
    """The header under one separator, with a score for comparing separators."""
    spoken = [record for record in records if record.filled]
    uncommented = list(dropwhile(lambda record: record.fields[0].startswith("#"), spoken))
    has_values = [any(map(_VALUE.fullmatch, record.filled)) for record in uncommented[:2]]
    if has_values == [False, True]:  # names and then values, so what came before were comments
        spoken = uncommented
    if not spoken:
        return None
    widths = Counter(len(record.fields) for record in spoken)
    named = max(spoken, key=lambda record: len(expected.intersection(map(fold_header, record.fields))))
    if hit_count := len(expected.intersection(map(fold_header, named.fields))):
        return (hit_count, widths[len(named.fields)], len(named.fields)), named
    width = max(widths, key=lambda each: (widths[each] * (2 if each > 1 else 1), each))
    body = [record for record in spoken if len(record.fields) == width]
    used_count = max(len(record.filled) for record in body)
    following = dict(zip((record.last_line for record in records), records[1:], strict=False))

    def is_wide(record: _Record) -> bool:
        # One name may be missing: pandas leaves its index's empty.
        may_lack_one = not record.fields[0] and used_count > 1
        return len(record.filled) >= (used_count - 1 if may_lack_one else used_count)

    def is_preamble(record: _Record) -> bool:
        """Whether a row is above the table.

        Details above a table of two columns are as wide as it is, but a blank row and then names follow them.
        """
        gap = next((each for each in records if each.last_line > record.last_line and not each.filled), None)
        if gap is None:
            return False
        after = next((each for each in body if each.last_line > gap.last_line), None)
        if after is None or gap.last_line > 12 or after.last_line not in following:
            return False
        next_fields = following[after.last_line].filled
        return (
            not any(map(_VALUE.fullmatch, after.filled)) and any(map(_VALUE.fullmatch, next_fields)) and is_wide(after)
        )

    header = next((record for record in body if is_wide(record) and not is_preamble(record)), body[0])
    if len(spoken[0].filled) > max(2, width // 2) and len(spoken[0].fields) != width:
        header = spoken[0]  # too wide for a title: the rows below it are the ones that are wrong
    elif any(map(_VALUE.fullmatch, header.filled)) and len(body[0].filled) > 1 and not is_preamble(body[0]):
        header = body[0]  # the widest row is data, so some columns have no name
    return (0, widths[width] if width > 1 else 0, width), header


def find_header(
    lines: Sequence[str], separators: str, expected_columns: Sequence[str], file_name: str, place: Callable[[int], str]
) -> Header:
    """`lines` are the first of the file, with their line ends. `place` words a line's number for the user."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE | re.ASCII) if lines else None
    if declared:
        lines = ["\n", *lines[1:]]
    expected = set(map(fold_header, expected_columns))
    tried = list(declared[1] if declared else separators)
    sample = "".join(lines)
    for absent in [each for each in tried if each not in sample][1:]:  # They would all find one column.
        tried.remove(absent)
    records = {separator: _records(lines, separator) for separator in tried}
    found = {separator: best for separator, each in records.items() if (best := _find(each, expected))}
    if not found:
        raise InputError(f"{file_name} is empty: it has no header row. Export it again.")
    # A separator that splits the rows but not the header is a decimal comma.
    separator = max(found, key=lambda each: (found[each][0][0], _splits_first(records[each]), *found[each][0][1:]))
    score, header = found[separator]
    value_count = sum(bool(_VALUE.fullmatch(name)) for name in header.filled)
    is_years = value_count < len(header.filled) and all(
        re.fullmatch(r"(19|20)\d\d", name) for name in header.filled if _VALUE.fullmatch(name)
    )
    if value_count and not score[0] and not is_years:
        raise InputError(
            f"{file_name} has no header row: {place(header.last_line)} holds values, such as "
            f"{next(filter(_VALUE.fullmatch, header.filled))!r}. Add a first line that names the columns."
        )
    skipped_count = sum(bool(each.filled) for each in records[separator] if each.last_line < header.last_line)
    line = lines[header.last_line - 1]
    is_spaced = 0 < line.count(separator) == line.count(f"{separator} ")
    return Header(separator, header.fields, header.last_line, skipped_count, is_spaced)


def _splits_first(records: list[_Record]) -> bool:
    """Whether the first row that is split at all reads as names."""
    first = next((record for record in records if len(record.filled) > 1), None)
    return first is not None and not all(map(_VALUE.fullmatch, first.filled))
