"""Whatever is odd about a neighbour or its data, an experiment gets what it would in a file of its own."""

import numpy as np
import pandas as pd
import pytest

import shoal

START, COUNT = pd.Timestamp("2024-03-01"), 1200
METRICS = {"views": "count(log.*)", "spent": "sum(orders.amount)"}


def times(rng, count, days):
    return START + pd.to_timedelta(rng.integers(0, days * 86_400, count), "s")


@pytest.fixture
def shop():
    """Experiments a and b have users of their own, and c has those of a."""
    rng, ids = np.random.default_rng(0), np.array([f"u{at}" for at in range(2 * COUNT)])
    exposures = pd.DataFrame({"uid": [*ids, *ids[:COUNT]], "experiment": np.repeat(["a", "b", "c"], COUNT)})
    exposures = exposures.assign(variant=rng.choice(["control", "new"], 3 * COUNT), at=times(rng, 3 * COUNT, 10))
    log = pd.DataFrame({"uid": rng.choice(ids, 20_000), "ts": times(rng, 20_000, 20)})
    orders = pd.DataFrame({"uid": rng.choice(ids, 9000), "ts": times(rng, 9000, 20), "amount": rng.random(9000)})
    return {"exposures": exposures, "log": log, "orders": orders}


def run(shop, experiments, **options):
    sources = {"log": shop["log"], "orders": shop["orders"]}
    options |= {"unit": "uid", "assigned_at": "at", "metrics": METRICS, "repeats": "keep", "for_page": True}
    return shoal.ab(shop["exposures"], sources, experiments=experiments, **options)


def of_b(frame, column, change):
    is_theirs = frame.uid.str[1:].astype(int) >= COUNT
    return frame.assign(**{column: frame[column].mask(is_theirs & (frame.index % 2 == 0), change(frame[column]))})


NOON = {"start": "2024-03-02T12:00:00", "end": "2024-03-08T12:00:00"}
# Each has the input that is changed, how, the settings of a and of b, and what becomes of b.
CASES = {
    "a's source lags": ("log", lambda f: f[f.ts < "2024-03-12"], {"end": "2024-03-15"}, {}, []),
    "b's source has other ids": ("orders", lambda f: f.assign(uid="x" + f.uid), {}, {}, "failed"),
    "b's source misspells ids": (
        "orders",
        lambda f: f.assign(uid=f.uid.mask(f.index % 3 == 0, f.uid.str.upper())),
        {},
        {},
        ["ids"],
    ),
    "b's users are misspelt": (
        "exposures",
        lambda f: of_b(f, "uid", lambda c: c.str.upper()),
        {},
        {"metrics": ["views"]},
        ["ids"],
    ),
    "b lacks groups": (
        "exposures",
        lambda f: of_b(f, "variant", lambda c: None),
        {},
        {"metrics": ["views"]},
        ["dropped_rows"],
    ),
    "b's source has no times": (
        "orders",
        lambda f: f.assign(ts=pd.NaT),
        {"window": "2d"},
        {"window": "2d"},
        ["dropped_rows"],
    ),
    "a's source has dates": (
        "log",
        lambda f: f.assign(ts=f.ts.dt.date),
        {"window": "2d", **NOON},
        {"window": "2d"},
        [],
    ),
    "b has a trigger, and assignments dates": (
        "exposures",
        lambda f: f.assign(at=f["at"].dt.date),
        NOON,
        {"metrics": ["views"], "trigger": "log.*"},
        [],
    ),
    "b never ends": ("log", lambda f: f, {}, {"end": "9999-12-31", "prior_sd": "5%"}, []),
}


@pytest.mark.parametrize("case", CASES)
def test_a_neighbour_changes_nothing(shop, assert_same, case):
    changed, change, ours, theirs, fate = CASES[case]
    shop[changed] = change(shop[changed])
    experiments = {"a": {"metrics": ["views"], **ours}, "b": {"metrics": ["spent"], **theirs}}
    together = run(shop, experiments, timezone="America/Los_Angeles")
    shop["exposures"] = shop["exposures"].query("experiment == 'a'")
    [alone] = run(shop, {"a": experiments["a"]}, timezone="America/Los_Angeles").experiments
    assert_same(together.experiments[0] | {"rows": None}, alone | {"rows": None})
    assert alone["failed_checks"] == []
    assert (together.absent[0]["status"] if together.absent else together.experiments[1]["failed_checks"]) == fate


def test_an_experiment_has_ended_once_all_its_sources_reach_its_end(shop):
    shop["orders"] = shop["orders"].query("ts < '2024-03-12'")
    [own] = run(shop, {"a": {"end": "2024-03-15"}}).experiments
    assert (own["has_ended"], own["counted_to"]) == (False, "2024-03-11")


