"""Routine Load in a real server, from a real Kafka broker."""

import json
import time
import uuid
from datetime import UTC, datetime

import pymysql
import pytest
from confluent_kafka import TopicPartition

from shoal.drills.failover import wait_for
from tests.shoal.ingest.kafka.conftest import properties
from tools import kafka_broker

pytestmark = pytest.mark.interop


@pytest.fixture(scope="module")
def broker(program, tmp_path_factory):
    program("mvn", "maven"), program("java", "default-jdk-headless"), program("openssl", "openssl")
    with kafka_broker.Broker(tmp_path_factory.mktemp("broker")) as running:
        yield running


class Job:
    def __init__(self, broker, client):
        self.broker, self.client, self.topic = broker, client, uuid.uuid4().hex
        broker.create_topic(self.topic, 2)
        client.sql("CREATE TABLE t (k INT)")
        self.producer = broker.producer()

    def create(self, **more):
        given = {"kafka_broker_list": self.broker.address, "kafka_topic": self.topic}
        source = properties(given | {"property.kafka_default_offsets": "OFFSET_BEGINNING"} | more)
        self.client.sql(f"CREATE ROUTINE LOAD j ON t PROPERTIES ('format' = 'json') FROM KAFKA {source}")

    def send(self, *keys, partition=0, producer=None, **options):
        producer = self.producer if producer is None else producer
        for key in keys:
            producer.produce(self.topic, json.dumps({"k": key}), partition=partition, **options)
        assert not producer.flush(60)

    def shown(self):
        return self.client.server.connect().sql(f"SHOW ROUTINE LOAD FOR {self.client.database}.j").to_pylist()[0]

    def keys(self):
        return [key for [key] in self.client.sql("SELECT k FROM t ORDER BY k")]

    def wait_for(self, keys):
        wait_for("the messages", lambda: len(self.keys()) >= len(keys))
        assert self.keys() == list(keys)


@pytest.fixture
def job(broker, client):
    made = Job(broker, client)
    yield made
    if client.sql("SHOW ROUTINE LOAD"):
        client.sql("STOP ROUTINE LOAD FOR j")


def test_only_committed_transactions_are_loaded_and_their_markers_leave_no_lag(job, broker):
    job.create()
    producer = broker.producer({"transactional.id": job.topic})
    producer.init_transactions(60)
    for keys, end in (([1, 2], producer.commit_transaction), ([-1, -2], producer.abort_transaction)):
        producer.begin_transaction()
        job.send(*keys, producer=producer)
        end(60)
    producer.begin_transaction()
    job.send(3, producer=producer)
    job.send(0, partition=1)
    job.wait_for([0, 1, 2])
    producer.commit_transaction(60)
    job.wait_for([0, 1, 2, 3])
    producer.begin_transaction()
    job.send(-3, producer=producer)
    producer.abort_transaction(60)
    wait_for("the markers to be passed", lambda: json.loads(job.shown()["Progress"])["0"] == "9")
    assert set(json.loads(job.shown()["Lag"]).values()) == {0}
    assert job.keys() == [0, 1, 2, 3]


def test_it_goes_on_by_itself_after_the_broker_is_killed(job, broker):
    job.create()
    job.send(*range(1000))
    job.wait_for(range(1000))
    broker.kill()
    try:
        wait_for("the outage to show", lambda: job.shown()["OtherMsg"])
        assert job.shown()["State"] == "RUNNING"
    finally:
        broker.start()
    job.send(*range(1000, 2000), partition=1)
    job.wait_for(range(2000))


def test_a_new_partition_is_read_from_its_first_message(job, broker):
    job.send(-1)
    job.create(**{"property.kafka_default_offsets": "OFFSET_END"})
    broker.add_partitions(job.topic, 3)
    job.send(1, 2, partition=2, producer=broker.producer())
    job.wait_for([1, 2])


def test_a_time_is_turned_into_offsets(job):
    now = int(time.time())
    job.send(1, timestamp=(now - 100) * 1000)
    job.send(2, timestamp=now * 1000)
    in_shanghai = datetime.fromtimestamp(now - 50 + 8 * 3600, UTC)
    job.create(**{"property.kafka_default_offsets": f"{in_shanghai:%Y-%m-%d %H:%M:%S}"})
    job.send(3, partition=1)
    job.wait_for([2, 3])


def test_sasl_and_tls_show_no_secret(job, broker, client):
    secure = {
        "kafka_broker_list": broker.secure_address,
        "property.security.protocol": "SASL_SSL",
        "property.ssl.ca.location": broker.certificate,
        "property.sasl.mechanism": "PLAIN",
        "property.sasl.username": kafka_broker.USER,
    }
    with pytest.raises(pymysql.MySQLError, match=r"(?i)authentication") as refused:
        job.create(**secure, **{"property.sasl.password": "wrong-horse"})
    job.create(**secure, **{"property.sasl.password": kafka_broker.PASSWORD})
    job.send(1)
    job.wait_for([1])
    shown = [job.shown(), client.sql("SHOW CREATE ROUTINE LOAD FOR j"), refused.value, client.server.log.read_text()]
    assert "-horse" not in str(shown)


@pytest.mark.parametrize("loss", ["retention", "a new topic"])
def test_messages_that_are_gone_pause_it(job, broker, client, loss):
    job.create()
    job.send(1)
    job.wait_for([1])
    client.sql("PAUSE ROUTINE LOAD FOR j")
    job.send(2, 3)
    if loss == "retention":
        [deleting] = broker.admin.delete_records([TopicPartition(job.topic, 0, 2)]).values()
        deleting.result()
    else:
        broker.admin.delete_topics([job.topic])[job.topic].result()
        wait_for("the topic to go", lambda: job.topic not in broker.admin.list_topics().topics)
        broker.create_topic(job.topic, 2)
        job.send(7, 8, 9, producer=broker.producer())
    client.sql("RESUME ROUTINE LOAD FOR j")
    wait_for("a pause", lambda: job.shown()["State"] == "PAUSED")
    assert ("retention" if loss == "retention" else "anew") in job.shown()["ReasonOfStateChanged"]
    assert job.keys() == [1]
