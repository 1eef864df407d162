"""Named moments at which tests and drills can kill the process, stall it or raise an error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

Handler = Callable[[str, Path | None], None]

_handler: Handler | None = None


def reach(name: str, path: Path | None = None) -> None:
    """Mark a moment, with the file that it concerns. Does nothing unless intercepted."""
    if _handler is not None:
        _handler(name, path)


@contextmanager
def intercept(handler: Handler) -> Iterator[None]:
    """Call `handler` at every failpoint that any thread of this process reaches."""
    global _handler
    previous, _handler = _handler, handler
    try:
        yield
    finally:
        _handler = previous
