"""Lets a walk over a tree be paused, and go deeper than Python's recursion limit, which is the host program's."""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_SPARE_FRAMES = 250  # more than any walk takes between two calls of a `recursive` function
_MAX_THREAD_COUNT = 40


class _Walk(threading.local):
    thread_count = 0  # that are waiting for this one
    pause: Callable[[], None] | None = None


_own = _Walk()


@contextmanager
def pausing_with(pause: Callable[[], None]) -> Iterator[None]:
    """Walks in this thread call `pause` often. It may wait, or raise to end them."""
    earlier, _own.pause = _own.pause, pause
    try:
        yield
    finally:
        _own.pause = earlier


def may_pause() -> None:
    if _own.pause is not None:
        _own.pause()


def _is_deep() -> bool:
    try:
        sys._getframe(max(sys.getrecursionlimit() - _SPARE_FRAMES, _SPARE_FRAMES // 2))
    except ValueError:
        return False
    return True


def recursive(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Near the limit, the call goes on in a new thread, which starts with an empty stack."""

    @wraps(function)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        may_pause()
        if not _is_deep():
            return function(*arguments, **keywords)
        thread_count, pause = _own.thread_count + 1, _own.pause
        if thread_count > _MAX_THREAD_COUNT:
            raise RecursionError

        def go_on() -> Result:
            _own.thread_count, _own.pause = thread_count, pause
            return function(*arguments, **keywords)

        with ThreadPoolExecutor(1, "shoal-deep") as pool:
            return pool.submit(go_on).result()

    return call
