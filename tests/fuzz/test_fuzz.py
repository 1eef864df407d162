"""A moment of each fuzzer. `make fuzz` is the long run."""

import pytest

from tests.fuzz.targets import fuzz


@pytest.mark.parametrize(
    ("name", "count"),
    [("ddl", 150), ("splitting", 500), ("packets", 20), ("bitmaps", 60), ("images", 300), ("programmes", 20)],
)
def test_mangled_input_is_taken_or_refused(name, count, tmp_path):
    assert fuzz(name, tmp_path, range(count)) == count


@pytest.mark.parametrize(("name", "seeds"), [("ddl", [1311, 3166, 7276, 8399]), ("packets", [1119, 1254])])
def test_inputs_that_once_failed(name, seeds, tmp_path):
    assert fuzz(name, tmp_path, seeds) == len(seeds)
