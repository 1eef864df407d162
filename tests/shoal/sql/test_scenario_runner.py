"""The runner fails a scenario whose claims are false, and says where."""

import pytest

from shoal import Database
from tests.shoal.sql.scenario_format import ScenarioError
from tests.shoal.sql.scenario_runner import run_scenario

FALSE_CLAIMS = [
    "SELECT 1;  -> 2",
    "SELECT 1;  -> '1'",
    "SELECT '';  -> NULL",
    "SELECT 'NULL';  -> NULL",
    "SELECT 1, 2;  -> 1",
    "SELECT 1;",
    "SELECT 1;\n(no rows)",
    "SELECT 1;\n| 1 |\n| 1 |",
    "SELECT 1 AS a;\n| b |\n|---|\n| 1 |",
    "SELECT 1 AS a, 2 AS b;\n| a |\n|---|\n| 1 |",
    "SELECT 1 UNION SELECT 2 ORDER BY 1;\n| 2 |\n| 1 |",
    "SELECT nothing;  -> 1",
    "SELECT 1;\nerror: nothing",
    "SELECT nothing;\nerror: other words",
    "SELECT nothing;\nerror LabelError: nothing",
    "SELECT nothing;\nerror: nothing\npoints at: SELECT",
    "SELECT 1;  -> 1\ntypes: string",
    "SELECT 1;  -> 1\nplan has: SCAN",
    "SELECT 1;  -> 1\nplan lacks: RESULT",
    "SELECT 1;  -> 1\nplan has 2 times: RESULT",
    "EXPLAIN SELECT 1;\nhas: SCAN",
    "EXPLAIN SELECT 1;\nlacks: RESULT",
    "CREATE DATABASE d;\ncommits: 0",
]


@pytest.fixture
def run(write, tmp_path):
    def run_text(text, **options):
        path = write("a.scenario", text)
        run_scenario(path, tmp_path / "home", **options)
        return path.read_text()

    return run_text


def test_every_false_claim_is_reported(run):
    with pytest.raises(ScenarioError) as caught:
        run("\n".join(FALSE_CLAIMS))
    assert str(caught.value).count("\nexpected:\n") == len(FALSE_CLAIMS)


def test_a_failure_shows_the_place_the_statement_and_both_outputs(run, tmp_path):
    with pytest.raises(ScenarioError) as caught:
        run("# A comment.\nSELECT 'a|b';  -> 'a'")
    assert str(caught.value).splitlines() == [
        f"{tmp_path / 'a.scenario'}:2:",
        "    SELECT 'a|b';",
        "expected:",
        "    | 'a' |",
        "actual:",
        "    | 'a|b' |",
    ]


@pytest.mark.parametrize(
    "text",
    ["SELECT 1", "SYNC;\neror: a typo\nSYNC;", ".reopn", "| 1 |", "SELECT 1;\n| 1 |\n| 1 | 2 |", "DROP TABLE t;"],
)
def test_a_malformed_scenario_or_a_failed_statement_is_reported(run, text):
    with pytest.raises(ScenarioError, match=r"a\.scenario:\d"):
        run(text)


def test_an_answer_that_depends_on_the_rules_fails_even_when_rewriting(run):
    with pytest.raises(ScenarioError, match="with the rules off"):
        run("SELECT @@disable_rules;  -> ''", rewrite=True)


@pytest.mark.parametrize("command", ["maintain", "checkpoint"])
def test_a_command_reaches_the_database(run, monkeypatch, command):
    calls = []
    monkeypatch.setattr(Database, command, lambda db: calls.append(command))
    run(f".{command}")
    assert calls == [command]


def test_rewriting_corrects_tables_and_keeps_the_rest(run):
    before = "# Kept.\nSELECT 1;  -> 2\nSELECT 'x' AS a;\nplan lacks: SCAN\n\nSELECT 3;\n| 4 |\n| 5 |\n"
    after = (
        "# Kept.\nSELECT 1;  -> 1\nSELECT 'x' AS a;\n| a   |\n|-----|\n| 'x' |\nplan lacks: SCAN\n\nSELECT 3;\n| 3 |\n"
    )
    assert run(before, rewrite=True) == after
