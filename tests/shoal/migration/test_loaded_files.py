"""Files and frames that release 0.1.0 loaded stay known.

That release made the fixture. It loaded logs/*.csv into `ev`, by day, and FRAME into `frames`. It loaded d1.csv into
`emptied`, truncated it, and loaded d2.csv.
"""

import tarfile
import time
from pathlib import Path

import pyarrow as pa
import pytest

from shoal.api.database import Database
from shoal.recovery.home import Home

FRAME = pa.table({"v": [1, 2], "note": ["a", None]})


@pytest.fixture
def db(tmp_path):
    """A month after the migration."""
    with tarfile.open(Path(__file__).parents[2] / "fixtures/loaded-files-format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    Database(Home(tmp_path / "home")).close()
    with Database(Home(tmp_path / "home", clock=lambda: time.time() + 30 * 86_400)) as later:
        later.maintain()
        assert later.catalog.snapshot().counts().labels == 0
        yield later


def values(db, table):
    return sorted(db.read(table)["v"].to_pylist())


def test_a_glob_adds_only_what_is_new_and_then_knows_a_grown_file(db, write, tmp_path):
    write("logs/d4.csv", "day,v\n2026-01-04,4\n")
    assert db.load("ev", tmp_path / "logs").rows == 1
    write("logs/d1.csv", "day,v\n2026-01-01,1\n2026-01-01,11\n")
    db.load("ev", tmp_path / "logs")
    assert values(db, "ev") == [1, 2, 3, 4, 11]
    assert db.load("frames", FRAME).duplicate


def test_rows_that_have_been_removed_come_back(db, tmp_path):
    db.sql("DELETE FROM ev WHERE day = '2026-01-02'")
    db.load("ev", tmp_path / "logs")
    db.load("emptied", tmp_path / "logs")
    assert values(db, "ev") == values(db, "emptied") == [1, 2, 3]
