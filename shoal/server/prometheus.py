"""/metrics. It names no table and no user, so it needs no login."""

from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from shoal.editlog.errors import UnavailableError
from shoal.engine import Engine
from shoal.ingest.kafka.definition import PAUSED, RUNNING, all_loads
from shoal.ingest.kafka.status import NEED_SCHEDULE, status_of
from shoal.scheduling.compute_groups import all_groups
from shoal.scheduling.priority_queues import PRIORITIES
from shoal.server.leadership import Frontend
from shoal.server.load_log import SUCCESS

_SECONDS = (0.005, 0.02, 0.1, 0.5, 2, 10, 60, 600)


def _of_engine(engine: Engine) -> Iterator[Metric]:
    snapshot = engine.home.snapshot()
    counts = snapshot.counts()
    (lag, written_count, failed_count) = engine.home.checkpoint_lag()
    gauges = {
        **{
            name: (f"How many {name} the catalog has.", getattr(counts, name))
            for name in ("tables", "partitions", "tablets", "rowsets", "labels")
        },
        "catalog_memory_bytes": ("The size of the catalog's arrays.", counts.array_bytes),
        "prepared_transactions": ("Loads that wait for their second phase.", counts.prepared_loads),
        "log_position": ("The newest record that this frontend has.", snapshot.position),
        "log_lag_records": ("Records since the newest image, which a restart would replay.", lag),
        "damaged_images": ("Images that were passed over at start-up.", len(engine.home.recovered.damaged_images)),
        "is_leader": ("Whether this frontend writes.", not engine.home.read_only),
    }
    yield from (GaugeMetricFamily(f"shoal_{name}", text, value) for name, (text, value) in gauges.items())
    checkpoints = CounterMetricFamily(
        "shoal_checkpoints", "Images, since this frontend began to write.", labels=["outcome"]
    )
    checkpoints.add_metric(["written"], written_count)
    checkpoints.add_metric(["failed"], failed_count)
    jobs = GaugeMetricFamily("shoal_jobs", "Jobs that run, or wait at a priority.", labels=["state"])
    loads = [engine.admission.load(name) for name in all_groups(snapshot)]
    jobs.add_metric(["running"], sum(running for running, _ in loads))
    for level, name in enumerate(PRIORITIES):
        jobs.add_metric([name], sum(waiting[level] for _, waiting in loads))
    yield from (checkpoints, jobs)


def _of_routine_loads(engine: Engine) -> Iterator[Metric]:
    """A job is named by its id. Only the leader has these, since only it runs the jobs."""
    snapshot, prefix = engine.home.snapshot(), "shoal_routine_load"
    states = GaugeMetricFamily(f"{prefix}_state", "1 for the state that a job is in.", labels=["job", "state"])
    gauges = {
        "lag_messages": "How many offsets a running job is behind its topic.",
        "messages_per_second": "How fast it has read over the last ten seconds.",
        "tasks": "Its tasks at the moment.",
        "is_waiting": "Whether it is waiting for its brokers, or for the home.",
    }
    counters = {"messages": "Messages read.", "rows": "Rows loaded.", "rejected_messages": "Messages passed over."}
    families: list[GaugeMetricFamily | CounterMetricFamily] = [
        *(GaugeMetricFamily(f"{prefix}_{name}", text, labels=["job"]) for name, text in gauges.items()),
        *(CounterMetricFamily(f"{prefix}_{name}", text, labels=["job"]) for name, text in counters.items()),
    ]
    for load in [] if engine.home.read_only else all_loads(snapshot):
        status, totals, job = status_of(engine.routine_loads, snapshot, load), load.feed.totals, str(load.feed.id)
        if not load.has_ended(snapshot):
            for state in (NEED_SCHEDULE, RUNNING, PAUSED):
                states.add_metric([job, state], state == status.state)
            lag = None if status.lag is None else sum(status.lag.values())
            values = lag, status.rate, len(status.tasks), bool(status.trouble), totals.messages, totals.loaded_rows
            for family, value in zip(families, (*values, totals.rejected_messages), strict=True):
                if value is not None:
                    family.add_metric([job], value)
    yield from (states, *families)


class Metrics:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._latency = Histogram(
            "shoal_query_latency_seconds", "Of statements.", ["kind"], buckets=_SECONDS, registry=registry
        )
        self._errors = Counter("shoal_query_errors", "Statements that failed.", registry=registry)
        self._loads = Counter("shoal_load_transactions", "Loads over HTTP.", ["status"], registry=registry)
        self._rows = Counter("shoal_load_rows", "Rows that those loads have committed.", registry=registry)
        self._load_latency = Histogram("shoal_load_seconds", "Of those loads.", buckets=_SECONDS, registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        with suppress(UnavailableError), self._frontend.engine() as engine:
            yield from _of_engine(engine)
            yield from _of_routine_loads(engine)

    def note_query(self, kind: str, seconds: float, *, has_failed: bool) -> None:
        self._latency.labels(kind).observe(seconds)
        self._errors.inc(has_failed)

    def note_load(self, status: str, row_count: int, seconds: float | None) -> None:
        """A load of two phases is noted twice: as prepared, with its time, and then with its outcome."""
        self._loads.labels(status).inc()
        if status == SUCCESS:
            self._rows.inc(row_count)
        if seconds is not None:
            self._load_latency.observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)
