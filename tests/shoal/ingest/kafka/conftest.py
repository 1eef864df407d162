import json
import uuid

import pytest

from shoal.drills.kafka_mock import MockKafka


@pytest.fixture(scope="module")
def kafka():
    with MockKafka() as cluster:
        yield cluster


class Topic:
    """A new topic, and the statements of a job `j` that reads it."""

    def __init__(self, kafka, sql, partition_count=2):
        self.kafka, self.sql, self.name = kafka, sql, f"t{uuid.uuid4().hex[:8]}"
        kafka.create_topic(self.name, partition_count)

    def send(self, *messages, partition=0):
        values = (json.dumps(each) if isinstance(each, dict | list) else each for each in messages)
        self.kafka.produce(self.name, values, partition)

    def source(self, **more):
        given = {"kafka_broker_list": self.kafka.address(), "kafka_topic": self.name}
        return properties(given | {"property.kafka_default_offsets": "OFFSET_BEGINNING"} | more)

    def create(self, clauses="", table="t", source=None, **given):
        listed = properties({"format": "json"} | given)
        self.sql(
            f"CREATE ROUTINE LOAD j ON {table} {clauses} PROPERTIES {listed} FROM KAFKA {self.source(**source or {})}"
        )

    def shown(self):
        return self.sql("SHOW ALL ROUTINE LOAD FOR j").to_pylist()[-1]


def properties(given):
    return "(" + ", ".join(f"'{name}' = '{value}'" for name, value in given.items()) + ")"


@pytest.fixture
def topic(kafka, db):
    return Topic(kafka, db.sql)


@pytest.fixture
def rows(db):
    return lambda sql: list(zip(*(column.to_pylist() for column in db.sql(sql).columns), strict=True))
