"""Allocators keep freed memory for the thread that used it. After a large step that adds up to gigabytes."""

import ctypes

import pyarrow as pa

# DuckDB and numpy allocate from glibc, which has this function.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: 0)


def prefer_frugal_allocator() -> None:
    """Arrow's own is faster, but its threads keep hundreds of megabytes that nothing can take back."""
    pa.set_memory_pool(pa.system_memory_pool())


def give_back_memory() -> None:
    pa.default_memory_pool().release_unused()
    _trim(0)
