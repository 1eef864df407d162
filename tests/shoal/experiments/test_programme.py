"""A programme gives each experiment what a run of its own would, and what pandas does."""

import json
import re
from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import pytest

import shoal
from shoal import InputError

START = pd.Timestamp("2024-03-01")
SHARED = """
assignments = "exposures.csv"
unit = "uid"
group = "variant"
assigned_at = "at"

[events.log]
from = "log.csv"
time = "ts"

[events.orders]
from = "orders.csv"
unit = "customer"
time = "paid_at"

[metrics]
revenue = { sql = "sum(amount)", cap = "99%", better = "higher", description = "Money" }
views = "count(log.*) filter (where kind = 'view')"
rate = "ratio(count(orders.*), count(log.*))"
p90 = { sql = "event_quantile(ms, 0.9)", better = "lower" }
errors = { sql = "count(log.*) filter (where kind = 'error')", role = "guardrail", better = "lower", margin = "50%" }
"""
EXPERIMENTS = """
[experiments.cart]
hypothesis = "Fewer steps sell more."
control = "old"
start = 2024-03-03
end = 2024-03-12
trigger = "kind = 'cart'"
primary = "revenue"
alpha = "10%"

[experiments.feed]
control = "B"
split = { A = 1, B = 1, C = 2 }
primary = "views"
metrics = ["rate"]
guardrails = "revenue"
margins = { revenue = "30%" }
one_sided = true

[experiments.menu]
start = 2024-03-05T12:00:00
trigger = "orders.*"
by = "os"
window = "3d"
cuped = "2d"
sequential = false
"""
METRICS = {
    "revenue": {"sql": "sum(amount)", "cap": "99%", "better": "higher"},
    "views": "count(log.*) filter (where kind = 'view')",
    "rate": "ratio(count(orders.*), count(log.*))",
    "p90": {"sql": "event_quantile(ms, 0.9)", "better": "lower"},
    "errors": {"sql": "count(log.*) filter (where kind = 'error')", "better": "lower", "margin": "50%"},
}
ALONE = {
    "cart": {"control": "old", "start": "2024-03-03", "end": "2024-03-12", "trigger": "kind = 'cart'"}
    | {"primary": "revenue", "alpha": 0.1},
    "feed": {"control": "B", "split": "A=1,B=1,C=2", "primary": "views", "one_sided": True}
    | {"guardrails": ["errors", "revenue"], "margins": {"revenue": "30%"}},
    "menu": {"start": "2024-03-05T12:00:00", "trigger": "orders.*", "by": "os", "window": "3d", "cuped": "2d"}
    | {"sequential": False},
}
JUDGED = ("users", "srm_p", "metrics", "verdicts", "failed_checks", "outlook", "has_ended", "caps", "trigger", "splits")


def times(rng, count, days):
    return START + pd.to_timedelta(rng.integers(0, days * 86_400, count), "s")


@pytest.fixture
def shop(write):
    rng, count = np.random.default_rng(1), 1500
    arms = {"cart": ["old", "new"], "feed": ["A", "B", "C", "C"], "menu": ["control", "wide"]}
    exposures = pd.concat(
        pd.DataFrame({"uid": range(count), "experiment": name, "variant": rng.choice(groups, count)})
        for name, groups in arms.items()
    )
    exposures = pd.concat([exposures, exposures.sample(frac=0.5, random_state=1)])  # Some are exposed again.
    exposures = exposures.assign(at=times(rng, len(exposures), 14), os=np.where(exposures.uid % 3, "ios", "web"))
    log = pd.DataFrame({"uid": rng.integers(0, count, 30_000), "ts": times(rng, 30_000, 16)})
    log = log.assign(kind=rng.choice(["view", "view", "cart", "error"], len(log)), ms=rng.integers(1, 900, len(log)))
    orders = pd.DataFrame({"customer": rng.integers(0, count, 5000), "paid_at": times(rng, 5000, 16)})
    orders["amount"] = rng.exponential(20, len(orders)).round(2)
    frames = {"exposures": exposures, "log": log, "orders": orders}
    for name, frame in frames.items():
        write(f"{name}.csv", frame.to_csv(index=False))
    return frames


def by_name(result):
    return {each["name"]: each for each in result.experiments}


def load(db, folder):
    for name, key in (("exposures", "uid"), ("log", "uid"), ("orders", "customer")):
        db.load(name, folder / f"{name}.csv", bucket_by=key, colocate_with="users")
    return SHARED.replace(".csv", "")


