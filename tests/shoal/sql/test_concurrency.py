"""Statements that overlap in time."""

from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.usefixtures("stays_sound")


def test_readers_never_see_half_a_commit_and_no_update_is_lost(db, rows):
    db.sql("CREATE TABLE t (k INT, n INT) UNIQUE KEY(k) AUTO PARTITION BY LIST (k) () DISTRIBUTED BY HASH(k) BUCKETS 3")
    db.sql("INSERT INTO t VALUES (1, 0), (2, 0), (3, 0)")
    db.sql("CREATE TABLE o LIKE t")
    db.sql("INSERT INTO o SELECT * FROM t")

    def write():
        for _ in range(8):
            db.sql("UPDATE t SET n = n + 1")
            db.sql("INSERT OVERWRITE TABLE o SELECT * FROM t")

    seen = set()
    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write), pool.submit(write)]
        while not all(writer.done() for writer in writers):
            seen.update(
                rows("SELECT count(*), count(DISTINCT n) FROM t UNION SELECT count(*), count(DISTINCT n) FROM o")
            )
    for writer in writers:
        writer.result()
    assert seen == {(3, 1)}  # always three rows, with one value between them
    assert db.read("t")["n"].to_pylist() == [16, 16, 16]


@pytest.mark.parametrize(
    ("model", "change", "interrupted_steps"),
    [
        ("UNIQUE", "UPDATE t SET v = 'changed'", ["Writing rows"]),
        ("UNIQUE", "DELETE FROM t WHERE at = 1", ["Writing rows"]),
        ("DUPLICATE", "DELETE FROM t WHERE at = 1", ["Reading rows", "Writing rows"]),
    ],
)
def test_a_load_during_a_change_is_not_undone(db, rows, model, change, interrupted_steps):
    db.sql(f"CREATE TABLE t (k INT, at INT, v STRING) {model} KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 2")
    db.sql("INSERT INTO t VALUES (1, 1, 'a')")
    pending = ["INSERT INTO t VALUES (1, 2, 'rival')"]

    def interrupt_once(step, *_):
        if pending and step in interrupted_steps:
            db.session().sql(pending.pop())

    db.sql(change, progress=interrupt_once)
    assert pending == []
    assert rows("SELECT at FROM t") == [(2,)]
