from datetime import date

import pyarrow as pa
import pytest

import shoal

USERS = pa.table({"uid": [1, 2], "grp": ["control", "new"], "day": [date(2024, 2, 1)] * 2})
EVENTS = pa.table({"uid": [1, 1, 2], "day": [date(2024, 2, 29), date(2024, 3, 1), date(2024, 3, 1)]})


@pytest.mark.parametrize(
    "options",
    [
        {"metrics": {"m": "max(day) - min(day)"}},
        {"metrics": {"m": "median(day) > '2024-02-01'"}},
        {"metrics": {"m": "count(*)"}, "where": "day + 1 > '2024-03-01'"},
    ],
)
def test_taking_a_date_for_a_number_is_refused(options):
    with pytest.raises(shoal.InputError, match="datediff"):
        shoal.ab(USERS, EVENTS, unit="uid", assigned_at="day", **options)


def test_the_remedy_counts_days():
    result = shoal.ab(
        USERS, EVENTS, unit="uid", assigned_at="day", metrics={"m": "datediff(max(day) + interval 1 day, min(day))"}
    )
    assert result.experiments[0]["metrics"]["m"]["control"]["mean"] == 2


def test_joining_texts_with_bars_is_refused():
    metric = "count(*) filter (where cast(uid as string) || 'x' = '1x')"
    with pytest.raises(shoal.InputError, match="concat"):
        shoal.ab(USERS, EVENTS, unit="uid", assigned_at="day", metrics={"m": metric})


def test_a_small_quotient_is_not_cut_to_nothing():
    result = shoal.ab(USERS, EVENTS, unit="uid", assigned_at="day", metrics={"m": "sum(uid / 3600000.0)"})
    assert result.experiments[0]["metrics"]["m"]["control"]["mean"] == pytest.approx(2 / 3_600_000)
