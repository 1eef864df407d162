import errno
import random
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timedelta
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shoal
from shoal.editlog import failpoints
from shoal.ingest.sources import decoded_size
from shoal.recovery.files import needed_files
from shoal.storage.dictionary import slots as dictionary
from shoal.storage.format import reader, writer
from shoal.storage.partitions.bucket_hash import buckets_of
from shoal.storage.upkeep import merging
from shoal.storage.write import sorted_runs

COLOCATED = {"bucket_by": "uid", "colocate_with": "users"}


def files_of(db, table):
    snapshot = db.catalog.snapshot()
    return [db.catalog.file_path(rowset) for rowset in snapshot.rowsets(snapshot.table(table))]


def assert_one_dense_slot_each(db, tables, bucket_count):
    """Reads the files with plain pyarrow."""
    rows = pa.concat_tables(pq.read_table(path, columns=["uid", "__slot"]) for t in tables for path in files_of(db, t))
    pairs = set(zip(rows["uid"].to_pylist(), rows["__slot"].to_pylist(), strict=True)) - {(None, -1)}
    assert len(pairs) == len(dict(pairs))
    by_bucket = {}
    for uid, slot in pairs:
        key = uid.encode() if isinstance(uid, str) else struct.pack("<q", uid)
        by_bucket.setdefault(zlib.crc32(key) % bucket_count, []).append(slot)
    assert all(sorted(slots) == list(range(len(slots))) for slots in by_bucket.values())


def packed_date(day):
    return day.year * 512 + day.month * 32 + day.day


def packed_time(at):
    return (((packed_date(at) * 32 + at.hour) * 64 + at.minute) * 64 + at.second) * 2**20 + at.microsecond


KEY_KINDS = [
    (pa.int8(), st.integers(-128, 127), struct.Struct("<b").pack),
    (pa.int32(), st.integers(-(2**31), 2**31 - 1), struct.Struct("<i").pack),
    (pa.int64(), st.integers(-(2**63), 2**63 - 1), struct.Struct("<q").pack),
    (pa.bool_(), st.booleans(), struct.Struct("<?").pack),
    (pa.string(), st.text(), str.encode),
    (pa.date32(), st.dates(), lambda day: struct.pack("<I", packed_date(day))),
    (pa.timestamp("us"), st.datetimes(), lambda at: struct.pack("<Q", packed_time(at))),
    (pa.decimal128(9, 2), st.decimals(-99, 99, places=2), lambda value: struct.pack("<i", int(value * 100))),
    (
        pa.decimal128(30, 0),
        st.integers(-(10**25), 10**25).map(Decimal),
        lambda v: int(v).to_bytes(16, "little", signed=True),
    ),
]


@settings(max_examples=100)
@given(st.lists(st.sampled_from(KEY_KINDS), min_size=1, max_size=3), st.integers(1, 4096), st.data())
def test_buckets_are_zlibs_crc_of_the_bytes_that_doris_hashes(kinds, bucket_count, data):
    rows = data.draw(st.lists(st.tuples(*(st.none() | values for _, values, _ in kinds)), min_size=2, max_size=6))
    columns = [pa.array([row[at] for row in rows], kind[0])[1:] for at, kind in enumerate(kinds)]
    expected = [
        b"".join(bytes(4) if v is None else k[2](v) for v, k in zip(row, kinds, strict=True)) for row in rows[1:]
    ]
    assert buckets_of(columns, bucket_count).tolist() == [zlib.crc32(each) % bucket_count for each in expected]


