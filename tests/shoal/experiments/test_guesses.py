"""A guess never changes who is counted. What has two readings is asked about, and each answer can be given."""

from collections import Counter
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

import shoal
from shoal import InputError
from shoal.experiments.planning.event_reach import last_recorded_day

COLOCATED = {"bucket_by": "user_id", "colocate_with": "users"}


@pytest.fixture
def run(write):
    def run_texts(*texts, **options):
        sources = [
            write(f"{at}.csv", each.replace(" / ", "\n")) if isinstance(each, str) else each
            for at, each in enumerate(texts)
        ]
        return shoal.ab(*sources, **{"unit": "user_id", "metrics": {"m": "sum(x)"}} | options)

    return run_texts


def means(result, metric="m"):
    return [figures["mean"] for figures in result.experiments[0]["metrics"][metric].values()]


BUYERS = "user_id,variant,x,{} / 1,control,0, / 2,control,1,2026-03-02 / 3,new,0, / 4,new,1,2026-03-03"


@pytest.mark.parametrize("unit", ["user_id", None])
@pytest.mark.parametrize("column", ["purchase_date", "last_seen", "signup_date", "convertedAt"])
def test_the_time_of_something_else_drops_nobody(run, tmp_path, column, unit):
    assert means(run(BUYERS.format(column), unit=unit, html=tmp_path / "page.html")) == [0.5, 0.5]


@pytest.mark.parametrize("column", ["date", "fecha"])
def test_a_time_with_gaps_is_asked_about(run, column):
    with pytest.raises(InputError, match=f"--assigned-at {column}; if not, --assigned-at none"):
        run(BUYERS.format(column))
    assert means(run(BUYERS.format(column), assigned_at="none")) == [0.5, 0.5]
    assert means(run(BUYERS.format(column), assigned_at=column)) == [1, 1]


def test_last_seen_is_not_taken_for_the_assignment(run):
    events = "user_id,x,ts / 1,1,2026-03-03 / 2,2,2026-03-03"
    with pytest.raises(InputError, match="--assigned-at last_seen, or count every event"):
        run("user_id,variant,last_seen / 1,control,2026-03-09 / 2,new,2026-03-09", events)
    both = "user_id,variant,last_seen,exposed_at / 1,control,2026-03-09,2026-03-01 / 2,new,2026-03-09,2026-03-04"
    assert means(run(both, events)) == [1, 0]


@pytest.mark.parametrize("is_stored", [False, True])
def test_exact_repeats_are_asked_about(db, write, is_stored):
    source = write(
        "rows.csv", "user_id,variant,x\n1,control,1\n1,control,1\n2,control,0\n2,control,0\n3,new,1\n4,new,0"
    )
    if is_stored:
        db.load("results", source, **COLOCATED)
        source = "results"
    options = {"unit": "user_id", "metrics": {"m": "sum(x)"}}
    with pytest.raises(InputError, match=r"2 of 6 rows .*--repeats drop.*--repeats keep"):
        db.ab(source, **options)
    dropped = db.ab(source, repeats="drop", **options)
    assert means(dropped) == [0.5, 0.5]
    assert dropped.rows["events"] == {"read": 6, "used": 4, "dropped": {"exact_repeat": 2}}
    assert means(db.ab(source, repeats="keep", **options)) == [1, 0.5]
    assert means(db.ab(source, unit="user_id", metrics={"m": "max(x)"})) == [0.5, 0.5]


def test_events_that_were_saved_twice_are_asked_about_but_not_those_alike_by_chance(run):
    users = pd.DataFrame({"user_id": range(200), "variant": ["control", "new"] * 100})
    once = pd.DataFrame({"user_id": range(200), "x": 1})
    for events in (pd.concat([once, once[::2]]), pd.concat([once, once[:1]]).eval("order_id = user_id")):
        with pytest.raises(InputError, match="--repeats drop"):
            run(users, events)
    by_chance = pd.DataFrame({"user_id": np.random.default_rng(0).integers(0, 200, 400), "x": 1})
    assert sum(means(run(users, by_chance))) == pytest.approx(4)
    log = pd.concat([users] * 6).assign(x=np.random.default_rng(0).integers(0, 8, 1200))
    assert run(log).rows["events"]["used"] == 1200


