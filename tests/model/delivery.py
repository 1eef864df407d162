"""The ways to send statements: plainly, into an injected error, to a process that is killed, or several at once."""

import errno
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import shoal
from shoal.editlog import failpoints
from tests.model.system import PATIENCE_SECONDS, HttpError, Progress, Request, System

ERROR_POINTS = ("load.file_written", "load.staged", "load.staged", "disk.before_write")
DOUBT_POINTS = ("disk.before_sync", "commit.logged")  # an error here may leave the outcome unknown
KILL_POINTS = ("load.file_written", "load.staged", "load.committed", "commit.logged", "disk.before_sync", "disk.synced")
MEETING_POINTS = ("progress", "progress", "load.file_written", "load.file_written", "load.staged")
_RIVAL_SECONDS = 1.0  # a rival may have to wait for the first statement, which then has to go on without it
_INJECTED = "injected by the model test"
_ROOT = Path(__file__).parents[2]

INTERRUPTED = "failed with the injected error"  # it must have changed nothing
IN_DOUBT = "in doubt"  # it must have changed everything or nothing

Outcome = str | Exception


@dataclass
class Moment:
    """The nth time that a failpoint is reached, or that a statement reports its progress."""

    point: str
    nth: int

    def __str__(self) -> str:
        return f"{self.point} #{self.nth}"

    def trigger(self, action: Callable[[], None]) -> Callable[..., None]:
        """A failpoint handler that acts once."""
        counts = itertools.count(1)

        def handler(point: str, path: Path | None = None) -> None:
            if point == self.point and next(counts) == self.nth:
                action()

        return handler


def send(system: System, request: Request, progress: Progress = lambda *_: None) -> Outcome:
    try:
        return request.send(system, progress)
    except Exception as error:
        return error


def send_into_error(system: System, request: Request, moment: Moment) -> Outcome:
    """The moment may never come, or come in Shoal's background work. The statement then ends as it would have."""
    raised = []

    def fail() -> None:
        is_disk = moment.point.startswith("disk.")
        raised.append(OSError(errno.ENOSPC, _INJECTED) if is_disk else shoal.DiskError(_INJECTED))
        raise raised[0]

    with failpoints.intercept(moment.trigger(fail)):
        outcome = send(system, request)
    is_told = isinstance(outcome, shoal.DiskError) or (isinstance(outcome, HttpError) and _INJECTED in str(outcome))
    return INTERRUPTED if raised and is_told else outcome


def send_into_doubt(system: System, request: Request, moment: Moment) -> Outcome:
    """After a failed sync the home takes no more writes, so it is reopened."""

    def fail() -> None:
        raise OSError(errno.EIO, _INJECTED)

    with failpoints.intercept(moment.trigger(fail)):
        outcome = send(system, request)
    system.db.close()
    system.open()
    if isinstance(outcome, shoal.DiskError):
        return INTERRUPTED
    return IN_DOUBT if isinstance(outcome, shoal.OutcomeUnknownError | HttpError) else outcome


def send_together(system: System, requests: list[Request], moment: Moment) -> list[Outcome]:
    """The others start when the first has come to the moment, or else when it has ended."""
    outcomes: list[Outcome] = [TimeoutError("It never ended.")] * len(requests)
    starting = threading.Lock()

    def run(at: int, progress: Progress = lambda *_: None) -> None:
        outcomes[at] = send(system, requests[at], progress)

    def start_rivals() -> None:
        if starting.acquire(blocking=False):
            for rival in rivals:
                rival.start()
                rival.join(_RIVAL_SECONDS)
            have_started.set()

    rivals = [threading.Thread(target=run, args=(at,), daemon=True) for at in range(1, len(requests))]
    handler, have_started = moment.trigger(start_rivals), threading.Event()
    first = threading.Thread(target=run, args=(0, lambda *_: handler("progress")), daemon=True)
    with failpoints.intercept(handler):
        first.start()
        first.join(PATIENCE_SECONDS)
        start_rivals()
        have_started.wait(PATIENCE_SECONDS)
        for rival in rivals:
            rival.join(PATIENCE_SECONDS)
    return outcomes


def send_and_kill(system: System, request: Request, moment: Moment) -> Outcome:
    """A child process takes over the home. If the moment never comes, it is killed once it has its answer."""
    system.db.close()
    child = subprocess.run(
        [sys.executable, "-c", f"from {__name__} import be_killed; be_killed()"],
        input=pickle.dumps((system.folder, request, moment)),
        capture_output=True,
        cwd=_ROOT,
        timeout=PATIENCE_SECONDS,
    )
    assert child.returncode == -signal.SIGKILL, child.stderr.decode()
    system.open()
    return pickle.loads(child.stdout) if child.stdout else IN_DOUBT


def be_killed() -> None:
    def die() -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    folder, request, moment = pickle.load(sys.stdin.buffer)
    system = System(folder)
    with failpoints.intercept(moment.trigger(die)):
        outcome = send(system, request)
    os.write(sys.stdout.fileno(), pickle.dumps(outcome))
    die()