@pytest.mark.parametrize("as_key", [int, "user {}".format])
def test_a_load_larger_than_its_memory_spills_and_loses_nothing(db, monkeypatch, as_key):
    for module, name, value in [
        (sorted_runs, "RUN_BYTES", 50_000), (sorted_runs, "MEMORY_BYTES", 120_000),
        (sorted_runs, "_RESIDENT_ROWS", 100),
        (decoded_size, "_MAX_BATCH_ROWS", 500), (writer, "ROW_GROUP_ROWS", 700), (dictionary, "SEGMENT_GROUP_ROWS", 64),
    ]:  # fmt: skip
        monkeypatch.setattr(module, name, value)
    rng, loaded = random.Random(0), []
    for part in range(2):
        rows = {
            "n": range(part * 25_000, (part + 1) * 25_000),
            "uid": [None if n % 97 == 0 else as_key(rng.randrange(4000 * (part + 1))) for n in range(25_000)],
            "day": [None if n % 89 == 0 else date(2024, 1, rng.randrange(1, 4 + part)) for n in range(25_000)],
        }
        loaded.append(pa.table(rows))
        db.load("t", loaded[-1], buckets=5, partition_by="day", **COLOCATED)
    assert db.read("t").sort_by("n").equals(pa.concat_tables(loaded))
    assert len(files_of(db, "t")) == 4 + 5
    assert_one_dense_slot_each(db, ["t"], 5)
    [(count, total)] = duckdb.read_parquet(list(map(str, files_of(db, "t")))).aggregate("count(*), sum(n)").fetchall()
    assert (count, total) == (50_000, sum(range(50_000)))


