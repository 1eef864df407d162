"""Routine loads under kills, outages, rivals, restores and failovers. Each message has to be in its table once.

A message follows from its partition and its offset. So after any fault, the offsets say what the tables must hold.
"""

import gc
import json
import multiprocessing
import os
import random
import shutil
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from itertools import count, cycle
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any

import pyarrow as pa

import shoal
from shoal.catalog.schema import REJECTED_TABLE
from shoal.drills.failover import SESSION_SECONDS, wait_for
from shoal.drills.harness import Child, Trial
from shoal.drills.kafka_mock import MockKafka
from shoal.drills.servers import Server
from shoal.drills.zookeeper import Ensemble, find_classpath
from shoal.editlog import failpoints
from shoal.editlog.errors import ShoalError
from shoal.ingest.kafka.runner import Runner
from shoal.recovery.copies.backup import back_up
from shoal.recovery.copies.restore import restore
from shoal.recovery.log_migration import replicate
from shoal.recovery.paths import HomePaths
from shoal.recovery.progress import silent
from shoal.recovery.verify import verify_home

_TOPIC, _PARTITION_COUNT, _KEY_COUNT = "drill", 3, 40
_FAULTS_PER_FAILOVER = 40
_TABLES = """
    CREATE TABLE ledger (part INT, place BIGINT, uid BIGINT) DISTRIBUTED BY HASH(uid) BUCKETS 2
        PROPERTIES ('colocate_with' = 'users');
    CREATE MATERIALIZED VIEW counts AS SELECT part, count(*) FROM ledger GROUP BY part;
    CREATE TABLE latest (part INT, uid BIGINT, place BIGINT) UNIQUE KEY(part, uid) DISTRIBUTED BY HASH(uid) BUCKETS 2
"""
_JOB = """
    CREATE ROUTINE LOAD {0} ON {0} PROPERTIES ('format' = 'json', 'max_error_number' = '1000000',
        'max_batch_rows' = '25', 'max_batch_interval' = '0.05')
    FROM KAFKA ('kafka_broker_list' = '{1}', 'kafka_topic' = '{2}',
        'property.kafka_default_offsets' = 'OFFSET_BEGINNING')
"""

Query = Callable[[str], pa.Table]


def _is_bad(offset: int) -> bool:
    return offset % 97 == 13


def _message(partition: int, offset: int) -> str:
    return json.dumps({"part": partition, "place": "bad" if _is_bad(offset) else offset, "uid": offset % _KEY_COUNT})


def _rows(query: Query, sql: str) -> list[tuple[Any, ...]]:
    return sorted(zip(*(column.to_pylist() for column in query(sql).columns), strict=True))


def _offsets(query: Query) -> dict[str, list[int]]:
    """By job, the next offset of each partition."""
    shown = {each["Name"]: json.loads(each["Progress"]) for each in query("SHOW ROUTINE LOAD").to_pylist()}
    return {
        name: [0 if last == "OFFSET_ZERO" else int(last) + 1 for last in own.values()] for name, own in shown.items()
    }


def _audit(query: Query, acknowledged: list[int]) -> tuple[int, list[str]]:
    """Counts the lost messages, and says what else is wrong. Nothing may be loading meanwhile."""
    offsets, failures = _offsets(query), []
    read = {name: [(part, at) for part, stop in enumerate(own) for at in range(stop)] for name, own in offsets.items()}
    good = [each for each in read["ledger"] if not _is_bad(each[1])]
    latest = {(part, at % _KEY_COUNT): at for part, at in read["latest"] if not _is_bad(at)}
    expected = {
        "SELECT part, place FROM ledger": good,
        "SELECT part, count(*) FROM ledger GROUP BY part": sorted(Counter(part for part, _ in good).items()),
        "SELECT part, uid, place FROM latest": sorted((*key, at) for key, at in latest.items()),
    }
    if bad := sorted((name, *each) for name, own in read.items() for each in own if _is_bad(each[1])):
        expected[f"SELECT job, kafka_partition, kafka_offset FROM {REJECTED_TABLE}"] = bad
    found = {sql: _rows(query, sql) for sql in expected}
    failures += [f"{sql} does not agree with the offsets" for sql in expected if found[sql] != expected[sql]]
    behind_count = sum(max(least - at, 0) for least, at in zip(acknowledged, offsets["ledger"], strict=True))
    lost_count = behind_count + len(set(good) - set(found["SELECT part, place FROM ledger"]))
    return lost_count, failures + ([f"{lost_count} messages are lost"] if lost_count else [])


