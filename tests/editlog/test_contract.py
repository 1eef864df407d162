"""What both logs promise, and then what only the one in ZooKeeper has to."""

import secrets
from contextlib import closing, suppress
from typing import NamedTuple

import pytest
from kazoo.client import KazooClient, TransactionRequest
from kazoo.exceptions import ConnectionLoss, NoAuthError

from shoal.editlog import lmdb_log, record, zookeeper_log
from shoal.editlog.errors import DamageError, LogGapError, NotLeaderError, OutcomeUnknownError
from shoal.editlog.zookeeper import ZooKeeper
from shoal.editlog.zookeeper_log import Term, ZooKeeperLog, ZooKeeperReader

HOME = b"h" * 16


class Place(NamedTuple):
    open: object
    reader: object


def payloads(first, last):
    return [record.encode(["record", position]) for position in range(first, last + 1)]


def read(reader, after=0):
    found = list(reader.read(after))
    assert [each.position for each in found] == list(range(after + 1, after + 1 + len(found)))
    return [each.payload for each in found]


@pytest.fixture
def sessions(zookeeper):
    secret = secrets.token_hex(8)
    with closing(ZooKeeper(zookeeper.hosts, secret, 1)) as first, closing(ZooKeeper(zookeeper.hosts, secret)) as second:
        zookeeper_log.create_log(first, HOME)
        yield ZooKeeperReader(first, HOME), ZooKeeperReader(second, HOME)


@pytest.fixture(params=["lmdb", "zookeeper"])
def place(request, tmp_path):
    if request.param == "lmdb":
        lmdb_log.create_log(tmp_path, HOME)
        return Place(lambda position: lmdb_log.LmdbLog(tmp_path, position), lmdb_log.LogReader(tmp_path))
    own, other = request.getfixturevalue("sessions")
    return Place(lambda position: ZooKeeperLog(Term.begin(own, "a"), position), other)


def test_an_append_is_visible_at_once_from_any_position(place):
    with closing(place.open(0)) as log:
        assert (log.last_position, place.reader.first_position(), read(place.reader)) == (0, 1, [])
        for first, last in ((1, 1), (2, 9), (10, 11)):
            log.append(payloads(first, last))
            assert log.last_position == last and place.reader.may_have_records(last - 1)
            assert all(read(place.reader, after) == payloads(after + 1, last) for after in range(last + 1))


def test_a_log_goes_on_after_it_is_reopened(place):
    for first in (1, 4):
        with closing(place.open(first - 1)) as log:
            log.append(payloads(first, first + 2))
    assert read(place.reader) == payloads(1, 6) and place.reader.size_bytes() > 0


def test_trimming_keeps_what_follows_and_names_the_gap(place):
    with closing(place.open(0)) as log:
        for first in range(1, 10_000, 500):
            log.append(payloads(first, first + 499))
            log.roll()
        log.trim(8700)
        log.append(payloads(10_001, 10_001))
    assert 8000 < place.reader.first_position() <= 8701 and read(place.reader, 8700) == payloads(8701, 10_001)
    with pytest.raises(LogGapError, match="position 1"):
        read(place.reader)


def test_a_large_record_is_whole(place):
    large = record.encode(secrets.token_bytes(3_000_000))
    with closing(place.open(0)) as log:
        log.append([*payloads(1, 1), large, *payloads(3, 3)])
    assert read(place.reader, 1) == [large, *payloads(3, 3)]


def test_a_leader_whose_session_ended_cannot_write(sessions):
    log = ZooKeeperLog(old := Term.begin(sessions[0], "old"), 0)
    log.append(payloads(1, 1))
    assert Term.begin(sessions[1], "new") is None
    sessions[1].zookeeper.delete(f"{sessions[1].folder}/leader")  # as an expiry does
    successor = ZooKeeperLog(Term.begin(sessions[1], "new"), 1)
    for batch in (payloads(7, 7), [record.encode(bytes(2_000_000))]):  # the parts of a large one do get stored
        with pytest.raises(NotLeaderError):
            log.append(batch)
    log.close()
    successor.append(payloads(2, 3))
    assert not old.is_current() and read(sessions[0]) == payloads(1, 3) and Term.begin(sessions[0], "old") is None
    successor.append(payloads(4, 4))
    successor.trim(3)
    assert sessions[1].zookeeper.children(f"{sessions[1].folder}/parts") == []


@pytest.mark.parametrize(("is_stored", "times"), [(True, 1), (False, 1), (True, 10**6), (False, 10**6)])
def test_an_append_without_a_reply_happens_once_or_is_in_doubt(sessions, monkeypatch, is_stored, times):
    log, send, losses = (
        ZooKeeperLog(Term.begin(sessions[0], "a"), 0),
        TransactionRequest.commit_async,
        iter(range(times)),
    )

    def lose(multi):
        if next(losses, None) is None:
            return send(multi)
        if is_stored:
            send(multi).get()
        raise ConnectionLoss

    monkeypatch.setattr(TransactionRequest, "commit_async", lose)
    with suppress(OutcomeUnknownError):
        log.append(payloads(1, 2))
    monkeypatch.undo()
    if is_stored or times == 1:
        log.append(payloads(3, 3))
        assert read(sessions[1]) == payloads(1, 3)
    else:
        with pytest.raises(OutcomeUnknownError):
            log.append(payloads(1, 2))
        assert read(sessions[1]) == []


def test_nodes_are_closed_to_strangers_and_checked_when_read(sessions, zookeeper):
    ZooKeeperLog(Term.begin(sessions[0], "a"), 0).append(payloads(1, 2))
    session = sessions[0].zookeeper
    path = session.path(f"{sessions[0].folder}/batches/{0:016}/{1:020}")
    (stranger := KazooClient(zookeeper.hosts)).start()
    for attempt in (stranger.get, stranger.delete, lambda path: stranger.create(f"{path}0")):
        with pytest.raises(NoAuthError):
            attempt(path)
    stranger.stop()
    session.client.set(path, session.client.get(path)[0].replace(b"record", b"recorD"))
    with pytest.raises(DamageError, match="position 1"):
        read(sessions[1])
