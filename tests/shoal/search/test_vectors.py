"""Vector searches against NumPy."""

import numpy as np
import pyarrow as pa
import pytest

from shoal import InputError

COUNT, DIMENSIONS = 6000, 8
ORDERS = {"l2_distance": "ASC", "inner_product": "DESC"}


def vectors_of(matrix):
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), DIMENSIONS).cast(pa.list_(pa.float32()))


def index_text(metric="l2_distance", **more):
    given = {"index_type": "hnsw", "metric_type": metric, "dim": DIMENSIONS, **more}
    return f"near (v) USING ANN PROPERTIES ({', '.join(f'{name} = {str(value)!r}' for name, value in given.items())})"


@pytest.fixture
def fill(db):
    def create(index):
        """Every tenth row is deleted."""
        matrix = np.random.default_rng(1).normal(size=(COUNT, DIMENSIONS)).astype(np.float32)
        db.sql(f"CREATE TABLE t (k INT, g INT, v ARRAY<FLOAT>, INDEX {index}, INDEX by_g (g)) UNIQUE KEY(k)")
        db.load("t", pa.table({"k": np.arange(COUNT), "g": np.arange(COUNT) % 100, "v": vectors_of(matrix)}))
        db.sql("DELETE FROM t WHERE k % 10 = 0")
        return matrix.astype(np.float64)

    return create


def exact(matrix, query, metric):
    return np.linalg.norm(matrix - query, axis=1) if metric == "l2_distance" else matrix @ query


@pytest.mark.parametrize(
    ("metric", "more"),
    [
        ("l2_distance", {}),
        ("inner_product", {"quantizer": "sq8"}),
        ("inner_product", {"quantizer": "pq", "pq_m": 4, "pq_nbits": 6}),
        ("l2_distance", {"index_type": "ivf", "nlist": 32, "quantizer": "sq4"}),
    ],
)
def test_the_nearest_rows_are_found_under_any_filter(fill, rows, plan, metric, more):
    matrix, keys, rng = fill(index_text(metric, **more)), np.arange(COUNT), np.random.default_rng(2)
    filters = {"true": keys >= 0, "g = 7": keys % 100 == 7, "g < 60": keys % 100 < 60, "k % 997 = 1": keys % 997 == 1}
    for where, is_wanted in filters.items():
        sql = f"SELECT k, {metric}_approximate(v, ?) AS d FROM t WHERE {where} ORDER BY d {ORDERS[metric]} LIMIT 10"
        allowed, hit_count, wanted_count = keys[is_wanted & (keys % 10 > 0)], 0, 0
        for query in rng.normal(size=(3, DIMENSIONS)):
            values, found = exact(matrix, query, metric), dict(rows(sql, query))
            best = allowed[(values[allowed] * (1 if metric == "l2_distance" else -1)).argsort()[:10]]
            assert len(found) == len(best)
            assert found.keys() <= set(allowed)
            assert list(found.values()) == pytest.approx(values[list(found)])
            hit_count, wanted_count = hit_count + len(found.keys() & set(best)), wanted_count + len(best)
        assert hit_count >= 0.9 * wanted_count
        assert "keeps the first 10 by distance" in plan(sql, query)


def test_a_range_and_its_outside_have_the_rows_that_numpy_finds(fill, rows, plan):
    matrix, query = fill(index_text()), [0.5, -1] * 4
    distances = exact(matrix, query, "l2_distance")[np.arange(COUNT) % 10 > 0]
    for radius in (2, 4.5):
        near = f"SELECT count(*) FROM t WHERE l2_distance_approximate(v, {query}) < {radius}"
        assert rows(near) == [((distances < radius).sum(),)]
        assert "index near (ANN on v)" in plan(near)
    far = f"SELECT l2_distance_approximate(v, {query}) AS d FROM t WHERE d > 2 ORDER BY d LIMIT 3"
    assert [each for (each,) in rows(far)] == pytest.approx(np.sort(distances[distances > 2])[:3])


