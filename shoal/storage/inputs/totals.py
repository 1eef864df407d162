"""Finds the row of totals that a report has below its table. As data, it would count everything twice."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from shoal.storage.inputs import amounts, spellings

_LABEL = r"(?:grand |sub-?)?totals?|sum|summe|gesamt(?:summe|ergebnis)?|totaal|totale|total général"
_SUBTOTAL = rf"^\s*(?:.* )?(?:{_LABEL})\b"
MAX_FOOTER_ROWS = 5  # the totals, and notes below them


def find_total(last_rows: pa.RecordBatch) -> tuple[int, int] | None:
    """The row and the column of a label such as Total that has only figures beside it, and only notes below it."""
    for row in reversed(range(max(len(last_rows) - MAX_FOOTER_ROWS, 1), len(last_rows))):
        cells = [(column[row].as_py() or "").strip() for column in last_rows.columns]
        filled = [cell for cell in cells if cell]
        if len(filled) < 2:
            continue
        if re.fullmatch(rf"(?:{_LABEL}) ?:?", filled[0], re.IGNORECASE) and _are_figures(filled[1:]):
            return row, cells.index(filled[0])
        break
    return None


def first_subtotal(labels: pa.Array) -> int | None:
    index: int = pc.index(pc.match_substring_regex(labels, _SUBTOTAL, ignore_case=True), True).as_py()
    return None if index < 0 else index


def _are_figures(cells: list[str]) -> bool:
    text = pa.array(cells)
    bare = amounts.without_units(spellings.tidy(text).filter(pc.not_equal(text, "-")))
    return len(bare) > bare.null_count and any(pc.all(each.matches(bare)).as_py() for each in spellings.NUMBERS)
