"""The `ab-log` workload, an event log as most teams have it: its seeded generator, and its three queries."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

import shoal
from tools.ab_workload import FIRST_DAY, Answer

DAY_COUNT, EXPOSED_DAY_COUNT = 28, 14
LAYOUT: dict[str, Any] = {"bucket_by": "user_id", "colocate_with": "users"}
_DAY_MS = 86_400_000
_SHARES = {
    "view": 0.55,
    "click": 0.2,
    "search": 0.1,
    "scroll": 0.06,
    "cart": 0.04,
    "purchase": 0.02,
    "share": 0.02,
    "error": 0.01,
}
_PLAIN = {
    "views": "count(*) filter (where event = 'view')",
    "carts": "count(*) filter (where event = 'cart')",
    "bought": "count(*) filter (where event = 'purchase') > 0",
    "revenue": "sum(amount)",
}
_NIGHTLY = _PLAIN | {"days": "count(distinct date(ts))"}
_FULL = _NIGHTLY | {
    "bought": "count(orders.*) > 0",
    "revenue": "sum(orders.amount)",
    "days": "count(distinct date(log.ts))",
    "funnel": "funnel(event = 'view', event = 'cart', orders.amount > 0)",
    "day_7": {"sql": "count(log.*) > 0", "delay": "7d", "window": "1d"},
}
_USERS = (
    "SELECT user_id, min(variant) AS grp, min(ts) AS t0 FROM exposures GROUP BY 1 HAVING min(variant) = max(variant)"
)
# A row of `steps` has a user's totals on one day, before assignment or after. The funnel is a chain of first times.
_FULL_SQL = f"""
WITH users AS MATERIALIZED ({_USERS}), numbered AS MATERIALIZED (SELECT row_number() OVER () AS n, * FROM users),
near AS MATERIALIZED (
    SELECT n, ts, ts >= t0 AS after, ts::date AS day, kind, amount,
        ts >= t0 + INTERVAL 7 DAY AND ts < t0 + INTERVAL 8 DAY AS seventh
    FROM (
        SELECT user_id, ts, CASE event WHEN 'view' THEN 1 WHEN 'cart' THEN 2 ELSE 0 END AS kind, NULL AS amount
        FROM events UNION ALL SELECT user_id, ts, 3, amount FROM orders
    ) JOIN numbered USING (user_id)
    WHERE ts >= t0 - INTERVAL 14 DAY
), steps AS MATERIALIZED (
    SELECT n, after, day, count_if(kind = 1)::int AS views, count_if(kind = 2)::int AS carts,
        max(kind = 3)::int AS bought, coalesce(sum(amount), 0) AS revenue, max(kind < 3)::int AS days,
        max(seventh AND kind < 3)::int AS day_7, min(ts) FILTER (kind = 1) AS viewed
    FROM near GROUP BY ALL
), sums AS MATERIALIZED (
    SELECT n, after, sum(views) AS views, sum(carts) AS carts, max(bought) AS bought, sum(revenue) AS revenue,
        sum(days) AS days, min(viewed) AS viewed FROM steps GROUP BY ALL
), late AS MATERIALIZED (SELECT * FROM near WHERE kind >= 2),
done AS MATERIALIZED (
    SELECT n, after, min(day) AS day FROM late JOIN (
        SELECT n, after, min(ts) AS carted FROM late JOIN sums USING (n, after)
        WHERE kind = 2 AND ts > viewed GROUP BY ALL
    ) USING (n, after) WHERE kind = 3 AND ts > carted GROUP BY ALL
), done_in_a_day AS (
    SELECT DISTINCT n, day FROM late JOIN (
        SELECT n, after, day, min(ts) AS carted FROM late JOIN steps USING (n, after, day)
        WHERE after AND kind = 2 AND ts > viewed GROUP BY ALL
    ) USING (n, after, day) WHERE kind = 3 AND ts > carted
), caps AS MATERIALIZED (SELECT {{caps}} FROM sums WHERE after),
known AS (
    SELECT u.n, grp, t0, d.day AS done_on, {{before}}, (b.n IS NOT NULL)::int AS u_funnel,
        (coalesce(s.days, 0) > 0)::int AS u_day_7
    FROM numbered u CROSS JOIN caps LEFT JOIN (FROM sums WHERE NOT after) s USING (n)
    LEFT JOIN (FROM done WHERE NOT after) b USING (n) LEFT JOIN (FROM done WHERE after) d USING (n)
), calendar AS (SELECT DISTINCT day FROM steps WHERE after),
ending AS (SELECT max(day) + INTERVAL 1 DAY AS closed FROM calendar),
daily AS MATERIALIZED (
    SELECT k.*, c.day, {{that_day}}, (f.n IS NOT NULL)::int AS t_funnel,
        coalesce(done_on <= c.day, false)::int AS s_funnel, {{so_far}},
        CASE WHEN t0 + INTERVAL 8 DAY <= closed AND t0 + INTERVAL 7 DAY < c.day + INTERVAL 1 DAY
            AND t0 + INTERVAL 8 DAY > c.day
            THEN coalesce(day_7, 0) END AS t_day_7,
        CASE WHEN t0 + INTERVAL 8 DAY <= c.day + INTERVAL 1 DAY THEN coalesce(max(day_7) OVER w, 0) END AS s_day_7
    FROM known k JOIN calendar c ON c.day >= t0::date CROSS JOIN caps CROSS JOIN ending
    LEFT JOIN (FROM steps WHERE after) s ON (s.n, s.day) = (k.n, c.day)
    LEFT JOIN done_in_a_day f ON (f.n, f.day) = (k.n, c.day)
    WINDOW w AS (PARTITION BY k.n ORDER BY c.day ROWS UNBOUNDED PRECEDING)
)
{{figures}}
"""


def _full_sql() -> str:
    capped = list(_NIGHTLY)

    def figures(prefix: str, view: str) -> str:
        moments = ", ".join(
            f"regr_avgy({x}, {u}), var_samp({x}), regr_avgx({x}, {u}), regr_slope({x}, {u})"
            for x, u in ((f"{prefix}_{name}", f"u_{name}") for name in _FULL)
        )
        return f"SELECT '{view}', day::text, grp, count(*), {moments} FROM daily GROUP BY day, ROLLUP (grp)"

    def each(template: str) -> str:
        return ", ".join(template.format(m=name, add="max" if name == "bought" else "sum") for name in capped)

    return _FULL_SQL.format(
        caps=each("quantile_cont({m}::double, 0.999) FILTER ({m} <> 0) AS cap_{m}"),
        before=each("least(coalesce(s.{m}, 0), cap_{m}) AS u_{m}"),
        that_day=each("least(coalesce({m}, 0), cap_{m}) AS t_{m}"),
        so_far=each("least(coalesce({add}({m}) OVER w, 0), cap_{m}) AS s_{m}"),
        figures=f"{figures('t', 'that_day')} UNION ALL {figures('s', 'so_far')}",
    )


class LogWorkload(NamedTuple):
    folder: Path
    user_count: int
    form: str = "plain"  # or nightly, or full
    files: str | None = None  # parquet or csv, to run straight from those
    has_giant: bool = False  # One user has a tenth of all events.

    @property
    def title(self) -> str:
        return f"{self.folder.name}, {self.form}" + (f", from {self.files}" if self.files else "")

    @property
    def home(self) -> Path:
        return self.folder / "home"

    @property
    def tiny(self) -> "LogWorkload":
        return self._replace(folder=self.folder / "tiny", user_count=20_000)

    @property
    def patterns(self) -> dict[str, str]:
        """Each table's files."""
        ending = self.files or "parquet"
        patterns = {name: f"{self.folder}/{name}/*.{ending}" for name in ("exposures", "events", "orders")}
        return patterns if self.form == "full" else {name: patterns[name] for name in ("exposures", "events")}

    @property
    def sources(self) -> dict[str, str]:
        """What `db.ab` is given for each table."""
        return self.patterns if self.files else {name: name for name in self.patterns}

    def generate(self) -> None:
        """Writes a file a day of each table, unless they are there already."""
        if self.tiny.user_count != self.user_count:
            self.tiny.generate()
        if not (self.folder / "complete").exists():
            self._write_parquet()
            (self.folder / "complete").touch()
        if self.files == "csv" and not (self.folder / "complete-csv").exists():
            for path in [*self.folder.glob("events/*.parquet"), *self.folder.glob("exposures/*.parquet")]:
                options = pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
                pyarrow.csv.write_csv(pq.read_table(path), path.with_suffix(".csv"), options)
            (self.folder / "complete-csv").touch()

    def _write_parquet(self) -> None:
        def write(name: str, day: int, rows: pa.Table) -> None:
            (self.folder / name).mkdir(parents=True, exist_ok=True)
            pq.write_table(rows, self.folder / name / f"{day:02}.parquet", compression="zstd")

        def moments(day: int, count: int) -> Any:
            return (FIRST_DAY + day).astype("M8[ms]") + np.sort(rng.integers(0, _DAY_MS, count))

        rng = np.random.default_rng(145)
        numbers = pa.array(rng.choice(2**40, self.user_count, replace=False)).cast(pa.string())
        ids = pc.binary_join_element_wise("user", numbers, "-")
        activity = rng.lognormal(0, 1.2, self.user_count)
        exposed = np.flatnonzero(rng.random(self.user_count) < 0.5)
        if self.has_giant:
            activity[exposed[0]] = activity.sum() / 9
        variants = pa.array(["control", "new"]).take(rng.integers(0, 2, self.user_count))
        exposures = rng.permutation(exposed.repeat(1 + rng.poisson(2, len(exposed))))
        for day, who in enumerate(np.array_split(exposures, EXPOSED_DAY_COUNT), DAY_COUNT - EXPOSED_DAY_COUNT):
            columns = {"user_id": ids.take(who), "variant": variants.take(who), "ts": moments(day, len(who))}
            write("exposures", day, pa.table(columns))
        for day in range(DAY_COUNT):
            counts = rng.multinomial(20 * self.user_count // DAY_COUNT, activity / activity.sum())
            who = rng.permutation(np.arange(self.user_count).repeat(counts))
            kinds = rng.choice(len(_SHARES), len(who), p=list(_SHARES.values()))
            is_purchase = kinds == list(_SHARES).index("purchase")
            amounts = pa.array(rng.lognormal(3, 1, len(who)).round(2) + 0.01, mask=~is_purchase)
            names = pa.array(list(_SHARES)).take(kinds)
            rows = pa.table({"user_id": ids.take(who), "ts": moments(day, len(who)), "event": names, "amount": amounts})
            write("events", day, rows)
            write("orders", day, rows.filter(is_purchase).drop_columns("event"))

    @property
    def day_count(self) -> int:
        return DAY_COUNT

    def load(self, db: shoal.Database, days: range | None = None) -> int:
        """Returns the rows loaded."""
        names = ("events", "exposures", "orders")
        paths = {
            name: [
                path for path in sorted(self.folder.glob(f"{name}/*.parquet")) if days is None or int(path.stem) in days
            ]
            for name in names
        }
        return sum(db.load(name, paths[name], partition_by="ts", **LAYOUT).rows for name in names if paths[name])

    def query(self, db: shoal.Database, **options: Any) -> Answer:
        sources = self.sources
        events: Any = sources["events"]
        if self.form == "full":
            events = {"log": events, "orders": sources["orders"]}
        if self.form != "plain":
            options |= {"cuped": "14d", "caps": "99.9%", "by_day": True}
        metrics = {"plain": _PLAIN, "nightly": _NIGHTLY, "full": _FULL}[self.form]
        [result] = db.ab(sources["exposures"], events, unit="user_id", metrics=metrics, **options).experiments
        if self.form != "full":  # Peers compute the plain figures, which a cap would change.
            return {("all", "", group): _figures(result, group, _PLAIN) for group in result["users"]}
        blocks = {(view, day["date"]): day[view] for day in result["days"] for view in ("so_far", "that_day")}
        answer: Answer = {
            (*key, group): _figures(block, group, _FULL) for key, block in blocks.items() for group in block["users"]
        }
        for key, block in blocks.items():
            answer[*key, None] = [block["metrics"][name]["new"]["difference"] for name in _FULL]
        return answer

    def queries(self, hint: str = "") -> dict[str, str]:
        if self.form == "full":
            return {"totals by day, then windows": _full_sql()}
        totals = """count(CASE WHEN event = 'view' THEN 1 END) AS views,
            count(CASE WHEN event = 'cart' THEN 1 END) AS carts,
            max(CASE WHEN event = 'purchase' THEN 1 ELSE 0 END) AS bought, coalesce(sum(amount), 0) AS revenue"""
        figures = ", ".join(f"avg(coalesce({name}, 0)), var_samp(coalesce({name}, 0))" for name in _PLAIN)
        # The best query also says what a planner would not work out: which events can matter.
        first = FIRST_DAY + DAY_COUNT - EXPOSED_DAY_COUNT
        events = f"""(SELECT * FROM events
            WHERE event IN ('view', 'cart', 'purchase') AND ts >= TIMESTAMP '{first} 00:00:00') e"""
        on = "a.user_id = e.user_id AND e.ts >= a.t0"
        return {
            "totals, then outer join": f"""
                WITH a AS ({_USERS}), totals AS (SELECT {hint} a.user_id AS who, {totals}
                    FROM {events} JOIN a ON {on} GROUP BY 1)
                SELECT 'all', '', grp, count(*), {figures} FROM a LEFT JOIN totals ON user_id = who GROUP BY grp""",
            "outer join, then totals": f"""
                WITH a AS ({_USERS}), users AS (SELECT grp, {totals} FROM a LEFT JOIN {events} ON {on}
                    GROUP BY a.user_id, grp)
                SELECT 'all', '', grp, count(*), {figures} FROM users GROUP BY grp""",
        }

    def polars_query(self, frames: Mapping[str, Any]) -> Any:
        import polars as pl

        event, variant, first = pl.col("event"), pl.col("variant"), FIRST_DAY + DAY_COUNT - EXPOSED_DAY_COUNT
        users = frames["exposures"].group_by("user_id").agg(grp=variant.min(), last=variant.max(), t0=pl.min("ts"))
        users = users.filter(pl.col("grp") == pl.col("last")).cache()
        events = frames["events"].filter(
            event.is_in(["view", "cart", "purchase"]), pl.col("ts") >= first.astype("M8[ms]")
        )
        counted = events.join(users.select("user_id", "t0"), on="user_id").filter(pl.col("ts") >= pl.col("t0"))
        totals = counted.group_by("user_id").agg(
            views=(event == "view").sum(),
            carts=(event == "cart").sum(),
            bought=(event == "purchase").max().cast(pl.Int8),
            revenue=pl.sum("amount"),
        )
        figures = [each for n in _PLAIN for each in (pl.mean(n).alias(f"m{n}"), pl.var(n).alias(f"v{n}"))]
        keys = pl.lit("all").alias("view"), pl.lit("").alias("day"), "grp"
        return users.join(totals, on="user_id", how="left").fill_null(0).group_by(keys).agg(pl.len(), *figures)

    def answer(self, rows: Iterable[Sequence[Any]]) -> Answer:
        """Puts a peer's rows in the form that `query` returns."""
        found = {tuple(row[:3]): np.array(row[3:], float) for row in rows}
        if self.form != "full":
            return {key: list(figures) for key, figures in found.items()}
        answer: Answer = {}
        for (view, day, group), figures in found.items():
            if group is not None:
                answer[view, day, group] = [figures[0], *figures[1:].reshape(-1, 4)[:, :2].ravel()]
            else:  # CUPED's difference, from the slope of both groups together
                gaps = (found[view, day, "new"] - found[view, day, "control"])[1:].reshape(-1, 4)
                answer[view, day, None] = list(gaps[:, 0] - figures[1:].reshape(-1, 4)[:, 3] * gaps[:, 2])
        return answer


def _figures(block: Any, group: str, names: Iterable[str]) -> list[Any]:
    own = [block["metrics"][name][group] for name in names]
    return [block["users"][group], *(each[figure] for each in own for figure in ("mean", "variance"))]


def log(parent: Path, scale: float, *, has_giant: bool = False) -> LogWorkload:
    name = f"ab-log-{scale:g}{'-giant' if has_giant else ''}"
    return LogWorkload(parent / name, round(1_000_000 * scale), has_giant=has_giant)
