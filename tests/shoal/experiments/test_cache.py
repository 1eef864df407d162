"""The cache of sorted runs changes how long a run takes, and nothing else."""

import os
import random
import shutil
import time
from datetime import date

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import shoal
from shoal.storage.cache import disk_cache
from shoal.storage.format import pieces

LAYOUT = {"bucket_by": "uid", "colocate_with": "users", "buckets": 2}
METRICS = {name: f"sum({name})" for name in ("small", "medium", "large", "huge", "real", "flag")} | {
    "low": "min(medium)",
    "known": "count(real)",
    "square": "sum(small * small)",
}
USER_COUNT, FIRST_DAY = 20_000, 19_800  # several blocks of slots in each bucket


def events_of(day, count=6000, seed=0, is_timed=False):
    rng = np.random.default_rng([day, seed])
    times = np.datetime64(FIRST_DAY + day, "D") + np.zeros(count, "m8[D]")
    return pa.table(
        {
            "uid": pa.array(rng.integers(0, USER_COUNT + 500 * day, count), mask=rng.random(count) < 0.01),
            "ts": times + rng.integers(0, 86_400, count).astype("m8[s]") if is_timed else times,
            **{
                name: rng.integers(-(2**bits), 2**bits, count)
                for name, bits in zip(METRICS, (7, 15, 31, 40), strict=False)
            },
            "real": pa.array(rng.normal(size=count), mask=rng.random(count) < 0.1),
            "flag": rng.random(count) < 0.5,
        }
    )


def assignments_of(day, count=3000, seed=0, is_timed=False):
    rng = np.random.default_rng([day, seed, 1])
    uid, times = rng.integers(0, USER_COUNT, count), np.datetime64(FIRST_DAY + day, "D") + np.zeros(count, "m8[D]")
    return pa.table(
        {
            "uid": uid,
            "exp": rng.choice(["e1", "e2", "e3"], count),
            "grp": np.array(list("ABC"))[(uid + (rng.random(count) < 0.05)) % 3],
            "joined": times + rng.integers(0, 86_400, count).astype("m8[s]") if is_timed else times,
            "tier": uid % 2,
        }
    )


def add_day(db, day, is_timed=False):
    db.load("events", events_of(day, is_timed=is_timed), partition_by="ts", **LAYOUT)
    db.load("assignments", assignments_of(day, is_timed=is_timed), **LAYOUT)


def run(db, **options):
    result = db.ab(
        "assignments",
        "events",
        **{"unit": "uid", "control": "A", "by": "tier", "metrics": METRICS, "sequential": False} | options,
    )
    return [result.experiments, result.rows]


def entries(db):
    return sorted(path for path in db.catalog.paths.cache.rglob("*") if path.is_file())


@pytest.fixture
def decoded(monkeypatch):
    """The files from which rows have been decoded. A look at some times, to tell them from dates, does not count."""
    paths, read = [], pieces.read_row_groups

    def noting(file, row_groups, asked, *rest):
        if [column.name for column in asked] != ["ts"]:
            paths.append(file.path)
        return read(file, row_groups, asked, *rest)

    monkeypatch.setattr(pieces, "read_row_groups", noting)
    return paths


@pytest.mark.parametrize("is_timed", [False, True])
@pytest.mark.parametrize("window", [None, 2])
def test_cold_filling_and_warm_runs_match_plain_duckdb(db, decoded, is_timed, window):
    for day in range(5):
        add_day(db, day, is_timed)
    connection = duckdb.connect()
    for name in ("assignments", "events"):
        connection.from_arrow(db.read(name)).create(name)
    joined = f"""FROM (SELECT exp, uid, min(grp) AS grp, min(joined) AS joined FROM assignments GROUP BY ALL
                       HAVING count(DISTINCT grp) = 1) a
                 LEFT JOIN events e ON a.uid = e.uid AND ts >= joined AND ts < joined + INTERVAL {window or 99} DAY"""
    totals = [sql if name == "low" else f"coalesce({sql}, 0)" for name, sql in METRICS.items()]
    named = ", ".join(f"{sql} AS m{at}" for at, sql in enumerate(totals))
    users = f"SELECT exp, grp, {named} {joined} GROUP BY exp, grp, a.uid"
    figures = ", ".join(f"avg(m{at}), var_samp(m{at})" for at in range(len(totals)))
    expected = {
        row[:2]: row[2:] for row in connection.sql(f"SELECT exp, grp, {figures} FROM ({users}) GROUP BY ALL").fetchall()
    }
    [[used]] = connection.sql(f"SELECT count(DISTINCT e.rowid) {joined}").fetchall()
    for state in ("cold", "filling", "warm"):
        decoded.clear()
        experiments, rows = run(db, window=window, keep_incomplete=True)
        assert (bool(entries(db)), bool(decoded)) == (state != "cold", state != "warm")
        assert rows["events"]["used"] == used
        for experiment in experiments:
            for group in "ABC":
                found = [each[group][key] for each in experiment["metrics"].values() for key in ("mean", "variance")]
                assert found == pytest.approx(expected[experiment["name"], group], rel=1e-9)


@pytest.mark.parametrize("harm", ["flip", "truncate", "empty", "delete", "swap", "remove all", "block"])
def test_a_damaged_cache_changes_no_answer(db, assert_same, harm):
    for day in range(2):
        add_day(db, day)
    expected, rng = run(db), random.Random(harm)
    for options in ({}, {"incremental": True}, {}):  # fills, saves and maps
        run(db, **options)
    contents = {path: path.read_bytes() for path in entries(db)}
    for path, content in contents.items():
        at = rng.randrange(len(content))
        if harm == "delete":
            path.unlink()
        elif harm == "flip":
            with path.open("r+b") as file:  # in place, under the mapping
                file.seek(at)
                file.write(bytes([content[at] ^ 1 << rng.randrange(8)]))
        else:
            path.write_bytes({"truncate": content[:at], "swap": rng.choice(list(contents.values()))}.get(harm, b""))
    if harm in ("remove all", "block"):
        shutil.rmtree(db.catalog.paths.cache)
    if harm == "block":
        db.catalog.paths.cache.write_text("not a folder")
    for options in ({}, {"incremental": True}, {}, {"incremental": True}):
        assert_same(run(db, **options), expected)