def test_rows_are_not_taken_for_users_where_an_id_repeats(run):
    rows = "user_id,variant,x / 1,control,1 / 1,control,3 / 2,new,5"
    with pytest.raises(InputError, match=r"--unit user_id; to count each row as a user, say --unit none"):
        run(rows, unit=None)
    assert means(run(rows, unit="none")) == [2, 5]


def test_numbers_that_stand_for_times_are_not_overlooked(run):
    log = (
        "user_id,event_name,variant,x,event_date,event_timestamp / 1,purchase,{0},7,20260301,1772366400000000 / "
        "1,exposure,control,,20260302,1772452800000000 / 2,exposure,new,,20260302,1772452800000000 / "
        "2,purchase,{1},3,20260302,1772456400000000"
    )
    times = {"assigned_at": "event_timestamp", "event_time": "event_timestamp"}
    with pytest.raises(InputError, match="several date or time columns: event_date, event_timestamp"):
        run(log.format("", ""))
    assert means(run(log.format("", ""), **times)) == [0, 3]
    with pytest.raises(InputError, match="--where \"event_name = 'exposure'\""):
        run(log.format("control", "new"), **times)
    assert means(run(log.format("control", "new"), where="event_name = 'exposure'", **times)) == [0, 3]
    assert means(run(log.format("control", "new"), where="event_name is not null", **times)) == [7, 3]
    with pytest.raises(InputError, match="If day says when"):
        run("user_id,variant,x,day / 1,,7,1 / 1,control,,2 / 2,new,,2")


def test_a_stray_row_does_not_say_how_far_the_events_reach(run):
    users = "user_id,variant,joined / 1,control,2026-03-01 / 2,control,2026-03-08 / 3,new,2026-03-01"
    events = "user_id,x,day / 1,11,2026-03-02 / 3,4,2026-03-03 / 2,1,2026-03-08 / 3,9,2030-01-01"
    result = run(users, events, window="7d", by_day=True)
    assert means(result) == [11, 4]
    assert result.experiments[0]["days"][-1]["date"] == "2026-03-08"
    assert any(guess.startswith("the events end on 2026-03-08") for guess in result.guesses)


@pytest.mark.parametrize(
    ("rows_by_day", "last"),
    [
        ({0: 500, 1: 480, 2: 510, 5: 3, 9: 1}, 2),
        ({0: 500, 1: 480, 2: 510, 3: 1}, 2),
        ({-20_000: 1, 0: 5, 1: 4, 1400: 1}, 1),
        ({0: 90_000, 1: 80_000, 2: 70_000, 3: 90, 4: 70, 5: 30}, 5),  # exposures end, and purchases go on
        ({0: 11, 1: 11, 2: 11, 1400: 3}, 2),
        ({0: 4, 1: 4, 2: 4, 9: 1}, 2),
        ({0: 2, 1: 1, 6: 1, 14: 1}, 14),
        ({0: 900, 1: 800, 60: 500, 61: 400}, 61),
    ],
)
def test_the_last_recorded_day(rows_by_day, last):
    assert last_recorded_day(Counter(rows_by_day)) == last


