"""Parsing and planning hold the GIL. So they give way and can be cancelled, and long stretches take turns."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from shoal.expressions.deep_stack import pausing_with
from shoal.scheduling.job import Job

LONG_CHARACTERS, LONG_NODE_COUNT = 20_000, 3000  # each takes about a tenth of a second
SHORT_CHARACTERS = 2000  # A text of no more is parsed without a job.

_turn = threading.RLock()


@contextmanager
def _taking_turns(job: Job) -> Iterator[None]:
    while not _turn.acquire(timeout=0.05):
        job.wait_aside()
    try:
        with job.giving_way_anywhere():
            yield
    finally:
        _turn.release()
    job.step_back()


@contextmanager
def giving_way(job: Job, *, is_long: bool) -> Iterator[None]:
    with _taking_turns(job) if is_long else nullcontext(), pausing_with(job.give_way):
        yield
