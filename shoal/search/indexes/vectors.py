"""The ANN index of one segment, which is faiss's, and exact distances beside it."""

import math
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.capacity.machine import memory_limit_bytes
from shoal.catalog.memory_cache import cached
from shoal.editlog import record
from shoal.native.intrinsics import prefetch
from shoal.native.kernel import kernel
from shoal.native.working_arrays import Floats, Longs, Mask, read_only
from shoal.search.extra import VECTOR_LIBRARY
from shoal.search.indexes.definitions import FLAT, HNSW, L2_DISTANCE, PQ, VectorIndex, searched_type
from shoal.search.indexes.parts import IndexBytes, Part, read_arrays, write_arrays, write_part
from shoal.search.masks import bits_of, rows_of
from shoal.types import arrow

Matrix = NDArray[np.float32]

MIN_VECTOR_COUNT = 1000  # Fewer are compared with a query as fast as a graph is walked.
MAX_MAGNITUDE = 1e15  # The squares of larger numbers overflow as faiss adds them up.
_READ_AHEAD_COUNT, _READ_AHEAD_BYTES, _LINE_BYTES = 4, 512, 64
_OUTLYING_SHARE = 0.002
_VECTORS_PER_CENTRE = 39  # faiss wants so many to train on
_TRAINING_COUNT = 1 << 16


class Effort(NamedTuple):
    """How far an approximate search looks."""

    ef_search: int
    probe_count: int


def are_malformed(vectors: pa.Array, dimension_count: int) -> tuple[Mask, Mask]:
    """Marks the vectors of another length, and those with an item that is NULL, NaN or too large. NULL is neither."""
    lengths = pc.list_value_length(vectors)
    has_bad_item = np.zeros(len(vectors), np.bool_)
    if not (is_sound := abs(vectors.flatten().to_numpy(zero_copy_only=False)) <= MAX_MAGNITUDE).all():
        has_bad_item[np.repeat(np.arange(len(vectors)), arrow.integer_values(lengths.fill_null(0)))[~is_sound]] = True
    return arrow.as_mask(pc.not_equal(lengths, dimension_count)), has_bad_item


def matrix_of(vectors: pa.Array, dimension_count: int) -> NDArray[Any]:
    """A row for each vector that is not NULL. They must be of that length, and a NULL item becomes NaN."""
    items: NDArray[Any] = vectors.flatten().to_numpy(zero_copy_only=False)
    return items.reshape(-1, dimension_count)


@kernel(fastmath={"reassoc"})
def _measure(matrix: NDArray[Any], places: Longs, query: Floats, is_l2: bool, values: Floats) -> None:
    for at, place in enumerate(places):
        ahead = matrix[places[min(at + _READ_AHEAD_COUNT, len(places) - 1)]].ctypes.data
        for offset in range(0, min(matrix.strides[0], _READ_AHEAD_BYTES), _LINE_BYTES):
            prefetch(ahead + offset)
        vector, total = matrix[place], 0.0
        if is_l2:
            for item in range(len(query)):
                total += (vector[item] - query[item]) ** 2
        else:
            for item in range(len(query)):
                total += vector[item] * query[item]
        values[at] = math.sqrt(total) if is_l2 else total


def measure(matrix: NDArray[Any], query: Floats, metric: str, places: Longs | None = None) -> Floats:
    """The exact distances or inner products of all vectors or of some, in double precision as SQL's are."""
    places = np.arange(len(matrix)) if places is None else places
    _measure(read_only(matrix), places, query, metric == L2_DISTANCE, values := np.empty(len(places)))
    return values


def _faiss() -> Any:
    """It takes a tenth of a second to import, and may not be installed."""
    return import_module(VECTOR_LIBRARY)


