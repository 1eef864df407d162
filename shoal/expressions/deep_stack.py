"""Lets a walk over a tree go deeper than Python's recursion limit, which is the host program's to set."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_SPARE_FRAMES = 250  # more than any walk takes between two calls of a `recursive` function
_MAX_THREAD_COUNT = 40

_own = threading.local()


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
        if not _is_deep():
            return function(*arguments, **keywords)
        depth, profile = getattr(_own, "depth", 0) + 1, sys.getprofile()
        if depth > _MAX_THREAD_COUNT:
            raise RecursionError

        def go_on() -> Result:
            _own.depth = depth
            sys.setprofile(profile)
            return function(*arguments, **keywords)

        with ThreadPoolExecutor(1, "shoal-deep") as pool:
            return pool.submit(go_on).result()

    return call
