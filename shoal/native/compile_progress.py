"""Kernels are compiled on their first use after an installation, which takes long enough to need saying.

This is the one module that imports from within numba.
"""

from contextlib import AbstractContextManager
from typing import Any

from numba.core import event

from shoal.recovery.progress import Progress


class _Reporter(event.Listener):
    def __init__(self, progress: Progress) -> None:
        self._progress, self._count = progress, 0

    def on_start(self, event: Any) -> None:
        pass

    def on_end(self, event: Any) -> None:
        self._count += 1
        self._progress("Compiling kernels, which is done only once", self._count, None)


def reporting_compilation(progress: Progress) -> AbstractContextManager[object]:
    install: Any = event.install_listener
    manager: AbstractContextManager[object] = install("numba:compile", _Reporter(progress))
    return manager
