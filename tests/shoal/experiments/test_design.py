"""Experiment files: groups as GrowthBook's SDK gives them, and results as from the table that it would have logged."""

import random
from datetime import date

import pandas as pd
import pyarrow as pa
import pytest
from growthbook import Experiment, GrowthBook

import shoal
from shoal import InputError

FILE = """
[layers.ranking]
salt = "läyer"
[layers.old]
namespace = "pricing"

[experiments.plain]
groups = ["A", "B", "C"]

[experiments.first]
layer = "ranking"
traffic = [[0.0, 0.25], [0.6, 0.8]]
salt = "séed 🎲"
groups = { old = 0.3333, new = 0.3333, newer = 0.3333 }
coverage = 0.9
start = 2024-03-11
end = 2024-03-14

[experiments.second]
layer = "ranking"
traffic = [0.25, 0.6]
groups = { test = 20, Control = 80 }
start = "12 March 2024"

[experiments.legacy]
layer = "old"
traffic = [0.1, 0.7]
hash_version = 1
groups = ["A", "B"]
"""
SDK = {
    "plain": {"variations": ["A", "B", "C"], "hashVersion": 2},
    "first": {
        "variations": ["old", "new", "newer"],
        "weights": [0.3333] * 3,
        "coverage": 0.9,
        "seed": "séed 🎲",
        "hashVersion": 2,
        "filters": [{"seed": "läyer", "ranges": [(0.0, 0.25), (0.6, 0.8)]}],
    },
    "second": {
        "variations": ["test", "Control"],
        "weights": [0.2, 0.8],
        "hashVersion": 2,
        "filters": [{"seed": "läyer", "ranges": [(0.25, 0.6)]}],
    },
    "legacy": {"variations": ["A", "B"], "namespace": ("pricing", 0.1, 0.7)},
}
DATES = {"first": (date(2024, 3, 11), date(2024, 3, 14)), "second": (date(2024, 3, 12), date.max)}
METRICS = {"spent": "sum(spent)", "ctr": "ratio(sum(clicks), sum(views))", "days": "count(distinct day)"}


def sdk_groups(name, ids):
    book, experiment, groups = GrowthBook(), Experiment(key=name, **SDK[name]), []
    for each in ids:
        book.set_attributes({"id": None if each is None else str(each)})
        result = book.run(experiment)
        groups.append(result.value if result.inExperiment else None)
    return groups


@pytest.mark.parametrize("is_text", [False, True])
def test_groups_are_those_of_the_growthbook_sdk(write, is_text):
    rng = random.Random(1)
    edges = [sign * (10**power + step) for power in range(19) for step in (-1, 0) for sign in (1, -1)]
    ids = [*edges, 2**63 - 1, -(2**63), None, *(rng.getrandbits(rng.randrange(1, 63)) for _ in range(4000))]
    if is_text:
        ids = ["007", None, *("".join(rng.choices("ab0 -éß用户\uffff🎲\U0010ffff", k=rng.randrange(12))) for _ in ids)]
    found = shoal.assign(write("experiments.toml", FILE), ids)
    for name in SDK:
        assert found[name].to_pylist() == sdk_groups(name, ids), name
    assert not any(first and second for first, second in zip(*found.select([1, 2]).to_pydict().values(), strict=True))


