"""SIGKILL, at every named failpoint and at random moments."""

import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import count
from pathlib import Path

from shoal.drills.harness import Child, DrillStage, Start, Trial
from shoal.drills.workload import Workload
from shoal.editlog import failpoints

_RANDOM_KILL_COUNT = 12
_DISK_KILL_COUNT = 3  # at each failpoint that all files go through


def _kill_at(path: Path, start: Start, name: str, occurrence: int) -> tuple[int, list[str]]:
    """How many steps were acknowledged, and a complaint if the child did not die as planned."""
    seen = count()

    def handler(reached: str, file: Path | None) -> None:
        if reached == name and next(seen) == occurrence:
            os.kill(os.getpid(), signal.SIGKILL)

    def work(acknowledge: Callable[[int], None]) -> None:
        with failpoints.intercept(handler), closing(Workload(path)) as victim:
            victim.run(start.steps, acknowledge)

    acknowledged, exit_code = Child(work).finish()
    complaints = [] if exit_code == -signal.SIGKILL else [f"the victim ended with status {exit_code} before the kill"]
    return max(acknowledged, default=start.steps.start), complaints


def _kill_at_each(stage: DrillStage, start: Start, during: str, rng: random.Random) -> Iterator[Trial]:
    names = [name for name, _ in stage.trace(start)]
    for name in dict.fromkeys(names):
        most = _DISK_KILL_COUNT if "disk" in name else 1
        for occurrence in rng.sample(range(names.count(name)), min(names.count(name), most)):
            with stage.copy_of(start) as path:
                done, complaints = _kill_at(path, start, name, occurrence)
                trial = stage.check(f"kill at {name}, time {occurrence + 1}, {during}", path, start, done)
                trial.failures += complaints
                yield trial


def kill_at_failpoints(stage: DrillStage, rng: random.Random) -> Iterator[Trial]:
    yield from _kill_at_each(stage, stage.running, "at work", rng)
    yield from _kill_at_each(stage, stage.first, "in the first start", rng)
    # A home left with staged files, so that the next start has something to clean up and can be killed doing it.
    crashed = stage.copy(stage.running.path)
    done, _ = _kill_at(crashed, stage.running, "load.staged", 0)
    yield from _kill_at_each(stage, stage.running._replace(path=crashed, steps=range(done, done)), "in recovery", rng)


def kill_at_random(stage: DrillStage, rng: random.Random) -> Iterator[Trial]:
    """The seed fixes the delays. Where the victim has got to by then is up to the machine."""
    start = stage.running
    for _ in range(_RANDOM_KILL_COUNT):
        with stage.copy_of(start) as path:
            child = Child(lambda acknowledge: Workload(path).run(range(start.steps.start, 10**9), acknowledge))
            delay_seconds = rng.uniform(0, 0.2)
            time.sleep(delay_seconds)
            child.process.kill()
            acknowledged, exit_code = child.finish()
            done = max(acknowledged, default=start.steps.start)
            trial = stage.check(f"kill after {delay_seconds:.3f} s", path, start, done)
            trial.failures += [] if exit_code == -signal.SIGKILL else [f"the victim ended with status {exit_code}"]
            yield trial
