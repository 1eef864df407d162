"""Finds the row of totals that a report has below its table. As data, it would count everything twice."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.ingest.inference import amounts, text_formats

_LABEL = r"(?:grand |sub-?)?totals?|sum|summe|gesamt(?:summe|ergebnis)?|totaal|totale|total général"
_SUBTOTAL = rf"^\s*(?:.* )?(?:{_LABEL})\b"
_OTHER_SUMMARY = r"average|avg|mean|median|count|min|max"
_ROUNDING = 0.01  # a report adds its figures up before it rounds them
MAX_FOOTER_ROWS = 5  # the totals, and what is below them


class Total(NamedTuple):
    """A row that is labelled as one. It may still be data: Total is a company too."""

    row: int
    label_column: int
    label: str
    figures: dict[int, str]  # by column


def find_total(last_rows: pa.RecordBatch) -> Total | None:
    """A label such as Total that has only figures beside it, and only notes or other summaries below it."""
    for row in reversed(range(max(len(last_rows) - MAX_FOOTER_ROWS, 1), len(last_rows))):
        cells = [(column[row].as_py() or "").strip() for column in last_rows.columns]
        filled = {column: cell for column, cell in enumerate(cells) if cell}
        if len(filled) < 2:
            continue
        label_column = min(filled)
        label = filled.pop(label_column)
        if _is_label(label, _LABEL) and _are_figures(list(filled.values())):
            return Total(row, label_column, label, filled)
        if not _is_label(label, _OTHER_SUMMARY):
            break
    return None


def adds_up(total: Total, rows_above: Iterable[pa.RecordBatch]) -> bool:
    """Whether any of its figures is the sum of its column. The others may be rates or averages."""
    stated = np.array([_sums(pa.array([figure])) for figure in total.figures.values()])
    summed = np.zeros_like(stated)
    for batch in rows_above:
        summed += [_sums(batch.column(column)) for column in total.figures]
    return bool(np.any((stated != 0) & np.isclose(summed, stated, rtol=_ROUNDING)))


def first_subtotal(total: Total, rows_above: Iterable[pa.RecordBatch]) -> tuple[int, str] | None:
    """Returns the row and the label of the first subtotal, if there is one."""
    first_row = 0
    for batch in rows_above:
        labels = batch.column(total.label_column)
        if (index := pc.index(pc.match_substring_regex(labels, _SUBTOTAL, ignore_case=True), True).as_py()) >= 0:
            return first_row + index, labels[index].as_py().strip()
        first_row += len(batch)
    return None


def _is_label(cell: str, pattern: str) -> bool:
    return re.fullmatch(rf"(?:{pattern}) ?:?", cell, re.IGNORECASE) is not None


def _are_figures(cells: list[str]) -> bool:
    text = pa.array(cells)
    bare = amounts.without_units(text_formats.tidy(text).filter(pc.not_equal(text, "-")))
    return len(bare) > bare.null_count and any(pc.all(each.matches(bare)).as_py() for each in text_formats.NUMBERS)


def _sums(text: pa.Array) -> NDArray[np.float64]:
    """Sums the numbers among these values once for each decimal mark, since that is not settled yet."""
    bare = amounts.without_units(text_formats.tidy(text))
    numbers = [each.parse(bare.filter(each.matches(bare))) for each in text_formats.GROUPED_NUMBERS]
    return np.array([pc.sum(each, min_count=0).as_py() for each in numbers])
