"""Whatever array operations evaluate, DuckDB would evaluate alike."""

import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from shoal.experiments.spec.metric_planner import compile_for_run
from shoal.experiments.spec.parsing import parse_option
from shoal.expressions import rows
from shoal.storage.order.values import values_of
from shoal.types import arrow

POOLS = {
    "n": pa.array([0, 1, -3, 100, None], pa.int8()),
    "big": pa.array([2**53 + 1, 2**53, 5, None]),
    "x": pa.array([0.0, 0.1, -2.5, 3.0, None]),
    "f": pa.array([True, False, None]),
    "price": pa.array([Decimal("0.10"), Decimal("0.30"), Decimal(0), None], pa.decimal128(9, 2)),
    "kind": pa.array(["a", "b", "", None]),
}


class Rows:
    def __init__(self, rng):
        self.row_count, self.by_value = 200, {}
        self.table = pa.table({n: pool.take(rng.choices(range(len(pool)), k=200)) for n, pool in POOLS.items()})
        self.is_native = True

    def values(self, name):
        return values_of(self.table[name].chunks)

    def arrow(self, name):
        self.is_native = False
        return self.values(name).to_arrow(arrow.column_type(self.table[name].type))


def number(rng, depth):
    if depth == 0:
        return rng.choice(["n", "n", "x", "x", "f", "big", "price", "2", "0.1", "-1", "length(kind)"])
    a, b = number(rng, depth - 1), number(rng, rng.randrange(depth))
    forms = [f"({a} + {b})", f"({a} - {b})", f"({a} / {b})", f"(n * {b})", f"abs({a})", f"coalesce({a}, {b})"]
    return rng.choice(
        [*forms, f"least({a}, {b})", f"if({condition(rng, depth - 1)}, {a}, {b})", condition(rng, depth - 1)]
    )


def condition(rng, depth):
    a, b = number(rng, depth), number(rng, 0)
    forms = [f"{a} {rng.choice(['=', '<>', '<', '>=', '>'])} {b}", f"{a} is null", f"{a} in (0, 0.1, 3)", "f"]
    forms += [f"{a} between -1 and {b}", "kind = 'a'", "kind <> 'a'", "kind in ('', 'b')", "kind like 'a%'"]
    if depth:
        inner = condition(rng, depth - 1)
        forms += [f"not {inner}", *(f"{inner} {word} {condition(rng, depth - 1)}" for word in ("and", "or"))] * 2
    return f"({rng.choice(forms)})"


def test_random_expressions_match_duckdb():
    rng, native_count = random.Random(0), 0
    types = {name: arrow.column_type(pool.type) for name, pool in POOLS.items()}
    for at in range(300):
        is_condition, inputs = bool(at % 2), Rows(rng)
        text = (condition if is_condition else number)(rng, rng.randrange(3))
        expression = compile_for_run(parse_option(text, list(POOLS), "it", ""), types, "it", is_condition=is_condition)
        found = expression.holds(inputs) if is_condition else expression.floats(inputs)
        native_count += inputs.is_native
        expected = rows.compute(expression.node, pa.table({name: inputs.arrow(name) for name in POOLS}), "it")
        if is_condition:
            assert found.tolist() == arrow.as_mask(expected).tolist(), text
        else:
            floats = np.array([np.nan if each is None else float(each) for each in expected.to_pylist()])
            assert found == pytest.approx(floats, rel=1e-12, nan_ok=True), text
    assert native_count > 120
