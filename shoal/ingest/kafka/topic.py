"""Asks the brokers about one topic: its identity, its partitions, and where they begin and end."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from shoal.auth.sealing import unseal
from shoal.editlog.errors import InputError, UnavailableError
from shoal.ingest.kafka import client_settings
from shoal.ingest.kafka.client_settings import SECRET, client_config
from shoal.ingest.kafka.definition import Source
from shoal.recovery.paths import HomePaths

BEGINNING, END = "OFFSET_BEGINNING", "OFFSET_END"
_TIMEOUT_SECONDS = 5.0
_NO_ID = "A" * 22  # as old brokers give it


class HaltError(InputError):
    """A job cannot go on until someone acts, and is paused with this as the reason."""


class Access(NamedTuple):
    """All that a client needs. It has the secrets, and so is never stored or shown."""

    brokers: str
    topic: str
    settings: dict[str, str]

    def __repr__(self) -> str:
        return f"Access({self.brokers}, {self.topic})"

    def without_secrets(self, text: str) -> str:
        for secret in filter(None, map(self.settings.get, SECRET)):
            text = text.replace(secret, client_settings.HIDDEN)
        return text

    def new_client(self, kind: Callable[[Any], Any], on_error: Callable[[Any], None], *, is_consumer: bool) -> Any:
        from confluent_kafka import KafkaException

        try:
            return kind(client_config(self.brokers, self.settings, is_consumer=is_consumer) | {"error_cb": on_error})
        except KafkaException as error:
            reason = self.without_secrets(error.args[0].str())
            raise HaltError(f"Kafka's client refuses its properties: {reason}. Correct them.") from None


def require_extra() -> None:
    if not (find_spec("confluent_kafka") and find_spec("cryptography")):
        raise InputError("Routine Load needs the extra kafka. Install it with: pip install 'shoal[kafka]'")


def access_to(paths: HomePaths, source: Source) -> Access:
    require_extra()
    if (secrets := unseal(paths, source.sealed)) is None:
        raise HaltError(
            "Its passwords were encrypted with the cluster-secret of another home, as after a restore. "
            "Give them again with ALTER ROUTINE LOAD ... FROM KAFKA (...)."
        )
    return Access(source.brokers, source.topic, dict(source.settings) | secrets)


class Description(NamedTuple):
    id: str
    partitions: list[int]


class Topic:
    """Threads may share it. Whatever goes wrong with the brokers is an `UnavailableError`."""

    def __init__(self, access: Access) -> None:
        from confluent_kafka.admin import AdminClient

        self._access, self.name = access, access.topic
        self._complaints: list[str] = []  # the latest one about a connection, which says more than a timeout does
        self._admin = access.new_client(AdminClient, partial(_note_complaint, self._complaints), is_consumer=False)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        from confluent_kafka import KafkaException

        try:
            yield
        except KafkaException as error:
            self._admin.poll(0)
            reason = self._access.without_secrets(self._complaints.pop() if self._complaints else error.args[0].str())
            raise UnavailableError(f"Cannot read topic {self.name} at {self._access.brokers}: {reason}.") from None
        self._admin.poll(0)
        self._complaints.clear()

    def describe(self) -> Description:
        from confluent_kafka import KafkaException, TopicCollection

        with self._asking():
            cluster = self._admin.list_topics(self.name, timeout=_TIMEOUT_SECONDS)
            if (error := cluster.topics[self.name].error) is not None:
                self._complaints.clear()
                raise KafkaException(error)
            topic_id = ""
            if cluster.controller_id in cluster.brokers:  # The client asks only a controller for the id.
                asked = self._admin.describe_topics(TopicCollection([self.name]), request_timeout=_TIMEOUT_SECONDS)
                topic_id = str(asked[self.name].result().topic_id)
        return Description("" if topic_id == _NO_ID else topic_id, sorted(cluster.topics[self.name].partitions))

    def require_same(self, topic_id: str) -> list[int]:
        """Returns its partitions. Offsets mean nothing in another topic of the same name."""
        found = self.describe()
        if topic_id and not found.id:
            raise UnavailableError(f"The brokers at {self._access.brokers} have no controller at the moment.")
        if topic_id and found.id != topic_id:
            raise HaltError(
                f"Topic {self.name} has been deleted and made anew. Say where to go on: ALTER ROUTINE LOAD ... FROM "
                f'KAFKA ("property.kafka_default_offsets" = "{BEGINNING}"), and then RESUME.'
            )
        return found.partitions

    def offsets(self, wanted: Mapping[int, str | int], *, is_committed: bool = True) -> dict[int, int]:
        """For each partition: its `BEGINNING`, its `END`, or its first message from a time in ms, which may be -1."""
        from confluent_kafka import IsolationLevel, TopicPartition
        from confluent_kafka.admin import OffsetSpec

        named = {BEGINNING: OffsetSpec.earliest(), END: OffsetSpec.latest()}
        asked = {
            TopicPartition(self.name, partition): named[what]
            if isinstance(what, str)
            else OffsetSpec.for_timestamp(what)
            for partition, what in wanted.items()
        }
        level = IsolationLevel.READ_COMMITTED if is_committed else IsolationLevel.READ_UNCOMMITTED
        with self._asking():
            answers = (
                self._admin.list_offsets(asked, isolation_level=level, request_timeout=_TIMEOUT_SECONDS)
                if asked
                else {}
            )
            return {place.partition: answer.result().offset for place, answer in answers.items()}

    def ends(self, partitions: Collection[int], *, is_committed: bool = True) -> dict[int, int]:
        """With `is_committed`, a partition ends where its first open transaction begins."""
        return self.offsets(dict.fromkeys(partitions, END), is_committed=is_committed)

    def report(self, offsets: Mapping[int, int]) -> None:
        """Tells the job's consumer group, if it names one, for the sake of Kafka's monitors. Shoal never reads it."""
        from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

        if (group := self._access.settings.get(client_settings.GROUP)) and offsets:
            places = [TopicPartition(self.name, *each) for each in offsets.items()]
            request = [ConsumerGroupTopicPartitions(group, places)]
            self._admin.alter_consumer_group_offsets(request, request_timeout=_TIMEOUT_SECONDS)


def _note_complaint(complaints: list[str], error: Any) -> None:
    if error.code() != error._ALL_BROKERS_DOWN:
        complaints[:] = [error.str()]
