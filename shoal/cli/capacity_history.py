"""A capacity history from a file: by `shoal capacity sample`, from Grafana or a spreadsheet, or from Prometheus."""

import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from shoal.capacity.history import Floats, SampleHistory, ask_for_replicas, read_prometheus
from shoal.capacity.units import parse_quantities
from shoal.editlog.errors import InputError
from shoal.ingest.inference import epoch_units
from shoal.ingest.inference.text_formats import Want, tidy
from shoal.ingest.sources.base import Input, ReadOptions, Target, all_columns, merge_types
from shoal.ingest.sources.find import FoundFile
from shoal.ingest.sources.open import open_file
from shoal.types import arrow, dtypes
from shoal.types.identifiers import fold_header

MAX_HISTORY_BYTES = 256 << 20
# For each part, the patterns that a column's name may have, the best first.
_COLUMNS = {
    "date": ("date", "time|timestamp|datetime|day|ds|ts", r".*\b(date|time)\b.*"),
    "tablets": ("tablets", r"(?!.*bytes).*tablet.*"),
    "heap": ("heap_bytes", r"(?!.*(max|committed|non.heap)).*heap.*"),
    "limit": ("heap_max_bytes",),
    "largest": ("largest",),
}
_UNIT = re.compile(r"(?<![a-z])([kmgt]i?b)\b")
_LISTED_SAMPLE_COUNT = 2000  # The top growers are found from this many of the newest samples.


def _find(source: Input, part: str) -> str | None:
    for pattern in _COLUMNS[part]:
        found = [name for name in all_columns([source]) if re.fullmatch(pattern, fold_header(name))]
        if len(found) > 1:
            raise InputError(
                f"{source.name} has several columns that could be the {part}: {', '.join(found)}. Keep one."
            )
        if found:
            return found[0]
    return None


def _quantities(source: Input, rows: pa.Table, column: str) -> Floats:
    texts = tidy(arrow.one_array(rows[column])).to_pylist()
    values = parse_quantities([text or "" for text in texts])
    for row, (text, value) in enumerate(zip(texts, values, strict=True)):
        if value is None and text and text.lower() not in ("nan", "undefined", "-"):
            raise InputError(
                f"{source.name}, {source.locate(row)}, column {column}: {text[:80]!r} is not an amount. Correct it."
            )
    return np.array(values, np.float64)


def _days(source: Input, column: pa.Array, name: str) -> Floats:
    if pa.types.is_temporal(column.type):
        scale: epoch_units.Scale | None = epoch_units.DAYS if column.type == pa.date32() else epoch_units.MICROSECONDS
        values = arrow.integer_values(column)
    else:
        values = column.to_numpy()
        scale = epoch_units.scale_for(values.max()) if len(values) else epoch_units.DAYS
    if scale is None or scale == epoch_units.DAY_NUMBERS:
        raise InputError(
            f"Column {name} of {source.name} holds neither dates nor times since 1970. Write them as 2024-01-31."
        )
    return np.asarray(scale.ticks(values, 1) / dtypes.DAY_MICROSECONDS)


def _read_table(source: Input, replicas: float | None) -> SampleHistory:
    names = {part: _find(source, part) for part in _COLUMNS}
    when, tablets, heap, limit, largest = names.values()
    if when is None or tablets is None:
        raise InputError(f"{source.name} needs the columns date and tablets. It has: {', '.join(source.columns)}.")
    if "_fe_tablet_num" in fold_header(tablets) and "/" not in tablets and replicas is None:
        raise ask_for_replicas(f"Column {tablets} of {source.name}")
    source.survey({when: Want.TIME})
    time_type = merge_types([each for each in [source.checked_type(when, Want.TIME)] if each], Want.TIME)
    targets = [
        Target(name, time_type if name == when else dtypes.STRING, is_strict=True) for name in names.values() if name
    ]
    rows = pa.Table.from_batches(source.read(targets), pa.schema([(t.name, arrow.data_type(t.type)) for t in targets]))
    is_dated = arrow.as_mask(arrow.one_array(rows[when]).is_valid())
    times = _days(source, arrow.one_array(rows[when]).drop_null(), when)
    history = SampleHistory(source.name, times, _quantities(source, rows, tablets)[is_dated] / (replicas or 1))
    if heap is not None:
        unit = _UNIT.search(fold_header(heap))  # as in "heap (GB)"
        sizes = _quantities(source, rows, heap)[is_dated]
        unit_bytes = parse_quantities([f"1{unit[1]}"])[0] if unit else None
        history.heap_bytes = sizes * (unit_bytes or 1)
    newest = times.argsort(kind="stable")[-_LISTED_SAMPLE_COUNT:]
    if limit is not None:
        limits = _quantities(source, rows, limit)[is_dated][newest]
        history.heap_limit_bytes = next(iter(limits[limits > 0][::-1].tolist()), None)
    if not largest:
        return history
    for at, text in zip(newest, rows[largest].filter(is_dated).take(newest).to_pylist(), strict=True):
        # A spreadsheet may have another column of this name.
        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            history.largest.append((float(times[at]), {name: int(count) for name, count in json.loads(text).items()}))
    return history


def read_history(path: Path, replicas: float | None = None, date_order: str | None = None) -> SampleHistory:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path; `shoal capacity sample` starts a history.")
    if path.stat().st_size > MAX_HISTORY_BYTES:
        raise InputError(f"{path} is over {MAX_HISTORY_BYTES >> 20} MB. Export it with a step of an hour or more.")
    with path.open("rb") as file:
        start = file.read(4096)
    if re.search(rb'"(resultType|status)"\s*:', start):
        return read_prometheus(str(path), path.read_bytes(), replicas)
    options = ReadOptions(None, date_order, ("date", "time", "tablets"))
    return _read_table(open_file(FoundFile(path, str(path)), options), replicas)
