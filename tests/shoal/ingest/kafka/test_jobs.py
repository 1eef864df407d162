"""A job's life: its statements, its offsets, and what pauses it."""

import json
import threading
import time

import pytest

import shoal
from shoal.editlog import failpoints
from shoal.ingest.kafka import runner
from tests.shoal.ingest.kafka.conftest import Topic


@pytest.fixture(autouse=True)
def table(db):
    db.sql("CREATE TABLE t (k INT NOT NULL, s VARCHAR(5)) DISTRIBUTED BY HASH(k) BUCKETS 2")


def numbered(*keys):
    return [{"k": key} for key in keys]


@pytest.fixture
def keys(rows):
    return lambda: [key for [key] in rows("SELECT k FROM t ORDER BY k")]


def test_each_run_goes_on_where_the_last_one_ended(db, topic, keys):
    topic.send(*numbered(1, 2))
    topic.send(*numbered(3), partition=1)
    topic.create()
    assert topic.shown()["State"] == "NEED_SCHEDULE"
    assert db.consume() == 3
    assert db.consume("main.j") == 0
    topic.send(*numbered(4), None, b"")
    assert db.consume("j") == 1
    assert keys() == [1, 2, 3, 4]
    assert json.loads(topic.shown()["Progress"]) == {"0": "4", "1": "0"}
    assert json.loads(topic.shown()["Statistic"])["receivedMessages"] == 6


def test_the_end_is_where_the_topic_was_when_the_job_was_created(db, topic, keys):
    topic.send(*numbered(1))
    topic.create(source={"property.kafka_default_offsets": ""})
    topic.send(*numbered(2))
    db.consume()
    assert keys() == [2]


def test_only_the_named_partitions_are_read_from_the_named_offsets(db, topic, keys):
    topic.send(*numbered(1, 2, 3), partition=1)
    topic.send(*numbered(9))
    topic.create(source={"kafka_partitions": "1", "kafka_offsets": "1"})
    db.consume()
    assert keys() == [2, 3]


def test_a_backlog_is_loaded_in_bounded_batches_by_several_tasks(db, topic, keys):
    threads = set()
    for partition in (0, 1):
        topic.send(*numbered(*range(partition, 2000, 2)), partition=partition)
    topic.create(max_batch_rows=100)
    with failpoints.intercept(
        lambda name, _: name == "routine_load.fetched" and threads.add(threading.current_thread())
    ):
        db.consume()
    assert keys() == list(range(2000))
    assert json.loads(topic.shown()["Statistic"])["committedTaskNum"] >= 20
    assert len(threads) > 1 or db._engine.threads == 1


def test_a_pause_stops_the_commit_of_a_batch_that_is_under_way(db, topic, keys):
    topic.send(*numbered(1))
    topic.create()
    pausing = failpoints.intercept(lambda name, _: name == "routine_load.staged" and db.sql("PAUSE ROUTINE LOAD FOR j"))
    with pausing:
        assert db.consume() == 0
    with pytest.raises(shoal.InputError, match="is paused"):
        db.consume("j")
    db.sql("RESUME ALL ROUTINE LOAD")
    db.consume()
    assert keys() == [1]


def test_a_stopped_job_is_listed_with_all_and_frees_its_name(db, topic):
    topic.create()
    with pytest.raises(shoal.AlreadyExistsError):
        topic.create()
    db.sql("STOP ROUTINE LOAD FOR j")
    assert len(db.sql("SHOW ROUTINE LOAD")) == 0
    with pytest.raises(shoal.InputError, match="for good"):
        db.sql("RESUME ROUTINE LOAD FOR j")
    topic.create()
    assert db.sql("SHOW ALL ROUTINE LOAD LIKE 'j'")["State"].to_pylist() == ["STOPPED", "NEED_SCHEDULE"]


def test_a_job_that_is_made_from_show_create_goes_on_from_the_same_offsets(db, topic, rows):
    topic.send("1;a", "2;b")
    topic.create("COLUMNS TERMINATED BY ';', COLUMNS(k, x, s = concat(x, '\"')), WHERE k <> 4", format="csv")
    db.consume()
    [statement] = db.sql("SHOW CREATE ROUTINE LOAD FOR j")["CreateStmt"].to_pylist()
    db.sql(f"STOP ROUTINE LOAD FOR j; {statement}")
    topic.send("3;c", "4;d")
    db.consume()
    assert rows("SELECT * FROM t ORDER BY k") == [(1, 'a"'), (2, 'b"'), (3, 'c"')]


