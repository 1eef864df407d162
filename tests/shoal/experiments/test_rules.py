"""The counting rules and the questions that a run asks, one small case each."""

from datetime import date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import shoal
from shoal import InputError

GROUPS = "uid,grp\n1,A\n2,A\n3,B\n4,B\n"
EVENTS = "uid,x\n1,1\n1,2\n3,10\n"
TIMED_GROUPS = "uid,grp,at\n1,A,2024-01-02 12:00\n2,A,2024-01-02 12:00\n3,B,2024-01-02 12:00\n4,B,2024-01-02 12:00\n"
COLOCATED = {"bucket_by": "uid", "colocate_with": "users"}


@pytest.fixture
def run(write):
    def run_texts(groups=GROUPS, events=EVENTS, **options):
        sources = [
            write(f"{n}.csv", each) if isinstance(each, str) else each for n, each in enumerate((groups, events))
        ]
        return shoal.ab(
            *sources, **{"unit": "uid", "group": "grp", "control": "A", "metrics": {"m": "sum(x)"}} | options
        )

    return run_texts


def means(result, metric="m"):
    return {group: figures["mean"] for group, figures in result.experiments[0]["metrics"][metric].items()}


def test_every_row_has_one_fate(run):
    groups = (
        "uid,grp,at\n1,A,2024-01-02\n1,A,2024-01-03\n2,A,2024-01-02\n2,B,2024-01-02\n3,B,2024-01-02\n"
        ",B,2024-01-02\n4,,2024-01-02\n5,A,\n6,A,2024-01-09\n7,B,2024-01-05\n"
    )
    events = (
        "uid,x,ts\n1,1,2024-01-02\n1,2,2024-01-01\n1,4,2024-01-04\n2,8,2024-01-02\n9,16,2024-01-02\n"
        ",32,2024-01-02\n3,64,\n3,128,2024-01-08\n3,,2024-01-03\n"
    )
    result = run(groups, events, to="2024-01-05", window="2d")
    assert means(result) == {"A": 1, "B": 0}
    assert result.rows["assignments"]["dropped"] == {
        "repeated": 1, "in_two_groups": 2, "null_id": 1, "null_group": 1, "null_time": 1, "assigned_after_to": 1,
        "window_incomplete": 1,
    }  # fmt: skip
    assert result.rows["events"]["dropped"] == dict.fromkeys(
        [
            "before_assignment",
            "after_window",
            "user_left_out",
            "unassigned_user",
            "null_id",
            "null_time",
            "outside_dates",
        ],
        1,
    )


def test_ids_are_exact(run):
    groups = "uid,grp\n007,A\n7,B\n96950958935E7514,A\n9007199254740993,B\n9007199254740992,A\n"
    assert means(run(groups, "uid,x\n7,10\n96950958935E7514,3\n9007199254740993,20\n")) == {"A": 1, "B": 15}
    assert means(run(groups, pa.table({"uid": [7], "x": [10]}))) == {"A": 0, "B": 5}
    assert means(run(GROUPS, pd.DataFrame({"uid": [1.0, None], "x": [4, 5]}))) == {"A": 2, "B": 0}
    assert means(run(GROUPS, pd.DataFrame({"uid": [1, "1"], "x": [1, 3]}))) == {"A": 2, "B": 0}
    assert means(run(GROUPS, pa.table({"uid": ["1", "01"], "x": [4, 5]}))) == {"A": 2, "B": 0}


def test_zones_are_converted_and_the_moment_of_assignment_counts(run):
    events = "uid,x,ts\n1,1,2024-01-02T13:00:00+01:00\n1,2,2024-01-02T12:59:59+01:00\n3,4,2024-01-02 07:00 -0500\n"
    assert means(run(TIMED_GROUPS, events)) == {"A": 0.5, "B": 2}


def test_timestamps_that_are_all_midnight_are_dates(run):
    events = pd.DataFrame({"uid": [1, 3], "x": [2, 4], "ts": pd.to_datetime(["2024-01-02", "2024-01-01"])})
    assert means(run(TIMED_GROUPS, events)) == {"A": 1, "B": 0}