def test_rows_without_a_vector_sort_as_the_query_says(db, rows):
    matrix = np.random.default_rng(3).normal(size=(2000, DIMENSIONS)).astype(np.float32)
    vectors = pa.array([None if at % 400 == 0 else each for at, each in enumerate(matrix.tolist())])
    db.sql(f"CREATE TABLE t (k INT, v ARRAY<FLOAT>, INDEX {index_text()}) DISTRIBUTED BY HASH(k) BUCKETS 2")
    db.load("t", pa.table({"k": np.arange(2000), "v": vectors}))
    for nulls in ("FIRST", "LAST"):
        sql = f"SELECT k FROM t ORDER BY l2_distance{{}}(v, ?) NULLS {nulls}, k LIMIT 8"
        assert rows(sql.format("_approximate"), matrix[7]) == rows(sql.format(""), matrix[7])


@pytest.mark.parametrize(
    ("vector", "cause"), [([1.0] * 7, "length is 7"), ([float("nan")] * 8, "NaN"), ([None] + [1.0] * 7, "NULL")]
)
def test_a_malformed_vector_fails_its_load_by_row_and_column(db, rows, vector, cause):
    bad = pa.table({"k": [1, 2, 3], "v": [[0.0] * 8, vector, [0.0] * 8]})
    db.sql("CREATE TABLE t (k INT, v ARRAY<FLOAT>)")
    db.load("t", bad)
    db.sql(f"ALTER TABLE t ADD INDEX {index_text()}")
    with pytest.raises(InputError, match=f"[Rr]ow 2.*column v.*{cause}"):
        db.load("t", bad, again=True)
    assert rows("SELECT count(*) FROM t") == [(3,)]
    with pytest.raises(InputError, match="left without index near"):
        db.sql("BUILD INDEX near ON t")
    db.sql("DELETE FROM t WHERE k = 2; BUILD INDEX near ON t")
    assert db.sql("SHOW BUILD INDEX")["Progress"].to_pylist() == ["2/2"]


def test_an_outlier_does_not_spoil_a_quantized_index_and_a_deletion_needs_no_vector(db, rows):
    matrix = np.random.default_rng(4).normal(size=(3000, DIMENSIONS)).astype(np.float32)
    matrix[0] = 1e12
    db.sql(f"CREATE TABLE t (k INT, v ARRAY<FLOAT> NOT NULL, INDEX {index_text(quantizer='sq8')}) UNIQUE KEY(k)")
    db.load("t", pa.table({"k": np.arange(3000), "v": vectors_of(matrix)}))
    db.sql("INSERT INTO t (k, v, __DORIS_DELETE_SIGN__) VALUES (5, [], 1)")
    nearest = "SELECT k FROM t ORDER BY l2_distance_approximate(v, ?) LIMIT 1"
    assert rows(nearest, matrix[700]) == [(700,)]
    assert rows(nearest, matrix[5]) != [(5,)]


def test_lists_and_arrays_are_parameters_anywhere(db, rows):
    db.sql("CREATE TABLE t (k INT, v ARRAY<FLOAT>, tags ARRAY<STRING>)")
    db.sql("INSERT INTO t VALUES (1, ?, ?)", [np.array([0.5, -1e-3]), ["it's", "], ["]])
    assert rows("SELECT v, tags FROM t") == [([0.5, pytest.approx(-1e-3)], ["it's", "], ["])]
    assert rows("SELECT ? AS a, ? AS b, ? AS c", [1.5, 1e-300], [1, None], []) == [([1.5, 1e-300], [1, None], [])]
    assert rows("SELECT k FROM t WHERE k IN ?", [1.0]) == [(1,)]
    sql = "SELECT inner_product(t.v, ?), inner_product(?, ?), inner_product(?[1], v) FROM t"
    assert rows(sql, [2.0, 0.0], np.array([1.0, 2.0]), [3.0, 4.0], [[4.0, 0.0]]) == [(1.0, 11.0, 2.0)]
    with pytest.raises(InputError, match="cannot be a parameter"):
        rows("SELECT ?", [1.0, float("nan")])
