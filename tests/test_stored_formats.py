"""What was stored in a released format opens, whole. These archives are never rewritten."""

import tarfile
from pathlib import Path

import pyarrow as pa
import pytest

import shoal
from recovery.verify import verify_home
from tools.fixture_home import WRITTEN_SECONDS, event_rows


@pytest.mark.parametrize("version", [1])
def test_a_kept_home_opens_whole_and_takes_more(tmp_path, version):
    with tarfile.open(Path(__file__).parent / f"fixtures/home-format-{version}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    with shoal.Database(shoal.open_catalog(tmp_path / "home", clock=lambda: WRITTEN_SECONDS + 60)) as db:
        catalog, snapshot = db.catalog, db.catalog.snapshot()
        assert verify_home(catalog.paths).problems == []
        expected = pa.concat_tables(map(event_rows, range(10))).to_pylist()
        assert sorted(db.read("events").to_pylist(), key=str) == sorted(expected, key=str)
        assert db.load("events", event_rows(3), label="l3").duplicate
        assert len(snapshot.dropped()) == 4
        for database in ("own_in_image", "own_in_log"):
            catalog.commit(snapshot.find_prepared("waiting", database))
            tablets = catalog.snapshot().tablets(snapshot.table(f"{database}.ledger"))
            assert tablets[["backend", "rows"]].tolist() == [(7, 0), (8, 10)]
        db.load("events", event_rows(11))
        result = db.ab("groups", "events", unit="uid", control="A", event_time="day", metrics={"m": "sum(amount)"})
        means = [result.experiments[0]["metrics"]["m"][group]["mean"] for group in "AB"]
        assert means == pytest.approx([22.5 / 6, 39 / 6])