def test_the_cache_keeps_to_its_limit_and_makes_room_for_what_is_used(tmp_path, assert_same):
    with shoal.open(tmp_path, cache_bytes=400_000) as db:
        for day in range(6):
            add_day(db, day)
        expected = run(db)
        kept = []
        for _ in range(2):
            assert_same(run(db), expected)
            kept.append(entries(db))
        assert set(kept[0]) <= set(kept[1]) and 300_000 < sum(path.stat().st_size for path in kept[0]) <= 400_000
        for _ in range(2):
            run(db, from_=date.fromordinal(date(1970, 1, 1).toordinal() + FIRST_DAY + 5))
        assert set(entries(db)) - set(kept[0]) and sum(path.stat().st_size for path in entries(db)) <= 400_000


def test_the_cache_can_be_turned_off_and_goes_with_a_dropped_table(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE_SIZE", "0")
    with shoal.open(tmp_path) as db:
        add_day(db, 0)
        run(db), run(db)
        assert not db.catalog.paths.cache.exists()
    monkeypatch.setenv("SHOAL_CACHE_SIZE", "1GB")
    with shoal.open(tmp_path, retention=shoal.Retention(dropped_seconds=-1, garbage_seconds=0, past_seconds=0)) as db:
        run(db), run(db, incremental=True)
        assert entries(db)
        for name in ("events", "assignments"):
            db.catalog.drop_table(db.catalog.snapshot().table(name))
        for _ in range(4):
            db.maintain(), db.checkpoint()
        assert not entries(db)


@pytest.mark.parametrize("is_timed", [False, True])
@pytest.mark.parametrize("options", [{}, {"experiment": "e1", "cuped": 1, "caps": "99%"}], ids=str)
def test_an_incremental_run_reads_the_new_day_and_still_sees_late_and_replaced_rows(
    db, decoded, assert_same, is_timed, options
):
    def check(**more):
        """Returns how many files of events were read."""
        with shoal.open(db.catalog.paths.root, read_only=True, cache_bytes=0) as uncached:
            expected = run(uncached, **options, **more)
        decoded.clear()
        assert_same(run(db, incremental=True, **options, **more), expected)
        return len({path for path in decoded if f"/{db.catalog.snapshot().table('events').id}/" in path})

    for day in range(4):
        add_day(db, day, is_timed)
    assert check() == 4
    assert check() == 0
    db.sql("INSERT INTO events SELECT * FROM events WHERE small > 0")
    assert check() == 4
    assert check() == 0
    add_day(db, 4, is_timed)
    assert check() == 0  # The load has added its rows to the order.
    db.load("events", events_of(1, 500, 1, is_timed))
    assert check() == 1  # These few rows are not worth keeping.
    db.load("assignments", assignments_of(2, 500, 1, is_timed))
    check()
    table = db.catalog.snapshot().table("events")
    db.catalog.drop_partition(table, shoal.Partition._make(db.catalog.snapshot().partitions(table)[2].tolist()))
    db.load("events", events_of(2, 4000, 2, is_timed))
    check()
    last = pc.max(db.read("events")["ts"].cast(pa.date32())).as_py()
    check(to=date.fromordinal(last.toordinal() - 1))
    check(metrics=METRICS | {"kinds": "count(distinct small)"})


def test_daily_loads_keep_few_runs_and_sort_few_rows_again(db, decoded):
    add_day(db, 0)
    run(db, incremental=True)
    events = db.catalog.snapshot().table("events").id
    read_count = 0
    for day in range(1, 24):
        decoded.clear()
        db.load("events", events_of(day), partition_by="ts", **LAYOUT)
        read_count += len({path for path in decoded if f"/{events}/" in path})
        assert len(list((db.catalog.paths.cache / str(events)).glob("order-*"))) <= 4
    assert read_count < 4 * 24
    decoded.clear()
    run(db)
    assert not [path for path in decoded if f"/{events}/" in path]


def test_an_entry_that_another_process_has_just_checked_is_checked_again_once_it_changes(db, monkeypatch, assert_same):
    monkeypatch.setattr(disk_cache, "_LEAST_STAMPED_BYTES", 0)
    add_day(db, 0)
    expected = run(db, incremental=True)
    checked, header = [], disk_cache._header
    monkeypatch.setattr(disk_cache, "_header", lambda path, payload: checked.append(path) or header(path, payload))
    disk_cache.MAPPED.release(str(db.catalog.paths.cache))
    assert_same(run(db), expected)
    assert checked == []

    largest = max(entries(db), key=lambda path: path.stat().st_size)
    before = largest.stat()
    with largest.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(b"\x7f" * 64)
    os.utime(largest, ns=(before.st_atime_ns, before.st_mtime_ns))
    disk_cache.MAPPED.release(str(db.catalog.paths.cache))
    assert_same(run(db), expected)
    assert str(largest) in checked

    checked.clear()
    monkeypatch.setattr(disk_cache.time, "monotonic", lambda now=time.monotonic: now() - 60)  # as after a restart
    disk_cache.MAPPED.release(str(db.catalog.paths.cache))
    assert_same(run(db), expected)
    assert len(checked) > len(METRICS)
