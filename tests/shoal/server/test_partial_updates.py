"""Partial updates over the network."""

import pymysql
import pytest

FLEXIBLE = {"format": "json", "unique_key_update_mode": "UPDATE_FLEXIBLE_COLUMNS"}


def test_json_without_its_columns_is_refused_and_wipes_nothing(client):
    client.sql("CREATE TABLE t (k INT, a INT, b INT) UNIQUE KEY(k)", "INSERT INTO t VALUES (1, 1, 1)")
    assert "needs its columns" in client.load("t", '{"k": 1, "a": 9}', format="json", partial_columns="true")["Message"]
    client.load("t", '{"k": 1, "b": 2}', format="json", partial_columns="true", columns="k, b")
    assert client.sql("SELECT * FROM t") == [(1, 1, 2)]


def test_a_generated_column_shows_no_stored_value_and_allows_one_phase(client):
    client.sql("CREATE TABLE t (k INT, pay INT, bonus BIGINT, total INT AS (pay + bonus)) UNIQUE KEY(k)")
    client.sql("INSERT INTO t (k, pay) VALUES (1, 84321)")
    loader = client.as_new_user("LOAD")
    assert "Access denied" in loader.put("t/_stream_load", '{"k": 1, "bonus": 5000000000}', **FLEXIBLE).text
    with pytest.raises(pymysql.MySQLError, match="Access denied"):
        loader.sql("SET enable_unique_key_partial_update = true", "INSERT INTO t (k, bonus) VALUES (1, 5000000000)")
    assert "two phases" in client.load("t", '{"k": 1, "bonus": 1}', two_phase_commit="true", **FLEXIBLE)["Message"]


def test_a_prepared_one_commits_after_a_view_overflows_and_a_partition_goes(client):
    client.sql(
        "CREATE TABLE t (k INT, a BIGINT, b BIGINT, q INT) UNIQUE KEY(k) PARTITION BY RANGE(k) "
        "(PARTITION low VALUES LESS THAN (5), PARTITION high VALUES LESS THAN (9)) DISTRIBUTED BY HASH(k) "
        "PROPERTIES ('function_column.sequence_col' = 'q')",
        "CREATE MATERIALIZED VIEW v AS SELECT k, a * b FROM t",
        "INSERT INTO t VALUES (1, 1, 1, 5), (6, 1, 1, 5)",
    )
    body = f'{{"k": 1, "a": 2, "q": 1}} {{"k": 6, "a": {2**40}}}'
    assert client.load("t", body, label="l", two_phase_commit="true", **FLEXIBLE)["Status"] == "Success"
    client.sql(f"UPDATE t SET b = {2**40}", "ALTER TABLE t DROP PARTITION low")
    assert client.second_phase("commit", label="l")["status"] == "Success"
    assert client.sql("SELECT * FROM t") == [(6, 2**40, 2**40, 5)]


def test_a_misspelt_column_is_refused_and_an_underscore_passes_a_field_over(client):
    client.sql("CREATE TABLE t (k INT, a INT, b INT) UNIQUE KEY(k)", "INSERT INTO t VALUES (1, 1, 1)")
    assert "names aa" in client.load("t", "1\t9", partial_columns="true", columns="k, aa")["Message"]
    client.load("t", "1\t8\t9", partial_columns="true", columns="k, _note, raw, a = raw + 1")
    assert client.sql("SELECT * FROM t") == [(1, 10, 1)]


def test_a_row_that_raises_the_sequence_value_does_so_within_its_own_load(client):
    columns = "k INT, a INT, ts DATETIME DEFAULT CURRENT_TIMESTAMP ON UPDATE CURRENT_TIMESTAMP"
    client.sql(f"CREATE TABLE t ({columns}) UNIQUE KEY(k) PROPERTIES ('function_column.sequence_col' = 'ts')")
    client.sql("INSERT INTO t VALUES (1, 1, '2020-01-01'), (2, 1, '2020-01-01')")
    late = '"a": 3, "ts": "2021-01-01"'
    client.load("t", f'{{"k": 1, "a": 2}}{{"k": 1, {late}}}{{"k": 2, {late}}}{{"k": 2, "a": 2}}', **FLEXIBLE)
    assert client.sql("SELECT a, year(ts) > 2021 FROM t") == [(2, 1), (2, 1)]
