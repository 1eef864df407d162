"""Reads the properties after FROM KAFKA, and asks the brokers what they mean. So a mistake fails its statement."""

import re
from collections.abc import Mapping
from datetime import datetime

from shoal.auth.sealing import seal, unseal
from shoal.editlog.errors import InputError, UnavailableError
from shoal.ingest.kafka import client_settings
from shoal.ingest.kafka.client_settings import DEFAULT_OFFSETS, PREFIX, SECRET, shown_name
from shoal.ingest.kafka.definition import Source
from shoal.ingest.kafka.reader import Reader
from shoal.ingest.kafka.topic import BEGINNING, END, Access, Topic, require_extra
from shoal.recovery.paths import HomePaths
from shoal.types import time_zones

_BROKERS, _TOPIC, _PARTITIONS, _OFFSETS = _NAMES = (
    "kafka_broker_list",
    "kafka_topic",
    "kafka_partitions",
    "kafka_offsets",
)
_ADDRESS = r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):\d{1,5}"


def moves_only_offsets(given: Mapping[str, str]) -> bool:
    """Whether it leaves alone which brokers are called, with whose password, for which topic."""
    return given.keys() <= {_PARTITIONS, _OFFSETS, PREFIX + DEFAULT_OFFSETS}


def _listed(text: str) -> list[str]:
    return [each.strip() for each in text.split(",")] if text.strip() else []


def _access(paths: HomePaths, given: Mapping[str, str], old: Source | None) -> Access:
    if unknown := [name for name in given if name not in _NAMES and not name.startswith(PREFIX)]:
        raise InputError(
            f"FROM KAFKA has no property {shown_name(unknown[0])}. Those of Kafka's client begin with {PREFIX}"
        )
    settings = {name.removeprefix(PREFIX): value for name, value in given.items() if name.startswith(PREFIX)}
    client_settings.check_settings(settings)
    brokers = ",".join(_listed(given.get(_BROKERS, old.brokers if old else "")))
    topic = given.get(_TOPIC, old.topic if old else "")
    if not re.fullmatch(f"{_ADDRESS}(,{_ADDRESS})*", brokers):
        raise InputError(f'Give the property {_BROKERS} a list of hosts and ports, as in "kafka1:9092,kafka2:9092".')
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic):
        raise InputError(f"Give the property {_TOPIC} the name of one topic: letters, digits, dots, - and _.")
    if old is not None:
        settings = dict(old.settings) | (unseal(paths, old.sealed) or {}) | settings
    return Access(brokers, topic, {name: value for name, value in settings.items() if value})


def _time_ms(text: str, zone: str) -> int:
    try:
        moment = datetime.fromisoformat(text)
        return max(int(moment.replace(tzinfo=moment.tzinfo or time_zones.find_zone(zone)).timestamp() * 1000), 0)
    except (ValueError, OverflowError):
        raise InputError(
            f"{text[:80]!r} is not an offset. Give a number, {BEGINNING}, {END}, or a time as '2030-01-31 04:00:00'."
        ) from None


def _offsets(topic: Topic, wanted: Mapping[int, str], zone: str) -> dict[int, int]:
    beginnings, ends = topic.offsets(dict.fromkeys(wanted, BEGINNING)), topic.ends(wanted)
    offsets, times = {}, {}
    for partition, text in wanted.items():
        if text.upper() in (BEGINNING, END):
            offsets[partition] = (beginnings if text.upper() == BEGINNING else ends)[partition]
        elif re.fullmatch(r"[0-9]{1,18}", text):
            offsets[partition] = int(text)
        else:
            times[partition] = _time_ms(text, zone)
    for partition, last in topic.ends(offsets, is_committed=False).items():
        if not beginnings[partition] <= offsets[partition] <= last:
            raise InputError(
                f"Partition {partition} of topic {topic.name} has no offset {offsets[partition]}. "
                f"Give one from {beginnings[partition]} to {last}."
            )
    return offsets | {each: offset if offset >= 0 else ends[each] for each, offset in topic.offsets(times).items()}


