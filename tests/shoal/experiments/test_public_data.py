"""Public A/B files, as people saved them, against results computed with pandas and SciPy."""

import json

import pytest

GLOBOX = {
    "converted": "count(*) > 0",
    "spent": "sum(spent)",
    "purchases": "count(*)",
    "spent_per_purchase": "ratio(sum(spent), count(*))",
}
KARPOV = {"paid": "count(*) > 0", "rev": "sum(rev)", "rev_per_payer": "ratio(sum(rev), count(*) > 0)"}


def close(value, tolerance=1e-9):
    return pytest.approx(value, rel=tolerance, abs=1e-300)


def assert_matches(block, expected):
    assert block["users"] == expected["users"]
    assert block["srm_p"] == close(expected["srm"]["p"], 1e-6)
    for name, metric in expected["metrics"].items():
        for group, want in metric["groups"].items():
            got = block["metrics"][name][group]
            assert (got["users"], got["mean"], got["variance"]) == (
                want["users"],
                close(want["mean"]),
                close(want["variance"]),
            )
        for group, want in metric["vs_control"].items():
            got = block["metrics"][name][group]
            assert got["p"] == close(want["welch_p"], 1e-6)
            assert (got["difference"], got["lift"]) == (close(want["diff"], 1e-8), close(want["rel_diff"], 1e-8))
            assert got["interval"] == close(want["ci95"], 1e-6)
    for name, ratio in expected.get("ratios", {}).items():
        for group, want in ratio["groups"].items():
            got = block["metrics"][name][group]
            assert (got["mean"], got["variance"] / got["users"]) == (
                close(want["ratio"]),
                close(want["variance_of_ratio"]),
            )
        for group, want in ratio["vs_control"].items():
            assert block["metrics"][name][group]["p"] == close(want["p"], 1e-6)


@pytest.fixture
def run(cli, public_data, monkeypatch):
    def run_in(folder, metrics, *arguments):
        monkeypatch.chdir(public_data / folder)
        options = [part for name, text in metrics.items() for part in ("--metric", f"{name}={text}")]
        result = cli("ab", *arguments, *options, "--format", "json").json
        return result, json.loads((public_data / folder / "expected.json").read_text())

    return run_in


@pytest.fixture
def globox(run):
    basics = ["groups.csv", "activity.csv", "--unit", "uid", "--group", "group", "--control", "A"]
    return lambda *options: run("globox", GLOBOX, *basics, *options)


def test_globox(globox):
    result, expected = globox()
    assert_matches(result["experiments"][0], expected["default"])
    assert result["guesses"] == ["assigned at: join_dt", "event time: dt"]
    assert result["rows"] == {
        "events": {"read": 2233, "used": 2233, "dropped": {}},
        "assignments": {"read": 48943, "used": 48943, "dropped": {}},
    }
    assert sum(result["experiments"][0]["users_with_events"].values()) == expected["counts"]["users_with_events"]


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("window_3_days", ["--window", "3d", "--keep-incomplete"]),
        ("window_3_days_complete", ["--window", "3d"]),
        ("device_I", ["--where", "device = 'I'"]),
    ],
)
def test_globox_variants(globox, variant, options):
    result, expected = globox(*options)
    assert_matches(result["experiments"][0], expected["variants"][variant])


def test_globox_by_device(globox):
    result, expected = globox("--by", "device")
    [experiment] = result["experiments"]
    assert_matches(experiment, expected["default"])
    assert [split["value"] for split in experiment["splits"]] == ["A", "I", None]
    for split in experiment["splits"]:
        assert_matches(split, expected["variants"][f"device_{split['value'] or 'missing'}"])


def test_hillstrom(run):
    metrics = {name: f"sum({name})" for name in ("visit", "conversion", "spend")}
    metrics["spend_per_buyer"] = "ratio(sum(spend), sum(conversion))"
    result, expected = run("hillstrom", metrics, "hillstrom.csv", "--group", "segment", "--control", "No E-Mail")
    assert_matches(result["experiments"][0], expected["default"])


@pytest.mark.parametrize("variant", ["default", "groups_only", "active_only"])
def test_karpov(run, variant):
    options = ["--assignments", "groups.csv", "--events", "checks.csv", "--unit", "id=student_id", "--control", "A"]
    options += [] if variant == "groups_only" else ["--assignments", "group_add.csv"]
    options += ["--users", "active_studs.csv"] if variant == "active_only" else []
    result, expected = run("karpov_payments", KARPOV, *options)
    expected = expected.get(variant) or expected["variants"][variant]
    assert_matches(result["experiments"][0], expected)
    assert "Sample ratio mismatch" in result["warnings"][0]
    planned, _ = run("karpov_payments", KARPOV, *options, "--split", "A=20,B=80")
    assert planned["experiments"][0]["srm_p"] == close(expected["srm_20_80"]["p"], 1e-6)
