"""The readout, a programme's index and the forecast, in Chromium."""

import json
import re
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest

import shoal
from tests.browser import LONG, MARKUP, RIGHT_TO_LEFT

START = pd.Timestamp("2024-03-01")
METRICS = {
    LONG: {"sql": "sum(x)", "role": "primary"},
    MARKUP: {"sql": "count(*) filter (where x > 35) > 0", "better": "higher"},
    "errors": {"sql": "sum(error)", "role": "guardrail", "better": "lower"},
    "typical": "median(sum(x))",
    "new_only": "sum(only_new)",
}


@pytest.fixture(scope="module")
def frames():
    """The right-to-left group spends a tenth more, and on one day three times as much. The other has more errors."""
    rng, count = np.random.default_rng(0), 9000
    users = pd.DataFrame({"uid": range(count), "variant": rng.choice(["control", RIGHT_TO_LEFT, MARKUP], count)})
    users = users.assign(
        joined=START + pd.to_timedelta(rng.integers(0, 4, count), "D"), os=rng.choice(["ios", LONG], count)
    )
    events = users.sample(frac=8, replace=True, random_state=0).reset_index(drop=True)
    events["day"] = START + pd.to_timedelta(rng.integers(-7, 30, len(events)), "D")
    is_treated = events.day >= events.joined
    lift = np.where(events.day == "2024-03-20", 2, 0.1) * (events.variant == RIGHT_TO_LEFT) * is_treated
    events["x"] = rng.exponential(7, len(events)) * (1 + lift)
    events["error"] = rng.poisson(np.where((events.variant == MARKUP) & is_treated, 1.37, 1))
    events["only_new"] = ((events.variant != "control") & is_treated) * rng.integers(0, 2, len(events))
    return users, events[["uid", "day", "x", "error", "only_new"]]


def page_of(browser, tmp_path, *inputs, **options):
    result = shoal.ab(*inputs, unit="uid", metrics=METRICS, html=tmp_path / "page.html", **options)
    return browser.open(tmp_path / "page.html"), result.experiments[0]


def test_a_readout_opens_with_the_decision_and_all_of_it_prints(browser, frames, tmp_path, write):
    listed = write("secret-folder/people.csv", frames[0][["uid"]].to_csv(index=False))
    options = {"by": "os", "cuped": "7d", "users": listed, "hypothesis": MARKUP, "fading": "7d", "end": "2024-03-25"}
    page, experiment = page_of(browser, tmp_path, *frames, **options)
    assert page.locator("h1 + .decision > b").inner_text() == f"Stop {MARKUP}. Ship {RIGHT_TO_LEFT}"
    assert "secret-folder" not in page.content()
    assert "people.csv" in page.content()

    first = page.locator(".scorecard tbody tr", has_text=RIGHT_TO_LEFT).first
    control, treated = (float(each) for each in first.locator(".values .whole").all_inner_texts())
    assert treated / control - 1 == pytest.approx(experiment["metrics"][LONG][RIGHT_TO_LEFT]["lift"], abs=0.001)
    assert "adjusted by CUPED" in first.inner_text()
    shares = page.locator(".scorecard tbody tr", has=page.locator(".name b", has_text="<img")).first
    assert all(re.fullmatch(r"\d\.\d\d%", each) for each in shares.locator(".values .whole").all_inner_texts())

    charts = page.locator("figure")
    assert (
        "2024-03-20"
        in charts.filter(has_text=RIGHT_TO_LEFT).first.locator(".beyond", has_text="2024-03-20").text_content()
    )
    assert "The difference is drawn" in charts.filter(has_text="new_only").first.inner_text()
    assert charts.first.locator("text").last.text_content() == "2024-03-25"
    assert "No chart for typical: a quantile" in page.inner_text("body")

    printed = browser.inspect(page, "readout")
    assert printed.count("Holm's p ") >= 3 * 2 * 4  # in the whole and in both splits, which were folded
    assert printed.count("harmed") == 5
    assert "Detectable" in printed
    for sheet in printed.split("\f"):  # A chart's caption is on the sheet that has its dates.
        assert len(re.findall(r"2024-03-25", sheet)) >= len(re.findall(r"(errors|new_only) ?, <img", sheet))
    page.set_viewport_size({"width": 390, "height": 800})
    boxes = [first.locator(part).bounding_box() for part in (".name", ".lift", ".verdict")]
    assert max(each["y"] + each["height"] for each in boxes) - boxes[0]["y"] < 200