@pytest.mark.parametrize(
    ("early", "late"),
    [
        (1704196799, 1704196800),
        (1704196799999, 1704196800000),
        (20240101, 20240102),
        (45292, 45293),
        (45293.49, 45293.5),
    ],
)
def test_numbers_named_as_times_are_read_by_their_size(run, early, late):
    result = run(TIMED_GROUPS, f"uid,x,ts\n1,2,{early}\n3,4,{late}\n", event_time="ts")
    assert means(result) == {"A": 0, "B": 2}
    assert any(guess.startswith("ts: ") for guess in result.guesses)


def test_dates_held_as_text_in_frames_and_tables_are_still_times(db):
    groups = pd.DataFrame({"uid": [1, 2], "grp": ["A", "B"], "when": ["2024-01-02"] * 2})
    events = pd.DataFrame({"uid": [1, 2], "x": [1, 2], "seen": ["2024-01-01", "2024-01-02"]})
    db.load("groups", groups, **COLOCATED)
    db.load("events", events, **COLOCATED)
    for sources in ((groups, events), ("groups", "events")):
        assert means(db.ab(*sources, unit="uid", control="A"), "x") == {"A": 0, "B": 2}


def test_variance_survives_constants_and_large_offsets(run):
    rng = np.random.default_rng(1)
    values = 1e9 + rng.normal(size=4000)
    rows = pa.table(
        {"uid": range(4000), "grp": ["A", "B"] * 2000, "x": values, "same": [0.1] * 4000, "big": [2**62] * 4000}
    )
    metrics = {"m": "sum(x)", "same": "sum(same)", "big": "sum(big) * 4"}
    found = run(rows, None, metrics=metrics).experiments[0]["metrics"]
    assert found["m"]["B"]["variance"] == pytest.approx((values[1::2] - 1e9).var(ddof=1), rel=1e-7)
    assert (found["same"]["B"]["mean"], found["same"]["B"]["variance"], found["same"]["B"]["p"]) == (0.1, 0, None)
    assert found["big"]["A"]["mean"] == 2.0**64


def test_groups_match_in_any_letter_case_and_an_obvious_control_is_found(run):
    result = run("uid,grp\n1,Control\n2,control \n5,Control\n3,New\n4,New\n", control=None)
    assert means(result) == {"Control": 1, "New": 5}
    assert result.guesses == ["one group: Control, control", "control: Control"]


def test_split_values_match_in_any_letter_case(run):
    result = run("uid,grp,os\n1,A,iOS\n2,A,ios\n3,B,iOS\n4,B,web\n", by="OS")
    splits = result.experiments[0]["splits"]
    assert [(split["value"], split["users"]) for split in splits] == [
        ("iOS", {"A": 2, "B": 1}),
        ("web", {"A": 0, "B": 1}),
    ]


def test_an_odd_id_among_integers_is_pointed_out(run):
    assert "'#REF!' makes the ids text" in run(GROUPS + "#REF!,A\n").guesses[-1]
    assert run(GROUPS + "NaN,A\n").rows["assignments"]["dropped"] == {"null_id": 1}


def test_default_metrics(run):
    result = run(events="uid,x,converted,note\n1,1,True,a\n3,2,FALSE,b\n", metrics=None)
    assert {name: means(result, name)["A"] for name in result.experiments[0]["metrics"]} == dict.fromkeys(
        ["converted", "events", "x", "converted_sum"], 0.5
    )


def test_users_narrow_and_split(run, write):
    users = write("users.csv", "id,country,age\n1,FR,30\n2,DE,40\n3,FR,50\n4,FR,10\n9,FR,30\n")
    result = run(users=users, by="country", where="age > 18 and grp <> 'C'")
    assert [(split["value"], split["users"]) for split in result.experiments[0]["splits"]] == [
        ("DE", {"A": 1, "B": 0}),
        ("FR", {"A": 1, "B": 1}),
    ]
    assert result.rows["users"] == {"read": 5, "used": 3, "dropped": {"unassigned_user": 1, "where": 1}}


