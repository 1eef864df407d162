"""What all drills share: a home to start from, cheap copies of it, child processes, and the check after a fault."""

import multiprocessing
import os
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from shoal.drills import workload
from shoal.drills.workload import Workload
from shoal.editlog import failpoints
from shoal.editlog.errors import ShoalError
from shoal.recovery.paths import HomePaths
from shoal.recovery.verify import verify_home

_CHILD_TIMEOUT_SECONDS = 600


@dataclass
class Trial:
    """One fault, and what came of it."""

    fault: str
    lost: int = 0
    failures: list[str] = field(default_factory=list)
    seconds: tuple[float, float, float] | None = None  # to load the image, to replay the log, and to open in all
    resume_seconds: float | None = None  # until a cluster took writes again


class Start(NamedTuple):
    """A home to copy, the steps that it holds, and those that a trial will take."""

    path: Path | None  # None before the first start
    steps: range
    other_tables: str | None


def is_immutable(relative: Path) -> bool:
    return relative.suffix == ".parquet" or relative.name == "reserve" or relative.parts[:2] == ("meta", "images")


class Child:
    """A forked process, which spares each of thousands of trials the imports. No home may be open when it starts."""

    def __init__(self, work: Callable[[Callable[[Any], None]], object]) -> None:
        context = multiprocessing.get_context("fork")
        self._messages: Connection
        self._messages, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=work, args=(sender.send,), daemon=True)
        self.process.start()
        sender.close()

    def receive(self) -> Iterator[Any]:
        """Messages as they come, until the child ends."""
        with suppress(EOFError):
            while self._messages.poll(_CHILD_TIMEOUT_SECONDS):
                yield self._messages.recv()
            self.process.kill()

    def finish(self) -> tuple[list[Any], int | None]:
        """The remaining messages and the exit code, which is minus the signal if there was one."""
        messages = list(self.receive())
        self.process.join()
        self._messages.close()
        return messages, self.process.exitcode


class DrillStage:
    def __init__(self, folder: Path, original: Path | None, rng: random.Random) -> None:
        """`original` is a private copy of the user's home, or None to start from nothing."""
        self._folder = folder
        self.has_users_data = original is not None
        done = rng.randrange(len(workload.ROUND), 3 * len(workload.ROUND))
        path = self.copy(original)
        with closing(Workload(path)) as victim:
            victim.run(range(done))
            other_tables = workload.other_tables(victim.db.catalog.snapshot())
        Workload(path).close()  # An erasure's sweep may be due, and would change the catalog in every trial.
        self.running = Start(path, range(done, done + len(workload.ROUND)), other_tables)
        self.first = Start(None, range(3), None)

    def copy(self, source: Path | None) -> Path:
        """Files that never change are linked. A drill that damages one replaces it first."""
        target = Path(tempfile.mkdtemp(dir=self._folder)) / "home"

        def copy_file(old: str, new: str) -> None:
            (os.link if is_immutable(Path(new).relative_to(target)) else shutil.copyfile)(old, new)

        if source is not None:
            shutil.copytree(source, target, copy_function=copy_file)
        return target

    @contextmanager
    def copy_of(self, start: Start) -> Iterator[Path]:
        path = self.copy(start.path)
        try:
            yield path
        finally:
            shutil.rmtree(path.parent)

    def trace(self, start: Start) -> list[tuple[str, str]]:
        """The failpoints that a trial's steps reach, in order, each with the suffix of its file."""
        reached: list[tuple[str, str]] = []
        with (
            self.copy_of(start) as path,
            failpoints.intercept(lambda name, file: reached.append((name, file.suffix if file else ""))),
            closing(Workload(path)) as victim,
        ):
            victim.run(start.steps)
        return reached

    def check(self, fault: str, path: Path, start: Start, done: int, in_flight: int = 1) -> Trial:
        """Recover; look for every acknowledged step; repeat the last ones and go on; look again; verify."""
        trial = Trial(fault)
        try:
            started = time.perf_counter()
            with closing(Workload(path)) as survivor:
                recovered = survivor.db.catalog.recovered
                trial.seconds = recovered.image_seconds, recovered.replay_seconds, time.perf_counter() - started
                trial.lost, trial.failures = workload.audit(survivor.db, done, done + in_flight)
                if start.other_tables not in (None, workload.other_tables(survivor.db.catalog.snapshot())):
                    trial.failures.append("a table that the drill did not touch has changed")
                end = done + in_flight + 1
                survivor.run(range(max(done - 1, 0), end))
                trial.failures += [f"after going on, {each}" for each in workload.audit(survivor.db, end, end)[1]]
            findings = verify_home(HomePaths(path), read_data=not self.has_users_data)
            trial.failures += findings.problems + [f"{orphan} was left behind" for orphan in findings.orphans]
        except ShoalError as error:
            # Commits that cannot be read are lost, whatever a salvage might bring back.
            trial.lost = trial.lost or sum(workload.kind_of(step) == "load" for step in range(done))
            trial.failures.append(f"the home is unusable: {error}")
        return trial
