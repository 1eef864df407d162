"""The log on a ZooKeeper ensemble. Every append is a multi that checks the leader's epoch. See docs/formats.md."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from kazoo.exceptions import BadVersionError, NodeExistsError, NoNodeError, RolledBackError, RuntimeInconsistency

from shoal.editlog import failpoints, record
from shoal.editlog.errors import DamageError, LogGapError, NotLeaderError, OutcomeUnknownError, UnavailableError
from shoal.editlog.record import Record
from shoal.editlog.zookeeper import LOST, ZooKeeper

NODE_BYTES = 512 << 10  # ZooKeeper drops a connection over a request of 1 MB
_BATCHES_PER_FOLDER = 4096  # at most, so that a listing fits one packet
_DELETES_PER_MULTI = 256
_ANY_VERSION = -1


class HeadNode(NamedTuple):
    format: int
    first_position: int
    last_position: int
    batch_position: int  # where the newest batch starts


def _batch_path(folder: str, position: int) -> str:
    return f"{folder}/batches/{position // _BATCHES_PER_FOLDER:016}/{position:020}"


def _folder_of(home_id: bytes) -> str:
    return f"logs/{home_id.hex()}"


def _context(home_id: bytes, position: int) -> bytes:
    return home_id + position.to_bytes(8)


def _next_version(version: int) -> int:
    """A node's version is a signed 32-bit number, which wraps around."""
    return -(2**31) if version == 2**31 - 1 else version + 1


def _multi(zookeeper: ZooKeeper, fill: Callable[[Any], object]) -> Exception | None:
    """Why it was refused, if it was. kazoo returns those errors, and raises only if the outcome is unknown."""
    if not zookeeper.client.connected:
        return zookeeper.unavailable()
    fill(transaction := zookeeper.client.transaction())
    results = transaction.commit_async().get(timeout=zookeeper.session_seconds)
    causes = (each for each in results if not isinstance(each, RolledBackError | RuntimeInconsistency))
    return next((each for each in causes if isinstance(each, Exception)), None)


def create_log(zookeeper: ZooKeeper, home_id: bytes, after: int = 0) -> None:
    """An empty log whose first record will follow position `after`."""
    folder = _folder_of(home_id)
    zookeeper.delete_tree(folder)
    head = record.seal(record.encode(HeadNode(record.FORMAT_VERSION, after + 1, after, 0)), home_id)
    for name, value in (("epoch", b""), ("parts", b""), ("head", head)):
        with suppress(NodeExistsError):
            zookeeper.create(f"{folder}/{name}", value)


def delete_log(zookeeper: ZooKeeper, home_id: bytes) -> None:
    zookeeper.delete_tree(_folder_of(home_id))


class ZooKeeperReader:
    def __init__(self, zookeeper: ZooKeeper, home_id: bytes) -> None:
        self.zookeeper = zookeeper
        self.home_id = home_id
        self.folder = _folder_of(home_id)

    def head(self) -> tuple[HeadNode, int]:
        """Returns the current head, with its node's version."""
        found = self.zookeeper.get(f"{self.folder}/head", is_current=True)
        if found is None or (payload := record.unseal(found[0], self.home_id)) is None:
            raise DamageError(
                f"{self._where('head')} is missing or damaged. If this is the ensemble that had the log, "
                "`shoal meta salvage` recovers it from the home."
            )
        record.require_version(record.decode(payload)[0], record.FORMAT_VERSION, self._where("head"))
        return HeadNode(*record.decode(payload)), found[1].version

    def claim(self, folder_id: int) -> int:
        """Says which folder's log this is, unless another has said so first. Returns the one that has."""
        with suppress(NodeExistsError):
            self.zookeeper.create(f"{self.folder}/folder", str(folder_id).encode())
        return int(self.zookeeper.read(f"{self.folder}/folder", is_current=True) or folder_id)

    def first_position(self) -> int:
        return self.head()[0].first_position

    def size_bytes(self) -> int:
        return sum(len(payload) for _, payload in self.read(self.first_position() - 1))

    def may_have_records(self, after: int) -> bool:
        return self.head()[0].last_position > after

    def batch_positions(self, after: int = 0) -> list[int]:
        """Returns where each batch starts, from the one that holds the position following `after`."""
        positions: list[int] = []
        for name in reversed(self.zookeeper.children(f"{self.folder}/batches")):
            positions[:0] = map(int, self.zookeeper.children(f"{self.folder}/batches/{name}"))
            if positions and positions[0] <= after + 1:
                break
        return positions[max(sum(each <= after + 1 for each in positions) - 1, 0) :]

    def read(self, after: int) -> Iterator[Record]:
        head, _ = self.head()
        if after > head.last_position:
            raise DamageError(f"{self._where('head')} ends at position {head.last_position}, before {after}.")
        if after + 1 < head.first_position:
            raise self._gap(after + 1)
        if head.batch_position > after + 1:
            starts = self.batch_positions(after)
        elif after < head.last_position:
            starts = [head.batch_position]
        else:
            starts = []
        starts = [each for each in starts if each <= head.last_position]
        nodes = self.zookeeper.get_many([_batch_path(self.folder, each) for each in starts])
        for start, found in zip(starts, nodes, strict=True):
            if found is None or start > after + 1:
                raise self._gap(after + 1)
            payloads = self._payloads(start, found[0])[after + 1 - start :]
            yield from (Record(position, payload) for position, payload in enumerate(payloads, after + 1))
            after += len(payloads)
        if after < head.last_position:
            raise self._gap(after + 1)

    def _payloads(self, start: int, node: bytes) -> Sequence[bytes]:
        attempt = node[:8]
        part_count = int.from_bytes(node[8:12])
        rest = node[12:]
        parts = list(self.zookeeper.get_many([_part_path(self.folder, start, attempt, n) for n in range(part_count)]))
        if None in parts:
            raise self._gap(start)
        content = record.unseal(b"".join([part[0] for part in parts if part]) + rest, _context(self.home_id, start))
        if content is None:
            raise DamageError(f"The batch at position {start} of {self._where('batches')} is damaged.")
        payloads: Sequence[bytes] = record.decode(content)
        return payloads

    def _where(self, name: str) -> str:
        return f"{self.zookeeper.path(self.folder)}/{name} in ZooKeeper at {self.zookeeper.hosts}"

    def _gap(self, position: int) -> LogGapError:
        return LogGapError(f"{self._where('batches')} lacks the record at position {position}.")


