"""What the indexes of a schema are to a search. The catalog keeps only their names, kinds and properties."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shoal.catalog.column_type import ColumnType
from shoal.catalog.memory_cache import cached
from shoal.catalog.schema import Column, Index, Schema
from shoal.editlog.errors import InputError
from shoal.search import extra, properties
from shoal.search.text.analyzer import NONE, WHOLE_VALUES, Analyzer, analyzer_of
from shoal.types import dtypes

INVERTED, BITMAP, NGRAM_BF, ANN = "INVERTED", "BITMAP", "NGRAM_BF", "ANN"
L2_DISTANCE, INNER_PRODUCT = METRICS = ("l2_distance", "inner_product")
HNSW, IVF, FLAT, PQ = "hnsw", "ivf", "flat", "pq"
MAX_DIMENSION_COUNT = 65_536
_MAX_DIGITS = 18  # of a decimal, whose terms are int64
_OF_VECTORS = "index_type metric_type dim max_degree ef_construction nlist quantizer pq_m pq_nbits".split()


class TermIndex(NamedTuple):
    """Of a column's words, of its whole values, or with a `gram_size` of its n-grams."""

    name: str
    column: Column
    analyzer: Analyzer = WHOLE_VALUES
    gram_size: int = 0

    @property
    def key(self) -> str:
        """Stands for what it holds. So a file's index is found under any name, and never once its meaning changes."""
        return f"{self.column.cache_name} terms {self.gram_size} {' '.join(map(str, self.analyzer))}"

    @property
    def has_values(self) -> bool:
        return self.analyzer.parser == NONE and not self.gram_size

    @property
    def is_usable(self) -> bool:
        return self.analyzer.is_usable

    def require_usable(self) -> None:
        self.analyzer.require_usable()


class VectorIndex(NamedTuple):
    name: str
    column: Column
    metric: str
    dimension_count: int
    kind: str
    quantizer: str
    max_degree: int
    ef_construction: int
    list_count: int
    pq_count: int  # of sub-vectors
    pq_bits: int

    @property
    def key(self) -> str:
        return f"{self.column.cache_name} vectors {' '.join(map(str, self[2:]))}"

    @property
    def is_usable(self) -> bool:
        return extra.is_installed(extra.VECTOR_LIBRARY)

    def require_usable(self) -> None:
        extra.require(extra.VECTOR_LIBRARY, "An ANN index")


SearchIndex = TermIndex | VectorIndex


def searched_type(dtype: ColumnType) -> ColumnType:
    """An array is searched by its items."""
    return dtypes.item_type(dtype) if dtype.is_array else dtype


def has_terms(dtype: ColumnType) -> bool:
    """Whether values of a type are equal and ordered just as their terms are."""
    is_narrow = dtype.is_decimal and (dtype.stored.precision or _MAX_DIGITS + 1) <= _MAX_DIGITS
    return dtype.is_plain_text or dtype.is_integer or dtype.is_time or dtype.name == "BOOLEAN" or is_narrow


def _vector_index(name: str, column: Column, given: Mapping[str, str]) -> VectorIndex:
    if not (column.type.is_array and searched_type(column.type).is_float):
        raise InputError(f"An ANN index takes a column of ARRAY<FLOAT>, and {column.name} is {column.type}.")
    properties.require_known(given, _OF_VECTORS, "An ANN index")
    dimension_count = properties.count(given, "dim", range(1, MAX_DIMENSION_COUNT + 1))
    quantizer = properties.choice(given, "quantizer", (FLAT, "sq8", "sq4", PQ), FLAT)
    pq_count = properties.count(given, "pq_m", range(1, dimension_count + 1), None if quantizer == PQ else 1)
    if dimension_count % pq_count:
        raise InputError(f"pq_m must divide dim, and {pq_count} does not divide {dimension_count}.")
    return VectorIndex(
        name,
        column,
        properties.choice(given, "metric_type", METRICS),
        dimension_count,
        properties.choice(given, "index_type", (HNSW, IVF)),
        quantizer,
        properties.count(given, "max_degree", range(2, 513), 32),
        properties.count(given, "ef_construction", range(1, 4097), 40),
        properties.count(given, "nlist", range(1, 1 << 20), 1024),
        pq_count,
        properties.count(given, "pq_nbits", range(1, 13), 8),
    )


def definition_of(index: Index, column: Column) -> SearchIndex | None:
    """Raises if its properties are wrong. It is None for an index that is at most a Bloom filter."""
    given, dtype = dict(index.properties), column.type
    if index.kind == ANN:  # Format 1 kept no properties.
        return _vector_index(index.name, column, given) if given else None
    if index.kind == NGRAM_BF:
        properties.require_known(given, ("gram_size", "bf_size"), "An NGRAM_BF index")
        gram_size = properties.count(given, "gram_size", range(1, 256), 2)
        return TermIndex(index.name, column, gram_size=gram_size) if dtype.is_plain_text else None
    if index.kind not in (INVERTED, BITMAP):
        properties.require_known(given, ("bloom_filter_fpp",), f"A {index.kind} index")
        return None
    analyzer = analyzer_of(given)
    if analyzer.parser == NONE:
        return TermIndex(index.name, column) if has_terms(searched_type(dtype)) else None
    if not (searched_type(dtype).is_plain_text or dtype.is_json):
        raise InputError(f"A parser takes text, and {column.name} is {dtype}. Drop index {index.name}, or its parser.")
    return TermIndex(index.name, column, analyzer)


@cached(16 << 20, lambda indexes, schema: 300 * len(schema.columns))
def _declared(schema: Schema) -> tuple[SearchIndex, ...]:
    single = (index for index in schema.indexes if len(index.column_ids) == 1)
    return tuple(filter(None, (definition_of(index, schema.column(index.column_ids[0])) for index in single)))


def declared_indexes(schema: Schema) -> tuple[SearchIndex, ...]:
    return _declared(schema) if schema.indexes else ()


def check_indexes(schema: Schema) -> None:
    if len({each.name for each in schema.indexes}) < len(schema.indexes):
        raise InputError("Two indexes have the same name. Rename one.")
    vectors = [each for each in declared_indexes(schema) if isinstance(each, VectorIndex)]
    if len({(each.column, each.dimension_count) for each in vectors}) > len({each.column for each in vectors}):
        raise InputError("Two ANN indexes of one column differ in dim. Drop one of them.")


def buildable(indexes: Iterable[SearchIndex]) -> list[SearchIndex]:
    """Those that can be built here, and of equal ones only one. Text within JSON is always scanned."""
    return list({each.key: each for each in indexes if each.is_usable and not each.column.type.is_json}.values())
