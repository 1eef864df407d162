"""Bitmaps against Python's sets, their stored forms, and dictionaries under concurrent loads."""

import base64
import random
import struct
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from pyroaring import BitMap

from shoal import InputError

ROARING = BitMap([1, 9]).serialize()


def text(ids):
    return ",".join(map(str, sorted(ids)))


@pytest.fixture
def sets(db):
    """Twelve sets, from empty to dense and from 32 to 64 bits. Table t has the nth as the bitmap b."""
    rng = random.Random(1)
    sets = [
        {rng.choice(bases) + rng.randrange(3000) for _ in range(size)}
        for size in (0, 1, 30, 2500)
        for bases in ([0], [0, 2**32 - 1500], [0, 2**64 - 3000])
    ]
    db.load("given", pa.table({"n": range(len(sets)), "ids": list(map(text, sets))}), types={"ids": "text"})
    db.sql("CREATE TABLE t (n INT, b BITMAP)")
    db.sql("INSERT INTO t SELECT n, bitmap_from_string(coalesce(ids, '')) FROM given")
    return sets


def test_functions_of_two_bitmaps_agree_with_sets(db, sets):
    pairs = db.sql(
        """SELECT x.n AS x, y.n AS y,
            bitmap_to_string(bitmap_or(x.b, y.b)) AS either,
            bitmap_to_string(bitmap_and(x.b, y.b)) AS common,
            bitmap_to_string(bitmap_xor(x.b, y.b)) AS just_one,
            bitmap_to_string(bitmap_and_not(x.b, y.b)) AS just_x,
            bitmap_and_count(x.b, y.b) AS common_count,
            bitmap_has_all(x.b, y.b) AS has_all
        FROM t x, t y"""
    ).to_pylist()
    assert len(pairs) == len(sets) ** 2
    for pair in pairs:
        x = sets[pair["x"]]
        y = sets[pair["y"]]
        assert pair["either"] == text(x | y)
        assert pair["common"] == text(x & y)
        assert pair["just_one"] == text(x ^ y)
        assert pair["just_x"] == text(x - y)
        assert pair["common_count"] == len(x & y)
        assert pair["has_all"] == (y <= x)


def test_functions_of_one_bitmap_agree_with_sets(rows, sets):
    found = rows(
        """SELECT bitmap_count(b), bitmap_contains(b, 77), bitmap_to_array(bitmap_from_base64(bitmap_to_base64(b)))
        FROM t ORDER BY n"""
    )
    assert found == [(len(each), 77 in each, sorted(each)) for each in sets]


def test_aggregates_agree_with_sets(rows, sets):
    aggregates = "bitmap_to_string(bitmap_union(b)), bitmap_union_count(b), bitmap_to_string(bitmap_intersect(b))"
    for first in (0, 6, 9):
        union = set.union(*sets[first:])
        common = set.intersection(*sets[first:])
        assert rows(f"SELECT {aggregates} FROM t WHERE n >= {first}") == [(text(union), len(union), text(common))]
    assert rows("SELECT intersect_count(b, n, 9, 10) FROM t") == [(len(sets[9] & sets[10]),)]


@pytest.mark.parametrize(("base", "width"), [(0, 300), (5, 70_000), (2**64 - 10**6, 10**6), (0, 2**63)])
def test_each_group_gets_its_own_ids_however_dense_they_are(db, rows, base, width):
    rng = random.Random(width)
    runs = [[base + rng.randrange(width) for _ in range(size)] for size in (3000, 1, 25, 200, 24, 1500)]
    db.load("given", pa.table({"ids": [",".join(map(str, run)) for run in runs]}), types={"ids": "text"})
    found = rows("SELECT bitmap_to_string(bitmap_from_string(ids)) FROM given")
    assert sorted(found) == sorted((text(set(run)),) for run in runs)


def test_large_bitmaps_merge_on_load_on_read_and_in_compaction(db, rows):
    db.sql("CREATE TABLE t (k INT, users BITMAP BITMAP_UNION) AGGREGATE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 2")
    for step in (2, 3, 5):
        db.sql(f"INSERT INTO t SELECT number % 2, to_bitmap(number * {step}) FROM numbers('number' = '4000')")
    sets = [{n * step for step in (2, 3, 5) for n in range(k, 4000, 2)} for k in range(2)]
    query = "SELECT bitmap_to_string(users) FROM t ORDER BY k"
    assert rows(query) == [(text(each),) for each in sets]
    db.sql("ADMIN COMPACT TABLE t")
    assert rows(query) == [(text(each),) for each in sets]


def test_each_stored_form_of_doris_is_read(rows):
    forms = {
        b"\0": [],
        struct.pack("<BI", 1, 7): [7],
        b"\2" + ROARING: [1, 9],
        struct.pack("<BQ", 3, 2**40): [2**40],
        struct.pack("<BBI", 4, 1, 1) + ROARING: [2**32 + 1, 2**32 + 9],
        struct.pack("<BBQQ", 5, 2, 8, 3): [3, 8],
    }
    for stored, ids in forms.items():
        encoded = base64.b64encode(stored).decode()
        assert rows("SELECT bitmap_to_string(bitmap_from_base64(?))", encoded) == [(text(ids),)]


def test_a_truncated_form_is_refused(rows):
    with pytest.raises(InputError):
        rows("SELECT bitmap_from_base64(?)", base64.b64encode(b"\2" + ROARING[:-1]).decode())


def test_a_dictionarys_ids_are_distinct_and_never_change_under_concurrent_loads(db, rows):
    def load_and_list_ids(first):
        db.load("t", pa.table({"name": [None, *(f"n{n}" for n in range(first, first + 300))]}))
        return dict(rows("SELECT value, id FROM dictionary('t', 'name')"))

    db.sql("CREATE TABLE t (name STRING)")
    db.sql("INSERT INTO t VALUES ('old'), ('')")
    db.sql("CREATE DICTIONARY ON t (name)")
    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(load_and_list_ids, range(0, 1200, 100)))
    db.maintain()

    last = load_and_list_ids(50)
    assert last.keys() == {"old", "", *(f"n{n}" for n in range(1400))}
    assert len(set(last.values())) == len(last)
    for earlier in seen:
        assert earlier.items() <= last.items()
