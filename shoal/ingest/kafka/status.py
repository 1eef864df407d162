"""How a routine load is doing, for SHOW, /metrics and the console."""

from typing import NamedTuple

from shoal.catalog.snapshot import Snapshot
from shoal.ingest.kafka.definition import RUNNING, STOPPED, RoutineLoad
from shoal.ingest.kafka.driver import Task
from shoal.ingest.kafka.loader import NOT_LOADED
from shoal.ingest.kafka.runner import Runner

NEED_SCHEDULE, CANCELLED = "NEED_SCHEDULE", "CANCELLED"


class JobStatus(NamedTuple):
    state: str
    reason: str = ""
    lag: dict[int, int] | None = None  # by partition. It is known only while this process runs the job.
    rate: float = 0  # in messages a second
    tasks: tuple[Task, ...] = ()
    trouble: str = ""  # that it is waiting to pass

    def reason_for(self, *, may_read: bool) -> str:
        place, is_of_message, _ = self.reason.partition(NOT_LOADED)
        return (
            f"{place}{NOT_LOADED}. Those who may READ its table see why."
            if is_of_message and not may_read
            else self.reason
        )


def status_of(runner: Runner, snapshot: Snapshot, load: RoutineLoad) -> JobStatus:
    definition = load.definition
    if definition.state != STOPPED and not snapshot.is_live(load.feed.table_id):
        return JobStatus(CANCELLED, "Its table was dropped. If that is recovered, the job goes on.")
    if definition.state != RUNNING:
        return JobStatus(definition.state, definition.reason)
    if (driver := runner.driver_of(load)) is None:
        return JobStatus(NEED_SCHEDULE, trouble="This process is not running it. `shoal serve` and `shoal consume` do.")
    lag = driver.lag(snapshot.offsets(load.feed)) if driver.ends else None
    return JobStatus(RUNNING, "", lag, driver.rate, tuple(driver.tasks), driver.trouble)
