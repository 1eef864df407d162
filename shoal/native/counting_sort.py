"""Stable sorts of small non-negative integers in linear time, and the steps that they are made of."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.native.kernel import kernel
from shoal.native.working_arrays import Ints, Longs, Mask, Places, read_only, scratch

_FEW = 4096  # For fewer values numpy is as fast, and needs no compiling.
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@kernel()
def _count(codes: Places, counts: Places) -> None:
    for row in range(len(codes)):
        counts[codes[row]] += 1


@kernel()
def _rank(codes: Places, following: Places, ranks: Places) -> None:
    for row in range(len(codes)):
        code = codes[row]
        ranks[row] = following[code]
        following[code] += 1


@kernel()
def _take(values: NDArray[Any], places: Places, into: NDArray[Any]) -> None:
    for at in range(len(places)):
        into[at] = values[places[at]]


@kernel()
def _put(values: NDArray[Any], places: Places, into: NDArray[Any]) -> None:
    for at in range(len(places)):
        into[places[at]] = values[at]


def _as_bits(values: NDArray[Any]) -> NDArray[Any]:
    """Moving values needs only their width, so one compiled variant serves all types of that width."""
    return values.view(_UNSIGNED[values.itemsize])


def take(values: NDArray[Any], places: Places) -> NDArray[Any]:
    """As numpy's, which would first widen every place to 64 bits and check it. These must be within the values."""
    if len(places) < _FEW:
        return values.take(places)
    into = scratch(len(places), values.dtype)
    _take(read_only(_as_bits(values)), read_only(places), _as_bits(into))
    return into


def put(values: NDArray[Any], places: Places, into: NDArray[Any]) -> NDArray[Any]:
    """Writes each value at its place in `into`. Returns that array."""
    if len(places) < _FEW:
        into[places] = values
    else:
        _put(read_only(_as_bits(values.astype(into.dtype, copy=False))), read_only(places), _as_bits(into))
    return into


def places_of(is_chosen: Mask) -> Places:
    return np.flatnonzero(is_chosen).astype(np.uint32)


def count_codes(codes: Ints | Places, code_count: int) -> Places:
    counts = scratch(code_count, np.uint32, 0)
    _count(read_only(codes.view(np.uint32)), counts)
    return counts


def rank(codes: Ints | Places, code_count: int) -> tuple[Places, Places]:
    """Where each row goes if rows are sorted by code; and where each code starts, with the end as a last entry."""
    starts, ranks = scratch(code_count + 1, np.uint32, 0), scratch(len(codes), np.uint32)
    np.cumsum(count_codes(codes, code_count)[:-1], dtype=np.uint32, out=starts[2:])
    # Ranking moves each code's entry on from its start to its end, where the next code starts.
    _rank(read_only(codes.view(np.uint32)), starts[1:], ranks)
    return ranks, starts


def inverse(places: Places) -> Places:
    return put(np.arange(len(places), dtype=np.uint32), places, np.empty(len(places), np.uint32))


def counting_sort(codes: Ints | Places, code_count: int) -> tuple[Places, Longs]:
    """The order that sorts the codes, and where each code starts in it, with the end as a last entry."""
    ranks, starts = rank(codes, code_count)
    return inverse(ranks), starts.astype(np.int64)


def slot_order(slots: Ints) -> NDArray[np.integer]:
    """Returns the order that sorts rows by slot. Rows without a slot, which is -1, come first."""
    code_count = int(slots.max()) + 2
    if code_count > 16 * len(slots):  # These are a few rows of a large dictionary.
        return slots.argsort(kind="stable")
    return counting_sort(slots + 1, code_count)[0]