def _part_path(folder: str, position: int, attempt: bytes, number: int) -> str:
    return f"{folder}/parts/{position:020}-{attempt.hex()}-{number}"


class Term:
    """One process's time as the leader. It ends with that process's session, or when another begins."""

    def __init__(self, reader: ZooKeeperReader, epoch: int) -> None:
        self.reader, self.epoch = reader, epoch

    @classmethod
    def begin(
        cls, reader: ZooKeeperReader, name: str, on_vacancy: Callable[[object], object] | None = None
    ) -> "Term | None":
        """None if another leads. The leader's node and the new epoch are one step, so neither can come late."""
        zookeeper, folder = reader.zookeeper, reader.folder
        with suppress(NoNodeError):
            if not zookeeper.owns(f"{folder}/leader", on_vacancy):
                return None
            zookeeper.delete(f"{folder}/leader")  # of an attempt whose reply was lost
        if (found := zookeeper.get(f"{folder}/epoch")) is None:
            reader.head()
            return None

        def fill(multi: Any) -> None:
            multi.create(zookeeper.path(f"{folder}/leader"), name.encode(), ephemeral=True)
            multi.set_data(zookeeper.path(f"{folder}/epoch"), name.encode(), found[1].version)

        try:
            return None if _multi(zookeeper, fill) else cls(reader, _next_version(found[1].version))
        except LOST:
            raise zookeeper.unavailable() from None

    def is_current(self) -> bool:
        found = self.reader.zookeeper.get(f"{self.reader.folder}/epoch", is_current=True)
        return found is not None and found[1].version == self.epoch

    def holds_office(self) -> bool:
        with suppress(NoNodeError):
            return self.reader.zookeeper.owns(f"{self.reader.folder}/leader") and self.is_current()
        return False

    def attempt(self, fill: Callable[[Any], object]) -> Exception | None:
        def fenced(multi: Any) -> None:
            multi.check(self.reader.zookeeper.path(f"{self.reader.folder}/epoch"), self.epoch)
            fill(multi)

        return _multi(self.reader.zookeeper, fenced)

    def resign(self) -> None:
        with suppress(*LOST):
            self.attempt(lambda multi: multi.delete(self.reader.zookeeper.path(f"{self.reader.folder}/leader")))