@pytest.mark.parametrize("kind", ["file", "frame", "table"])
def test_the_zone_is_asked_about_where_it_decides_what_counts(db, write, kind):
    users = write(
        "users.csv", "user_id,variant,at\n1,control,2026-03-02T20:00:00-08:00\n2,new,2026-03-02T09:00:00-08:00"
    )
    events = write("events.csv", "user_id,x,day\n1,5,2026-03-02\n2,3,2026-03-02")
    if kind == "frame":
        users = pd.read_csv(users, parse_dates=["at"])
    if kind == "table":
        db.load("users", users, **COLOCATED)
        db.load("events", events, **COLOCATED)
        users, events = "users", "events"
    options = {"unit": "user_id", "metrics": {"m": "sum(x)"}}
    with pytest.raises(InputError, match="--timezone ZONE"):
        db.ab(users, events, **options)
    for zone, expected in (("America/Los_Angeles", [5, 3]), ("-08:00", [5, 3]), ("UTC", [0, 3])):
        assert means(db.ab(users, events, timezone=zone, **options)) == expected


def test_an_offset_that_changes_no_date_needs_no_option(run):
    users = "user_id,variant,at / 1,control,2026-03-02T12:00:00+01:00 / 2,new,2026-03-02 9:00 AM -0800"
    assert means(run(users, "user_id,x,day / 1,5,2026-03-02 / 2,3,2026-03-01")) == [5, 0]


@pytest.mark.parametrize("has_dates", [False, True])
def test_days_begin_in_the_zone_even_as_its_clocks_change(db, has_dates):
    zone = "America/New_York"
    times = pd.Series([datetime(2026, 3, 5) + timedelta(hours=hour, minutes=30) for hour in range(170)])
    users = pd.DataFrame({"user_id": [1], "variant": ["control"], "at": [date(2026, 3, 1) if has_dates else times[0]]})
    db.load("users", users, **COLOCATED)
    db.load("events", pd.DataFrame({"user_id": 1, "ts": times}), partition_by="ts", **COLOCATED)
    options = {"unit": "user_id", "metrics": {"m": "count(*)"}, "from_": "2026-03-07", "to": "2026-03-09"}
    result = db.ab("users", "events", timezone=zone, by_day=True, **options)
    by_day = {day["date"]: day["that_day"]["metrics"]["m"]["control"]["mean"] for day in result.experiments[0]["days"]}
    assert by_day == {"2026-03-07": 24, "2026-03-08": 23, "2026-03-09": 24}
    assert means(result) == [71]


@pytest.fixture
def users():
    return pd.DataFrame({"user_id": [f"ab{n}" for n in range(600)], "variant": ["control", "new"] * 300})


def test_ids_that_are_spelled_in_two_ways_fail_a_check(run, users):
    events = users.assign(x=np.arange(600) % 2 * 5 + np.arange(600) % 3)[["user_id", "x"]]
    strangers = events.assign(user_id="other" + events.user_id)
    assert run(users, pd.concat([events, strangers])).experiments[0]["verdicts"]["new"]["verdict"] == "better"
    events.loc[2:200, "user_id"] = events.user_id.str.upper()
    result = run(users, events)
    assert result.experiments[0]["failed_checks"] == ["ids"]
    assert result.experiments[0]["verdicts"]["new"]["verdict"] == "unclear"
    assert "199 ids differently from the assignments, such as 'AB10' for 'ab10'" in result.warnings[0]
    assert run(users, events, accept_checks="ids").experiments[0]["verdicts"]["new"]["verdict"] == "better"


def test_many_users_in_two_groups_fail_a_check_with_sample_ids(run, users):
    torn = users[:400].assign(variant=["new", "control"] * 200)
    result = run(pd.concat([users, torn]), pd.DataFrame({"user_id": ["ab599"], "x": [1]}))
    assert result.experiments[0]["failed_checks"] == ["dropped_rows"]
    assert result.warnings[0].startswith("400 of 600 users are in two groups")
    assert set(result.warnings[0].split("'")[1:6:2]) < set(torn.user_id)


