"""Values as MySQL writes them."""

import pyarrow as pa
import pyarrow.compute as pc


def mysql_text(values: pa.Array) -> pa.Array:
    kind = values.type
    if pa.types.is_boolean(kind):
        values = values.cast(pa.int8())
    if pa.types.is_nested(kind) or pa.types.is_interval(kind) or pa.types.is_binary(kind):
        return pa.array([None if each is None else str(each) for each in values.to_pylist()], pa.string())
    if pa.types.is_decimal(kind) and kind.scale > 6:  # Arrow would write small ones with an exponent
        return pa.array([None if each is None else f"{each:f}" for each in values.to_pylist()], pa.string())
    text = values.cast(pa.string())
    return pc.replace_substring_regex(text, r"\.0+$|(\.\d{3})000$", r"\1") if pa.types.is_timestamp(kind) else text
