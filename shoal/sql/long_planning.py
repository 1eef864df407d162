"""Parsing and planning hold the GIL. Long stretches of them take turns, give way, and can be cancelled."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from shoal.scheduling.job import Job

LONG_CHARACTERS, LONG_NODE_COUNT = 20_000, 3000  # each takes about a tenth of a second
_CALLS_PER_LOOK = 500

_turn = threading.RLock()


@contextmanager
def taking_turns(job: Job) -> Iterator[None]:
    """sqlglot's loops have no place to stop in, so the job is looked at from the hook that profilers use."""
    call_count, earlier = 0, sys.getprofile()

    def look(*event: object) -> None:
        nonlocal call_count
        call_count += 1
        if call_count % _CALLS_PER_LOOK == 0:
            job.give_way()

    while not _turn.acquire(timeout=0.05):
        job.wait_aside()
    try:
        if earlier is None:  # otherwise the host program is being profiled
            sys.setprofile(look)
        yield
    finally:
        if earlier is None:
            sys.setprofile(None)
        _turn.release()
    job.step_back()
