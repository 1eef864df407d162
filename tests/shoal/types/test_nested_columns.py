"""Random nested values go in and come out by every way, and tables that have them work as any other does."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shoal import DamageError
from tests.shoal.types.random_nested import Sample, Shape

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 30))]


def _rows(db, table="t"):
    return db.sql(f"SELECT * FROM {table} ORDER BY k").to_pylist()


def _insert_literals(db, sample, folder):
    rows = (f"({', '.join(map(str, row))})" for row in sample.cells(Shape.as_literal))
    db.sql(f"INSERT INTO t VALUES {', '.join(rows)}")


def _insert_texts(db, sample, folder):
    rows = sample.cells(Shape.as_text)
    marks = f"({', '.join('?' * len(rows[0]))})"
    db.sql(f"INSERT INTO t VALUES {', '.join([marks] * len(rows))}", [cell for row in rows for cell in row])


def _load_frame(db, sample, folder):
    db.load("t", sample.arrow)


def _load_parquet(db, sample, folder):
    pq.write_table(sample.arrow, folder / "rows.parquet")
    db.load("t", folder / "rows.parquet")


def _load_json(db, sample, folder):
    (folder / "rows.jsonl").write_text(sample.json_lines, encoding="utf-8")
    db.load("t", folder / "rows.jsonl")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("put", [_insert_literals, _insert_texts, _load_frame, _load_parquet, _load_json])
def test_what_goes_in_comes_out(db, tmp_path, put, seed):
    sample = Sample(f"{put.__name__} {seed}")
    db.sql(f"CREATE TABLE t ({sample.columns_sql}) DISTRIBUTED BY HASH(k) BUCKETS 2")
    put(db, sample, tmp_path)
    assert _rows(db) == sample.rows


@pytest.mark.parametrize("seed", SEEDS)
def test_values_last_through_merges_casts_copies_and_exports(db, tmp_path, seed):
    sample = Sample(seed)
    db.sql(f"CREATE TABLE t ({sample.columns_sql}) UNIQUE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 2")
    db.sql("INSERT INTO t (k) VALUES (0), (1), (2)")
    db.load("t", sample.arrow)
    assert _rows(db) == sample.rows
    db.sql("ADMIN COMPACT TABLE t")

    as_text = ", ".join(f"cast({name} AS STRING) AS {name}" for name in sample.shapes)
    db.sql(f"CREATE TABLE texts AS SELECT k, {as_text} FROM t")
    assert [tuple(row.values()) for row in _rows(db, "texts")] == sample.cells(Shape.as_text)

    as_nested = ", ".join(f"cast({name} AS {shape.sql}) AS {name}" for name, shape in sample.shapes.items())
    db.sql(f"CREATE TABLE copy AS SELECT k, {as_nested} FROM texts")
    assert _rows(db, "copy") == sample.rows

    db.sql(f"SELECT * FROM t ORDER BY k INTO OUTFILE '{tmp_path / 'out.parquet'}'")
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == sample.rows


@pytest.mark.parametrize("is_file", [False, True])
def test_nan_and_infinity_stay_in_a_nested_column_and_are_null_in_json(db, tmp_path, is_file):
    db.sql("CREATE TABLE t (k INT, nested ARRAY<DOUBLE>, text JSON)")
    values = [[float("nan"), float("-inf"), None]]
    rows = pa.table({"k": [1], "nested": values, "text": values})
    pq.write_table(rows, tmp_path / "rows.parquet")
    db.load("t", tmp_path / "rows.parquet" if is_file else rows)
    assert repr(_rows(db)) == repr([{"k": 1, "nested": values[0], "text": "[null,null,null]"}])


def test_a_new_table_keeps_a_files_nested_values_as_json_text(db):
    db.load("t", pa.table({"k": [1], "tags": [["a", None]]}))
    assert _rows(db) == [{"k": 1, "tags": '["a",null]'}]


def test_the_command_line_prints_nested_values_as_json(cli, tmp_path):
    query = "SELECT [1.5, NULL] AS a, map('k', named_struct('d', DATE '2024-01-31')) AS m"
    printed = cli("sql", "--home", tmp_path / "home", "--format", "json", query).json
    assert printed == [{"a": [1.5, None], "m": {"k": {"d": "2024-01-31"}}}]


@pytest.fixture
def events(db):
    """The nested columns come first, so that the others are at other places among Parquet's columns."""
    db.sql(
        "CREATE TABLE events (s STRUCT<a: INT, b: ARRAY<STRING>>, tags MAP<STRING, INT>, uid BIGINT, kind STRING, "
        "amount INT) DISTRIBUTED BY HASH(uid) BUCKETS 2"
    )
    db.sql(
        "INSERT INTO events SELECT {number, [md5(number)]}, {'n': number % 3}, number % 100, "
        "if(number % 2, 'buy', 'view'), number % 7 FROM numbers('number' = '3000')"
    )