def test_charts_that_take_passes_of_their_own_are_the_same(shop, assert_same):
    options = {"unit": "uid", "assigned_at": "at", "for_page": True, "cuped": "2d", "caps": {"spent": "95%"}}
    metrics = {"spent": "sum(amount)", "n": "count(*)", "p": {"sql": "event_quantile(amount, 0.5)", "better": "higher"}}
    experiments = {name: {"primary": metric} for name, metric in zip("abc", metrics, strict=True)}
    experiments["b"]["split"], steps = ["control=1,new=1", "control=49,new=51"], []
    inputs, options["metrics"] = (shop["exposures"], shop["orders"]), metrics
    together = shoal.ab(*inputs, experiments=experiments, **options, progress=lambda step, *_: steps.append(step))
    assert "Computing effects by day" in steps
    for own in together.experiments:
        [alone] = shoal.ab(*inputs, experiments=experiments, experiment=own["name"], **options).experiments
        assert len(own["days"]) == 20
        assert_same(own | {"rows": None}, alone | {"rows": None})


def test_a_partner_is_the_analysis_that_is_named(shop):
    experiments = {"c": {}, "early": {"experiment": "c", "end": "2024-03-04"}, "a": {"interacts_with": "early"}}
    early = shop["exposures"].query("experiment == 'c' and `at` < '2024-03-05'")
    assert {each["users"] for each in run(shop, experiments).only("a").experiments[0]["interactions"]} == {len(early)}


def test_a_fault_of_a_shared_source_is_found_once(shop):
    shop["log"], steps = shop["log"].assign(uid="x" + shop["log"].uid), []
    result = run(shop, {name: {} for name in "abc"}, progress=lambda step, done, total: steps.append((step, done)))
    assert [each["status"] for each in result.absent] == ["failed"] * 3
    assert steps.count(("Computing metrics", 1)) == 1


def test_a_night_on_which_all_fail_is_recorded(shop, tmp_path):
    places = {"home": tmp_path / "home", "html": tmp_path / "pages"}
    run(shop, {"a": {}}, **places)
    run(shop, {"a": {}}, **places, group="uid")
    with shoal.open(tmp_path / "home") as db:
        assert [each.status for each in db.readouts("a")] == ["failed", "running"]
        assert "u11" not in str(db.read("shoal_readouts").to_pylist())
    assert "1 failed" in (tmp_path / "pages" / "index.html").read_text()


def test_two_programmes_keep_their_own_history_of_one_name(shop, tmp_path):
    for name, alpha in [("ours", 0.01), ("theirs", 0.1), ("ours", 0.01), ("theirs", 0.1), ("ours", 0.02)]:
        run(shop, {"a": {"alpha": alpha}}, name=name, home=tmp_path / "home")
    with shoal.open(tmp_path / "home") as db:
        db.sql("INSERT INTO shoal_readouts (experiment, run) VALUES ('by hand', 1)")
        assert [(each.programme, each.run) for each in db.readouts()] == [("ours", 3), ("theirs", 2)]
        assert db.readout("a", programme="theirs").settings["alpha"] == 0.1
        with pytest.raises(shoal.InputError, match="--programme"):
            db.readout("a")
        # Another process has the home, so the run goes on without its history.
        assert "another process" in run(shop, {"a": {}}, home=tmp_path / "home").warnings[-1]


def test_a_run_that_changes_the_analysis_replaces_nothing(shop, write, cli, tmp_path):
    for name, frame in shop.items():
        write(f"{name}.csv", frame.to_csv(index=False))
    lines = 'home = "home"', 'html = "pages"', 'into = "results"', 'history = "team"', 'unit = "uid"'
    lines += 'assignments = "exposures.csv"', 'events = "orders.csv"', 'assigned_at = "at"', 'guardrails = "n"'
    lines += 'metrics.n = { sql = "count(*)", better = "higher", margin = "50%" }', "[experiments.a]"
    command, home = (
        ("ab", "--config", write("p.toml", "\n".join(lines)), "--format=json"),
        ("--home", tmp_path / "home"),
    )

    def published():
        rows = cli("sql", "SELECT users, margin FROM results ORDER BY 1", "--format=json", *home).json
        return rows, (tmp_path / "pages" / "a.html").read_text(), cli("readout", "--format=json", *home).json

    cli(*command)
    before = published()
    trial = cli(*command, "--where=uid < 'u5'", "--margin=1%").json
    assert (trial["settings"]["metrics"]["n"]["margin"], "only shown" in trial["warnings"][-1]) == ("1%", True)
    assert published() == before
    cli(*command, "--margin=1%", "--history")
    assert [(each["database"], each["run"]) for each in published()[2]] == [("team", 2)]
    assert "(with new settings)" in cli("readout", "a", "--list", *home).stdout


def test_check_lays_a_mistake_to_the_key_that_was_written(shop, write):
    for name, frame in shop.items():
        write(f"{name}.csv", frame.to_csv(index=False))
    text = """assignments = "exposures.csv"
        unit = "uid"
        assigned_at = "at"
        events.orders = { from = "orders.csv", time = "when" }
        metrics.n = "count(*)"
        experiments.a = {}
        experiments.b = { timezone = "UTC" }"""
    findings = shoal.check(write("p.toml", text))
    assert [(each.line, each.key) for each in findings] == [(4, "events.orders.time"), (7, "experiments.b.timezone")]
    assert "top of the file" in findings[1].message