def test_a_failed_check_and_a_harmed_guardrail_are_both_on_the_card(browser, frames, tmp_path):
    users, events = frames
    kept = users[(users.variant != MARKUP) | (users.os == "ios") | (users.uid % 3 > 0)]
    page, experiment = page_of(browser, tmp_path, kept, events, by="os")
    card = page.inner_text(".decision")
    assert card.startswith("Do not trust these results")
    assert f"control {experiment['users']['control']:,}" in card
    assert re.search(r"guardrail errors is harmed: up 3\d\.\d%", card)
    assert page.locator(".scorecard .better, .card.better").count() == 0
    assert [LONG in each for each in page.locator("summary", has_text="sample ratio mismatch").all_inner_texts()] == [
        True
    ]
    browser.inspect(page, "untrusted")


def test_an_index_leads_to_each_experiment_and_back(browser, frames, tmp_path):
    own = {"experiment_column": "none"}
    experiments = {
        LONG: own,
        RIGHT_TO_LEFT: own | {"primary": MARKUP, "sequential": True},
        MARKUP: own | {"primary": "none"},
    }
    experiments["later"] = own | {"start": "2999-01-01"}
    options = {"unit": "uid", "metrics": METRICS, "experiments": experiments, "name": MARKUP}
    result = shoal.ab(*frames, **options, html=tmp_path / "pages")
    page = browser.open(tmp_path / "pages" / "index.html")
    assert "Failed" in browser.inspect(page, "index")
    for name in experiments:
        page.get_by_role("link", name=name).click()
        assert page.inner_text("h1") == f"Experiment {name}"
        page.get_by_role("link", name="All experiments").click()
    (tmp_path / "all.html").write_text(result.to_html())
    assert browser.inspect(browser.open(tmp_path / "all.html"), "programme").count("Scorecard") == 2


@pytest.fixture
def history(write):
    """A database grows from nothing to 1,152,000 tablets in the last 24 days, and so joins the ten largest."""
    lines = ["date,tablets,largest"]
    for day in range(60):
        sizes = {
            f"{name} {at}": 1_100_000 + 900 * day * at for at, name in enumerate([LONG, RIGHT_TO_LEFT, MARKUP] * 4)
        }
        sizes = dict(list(sizes.items())[:10]) | {"newcomer": 48_000 * max(day - 35, 0)}
        largest = json.dumps(dict(sorted(sizes.items(), key=lambda each: -each[1])[:10])).replace('"', '""')
        lines.append(f'{date.today() - timedelta(59 - day)},{sum(sizes.values())},"{largest}"')
    return write("history.csv", "\n".join(lines))


def test_a_forecast_shows_today_beside_the_what_if_and_its_fastest_grower(browser, cli, history, tmp_path):
    def forecast(*options):
        summary = cli(
            "capacity", "forecast", "--history", history, "--html", tmp_path / "f.html", "--format=json", *options
        )
        return summary.json, browser.open(tmp_path / "f.html")

    now = forecast("--memory-limit=100TB")[0]["bytes_now"]
    plain, _ = forecast(f"--memory-limit={round(now * 1.5)}")
    summary, page = forecast(f"--memory-limit={round(now * 1.5)}", "--add-tables=9000", "--buckets=1000")
    assert summary["without_what_if"]["limit_date"] == plain["limit_date"]
    assert page.locator(".card b").all_inner_texts()[::2] == [plain["limit_date"], "at once"]
    assert [each.split()[0] for each in page.locator("h3").all_inner_texts()] == ["As", "With"]
    assert (summary["top_growers"][0]["name"], summary["top_growers"][0]["tablets_per_day"]) == (
        "newcomer",
        pytest.approx(38_400, rel=0.01),
    )
    assert "over 30 days" in browser.inspect(page, "forecast")
    summary, page = forecast(f"--memory-limit={round(now * 0.9)}", "--retention=90d:30d")
    assert "past its limit now" in page.inner_text(".warning")
    assert page.locator(".card b").first.inner_text() == "already reached"
