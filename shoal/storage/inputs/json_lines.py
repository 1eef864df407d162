"""JSON Lines. Values are taken as their text, so that a long id never passes through a float."""

import io
import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from catalog.schema import MAX_COLUMN_COUNT
from editlog.errors import InputError
from shoal.expressions import duck
from shoal.expressions.checked import fold
from shoal.expressions.types import one_array
from shoal.storage.inputs.files import MAX_LINE_BYTES, FileInput, open_text


class JsonLinesInput(FileInput):
    is_text = True
    is_sparse = True

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([(keys[0].strip(), pa.string()) for keys in self._keys.values()])

    def locate(self, row: int) -> str:
        with self._text() as file:
            numbers = (number for number, line in enumerate(file, 1) if line.strip())
            return f"line {next(islice(numbers, row, None))}"

    @cached_property
    def _keys(self) -> dict[str, list[str]]:
        """Each column's spellings. This first pass also checks that every line is an object."""
        keys: dict[str, list[str]] = {}
        first_row = 0
        for lines in self._blocks():
            sql = "SELECT CASE WHEN json_valid(line) AND line LIKE '{%' THEN json_keys(line) END FROM input"
            found = one_array(duck.query(sql, lines, self.name)[0])
            if found.null_count:
                raise InputError(
                    f"{self.name}, {self.locate(first_row + pc.index(found.is_null(), True).as_py())}: this is not a "
                    "JSON object. JSON Lines has one whole object on each line, with no brackets or commas around them."
                )
            for key in pc.unique(found.flatten()).to_pylist():
                if key not in (spelled := keys.setdefault(fold(key), [])):
                    spelled.append(key)
            if len(keys) > MAX_COLUMN_COUNT:
                raise InputError(
                    f"{self.name} has over {MAX_COLUMN_COUNT:,} different keys. Keep data out of the keys."
                )
            first_row += len(lines)
        return keys

    def _file_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        keys = [key for column in columns for key in self._keys[fold(column)]]
        pointers = ", ".join(_literal("/" + key.replace("~", "~0").replace("/", "~1")) for key in keys)
        picks = (
            f"coalesce({', '.join(f'found[{keys.index(key) + 1}]' for key in self._keys[fold(column)])})"
            for column in columns
        )
        sql = f"SELECT {', '.join(picks)} FROM (SELECT json_extract_string(line, [{pointers}]) AS found FROM input)"
        for lines in self._blocks() if columns else ():
            yield pa.record_batch(list(map(one_array, duck.query(sql, lines, self.name).columns)), list(columns))

    def _text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(open_text(self.path), "utf-8-sig")

    def _blocks(self) -> Iterator[pa.Table]:
        try:
            with self._text() as file:
                while block := file.read(MAX_LINE_BYTES):
                    rest = file.readline(MAX_LINE_BYTES)
                    if len(rest) == MAX_LINE_BYTES:
                        raise InputError(
                            f"{self.name} has a line of over {MAX_LINE_BYTES >> 20} MB. Write an object a line."
                        )
                    lines = pc.utf8_trim_whitespace(pc.split_pattern(pa.array([block + rest]), "\n").flatten())
                    yield pa.table({"line": lines.filter(pc.not_equal(lines, ""))})
        except (OSError, UnicodeError) as error:
            raise self.unreadable(error) from error


def _literal(text: str) -> str:
    return f"'{json.dumps(text).replace(chr(39), chr(39) * 2)}'::JSON ->> '$'"