def _new_index(index: VectorIndex, vector_count: int) -> Any:
    faiss = _faiss()
    bits = min(index.pq_bits, int(math.log2(vector_count / _VECTORS_PER_CENTRE)))  # Few vectors train few centres.
    storage = {FLAT: "Flat", PQ: f"PQ{index.pq_count}x{bits}np"}.get(index.quantizer, index.quantizer.upper())
    metric = faiss.METRIC_L2 if index.metric == L2_DISTANCE else faiss.METRIC_INNER_PRODUCT
    if index.kind != HNSW:
        list_count = min(index.list_count, vector_count // _VECTORS_PER_CENTRE)
        return faiss.index_factory(index.dimension_count, f"IVF{list_count},{storage}", metric)
    if index.quantizer == PQ:  # The factory would lose the metric.
        built = faiss.IndexHNSWPQ(index.dimension_count, index.pq_count, index.max_degree, bits, metric)
    else:
        built = faiss.index_factory(index.dimension_count, f"HNSW{index.max_degree},{storage}", metric)
    built.hnsw.efConstruction = index.ef_construction
    return built


class VectorBuilder:
    def __init__(self, index: VectorIndex) -> None:
        self._index = index
        self._matrices: list[Matrix] = []
        self._validity: list[pa.BooleanArray] = []
        self._is_sound = True
        self.size_bytes = 0

    def add(self, values: pa.Array) -> None:
        """Rows from before the index may have vectors that no load would take now."""
        self._is_sound &= not any(each.any() for each in are_malformed(values, self._index.dimension_count))
        if self._is_sound:
            self._matrices.append(matrix_of(values, self._index.dimension_count).astype(np.float32))
            self._validity.append(values.is_valid())
            self.size_bytes += self._matrices[-1].nbytes // 2  # Larger segments are worth their memory.

    def _write_index(self, sink: pa.NativeFile) -> Part | None:
        if (vector_count := sum(map(len, self._matrices))) < MIN_VECTOR_COUNT:
            return None
        faiss = _faiss()
        built = _new_index(self._index, vector_count)
        if self._index.quantizer.startswith("sq"):  # One outlier must not stretch the scale of all the others.
            quantizer = (faiss.downcast_index(built.storage) if self._index.kind == HNSW else built).sq
            quantizer.rangestat, quantizer.rangestat_arg = faiss.ScalarQuantizer.RS_quantiles, _OUTLYING_SHARE
        if not built.is_trained:
            step = max(vector_count // max(_TRAINING_COUNT, _VECTORS_PER_CENTRE * self._index.list_count), 1)
            built.train(np.concatenate([each[::step] for each in self._matrices]))
        matrix, self._matrices = np.concatenate(self._matrices), []
        built.add(matrix)
        del matrix
        return write_part(sink, faiss.serialize_index(built))

    def write(self, sink: pa.NativeFile) -> Part | None:
        """Returns where its head is, or None if a vector is malformed."""
        if not self._is_sound:
            return None
        validity = pa.concat_arrays(self._validity)
        head = len(validity), self._write_index(sink), write_arrays(sink, validity) if validity.false_count else None
        return write_part(sink, record.encode(head))


class StoredVectors:
    """faiss numbers the vectors that are not NULL, from 0. Rows count from the start of the segment."""

    def __init__(self, index: VectorIndex, content: bytes, row_count: int, validity: pa.BooleanArray | None) -> None:
        faiss = _faiss()
        self._index, self.row_count, self.validity = index, row_count, validity
        self._content = np.frombuffer(content, np.uint8)  # faiss points into it.
        self._built: Any = faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(self._content), len(content)))
        self._rows = None if validity is None else rows_of(validity)

    @property
    def size_bytes(self) -> int:
        return len(self._content)

    @property
    def has_exact_vectors(self) -> bool:
        index = self._index
        return index.kind == HNSW and index.quantizer == FLAT and searched_type(index.column.type).name == "FLOAT"

    def measure(self, rows: Longs, query: Floats) -> Floats:
        """Of rows that are not NULL, in an index that has the exact vectors."""
        faiss, shape = _faiss(), (self._built.ntotal, self._index.dimension_count)
        matrix = faiss.rev_swig_ptr(faiss.downcast_index(self._built.storage).get_xb(), math.prod(shape)).reshape(shape)
        return measure(matrix, query, self._index.metric, rows if self._rows is None else self._rows.searchsorted(rows))

    def nearest(self, query: Floats, count: int, allowed: pa.BooleanArray | None, effort: Effort) -> Longs:
        """About the nearest rows, among those that are allowed. It may find fewer than there are."""
        faiss = _faiss()
        parameters = faiss.SearchParametersHNSW() if self._index.kind == HNSW else faiss.SearchParametersIVF()
        share = 1.0
        if allowed is not None:
            allowed = allowed if self.validity is None else allowed.filter(self.validity)
            bits, share = bits_of(allowed), max(allowed.true_count, 1) / len(allowed)
            parameters.sel = selector = faiss.IDSelectorBitmap(len(bits), faiss.swig_ptr(bits))  # noqa: F841
        # Rows that are not allowed still take their places in the search, so it is widened to make up for them.
        if self._index.kind == HNSW:
            parameters.efSearch = int(min(max(effort.ef_search, count) / share, self._built.ntotal))
        else:
            needed_count = 2 * count * self._built.nlist / self._built.ntotal
            parameters.nprobe = math.ceil(min(max(effort.probe_count, needed_count) / share, self._built.nlist))
        found: Longs = self._built.search(query[None].astype(np.float32), count, params=parameters)[1][0]
        found = np.sort(found[found >= 0])
        return found if self._rows is None else self._rows[found]


@cached(memory_limit_bytes() // 2, lambda stored, *_: stored.size_bytes if stored else 0)
def read_vectors(source: IndexBytes, part: Part, index: VectorIndex) -> StoredVectors | None:
    """It is None if the segment has too few vectors to need an index."""
    row_count, content, validity = record.decode(source.read([part], index.name))
    if content is None:
        return None
    valid = None if validity is None else read_arrays(source, validity, index.name)[0]
    return StoredVectors(index, source.read([content], index.name), row_count, valid)
