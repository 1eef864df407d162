"""The second step of an erasure: deletes all that may hold the rows that the first has taken out."""

import shutil
import threading
from collections.abc import Callable

from shoal.catalog.registers import Entries, Register, change_register, read_register
from shoal.editlog import disk, failpoints
from shoal.recovery.home import Home
from shoal.storage import work_log
from shoal.storage.cache.disk_cache import MAPPED


class Sweeper:
    def __init__(self, home: Home, clear_backends: Callable[[], None]) -> None:
        self._home, self._clear_backends = home, clear_backends
        self._lock = threading.Lock()
        self._seen: tuple[Entries, int] = {}, 0  # an erasure's note, and the position at which it was first seen

    def run(self) -> bool:
        """Sweeps if that is due. Returns False if a reader still holds files, so that it has to be tried again."""
        with self._lock:
            due = read_register(self._home.snapshot(), Register.ERASURE)
            if due != self._seen[0]:
                self._seen = due, self._home.snapshot().position
            return not due or _sweep(self._home, *self._seen, self._clear_backends)


def _sweep(home: Home, due: Entries, position: int, clear_backends: Callable[[], None]) -> bool:
    def note_done(entries: Entries) -> None:
        if entries == due:  # otherwise another erasure has come since
            entries.clear()

    if not home.forget_past(position):
        return False
    failpoints.reach("erasure.files_deleted")
    # No query from before the erasure is running now, so none can fill these again.
    with disk.writing(home.paths.root):
        MAPPED.release(str(home.paths.cache))
        shutil.rmtree(home.paths.cache, ignore_errors=True)
        work_log.delete_all(home.paths)
        disk.sync(home.paths.root)
    clear_backends()
    change_register(home, Register.ERASURE, note_done)
    return True
