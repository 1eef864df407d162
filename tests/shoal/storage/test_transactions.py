"""Transactions that overlap. A rival runs at a chosen step of the statement, so nothing here depends on timing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

import shoal
from shoal.editlog import failpoints
from shoal.storage.dictionary.check import find_wrong_slots
from shoal.storage.write.locks import Claim, TableLocks

COLOCATED = 'DISTRIBUTED BY HASH(k) BUCKETS 2 PROPERTIES ("colocate_with" = "g")'
MODELS = {
    "DUPLICATE": "(k INT, n BIGINT) DUPLICATE KEY(k)",
    "UNIQUE": "(k INT, n BIGINT) UNIQUE KEY(k)",
    "AGGREGATE": "(k INT, n BIGINT SUM) AGGREGATE KEY(k)",
}


def rows_of(db, table):
    return sorted(tuple(row.values()) for row in db.read(table).to_pylist())


def run_beside(db, statement, *rivals):
    """The rivals commit once the statement has read its rows. Returns how often the statement came that far."""
    pending, attempts = list(rivals), []
    own_thread = threading.get_ident()

    def at(name, path):
        if name == "load.staged" and threading.get_ident() == own_thread:
            attempts.append(name)
            with ThreadPoolExecutor(1) as pool:
                while pending:
                    rival = pending.pop(0)
                    pool.submit(rival if callable(rival) else lambda sql=rival: db.sql(sql)).result()

    with failpoints.intercept(at):
        db.sql(statement)
    assert pending == []
    return len(attempts)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("DUPLICATE", [(1, 11), (1, 100), (2, 21), (3, 300)]),
        ("UNIQUE", [(1, 100), (2, 21), (3, 300)]),
        ("AGGREGATE", [(1, 111), (2, 21), (3, 300)]),
    ],
)
def test_loads_during_an_overwrite_take_effect_after_it(db, model, expected):
    db.sql(f"CREATE TABLE t {MODELS[model]} {COLOCATED}; INSERT INTO t VALUES (1, 10), (2, 20)")
    rivals = "INSERT INTO t VALUES (1, 100)", "INSERT INTO t VALUES (3, 300)"
    assert run_beside(db, "INSERT OVERWRITE TABLE t SELECT k, n + 1 FROM t", *rivals) == 1
    assert rows_of(db, "t") == expected


@pytest.mark.parametrize("model", MODELS)
def test_a_delete_needs_one_attempt_beside_a_flood_of_loads_and_their_compaction(db, model):
    db.sql(f"CREATE TABLE t {MODELS[model]} {COLOCATED}; INSERT INTO t VALUES (6, 1), (7, 1)")
    flood = [f"INSERT INTO t VALUES ({k}, 1)" for k in range(10, 22)]
    assert run_beside(db, "DELETE FROM t WHERE k = 6", *flood, db.maintain) == 1
    assert rows_of(db, "t") == [(k, 1) for k in (7, *range(10, 22))]


def test_a_rebucketing_moves_the_rows_and_partitions_that_arrive_meanwhile(db):
    db.sql(f"CREATE TABLE t (k INT, day INT) AUTO PARTITION BY LIST (day) () {COLOCATED}")
    db.sql("CREATE MATERIALIZED VIEW v AS SELECT day, count(*) FROM t GROUP BY day; INSERT INTO t VALUES (1, 1)")
    statement = 'ALTER COLOCATE GROUP g SET ("buckets" = "5")'
    assert run_beside(db, statement, "INSERT INTO t VALUES (2, 1), (3, 2)") == 1
    assert rows_of(db, "t") == [(1, 1), (2, 1), (3, 2)]
    snapshot = db.catalog.snapshot()
    assert snapshot.partitions(snapshot.table("t"))["buckets"].tolist() == [5, 5]
    assert list(find_wrong_slots(db.catalog.paths, snapshot, lambda *_: None)) == []
    assert db.sql("SHOW ALTER TABLE MATERIALIZED VIEW")["State"].to_pylist() == ["FINISHED"]


def test_a_table_that_joins_a_group_during_its_rebucketing_is_moved_too(db):
    db.sql(f"CREATE TABLE t (k INT) {COLOCATED}")
    run_beside(db, 'ALTER COLOCATE GROUP g SET ("buckets" = "5")', f"CREATE TABLE late (k INT) {COLOCATED}")
    snapshot = db.catalog.snapshot()
    assert snapshot.table("late").group_id == snapshot.table("t").group_id


def test_loads_into_a_table_that_is_only_read_cost_no_second_attempt(db):
    db.sql("CREATE TABLE source (k INT); CREATE TABLE copy (k INT); INSERT INTO source VALUES (1)")
    assert run_beside(db, "INSERT INTO copy SELECT * FROM source", "INSERT INTO source VALUES (2)") == 1
    assert rows_of(db, "copy") == [(1,)]


def test_two_statements_that_each_read_what_the_other_writes_do_not_both_miss_it(db):
    db.sql("CREATE TABLE a (n BIGINT); CREATE TABLE b (n BIGINT)")
    run_beside(db, "INSERT INTO a SELECT count(*) FROM b", "INSERT INTO b SELECT count(*) FROM a")
    assert rows_of(db, "b") == [(0,)]
    assert rows_of(db, "a") == [(1,)]


def test_sums_that_were_loaded_meanwhile_are_not_added_twice(db):
    db.sql(f"CREATE TABLE t {MODELS['AGGREGATE']} {COLOCATED}; INSERT INTO t VALUES (1, 1)")
    run_beside(db, "INSERT INTO t SELECT k, n FROM t", "INSERT INTO t VALUES (1, 10)")
    assert rows_of(db, "t") == [(1, 22)]


def test_a_second_attempt_holds_its_table_and_rivals_wait_for_it(db):
    db.sql(f"CREATE TABLE t {MODELS['UNIQUE']} {COLOCATED}; INSERT INTO t VALUES (1, 0)")
    own_thread, waiting, rivals = threading.get_ident(), threading.Event(), []

    def note_waiting(step, *_):
        if step == "Waiting for another write":
            waiting.set()

    def start_a_rival(name, path):
        if name == "load.staged" and threading.get_ident() == own_thread:
            rivals.append(pool.submit(db.sql, "UPDATE t SET n = n + 1", progress=note_waiting))
            while not (rivals[-1].done() or waiting.wait(0.01)):
                pass

    with ThreadPoolExecutor(1) as pool, failpoints.intercept(start_a_rival):
        db.sql("UPDATE t SET n = n + 100")
    assert [each.exception() for each in rivals] == [None, None]
    assert rows_of(db, "t") == [(1, 102)]


def test_a_load_that_meets_a_truncate_lands_after_it(db):
    db.sql("CREATE TABLE t (k INT); INSERT INTO t VALUES (1)")
    assert run_beside(db, "INSERT INTO t VALUES (2)", "TRUNCATE TABLE t") == 1
    assert rows_of(db, "t") == [(2,)]


def test_a_load_starts_again_when_its_table_has_been_rebucketed(db):
    db.sql(f"CREATE TABLE t (k INT) {COLOCATED}; CREATE TABLE source (k INT)")
    db.load("source", pa.table({"k": pa.array(range(1000), pa.int32())}))
    run_beside(db, "INSERT INTO t SELECT * FROM source", 'ALTER COLOCATE GROUP g SET ("buckets" = "3")')
    assert db.sql("SELECT count(DISTINCT k) FROM t")[0].to_pylist() == [1000]


def test_an_exclusive_claim_goes_before_shared_ones_that_came_after_it():
    locks, tables = TableLocks(), frozenset({1})
    first, exclusive = Claim(tables, is_exclusive=False), Claim(tables, is_exclusive=True)
    locks.acquire(first, lambda: None)
    is_queued = threading.Event()

    def give_up():
        raise shoal.CancelledError("It would have to wait.")

    with ThreadPoolExecutor(1) as pool:
        granted = pool.submit(locks.acquire, exclusive, is_queued.set)
        is_queued.wait()
        with pytest.raises(shoal.CancelledError):
            locks.acquire(Claim(tables, is_exclusive=False), give_up)
        locks.acquire(Claim(frozenset({2}), is_exclusive=True), give_up)
        locks.release(first)
        granted.result()


def test_many_updates_of_one_table_all_succeed(db):
    db.sql(f"CREATE TABLE t {MODELS['UNIQUE']} {COLOCATED}; INSERT INTO t VALUES (0, 0)")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(db.sql, ["UPDATE t SET n = n + 1"] * 40))
    assert rows_of(db, "t") == [(0, 40)]


def test_a_delete_that_matches_nothing_has_its_place_in_the_order_too(db):
    db.sql(f"CREATE TABLE a {MODELS['UNIQUE']}; INSERT INTO a VALUES (1, 1), (2, 5)")
    db.sql("CREATE TABLE b (k INT); INSERT INTO b VALUES (9)")
    rivals = "INSERT INTO a VALUES (1, 7)", "DELETE FROM b WHERE EXISTS (SELECT * FROM a WHERE n = 0)"
    run_beside(db, "UPDATE a SET n = 0", *rivals)
    assert rows_of(db, "b") == [(9,)]
    assert rows_of(db, "a") == [(1, 0), (2, 0)]  # so the UPDATE came after the DELETE, and so after the INSERT


def test_a_frame_that_is_loaded_during_an_overwrite_and_again_after_it_is_there_once(db):
    db.load("t", pa.table({"k": [1]}))
    frame = pa.table({"k": [2]})
    run_beside(db, "INSERT OVERWRITE TABLE t SELECT 1", lambda: db.load("t", frame))
    db.load("t", frame)
    assert rows_of(db, "t") == [(1,), (2,)]


def test_the_recycle_bin_gets_only_what_an_overwrite_removed(db):
    db.sql("CREATE TABLE t (k INT); INSERT INTO t VALUES (1)")
    run_beside(db, "INSERT OVERWRITE TABLE t VALUES (3)", "INSERT INTO t VALUES (2)")
    assert rows_of(db, "t") == [(2,), (3,)]
    db.sql("TRUNCATE TABLE t FORCE; RECOVER PARTITION t FROM t")
    assert rows_of(db, "t") == [(1,)]


def test_a_writer_that_waits_for_a_table_keeps_no_query_from_starting(db):
    db.sql(f"CREATE TABLE t {MODELS['UNIQUE']}; INSERT INTO t VALUES (1, 0)")
    db.sql("CREATE COMPUTE GROUP one PROPERTIES ('max_concurrency' = '1')")
    locks, claim = db._engine.transactions.shared.tables, Claim(frozenset({db.catalog.snapshot().table("t").id}), True)
    locks.acquire(claim, lambda: None)
    is_waiting = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            writer = pool.submit(
                db.sql, "INSERT INTO t VALUES (2, 0)", compute_group="one", progress=lambda *_: is_waiting.set()
            )
            is_waiting.wait()
            assert len(db.sql("SELECT * FROM t", compute_group="one", timeout=60)) == 1
        finally:
            locks.release(claim)
    assert writer.result()["rows"].to_pylist() == [1]
