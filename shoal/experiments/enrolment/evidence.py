"""What each bucket notes on the side, for the health checks. Groups go by their folded names."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field, replace

from shoal.experiments.stats.periods import BucketArrivals

SAMPLE_COUNT = 3


@dataclass
class Evidence:
    arrivals: list[BucketArrivals] = field(default_factory=list)
    # Assignment rows without an id, a group or a time, by experiment, group and reason.
    lost_rows: Counter[tuple[str | None, str, str]] = field(default_factory=Counter)
    # Users with an event before their assignment, by experiment, group and cohort.
    early_users: Counter[tuple[str | None, str, int]] = field(default_factory=Counter)
    # With a trigger: the users who could have met it and those who did, by experiment, group and cohort.
    assigned_users: Counter[tuple[str | None, str, int]] = field(default_factory=Counter)
    triggered_users: Counter[tuple[str | None, str, int]] = field(default_factory=Counter)
    # The same users by how long they took to meet it, as the number of times that a minute doubled.
    trigger_waits: Counter[tuple[str | None, str, int, int]] = field(default_factory=Counter)
    # In a switchback: steps from one period of a unit to its next, by experiment and whether the group changed.
    steps: Counter[tuple[str | None, bool]] = field(default_factory=Counter)
    in_two_groups: Counter[str | None] = field(default_factory=Counter)  # users, by experiment
    samples: dict[str | None, list[tuple[int, int]]] = field(default_factory=dict)  # some of those: bucket and slot

    def with_cohorts_of(self, later: "Evidence", experiments: Container[str | None]) -> "Evidence":
        """Takes what is counted by cohort from a later pass over these experiments."""
        counts = {
            name: Counter({key: n for key, n in getattr(self, name).items() if key[0] not in experiments})
            + getattr(later, name)
            for name in ("early_users", "assigned_users", "triggered_users", "trigger_waits")
        }
        return replace(self, **counts)

    def add(self, other: "Evidence") -> None:
        self.arrivals += other.arrivals
        self.lost_rows.update(other.lost_rows)
        self.early_users.update(other.early_users)
        self.assigned_users.update(other.assigned_users)
        self.triggered_users.update(other.triggered_users)
        self.trigger_waits.update(other.trigger_waits)
        self.steps.update(other.steps)
        self.in_two_groups.update(other.in_two_groups)
        for experiment, places in other.samples.items():
            self.samples[experiment] = sorted([*self.samples.get(experiment, ()), *places])[:SAMPLE_COUNT]