def test_a_bad_message_pauses_the_job_after_those_before_it(db, topic, keys):
    topic.send(*numbered(1, 2, "x", 4), partition=1)
    topic.create()
    with pytest.raises(shoal.InputError, match=r"partition 1, offset 2 .* 'x' does not fit INT"):
        db.consume()
    assert keys() == [1, 2]
    assert topic.shown()["State"] == "PAUSED"
    db.sql("ALTER ROUTINE LOAD FOR j FROM KAFKA ('kafka_partitions' = '1', 'kafka_offsets' = '3')")
    db.sql("RESUME ROUTINE LOAD FOR j")
    db.consume()
    assert keys() == [1, 2, 4]


def test_allowed_bad_messages_are_kept_and_can_be_mended_and_replayed(db, topic, keys, rows):
    topic.send({"k": 1}, {"k": 2, "s": "too long"}, b"\xff", '{"k": 3', {"k": 4}, {"s": "a"}, {"k": 5})
    topic.create(max_error_number=3)
    with pytest.raises(shoal.InputError, match=r"offset 5 .* NOT NULL"):
        db.consume()
    kept = "SELECT kafka_offset, message, is_base64 FROM shoal_rejected_messages ORDER BY 1"
    assert rows(kept) == [(1, '{"k": 2, "s": "too long"}', False), (2, "/w==", True), (3, '{"k": 3', False)]
    db.sql("ALTER TABLE t MODIFY COLUMN s VARCHAR(20)")
    db.sql("UPDATE shoal_rejected_messages SET message = concat(message, '}') WHERE kafka_offset = 3")
    assert rows("REPLAY ROUTINE LOAD FOR j") == [(2, 1)]
    assert rows("REPLAY ROUTINE LOAD FOR j") == [(0, 1)]
    assert keys() == [1, 2, 3, 4]


def test_a_share_of_bad_messages_is_allowed(db, topic, keys):
    topic.send(*numbered(*("x" if key % 100 == 0 else key for key in range(2000))))
    topic.create(max_filter_ratio=0.02)
    db.consume()
    assert len(keys()) == 1980
    topic.send(*numbered(*"x" * 100))
    with pytest.raises(shoal.InputError, match="cannot be loaded"):
        db.consume()


def test_an_error_that_names_no_row_is_traced_to_its_message(db, topic, keys, rows):
    db.sql("CREATE MATERIALIZED VIEW ids AS SELECT s, bitmap_union(to_bitmap(k)) FROM t GROUP BY s")
    topic.send(*numbered(1, 2, 3, -4, 5, "x", 7))
    topic.create(max_error_number=2)
    db.consume()
    assert keys() == [1, 2, 3, 5, 7]
    assert rows("SELECT kafka_offset FROM shoal_rejected_messages ORDER BY 1") == [(3,), (5,)]


def test_options_that_no_longer_suit_the_table_reject_no_message(db, topic):
    topic.send({"k": 1, "x": "a"})
    topic.create("COLUMNS(k, x, s = x)", max_error_number=100)
    db.sql("ALTER TABLE t DROP COLUMN s")
    with pytest.raises(shoal.InputError, match="no longer suit"):
        db.consume()
    assert db.tables() == ["main.t"]


def test_offsets_that_retention_has_removed_pause_the_job(db, topic, kafka, keys):
    topic.create()
    for key in (1, 2, 3):
        topic.send(*numbered(key))
    kafka.delete_before(topic.name, 0, 2)
    with pytest.raises(shoal.InputError, match=r"Partition 0 .* does not have offset 0.* retention"):
        db.consume()
    db.sql("ALTER ROUTINE LOAD FOR j FROM KAFKA ('kafka_partitions' = '0', 'kafka_offsets' = 'OFFSET_BEGINNING')")
    db.sql("RESUME ROUTINE LOAD FOR j")
    db.consume()
    assert keys() == [3]


def test_a_topic_that_is_made_anew_pauses_the_job_although_it_has_the_offsets(db, topic, kafka, keys):
    topic.send(*numbered(1))
    topic.create()
    db.consume()
    kafka.delete_topic(topic.name)
    kafka.create_topic(topic.name, 3)
    topic.send(*numbered(2, 3))
    topic.send(*numbered(4), partition=2)
    with pytest.raises(shoal.InputError, match="made anew"):
        db.consume()
    db.sql("ALTER ROUTINE LOAD FOR j FROM KAFKA ('property.kafka_default_offsets' = 'OFFSET_BEGINNING')")
    db.sql("RESUME ROUTINE LOAD FOR j")
    db.consume()
    assert keys() == [1, 2, 3, 4]


