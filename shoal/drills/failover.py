"""Three frontends and three ZooKeeper servers fail in turn, under loads that never stop."""

import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from itertools import count, cycle
from pathlib import Path
from typing import TypeVar

from shoal.drills.harness import Child, Trial
from shoal.drills.servers import NO_REPLY, Server
from shoal.drills.zookeeper import Ensemble
from shoal.editlog.errors import ShoalError, UnavailableError
from shoal.recovery.log_migration import replicate
from shoal.recovery.paths import HomePaths
from shoal.recovery.verify import verify_home

SESSION_SECONDS = 2.0
_WRITER_COUNT, _PATIENCE_SECONDS = 3, 120.0
_LOAD = "/api/main/ledger/_stream_load"

Found = TypeVar("Found")


def wait_for(what: str, look: Callable[[], Found | None]) -> Found:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (found := look()):
        if time.monotonic() > deadline:
            raise UnavailableError(f"Waited {_PATIENCE_SECONDS:.0f} s in vain for {what}.")
        time.sleep(0.02)
    return found


class _Traffic:
    """Each entry is loaded under its own label until it is acknowledged, and then looked for on any frontend."""

    def __init__(self, servers: list[Server], rng: random.Random) -> None:
        self._servers = servers
        self._rng = rng
        self._numbers = count()
        self.acknowledged, self.stale, self.errors = set[int](), list[int](), list[str]()
        self._is_over = threading.Event()
        self._threads = [threading.Thread(target=self._write, daemon=True) for _ in range(_WRITER_COUNT)]
        self._turns = [threading.Lock() for _ in self._threads]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._is_over.set()

    def load(self, entry: int | None = None, avoiding: Server | None = None) -> bool:
        entry = next(self._numbers) if entry is None else entry
        others = [each for each in self._servers if each is not avoiding]
        request = "PUT", _LOAD, {"label": f"entry-{entry}"}, b"%d" % entry
        with suppress(*NO_REPLY):
            reply = self._rng.choice(others).endpoint.ask(*request)
            for leader in [each for each in others if str(reply.content).startswith(f"{each.endpoint.url}/")]:
                reply = leader.endpoint.ask(*request)
            if reply.status == 200 and "unexpectedly" in reply.content["Message"]:
                self.errors.append(reply.content["Message"])
            if reply.status == 200 and {"Success", "FINISHED"} & set(map(str, reply.content.values())):
                self.acknowledged.add(entry)
                return True
        return False

    def _write(self) -> None:
        while not self._is_over.wait(0.03):
            with self._turns[self._threads.index(threading.current_thread())]:
                entry = next(self._numbers)
                while not self.load(entry) and not self._is_over.wait(0.05):
                    pass
                with suppress(ShoalError):
                    found = self._rng.choice(self._servers).connect().sql(f"SELECT * FROM ledger WHERE entry = {entry}")
                    if entry in self.acknowledged and not found:
                        self.stale.append(entry)

    def paused(self) -> ExitStack:
        stack = ExitStack()
        for turn in self._turns:
            wait_for("a writer", lambda: turn.acquire(timeout=1))  # noqa: B023
            stack.callback(turn.release)
        return stack