@pytest.mark.parametrize("is_stored", [False, True])
def test_each_experiment_gets_what_a_run_of_its_own_gives(shop, write, db, tmp_path, assert_same, is_stored):
    shared = load(db, tmp_path) if is_stored else SHARED
    together = by_name(db.ab(config=write("p.toml", shared + EXPERIMENTS)))
    assert list(together) == list(ALONE)
    for name, options in ALONE.items():
        [alone] = shoal.ab(
            shop["exposures"],
            {"log": shop["log"], "orders": shop["orders"]},
            unit="uid",
            event_unit={"orders": "customer"},
            assigned_at="at",
            experiment=name,
            metrics={metric: METRICS[metric] for metric in together[name]["metrics"]},
            **{"sequential": True, "guardrails": "errors"} | options,
        ).experiments
        assert_same(*({key: each.get(key) for key in JUDGED} for each in (together[name], alone)))
    assert list(together["feed"]["metrics"]) == ["views", "errors", "revenue", "rate"]
    assert together["cart"]["settings"]["hypothesis"] == "Fewer steps sell more."


def test_dates_and_a_trigger_agree_with_pandas(shop, write):
    own = shop["exposures"].query("experiment == 'cart' and '2024-03-03' <= `at` < '2024-03-13'").sort_values("at")
    log = shop["log"].merge(own.drop_duplicates("uid")).query("`at` <= ts < '2024-03-13'")
    log = log.join(log.query("kind == 'cart'").groupby("uid").ts.min().rename("began"), "uid", "inner")
    views = log.assign(n=(log.kind == "view") & (log.ts >= log.began)).groupby(["variant", "uid"]).n.sum()
    result = shoal.ab(config=write("p.toml", SHARED + EXPERIMENTS), by_day=True)
    cart = by_name(result)["cart"]
    for group in ("old", "new"):
        figures = cart["metrics"]["views"][group]
        assert (figures["users"], figures["mean"]) == (len(views[group]), pytest.approx(views[group].mean()))
    assert [day["date"] for day in cart["days"]] == [f"2024-03-{day:02}" for day in range(3, 13)]
    assert cart["has_ended"]
    assert not by_name(result)["feed"]["has_ended"]


@pytest.mark.parametrize(
    "forms", [["kind = '{0}' and ms > {1}"], ["amount > {1} / 20"], ["kind = '{0}'", "ms < {1}", None]]
)
def test_many_triggers_at_once_find_what_each_does_alone(shop, forms):
    triggers = [
        form and form.format(*each)
        for form in forms
        for each in zip(["view", "cart", "error", "cart"], [100, 300, 500, 700], strict=True)
    ]
    menu = shop["exposures"].query("experiment == 'menu'")
    exposures = pd.concat(
        menu[menu.uid % len(triggers) != at].assign(experiment=f"e{at}") for at in range(len(triggers))
    )
    sources = {
        "log": shop["log"].assign(ms=shop["log"].ms.where(shop["log"].uid % 7 > 0).astype("Int64")),
        "orders": shop["orders"],
    }
    options = {
        "unit": "uid",
        "event_unit": {"orders": "customer"},
        "assigned_at": "at",
        "metrics": {"n": "count(log.*)"},
    }
    experiments = {f"e{at}": {"trigger": each} if each else {} for at, each in enumerate(triggers)}
    together = shoal.ab(exposures, sources, experiments=experiments, **options).experiments
    for (name, own), ours in zip(experiments.items(), together, strict=True):
        [alone] = shoal.ab(exposures, sources, experiment=name, **own, **options).experiments
        assert (ours["users"], ours["metrics"]["n"]["wide"]["mean"]) == (
            alone["users"],
            pytest.approx(alone["metrics"]["n"]["wide"]["mean"]),
        )


def test_experiments_that_differ_only_in_their_settings_share_one_pass(shop, write):
    steps = []
    config = write("p.toml", SHARED + EXPERIMENTS.partition('by = "os"')[0])
    shoal.ab(config=config, progress=lambda step, done, total: steps.append((step, done)))
    assert steps.count(("Computing metrics", 1)) == 1
    assert sum(step.startswith("Reading") and done == 1 for step, done in steps) == 3