def test_a_one_sided_drop_fails_a_check_that_the_sample_ratio_passes(run, users):
    events = pd.DataFrame({"user_id": users.user_id, "x": 1, "ts": datetime(2026, 3, 2, 13)})
    users = users.assign(exposed_at=datetime(2026, 3, 2, 12))
    is_hit = (users.variant == "new") & (users.index < 50)
    lost = run(users.assign(exposed_at=users.exposed_at.mask(is_hit)), events)
    assert lost.experiments[0]["failed_checks"] == ["dropped_rows"]
    assert "control 0, new 25" in lost.warnings[0]
    late = run(users.assign(exposed_at=users.exposed_at.mask(is_hit, datetime(2026, 3, 2, 14))), events)
    assert late.experiments[0]["failed_checks"] == ["early_events"]


@pytest.mark.parametrize(
    "metric", ["quantile(x, 0.95)", "median(x) / 1000", "percentile(x, 0.95) filter (where x > 0)"]
)
def test_a_quantile_of_a_column_is_refused_with_both_meanings(run, metric):
    with pytest.raises(InputError, match=r"over all events, or the mean of each user's own.*avg\("):
        run("user_id,variant,x / 1,control,1 / 2,new,2", metrics={"m": metric})


def test_each_meaning_of_a_quantile_can_be_said(run):
    rows = "who,variant,x / 1,control,1 / 1,control,2 / 1,control,9 / 2,control,10 / 3,control,30 / 4,new,2"
    assert means(run(rows, unit="who", metrics={"m": "avg(median(x))"})) == [14, 2]
    assert means(run(rows, unit="who", metrics={"m": "median(avg(x))"})) == [10, 2]
    assert means(run(rows, unit=None, metrics={"m": "median(x)"})) == [9, 2]


@pytest.mark.parametrize(
    "condition",
    [
        "min(step) filter (where event = 'cart') < max(step) filter (where event = 'buy')",
        "max(step) filter (where event = 'buy') between 1 and 5",
        "not max(step) filter (where event = 'buy') > 5",
        "bool_and(step > 0) filter (where event = 'buy')",
        "1 * (max(step) filter (where event = 'buy') <> 0)",
    ],
)
def test_a_condition_on_a_missing_value_is_false(run, condition):
    events = "user_id,event,step / 1,cart,1 / 1,buy,2 / 2,cart,1 / 2,buy,2 / 3,cart,1"
    assert means(
        run("user_id,variant / 1,control / 2,control / 3,control / 4,control", events, metrics={"m": condition})
    ) == [0.5]


def test_several_columns_make_one_unit(cli, write):
    slots = write("slots.csv", "city,hour,variant\na|,1,control\na|,2,new\na,1,new\nb,1,control\n,1,new")
    rides = write("rides.csv", "town,hour,x\na|,1,1\na|,1,2\na|,2,10\na,1,20\nb,2,99")
    result = cli("ab", slots, rides, "--unit=city=town", "--unit=hour", "--metric=m=sum(x)", "--format=json").json
    assert [each["mean"] for each in result["experiments"][0]["metrics"]["m"].values()] == [1.5, 15]
    assert result["rows"]["assignments"]["dropped"] == {"null_id": 1}


@pytest.mark.parametrize(
    "arguments", [("ab", "x", "--where=a", "--where=b"), ("load", "t", "x", "--label=a", "--label=b")]
)
def test_no_repeated_option_is_dropped(cli, arguments):
    outcome = cli(*arguments)
    assert outcome.returncode == 2
    assert "is given 2 times" in outcome.stderr


def test_options_add_to_the_directions_and_guardrails_of_a_config_file(write):
    write("rows.csv", "variant,x\ncontrol,1\nnew,2")
    metrics = """
        a = { sql = "sum(x)", role = "guardrail", better = "lower" }
        b = "sum(x)"
        c = { sql = "sum(x)", better = "lower" }
    """
    config = write("run.toml", f'assignments = "rows.csv"\n[metrics]\n{metrics}')
    found = shoal.ab(config=config, guardrails="b", lower_is_better="b", higher_is_better="c").settings["metrics"]
    assert [(each["role"], each["better"]) for each in found.values()] == [("guardrail", "lower")] * 2 + [
        ("secondary", "higher")
    ]


