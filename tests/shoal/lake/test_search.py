"""A search of a lake table gives what one of a home's table does, whose answers other tests check."""

import random

import numpy as np
import pyarrow as pa
import pytest

from shoal import InputError
from tests.shoal.lake.conftest import paths_of

INDEXES = [
    "words ON {} (text) USING INVERTED PROPERTIES ('parser' = 'unicode')",
    "numbers ON {} (n)",
    "near ON {} (v) USING ANN PROPERTIES ('index_type' = 'hnsw', 'metric_type' = 'l2_distance', 'dim' = '2')",
]
QUERIES = [
    "SELECT id FROM {} WHERE text MATCH_PHRASE 'qq.com shoe' AND id > 600 ORDER BY id",
    "SELECT count(*) FROM {} WHERE n IN (3, 4) OR text MATCH_ALL 'red blue hat'",
    "SELECT id, text, score() AS s FROM {} WHERE text MATCH 'red hat' AND id % 7 = 0 ORDER BY s DESC, id LIMIT 9",
    "SELECT round(sum(score()), 6) FROM {} WHERE text MATCH 'red' AND text MATCH 'qq' USING ANALYZER english",
    "SELECT id FROM {} WHERE n < 50 ORDER BY l2_distance_approximate(v, [0.5, 0.5]) LIMIT 5",
]


def part(first, count):
    rng = random.Random(first)
    texts = [" ".join(rng.choices(["red", "blue", "hat", "shoe", "qq.com"], k=rng.randrange(5))) for _ in range(count)]
    vectors = pa.array([[rng.random(), rng.random()] for _ in texts], pa.list_(pa.float32()))
    ids = np.arange(first, first + count)
    return pa.table({"id": ids, "n": ids % 100, "text": texts, "v": vectors})


def test_indexes_in_the_cache_follow_the_table(db, lake, rows, monkeypatch):
    monkeypatch.setattr("shoal.search.indexes.segments.SEGMENT_ROWS", 1100)
    monkeypatch.setattr("shoal.search.indexes.segments._ADDED_BYTES", 10_000)
    table = lake.create("ads", part(0, 500), part(500, 2500))
    db.sql("CREATE TABLE own (id BIGINT, n BIGINT, text STRING, v ARRAY<FLOAT>)")
    for each in INDEXES:
        db.sql(f"CREATE INDEX {each.format('c.d.ads')}; CREATE INDEX {each.format('own')}")

    def compare():
        db.sql("INSERT OVERWRITE TABLE own SELECT * FROM c.d.ads")
        for sql in QUERIES:
            assert rows(sql.format("c.d.ads")) == rows(sql.format("own")), sql

    def entries():
        return [each for each in db.catalog.paths.cache.rglob("*-indexes-*") if each.suffix != ".checked"]

    compare()
    assert "  index words (INVERTED on text): 2,500 of 2,500 rows" in "\n".join(
        db.sql(f"EXPLAIN {QUERIES[0]}".format("c.d.ads"))[0].to_pylist()
    )
    lake.delete_positions(table, paths_of(table)[0], list(range(0, 400, 3)))
    table.refresh().append(part(3000, 30))
    db.sql("BUILD INDEX ON c.d.ads")
    assert len({each.parent for each in entries()}) == 3
    for each in entries():
        each.write_bytes(each.read_bytes()[:-300] + bytes(300))
    compare()
    db.sql("USE c.d; DROP INDEX numbers ON ads")
    assert db.sql("SHOW INDEX FROM c.d.ads")["Key_name"].to_pylist() == ["words", "near"]
    with pytest.raises(InputError, match="A parser takes text"):
        db.sql("CREATE INDEX bad ON c.d.ads (n) USING INVERTED PROPERTIES ('parser' = 'english')")
