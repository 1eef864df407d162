"""Reads batches of messages from given offsets. It joins no consumer group, since the catalog says where to read."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shoal.editlog.errors import UnavailableError
from shoal.ingest.kafka.topic import Access, HaltError
from shoal.native.working_arrays import Longs

_MESSAGES_PER_STEP = 10_000
_MESSAGES_PER_CALL = 300  # With 700 alive, Python's collector would start, and take a third of the time.
_WAIT_SECONDS, _STALL_SECONDS = 0.02, 5.0


class Batch(NamedTuple):
    """Each partition's messages are in order, and are all that it has from its start to its stop."""

    values: pa.Array
    partitions: Longs
    offsets: Longs
    starts: dict[int, int]
    stops: dict[int, int]  # excluded

    def cut(self, at: int) -> tuple["Batch", "Batch"]:
        """The messages before this place, and the rest."""
        later, firsts = np.unique(self.partitions[at:], return_index=True)
        middles = self.stops | dict(zip(later.tolist(), self.offsets[at:][firsts].tolist(), strict=True))
        return (
            Batch(self.values[:at], self.partitions[:at], self.offsets[:at], self.starts, middles),
            Batch(self.values[at:], self.partitions[at:], self.offsets[at:], middles, self.stops),
        )

    @property
    def moves(self) -> tuple[tuple[int, int, int], ...]:
        return tuple((each, start, self.stops[each]) for each, start in self.starts.items() if self.stops[each] > start)


class Limits(NamedTuple):
    message_count: int
    size_bytes: int


def out_of_range(topic: str, partition: int, offset: int, why: str) -> HaltError:
    return HaltError(
        f"Partition {partition} of topic {topic} does not have offset {offset}, which is next: {why}. Say where to go "
        f'on: ALTER ROUTINE LOAD ... FROM KAFKA ("kafka_partitions" = "{partition}", "kafka_offsets" = '
        '"OFFSET_BEGINNING"), and then RESUME.'
    )


class Reader:
    """For one thread at a time. While one batch is loaded, it fetches some of the next."""

    def __init__(self, access: Access) -> None:
        from confluent_kafka import Consumer

        self._access, self._consumer = access, access.new_client(Consumer, _ignore, is_consumer=True)
        self._positions: dict[int, int] = {}

    def close(self) -> None:
        self._consumer.close()

    def stop_fetching(self) -> None:
        """Gives up what it has fetched ahead."""
        if self._positions:
            self._consumer.unassign()
            self._positions = {}

    def read(
        self, starts: Mapping[int, int], ends: Mapping[int, int], limits: Limits, check: Callable[[], None]
    ) -> Batch:
        """Reads until each partition has come to its end, or a limit is reached. It may go a little past either."""
        from confluent_kafka import TopicPartition

        if self._positions != starts:
            self._consumer.assign([TopicPartition(self._access.topic, *each) for each in starts.items()])
        self._positions, stops = {}, dict(starts)  # After an error, the next call has to assign them again.
        values, partitions, offsets = [pa.array([], pa.binary())], [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        count, size_bytes, deadline = 0, 0, time.monotonic() + _STALL_SECONDS
        while count < limits.message_count and size_bytes < limits.size_bytes and time.monotonic() < deadline:
            check()
            if not (lag := sum(max(ends[each] - stop, 0) for each, stop in stops.items())):
                break
            fitting = (limits.size_bytes - size_bytes) * count // size_bytes + 1 if size_bytes else 100
            wanted = min(lag, fitting, limits.message_count - count, _MESSAGES_PER_STEP)
            own_values, own_partitions, own_offsets = self._take(Limits(wanted, limits.size_bytes - size_bytes), stops)
            if own_values:
                values.append(pa.array(own_values, pa.binary()))
                partitions.append(np.array(own_partitions, np.int64))
                offsets.append(np.array(own_offsets, np.int64))
                _advance(stops, partitions[-1], offsets[-1])
                count, size_bytes = count + len(own_values), size_bytes + values[-1].nbytes
        self._positions = dict(stops)
        if stops == starts and any(ends[each] > start for each, start in starts.items()):
            raise UnavailableError(f"The brokers at {self._access.brokers} send no messages of {self._access.topic}.")
        return Batch(pa.concat_arrays(values), np.concatenate(partitions), np.concatenate(offsets), dict(starts), stops)

    def _take(self, limits: Limits, stops: dict[int, int]) -> tuple[list[bytes | None], list[int], list[int]]:
        """The values, partitions and offsets of the next messages."""
        from confluent_kafka import Message

        values: list[Any] = []
        partitions: list[Any] = []
        offsets: list[Any] = []
        wanted, room_bytes = limits
        for first in range(0, wanted, _MESSAGES_PER_CALL):
            messages = self._consumer.consume(asked := min(wanted - first, _MESSAGES_PER_CALL), _WAIT_SECONDS)
            is_last = len(messages) < asked
            if any(map(Message.error, messages)):
                messages = self._without_events(messages, stops)
            values += (taken := list(map(Message.value, messages)))
            room_bytes -= sum(map(len, filter(None, taken)))
            partitions += map(Message.partition, messages)
            offsets += map(Message.offset, messages)
            messages.clear()
            if is_last or room_bytes <= 0:
                break
        return values, partitions, offsets

    def _without_events(self, messages: list[Any], stops: dict[int, int]) -> list[Any]:
        from confluent_kafka import Message

        for at in np.flatnonzero(list(map(bool, map(Message.error, messages))))[::-1].tolist():
            event = messages.pop(at)
            error, partition, offset = event.error(), event.partition(), event.offset()
            if error.code() != error._PARTITION_EOF:
                raise self._explained(error, partition, offset)
            # Only this tells that the offsets up to there were markers, or those of aborted transactions.
            stops[partition] = max(stops[partition], offset)
        return messages

    def _explained(self, error: Any, partition: int, offset: int) -> Exception:
        topic, reason = self._access.topic, self._access.without_secrets(error.str())
        if error.code() in (error._AUTO_OFFSET_RESET, error.OFFSET_OUT_OF_RANGE, error._LOG_TRUNCATION):
            return out_of_range(topic, partition, offset, "retention has removed it, or the log has been cut short")
        passing = (error.UNKNOWN_TOPIC_OR_PART, error.UNKNOWN_TOPIC_ID, error._UNKNOWN_TOPIC, error._UNKNOWN_PARTITION)
        if error.retriable() or error.code() in (*passing, error._TRANSPORT, error._TIMED_OUT):
            return UnavailableError(f"Cannot read topic {topic} at {self._access.brokers}: {reason}.")
        # The client would go on after what it could not decode.
        return HaltError(f"Cannot read partition {partition} of topic {topic} at offset {offset}: {reason}.")


def _advance(stops: dict[int, int], partitions: Longs, offsets: Longs) -> None:
    lasts = np.flatnonzero(np.diff(partitions, append=-1))
    for partition, offset in zip(partitions[lasts].tolist(), offsets[lasts].tolist(), strict=True):
        stops[partition] = max(stops[partition], offset + 1)


def _ignore(error: object) -> None:
    """A lost connection is made again by itself, and the job asks the brokers what is wrong if it lasts."""
