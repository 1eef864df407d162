"""Runs fragments on this machine's cores. Their work is in numba, Arrow and DuckDB, which release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

Fragment = TypeVar("Fragment")
Result = TypeVar("Result")


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_fragments(run: Callable[[Fragment], Result], fragments: Iterable[Fragment], threads: int) -> Iterator[Result]:
    """Runs fragments on threads, and yields the results in order.

    Fragments are drawn only as threads come free, so a stream of them stays a stream.
    """
    remaining = iter(fragments)
    first_two = deque(islice(remaining, 2))
    is_serial = threads <= 1 or len(first_two) < 2
    remaining = chain((first_two.popleft() for _ in range(len(first_two))), remaining)
    if is_serial:
        yield from map(run, remaining)
        return
    pool = ThreadPoolExecutor(threads, "shoal-fragment")
    running: deque[Future[Result]] = deque()
    try:
        for fragment in remaining:
            running.append(pool.submit(run, fragment))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