@pytest.mark.parametrize("threshold", ["optimizer.direct_read.MIN_ROWS", "executor.run.MIN_CACHED_ROWS"])
def test_large_scans_read_beside_and_within_nested_columns(db, events, monkeypatch, threshold):
    monkeypatch.setattr(f"shoal.sql.{threshold}", 1)
    db.sql("SET disable_rules = 'local_aggregate'")
    bought = [n for n in range(3000) if n % 2]
    for _ in range(2):  # The second reads what the first has cached.
        assert db.sql("SELECT sum(amount) FROM events WHERE kind = 'buy'")[0][0].as_py() == sum(n % 7 for n in bought)
        within = db.sql("SELECT sum(s.a + tags['n']) FROM events WHERE kind = 'buy'")
        assert within[0][0].as_py() == sum(n + n % 3 for n in bought)


def test_views_answer_beside_and_within_nested_columns(db, events):
    db.sql("CREATE MATERIALIZED VIEW v AS SELECT kind, tags['n'] AS n, sum(s.a) FROM events GROUP BY kind, tags['n']")
    db.sql("INSERT INTO events VALUES ({5, []}, {'n': 0}, 1, 'buy', 1)")
    query = "SELECT sum(s.a) FROM events WHERE kind = 'buy' AND tags['n'] = 0"
    assert "view v" in "\n".join(db.sql(f"EXPLAIN {query}")[0].to_pylist())
    assert db.sql(query)[0][0].as_py() == 5 + sum(n for n in range(3000) if n % 2 and n % 3 == 0)


@pytest.mark.parametrize("is_colocated", [False, True])
def test_an_experiment_reads_beside_and_within_nested_columns(db, events, is_colocated):
    db.sql("CREATE TABLE arms (uid BIGINT, arm STRING, seen ARRAY<INT>) DISTRIBUTED BY HASH(uid) BUCKETS 2")
    db.sql("INSERT INTO arms SELECT number, if(number % 2, 'B', 'A'), [1] FROM numbers('number' = '100')")
    for table in ("arms", "events") if is_colocated else ():
        db.sql(f"ALTER TABLE {table} SET ('colocate_with' = 'users')")
    metrics = {"amount": "sum(amount)", "within": "sum(array_sum(array_map(x -> x + s['a'], map_values(tags))))"}
    result = db.ab("arms", "events", unit="uid", control="A", metrics=metrics).to_arrow().to_pylist()
    means = {row["metric"]: row["mean"] for row in result if row["group"] == "B"}
    of_b = range(1, 3000, 2)
    assert means == pytest.approx(
        {"amount": sum(n % 7 for n in of_b) / 50, "within": sum(n + n % 3 for n in of_b) / 50}
    )


def test_erasure_removes_rows_with_nested_columns(db, events):
    db.erase("uid", [7])
    assert db.sql("SELECT sum(s.a) FROM events")[0][0].as_py() == sum(n for n in range(3000) if n % 100 != 7)


def test_damage_in_any_leaf_is_found(db, events, tmp_path):
    [path] = (tmp_path / "home").rglob("*.parquet")
    last_leaf = pq.read_metadata(path).row_group(0).column(1)
    content = bytearray(path.read_bytes())
    content[last_leaf.data_page_offset + last_leaf.total_compressed_size - 9] ^= 1
    path.chmod(0o644)
    path.write_bytes(content)
    with pytest.raises(DamageError, match="damaged"):
        db.sql("SELECT max(s.a) FROM events")