@pytest.mark.parametrize("metrics", [None, {"spend": "sum(spend)"}])
def test_a_row_without_any_figure_is_missing(run, metrics):
    days = [f"{group},2026-03-0{day},100,7" for group in ("control", "new") for day in range(1, 6)]
    days[2] = "control,2026-03-03,,"
    rows = " / ".join(["variant,date,spend,clicks", *days])
    result = run(rows, unit=None, metrics=metrics)
    assert means(result, "spend") == [100, 100]
    assert result.rows["assignments"] == {"read": 10, "used": 9, "dropped": {"no_figures": 1}}
    assert means(run(rows, unit=None, metrics=metrics, blank_rows="zero"), "spend") == [80, 100]


def test_many_blank_rows_are_users_who_did_nothing_or_are_asked_about(run):
    assert means(run("user_id,variant,x / 1,control,4 / 2,control, / 3,new, / 4,new,", metrics=None), "x") == [2, 0]
    with pytest.raises(InputError, match=r"line 3.*--blank-rows zero.*--blank-rows missing"):
        run("user_id,variant,x,n / 1,control,4,1 / 2,control,, / 3,new,1,1", metrics=None)
    buyers = " / ".join(
        ["user_id,variant,x", "1,control,", *(f"{n},{('control', 'new')[n % 2]},5" for n in range(2, 10))]
    )
    assert means(run(buyers, metrics=None), "x") == [4, 5]
    said = {"m": "sum(coalesce(x, 0))", "rating": "avg(n)"}
    assert means(run("user_id,variant,x,n / 1,control,4,1 / 2,control,, / 3,new,1,1", metrics=said)) == [2, 1]


def test_a_name_matches_despite_spaces_if_only_one_column_can_be_meant(db, run, write):
    assert means(run("User Id,Test Group,Order-Value / 1,control,2 / 2,new,3", metrics={"m": "sum(order_value)"})) == [
        2,
        3,
    ]
    with pytest.raises(InputError, match="no column 'user_id'"):
        run("User Id,UserId,variant,x / 1,1,control,2")
    for day in (1, 2):
        assert db.load("t", write("t.csv", f"User Id,x\n1,{day}"), bucket_by="user_id").rows == 1


def test_experiments_are_never_pooled_by_a_guess(run):
    rows = "user_id,variant,x,experiment_id,{} / 1,control,1,7,a / 2,control,2,8,b"
    assert [each["name"] for each in run(rows.format("experiment_name")).experiments] == ["a", "b"]
    with pytest.raises(InputError, match="--experiment-column COL"):
        run(rows.format("flag_key"))


def test_blank_rows_that_may_be_users_who_did_nothing_are_asked_about(run):
    rows = pd.DataFrame({"user_id": range(2000), "variant": ["control", "new"] * 1000, "x": 5.0, "orders": 1.0})
    even, uneven = rows.index < 300, (rows.index < 600) & (rows.variant == "new")
    with pytest.raises(InputError, match="--blank-rows zero"):
        run(rows.assign(x=rows.x.mask(even), orders=rows.orders.mask(even)))
    rows.loc[1999, ["x", "orders"]] = 0  # so this file has another way to say 0
    assert run(rows.assign(x=rows.x.mask(even), orders=rows.orders.mask(even))).rows["events"]["dropped"] == {
        "no_figures": 300
    }
    with pytest.raises(InputError, match="--blank-rows zero"):
        run(rows.assign(x=rows.x.mask(uneven), orders=rows.orders.mask(uneven)))
    with pytest.raises(InputError, match="for a single input"):
        run(rows[["user_id", "variant"]], rows[["user_id", "x"]], blank_rows="missing")


