"""The config file, the page, and results as frames."""

import csv
import io
from html.parser import HTMLParser

import pytest

import shoal
from shoal import InputError

CONFIG = """
assignments = "in/users.csv"
events = ["in/events-*.csv"]
unit = "uid"
control = "A"
by = "os"
to = 2024-03-14
cuped = "7d"
sequential = true
html = "report.html"
home = "warehouse"
into = "results"

[metrics]
views = "sum(views)"
spent = { sql = "sum(spent)", role = "primary", cap = "99%" }
ctr = { sql = "ratio(sum(clicks), sum(views))", role = "guardrail", better = "lower", covariate = "score" }
"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def job(write, trial):
    data = trial(600)
    write("in/users.csv", data.users.to_csv(index=False))
    for part in (0, 1):
        write(f"in/events-{part}.csv", data.events[part::2].to_csv(index=False))
    return write("nightly.toml", CONFIG), data


def test_a_config_file_says_what_keywords_would(cli, job, assert_same):
    config, data = job
    metrics = {"views": "sum(views)", "spent": "sum(spent)", "ctr": "ratio(sum(clicks), sum(views))"}
    options = {"unit": "uid", "control": "A", "by": "os", "to": "2024-03-14", "cuped": 7, "sequential": True}
    options |= {"primary": "spent", "guardrails": "ctr", "lower_is_better": "ctr", "by_day": True}
    expected = shoal.ab(
        data.users, data.events, metrics=metrics, caps={"spent": "99%"}, covariates={"ctr": "score"}, **options
    )
    for _ in range(2):
        assert_same(cli("ab", "--config", config, "--format=json").json["experiments"], expected.experiments)
    assert_same(shoal.ab(config=config).experiments, expected.experiments)
    with shoal.open(config.parent / "warehouse") as db:
        assert db.read("results")["grain"].value_counts().to_pylist() == [
            {"values": "total", "counts": 9},
            {"values": "split", "counts": 18},
        ]
    texts = Page((config.parent / "report.html").read_text()).texts
    assert {"Health checks", "Scorecard", "Effects over time", "Splits", "Rows", "Settings", "sum(spent)"} <= set(texts)


def test_options_win_over_the_file_and_show_in_the_terminal(cli, job):
    outcome = cli("ab", "--config", job[0], "--control=B", "--metric=n=count(*)", "--cap=views=30", "--by-day")
    for words in (
        "C against B: ",
        "spent (primary)",
        "ctr (guardrail, lower is better, margin 5%)",
        "variance saved",
        "\nn  ",
    ):
        assert words in outcome.stdout
    for words in ("views is capped at 30", "spent is capped", "are sequential", "lift so far", "2024-03-14"):
        assert words in outcome.stdout


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sequential", "sequencial", "Did you mean sequential"),
        ("= true", '= "yes"', "true or false"),
        ('"primary"', '"main"', "primary, guardrail, secondary"),
        ('sql = "sum(spent)", ', "", "say what it is"),
        ('by = "os"', "by = [1]", "text in quotes"),
        ("2024-03-14", "14", r"nightly\.toml, line 7, to: .* must be a date or text in quotes"),
        (
            'cap = "99%"',
            "Cap = true",
            r"nightly\.toml, line 16, metrics.spent: .* Cap must be text in quotes or a number",
        ),
        ('views = "sum(views)"', "views = 1", "line 15, metrics.views: .* must be a table with keys such as sql"),
        ('by = "os"', 'by = "os"\nBY = "os"', "by is given twice"),
        ('"uid"', "uid", "not valid TOML"),
        ("report.html", "no/report.html", "folder that exists"),
        ("in/users.csv", "users.csv", "users.csv"),
    ],
)
def test_a_faulty_config_is_explained(job, write, old, new, message):
    with pytest.raises(InputError, match=message):
        shoal.ab(config=write("nightly.toml", CONFIG.replace(old, new)))


def test_keys_may_have_capitals_and_dashes(job, write):
    config = CONFIG.replace("sequential = true", "Planned-Users = 500").replace("role", "ROLE")
    settings = shoal.ab(config=write("nightly.toml", config)).settings
    assert settings["planned_users"] == 500
    assert settings["metrics"]["spent"]["role"] == "primary"


def test_names_stay_text_in_html_csv_and_tables(db, cli, write, trial, tmp_path):
    data, odd = trial(300), "=1+1\"><script>alert(1)</script>'; DROP TABLE x; --"
    users = data.users.assign(grp=data.users.grp.replace("B", odd), os=data.users.os.replace("web", odd))
    options = {"unit": "uid", "control": "A", "by": "os", "name": odd, "metrics": {odd: "sum(spent)"}, "caps": "99%"}
    result = db.ab(users, data.events, html=tmp_path / "page.html", into="results", **options)
    for html in ((tmp_path / "page.html").read_text(), result._repr_html_()):
        page = Page(html)
        assert odd in page.texts and "svg" in page.tags
        assert not page.tags & {"script", "link", "img", "iframe"} and not page.attributes & {"src", "href"}
    stored = db.read("results").to_pandas()
    assert stored.equals(result.to_pandas()) and set(stored.metric) == {odd} and odd in set(stored.group)
    files = [write(f"{at}.csv", each.to_csv(index=False)) for at, each in enumerate((users, data.events))]
    printed = cli("ab", *files, "--unit=uid", "--control=A", "--format=csv").stdout
    assert {row["group"] for row in csv.DictReader(io.StringIO(printed))} == {"A", "C", f"'{odd}"}


def test_a_page_for_many_experiments_and_for_almost_nothing(trial, tmp_path):
    data = trial(400)
    users = data.users.assign(experiment=data.users.uid % 5)
    result = shoal.ab(users, data.events, unit="uid", control="A", html=tmp_path / "many.html")
    assert result.to_html().count("<details>") == 5 and "4: C against A: " in repr(result)
    metrics = {"none": "avg(spent) filter (where spent < 0)", "zero": "sum(spent) * 0", "p": "median(sum(spent))"}
    for few in (users[:1], users[:3], users[:12]):
        options = {"cuped": 1, "caps": "99%", "sequential": True, "by": "os", "per_bucket": True, "by_day": True}
        result = shoal.ab(few, data.events, unit="uid", control=few.grp[0], metrics=metrics, **options)
        assert "nan" not in " ".join(Page(result.to_html()).texts).lower().split()
        assert len(result.to_arrow())