@pytest.mark.parametrize("as_key", [int, "u{}".format])
def test_concurrent_loads_of_overlapping_new_users_give_each_user_one_slot(db, as_key):
    def load(seed):
        rng = random.Random(seed)
        uids = [as_key(rng.randrange(30 * (seed + 1))) for _ in range(40)] * (1 + seed % 2 * 9)
        days = [date(2024, 1, 1 + seed // 8)] * len(uids)
        return db.load(f"t{seed % 3}", pa.table({"uid": uids, "day": days}), buckets=3, partition_by="day", **COLOCATED)

    with ThreadPoolExecutor(8) as pool:
        receipts = list(pool.map(load, sorted([*range(48)] * 2)))
    assert sum(not receipt.duplicate for receipt in receipts) == 48
    assert [len(db.read(f"t{n}")) for n in range(3)] == [8 * 40 + 8 * 400] * 3
    db.maintain()
    assert_one_dense_slot_each(db, ["t0", "t1", "t2"], 3)


def test_keys_too_long_for_statistics_are_still_found(db):
    keys = [letter * 5000 for letter in "abc"]
    for chosen in (keys[:2] * 200, keys * 200):
        db.load("t", pa.table({"uid": chosen}), buckets=1, **COLOCATED)
    assert_one_dense_slot_each(db, ["t"], 1)


def test_ten_rows_make_two_files_whatever_the_bucket_count(db):
    db.load("t", pa.table({"uid": range(10)}), buckets=512, **COLOCATED)
    assert len(list(db.catalog.paths.data.rglob("*.parquet"))) == 2


def test_all_but_the_tiniest_files_are_compressed(db):
    for count in (15, 16):
        db.load("t", pa.table({"uid": range(count)}))
    groups = [pq.read_metadata(each).row_group(0) for each in files_of(db, "t")]
    assert {each.num_rows: each.column(0).compression for each in groups} == {15: "UNCOMPRESSED", 16: "ZSTD"}


def test_a_few_rows_read_only_a_few_pieces_of_a_large_dictionary(db, monkeypatch):
    monkeypatch.setattr(dictionary, "SEGMENT_GROUP_ROWS", 100)
    db.load("t", pa.table({"uid": range(0, 40_000, 2)}), buckets=2, **COLOCATED)
    dictionary._read_group.cache.clear()
    misses_before = dictionary._read_group.miss_count
    db.load("t", pa.table({"uid": [10, 11, 39_000]}))
    assert 2 <= dictionary._read_group.miss_count - misses_before <= 3
    assert_one_dense_slot_each(db, ["t"], 2)


def test_labels(db):
    rows = pa.table({"uid": [1, 2, 3], "note": ["a", None, "bc"]})
    first = db.load("t", rows, label="day-1")
    rechunked = pa.concat_tables([rows[:1], rows[1:]]).to_pandas()
    again = db.load("t", rechunked, label="day-1")
    assert (again.duplicate, again.rows, again.transaction_id) == (True, 3, first.transaction_id)
    with pytest.raises(shoal.LabelError, match="other content"):
        db.load("t", rows[:2], label="day-1")
    with pytest.raises(shoal.LabelError, match="another table"):
        db.load("other", rows, label="day-1")
    assert (db.tables(), len(db.read("t"))) == (["main.t"], 3)
    assert [db.load("t", rows, again=again).duplicate for again in (False, False, True)] == [False, True, False]
    assert len(db.read("t")) == 9
    assert set(db.catalog.paths.files.sizes()) == needed_files(db.catalog.snapshot())


def test_a_glob_that_has_grown_adds_only_its_new_files(db, write, tmp_path):
    paths = [write(f"logs/{day}.csv", f"uid\n{day}\n") for day in (1, 2)]
    db.load("t", str(tmp_path / "logs/*.csv"))
    write("logs/3.csv", "uid\n3\n")
    receipt = db.load("t", str(tmp_path / "logs/*.csv"))
    assert (receipt.rows, receipt.skipped) == (1, tuple(map(str, paths)))
    assert db.load("t", paths[0]).duplicate
    assert db.load("t", [paths[0], tmp_path / "logs/3.csv"]).duplicate
    assert sorted(db.read("t")["uid"].to_pylist()) == [1, 2, 3]


def test_a_table_made_again_takes_the_same_rows_again(db):
    for _ in range(2):
        assert not db.load("t", pa.table({"uid": [1]}), label="l").duplicate
        db.catalog.drop_table(db.catalog.snapshot().table("t"))


def test_a_new_table_takes_its_groups_key_type_name_and_buckets(db, write):
    db.load("text", write("a.csv", "uid\n007\n7\n"), buckets=3, **COLOCATED)
    db.load("numbers", pa.table({"UID": [7]}), colocate_with="users")
    table = db.catalog.snapshot().table("numbers")
    assert (db.read("numbers").to_pylist(), table.buckets) == ([{"UID": "7"}], 3)
    assert db.catalog.snapshot().group_by_id(table.group_id).dictionary_length == 2


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (
            "new",
            {"buckets": 8, **COLOCATED},
            "does not fit colocate group users: it has 8 buckets and the group has 16",
        ),
        ("new", {"bucket_by": ["uid", "n"], "colocate_with": "users"}, "bucketed by 2 columns and the group by 1"),
        ("new", {"types": {"uid": "text"}, **COLOCATED}, "its key is STRING and the group's is BIGINT"),
        ("new", {"colocate_with": "fresh"}, "--bucket-by"),
        ("new", {"buckets": 10**9}, "1 to 4,096 buckets"),
        ("new", {"buckets": 0}, "1 to 4,096 buckets"),
        ("new", {"partition_by": "n"}, "more than 10,000 partitions"),
        ("new", {"types": {"n": "blob"}}, "not a column type"),
        ("t", {"buckets": 8}, "exists with --buckets 16, not 8"),
        ("t", {"partition_by": "n"}, "exists with --partition-by unset"),
        ("../up", {}, "cannot name a"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_with_the_difference(db, table, options, message):
    db.load("t", pa.table({"uid": [1], "n": [1]}), **COLOCATED)
    with pytest.raises(shoal.InputError, match=message):
        db.load(table, pa.table({"uid": range(10_001), "n": range(10_001)}), **options)
    assert db.tables() == ["main.t"]
    assert set(db.catalog.paths.files.sizes()) == needed_files(db.catalog.snapshot())


@pytest.mark.parametrize(
    ("unit", "values", "bounds"),
    [
        ("month", [date(2024, 2, 29), date(1969, 12, 1)], [(-31, 0), (19754, 19783)]),
        (
            "hour",
            [datetime(1970, 1, 1, 1, 59), datetime(1970, 1, 1) - timedelta(microseconds=1)],
            [(-36 * 10**8, 0), (36 * 10**8, 72 * 10**8)],
        ),
        (100, [-1, 0, 99, 250], [(-100, 0), (0, 100), (200, 300)]),
    ],
)
def test_partitions_are_made_as_data_arrives(db, unit, values, bounds):
    for value in values:
        db.load("t", pa.table({"v": [value]}), partition_by="v", partition_unit=unit)
    snapshot = db.catalog.snapshot()
    assert snapshot.partitions(snapshot.table("t"))[["lower", "upper"]].tolist() == bounds


@pytest.mark.parametrize("in_memory_rows", [0, 10**6])
def test_compaction_keeps_rows_and_slots_and_never_launders_damage(tmp_path, monkeypatch, in_memory_rows):
    monkeypatch.setattr(merging, "_IN_MEMORY_ROWS", in_memory_rows)
    parts = [pa.table({"uid": range(n * 20, n * 20 + 30), "n": range(n * 30, n * 30 + 30)}) for n in range(10)]
    with shoal.Database(shoal.open_catalog(tmp_path), background=False) as db:
        for part in parts[:9]:
            db.load("t", part, buckets=3, **COLOCATED)
        victim = files_of(db, "t")[4]
        whole = victim.read_bytes()
        victim.write_bytes(whole[:30] + bytes([whole[30] ^ 1]) + whole[31:])
        with pytest.raises(shoal.DamageError, match=victim.name):
            db.maintain()
        victim.write_bytes(whole)
        db.load("t", parts[9])
        db.maintain()
        assert len(files_of(db, "t")) == 1
        assert db.catalog.snapshot().counts().rowsets <= 3  # the dictionary was merged before the last load
        assert db.read("t").sort_by("n").equals(pa.concat_tables(parts))
        assert_one_dense_slot_each(db, ["t"], 3)


def test_no_flipped_bit_in_a_table_file_changes_what_is_read(db):
    rows = pa.table({"uid": range(300), "x": np.random.default_rng(0).random(300)})
    db.load("t", rows, buckets=2, **COLOCATED)
    [path] = files_of(db, "t")
    whole, refusal_count = path.read_bytes(), 0
    for at in range(0, len(whole), 7):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        reader.read_footer.cache.clear()
        try:
            assert db.read("t").sort_by("uid").equals(rows)
        except shoal.DamageError as error:
            assert path.name in str(error)
            refusal_count += 1
    assert refusal_count > len(whole) / 7 * 0.9


@pytest.mark.parametrize(("row_count", "failing_write"), [(1, 0), (1, 1), (1, 2), (300, 1), (300, 2), (300, 3)])
def test_a_full_disk_fails_the_load_whole_and_the_next_one_works(db, row_count, failing_write):
    db.load("t", pa.table({"uid": [1]}), **COLOCATED)
    writes = iter(range(100))

    def fill_disk(name, path):
        if name == "disk.before_write" and next(writes) >= failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")

    with failpoints.intercept(fill_disk), pytest.raises(shoal.DiskError, match="No space"):
        db.load("t", pa.table({"uid": [2] * row_count}))
    assert len(db.read("t")) == 1
    assert set(db.catalog.paths.files.sizes()) == needed_files(db.catalog.snapshot())
    db.load("t", pa.table({"uid": range(3, 60)}))  # takes the slot that the failed load had in mind
    assert not db.load("t", pa.table({"uid": [2] * row_count})).duplicate
    assert_one_dense_slot_each(db, ["t"], 16)


def test_an_unknown_outcome_deletes_nothing_and_a_retry_doubles_nothing(tmp_path):
    def fail_after_append(name, path):
        if name == "log.appended":
            raise OSError(errno.EIO, "Input/output error")

    with shoal.open(tmp_path) as db:
        db.load("t", pa.table({"uid": [1]}))
        with failpoints.intercept(fail_after_append), pytest.raises(shoal.OutcomeUnknownError):
            db.load("t", pa.table({"uid": [2]}))
    with shoal.open(tmp_path) as db:
        assert db.load("t", pa.table({"uid": [2]})).duplicate
        assert db.read("t")["uid"].to_pylist() == [1, 2]
