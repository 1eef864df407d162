"""Keeps a whole server within its memory. Near the limit no more jobs start, and nearer still the largest is ended."""

from collections.abc import Callable

from shoal.capacity.units import format_bytes
from shoal.native.allocators import give_back_memory
from shoal.recovery.periodic_task import PeriodicTask
from shoal.scheduling.admission import Admission

_PERIOD_SECONDS = 0.02
_HOLDING_SHARE, _CANCELLING_SHARE = 0.65, 0.8  # what is left is for what a job takes before it notices
_LAST_SHARE = 0.9
_NOTICING_PERIODS = 10


class MemoryGuard:
    def __init__(
        self, admission: Admission, limit_bytes: int, measure: Callable[[], int], release: Callable[[], None]
    ) -> None:
        """`release` lets go of memory that is only kept for later."""
        self._admission, self._limit_bytes, self._measure, self._release = admission, limit_bytes, measure, release
        self._pause_count = self._look_count = 0
        self._task = PeriodicTask("memory", self.look, _PERIOD_SECONDS)
        self._task.start()

    def close(self) -> None:
        self._task.stop()

    def look(self) -> None:
        share = self._measure() / self._limit_bytes
        self._look_count = self._look_count + 1 if share > _HOLDING_SHARE else 0
        if self._look_count % _NOTICING_PERIODS == 1:
            self._release()
            give_back_memory()
            share = self._measure() / self._limit_bytes
        self._admission.is_short_of_memory = share > _HOLDING_SHARE
        self._pause_count -= 1
        # Until the last moment, a job that is alone may go on, and one that was cancelled has time to let go.
        may_cancel = self._pause_count <= 0 and len(self._admission.jobs) > 1
        if share > (_CANCELLING_SHARE if may_cancel else _LAST_SHARE):
            self._pause_count = _NOTICING_PERIODS
            self._cancel_largest()

    def _cancel_largest(self) -> None:
        """Of jobs that cannot say what they have, the least urgent and then the youngest goes."""
        jobs = {job: started for job, started in self._admission.jobs.copy().items() if not job.is_cancelled}
        if jobs:
            largest = max(jobs, key=lambda job: (job.memory_bytes() >> 24, job.resources.priority, jobs[job]))
            largest.cancel(
                f"The work was cancelled, as the server is near its memory limit of {format_bytes(self._limit_bytes)}. "
                + ("Narrow it down, or try again later." if len(jobs) > 1 else "Split it up, or raise --memory.")
            )
