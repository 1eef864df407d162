"""What runs on an open home: its threads, loader, compactor and cache."""

import os
from typing import Self

from capacity.units import parse_quantity
from recovery.chore import Chore
from recovery.home import Home
from shoal.backends.threads import core_count
from shoal.expressions import duck
from shoal.storage import dynamic_partitions
from shoal.storage.cache import DEFAULT_LIMIT_BYTES, Cache
from shoal.storage.compaction import Compactor
from shoal.storage.loader import Loader
from shoal.storage.vectors import MAPPED

CACHE_VARIABLE = "SHOAL_CACHE_SIZE"
_DYNAMIC_PERIOD_SECONDS = 600


def default_cache_bytes() -> int:
    text = os.environ.get(CACHE_VARIABLE, "").strip()
    return DEFAULT_LIMIT_BYTES if not text else 0 if text == "0" else int(parse_quantity(CACHE_VARIABLE, text, "20GB"))


class Engine:
    """Closing it closes the home."""

    def __init__(
        self, home: Home, threads: int | None = None, cache_bytes: int | None = None, *, background: bool = True
    ) -> None:
        self.home, self.threads, self._cache_bytes = home, threads or core_count(), cache_bytes
        self.compactor = Compactor(home, background=background and not home.read_only)
        self.loader = Loader(home, self.threads, self.compactor.note)
        self.instances = duck.Pool(home.paths.root)
        self._calendar = Chore("dynamic partitions", self.refresh_dynamic_partitions, _DYNAMIC_PERIOD_SECONDS)
        if background and not home.read_only:
            self._calendar.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def cache(self) -> Cache | None:
        """For one run."""
        limit_bytes = default_cache_bytes() if self._cache_bytes is None else self._cache_bytes
        return Cache(str(self.home.paths.cache), limit_bytes) if limit_bytes > 0 else None

    def refresh_dynamic_partitions(self) -> None:
        for table in dynamic_partitions.dynamic_tables(self.home.snapshot()):
            dynamic_partitions.refresh(self.home, table)

    def close(self) -> None:
        if self.home.is_inherited:
            return
        MAPPED.release(str(self.home.paths.cache))
        try:
            self._calendar.stop()
            self.instances.close()
            self.compactor.close()
        finally:
            self.home.close()
