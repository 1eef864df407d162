"""A background thread that repeats one piece of upkeep."""

import threading
from collections.abc import Callable

from shoal.editlog.logging import get_logger

_log = get_logger("chore")


class PeriodicTask:
    """Runs `work` every `period_seconds`, and sooner when woken. A failure is logged and tried again later."""

    def __init__(self, name: str, work: Callable[[], object], period_seconds: float) -> None:
        self._name = name
        self._work = work
        self._period_seconds = period_seconds
        self._woken = threading.Event()
        self.stopping = threading.Event()
        self._thread = threading.Thread(target=self._loop, name=f"shoal-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def run_once(self) -> bool:
        try:
            self._work()
        except Exception as error:
            _log.warning("upkeep failed and will be tried again", chore=self._name, error=str(error))
            return False
        return True

    def stop(self) -> None:
        self.stopping.set()
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join()

    def _loop(self) -> None:
        while True:
            self._woken.wait(self._period_seconds)
            self._woken.clear()
            if self.stopping.is_set():
                return
            if not self.run_once():
                self.stopping.wait(self._period_seconds)
