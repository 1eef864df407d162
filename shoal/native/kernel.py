"""The decorator of every compiled loop. They run without the GIL, and are compiled once for each installation."""

import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def _temporary_folder() -> str:
    """numba runs what it finds there, so the folder must be this user's alone. Returns empty text if it is not."""
    with suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"shoal-kernels-{os.getuid()}")
        folder.mkdir(stat.S_IRWXU, exist_ok=True)
        status = folder.lstat()
        if status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | stat.S_IRWXU:
            return str(folder)
    return ""


def kernel(**options: Any) -> Callable[[Function], Function]:
    """A service's account may have no home folder, and no right to write where Shoal is installed."""

    def compile_lazily(function: Function) -> Function:
        settings: Any = numba.config
        jit: Any = numba.njit
        usual_folder = settings.CACHE_DIR
        # No kernel divides by zero or is called from C. Leaving out the code for those shortens the compilation.
        options.update(nogil=True, error_model="numpy", no_cfunc_wrapper=True)
        for find_folder in (lambda: usual_folder, _temporary_folder):
            settings.CACHE_DIR = find_folder()
            try:
                compiled: Function = jit(cache=True, **options)(function)
                return compiled
            except RuntimeError:  # numba has found no place for its cache
                pass
            finally:
                settings.CACHE_DIR = usual_folder
        uncached: Function = jit(**options)(function)
        return uncached

    return compile_lazily