@pytest.mark.parametrize("events", ["uid,x\n", "uid,x,ts\n", ""])
def test_an_empty_event_file_gives_zeros_and_says_so(run, events):
    result = run(TIMED_GROUPS, events, window="1d")
    assert means(result) == {"A": 0, "B": 0}
    assert "no events" in result.warnings[-1]


def test_a_bad_column_that_is_not_used_does_no_harm(run):
    assert means(run(events="uid,x,other\n1,1,5\n1,2,6\n3,10,oops\n")) == {"A": 1.5, "B": 5}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"events": "uid,x\nu1,1\nu3,1\n"}, r"No id in .*'u\d'.* has '\d'"),
        ({"events": "uid,x\n1.2E+15,1\n3,1\n"}, r"line 2, column uid: '1.2E\+15' is an id saved as a float"),
        ({"events": "uid,x\n1,1\n3,inf\n"}, "line 3, column x: 'inf' is not a finite number"),
        ({"events": "uid,x\n1,one\n"}, "line 2, column x: 'one' is not a number"),
        ({"events": "user,x\n1,1\n"}, "--unit uid=EVENT_COL"),
        ({"events": "uid,x,ts\n1,1,2024-01-01\n"}, "--assigned-at none"),
        ({"groups": TIMED_GROUPS}, "--event-time none"),
        (
            {"groups": TIMED_GROUPS, "events": "uid,x,a,b\n1,1,2024-01-01,2024-01-01\n"},
            "several date or time columns: a, b",
        ),
        ({"groups": TIMED_GROUPS, "events": "uid,x,ts\n1,1,01/02/2024\n"}, "line 2, column ts.*--date-order"),
        ({"groups": TIMED_GROUPS, "events": "uid,x,ts\n1,1,2024-01-03\n", "window": "12h"}, "whole number of days"),
        ({"groups": TIMED_GROUPS, "events": "uid,x,ts\n1,1,2024-01-03\n", "window": "9d"}, "--keep-incomplete"),
        ({"groups": "uid,grp,join_date\n1,A,45000\n", "events": "uid,x,date\n1,1,44000\n"}, "named like times"),
        ({"groups": "uid,grp\n"}, "has no rows"),
        ({"control": None}, "--control VALUE. The groups are: A, B"),
        ({"control": "Z"}, "no group 'Z'"),
        ({"unit": None}, "--unit"),
        ({"split": "A=50,C=50"}, "no share for B"),
        ({"split": "A=half"}, "--split gives"),
        ({"window": "soon"}, "--window is a length"),
        ({"window": "7d"}, "--window needs times"),
        ({"to": "01/02/2024"}, "day or the month first"),
        ({"experiment": "e"}, "--experiment-column"),
        ({"experiment": "C", "experiment_column": "grp"}, "no experiment 'C'.*A, B"),
        ({"name": "mine", "experiment_column": "grp"}, "column grp names the experiments"),
        ({"into": "results"}, "needs a home"),
        ({"metrics": {"m": "sum(y)"}}, "no column 'y'.*uid, x"),
        ({"metrics": {"m": "x"}}, r"Try sum\(x\)"),
        ({"metrics": {"m": "sum(x"}}, "not valid SQL"),
        ({"metrics": {"m": "sum(max(x))"}}, "inside another"),
        ({"metrics": {"m": "1 + ratio(sum(x), count(*))"}}, "outermost"),
        ({"metrics": {"m": "sum(x); select 1"}}, "one SQL expression"),
        ({"metrics": {"m": "sum((select 1 from read_csv('0.csv')))"}}, "not supported"),
        ({"metrics": {"m": "sum(length(getenv('HOME')))"}}, "no function getenv"),
        ({"metrics": {"m": "sum(rand())"}}, "not supported"),
        ({"metrics": {"m": "sum(x" + " + 1" * 5000 + ")"}}, "nested too deeply"),
        ({"metrics": {"m": "sum(x) * 1e308 * 1e308"}}, "infinity"),
    ],
)
def test_what_is_unclear_or_wrong_is_said(run, arguments, message):
    with pytest.raises(InputError, match=message):
        run(**arguments)


