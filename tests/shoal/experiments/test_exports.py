"""One experiment as GA4, Segment, Amplitude and PostHog export it, against what was put in."""

import gzip
import json
import zipfile
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats

import shoal
from shoal import InputError

START = datetime(2026, 3, 2, 9, tzinfo=UTC)


@pytest.fixture(scope="module")
def story():
    """Events as (kind, user, time, details), and each group's revenue by user since their exposure."""
    rng, events, revenue = np.random.default_rng(3), [], {"control": [], "test": []}
    for number in range(240):
        user, group = f"{number}.17", ("control", "test")[number % 2]
        exposed = START + timedelta(hours=int(rng.integers(0, 96)))
        events += [("exposure", user, exposed + timedelta(hours=later), ("checkout", group)) for later in (0, 5)]
        events.append(("exposure", user, exposed - timedelta(days=2), ("search", ("control", "test")[number // 2 % 2])))
        events.append(("view", user, exposed - timedelta(hours=2), None))
        purchases = [(int(rng.integers(-6, 30)), round(float(rng.gamma(4, 5)), 2)) for _ in range(rng.poisson(1.5))]
        events += [("purchase", user, exposed + timedelta(hours=at, seconds=1), amount) for at, amount in purchases]
        revenue[group].append(sum(amount for at, amount in purchases if at >= 0))
    return sorted(events, key=lambda event: event[2]), revenue


def assert_as_told(result, story):
    experiments = {each["name"]: each for each in result.experiments}
    found, revenue = experiments["checkout"]["metrics"]["revenue"], story[1]
    assert set(experiments) >= {"checkout", "search"}
    assert {group: each["mean"] for group, each in found.items()} == pytest.approx(
        {g: np.mean(own) for g, own in revenue.items()}
    )
    assert found["test"]["p"] == pytest.approx(stats.ttest_ind(*revenue.values(), equal_var=False).pvalue)
    assert experiments["checkout"]["failed_checks"] == []


def as_lines(rows):
    return "\n".join(map(json.dumps, rows))


def ga4_rows(events):
    def parameter(key, **value):
        return {
            "key": key,
            "value": dict.fromkeys(["string_value", "int_value", "float_value", "double_value"]) | value,
        }

    for kind, user, time, details in events:
        parameters = [parameter("ga_session_id", int_value=17)]
        if kind == "exposure":
            parameters += [
                parameter("experiment_id", string_value=details[0]),
                parameter("variant_id", string_value=details[1]),
            ]
        if kind == "purchase":
            parameters.append(parameter("value", double_value=details))
        yield {
            "event_date": f"{time:%Y%m%d}",
            "event_timestamp": int(time.timestamp() * 1e6),
            "event_name": {"exposure": "experiment_viewed", "view": "page_view"}.get(kind, kind),
            "event_params": parameters,
            "event_previous_timestamp": int(time.timestamp() * 1e6) - 10**7,
            "user_id": None,
            "user_pseudo_id": user,
            "user_first_touch_timestamp": 1_700_000_000_000_000,
            "device": {"category": "mobile", "web_info": {"browser": "Safari"}},
            "ecommerce": {"purchase_revenue": details if kind == "purchase" else None},
        }


@pytest.mark.parametrize("column", ["ecommerce.purchase_revenue", "event_params.value", "purchase_revenue"])
@pytest.mark.parametrize("kind", ["json", "parquet", "table"])
def test_ga4(db, story, write, tmp_path, kind, column):
    source = write("events.json", as_lines(ga4_rows(story[0])))
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(list(ga4_rows(story[0]))), source := tmp_path / "events.parquet")
    if kind == "table":
        db.load(source := "ga4", tmp_path / "events.json", bucket_by="user_pseudo_id", colocate_with="users")
    result = db.ab(source, unit="user_pseudo_id", metrics={"revenue": f"sum({column})"}, by="device.web_info.browser")
    assert_as_told(result, story)
    assert [split["value"] for split in result.experiments[0]["splits"]] == ["Safari"]


def test_segment(story, write):
    def row(number, kind, user, time, details):
        properties = {"variant": "blue"} if kind == "view" else {"revenue": details}
        if kind == "exposure":
            properties = {
                "experiment_id": len(details[0]),
                "experiment_name": details[0],
                "variation_id": len(details[1]),
                "variation_name": details[1],
            }
        late = (time + timedelta(days=number % 3)).isoformat()
        return {
            "type": "track",
            "messageId": f"m{number}",
            "userId": user,
            "anonymousId": f"a{user}",
            "event": {"exposure": "Experiment Viewed", "view": "Product Viewed", "purchase": "Order Completed"}[kind],
            "properties": properties,
            "context": {"library": {"name": "analytics.js"}},
            "timestamp": time.isoformat().replace("+00:00", ".000Z"),
            **dict.fromkeys(["receivedAt", "sentAt", "originalTimestamp"], late),
        }

    source = write("logs.gz", gzip.compress(as_lines(row(at, *each) for at, each in enumerate(story[0])).encode()))
    assert_as_told(shoal.ab(source, unit="user_id", metrics={"revenue": "sum(properties.revenue)"}), story)
    with pytest.raises(InputError, match="--unit userId or --unit anonymousId"):
        shoal.ab(source, metrics={"revenue": "sum(properties.revenue)"})


def test_amplitude(story, tmp_path):
    def row(number, kind, user, time, details):
        properties = {"variant": "blue"} if kind == "view" else {"$revenue": details}
        if kind == "exposure":
            properties = {"flag_key": details[0], "experiment_key": "exp-1", "variant": details[1]}
        return {
            "$insert_id": f"i{number}",
            "user_id": user,
            "event_type": "$exposure" if kind == "exposure" else kind,
            "event_properties": properties,
            "user_properties": {},
            "event_time": f"{time:%Y-%m-%d %H:%M:%S.%f}",
            **dict.fromkeys(
                [
                    "client_event_time",
                    "client_upload_time",
                    "server_received_time",
                    "server_upload_time",
                    "processed_time",
                ],
                "2026-03-20 00:00:01.000000",
            ),
        }

    rows = [row(at, *each) for at, each in enumerate(story[0])]
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        for hour, own in enumerate((rows[:100], rows[100:])):
            archive.writestr(f"123/123_2026-03-02_{hour}#0.json.gz", gzip.compress(as_lines(own).encode()))
    result = shoal.ab(tmp_path / "export.zip", unit="user_id", metrics={"revenue": "sum(`event_properties.$revenue`)"})
    assert_as_told(result, story)


@pytest.mark.parametrize("is_flat", [False, True])
def test_posthog(story, write, is_flat):
    def row(kind, user, time, details):
        properties = {"amount": details} if kind == "purchase" else {"$browser": "Safari"}
        if kind == "exposure":
            properties = {"$feature_flag": details[0], "$feature_flag_response": details[1]}
        spread = {f"properties.{key}": value for key, value in properties.items()}
        return {
            "event": "$feature_flag_called" if kind == "exposure" else kind,
            "distinct_id": user,
            "timestamp": str(time),
            "created_at": str(time + timedelta(days=1)),
        } | (spread if is_flat else {"properties": json.dumps(properties)})

    outside = [("exposure", f"x{number}", START, ("checkout", False)) for number in range(50)]
    switch = [("exposure", f"x{number}", START, ("dark_mode", number % 2 == 0)) for number in range(50)]
    source = write("events.csv", pd.DataFrame([row(*each) for each in story[0] + outside + switch]).to_csv(index=False))
    assert_as_told(shoal.ab(source, unit="distinct_id", metrics={"revenue": "sum(properties.amount)"}), story)


def test_the_unit_and_the_group_may_be_fields(write):
    rows = [{"who": {"id": number, "a.b": "AB"[number % 2]}, "x": number} for number in range(4)]
    result = shoal.ab(
        write("rows.jsonl", as_lines(rows)), unit="who.id", group="who.a.b", control="A", metrics={"m": "sum(x)"}
    )
    assert [each["mean"] for each in result.experiments[0]["metrics"]["m"].values()] == [1, 2]


@pytest.mark.parametrize(
    ("last", "metric", "message"),
    [
        ('"{""x"": 1}"', "sum(x)", "x may be a.x or b.x"),
        ('"{""x"": 1}"', "sum(a.y)", "no column 'a.y'"),
        ("{broken", "sum(b.x)", "line 3, column b: this is not JSON"),
    ],
)
def test_a_field_that_is_unclear_or_unreadable_is_said(write, last, metric, message):
    source = write("rows.csv", f'grp,a,b\nA,"{{""x"": 1}}","{{""x"": 1}}"\nB,"{{""x"": 1}}",{last}\n')
    with pytest.raises(InputError, match=message):
        shoal.ab(source, control="A", metrics={"m": metric})
