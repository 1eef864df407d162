"""A moment of each fuzzer. `make fuzz` is the long run."""

import pytest

from tests.fuzz.targets import fuzz


@pytest.mark.parametrize(
    ("name", "count"), [("ddl", 150), ("splitting", 500), ("packets", 20), ("bitmaps", 60), ("images", 300)]
)
def test_mangled_input_is_taken_or_refused(name, count, tmp_path):
    assert fuzz(name, tmp_path, range(count)) == count