def test_names_stay_text_in_sql(run):
    events = pa.table({"uid": [1, 3], 'a"; DROP `x': [2, 4], "my col": [1, 1]})
    assert means(run(events=events, metrics=None), 'a"; DROP `x') == {"A": 1, "B": 2}
    assert means(run(events=events, metrics={"m": 'sum(`a"; DROP ``x` * "my col")'})) == {"A": 1, "B": 2}


def test_nan_in_a_table_is_an_error(db, write):
    db.load("groups", write("g.csv", GROUPS), **COLOCATED)
    db.load("events", pa.table({"uid": [1], "x": [float("nan")]}), **COLOCATED)
    with pytest.raises(InputError, match="NaN or an infinity in x"):
        db.ab("groups", "events", unit="uid", control="A", metrics={"m": "max(x)"})


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"bucket_by": "uid"},
        {"bucket_by": "x", "colocate_with": "users"},
        {"bucket_by": "uid", "colocate_with": "others"},
    ],
)
def test_tables_that_are_not_colocated_give_the_same_answer_and_advice(db, write, layout):
    db.load("groups", write("g.csv", GROUPS), **COLOCATED)
    db.load("events", write("e.csv", EVENTS), **layout)
    result = db.ab("groups", "events", unit="uid", control="A", metrics={"m": "sum(x)"})
    assert means(result) == {"A": 1.5, "B": 5}
    assert "--bucket-by uid --colocate-with" in result.warnings[0]
    assert db.tables() == ["main.events", "main.groups"]
    assert {path.name for path in db.catalog.paths.root.iterdir()} == {"cache", "data", "meta", "reserve"}
    assert list(db.catalog.paths.cache.iterdir()) == []


def test_partitions_outside_the_dates_are_not_read(db, write):
    db.load("groups", write("g.csv", TIMED_GROUPS), **COLOCATED)
    events = pa.table({"uid": [1, 1, 3], "x": [1, 2, 4], "ts": [datetime(2024, 1, day, 13) for day in (2, 3, 4)]})
    db.load("events", events, partition_by="ts", **COLOCATED)
    snapshot = db.catalog.snapshot()
    db.catalog.file_path(snapshot.rowsets(snapshot.table("events"))[0]).unlink()
    result = db.ab("groups", "events", unit="uid", control="A", metrics={"m": "sum(x)"}, from_="2024-01-03")
    assert (means(result), result.rows["events"]["dropped"]) == ({"A": 1, "B": 2}, {"outside_dates": 1})


def test_into_replaces_only_the_same_experiments_and_dates_in_one_commit(db):
    groups = pa.table(
        {"uid": [1, 2] * 2, "grp": ["A", "B"] * 2, "exp": ["e", "e", "f", "f"], "at": [date(2024, 1, 1)] * 4}
    )

    def store(x, **options):
        events = pa.table({"uid": [2], "x": [x], "ts": [date(2024, 1, 2)]})
        db.ab(groups, events, unit="uid", control="A", metrics={"m": "sum(x)"}, into="results", **options)

    store(1)
    store(2, to="2024-01-05")
    before = db.catalog.snapshot().position
    store(3, experiment="f")
    assert db.catalog.snapshot().position == before + 1
    rows = [
        (r["experiment"], str(r["date_to"]), r["mean"]) for r in db.read("results").to_pylist() if not r["is_control"]
    ]
    assert sorted(rows) == [("e", "2024-01-05", 2), ("e", "None", 1), ("f", "2024-01-05", 2), ("f", "None", 3)]
    db.load("mine", groups)
    with pytest.raises(InputError, match="does not hold A/B results"):
        db.ab(groups, unit="uid", control="A", into="mine")
