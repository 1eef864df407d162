"""What DuckDB calls for a MATCH that no search has answered, and for tokenize(). All but the values are constants."""

import numpy as np
import pyarrow as pa

from shoal.search.masks import POSITION_BITS
from shoal.search.text.analyzer import Analyzer
from shoal.search.text.query import text_query
from shoal.search.text.tokens import tokenize
from shoal.types import arrow


def match(values: pa.Array, search_strings: pa.Array, operators: pa.Array, analyzers: pa.Array) -> pa.Array:
    if not len(values) or (search_string := search_strings[0].as_py()) is None:
        return pa.nulls(len(values), pa.bool_())
    analyzer = Analyzer.from_text(analyzers[0].as_py())
    return text_query(operators[0].as_py(), search_string, analyzer, arrow.is_list(values.type)).mask(
        tokenize(values, analyzer)
    )


def tokens(texts: pa.Array, analyzers: pa.Array) -> pa.Array:
    found = tokenize(texts, Analyzer.from_text(analyzers[0].as_py()))
    positions = found.occurrences & (1 << POSITION_BITS) - 1
    items = pa.StructArray.from_arrays([found.terms, positions], ["token", "position"])
    return pa.ListArray.from_arrays(np.append(0, found.lengths.cumsum()).astype(np.int32), items)