def test_a_few_repeats_that_chance_cannot_explain_are_asked_about(run, users):
    events = pd.DataFrame({"user_id": np.tile(users.user_id, 2), "x": np.random.default_rng(0).random(1200)})
    with pytest.raises(InputError, match="--repeats drop"):
        run(users, pd.concat([events, events[:40], events[:5]]))


def test_an_event_that_was_sent_again_is_a_repeat(run):
    log = (
        "messageId,user_id,variant,x,timestamp,receivedAt / m1,1,control,5,2026-03-02 10:00,2026-03-02 10:01 / "
        "m1,1,control,5,2026-03-02 10:00,2026-03-02 10:09 / m2,2,new,5,2026-03-02 10:00,2026-03-02 10:01"
    )
    with pytest.raises(InputError, match="--repeats drop"):
        run(log)
    assert means(run(log, repeats="drop")) == [5, 5]


def test_repeats_are_found_across_formats(run, write):
    events = [write("events.csv", "user_id,x\n1,3.0\n2,1.50"), pd.DataFrame({"user_id": [1, 2], "x": [3.0, 2.0]})]
    assert means(run("user_id,variant / 1,control / 2,new", events, repeats="drop")) == [3, 3.5]


def test_a_unit_is_known_by_keeping_to_one_group_whatever_it_is_called(run, users):
    rows = pd.concat([users, users]).rename(columns={"user_id": "cookie"}).assign(x=range(1200))
    with pytest.raises(InputError, match="--unit cookie"):
        run(rows, unit=None)
    assert len(means(run(rows.assign(cookie=np.arange(1200) % 31).astype({"cookie": str}), unit=None))) == 2


@pytest.mark.parametrize("metric", ["quantile(x, 0.95) / 1000", "round(median(x))"])
def test_a_quantile_within_a_formula_is_never_a_mean_of_rows(run, metric):
    with pytest.raises(InputError, match="over all events"):
        run("variant,x / control,1 / new,2", unit=None, metrics={"m": metric})


def test_large_drops_fail_a_check_but_anonymous_visitors_do_not(run, users):
    events = pd.DataFrame({"user_id": users.user_id, "x": 1, "ts": datetime(2026, 3, 2, 13)})
    users = users.assign(exposed_at=datetime(2026, 3, 2, 12))
    unnamed = events.assign(user_id=events.user_id.mask(events.index < 200))
    for sources in (
        (users.assign(variant=users.variant.mask(users.index < 200)), events),
        (users, events.assign(ts=events.ts.mask(events.index < 20))),
        (users, unnamed),
    ):
        result = run(*sources)
        assert result.experiments[0]["failed_checks"] == ["dropped_rows"]
        assert result.warnings[0].endswith("--accept-check dropped_rows.")
    assert run(users, unnamed.assign(anonymous_id="a")).experiments[0]["failed_checks"] == []


def test_a_date_beside_its_own_time_needs_no_option_and_is_no_metric(run):
    users = "user_id,variant,at / 1,control,2026-03-02 12:00 / 2,new,2026-03-02 12:00"
    events = "user_id,x,dt,ts,month / 1,1,2026-03-02,2026-03-02 11:00,3 / 2,2,2026-03-02,2026-03-02 13:00,3"
    result = run(users, events, metrics=None)
    assert list(result.experiments[0]["metrics"]) == ["converted", "events", "x"]
    assert means(result, "x") == [0, 2]


def test_daily_totals_of_unequal_traffic_are_not_compared_as_sums(run):
    days = pd.DataFrame({"variant": ["control", "new"] * 7, "visitors": [900, 100] * 7, "x": [90, 10] * 7})
    with pytest.raises(InputError, match=r"ratio\(sum\(x\), sum\(visitors\)\)"):
        run(days, unit=None)
    assert means(run(days, unit=None, metrics={"m": "ratio(sum(x), sum(visitors))"})) == pytest.approx([0.1, 0.1])
    assert means(run(days, unit="none")) == [90, 10]
    assert means(run(days.assign(visitors=500), unit=None)) == [90, 10]