@pytest.mark.parametrize(
    ("addition", "reason"),
    [
        (
            '[experiments.bad]\nexperiment = "menu"\nwindw = 3',
            r"line \d+, experiments.bad.windw: .* Did you mean window",
        ),
        ('[experiments.bad]\nexperiment = "menu"\ncontrol = "nobody"', "no group 'nobody'"),
        ('[experiments.bad]\nexperiment = "feed"', "Say which group"),
        ('[experiments.bad]\nexperiment = "menu"\ntrigger = "kind = \'never\'"', "meets its trigger"),
        ('[experiments.bad]\nexperiment = "menu"\ntrigger = "knd = 1"', "bad.trigger: .*no source has a column 'knd'"),
        ('[experiments.bad]\nexperiment = "menu"\nby = "country"', "bad.by: There is no column 'country'"),
        ('[experiments.bad]\nassignments = "gone.csv"', "bad.assignments: .*gone.csv"),
        ('[experiments.bad]\nexperiment = "menu"\nend = 2024-01-01', "Nobody is assigned within its dates"),
        ("[experiments.bad]", "no experiment 'bad' in the assignments"),
        ('[experiments]\nbad = "x"', "An experiment is a table"),
    ],
)
def test_one_bad_experiment_fails_alone(shop, write, cli, addition, reason):
    others = SHARED + "[experiments.menu]\n" + EXPERIMENTS.partition("[experiments.feed]")[0]
    good = shoal.ab(config=write("p.toml", others))
    outcome = cli("ab", "--config", write("p.toml", others + addition), "--format=json")
    result = json.loads(outcome.stdout)
    assert outcome.returncode == 2
    assert [each["metrics"] for each in result["experiments"]] == [each["metrics"] for each in good.experiments]
    [absence] = result["absent"]
    assert (absence["name"], absence["status"]) == ("bad", "failed")
    assert re.search(reason, absence["reason"])


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("event_quantile(ms,", "event_quantile(millis,", "metrics.p90: .*'millis'"),
        ('better = "lower" }\nerrors', 'beter = "lower" }\nerrors', "metrics.p90.beter: "),
        ("event_quantile(ms,", "event_quantile(kind,", "kind"),  # This shows only once the file is read.
        ("event_quantile(ms, 0.9)", "event_quantile(ms, 9)", "between 0 and 1"),
    ],
)
def test_a_bad_metric_fails_only_those_that_use_it(shop, write, old, new, reason):
    result = shoal.ab(config=write("p.toml", SHARED.replace(old, new) + EXPERIMENTS))
    assert list(by_name(result)) == ["feed"]
    assert [bool(re.search(reason, each["reason"])) for each in result.absent] == [True, True]


def test_a_missing_source_fails_only_those_that_need_it(shop, write, tmp_path):
    (tmp_path / "orders.csv").unlink()
    light = '[experiments.light]\nexperiment = "menu"\nmetrics = ["views"]'
    result = shoal.ab(config=write("p.toml", SHARED + EXPERIMENTS + light))
    assert list(by_name(result)) == ["light"]
    assert all("events.orders: " in each["reason"] for each in result.absent)
    [absence] = shoal.ab(config=write("p.toml", SHARED.replace('unit = "uid"', 'unit = "user"') + light)).absent
    assert re.search(r"line 3, unit: .*'user'", absence["reason"])


def test_experiments_that_have_no_users_yet_are_waiting(shop, write, cli):
    config = SHARED + "[experiments.next]\nstart = 2024-04-01\n[experiments.far]\nstart = 2999-01-01\n"
    config += '[experiments.menu]\nwindow = "60d"'
    result = cli("ab", "--config", write("p.toml", config), "--format=json").json
    assert [each["status"] for each in result["absent"]] == ["waiting"] * 3


def test_assignments_without_an_experiment_column_are_only_one_experiment(shop, write):
    write(
        "exposures.csv", shop["exposures"].query("experiment == 'menu'").drop(columns="experiment").to_csv(index=False)
    )
    [only] = shoal.ab(config=write("p.toml", SHARED + "[experiments.wide]")).experiments
    assert (only["name"], sum(only["users"].values())) == ("wide", 1500)
    absent = shoal.ab(config=write("p.toml", SHARED + "[experiments.wide]\n[experiments.other]")).absent
    assert ["names the experiment: experiment_column" in each["reason"] for each in absent] == [True, True]


def test_the_command_line_wins_over_each_experiment(shop, write, cli):
    config = write("p.toml", SHARED + EXPERIMENTS)
    options = "--experiment=cart", "--trigger=none", "--alpha=1%", "--metric=n=count(orders.*)", "--format=json"
    [cart] = cli("ab", "--config", config, *options).json["experiments"]
    assert (cart["settings"]["trigger"], cart["settings"]["alpha"], "n" in cart["metrics"]) == (None, 0.01, True)
    assert "Decision: " in cli("ab", "--config", config, "--experiment=cart").stdout


