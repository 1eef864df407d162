"""The counting rules for event logs in plain Python, a user and an event at a time. It shares no code with Shoal."""

import statistics
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from itertools import product
from typing import NamedTuple
from zoneinfo import ZoneInfo

DAY = timedelta(days=1)


class Metric(NamedTuple):
    sql: str
    value: Callable  # of a user's events of the log and of the orders, each with its `since`
    sources: tuple = ("log",)
    delay: int | None = None  # in days
    window: int | None = None
    level: float | None = None  # of a quantile over events, whose `value` is a list

    @property
    def definition(self):
        return {"sql": self.sql, "delay": self.delay, "window": self.window}


def known(rows, column):
    return [row[column] for row in rows if row[column] is not None]


def of_kind(rows, kind):
    return [row for row in rows if row["kind"] == kind]


def by_time(rows, column):
    return [value for _, value in sorted((row["ts"], row[column]) for row in rows if row[column] is not None)]


def first(values):
    return values[0] if values else None


def last(values):
    return values[-1] if values else None


def funnel(*steps, limit=timedelta.max):
    """Tries every choice of one event for each step."""
    for chosen in product(*({row["ts"] for row in step} for step in steps)):
        if list(chosen) == sorted(set(chosen)) and chosen[-1] - chosen[0] <= limit:
            return 1
    return 0


def soonest(rows):
    return min((row["since"].total_seconds() for row in rows), default=None)


METRICS = {
    "revenue": Metric("sum(amount)", lambda log, orders: sum(known(orders, "amount")), ("orders",)),
    "both": Metric(
        "count(log.*) - 2 * count(orders.*)", lambda log, orders: len(log) - 2 * len(orders), ("log", "orders")
    ),
    "views": Metric("count(*) filter (where kind = 'view')", lambda log, _: len(of_kind(log, "view"))),
    "heavy": Metric(
        "sum(x * n) filter (where kind <> 'view' and not n < 1)",
        lambda log, _: sum(r["x"] * r["n"] for r in log if r["kind"] in ("cart", "pay") and r["n"] and r["x"]),
    ),
    "mean": Metric("avg(x)", lambda log, _: statistics.fmean(known(log, "x")) if known(log, "x") else None),
    "most": Metric("max(n)", lambda log, _: max(known(log, "n"), default=None)),
    "day_2": Metric("count(log.*) > 0", lambda log, _: int(bool(log)), delay=2, window=1),
    "early": Metric("sum(amount)", lambda _, orders: sum(known(orders, "amount")), ("orders",), window=2),
    "late": Metric("count(log.*)", lambda log, _: len(log), delay=1),
    "funnel": Metric(
        "funnel(kind = 'view', kind = 'cart', kind = 'view')",
        lambda log, _: funnel(of_kind(log, "view"), of_kind(log, "cart"), of_kind(log, "view")),
    ),
    "quick": Metric(
        "funnel(kind = 'view', n > 0, kind = 'pay', within = '1d')",
        lambda log, _: funnel(of_kind(log, "view"), [r for r in log if r["n"]], of_kind(log, "pay"), limit=DAY),
    ),
    "across": Metric(
        "funnel(kind = 'cart', amount > 2)",
        lambda log, orders: funnel(of_kind(log, "cart"), [r for r in orders if (r["amount"] or 0) > 2]),
        ("log", "orders"),
    ),
    "to_cart": Metric("time_to_first(kind = 'cart')", lambda log, _: soonest(of_kind(log, "cart"))),
    "to_order": Metric("time_to_first(orders.*)", lambda _, orders: soonest(orders), ("orders",)),
    "first": Metric("first(x)", lambda log, _: first(by_time(log, "x"))),
    "last": Metric("last(n) filter (where kind = 'view')", lambda log, _: last(by_time(of_kind(log, "view"), "n"))),
    "ends_paying": Metric("last(kind) = 'pay'", lambda log, _: int(last(by_time(log, "kind")) == "pay")),
    "days": Metric("active_days(log.*)", lambda log, _: len({row["day"] for row in log})),
    "utc_days": Metric("count(distinct date(log.ts))", lambda log, _: len({row["utc_day"] for row in log})),
    "kinds": Metric("count(distinct kind)", lambda log, _: len(set(known(log, "kind")))),
    "values": Metric("count(distinct x)", lambda log, _: len(set(known(log, "x")))),
    "soon": Metric(
        "count(log.*) filter (where seconds_since_assignment() < 43200)",
        lambda log, _: sum(row["since"] < DAY / 2 for row in log),
    ),
    "ages": Metric(
        "sum(n * days_since_assignment())", lambda log, _: sum((r["n"] or 0) * r["since"].days for r in log)
    ),
    "spread": Metric("var_pop(n)", lambda log, _: statistics.pvariance(known(log, "n")) if known(log, "n") else None),
    "p80": Metric("event_quantile(x, 0.8)", lambda log, _: known(log, "x") or None, level=0.8),
}


