"""Sends a job's fragments to a compute group's backends, one task each, and again elsewhere if one is lost."""

import pickle
import queue
import random
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shoal.backends.dask_cluster import Backend, Cluster
from shoal.backends.placement import rebalance
from shoal.backends.worker import Task
from shoal.catalog import edits
from shoal.catalog.registers import MAX_ENTRY_COUNT, Entries, Register, change_register, read_register
from shoal.editlog.errors import DamageError, InputError, ShoalError, UnavailableError
from shoal.recovery.home import Home
from shoal.scheduling.compute_groups import DEFAULT_GROUP, all_groups
from shoal.scheduling.job import Fragment, Job, Owner, Result

_MAX_ATTEMPTS = 3  # A bucket is tried only this often, since it may be what kills its workers.
_POLL_SECONDS = 0.2
_UNRECORDED_IDS = 1 << 31  # A process that only reads numbers new backends from here.
_MAX_REMEMBERED_COUNT = 10_000


class Roster:
    """A cluster's backends as one home knows them."""

    def __init__(self, cluster: Cluster, home: Home | None) -> None:
        self.cluster, self._home = cluster, home
        self._placements: dict[tuple[str, int], np.ndarray[Any, Any]] = {}

    def ids(self, backends: Collection[Backend]) -> dict[str, int]:
        """Returns each backend's id by its name. The catalog records the backends that are new."""
        home = self._home
        names = [each.name for each in backends]

        def add(entries: Entries) -> None:
            first = max(entries.values(), default=0) + 1
            entries |= {name: at for at, name in enumerate([each for each in names if each not in entries], first)}
            for gone in [each for each in entries if each not in names][: max(len(entries) - MAX_ENTRY_COUNT, 0)]:
                del entries[gone]

        known = read_register(home.snapshot(), Register.BACKENDS) if home else {}
        if home and not home.read_only and not known.keys() >= set(names):
            change_register(home, Register.BACKENDS, add)
            known = read_register(home.snapshot(), Register.BACKENDS)
        return {name: known.get(name, _UNRECORDED_IDS + at) for at, name in enumerate(names)}

    def group_names(self, backends: Collection[Backend]) -> dict[Backend, str]:
        groups = all_groups(self._home.snapshot()) if self._home else {}
        listed = {backend: name for name, group in groups.items() for backend in group.backends}
        return {each: listed.get(each.name, DEFAULT_GROUP) for each in backends}

    def place(self, group: str, owner: Owner, backends: Collection[Backend]) -> list[Backend]:
        """Returns the backend of each bucket.

        The catalog keeps the default group's placement, and this process the others'.
        """
        by_id = dict(sorted(zip(self.ids(backends).values(), backends, strict=True)))
        stored = self._home.snapshot().placement_of(owner.id) if self._home else np.zeros(0, np.int64)
        current = self._placements.get((group, owner.id), stored)
        current = current if len(current) == owner.buckets else np.zeros(owner.buckets, np.int64)
        placed = rebalance(current, np.array(list(by_id)), owner.id)
        if len(self._placements) >= _MAX_REMEMBERED_COUNT:
            self._placements.clear()
        self._placements[group, owner.id] = placed
        if self._home and not self._home.read_only and group == DEFAULT_GROUP and not np.array_equal(placed, stored):
            with suppress(ShoalError):  # the owner may be gone, or of a scratch home
                self._home.commit_edits(edits.Place(owner.id, placed.astype("<u4").tobytes()))
        return [by_id[each] for each in placed.tolist()]


class _Sent(NamedTuple):
    backend: Backend
    buckets: list[int]