def test_check_finds_every_mistake_with_its_line_and_key(shop, write, cli):
    assert cli("check", write("p.toml", SHARED + EXPERIMENTS)).returncode == 0
    changes = {
        "sum(amount)": "sum(amont)",
        'margin = "50%"': "margin = 0.5",
        "end = 2024-03-12": 'end = "March"',
        'alpha = "10%"': 'Alpha = "ten"',
        'metrics = ["rate"]': 'metrics = [\n  "rate",\n  "rat",\n]',
        "sequential = false": "sequential = 0",
    }
    text = SHARED + EXPERIMENTS
    for count, (old, new) in enumerate(changes.items()):
        broken = text.replace(old, new)
        outcome = cli("check", write("p.toml", broken), "--format=json")
        [finding] = json.loads(outcome.stdout)
        assert outcome.returncode == 2
        assert new.split("\n")[0] in broken.split("\n")[finding["line"] - 1], count
    for old, new in changes.items():
        text = text.replace(old, new)
    keys = [each["key"] for each in json.loads(cli("check", write("p.toml", text), "--format=json").stdout)]
    assert keys == [
        "metrics.revenue",
        "metrics.errors.margin",
        "experiments.cart.end",
        "experiments.cart.Alpha",
        "experiments.feed.metrics",
        "experiments.menu.sequential",
    ]


def test_check_takes_the_older_files_and_can_do_without_inputs(shop, write, cli, tmp_path):
    plain = write("c.toml", SHARED.replace("sum(amount)", "sum(amont)"))
    assert re.search(r"c.toml:17: metrics.revenue: .*amont", cli("check", plain).stdout)
    design = write("d.toml", "[experiments.a]\ngroups = ['x', 'y']\ncoverage = 2")
    assert "d.toml:3: experiments.a.coverage: " in cli("check", design).stdout
    assert "p.toml:2: asignments: " in cli("check", write("p.toml", SHARED.replace("assignments", "asignments"))).stdout
    (tmp_path / "log.csv").unlink()
    assert cli("check", write("p.toml", SHARED + EXPERIMENTS)).returncode == 2
    assert cli("check", tmp_path / "p.toml", "--no-inputs").returncode == 0


def ramp(seed, switched_at, is_dated=False):
    rng = np.random.default_rng(seed)
    users = pd.DataFrame({"uid": range(6000), "at": times(rng, 6000, 10)})
    users["variant"] = np.where(rng.random(6000) < np.where(users["at"] < switched_at, 0.1, 0.5), "new", "control")
    events = users.assign(ts=users["at"], x=rng.normal(10 + users["at"].dt.day, 1))[["uid", "ts", "x"]]
    return users.assign(at=users["at"].dt.date) if is_dated else users, events


@pytest.mark.parametrize("is_dated", [False, True])
def test_phases_hold_the_split_to_their_dates(is_dated):
    phases = [{"name": "canary", "start": "2024-03-01", "split": "control=90,new=10"}]
    phases += [{"start": date(2024, 3, 5), "split": {"control": 50, "new": 50}}]
    options = {"unit": "uid", "assigned_at": "at", "metrics": {"x": "sum(x)"}, "phases": phases}
    users, events = ramp(0, "2024-03-05 15:00", is_dated)
    result = shoal.ab(users, events, **options)
    [experiment] = result.experiments
    assert (experiment["failed_checks"], result.warnings) == ([], [])
    assert (
        abs(experiment["metrics"]["x"]["new"]["difference"])
        < 0.1
        < experiment["metrics"]["x"]["new"]["unadjusted_difference"]
    )
    early = users[pd.to_datetime(users["at"]) < "2024-03-05"].variant.value_counts().to_dict()
    assert [(each["name"], each["users"] == early) for each in experiment["phases"]] == [
        ("canary", True),
        ("phase 2", False),
    ]
    assert shoal.ab(*ramp(0, "2024-03-08", is_dated), **options).experiments[0]["failed_checks"] == ["sample_ratio"]


