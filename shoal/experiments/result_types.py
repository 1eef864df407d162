"""The shape of an A/B result. Its parts are plain dicts, since users index them and get them as JSON.

docs/ab.md describes the fields. A figure that is undefined is None.
"""

from typing import NotRequired, Required, TypedDict

ConfidenceInterval = list[float]  # the low end, then the high end


class GroupFigures(TypedDict, total=False):
    """One metric in one group."""

    users: Required[int]
    mean: Required[float | None]
    variance: Required[float | None]
    # Every group that is compared with a control has these.
    difference: float | None
    interval: ConfidenceInterval | None
    lift: float | None
    lift_interval: ConfidenceInterval | None
    p: float | None
    # A comparison in a whole experiment or in a split has these too. One in a day gets no verdict.
    p_holm: float | None
    test: str | None
    more_users_needed: int | None
    verdict: str
    possible_difference: ConfidenceInterval | None
    possible_lift: ConfidenceInterval | None
    detectable_difference: float | None
    detectable_lift: float | None
    chance_to_beat: float | None
    expected_loss: float | None  # as a lift
    # Only a guardrail has these. The harm is the end of its interval, in the units of its margin.
    guardrail: str
    possible_harm: float | None
    # With CUPED or a ramp, the means that are compared are not the plain ones.
    adjusted_mean: float | None
    adjusted_control_mean: float | None
    unadjusted_difference: float | None
    # Only CUPED gives these.
    variance_saved: float | None
    covariate_p: float | None
    # Only a bucket has these. Any set of buckets can be rolled up from them.
    total: float | None
    denominator_total: float | None


class ResultBlock(TypedDict):
    """The results for one set of users: a whole experiment, a split, a day or a bucket."""

    users: dict[str, int]  # by group, with the control first
    clusters: NotRequired[dict[str, int]]
    users_with_events: dict[str, int]
    share_with_events: float
    srm_p: float | None  # of the test for a sample ratio mismatch
    metrics: dict[str, dict[str, GroupFigures]]  # by metric, and then by group


class SplitResult(ResultBlock):
    by: str
    value: str | int | None
    failed_checks: list[str]


class BucketResult(ResultBlock):
    bucket: int


class PhaseResult(ResultBlock):
    """Of the users who were assigned in one phase."""

    name: str
    start: str
    planned_shares: dict[str, float]


class DayResult(TypedDict):
    date: str
    so_far: ResultBlock
    that_day: ResultBlock


# A stretch of days on which users were assigned in the same shares. `from` cannot be an attribute of a class.
Period = TypedDict("Period", {"from": str, "to": str, "users": dict[str, int], "is_compared": bool})


class Ramp(TypedDict):
    """An experiment has periods only if its split changed, or was planned to."""

    periods: NotRequired[list[Period]]


class MeasuredExperiment(ResultBlock, Ramp):
    """What is known of an experiment before its health is checked."""

    name: str | None
    control: str | None
    planned_shares: dict[str, float]
    equal_shares_assumed: bool
    splits: list[SplitResult]


class Health(TypedDict):
    health: dict[str, list[str]]  # the findings of each check that ran
    failed_checks: list[str]
    not_checked: dict[str, str]  # the reason, for each check that could not run


class Outlook(TypedDict):
    """What it will take to decide."""

    metric: str  # the one that is waited for
    basis: str  # What is to be found: the lift that was "expected" or is "observed", or a guardrail's "margin".
    lift: float | None
    more_users: int  # in all groups together
    users_per_day: float | None  # in the last week
    days: int | None
    date: str | None


class Verdict(TypedDict):
    verdict: str
    reason: str


class Tested(TypedDict):
    """A test of whether one lift varies."""

    metric: str
    group: str
    p: float | None
    p_holm: float | None
    differs: bool


class Heterogeneity(Tested):
    by: str


class Fading(Tested):
    users: int  # who have had both stretches
    early_lift: float | None
    late_lift: float | None


class Interaction(Tested):
    experiment: str
    users: int  # who are in both
    lifts: dict[str, float | None]  # by group of the other experiment


class JudgedExperiment(MeasuredExperiment, Health):
    verdicts: dict[str, Verdict]  # for each group but the control
    has_ended: bool
    counted_to: str | None  # the last day of its events, where the run had to look that up
    outlook: dict[str, Outlook]  # for the groups that are still unclear, where it can be told
    warnings: list[str]


class Triggered(TypedDict):
    assigned: dict[str, int]  # by group
    triggered: dict[str, int]
    p: float | None  # of the test that all groups meet the trigger equally often


class OptionalParts(TypedDict):
    """An experiment has these only if the run asked for them."""

    caps: NotRequired[dict[str, list[float | None]]]  # by metric; a ratio has a cap for each of its two parts
    trigger: NotRequired[Triggered]
    days: NotRequired[list[DayResult]]
    buckets: NotRequired[list[BucketResult]]
    phases: NotRequired[list[PhaseResult]]
    heterogeneity: NotRequired[list[Heterogeneity]]
    fading: NotRequired[list[Fading]]
    interactions: NotRequired[list[Interaction]]
    # In a programme, each experiment has its own. The rows are those of the pass that it shared with others.
    settings: NotRequired["RunSettings"]
    rows: NotRequired[dict[str, "RowAccount"]]


class ExperimentResult(JudgedExperiment, OptionalParts):
    """An entry of a result's `experiments`."""


class RowAccount(TypedDict):
    """What became of the rows of one input."""

    read: int
    used: int
    dropped: dict[str, int]  # by reason
    sources: NotRequired[dict[str, "RowAccount"]]  # of the events, if their sources have names


class MetricDefinition(TypedDict):
    sql: str
    kind: str
    role: str
    better: str | None
    covariate: str | None
    delay: str | None
    window: str | None  # its own
    cap: str | None
    margin: str | None
    is_proportion: bool  # Each user's value is 0 or 1.
    description: str | None


RunSettings = TypedDict(
    "RunSettings",
    {
        "programme": str | None,
        "assignments": str,
        "events": str,
        "unit": str | None,
        "assigned_at": str | None,
        "event_time": str | None,
        "from": str | None,
        "to": str | None,
        "start": str | None,
        "end": str | None,
        "window": str | None,
        "users": str | None,
        "cluster": str | None,
        "switchback": str | None,
        "washout": str | None,
        "fading": str | None,
        "hypothesis": str | None,
        "expected_lift": float | None,
        "alpha": float,
        "one_sided": bool,
        "prior": list[float] | None,
        "accept_checks": list[str],
        "position": int | None,
        "where": str | None,
        "trigger": str | None,
        "fail_on": list[str],
        "by_day": bool,
        "timezone": str | None,
        "sequential": bool,
        "planned_users": int | None,
        "metrics": dict[str, MetricDefinition],
    },
)


class Absence(TypedDict):
    """An experiment of a programme that has no results."""

    name: str
    status: str  # "failed", or "waiting" for its first users
    reason: str
    may_quote_rows: bool  # Such a reason is not kept in the history, where it would outlive an erasure.


class ResultDict(TypedDict):
    experiments: list[ExperimentResult]
    rows: dict[str, RowAccount]  # by input
    guesses: list[str]
    warnings: list[str]
    settings: RunSettings
    absent: list[Absence]
    alarms: list[str]  # what `fail_on` asked to be told of
