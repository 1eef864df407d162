import csv
import io
import itertools

import pytest

import shoal
from shoal.cli import common

GROUPS = "uid,grp\n1,A\n2,A\n3,=B\x1b[31m\n4,=B\x1b[31m\n4,=B\x1b[31m\n"
EVENTS = "uid,x\n1,1\n1,2\n3,10\n9,1\n"


@pytest.fixture
def home(cli, write, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path / "home"))
    for name, text in (("groups", GROUPS), ("events", EVENTS)):
        outcome = cli("load", name, write(f"{name}.csv", text), "--bucket-by", "uid", "--colocate-with", "users")
        assert outcome.stdout.startswith("Loaded "), outcome.stderr
    return tmp_path / "home"


def test_the_readout_has_checks_then_effects_then_drops(cli, home):
    outcome = cli("ab", "groups", "events", "--unit", "uid", "--control", "a", "--metric", "x=sum(x)")
    parts = [
        "Sample ratio: ok",
        "50.0% of these users",
        "lift",
        "+233.33%",
        "1 repeating a user",
        "1 of users who were not",
    ]
    assert [outcome.stdout.index(part) for part in parts] == sorted(outcome.stdout.index(part) for part in parts)
    assert "\x1b" not in outcome.stdout
    assert outcome.stderr == "Guessed group: grp.\n"


def test_csv_keeps_a_formula_as_text(cli, home):
    outcome = cli(
        "ab", "groups", "events", "--unit", "uid", "--control", "A", "--metric", "x=-sum(x)", "--format", "csv"
    )
    rows = list(csv.DictReader(io.StringIO(outcome.stdout)))
    assert [(row["group"][:3], row["mean"]) for row in rows] == [("A", "-1.5"), ("'=B", "-5.0")]


def test_rerunning_commands_doubles_nothing(cli, home, tmp_path):
    receipt = cli("load", "events", tmp_path / "events.csv", "--format", "json").json
    assert (receipt["duplicate"], receipt["rows"]) == (True, 4)
    for _ in range(2):
        assert cli("ab", "groups", "events", "--unit", "uid", "--control", "A", "--into", "results").returncode == 0
    with shoal.open(home, read_only=True) as db:
        assert (len(db.read("events")), len(db.read("results"))) == (4, 3 * 2)


def test_reading_commands_work_beside_a_writer_and_writing_ones_exit_3(cli, home, tmp_path):
    with shoal.open(home):
        assert cli("meta", "status", "--format", "json").json["tables"] == 2
        for sources in (("groups", "events"), ("groups", tmp_path / "events.csv")):
            assert cli("ab", *sources, "--unit", "uid", "--control", "A").returncode == 0
        outcome = cli("load", "events", tmp_path / "events.csv")
        assert (outcome.returncode, "is being written by process" in outcome.stderr) == (3, True)


def test_meta_status_checkpoint_and_log(cli, home):
    before = cli("meta", "status", "--format", "json").json
    assert (before["images"], before["checkpoint_lag_records"], before["writer"]) == ([], before["position"], None)
    edits = [entry["edit"] for entry in cli("meta", "log", "--format", "json").json]
    assert (edits[0], edits.count("CommitLoad")) == ("StartIncarnation", 2)
    assert cli("meta", "log", "--last", "1").stdout.count("CommitLoad") == 1
    assert cli("meta", "checkpoint", "--format", "json").json == {"position": before["position"]}
    after = cli("--home", home, "meta", "status", "--format", "json").json
    assert (after["images"][0]["position"], after["checkpoint_lag_records"]) == (before["position"], 0)
    assert all(cli("meta", "status", "--format", each).returncode == 0 for each in ("table", "csv"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ab", "nothing", "--group", "g"], "no file or table nothing. The tables are: main.events, main.groups"),
        (["ab", "groups", "--metric", "sum(x)"], "takes a name and a value"),
        (["ab"], "Name the assignments"),
        (["load", "t", "absent.csv"], "There is no file absent.csv"),
        (["load", "t", "absent/*.csv"], "There is no file absent/*.csv"),
        (["meta", "status", "--home", "absent"], "not a Shoal home"),
    ],
)
def test_bad_input_exits_2_with_one_line(cli, home, arguments, message):
    outcome = cli(*arguments)
    assert (outcome.returncode, outcome.stdout, outcome.stderr.count("\n")) == (2, "", 1)
    assert message in outcome.stderr


def test_damage_exits_3_and_names_the_file(cli, home):
    [segment] = (home / "meta/log").glob("*.mdb")
    segment.write_bytes(b"")
    outcome = cli("meta", "status")
    assert (outcome.returncode, segment.name in outcome.stderr) == (3, True)


def test_long_work_shows_progress(cli, home, write, monkeypatch):
    seconds = itertools.count(step=10)
    monkeypatch.setattr(common, "time", type("Clock", (), {"monotonic": lambda: next(seconds)}))
    assert "Writing rows: 1 of 1 (100%)" in cli("load", "events", write("more.csv", "uid,x\n5,5\n")).stderr
