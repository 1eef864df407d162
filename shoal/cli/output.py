"""Results go to standard output and everything else to standard error. Users' text stays text in each format."""

import csv
import json
import re
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any

from rich.cells import cell_len

from shoal.editlog.errors import InputError

_FORMULA_START = re.compile(r"[=@\t\r]|[-+](?![\d.]+$)")


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


def printable(text: str) -> str:
    """Control characters are shown escaped, so that data cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False, default=str))


def print_error(message: str) -> None:
    """Prints an error. An error in SQL has two more lines, which point at the place."""
    first, *others = message.rsplit("\n", 2) if message.endswith("^") else [message]
    print(*map(printable, (f"Error: {first}", *others)), sep="\n", file=sys.stderr, flush=True)


def print_csv_rows(header: Sequence[str], rows: Iterable[Iterable[Any]], may_be_text: Sequence[bool]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def cell(value: Any, is_suspect: bool = True) -> Any:
        if isinstance(value, dict | list | tuple):
            return json.dumps(value, default=str)
        return f"'{value}" if is_suspect and isinstance(value, str) and _FORMULA_START.match(value) else value

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(cell, header))
    writer.writerows(map(cell, row, may_be_text) for row in rows)


def print_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    print_csv_rows(columns, ([row[column] for column in columns] for row in rows), [True] * len(columns))


def print_table(
    header: Sequence[str] | None,
    rows: Iterable[Sequence[object]],
    left_count: int = 1,
    right: Container[int] | None = None,
) -> None:
    """The first columns are aligned left and the others right, unless `right` says which. Nothing is cut or wrapped."""
    lines = [[printable(str(cell)) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    right = range(left_count, len(widths)) if right is None else right
    if header:
        lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [
            gap + cell if at in right else cell + gap for at, (cell, gap) in enumerate(zip(line, gaps, strict=True))
        ]
        print("  ".join(cells).rstrip())


def print_record(record: Mapping[str, Any], output: Format) -> None:
    """Prints one object with named fields."""

    def words(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{name.replace('_', ' ')} {words(each)}" for name, each in value.items())
        if isinstance(value, bool):
            return "yes" if value else "no"
        if value is None:
            return "none"
        return f"{value:,}" if isinstance(value, int) else str(value)

    if output is Format.JSON:
        print_json(record)
    elif output is Format.CSV:
        print_csv(list(record), [record])
    else:
        rows = [
            ("" if index else name.replace("_", " "), words(item))
            for name, value in record.items()
            for index, item in enumerate((value or [None]) if isinstance(value, list | tuple) else [value])
        ]
        print_table(None, rows, left_count=2)


def confirm() -> None:
    """Raises unless the user agrees."""
    print("Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError("Nothing was changed. To go ahead without being asked, say --yes.")
