"""librdkafka's mock cluster, which speaks Kafka's protocol on loopback, with the faults that its C interface offers."""

import ctypes
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from shoal.editlog.errors import InputError, UnavailableError
from shoal.ingest.kafka.topic import require_extra

_BROKER, _PRODUCER = 1, 0


def _library() -> ctypes.CDLL:
    import confluent_kafka

    package = Path(confluent_kafka.__file__).parent
    found = [*package.with_suffix(".libs").glob("librdkafka*"), *package.glob(".dylibs/librdkafka*")]
    if not found:
        raise InputError("The mock cluster needs the librdkafka of confluent-kafka's own wheel. Install that.")
    library = ctypes.CDLL(str(found[0]))
    for name in ("rd_kafka_conf_new", "rd_kafka_new", "rd_kafka_mock_cluster_new"):
        getattr(library, name).restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    return library


class MockKafka:
    """It has one broker, and keeps the last 5 MB of each partition."""

    def __init__(self) -> None:
        require_extra()
        self._library, error = _library(), ctypes.create_string_buffer(512)
        config, size = ctypes.c_void_p(self._library.rd_kafka_conf_new()), ctypes.c_size_t(len(error))
        self._library.rd_kafka_conf_set(config, b"log_level", b"0", error, size)
        self._owner = ctypes.c_void_p(self._library.rd_kafka_new(_PRODUCER, config, error, size))
        self._cluster = ctypes.c_void_p(self._library.rd_kafka_mock_cluster_new(self._owner, 1))
        self._call("set_controller_id", _BROKER)
        self._producers: dict[str, Any] = {}  # by topic

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._producers.clear()
        self._library.rd_kafka_mock_cluster_destroy(self._cluster)
        self._library.rd_kafka_destroy(self._owner)

    def _call(self, name: str, *arguments: object) -> None:
        getattr(self._library, f"rd_kafka_mock_{name}")(self._cluster, *arguments)

    def address(self) -> str:
        return str(self._library.rd_kafka_mock_cluster_bootstraps(self._cluster).decode())

    def create_topic(self, topic: str, partition_count: int = 1) -> None:
        self._call("topic_create", topic.encode(), partition_count, 1)

    def delete_topic(self, topic: str) -> None:
        self._producers.pop(topic, None)
        self._call("topic_delete", topic.encode())

    def delete_before(self, topic: str, partition: int, offset: int) -> None:
        """As retention does."""
        self._call("partition_delete_records", topic.encode(), partition, ctypes.c_int64(offset))

    def set_up(self, is_up: bool) -> None:
        self._call("broker_set_up" if is_up else "broker_set_down", _BROKER)

    def produce(self, topic: str, values: Iterable[str | bytes | None], partition: int = 0) -> None:
        """Returns once the broker has them, each once and in order."""
        from confluent_kafka import Producer

        if topic not in self._producers:
            config = {"enable.idempotence": True, "log_level": 0, "linger.ms": 1, "reconnect.backoff.max.ms": 100}
            self._producers[topic] = Producer(config | {"bootstrap.servers": self.address()})
        for value in values:
            self._producers[topic].produce(topic, value, partition=partition)
        if self._producers[topic].flush(60):
            raise UnavailableError("The mock cluster has not taken the messages.")
