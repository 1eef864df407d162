"""How long work reports on itself."""

from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]  # the step, units done, and units in all if that is known


def silent(step: str, done: int, total: int | None) -> None:
    pass