def test_groups_may_follow_from_ids_with_a_ramp_of_coverage(shop, write):
    config = write(
        "p.toml",
        """
        events = "log.csv"
        unit = "uid"
        metrics = { views = "count(*)" }
        [layers.top]
        [experiments.one]
        groups = ["a", "b"]
        layer = "top"
        traffic = [0, 0.5]
        primary = "views"
        phases = [{ start = 2024-03-02, coverage = 0.2 }, { start = 2024-03-09, coverage = 1 }]
        [experiments.two]
        groups = { control = 70, new = 30 }
        interacts_with = "one"
        """,
    )
    one, two = shoal.ab(config=config).experiments
    log = shop["log"].join(shoal.assign(config, shop["log"].uid).to_pandas())
    narrow = write(
        "d.toml", "[layers.top]\n[experiments.one]\ngroups=['a','b']\nlayer='top'\ntraffic=[0,0.5]\ncoverage=0.2"
    )
    is_early = shoal.assign(narrow, log.uid)["one"].is_valid().to_numpy()
    counted = log[log.ts >= np.where(is_early, pd.Timestamp("2024-03-02"), pd.Timestamp("2024-03-09"))]
    for experiment, rows in ((one, counted), (two, log)):
        views = rows.groupby([experiment["name"], "uid"], observed=True).size()
        for group, figures in experiment["metrics"]["views"].items():
            assert (figures["users"], figures["mean"]) == (len(views[group]), pytest.approx(views[group].mean()))
    assert [each["experiment"] for each in two["interactions"]] == ["one"]
    with pytest.raises(InputError, match="Give it as --config"):
        shoal.ab(config, shop["log"], unit="uid")


def test_a_past_readout_is_shown_again_as_it_was(shop, write, cli, tmp_path):
    with shoal.open(tmp_path / "home") as db:
        text = 'home = "home"\nhtml = "pages"' + load(db, tmp_path) + EXPERIMENTS
        position = db.catalog.snapshot().position
    first = shoal.ab(config=write("p.toml", text))
    page, between = first.only("cart").to_html(), datetime.now(UTC)
    shoal.ab(config=tmp_path / "p.toml")  # Nothing has changed, so nothing is added.
    with shoal.open(tmp_path / "home") as db:
        assert [(each.experiment, each.run, each.position) for each in db.readouts()] == [
            (n, 1, position) for n in ALONE
        ]
        db.sql("DELETE FROM orders WHERE amount > 50")
    shoal.ab(config=write("p.toml", text.replace("sum(amount)", "max(amount)").replace('by = "os"', "by = 1")))
    with shoal.open(tmp_path / "home", read_only=True) as db:
        assert db.readout("cart", run=1).to_dict() == first.only("cart").to_dict()
        assert db.readout("cart", at=between).to_html() == page
        assert db.readout("cart").settings["metrics"]["revenue"]["sql"] == "max(amount)"
        assert [each.status for each in db.readouts("menu")] == ["failed", "running"]
        with pytest.raises(shoal.NotFoundError, match="numbered 1 to 2"):
            db.readout("cart", run=3)
    home = "--home", tmp_path / "home"
    assert cli("readout", "cart", "--run=1", "--html", tmp_path / "old.html", *home).returncode == 0
    assert (tmp_path / "old.html").read_text() == page
    assert [each["run"] for each in cli("readout", "feed", "--list", "--format=json", *home).json] == [2, 1]
    assert "failed" in (tmp_path / "pages" / "menu.html").read_text()
    shoal.ab(config=write("p.toml", text), experiment="cart")  # The index keeps the others.
    assert re.findall(r'href="(\w+).html"', (tmp_path / "pages" / "index.html").read_text())[0] == "menu"


def test_a_history_has_no_ids_and_stays_with_its_readers(shop, write, db):
    torn = shop["exposures"].assign(uid="person-" + shop["exposures"].uid.astype(str))
    db.load("a.exposures", pd.concat([torn, torn[::3].assign(variant="control")]))
    db.load("b.log", shop["log"].assign(uid="person-" + shop["log"].uid.astype(str)))
    options = {"unit": "uid", "assigned_at": "at", "metrics": {"n": "count(*)"}, "experiments": {"menu": {}}}
    assert "person-" in str(db.ab("a.exposures", "b.log", **options, history=False).warnings)
    with pytest.raises(InputError, match="The tables are in a and b"):
        db.ab("a.exposures", "b.log", **options)
    db.ab("a.exposures", "b.log", **options, history="b")
    stored = str(db.read("b.shoal_readouts").to_pylist())
    assert ("in two groups" in stored, "person-" in stored) == (True, False)


def test_names_of_experiments_cannot_leave_the_folder_or_share_a_file(shop, tmp_path):
    names = ["../up", "index", "Menu", "menu", "<b>", "תפריט"]
    options = {"unit": "uid", "assigned_at": "at", "metrics": {"n": "count(*)"}, "html": tmp_path / "pages"}
    shoal.ab(shop["exposures"], shop["log"], experiments={name: {"experiment": "menu"} for name in names}, **options)
    assert len(list((tmp_path / "pages").iterdir())) == len(names) + 1
    assert not list(tmp_path.glob("*.html"))
