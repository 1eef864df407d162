from datetime import date

import pyarrow as pa
import pytest

import shoal

USERS = pa.table({"uid": [1, 2], "grp": ["control", "new"], "day": [date(2024, 2, 1)] * 2})
EVENTS = pa.table({"uid": [1, 1, 2], "day": [date(2024, 2, 29), date(2024, 3, 1), date(2024, 3, 1)]})


@pytest.mark.parametrize(
    "options",
    [{"metrics": {"m": "max(day) - min(day)"}}, {"metrics": {"m": "count(*)"}, "where": "day + 1 > '2024-03-01'"}],
)
def test_adding_to_a_date_as_to_a_number_is_refused(options):
    with pytest.raises(shoal.InputError, match="datediff"):
        shoal.ab(USERS, EVENTS, unit="uid", assigned_at="day", **options)


def test_the_remedy_counts_days():
    result = shoal.ab(
        USERS, EVENTS, unit="uid", assigned_at="day", metrics={"m": "datediff(max(day) + interval 1 day, min(day))"}
    )
    assert result.experiments[0]["metrics"]["m"]["control"]["mean"] == 2