class DaskDispatcher:
    """Sends the fragments of one job to the backends, and gathers their results."""

    def __init__(self, roster: Roster, group: str, data: Path | None) -> None:
        self._roster = roster
        self._cluster = roster.cluster
        self._group = group
        self.data = data
        self._failed: dict[Backend, str] = {}

    def _usable(self) -> list[Backend]:
        listed = self._roster.group_names(self._cluster.backends(is_fresh=bool(self._failed)))
        members = [each for each, name in listed.items() if name == self._group]
        now = time.monotonic()
        breakers = self._cluster.breakers
        usable = [each for each in members if each not in self._failed and not breakers[each.name].is_open(now)]
        for backend, complaint in self._cluster.complaints(usable, self.data).items():
            raise InputError(f"Backend {backend.name} at {backend.address} {complaint}.")
        if not usable:
            errors = [f" {name}: {error}." for name, each in list(breakers.items()) if (error := each.last_error)]
            raise UnavailableError(
                f"Compute group {self._group} has no working backend. See SHOW BACKENDS.{''.join(errors[:3])}"
            )
        return usable

    def backend_count(self) -> int:
        try:
            return len(self._usable())
        except UnavailableError:
            return 0

    def by_bucket(
        self,
        job: Job,
        run: Callable[[Fragment, Job], Result],
        fragments: Mapping[int, Fragment],
        owner: Owner,
        progress: Callable[[int], None],
        combine: Callable[[list[Result]], Result] | None,
    ) -> list[Result]:
        def share_out(buckets: list[int]) -> Iterator[tuple[_Sent, Task]]:
            placed = self._roster.place(self._group, owner, self._usable())
            shares = defaultdict(list)
            for bucket in buckets:
                shares[placed[bucket % owner.buckets]].append(bucket)
            for backend, own in shares.items():
                yield (
                    _Sent(backend, own),
                    Task(_new_key(job), job.resources, run, [fragments[b] for b in own], combine, False),
                )

        if not fragments:
            return []
        results: dict[int, Result] = {}
        done = 0
        for buckets, own_results in self._gather(job, list(fragments), share_out):
            results.update(zip(buckets, own_results, strict=False))
            done += len(buckets)
            progress(done)
        return [results[bucket] for bucket in sorted(results)]

    def anywhere(self, job: Job, run: Callable[[Fragment, Job], Result], make: Callable[[], Fragment]) -> Result:
        """Runs one fragment on any usable backend. Each attempt gets a fragment of its own."""

        def share_out(buckets: list[int]) -> Iterator[tuple[_Sent, Task]]:
            yield (
                _Sent(random.choice(self._usable()), buckets),
                Task(_new_key(job), job.resources, run, [make()], None, True),
            )

        [(_, [result])] = self._gather(job, [0], share_out)
        return result  # type: ignore[no-any-return]

    def _gather(
        self, job: Job, buckets: list[int], share_out: Callable[[list[int]], Iterator[tuple[_Sent, Task]]]
    ) -> Iterator[tuple[list[int], list[Any]]]:
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        pending: dict[Any, _Sent] = {}
        attempts: Counter[int] = Counter()

        def send(own: list[int]) -> None:
            attempts.update(own)
            if max(map(attempts.__getitem__, own)) > _MAX_ATTEMPTS:
                reasons = "; ".join(f"{backend.name}: {why}" for backend, why in self._failed.items())
                raise UnavailableError(f"The work failed on {_MAX_ATTEMPTS} backends in turn. {reasons}.")
            for sent, task in share_out(own):
                pending[self._cluster.send(sent.backend, task, finished.put)] = sent

        def fail(future: Any, why: str) -> None:
            backend, own = pending.pop(future)
            future.release()
            self._failed[backend] = why
            self._cluster.breakers[backend.name].note_failure(why, time.monotonic())
            send(own)

        try:
            send(buckets)
            while pending:
                job.check()
                try:
                    future = finished.get(timeout=_POLL_SECONDS)
                except queue.Empty:  # Dask would keep a lost worker's task until that worker came back
                    present = set(self._cluster.backends())
                    for lost in [each for each, sent in pending.items() if sent.backend not in present]:
                        fail(lost, "it left the cluster")
                    continue
                if future not in pending:
                    continue
                if isinstance(outcome := self._outcome(future, pending[future].backend), str):
                    fail(future, outcome)
                else:
                    yield pending.pop(future).buckets, outcome
        finally:
            if pending:
                self._cluster.cancel({future: sent.backend for future, sent in pending.items()})

    def _outcome(self, future: Any, backend: Backend) -> list[Any] | str:
        """The results, or why the backend failed. An error of the work itself is raised."""
        try:
            reply = future.result(timeout=60)
        except Exception as error:
            return f"{type(error).__name__}: {str(error)[:200]}"
        self._cluster.received_bytes += len(reply)
        outcome: list[Any] | ShoalError = pickle.loads(reply)
        if isinstance(outcome, DamageError):
            raise DamageError(f"On backend {backend.name}, which must see the same {self.data or 'bucket'}: {outcome}")
        self._cluster.breakers[backend.name].note_success()
        if isinstance(outcome, ShoalError):
            raise outcome
        return outcome


def _new_key(job: Job) -> str:
    return f"shoal-{job.id}-{uuid.uuid4().hex[:8]}"