class _Brokers(BaseManager):
    """The broker has a process of its own, since a process with Kafka's threads cannot be forked."""


_Brokers.register("MockKafka", MockKafka)


def _work(path: Path) -> None:
    with shoal.open(path, retention=shoal.Retention(garbage_seconds=0)) as db:
        db.consume()
        db.maintain()
        db.sql("ADMIN COMPACT TABLE latest")
        db.checkpoint()


class _Drill:
    def __init__(self, folder: Path, kafka: MockKafka, rng: random.Random) -> None:
        self._folder, self._kafka, self._rng = folder, kafka, rng
        self._names = count()
        self._home = folder / "home"
        self._ends = [0] * _PARTITION_COUNT
        self._acknowledged = list(self._ends)  # the offsets that the ledger has been seen to have
        kafka.create_topic(_TOPIC, _PARTITION_COUNT)
        with shoal.open(self._home) as db:
            db.sql(";".join([_TABLES, *(_JOB.format(each, kafka.address(), _TOPIC) for each in ("ledger", "latest"))]))
        reached: list[str] = []
        for _ in range(3):  # This also compiles what each child would otherwise have to.
            self._produce()
            with failpoints.intercept(lambda name, file: reached.append(name)):
                _work(self._home)
        self._failpoints = cycle(dict.fromkeys(reached))
        self._counts = Counter(reached)
        gc.collect()  # Kafka's clients end their threads when they are collected.

    def _produce(self) -> None:
        for partition, end in enumerate(self._ends):
            stop = end + self._rng.randint(1, 12)
            self._kafka.produce(_TOPIC, [_message(partition, offset) for offset in range(end, stop)], partition)
            self._ends[partition] = stop

    def _judge(self, fault: str, query: Query, *, is_caught_up: bool) -> Trial:
        trial = Trial(fault)
        trial.lost, trial.failures = _audit(query, self._ends if is_caught_up else self._acknowledged)
        self._acknowledged = _offsets(query)["ledger"]
        return trial

    def _check(self, fault: str, exit_code: int | None) -> Trial:
        with shoal.open(self._home, read_only=True) as db:
            trial = self._judge(fault, db.sql, is_caught_up=exit_code == 0)
        if exit_code not in (0, -signal.SIGKILL):
            trial.failures.append(f"the loading process ended with status {exit_code}")
        return trial

    def kill_at_failpoint(self) -> Trial:
        """A run that does not come to its failpoint is no fault, so another follows."""
        while True:
            name, seen = next(self._failpoints), count()
            occurrence = self._rng.randrange(max(self._counts[name] // 3, 1))

            def handler(reached: str, file: Path | None, name: str = name, occurrence: int = occurrence) -> None:
                if reached == name and next(seen) == occurrence:  # noqa: B023
                    os.kill(os.getpid(), signal.SIGKILL)

            def work(send: object, handler: failpoints.Handler = handler) -> None:
                with failpoints.intercept(handler):
                    _work(self._home)

            self._produce()
            _, exit_code = Child(work).finish()
            trial = self._check(f"a kill at {name}", exit_code)
            if exit_code or trial.failures:
                return trial

    def kill_at_random(self) -> Trial:
        def work(send: object) -> None:
            with shoal.open(self._home) as db:
                db.consume(follow=True)

        self._produce()
        child = Child(work)
        time.sleep(self._rng.uniform(0.05, 0.3))
        child.process.kill()
        return self._check("a kill at a random moment", child.finish()[1])

    def outage(self) -> Trial:
        self._produce()
        child = Child(lambda send: _work(self._home))
        time.sleep(self._rng.uniform(0, 0.15))
        self._kafka.set_up(False)
        time.sleep(self._rng.uniform(0.05, 0.4))
        self._kafka.set_up(True)
        return self._check("a broker's outage", child.finish()[1])

    def second_consumer(self) -> Trial:
        def work(send: object) -> None:
            with shoal.open(self._home) as db:
                rival = threading.Thread(target=lambda: Runner(db._engine).consume((), silent, follows=False))
                rival.start()
                db.consume()
                rival.join()

        self._produce()
        return self._check("a second consumer", Child(work).finish()[1])

    def restore(self) -> Trial:
        """The home goes back to a backup, from before messages that it had loaded."""
        backup, restored = (self._folder / f"{name}-{next(self._names)}" for name in ("backup", "home"))
        back_up(HomePaths(self._home), HomePaths(backup))
        self._produce()
        Child(lambda send: _work(self._home)).finish()
        restore(HomePaths(backup), HomePaths(restored), time.time_ns() // 10**6)
        for each in (backup, self._home):
            shutil.rmtree(each)
        self._home = restored
        return self._check("a restore", Child(lambda send: _work(restored)).finish()[1])

    def finish(self) -> Trial:
        trial = self._check("the end", Child(lambda send: _work(self._home)).finish()[1])
        trial.failures += verify_home(HomePaths(self._home)).problems
        return trial

    def fail_over(self, failover_count: int) -> Iterator[Trial]:
        with ExitStack() as stack:
            ensemble = stack.enter_context(Ensemble(self._folder / "zookeeper"))
            Child(lambda send: replicate(HomePaths(self._home), ensemble.hosts)).finish()
            servers = [stack.enter_context(Server(self._home, "--session-timeout", SESSION_SECONDS)) for _ in range(2)]
            for done in range(failover_count):
                leader = wait_for("a leader", lambda: next((each for each in servers if each.role() == "leader"), None))
                [other] = [each for each in servers if each is not leader]
                fault = self._pause(leader, other) if done % 2 else self._kill(leader, other)
                self._catch_up(other)
                yield self._judge(fault, other.connect().sql, is_caught_up=True)

    def _catch_up(self, server: Server) -> None:
        def has_all() -> bool:
            with suppress(ShoalError):
                return server.role() == "leader" and all(each == self._ends for each in _offsets(query).values())
            return False

        query = server.connect().sql
        self._produce()
        wait_for("the new leader to load the messages", has_all)

    def _kill(self, leader: Server, other: Server) -> str:
        leader.kill_at(self._rng.choice(["routine_load.staged", "log.before_append", "log.appended"]))
        self._produce()
        wait_for("the leader to die", lambda: leader.process.poll())
        wait_for("the standby to lead", lambda: other.role() == "leader")
        leader.start()
        return "a killed leader"

    def _pause(self, leader: Server, other: Server) -> str:
        """It is stopped with a batch staged, and goes on to commit that after its successor has."""
        leader.kill_at("routine_load.staged", signal.SIGSTOP)
        self._produce()
        try:
            self._catch_up(other)
        finally:
            leader.process.send_signal(signal.SIGCONT)
        wait_for("the old leader to stand by", lambda: leader.role() == "standby")
        return "a leader paused past its session"


def fail_routine_loads(folder: Path, fault_count: int, rng: random.Random) -> Generator[Trial]:
    """One fault in 40 is a failover, if ZooKeeper is installed."""
    with _Brokers(ctx=multiprocessing.get_context("fork")) as brokers:
        drill = _Drill(folder, getattr(brokers, "MockKafka")(), rng)  # noqa: B009
        failover_count = fault_count // _FAULTS_PER_FAILOVER if find_classpath() else 0
        others = [drill.kill_at_random, drill.outage, drill.second_consumer, drill.restore]
        faults = cycle(each for other in others for each in (other, *[drill.kill_at_failpoint] * 3))
        for _, fault in zip(range(fault_count - failover_count), faults, strict=False):
            yield fault()
        if (last := drill.finish()).failures:
            yield last
        if failover_count:
            yield from drill.fail_over(failover_count)