def test_a_run_that_cannot_reach_the_brokers_fails_and_leaves_the_job_running(db, topic, kafka, monkeypatch):
    monkeypatch.setattr("shoal.ingest.kafka.topic._TIMEOUT_SECONDS", 0.5)
    topic.create()
    monkeypatch.setattr(runner, "_PATIENCE_SECONDS", 0)
    kafka.set_up(False)
    try:
        with pytest.raises(shoal.UnavailableError, match=kafka.address()):
            db.consume()
    finally:
        kafka.set_up(True)
    assert topic.shown()["State"] == "NEED_SCHEDULE"


def test_a_rollback_takes_the_offsets_back_and_pauses_the_job(db, topic, keys):
    topic.send(*numbered(1))
    topic.create()
    db.consume()
    position = db.catalog.snapshot().position
    topic.send(*numbered(2))
    db.consume()
    db.sql(f"ALTER TABLE t ROLLBACK TO VERSION {position}")
    assert "rolled back" in topic.shown()["ReasonOfStateChanged"]
    db.sql("RESUME ROUTINE LOAD FOR j")
    db.consume()
    assert keys() == [1, 2]


def test_a_job_follows_its_table_into_the_recycle_bin_and_back(db, topic, keys):
    topic.create()
    topic.send(*numbered(1))
    db.sql("DROP TABLE t")
    assert topic.shown()["State"] == "CANCELLED"
    assert db.consume() == 0
    db.sql("RECOVER TABLE t")
    db.consume()
    assert keys() == [1]
    db.sql("DROP TABLE t FORCE")
    assert db.catalog.snapshot().feeds() == []


def test_a_secret_is_in_no_file_of_the_home_and_a_restore_asks_for_it(db, topic, tmp_path, cli):
    secret = "correct-horse-battery"
    topic.create(source={"property.sasl.username": "loader", "property.sasl.password": secret})
    with pytest.raises(shoal.InputError) as mistake:
        db.sql(f"CREATE ROUTINE LOAD k ON t FROM KAFKA ('property.sasl.password' = '{secret}' oops)")
    shown = [topic.shown(), db.sql("SHOW CREATE ROUTINE LOAD FOR j").to_pylist(), mistake.value]
    assert secret not in repr(shown)
    db.checkpoint()
    db.close()
    assert [each for each in tmp_path.rglob("*") if each.is_file() and secret.encode() in each.read_bytes()] == []
    assert cli("meta", "backup", tmp_path / "backup", "--home", tmp_path / "home").returncode == 0
    assert cli("meta", "restore", tmp_path / "backup", "--home", tmp_path / "restored").returncode == 0
    assert "Give them again" in cli("consume", "--home", tmp_path / "restored").stderr
    again = f"ALTER ROUTINE LOAD FOR j FROM KAFKA ('property.sasl.password' = '{secret}'); RESUME ROUTINE LOAD FOR j"
    assert cli("sql", again, "--home", tmp_path / "restored").returncode == 0
    topic.send(*numbered(1))
    assert cli("consume", "--home", tmp_path / "restored").stdout == "Rows loaded: 1.\n"


@pytest.mark.parametrize(
    ("clauses", "given", "source", "message"),
    [
        ("", {"max_batch_rowz": 5}, {}, "max_batch_rowz is not supported"),
        ("", {"format": "avro"}, {}, "format: avro is not supported"),
        ("COLUMNS (k)", {"partial_columns": "true"}, {}, "needs a UNIQUE KEY table"),
        ("", {"envelope": "debezium"}, {}, "need a UNIQUE KEY table"),
        ("", {"jsonpaths": '["$.a[", "$.b"]'}, {}, "jsonpaths"),
        ("COLUMNS(k, s = nonesuch(k))", {}, {}, "nonesuch"),
        ("WHERE missing > 1", {}, {}, "no field missing"),
        ("PARTITION(p9)", {}, {}, "p9"),
        ("", {}, {"kafka_topic": "absent"}, "Unknown topic"),
        ("", {}, {"kafka_partitions": "7"}, "no partition 7"),
        ("", {}, {"kafka_partitions": "0", "kafka_offsets": "50"}, "no offset 50"),
        ("", {}, {"property.plugin.library.paths": "x"}, "not supported"),
        ("", {}, {"property.isolation.level": "read_uncommitted"}, "can only be read_committed"),
        ("", {}, {"property.security.protocol": "pigeon"}, "refuses its properties"),
    ],
)
def test_a_mistake_fails_the_statement_by_name(db, topic, clauses, given, source, message):
    with pytest.raises(shoal.InputError, match=message):
        topic.create(clauses, source=source, **given)
    assert db.catalog.snapshot().feeds() == []


