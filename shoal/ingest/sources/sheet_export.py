"""A program that saves one sheet of a workbook as CSV. `workbooks.py` runs it.

It is a process of its own, with a memory limit, because the reader holds a sheet as a full grid. A tiny workbook with
one distant cell, or one long text in many cells, takes gigabytes, and a failed allocation aborts the whole process.

Its arguments are the workbook, the CSV file to write, the decimal mark, limits in bytes for its memory and for that
file, and optionally the sheet's name. It prints a JSON object: `sheet`, `first_row` and `digest` if it wrote the file,
or `choices` if it could not choose a sheet.
"""

import csv
import hashlib
import json
import re
import resource
import sys
from collections.abc import Callable
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import python_calamine as calamine

_EXACT_LIMIT = 10**15  # a spreadsheet keeps 15 digits, and turns any further ones into zeros
_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_DIGITS_AROUND_COMMA = re.compile(r"\d,\d")


def _read_sheet(workbook: calamine.CalamineWorkbook, name: str) -> tuple[list[list[Any]], int]:
    """The rows from the first that has a cell, and that row's number. A merged label goes to each of its rows."""
    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges
    except calamine.MergedCellsNotSupported:  # in an .ods file
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        merged = []
    rows: list[list[Any]] = sheet.to_python(preserve_errors=True)
    first_row, first_column = sheet.start or (0, 0)
    for (top, left), (bottom, right) in merged:
        spanned = rows[max(top - first_row, 0) : max(bottom - first_row + 1, 0)]
        at = left - first_column
        # A merged number is left in its first row alone, or a sum would count it several times.
        if left == right and spanned and 0 <= at < sheet.width and isinstance(spanned[0][at], str | date):
            for row in spanned[1:]:
                row[at] = spanned[0][at]
    return rows, first_row + 1


def _cell_writer(decimal_mark: str, has_commas: bool) -> Callable[[object], object]:
    """`has_commas` says that text in the sheet may have decimal commas, beside which 1.234 would be a thousand."""

    def write(cell: object) -> object:
        if isinstance(cell, str | bool):
            return cell
        if isinstance(cell, timedelta):
            cell = cell.total_seconds()
        if not isinstance(cell, int | float):
            return cell.value if isinstance(cell, calamine.CellError) else cell
        if not abs(cell) < _EXACT_LIMIT:  # the exponent is what gets it refused as an id
            return format(Decimal(repr(cell)).normalize(), "E").replace(".", decimal_mark)
        if cell == int(cell):
            return int(cell)
        text = repr(cell)
        if has_commas and _LIKE_THOUSANDS.fullmatch(text):
            text += "0"
        return text.replace(".", decimal_mark)

    return write


def _candidates(workbook: calamine.CalamineWorkbook, wanted: str | None) -> list[str]:
    worksheets = [each for each in workbook.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
    if wanted is not None:
        return [each.name for each in worksheets if each.name.strip().casefold() == wanted.strip().casefold()]
    shown = [each.name for each in worksheets if each.visible == calamine.SheetVisibleEnum.Visible]
    if len(shown) == 1:
        return shown
    heights = {name: workbook.get_sheet_by_name(name, load_merged_cells=False).height for name in shown}
    shown.sort(key=lambda name: -heights[name])  # the first is the one that the user is offered
    return [name for name in shown if heights[name] > 1] or [name for name in shown if heights[name]] or shown[:1]


def export(source: Path, destination: Path, decimal_mark: str, wanted: str | None) -> dict[str, object]:
    with source.open("rb") as file:  # given a path, the reader would go by its ending
        workbook = calamine.CalamineWorkbook.from_filelike(file)
    names = _candidates(workbook, wanted)
    if len(names) != 1:
        return {"choices": names or workbook.sheet_names}
    rows, first_row = _read_sheet(workbook, names[0])
    has_commas = any(isinstance(cell, str) and _DIGITS_AROUND_COMMA.search(cell) for row in rows for cell in row)
    write = _cell_writer(decimal_mark, has_commas)
    with destination.open("w", encoding="utf-8", newline="") as output:
        csv.writer(output).writerows(map(write, row) for row in rows)
    digest = hashlib.sha256()
    for row in rows:
        digest.update(repr(row).encode())
    return {"sheet": names[0], "first_row": first_row, "digest": digest.hexdigest()}


def _limit(kind: int, most: int) -> None:
    inherited = resource.getrlimit(kind)[0]
    if inherited == resource.RLIM_INFINITY or inherited > most:
        resource.setrlimit(kind, (most, most))


def main() -> None:
    source, destination, decimal_mark, memory_bytes, file_bytes, *wanted = sys.argv[1:]
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_DATA, int(memory_bytes))
    _limit(resource.RLIMIT_FSIZE, int(file_bytes))  # a merged label takes memory once, and disk for each of its rows
    try:
        outcome = export(Path(source), Path(destination), decimal_mark, wanted[0] if wanted else None)
    except (calamine.CalamineError, OSError) as error:
        sys.exit(str(error))
    print(json.dumps(outcome))


if __name__ == "__main__":
    main()
