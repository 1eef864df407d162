"""Bitmaps against Python's sets, and dictionaries."""

import base64
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import pyarrow as pa
import pytest
from pyroaring import BitMap

from shoal import InputError


def text(ids):
    return ",".join(map(str, sorted(ids)))


def some_sets(rng):
    return [
        {rng.choice(bases) + rng.randrange(3000) for _ in range(size)}
        for size in (0, 1, 30, 2500)
        for bases in ([0], [0, 2**32 - 1500], [0, 2**64 - 3000])
    ]


def test_functions_agree_with_sets(db, rows):
    sets = some_sets(random.Random(1))
    db.load("given", pa.table({"n": range(len(sets)), "ids": list(map(text, sets))}), types={"ids": "text"})
    db.sql("CREATE TABLE t (n INT, b BITMAP); INSERT INTO t SELECT n, bitmap_from_string(coalesce(ids, '')) FROM given")
    calls = ", ".join(f"bitmap_to_string(bitmap_{each}(x.b, y.b))" for each in ("or", "and", "xor", "and_not"))
    found = rows(f"SELECT x.n, y.n, {calls}, bitmap_and_count(x.b, y.b), bitmap_has_all(x.b, y.b) FROM t x, t y")
    for left, right, *own in found:
        x, y = sets[left], sets[right]
        assert own == [text(x | y), text(x & y), text(x ^ y), text(x - y), len(x & y), y <= x]
    assert len(found) == len(sets) ** 2
    singles = "bitmap_count(b), bitmap_contains(b, 77), bitmap_to_array(bitmap_from_base64(bitmap_to_base64(b)))"
    assert rows(f"SELECT {singles} FROM t ORDER BY n") == [(len(each), 77 in each, sorted(each)) for each in sets]
    whole = "bitmap_to_string(bitmap_union(b)), bitmap_union_count(b), bitmap_to_string(bitmap_intersect(b))"
    for first in (0, 6, 9):
        union, common = (reduce(fold, sets[first:]) for fold in (set.union, set.intersection))
        assert rows(f"SELECT {whole} FROM t WHERE n >= {first}") == [(text(union), len(union), text(common))]
    assert rows("SELECT intersect_count(b, n, 9, 10) FROM t") == [(len(sets[9] & sets[10]),)]
    assert rows("SELECT bitmap_union_count(b), bitmap_count(bitmap_empty()) FROM t WHERE n < 0") == [(0, 0)]


@pytest.mark.parametrize(("base", "width"), [(0, 300), (5, 70_000), (2**64 - 10**6, 10**6), (0, 2**63)])
def test_each_group_gets_its_own_ids_however_dense_they_are(db, rows, base, width):
    rng = random.Random(width)
    runs = [[base + rng.randrange(width) for _ in range(size)] for size in (3000, 1, 25, 200, 24, 1500)]
    db.load("given", pa.table({"ids": [",".join(map(str, run)) for run in runs]}), types={"ids": "text"})
    found = rows("SELECT bitmap_to_string(bitmap_from_string(ids)) FROM given")
    assert sorted(found) == sorted((text(set(run)),) for run in runs)


def test_the_hash_and_the_serialised_forms_are_those_of_doris(rows):
    assert rows("SELECT bitmap_to_string(bitmap_hash('hello')), bitmap_count(bitmap_hash64('a'))") == [
        ("1321743225", 1)
    ]
    roaring = BitMap([1, 9]).serialize()
    for stored, ids in {
        b"\0": "",
        struct.pack("<BI", 1, 7): "7",
        b"\2" + roaring: "1,9",
        struct.pack("<BQ", 3, 2**40): str(2**40),
        struct.pack("<BBI", 4, 1, 1) + roaring: text([2**32 + 1, 2**32 + 9]),
        struct.pack("<BBQQ", 5, 2, 8, 3): "3,8",
    }.items():
        assert rows("SELECT bitmap_to_string(bitmap_from_base64(?))", base64.b64encode(stored).decode()) == [(ids,)]
    with pytest.raises(InputError):
        rows("SELECT bitmap_from_base64(?)", base64.b64encode(b"\2" + roaring[:-1]).decode())


@pytest.mark.parametrize("value", ["-1", "'u17'", "1.5", "'-3'", "'18446744073709551616'", "''"])
def test_an_id_that_would_vanish_is_an_error(rows, value):
    for call in (f"bitmap_count(to_bitmap({value}))", f"bitmap_union_count(to_bitmap({value}))"):
        with pytest.raises(InputError, match="takes whole numbers"):
            rows(f"SELECT {call}")


def test_a_bitmap_union_column_merges_on_load_on_read_and_in_compaction(db, rows):
    db.sql("CREATE TABLE t (k INT, users BITMAP BITMAP_UNION) AGGREGATE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 2")
    for step in (2, 3, 5):
        db.sql(f"INSERT INTO t SELECT number % 2, to_bitmap(number * {step}) FROM numbers('number' = '4000')")
    sets = [{n * step for step in (2, 3, 5) for n in range(k, 4000, 2)} for k in range(2)]
    for _ in range(2):
        assert rows("SELECT bitmap_to_string(users) FROM t ORDER BY k") == [(text(each),) for each in sets]
        assert rows("SELECT count(DISTINCT users) FROM t") == [(len(sets[0] | sets[1]),)]
        db.sql("ADMIN COMPACT TABLE t")


def test_a_dictionarys_ids_are_distinct_and_never_change_under_concurrent_loads(db, rows):
    def load(first):
        db.load("t", pa.table({"name": [None, *(f"n{n}" for n in range(first, first + 300))]}))
        return dict(rows("SELECT value, id FROM dictionary('t', 'name')"))

    db.sql("CREATE TABLE t (name STRING); INSERT INTO t VALUES ('old'), (''); CREATE DICTIONARY ON t (name)")
    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(load, range(0, 1200, 100)))
    db.maintain()
    last = load(50)
    assert last.keys() == {"old", "", *(f"n{n}" for n in range(1400))} and len(set(last.values())) == len(last)
    assert all(each.items() <= last.items() for each in seen)
    db.sql("DROP DICTIONARY ON t (name)")
    with pytest.raises(InputError, match="dictionary"):
        rows("SELECT * FROM dictionary('t', 'name')")
