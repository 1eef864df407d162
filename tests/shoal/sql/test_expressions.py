"""Functions against Python's, and parameters."""

from datetime import date, timedelta
from decimal import Decimal

import shoal

EXPERIMENTS = """
[experiments.e]
groups = { A = 20, B = 80 }
coverage = 0.5

[experiments.f]
groups = ['x', 'y']
"""


def test_weeks_are_pythons(rows):
    day = "date_add('2019-12-20', number)"
    found = rows(f"SELECT {day}, week({day}), week({day}, 5), yearweek({day}, 3) FROM numbers('number' = '2300')")
    days = [date(2019, 12, 20) + timedelta(days=n) for n in range(2300)]
    assert found == [(each, int(f"{each:%U}"), int(f"{each:%W}"), int(f"{each:%G%V}")) for each in days]


def test_parameters_stay_values(rows):
    hostile = "'; DROP TABLE t; --\\"
    found = rows("SELECT ?, 1-?, ?, ?, ?, ?, '?'", hostile, -5, 0.1, Decimal("1.50"), None, True)
    assert found == [(hostile, 6, 0.1, Decimal("1.50"), None, True, "?")]


def test_the_assignment_function_is_that_of_experiment_files(db, write):
    found = db.sql(
        """SELECT ab_group(number, 'e', 'A=20,B=80', 0.5) AS e, ab_group(number, 'f', 'x,y') AS f,
            ab_hash(number, 'f') AS position
        FROM numbers('number' = '5000')"""
    ).to_pydict()
    in_e, in_f = shoal.assign(write("e.toml", EXPERIMENTS), range(5000)).to_pydict().values()
    assert found["e"] == in_e
    assert found["f"] == in_f
    assert ["x" if position < 0.5 else "y" for position in found["position"]] == in_f
