"""A frontend's size over time, wherever it was recorded."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from shoal.editlog.errors import InputError
from shoal.recovery.size_history import DAY_MS, Day

Floats = NDArray[np.float64]
GROWTH_DAYS = 30  # over which the top growers are compared


def to_date(day: float) -> date:
    return date(1970, 1, 1) + timedelta(days=int(day))


def ask_for_replicas(where: str) -> InputError:
    return InputError(
        f"{where} counts tablets on each backend, so it counts every replica. Say how many each tablet has, as in "
        "--replicas 3; or use SHOW PROC '/statistic', which counts tablets."
    )


class Grower(TypedDict):
    """A table or a database that is gaining tablets."""

    name: str
    tablets: int
    tablets_per_day: float
    is_estimate: NotRequired[bool]  # It was too small to be listed at the start of those days.


@dataclass
class SampleHistory:
    """Samples in any order. NaN marks a missing value."""

    name: str
    times: Floats  # days since 1970
    tablets: Floats
    heap_bytes: Floats | None = None
    heap_limit_bytes: float | None = None
    largest: list[tuple[float, dict[str, int]]] = field(default_factory=list)  # tablets by table or database, in time
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of_days(cls, name: str, days: list[Day]) -> "SampleHistory":
        times, tablets = np.array([(day.time_ms / DAY_MS, day.tablets) for day in days]).T
        return cls(name, times, tablets, largest=[(day.time_ms / DAY_MS, day.largest) for day in days if day.largest])

    def daily(self) -> tuple[Floats, Floats]:
        """Each day that has samples, and its last count. A count of zero is a frontend that was still starting."""
        [valid] = np.nonzero(self.tablets > 0)
        order = valid[np.lexsort((self.tablets[valid], self.times[valid]))]
        days = np.floor(self.times[order])
        is_last = np.diff(days, append=np.inf) > 0
        return days[is_last], self.tablets[order][is_last]

    def top_growers(self, count: int = 10) -> tuple[list[Grower], int | None]:
        """Also returns the days that they are compared over.

        A sample lists only the largest. Newcomers to that list share the growth that the others do not explain.
        """
        samples = sorted(self.largest, key=lambda sample: sample[0])
        if len(samples) < 2 or samples[-1][0] - samples[0][0] < 1:
            return [], None
        now, newest = samples[-1]
        then, oldest = next((each for each in reversed(samples) if each[0] <= now - GROWTH_DAYS), samples[0])
        gains = {name: float(tablets - oldest[name]) for name, tablets in newest.items() if name in oldest}
        newcomers = {name: tablets for name, tablets in newest.items() if name not in oldest}
        before, after = (self.tablets[np.abs(self.times - time).argmin()] for time in (then, now))
        unexplained = float(np.nan_to_num(after - before)) - sum(gains.values())
        # A list that was not full had every name, and a full one had all that were larger than its last.
        most_before = min(oldest.values(), default=0) if len(oldest) >= len(newest) else 0
        for name, tablets in newcomers.items():
            share = unexplained * tablets / max(sum(newcomers.values()), 1)
            gains[name] = min(max(share, tablets - most_before), tablets)
        growers = list[Grower]()
        for name in sorted((name for name in gains if gains[name] > 0), key=lambda name: -gains[name])[:count]:
            growers.append({"name": name, "tablets": newest[name], "tablets_per_day": gains[name] / (now - then)})
            if name in newcomers and most_before:
                growers[-1]["is_estimate"] = True
        return growers, round(now - then)


_CLUSTER_LABELS = ("cluster", "cluster_name", "job", "namespace")
# Many other metrics have tablets in their names, such as the number that are being repaired.
_TABLET_COUNT = re.compile(r"(\w+_fe_|shoal_|\w+:)?tablets?(_num|_count|_total)?")


def read_prometheus(name: str, content: bytes, replicas: float | None) -> SampleHistory:
    """The saved answer of /api/v1/query_range: tablets, and the used heap if the query has it too."""
    tablets: dict[str, dict[float, float]] = defaultdict(dict)  # by backend
    heap: dict[float, float] = {}
    is_replicas, unnamed_count = False, 0
    clusters = set[str]()
    try:
        for series in json.loads(content)["data"]["result"]:
            labels, metric = series["metric"], series["metric"].get("__name__", "")
            is_count = bool(_TABLET_COUNT.fullmatch(metric)) or labels.get("type") == "tablet_count"
            if metric == "jvm_heap_size_bytes" and labels.get("type") == "used":
                target = heap
            elif not metric or is_count:
                target = tablets[labels.get("backend", "")]
                if metric.endswith("_fe_tablet_num") or "backend" in labels:
                    is_replicas = True
                elif not metric:
                    unnamed_count += 1
            else:
                continue
            clusters.add(" ".join(f"{key}={labels[key]}" for key in _CLUSTER_LABELS if key in labels))
            for seconds, text in series["values"]:  # several frontends report the same; the leader's is the highest
                if np.isfinite(value := float(text)):
                    target[float(seconds)] = max(value, target.get(float(seconds), 0))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{name} is not the answer to a Prometheus range query ({error!r}). Save the JSON of /api/v1/query_range."
        ) from error
    if len(named := sorted(clusters - {""})) > 1:
        raise InputError(f"{name} has the series of several clusters: {named[0]}, and {named[1]}. Query one of them.")
    if not tablets or unnamed_count > 1:
        problem = "several series, and it is unclear which counts tablets" if tablets else "no series of tablets"
        raise InputError(
            f"{name} has {problem}. "
            "Query doris_fe_tablet_num or starrocks_fe_tablet_num, or one series that is the number of tablets."
        )
    if is_replicas and replicas is None:
        raise ask_for_replicas(name)
    seconds = sorted({moment for each in tablets.values() for moment in each})
    totals = np.array([[each.get(moment, 0) for moment in seconds] for each in tablets.values()]).sum(axis=0)
    heaps = np.array([heap.get(moment, np.nan) for moment in seconds]) if heap else None
    history = SampleHistory(name, np.array(seconds) / 86_400, totals / (replicas or 1), heaps)
    if replicas is None:
        history.notes.append("The series is taken as tablets. If it is a sum over backends, give --replicas.")
    return history
