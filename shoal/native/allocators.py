"""Allocators keep freed memory for the thread that used it. After a large step that adds up to gigabytes."""

import ctypes

import pyarrow as pa

_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: 0)  # glibc's, which DuckDB and numpy allocate from


def give_back_memory() -> None:
    pa.default_memory_pool().release_unused()
    _trim(0)