class _Drill:
    def __init__(self, ensemble: Ensemble, servers: list[Server], traffic: _Traffic, rng: random.Random) -> None:
        self._ensemble = ensemble
        self._servers = servers
        self._traffic = traffic
        self._rng = rng
        self.faults: dict[str, Callable[[], float]] = {
            "a killed leader": self._kill_leader,
            "a leader paused past its session": self._pause_leader,
            "a lost ZooKeeper server": self._lose_one,
            "a lost quorum": self._lose_quorum,
        }

    def _leader(self) -> Server:
        return wait_for("a leader", lambda: next((each for each in self._servers if each.role() == "leader"), None))

    def _seconds_to_resume(self, avoiding: Server | None = None) -> float:
        started = time.monotonic()
        wait_for("a load to commit", lambda: self._traffic.load(avoiding=avoiding))
        return time.monotonic() - started

    def _kill_leader(self) -> float:
        leader = self._leader()
        if failpoint := self._rng.choice([None, "log.before_append", "log.appended", "server.before_reply"]):
            leader.kill_at(failpoint)
            wait_for("the leader to die", lambda: leader.process.poll())
        leader.kill()
        seconds = self._seconds_to_resume(leader)
        leader.start()
        return seconds

    def _pause_leader(self) -> float:
        (leader := self._leader()).process.send_signal(signal.SIGSTOP)
        try:
            return self._seconds_to_resume(leader)
        finally:
            leader.process.send_signal(signal.SIGCONT)

    def _lose_one(self) -> float:
        mode = self._rng.choice(["leader", "follower"])
        victim = next((at for at in range(self._ensemble.size) if self._ensemble.mode(at) == mode), 0)
        self._ensemble.kill(victim)
        seconds = self._seconds_to_resume()
        self._ensemble.start(victim)
        return seconds

    def _lose_quorum(self) -> float:
        """Kills ZooKeeper's quorum, and returns the seconds from its restart until writes resume."""
        victims = self._rng.sample(range(self._ensemble.size), 2)
        self._ensemble.kill(*victims)
        time.sleep(self._rng.uniform(0.1, 2 * SESSION_SECONDS))
        if self._traffic.load():
            self._traffic.errors.append("a load was acknowledged without a quorum")
        self._ensemble.start(*victims)
        return self._seconds_to_resume()

    def _digests(self) -> set[str] | None:
        """Returns the frontends' digests, or None unless all are at one position. Compaction may move them on."""
        with suppress(*NO_REPLY, KeyError):
            replies = [each.endpoint.ask("GET", "/shoal/digest").content for each in self._servers]
            return {each["digest"] for each in replies} if len({each["position"] for each in replies}) == 1 else None
        return None

    def _entries(self, server: Server) -> Counter[int]:
        def read() -> list[int] | None:
            with suppress(UnavailableError):
                return list(server.connect().sql("SELECT entry FROM ledger")[0].to_pylist())
            return None

        return Counter(wait_for("a frontend to answer", read))

    def trial(self, fault: str) -> Trial:
        time.sleep(self._rng.uniform(0.1, 0.5))
        if self._rng.random() < 0.3:  # so that the log is trimmed behind whoever is away
            with suppress(ShoalError):
                self._leader().connect().checkpoint()
        trial, traffic = Trial(fault), self._traffic
        trial.resume_seconds = self.faults[fault]()
        with traffic.paused():
            digests = wait_for("the frontends to catch up", self._digests)
            entries = self._entries(self._leader())
            complaints = {
                "are lost": sorted(traffic.acknowledged - entries.keys()),
                "are there twice": [entry for entry, times in entries.items() if times > 1],
                "were missing from a read that began after they were acknowledged": traffic.stale,
            }
        trial.lost = len(complaints["are lost"])
        trial.failures = [f"entries {own[:10]} {text}" for text, own in complaints.items() if own] + traffic.errors
        if len(digests) > 1:
            trial.failures.append("the frontends' digests differ")
        return trial


def fail_over(folder: Path, failover_count: int, rng: random.Random) -> Generator[Trial]:
    """Makes a cluster fail over again and again.

    Only a leader's faults count, and a ZooKeeper fault follows every few.
    """
    with ExitStack() as stack:
        ensemble = stack.enter_context(Ensemble(folder / "zookeeper", 3))
        paths = HomePaths(folder / "home")
        Child(lambda _: replicate(paths, ensemble.hosts)).finish()  # so that this process keeps no session
        servers = [stack.enter_context(Server(paths.root, "--session-timeout", SESSION_SECONDS)) for _ in range(3)]
        servers[0].connect().sql("CREATE TABLE ledger (entry BIGINT) DISTRIBUTED BY HASH(entry) BUCKETS 2")
        stack.callback((traffic := _Traffic(servers, rng)).close)
        drill = _Drill(ensemble, servers, traffic, rng)
        wait_for("the first loads", lambda: len(traffic.acknowledged) > 10)
        names = list(drill.faults)
        for done, of_zookeeper in zip(range(failover_count), cycle([*names[2:], None, None, None])):
            yield from map(drill.trial, filter(None, (names[done % 2], of_zookeeper)))
        traffic.close()
        with traffic.paused():
            statuses = {each.stop() for each in servers} - {0}
        [problems], _ = Child(lambda send: send(verify_home(paths).problems)).finish()
        if problems or statuses:
            yield Trial("stopping", failures=problems + [f"a frontend ended with status {each}" for each in statuses])