class ZooKeeperLog:
    """The writer. The caller has read the log to its end, at `last_position`, since its term began."""

    def __init__(self, term: Term, last_position: int) -> None:
        self._term, self._reader, self._zookeeper = term, term.reader, term.reader.zookeeper
        self._head, self._version = self._reader.head()
        if self._head.last_position != last_position:
            raise self._deposed()
        self._lock, self._folders = threading.Lock(), set[str]()
        self.failure: BaseException | None = None  # set for good once an outcome is unknown

    @property
    def last_position(self) -> int:
        return self._head.last_position

    def append(self, payloads: Sequence[bytes]) -> None:
        with self._lock:
            self._refuse_if_failed()
            start = self.last_position + 1
            attempt = secrets.token_bytes(8)
            folder = self._reader.folder
            content = record.seal(record.encode_any(list(payloads)), _context(self._reader.home_id, start))
            *parts, rest = (content[at : at + NODE_BYTES] for at in range(0, len(content), NODE_BYTES))
            for number, part in enumerate(parts):  # they count only once a batch names them
                with suppress(NodeExistsError):
                    self._zookeeper.create(_part_path(folder, start, attempt, number), part)
            path = _batch_path(folder, start)
            node = attempt + len(parts).to_bytes(4) + rest
            if (parent := path.rpartition("/")[0]) not in self._folders:
                with suppress(NodeExistsError):
                    self._zookeeper.create(parent)
                self._folders = {parent}
            head = HeadNode(record.FORMAT_VERSION, self._head.first_position, start + len(payloads) - 1, start)
            failpoints.reach("log.before_append")
            self._advance(head, lambda multi: multi.create(self._zookeeper.path(path), node), (path, node))

    def roll(self) -> None:
        """Every batch can be trimmed by itself. This only keeps a deposed leader from starting a checkpoint."""
        if not self._term.is_current():
            raise self._deposed()

    def trim(self, through: int) -> None:
        folder = self._reader.folder
        starts = self._reader.batch_positions()
        first = max((each for each in starts if each <= through + 1), default=0)
        if first > self._head.first_position:
            with self._lock:
                self._refuse_if_failed()
                self._advance(self._head._replace(first_position=first), lambda multi: None, None)
        parts = self._zookeeper.children(f"{folder}/parts")
        doomed = [_batch_path(folder, each) for each in starts if each < first]
        doomed += [f"{folder}/parts/{name}" for name in parts if int(name[:20]) < first]
        folders = self._zookeeper.children(f"{folder}/batches")
        doomed += [f"{folder}/batches/{name}" for name in folders if int(name) < first // _BATCHES_PER_FOLDER]
        with suppress(*LOST):  # the next trim finds what is left
            for at in range(0, len(doomed), _DELETES_PER_MULTI):
                paths = list(map(self._zookeeper.path, doomed[at : at + _DELETES_PER_MULTI]))
                self._term.attempt(lambda multi: list(map(multi.delete, paths)))  # noqa: B023

    def close(self) -> None:
        self._term.resign()

    def _advance(self, head: HeadNode, fill: Callable[[Any], object], proof: tuple[str, bytes] | None) -> None:
        """The head's version lets only one of the repeats happen. `proof` is a node that shows whether one did."""
        sealed = record.seal(record.encode(head), self._reader.home_id)
        head_path = f"{self._reader.folder}/head"
        is_in_doubt = False
        deadline = time.monotonic() + self._zookeeper.session_seconds

        def whole(multi: Any) -> None:
            multi.set_data(self._zookeeper.path(head_path), sealed, self._version)
            fill(multi)

        try:
            while True:
                try:
                    refusal = self._term.attempt(whole)
                except LOST:
                    refusal = self._zookeeper.unavailable()
                    is_in_doubt = True
                if not isinstance(refusal, UnavailableError) or time.monotonic() > deadline:
                    break
                time.sleep(0.02)
            if refusal is not None and is_in_doubt:
                path, value = proof or (head_path, sealed)
                if self._zookeeper.read(path, is_current=True) == value:
                    refusal = None
                elif isinstance(refusal, UnavailableError) or self._reader.first_position() > head.batch_position:
                    raise refusal  # it may still be on its way, or have been trimmed by a later leader
            if refusal is None:
                failpoints.reach("log.appended")
                self._head, self._version = head, _next_version(self._version)
                if self._version == _ANY_VERSION:  # some releases of ZooKeeper skip it
                    self._version = self._reader.head()[1]
                return
        except BaseException as error:
            self.failure = error
            if isinstance(error, Exception):
                self._refuse_if_failed()
            raise
        raise self._deposed() if isinstance(refusal, BadVersionError | NoNodeError | NodeExistsError) else refusal

    def _deposed(self) -> NotLeaderError:
        return NotLeaderError("Another frontend has become the leader. Nothing was committed; try again.")

    def _refuse_if_failed(self) -> None:
        if self.failure is not None:
            raise OutcomeUnknownError(
                f"A write to ZooKeeper got no answer ({self.failure!r}), and may or may not have been stored. "
                "Repeat the request under the same label; a load that did commit will not be doubled."
            ) from self.failure