def test_an_experiment_sees_messages_while_the_job_follows_its_topic(db, kafka):
    layout = "DISTRIBUTED BY HASH(uid) BUCKETS 2 PROPERTIES ('colocate_with' = 'g')"
    db.sql(f"CREATE TABLE a (uid INT, grp STRING) {layout}; CREATE TABLE e (uid INT, n INT) UNIQUE KEY(uid) {layout}")
    db.sql("INSERT INTO a VALUES (1, 'A'), (2, 'A'), (3, 'B'), (4, 'B'); INSERT INTO e VALUES (1, 1), (3, 1)")
    (topic := Topic(kafka, db.sql)).create(table="e", max_batch_interval=0.01)
    (following := threading.Thread(target=db.consume, kwargs={"follow": True})).start()
    try:
        topic.send({"uid": 3, "n": 10}, {"uid": 4, "n": 30})
        deadline = time.monotonic() + 60
        while db.sql("SELECT sum(n) FROM e")[0][0].as_py() != 41:
            assert time.monotonic() < deadline
    finally:
        db.sql("PAUSE ROUTINE LOAD FOR j")
        following.join()
    [experiment] = db.ab("a", "e", unit="uid", group="grp", control="A", metrics={"n": "sum(n)"}).experiments
    assert experiment["metrics"]["n"]["B"]["mean"] == 20


def test_a_job_that_deleted_can_be_made_to_append(db, topic, rows):
    db.sql("CREATE TABLE u (k INT, n INT) UNIQUE KEY(k)")
    topic.create("WITH MERGE DELETE ON k > 0", table="u")
    db.sql("PAUSE ROUTINE LOAD FOR j; ALTER ROUTINE LOAD FOR j WITH APPEND; RESUME ROUTINE LOAD FOR j")
    topic.send(*numbered(1))
    db.consume()
    assert rows("SELECT k FROM u") == [(1,)]


def test_a_rollback_takes_the_rejected_messages_back_too(db, topic, keys, rows):
    topic.create(max_error_number=5)
    topic.send({"k": "one"})
    db.consume()
    position = db.catalog.snapshot().position
    db.sql("UPDATE shoal_rejected_messages SET message = '{\"k\": 1}'; REPLAY ROUTINE LOAD FOR j")
    topic.send({"k": "two"})
    db.consume()
    db.sql(f"ALTER TABLE t ROLLBACK TO VERSION {position}")
    assert (keys(), rows("SELECT message FROM shoal_rejected_messages")) == ([], [('{"k": "one"}',)])


def test_a_rollback_to_before_a_job_was_made_anew_skips_nothing(db, topic, keys, rows):
    topic.create()
    positions = []
    for key in (1, 2):
        topic.send(*numbered(key))
        db.consume()
        positions.append(db.catalog.snapshot().position)
    [(_, _, statement)] = rows("SHOW CREATE ROUTINE LOAD FOR j")
    assert "kafka_partitions" not in statement  # or it would read no new one
    db.sql(f"STOP ROUTINE LOAD FOR j; {statement}; ALTER TABLE t ROLLBACK TO VERSION {positions[0]}")
    db.sql("RESUME ROUTINE LOAD FOR j")
    db.consume()
    assert keys() == [1, 2]


@pytest.mark.parametrize(
    ("change", "given", "message", "cause"),
    [
        ("ALTER TABLE t RENAME COLUMN s text", {}, {"k": 1, "s": "2"}, "renamed text"),
        ("ALTER TABLE t DROP COLUMN s; ALTER TABLE t ADD COLUMN n INT", {"format": "csv"}, "1\t2", "places"),
        ("CREATE TABLE n LIKE t; ALTER TABLE t REPLACE WITH TABLE n", {}, {"k": 1}, "taken the name"),
    ],
)
def test_a_change_that_would_send_values_astray_pauses_the_job_once(db, topic, change, given, message, cause):
    topic.create(**given)
    db.sql(change)
    topic.send(message)
    with pytest.raises(shoal.InputError, match=cause):
        db.consume()
    db.sql("RESUME ROUTINE LOAD FOR j")
    assert db.consume() == 1
