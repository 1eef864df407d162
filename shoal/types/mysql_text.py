"""Values as MySQL writes them."""

import json
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc


def mysql_text(values: pa.Array) -> pa.Array:
    kind = values.type
    if pa.types.is_boolean(kind):
        values = values.cast(pa.int8())
    if pa.types.is_nested(kind):
        spell = partial(json.dumps, ensure_ascii=False, default=str)
        return pa.array([None if each is None else spell(each) for each in values.to_pylist()], pa.string())
    if pa.types.is_binary(kind):  # as in Doris, a bitmap has no text
        return pa.nulls(len(values), pa.string())
    if pa.types.is_interval(kind):
        return pa.array([None if each is None else str(each) for each in values.to_pylist()], pa.string())
    if pa.types.is_decimal(kind) and kind.scale > 6:  # Arrow would write small ones with an exponent
        return pa.array([None if each is None else f"{each:f}" for each in values.to_pylist()], pa.string())
    text = values.cast(pa.string())
    if pa.types.is_floating(kind):  # Arrow takes to exponents at 1e10, and MySQL at 1e16
        is_early = pc.match_substring_regex(text, r"e\+1[0-5]$").fill_null(False)
        spelled = [repr(float(each)).removesuffix(".0") for each in text.filter(is_early).to_pylist()]
        return pc.replace_with_mask(text, is_early, pa.array(spelled, pa.string())) if spelled else text
    return pc.replace_substring_regex(text, r"\.0+$|(\.\d{3})000$", r"\1") if pa.types.is_timestamp(kind) else text
