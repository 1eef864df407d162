"""Makes blocks of named fields from rows of CSV or JSON that have been cut apart. A bad row is reported, not raised."""

import re
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.editlog.errors import InputError
from shoal.expressions import duckdb_pool
from shoal.ingest.pipeline import MAX_LISTED_COUNT, Block, complaint
from shoal.ingest.stream.flat_json import FlatReader
from shoal.ingest.stream.spec import StreamSpec
from shoal.native.working_arrays import Mask
from shoal.types import arrow
from shoal.types.identifiers import fold_header

_PLAIN_PATH = re.compile(r"\$\.([A-Za-z_][A-Za-z0-9_]*)")

Origins = NDArray[np.integer] | None  # for an input of messages, the one that each row is from


def binary_array(
    content: NDArray[np.uint8], ends: NDArray[np.int32], is_null: NDArray[np.bool_] | None = None
) -> pa.Array:
    validity = pa.array(~is_null).buffers()[1] if is_null is not None and is_null.any() else None
    return pa.Array.from_buffers(
        pa.binary(), len(ends) - 1, [validity, pa.py_buffer(ends.copy()), pa.py_buffer(content)]
    )


def not_utf8(values: pa.Array) -> NDArray[np.bool_]:
    with suppress(pa.ArrowInvalid):
        values.cast(pa.string())
        return np.zeros(len(values), np.bool_)
    return np.array([each is not None and each != each.decode(errors="ignore").encode() for each in values.to_pylist()])


def _tidied(field: pa.Array, spec: StreamSpec) -> pa.Array:
    if spec.trims_spaces:
        trimmed = pc.utf8_trim(field, " ")
        field = pc.if_else(pc.equal(trimmed, "\\N"), None, trimmed)
    if spec.is_empty_text_null:
        field = pc.if_else(pc.equal(field, ""), None, field)
    if spec.trims_quotes:
        field = pc.replace_substring_regex(field, '(?s)^"(.*)"$', r"\1")
    return field


def _block(
    fields: dict[str, pa.Array],
    is_bad: Mask,
    why: Callable[[int], str],
    line: Callable[[int], str],
    origins: Origins,
    is_absent: dict[str, pa.Array] | None = None,
) -> Block:
    """The fields are of the rows that are not bad."""
    bad = np.flatnonzero(is_bad).tolist()
    reasons = [complaint(why(row), line(row)) for row in bad[:MAX_LISTED_COUNT]]
    block = Block(fields, len(is_bad) - len(bad), len(bad), reasons, is_absent)
    if origins is None:
        return block
    return block._replace(origins=origins[~is_bad], rejected={int(origins[row]): why(row) for row in reversed(bad)})


def csv_block(
    spec: StreamSpec,
    names: list[str],
    text: NDArray[np.uint8],
    values: pa.Array,
    firsts: NDArray[np.int32],
    starts: NDArray[np.int32],
    origins: Origins = None,
) -> Block:
    """The arrays are as `cut_csv` gives them."""
    is_garbled = np.diff(np.append(0, not_utf8(values).cumsum())[firsts]) > 0
    is_bad = (np.diff(firsts) != len(names)) | (starts[:-1] < 0) | is_garbled
    places = np.where(starts < 0, -1 - starts, starts)

    def why(row: int) -> str:
        if is_garbled[row]:
            return "it is not UTF-8"
        if starts[row] < 0:
            return "a quote is not closed"
        return f"it has {firsts[row + 1] - firsts[row]} fields, not {len(names)}; check column_separator and columns"

    def line(row: int) -> str:
        return text[places[row] : places[row + 1]][:1000].tobytes().decode(errors="replace").rstrip("\r\n")

    rows = firsts[:-1][~is_bad]
    fields = {name: _tidied(values.take(rows + at).view(pa.string()), spec) for at, name in enumerate(names)}
    return _block(fields, is_bad, why, line, origins)