def _named_offsets(
    given: Mapping[str, str], topic: Topic, present: list[int], old: Source | None
) -> dict[int, str | None]:
    numbers, offsets = _listed(given.get(_PARTITIONS, "")), _listed(given.get(_OFFSETS, ""))
    if offsets and not numbers:
        is_complete = len(offsets) >= len(present) or all(map(str.isdecimal, offsets))  # as SHOW CREATE writes them
        if not is_complete or (old is not None and old.partitions and _PARTITIONS not in given):
            raise InputError(f"Say in {_PARTITIONS} which partitions those offsets are of.")
        numbers = list(map(str, range(len(offsets))))
    if missing := [each for each in numbers if each not in map(str, present)]:
        raise InputError(f"Topic {topic.name} has no partition {missing[0][:80]}. It has 0 to {len(present) - 1}.")
    if len(set(numbers)) < len(numbers) or len(offsets) not in (0, len(numbers)):
        raise InputError(f"Give each partition once in {_PARTITIONS}, and as many offsets in {_OFFSETS}.")
    return {int(number): offsets[at] if offsets else None for at, number in enumerate(numbers)}


def _resolve(
    topic: Topic, given: Mapping[str, str], access: Access, zone: str, old: Source | None
) -> tuple[tuple[int, ...], str, dict[int, int], bool]:
    topic_id, present = topic.describe()
    named, default = _named_offsets(given, topic, present, old), access.settings.get(DEFAULT_OFFSETS, END)
    if default.isdecimal():
        raise InputError(f"The property {PREFIX}{DEFAULT_OFFSETS} is {BEGINNING}, {END} or a time.")
    has_default = PREFIX + DEFAULT_OFFSETS in given
    listed = tuple(sorted(named)) if given.get(_PARTITIONS, "").strip() else ()
    if old is not None and _PARTITIONS in given and not listed:
        old = old._replace(partitions=())
    if old is None or old.topic != topic.name:
        partitions = listed
        if named and not listed and not has_default:
            default = BEGINNING  # The others are newer than the list.
    elif old.topic_id and old.topic_id != topic_id:
        partitions = tuple(each for each in old.partitions if each in present)
        if not has_default and not all(map(named.get, partitions or present)):
            raise InputError(f"That is another topic {topic.name}. Say where to begin with {PREFIX}{DEFAULT_OFFSETS}.")
    else:
        if (has_default and not named) or not (has_default or all(named.values())):
            raise InputError(f"To move the job's offsets, give {_PARTITIONS} and {_OFFSETS}.")
        moved = _offsets(topic, {each: text or default for each, text in named.items()}, zone)
        return tuple(sorted({*old.partitions, *named})) if old.partitions else (), topic_id, moved, False
    wanted = {each: named.get(each) or default for each in partitions or present}
    return partitions, topic_id, _offsets(topic, wanted, zone), True


def read_source(
    paths: HomePaths, given: Mapping[str, str], zone: str, old: Source | None = None
) -> tuple[Source, dict[int, int], bool]:
    """Also returns the offsets that it sets, and whether the topic is new to the job, so that those are all it has."""
    require_extra()
    access = _access(paths, given, old)
    Reader(access).close()  # Some settings are checked only by a consumer.
    try:
        partitions, topic_id, offsets, is_new = _resolve(Topic(access), given, access, zone, old)
    except UnavailableError as error:
        raise InputError(f"{error} Check the address, the topic and the properties, and try again.") from None
    plain = tuple((name, value) for name, value in access.settings.items() if name not in SECRET)
    secrets = {name: value for name, value in access.settings.items() if name in SECRET}
    sealed = seal(paths, secrets)
    return Source(access.brokers, access.topic, partitions, plain, (*secrets,), sealed, topic_id), offsets, is_new