class Clock:
    """Puts the times of one source beside those of the assignments. Where either has only dates, dates are compared."""

    def __init__(self, rows, zone, compares_dates, to):
        self._zone, self._compares_dates = ZoneInfo(zone or "UTC"), compares_dates
        self.has_dates = not any(isinstance(row["ts"], datetime) for row in rows)
        timed = [row for row in rows if row["ts"] is not None]
        self.end = self.midnight(min(max(self.day(row["ts"]) for row in timed), to) + DAY)
        self.rows = {}
        for number, row in enumerate(timed):
            utc_day = row["ts"] if self.has_dates else row["ts"].date()
            own = row | {"day": self.day(row["ts"]), "utc_day": utc_day, "number": number}
            self.rows.setdefault(row["uid"], []).append(own)

    def day(self, moment):
        return moment.replace(tzinfo=UTC).astimezone(self._zone).date() if isinstance(moment, datetime) else moment

    def instant(self, moment):
        if isinstance(moment, datetime):
            return moment
        return datetime.combine(moment, time(), self._zone).astimezone(UTC).replace(tzinfo=None)

    def midnight(self, day):
        return day if self.has_dates else self.instant(day)

    def after(self, start, days):
        if self.has_dates or self._compares_dates:
            return self.midnight(self.day(start) + days * DAY)
        return self.instant(start) + days * DAY

    def between(self, uid, origin, opening, closing):
        rows = self.rows.get(uid, [])
        return [row | {"since": row["ts"] - origin} for row in rows if opening <= row["ts"] < closing]


class User(NamedTuple):
    experiment: str
    uid: object
    group: str
    os: str
    assigned: object
    start: object


class Model:
    """Of assignments that have one row for each user and experiment."""

    def __init__(self, assignments, sources, options):
        self._options, self._window = options, options.get("window")
        self._first, self._to = options.get("from_", date(2000, 1, 1)), options.get("to", date(2100, 1, 1))
        has_dates = not isinstance(assignments[0]["joined"], datetime)
        is_timed = any(isinstance(row["ts"], datetime) for row in sources["log"])
        compares_dates = has_dates and not ("trigger" in options and is_timed)
        self.clocks = {
            name: Clock(rows, options.get("timezone"), compares_dates, self._to) for name, rows in sources.items()
        }
        self.assigned = [row for row in assignments if self.clocks["log"].day(row["joined"]) <= self._to]
        users = [User(r["exp"], r["uid"], r["grp"], r["os"], r["joined"], self._start(r)) for r in self.assigned]
        self.triggered = self.users = [user for user in users if user.start is not None]
        if self._window and not options.get("keep_incomplete"):
            clocks = self.clocks.values()
            self.users = [u for u in self.users if all(c.after(u.start, self._window) <= c.end for c in clocks)]

    def _start(self, row):
        if "trigger" not in self._options:
            return row["joined"]
        clock = self.clocks["log"]
        views = of_kind(self.events("log", row["uid"], row["joined"], 0, 999), "view")
        return max(clock.instant(min(each["ts"] for each in views)), clock.instant(row["joined"])) if views else None

    def events(self, source, uid, start, delay, length):
        clock = self.clocks[source]
        rows = clock.between(uid, clock.after(start, 0), clock.after(start, delay), clock.after(start, delay + length))
        return [row for row in rows if self._first <= row["day"] <= self._to]

    def _counts(self, metric, user, view, day):
        """Whether a metric's own period lets the user count."""
        delay, window = metric.delay or 0, metric.window or self._window
        for clock in (self.clocks[source] for source in metric.sources):
            opening, closing = clock.after(user.start, delay), clock.after(user.start, delay + (window or 999))
            must_end = window and not self._options.get("keep_incomplete")
            limits = [] if self._options.get("keep_incomplete") else [clock.end]
            limits += [clock.midnight(day + DAY)] if view == "so_far" else []
            if any(closing > limit if must_end else opening >= limit for limit in limits):
                return False
            if view == "that_day" and not (opening < clock.midnight(day + DAY) and closing > clock.midnight(day)):
                return False
        return True

    def value(self, metric, user, view=None, day=None):
        if (metric.delay or metric.window) and not self._counts(metric, user, view, day):
            return None
        length = metric.window or self._window or 999
        sources = [self.events(name, user.uid, user.start, metric.delay or 0, length) for name in self.clocks]
        if view is not None:
            sources = [
                [r for r in rows if r["day"] == day or (view == "so_far" and r["day"] < day)] for rows in sources
            ]
        return metric.value(*sources)

    def earlier_value(self, metric, user):
        sources = []
        for clock in self.clocks.values():
            opening = clock.after(user.assigned, -self._options["cuped"])
            sources.append(clock.between(user.uid, opening, opening, clock.after(user.assigned, 0)))
        return metric.value(*sources)

    def used_count(self, source, metrics):
        """An event is used if it lies between a user's start and the end of the longest window."""
        own = [each for each in metrics.values() if source in each.sources]
        reach = max((each.delay or 0) + (each.window or self._window) for each in own) if self._window else 999
        reach = max(reach, self._window or 0)
        return len(
            {row["number"] for user in self.users for row in self.events(source, user.uid, user.start, 0, reach)}
        )