class JsonReader:
    """For one load. Threads may share it."""

    def __init__(self, spec: StreamSpec, names: list[str], defaulted: set[str]) -> None:
        """For the fields in `defaulted`, blocks say which rows leave them out."""
        if len(spec.json_paths) > len(names):
            raise InputError(
                f"jsonpaths has {len(spec.json_paths)} paths for {len(names)} fields. "
                f"Name the fields in the option columns."
            )
        self._spec, self._names, self._defaulted = spec, names, defaulted
        keys = [found[1] for path in spec.json_paths if (found := _PLAIN_PATH.fullmatch(path))]
        self._flat = None
        if not spec.json_root and len(set(keys)) == len(spec.json_paths):
            places = {key: at for at, key in enumerate(keys or map(fold_header, names))}
            self._flat = FlatReader(
                len(places),
                lambda key: places.get(key if keys else fold_header(key), -1),
                keeps_digits=spec.keeps_digits,
            )

    def flat_block(self, documents: pa.Array, origins: Origins = None) -> Block | None:
        """Returns None unless all are flat objects with some of the fields. Their numbers need no quotes."""
        if self._flat is None or not_utf8(documents).any() or (picked := self._flat.read(documents)) is None:
            return None
        if np.logical_and.reduce([is_absent for _, is_absent in picked]).any():
            return None
        named = dict(zip(self._names, picked, strict=False))
        found = {name: own for name, own in named.items() if self._spec.json_paths or not own[1].all()}
        absences = {name: pa.array(is_absent) for name, (_, is_absent) in found.items() if name in self._defaulted}
        fields = {name: values for name, (values, _) in found.items()}
        return Block(fields, len(documents), is_absent=absences, origins=origins)

    def block(self, documents: pa.Array, origins: Origins = None) -> Block:
        return self.flat_block(documents, origins) or self.any_block(documents, origins)

    def rows(self, documents: pa.Array) -> pa.Table:
        """For each row: its line, its JSON if that is valid, and its document's place."""
        lines = pc.if_else(not_utf8(documents), b"(not UTF-8)", documents).view(pa.string())
        source = "SELECT line, CASE WHEN json_valid(line) THEN line END AS row, place FROM input"
        if self._spec.json_root:
            root = f"json_extract(row, {duckdb_pool.literal(self._spec.json_root)})"
            items = f"unnest(CASE WHEN json_type({root}) = 'ARRAY' THEN json_extract({root}, '$[*]') ELSE [NULL] END)"
            row = items if self._spec.strips_array else root
            source = f"SELECT left(line, 1000) AS line, CAST({row} AS VARCHAR) AS row, place FROM ({source})"
        return duckdb_pool.query(source, pa.table({"line": lines, "place": np.arange(len(lines))}), "the JSON")

    def _paths(self, rows: pa.Table) -> dict[str, list[str]]:
        """Without jsonpaths, keys match in any letter case."""
        if self._spec.json_paths:
            return {name: [path] for name, path in zip(self._names, self._spec.json_paths, strict=False)}
        keys = duckdb_pool.query("SELECT DISTINCT unnest(json_keys(row)) FROM input", rows, "the JSON")[0].to_pylist()
        pointers = [(fold_header(key), "/" + key.replace("~", "~0").replace("/", "~1")) for key in sorted(keys)]
        paths = {name: [pointer for key, pointer in pointers if key == fold_header(name)] for name in self._names}
        return {name: own for name, own in paths.items() if own}

    def any_block(self, documents: pa.Array, origins: Origins = None) -> Block:
        rows = self.rows(documents)
        paths = self._paths(rows)
        listed = [path for own in paths.values() for path in own] or ["/"]
        wanted = f"[{', '.join(map(duckdb_pool.literal, listed))}]"
        found = duckdb_pool.query(
            f"SELECT json_extract_string(row, {wanted}), json_exists(row, {wanted}) FROM input", rows, "jsonpaths"
        )
        values, exists = (arrow.one_array(each) for each in found.columns)
        is_there = np.zeros((len(rows), len(listed)), np.bool_)
        is_there[arrow.as_mask(exists.is_valid())] = arrow.as_mask(exists.flatten()).reshape(-1, len(listed))
        is_good = np.asarray(is_there.any(axis=1)) & bool(paths)
        values, is_there = values.filter(is_good), is_there[is_good]
        fields, is_absent = {}, {}
        for name, own in paths.items():
            places = [listed.index(each) for each in own]
            fields[name] = pc.coalesce(*(pc.list_element(values, at) for at in places))
            if name in self._defaulted:
                is_absent[name] = pa.array(~is_there[:, places].any(axis=1))

        def why(row: int) -> str:
            if rows["row"][row].is_valid:
                return "it has none of the columns; check its keys, jsonpaths and strip_outer_array"
            return "it is not valid JSON" + (", or lacks json_root" if self._spec.json_root else "")

        origins = None if origins is None else origins[rows["place"].to_numpy()]
        return _block(fields, ~is_good, why, lambda row: str(rows["line"][row]), origins, is_absent)
