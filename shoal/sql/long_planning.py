"""Parsing and planning hold the GIL. Long stretches of them take turns, give way, and can be cancelled."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from shoal.expressions.deep_stack import pausing_with
from shoal.scheduling.job import Job

LONG_CHARACTERS, LONG_NODE_COUNT = 20_000, 3000  # each takes about a tenth of a second

_turn = threading.RLock()


@contextmanager
def taking_turns(job: Job) -> Iterator[None]:
    while not _turn.acquire(timeout=0.05):
        job.wait_aside()
    try:
        with pausing_with(job.give_way):
            yield
    finally:
        _turn.release()
    job.step_back()
