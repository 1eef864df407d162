"""JSON objects: one to a line, one after another, or in one array.

Values are taken as their text, so that a long id never passes through a float.
"""

import io
import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.schema import MAX_COLUMN_COUNT
from shoal.editlog.errors import InputError
from shoal.expressions import duckdb_pool
from shoal.ingest.sources.file import MAX_LINE_BYTES, FileInput
from shoal.types.arrow import one_array
from shoal.types.identifiers import fold_header

_START_CHARACTERS = 1 << 16


class JsonInput(FileInput):
    is_text = True
    is_sparse = True

    @cached_property
    def _file_schema(self) -> pa.Schema:
        return pa.schema([(keys[0].strip(), pa.string()) for keys in self._keys.values()])

    def locate(self, row: int) -> str:
        if not self._is_by_line:
            return f"object {row + 1}"
        numbers = (number for number, line in enumerate(self._lines(), 1) if line.strip())
        return f"line {next(islice(numbers, row, None))}"

    @cached_property
    def _keys(self) -> dict[str, list[str]]:
        """Each column's spellings. This first pass also checks that every row is an object."""
        keys: dict[str, list[str]] = {}
        first_row = 0
        for lines in self._blocks():
            sql = "SELECT CASE WHEN json_valid(line) AND line LIKE '{%' THEN json_keys(line) END FROM input"
            found = one_array(duckdb_pool.query(sql, lines, self.name)[0])
            if found.null_count:
                raise InputError(
                    f"{self.name}, {self.locate(first_row + pc.index(found.is_null(), True).as_py())}: this is not a "
                    "JSON object. Each row is an object, with names in double quotes and every bracket closed."
                )
            for key in pc.unique(found.flatten()).to_pylist():
                if key not in (spelled := keys.setdefault(fold_header(key), [])):
                    spelled.append(key)
            if len(keys) > MAX_COLUMN_COUNT:
                raise InputError(
                    f"{self.name} has over {MAX_COLUMN_COUNT:,} different keys. Keep data out of the keys."
                )
            first_row += len(lines)
        if first_row == 1 and not self._is_array and ".json" in self.path.suffixes:
            self.note(f"{self.name} is one JSON object, so it is one row. For more, make the file an array of objects")
        return keys

    def _file_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        keys = [key for column in columns for key in self._keys[fold_header(column)]]
        pointers = ", ".join(pointer_sql([key]) for key in keys)
        picks = (
            f"coalesce({', '.join(f'found[{keys.index(key) + 1}]' for key in self._keys[fold_header(column)])})"
            for column in columns
        )
        sql = f"SELECT {', '.join(picks)} FROM (SELECT json_extract_string(line, [{pointers}]) AS found FROM input)"
        if not columns:
            return
        for lines in self._blocks():
            yield pa.record_batch(list(map(one_array, duckdb_pool.query(sql, lines, self.name).columns)), list(columns))

    @cached_property
    def _is_array(self) -> bool:
        with self._text() as file:
            return file.read(_START_CHARACTERS).lstrip().startswith("[")

    @cached_property
    def _is_by_line(self) -> bool:
        """Whether each object is on a line of its own. Lines need no cutting, and let an error name its line."""
        if self._is_array:
            return False
        with self._text() as file:
            first = next(filter(str.strip, iter(lambda: file.readline(MAX_LINE_BYTES), "")), "")
        try:
            return isinstance(json.loads(first), dict)
        except (ValueError, RecursionError):
            return False

    def _blocks(self) -> Iterator[pa.Table]:
        """Yields the text of each object, a block at a time."""
        with self._text() as file:
            for objects in self._split_lines(file) if self._is_by_line else self._cut_objects(file):
                yield pa.table({"line": objects})

    def _split_lines(self, file: io.TextIOWrapper) -> Iterator[pa.Array]:
        while block := file.read(MAX_LINE_BYTES):
            rest = file.readline(MAX_LINE_BYTES)
            if len(rest) == MAX_LINE_BYTES:
                raise self._too_long()
            lines = pc.utf8_trim_whitespace(pc.split_pattern(pa.array([block + rest]), "\n").flatten())
            yield lines.filter(pc.not_equal(lines, ""))

    def _cut_objects(self, file: io.TextIOWrapper) -> Iterator[pa.Array]:
        from shoal.ingest.sources.split_kernels import cut_json  # numba is slow to import, and a client never needs it

        rest = b""
        depth = 0
        outer = int(self._is_array)
        is_last = False
        while not is_last:
            more = file.read(MAX_LINE_BYTES).encode()
            text, is_last = rest + more, not more
            content, ends, used, depth = cut_json(np.frombuffer(text, np.uint8), depth, outer, False, is_last)
            if len(rest := text[used:]) > MAX_LINE_BYTES:
                raise self._too_long()
            if len(ends) > 1:
                yield pa.Array.from_buffers(pa.string(), len(ends) - 1, [None, *map(pa.py_buffer, (ends, content))])
        if depth:
            raise InputError(f"{self.name} ends before its array does, so it has been cut short. Export it again.")

    def _too_long(self) -> InputError:
        return InputError(
            f"{self.name} has a line or an object of over {MAX_LINE_BYTES >> 20} MB. Write each "
            "row as an object of its own: one to a line, or in an array that is the whole file."
        )


def pointer_sql(path: Sequence[str]) -> str:
    """The JSON pointer to a value, as DuckDB's SQL. It is written as JSON, in which any character can stand."""
    pointer = "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in path)
    return f"({duckdb_pool.literal(json.dumps(pointer))}::JSON ->> '$')"