@pytest.mark.parametrize("options", [{}, {"window": "2d"}, {"cuped": "3d", "by_day": True}], ids=str)
@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize("is_stored", [False, True])
def test_results_are_those_of_a_logged_assignment_table(db, write, trial, assert_same, is_stored, is_listed, options):
    data = trial(500)
    users, events = data.users[["uid", "os"]], data.events
    if is_stored:
        db.load("events", events, bucket_by="uid", colocate_with="users", partition_by="day", buckets=2)
        db.load("users", users, colocate_with="users")
    shared = {"unit": "uid", "metrics": METRICS, **options} | ({"by": "os"} if is_listed else {})
    listed = {"users": "users" if is_stored else users} if is_listed else {}
    file = write("experiments.toml", FILE)
    result = db.ab(file, "events" if is_stored else events, experiment=["second", "first"], **shared, **listed)
    assert not any("much faster" in each for each in result.warnings)
    for found, (name, (start, end)) in zip(result.experiments, DATES.items(), strict=True):
        within = events[events.day.between(start, end)]
        logged = users.assign(day=start) if is_listed else within.groupby("uid", as_index=False).day.min()
        logged = logged.assign(grp=sdk_groups(name, logged.uid)).dropna()
        split, to = {"first": "old=1,new=1,newer=1", "second": "test=20,Control=80"}[name], min(end, date(2030, 1, 1))
        [expected] = db.ab(logged, events, control=found["control"], split=split, to=to, **shared).experiments
        assert found["control"] == {"first": "old", "second": "Control"}[name]
        assert found["srm_p"] == pytest.approx(expected["srm_p"], abs=0.01)
        assert_same(found["metrics"], expected["metrics"])
        assert_same(*([split["metrics"] for split in each["splits"]] for each in (found, expected)))
    assert result.rows["assignments"]["read"] == 2 * len(users if is_listed else events)
    assert result.rows["events"]["read"] == len(events)


def test_events_without_times_and_text_ids_from_the_command(cli, write):
    ids = [f"00{n}" for n in range(300)]
    events = write("events.csv", pd.DataFrame({"uid": ids * 2, "x": 1}).to_csv(index=False))
    file = write("experiments.toml", "\ufeff" + FILE.replace("\n", "\r\n"))
    found = cli("ab", file, events, "--unit=uid", "--experiment=plain", "--format=json").json
    assert found["experiments"][0]["users"] == pd.Series(sdk_groups("plain", ids)).value_counts().to_dict()
    assert list(found["experiments"][0]["metrics"]) == ["events", "x"]
    assert "has no times" in cli("ab", file, events, "--unit=uid").stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[0.25, 0.6]", "[0.2, 0.6]", "first and second take the same traffic"),
        ("[0.25, 0.6]", "[25, 60]", "within 0 to 1"),
        ("[0.25, 0.6]", "[0.6, 0.25]", "within 0 to 1"),
        ("[0.25, 0.6]", "[0.25, [0.3, 0.6]]", "within 0 to 1"),
        ("coverage = 0.9", "coverage = nan", r"experiment first of .*experiments\.toml, coverage must be a share"),
        ("test = 20", "test = inf", "positive"),
        ('namespace = "pricing"', 'namespace = "pricing"\nhash_version = 2', "Remove the other keys"),
        ('layer = "old"', 'layer = "odl"', "The layers are: ranking, old"),
        ("coverage", "coverge", "Did you mean coverage"),
        ("coverage = 0.9", "coverage = 90", "share above 0"),
        ('["A", "B"]', '["A", "a"]', "different groups"),
        ("test = 20", "test = 0", "positive"),
        ("2024-03-14", "2024-03-01", "end is before the start"),
        ("12 March 2024", "01/02/2024", "day or the month first"),
        ("séed 🎲", "läyer", "same salt"),
        ("hash_version = 1", "hash_version = 3", "1 or 2"),
        ("hash_version = 1", 'control = "Z"', "one of the groups"),
        ("[layers.old]", "[layers.old", "not valid TOML"),
    ],
)
def test_a_faulty_file_is_explained(write, old, new, message):
    with pytest.raises(InputError, match=message):
        shoal.assign(write("experiments.toml", FILE.replace(old, new)), [1])


def test_ids_are_never_floats(write):
    file = write("experiments.toml", FILE)
    with pytest.raises(InputError, match="integers, or of text"):
        shoal.assign(file, [1.5])
    expected = shoal.assign(file, [7, 8])
    for ids in (["7", "8"], pd.Series([7, 8], dtype="int32"), pa.chunked_array([[7], [8]])):
        assert shoal.assign(file, ids) == expected
