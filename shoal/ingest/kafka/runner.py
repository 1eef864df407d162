"""Keeps a driver going for each routine load that is running."""

import threading
import time
from collections.abc import Collection

from shoal.catalog.schema import split_table_name
from shoal.editlog.errors import InputError, UnavailableError
from shoal.ingest.kafka.definition import MAX_BATCH_BYTES, PAUSED, RoutineLoad, all_loads, loads_of, no_such_load
from shoal.ingest.kafka.driver import Budget, Driver
from shoal.ingest.kafka.loader import Host
from shoal.recovery.periodic_task import PeriodicTask
from shoal.recovery.progress import Progress

DEFAULT_MEMORY_BYTES = 1 << 30
_TASK_BYTES = 7 * MAX_BATCH_BYTES  # a batch, its rows at several stages, and what is fetched ahead
_TICK_SECONDS, _PATIENCE_SECONDS = 0.2, 30.0


class Runner:
    """One for each engine. It runs nothing until it is started, or asked to consume."""

    def __init__(self, host: Host, memory_bytes: int = DEFAULT_MEMORY_BYTES) -> None:
        self._host, self._home = host, host.transactions.home
        self._budget = Budget(max(memory_bytes // _TASK_BYTES, 1))
        self._drivers: set[Driver] = set()
        self._lock = threading.Lock()
        self._ticking = PeriodicTask("routine loads", self._follow_all, _TICK_SECONDS)

    def start(self) -> None:
        self._ticking.start()

    def driver_of(self, load: RoutineLoad) -> Driver | None:
        own = (each for each in self._drivers.copy() if each.load.feed[:3] == load.feed[:3])
        return next((each for each in own if each.thread.is_alive()), None)

    def close(self) -> None:
        self._ticking.stop()
        with self._lock:
            drivers = self._drivers.copy()
        _stop(drivers)

    def _follow_all(self) -> None:
        self._drive(all_loads(self._home.snapshot()), follows=True)

    def _drive(self, loads: Collection[RoutineLoad], *, follows: bool) -> list[Driver]:
        """Starts those of these that are running and have no driver. Returns the drivers that it has started."""
        snapshot = self._home.snapshot()
        with self._lock:
            for driver in self._drivers:
                if not driver.load.is_running(snapshot):
                    driver.stop()
            self._drivers = {each for each in self._drivers if each.thread.is_alive()}
            waiting = [each for each in loads if each.is_running(snapshot) and not self.driver_of(each)]
            if self._ticking.stopping.is_set():
                return []
            started = [Driver(self._host, each, self._budget, follows=follows) for each in waiting]
            for driver in started:
                driver.thread.start()
            self._drivers |= set(started)
        return started

    def _chosen(self, names: Collection[str]) -> list[RoutineLoad]:
        snapshot = self._home.snapshot()
        if not names:
            return [each for each in all_loads(snapshot) if not each.has_ended(snapshot)]
        chosen = []
        for database, name in map(split_table_name, names):
            if not (found := [each for each in loads_of(snapshot, database, name) if not each.has_ended(snapshot)]):
                raise no_such_load(database, name)
            chosen += found
        return chosen

    def consume(self, names: Collection[str], progress: Progress, *, follows: bool) -> int:
        """Runs these jobs, or all, and returns how many rows they have loaded.

        It ends when they have what their topics held at the start, or with `follows` when all have been paused.
        """
        self._home.require_writable()
        before = {each.feed.id: each.feed.totals for each in self._chosen(names)}
        drivers: list[Driver] = []
        try:
            if busy := [each.definition.name for each in self._chosen(names) if self.driver_of(each)]:
                raise InputError(f"This process is already running the routine load {busy[0]}. Wait for that.")
            drivers += self._drive(self._chosen(names), follows=follows)
            while True:
                is_over = not any(each.thread.is_alive() for each in drivers)
                snapshot = self._home.snapshot()
                loads = [each for each in all_loads(snapshot) if each.feed.id in before]
                done = sum(each.feed.totals.messages - before[each.feed.id].messages for each in loads)
                lag = sum(sum(each.lag(snapshot.offsets(each.load.feed)).values()) for each in drivers)
                progress("Loading messages", done, None if follows else done + lag)
                if follows:  # Another thread may have resumed or altered one.
                    drivers += (started := self._drive(loads, follows=True))
                    is_over = is_over and not started
                else:
                    _require_no_outage(drivers)
                if is_over:
                    break
                time.sleep(0.02)
        finally:
            _stop(drivers)
        for driver in drivers:
            if driver.failure is not None:
                raise driver.failure
        for load in loads:
            if load.definition.state == PAUSED and (names or load.definition.reason):
                reason = load.definition.reason or "Say RESUME ROUTINE LOAD."
                raise InputError(f"The routine load {load.definition.name} is paused. {reason}")
        return sum(each.feed.totals.loaded_rows - before[each.feed.id].loaded_rows for each in loads)


def _require_no_outage(drivers: Collection[Driver]) -> None:
    """It waits until the other jobs are done."""
    alive = [each for each in drivers if each.thread.is_alive()]
    if alive and all(each.trouble and time.monotonic() > each.troubled_at + _PATIENCE_SECONDS for each in alive):
        raise UnavailableError(f"The routine load {alive[0].load.definition.name} cannot go on. {alive[0].trouble}")


def _stop(drivers: Collection[Driver]) -> None:
    for driver in drivers:
        driver.stop()
    for driver in drivers:
        driver.thread.join()
