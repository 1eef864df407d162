"""Experiments on lake tables give what they give on the same rows as frames, however much the cache has."""

import random
import shutil
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from deltalake import write_deltalake

import shoal
from shoal.experiments.inputs import sides
from tests.shoal.lake.conftest import paths_of

_DAY = 86_400_000_000
_METRICS = {"revenue": "sum(amount)", "views": "count(*) filter (where event = 'view')"}


def events_on(day, count=2000):
    chance = np.random.default_rng(day)
    ids = pa.array([f"u{each}" for each in chance.integers(0, 300 + 30 * day, count)], mask=chance.random(count) < 0.01)
    times = pa.array((20_000 + day) * _DAY + chance.integers(0, _DAY, count), pa.timestamp("us", "UTC"))
    columns = {
        "event": chance.choice(["view", "cart"], count),
        "amount": chance.random(count),
        "n": chance.integers(0, 9, count),
    }
    return pa.table({"uid": ids, "ts": times} | columns)


EXPOSURES = pa.table(
    {
        "uid": [f"u{each}" for each in range(0, 600, 2)],
        "variant": ["control", "b"] * 150,
        "ts": pa.array(
            [(20_003 + each % 3) * _DAY + 5_000_001 * each for each in range(300)], pa.timestamp("us", "UTC")
        ),
    }
)


def assert_same(db, assignments, events, frame, **options):
    options = {"unit": "uid", "metrics": _METRICS, "repeats": "keep"} | options
    ours, theirs = db.ab(assignments, events, **options), shoal.ab(EXPOSURES, frame, **options)
    for name in ("users", "mean", "variance"):
        assert ours.to_arrow()[name].to_pylist() == pytest.approx(theirs.to_arrow()[name].to_pylist())
    assert ours.rows == theirs.rows


@pytest.fixture
def events(lake):
    lake.create("exposures", EXPOSURES)
    return lake.create("events", *map(events_on, range(6)))


def test_after_one_more_day_only_that_days_file_is_read(db, events, opened):
    frame = pa.concat_tables(map(events_on, range(6)))
    for _ in range(2):
        assert_same(db, "c.d.exposures", "c.d.events", frame)
    for day in range(6, 12):
        events.append(events_on(day))
        frame = pa.concat_tables([frame, events_on(day)])
        opened.clear()
        assert_same(db, "c.d.exposures", "c.d.events", frame)
        assert opened & set(paths_of(events)) == {paths_of(events)[-1]}


def test_any_history_of_the_table_and_of_the_cache_gives_the_same(db, lake, events, tmp_path, monkeypatch):
    monkeypatch.setattr(sides, "LARGE_BYTES", 0)  # Files before the experiment are then passed over.
    chance, frame = random.Random(3), pa.concat_tables(map(events_on, range(6)))
    choices = [{}, {"cuped": "2d"}, {"metrics": {"n": "sum(n)"}}, {"to": "2024-10-09"}, {"window": "1d"}]
    for step in range(6, 30):
        match chance.choice(["append", "append", "delete", "damage", "damage"]):
            case "append":
                events.append(events_on(step // 3))
                frame = pa.concat_tables([frame, events_on(step // 3)])
            case "delete":
                lake.delete_equal(events, pa.table({"uid": [f"u{2 * step}"]}))
                frame = frame.filter(pc.not_equal(frame["uid"], f"u{2 * step}").fill_null(True))
            case "damage":
                folders = sorted((tmp_path / "home" / "cache").glob("*/*-*"))
                for each in chance.sample(folders, len(folders) // 3):
                    shutil.rmtree(each)
        assert_same(db, chance.choice(["c.d.exposures", EXPOSURES]), "c.d.events", frame, **chance.choice(choices))


def test_as_of_reads_an_earlier_snapshot(db, events):
    then = datetime.now(UTC)
    events.append(events_on(6))
    ours = db.ab("c.d.exposures", "c.d.events", unit="uid", metrics=_METRICS, as_of=then)
    assert ours.rows["events"]["read"] == 12_000


def test_a_delta_folder_needs_no_home(tmp_path):
    write_deltalake(tmp_path / "delta", events_on(4))
    write_deltalake(tmp_path / "delta", events_on(5), mode="overwrite")
    assert_same(shoal, EXPOSURES, tmp_path / "delta", events_on(5))


def test_into_replaces_an_earlier_result_in_one_commit(db, lake, events):
    for name in ("one", "two", "one"):
        result = db.ab("c.d.exposures", "c.d.events", unit="uid", metrics=_METRICS, name=name, into="c.d.results")
    table = lake.catalog.load_table("d.results")
    assert table.scan("experiment = 'one'").to_arrow().to_pylist() == result.to_arrow().to_pylist()
    assert len(table.scan().to_arrow()) == 2 * len(result.to_arrow())
    assert len(table.metadata.metadata_log) == 2
    with pytest.raises(shoal.InputError, match="does not hold A/B results"):
        db.ab("c.d.exposures", "c.d.events", unit="uid", into="c.d.events")


def test_ids_are_quoted_in_warnings_whatever_the_cache_has(db, events):
    for day in range(6, 10):
        events.append(events_on(day).set_column(0, "uid", pa.array([f"U{each % 500}" for each in range(2000)])))
        for _ in range(2):
            result = db.ab("c.d.exposures", "c.d.events", unit="uid", metrics=_METRICS)
            assert "250 ids differently from the assignments, such as 'U0' for 'u0', 'U10' for 'u10'" in str(result)
