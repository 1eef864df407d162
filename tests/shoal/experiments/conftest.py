from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

START = pd.Timestamp("2024-03-10")


@pytest.fixture
def trial():
    """Three arms. Users keep their habits, so the past predicts the future; C spends a fifth more."""

    def generate(user_count=3000, seed=0, days=6):
        rng = np.random.default_rng(seed)
        habit = rng.gamma(2, 1, user_count)
        users = pd.DataFrame(
            {
                "uid": rng.permutation(user_count) * 31,
                "grp": rng.choice(list("ABC"), user_count),
                "joined": START + pd.to_timedelta(rng.integers(0, 3, user_count), "D"),
                "os": rng.choice(["ios", "web"], user_count),
                "score": habit + rng.normal(0, 0.3, user_count),
            }
        )
        who = np.repeat(np.arange(user_count), rng.poisson(habit * 6))
        events = pd.DataFrame(
            {"uid": users.uid.values[who], "day": START + pd.to_timedelta(rng.integers(-8, days, len(who)), "D")}
        )
        is_lifted = (users.grp.values[who] == "C") & (events.day.values >= users.joined.values[who])
        events["spent"] = rng.exponential(5, len(who)) * np.where(is_lifted, 1.2, 1)
        events["views"] = rng.poisson(4, len(who)) + 1
        events["clicks"] = rng.binomial(events.views, rng.beta(2, 5, user_count)[who])
        joined = events.merge(users[["uid", "joined"]])
        age = (joined.day - joined.joined).dt.days
        totals = users.set_index("uid")
        for suffix, rows in (("", joined[age >= 0]), ("_before", joined[age.between(-7, -1)])):
            sums = rows.groupby("uid")[["spent", "views", "clicks"]].sum().reindex(totals.index, fill_value=0)
            totals = totals.join(sums.add_suffix(suffix))
        for frame, column in ((users, "joined"), (events, "day")):
            frame[column] = frame[column].dt.date
        return SimpleNamespace(users=users, events=events, totals=totals.reset_index())

    return generate


@pytest.fixture
def assert_same():
    """Of nested results, to float rounding."""

    def compare(ours, theirs, path=""):
        if isinstance(theirs, dict):
            assert list(ours) == list(theirs), path
            for key in theirs:
                compare(ours[key], theirs[key], f"{path}/{key}")
        elif isinstance(theirs, list):
            assert len(ours) == len(theirs), path
            for at, (first, second) in enumerate(zip(ours, theirs, strict=True)):
                compare(first, second, f"{path}/{at}")
        else:
            assert ours == (pytest.approx(theirs, rel=1e-7, abs=1e-10) if isinstance(theirs, float) else theirs), path

    return compare
