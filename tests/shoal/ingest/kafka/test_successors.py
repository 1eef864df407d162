"""Jobs that outlive a change of their table, or take over from one that has stopped."""

import pytest

import shoal


@pytest.fixture(autouse=True)
def table(db):
    db.sql("CREATE TABLE t (k INT, n TINYINT)")


def test_a_rollback_gives_each_job_the_offsets_of_the_one_that_read_its_partitions(db, topic, rows):
    for partition, job in enumerate("xy"):
        topic.send({"k": partition}, partition=partition)
        source = topic.source(kafka_partitions=partition)
        db.sql(f"CREATE ROUTINE LOAD {job} ON t PROPERTIES ('format' = 'json') FROM KAFKA {source}")
    db.consume()
    position = db.catalog.snapshot().position
    for job in "xy":
        db.sql(f"STOP ROUTINE LOAD FOR {job}; {rows(f'SHOW CREATE ROUTINE LOAD FOR {job}')[0][2]}")
    db.sql(f"ALTER TABLE t ROLLBACK TO VERSION {position}; RESUME ALL ROUTINE LOAD")
    db.consume()
    assert rows("SELECT k FROM t ORDER BY k") == [(0,), (1,)]


def test_a_replay_leaves_out_what_a_successor_has_read_again(db, topic, rows):
    topic.send({"k": 1, "n": 1000})
    topic.create(max_error_number=5)
    db.consume()
    db.sql("STOP ROUTINE LOAD FOR j")
    topic.create("COLUMNS (k, n, n = n DIV 100)")
    db.consume()
    db.sql("REPLAY ROUTINE LOAD FOR j")
    assert rows("SELECT * FROM t") == [(1, 10)]


def test_a_replay_is_refused_after_a_column_is_renamed(db, topic):
    topic.send({"k": 1, "n": 1000})
    topic.create(max_error_number=5)
    db.consume()
    with pytest.raises(shoal.InputError, match="renamed m"):
        db.sql("ALTER TABLE t RENAME COLUMN n m; REPLAY ROUTINE LOAD FOR j")


@pytest.mark.parametrize(
    ("clauses", "kind", "change", "message"),
    [
        ("", "json", "ADD COLUMN a INT; ALTER TABLE t RENAME COLUMN a b", '{"k": 1, "a": 2}'),
        ("COLUMNS (k = k + 0)", "csv", "DROP COLUMN n; ALTER TABLE t ADD COLUMN z INT", "1\t2"),
    ],
)
def test_a_job_pauses_where_a_field_would_go_astray(db, topic, clauses, kind, change, message):
    topic.create(clauses, format=kind)
    db.sql(f"ALTER TABLE t {change}")
    topic.send(message)
    with pytest.raises(shoal.ShoalError, match="ALTER the job's COLUMNS"):
        db.consume()


def test_offsets_without_partitions_are_refused_where_that_is_ambiguous(db, topic):
    with pytest.raises(shoal.InputError, match="which partitions"):
        topic.create(source={"kafka_offsets": "OFFSET_END"})
    topic.create(source={"kafka_partitions": 1}, timezone="")
    with pytest.raises(shoal.InputError, match="which partitions"):
        db.sql("PAUSE ROUTINE LOAD FOR j; ALTER ROUTINE LOAD FOR j FROM KAFKA ('kafka_offsets' = '0')")
