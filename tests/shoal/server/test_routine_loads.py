"""Routine loads in a server: that it runs them, who may touch them, and where they show."""

import pymysql
import pytest

from shoal.drills.kafka_mock import MockKafka
from tests.shoal.ingest.kafka.conftest import Topic


@pytest.fixture
def topic(client):
    client.sql("CREATE TABLE t (k INT)")
    with MockKafka() as kafka:
        yield Topic(kafka, client.sql)
        client.sql("PAUSE ALL ROUTINE LOAD")


def test_a_job_runs_by_itself_and_shows_in_the_metrics_and_the_console(client, topic, eventually):
    topic.create(source={"property.sasl.password": "hush-hush"})
    [(job_id, *_)] = client.sql("SHOW ROUTINE LOAD")
    topic.send({"k": 1}, {"k": 2})
    eventually(lambda: f'shoal_routine_load_rows_total{{job="{job_id}"}} 2.0' in client.get("/metrics").text)
    eventually(lambda: f'shoal_routine_load_lag_messages{{job="{job_id}"}} 0.0' in client.get("/metrics").text)
    topic.send({"k": "<private>"})
    eventually(lambda: f'_state{{job="{job_id}",state="PAUSED"}} 1.0' in client.get("/metrics").text)
    assert client.sql("SELECT k FROM t ORDER BY k") == [(1,), (2,)]
    assert "offset 2" in (page := client.get("/loads").text)
    assert "<private>" not in page + client.server.log.read_text()
    assert "offset 2" not in client.as_new_user("READ").get("/loads").text
    loader = client.as_new_user("LOAD")
    assert "offset 2" in (seen := loader.get("/loads").text + str(loader.sql("SHOW ROUTINE LOAD")))
    assert "private" not in seen
    files = [client.server.log, *client.server.home.glob("*.jsonl")]
    assert "hush-hush" not in page + client.get("/queries").text + "".join(each.read_text() for each in files)


def test_only_an_administrator_names_brokers_and_a_loader_does_the_rest(client, topic):
    loader, reader = client.as_new_user("LOAD"), client.as_new_user("READ")
    topic.create()
    loader.sql("PAUSE ROUTINE LOAD FOR j", "ALTER ROUTINE LOAD FOR j PROPERTIES ('max_error_number' = '5')")
    assert (len(loader.sql("SHOW ROUTINE LOAD")), len(reader.sql("SHOW ROUTINE LOAD"))) == (1, 0)
    for user, statement, cause in [
        (loader, f"CREATE ROUTINE LOAD other ON t FROM KAFKA {topic.source()}", "ADMIN"),
        (loader, "ALTER ROUTINE LOAD FOR j FROM KAFKA ('kafka_topic' = 'other')", "ADMIN"),
        (loader, "ALTER ROUTINE LOAD FOR j COLUMNS (card, k = card)", "ADMIN"),
        (reader, "RESUME ROUTINE LOAD FOR j", "no routine load"),
        (reader, "SHOW CREATE ROUTINE LOAD FOR j", "no routine load"),
    ]:
        with pytest.raises(pymysql.MySQLError, match=cause):
            user.sql(statement)
