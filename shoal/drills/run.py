"""Runs the drills in rounds, each on a differently aged home, and sums up."""

import logging
import random
import statistics
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import TypedDict

from shoal.catalog.registers import Register, change_register
from shoal.drills import damage, kills, mishaps, old_files, power
from shoal.drills.harness import DrillStage, Trial
from shoal.editlog.errors import InputError, ShoalError, UnavailableError
from shoal.recovery.copies.backup import back_up
from shoal.recovery.home import Home
from shoal.recovery.paths import HomePaths
from shoal.recovery.progress import Progress, silent
from shoal.recovery.store.scratch import Scratch

DRILLS: dict[str, Callable[[DrillStage, random.Random], Iterable[Trial]]] = {
    "failpoints": kills.kill_at_failpoints,
    "random-kills": kills.kill_at_random,
    "power-loss": power.lose_power,
    "damage": damage.damage_files,
    "damaged-shard": old_files.damage_reused_shards,
    "cooling": old_files.kill_while_cooling,
    "packing": old_files.kill_while_packing,
    "damaged-cache": damage.damage_cache,
    "damaged-index": damage.damage_index,
    "full-disk": mishaps.fill_disk,
    "failed-sync": mishaps.fail_syncs,
    "clock-step": mishaps.step_clock,
    "second-writer": mishaps.start_second_writer,
    "backup-restore": mishaps.back_up_and_restore,
}


class DrillRow(TypedDict):
    """A line of what `shoal drill` prints."""

    drill: str
    faults: int
    lost: int
    failures: list[str]


class RecoveryRow(DrillRow):
    """The line of a drill that reopens a home. All its times but the slowest are medians."""

    image_ms: float
    replay_ms: float
    open_ms: float
    slowest_open_ms: float
    seed: int


class ServerRow(DrillRow, total=False):
    """The line of a fault among servers. It has times only if the drill waits for writes to resume."""

    resume_s: float
    slowest_resume_s: float


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 2)


@dataclass
class DrillReport:
    name: str
    seed: int
    trials: list[Trial] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def to_dict(self) -> RecoveryRow:
        timings = [trial.seconds for trial in self.trials if trial.seconds] or [(0.0, 0.0, 0.0)]
        image, replay, whole = zip(*timings, strict=True)
        return {
            "drill": self.name,
            "faults": len(self.trials),
            "lost": sum(trial.lost for trial in self.trials),
            "failures": self.failures,
            "image_ms": _milliseconds(statistics.median(image)),
            "replay_ms": _milliseconds(statistics.median(replay)),
            "open_ms": _milliseconds(statistics.median(whole)),
            "slowest_open_ms": _milliseconds(max(whole)),
            "seed": self.seed,
        }


@contextmanager
def _without_warnings() -> Iterator[None]:
    """The victims' warnings are about faults that were meant."""
    logger = logging.getLogger("shoal")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _run_round(folder: Path, original: Path | None, seed: int, reports: list[DrillReport]) -> Iterator[Trial]:
    stage = DrillStage(folder, original, random.Random(seed))
    for report in reports:
        repeat = f"--seed {seed} --only {report.name}"
        try:
            for trial in DRILLS[report.name](stage, random.Random(f"{seed} {report.name}")):
                report.trials.append(trial)
                report.failures += [f"{trial.fault}: {failure} ({repeat})" for failure in trial.failures]
                yield trial
        except ShoalError as error:
            report.failures.append(f"the drill could not go on: {error} ({repeat})")


def summarise_by_fault(trials: Sequence[Trial]) -> list[ServerRow]:
    rows = []
    for fault in dict.fromkeys(each.fault for each in trials):
        own = [each for each in trials if each.fault == fault]
        row: ServerRow = {
            "drill": fault,
            "faults": len(own),
            "lost": sum(each.lost for each in own),
            "failures": [f"{fault}: {text}" for each in own for text in each.failures],
        }
        if trials[0].resume_seconds:  # The first trial decides for all, so that every row has the same columns.
            seconds = [each.resume_seconds or 0 for each in own]
            row["resume_s"] = round(statistics.median(seconds), 2)
            row["slowest_resume_s"] = round(max(seconds), 2)
        rows.append(row)
    return rows


def run_on_servers(
    drill: Callable[[Path, int, random.Random], Generator[Trial]], size: int, seed: int, progress: Progress = silent
) -> list[Trial]:
    """Stops at the first failure. The seed fixes the faults, but not where they find the servers."""
    trials: list[Trial] = []
    with Scratch() as scratch, _without_warnings():
        try:
            with closing(drill(scratch.path.resolve(), size, random.Random(seed))) as running:
                for trial in running:
                    trials.append(trial)
                    progress("Injecting faults", len(trials), None)
                    if trial.failures:
                        break
        except UnavailableError as error:
            trials.append(Trial("the drill could not go on", failures=[str(error)]))
    return trials


def run_drills(
    home: Path | None, seed: int, only: Sequence[str] = (), fault_count: int = 0, progress: Progress = silent
) -> list[DrillReport]:
    """Runs one round, or as many as it takes to inject `fault_count` faults. Round n has the seed `seed + n`."""
    if unknown := [name for name in only if name not in DRILLS]:
        raise InputError(f"There is no drill {unknown[0]}. The drills are: {', '.join(DRILLS)}.")
    reports = [DrillReport(name, seed) for name in DRILLS if name in only or not only]

    with Scratch() as scratch, _without_warnings():
        folder, original = scratch.path.resolve(), None
        if home is not None:
            original = Path(back_up(HomePaths(home), HomePaths(folder / "original"), progress, is_kept=False).path)
            with Home(original, background=False) as copy:  # No trial may cool its files to the user's store.
                change_register(copy, Register.STORAGE_POLICIES, dict.clear)
        done = 0
        for round_seed in count(seed):
            with Scratch(folder) as own:
                for _ in _run_round(own.path, original, round_seed, reports):
                    done += 1
                    progress("Injecting faults", done, fault_count or None)
            if done >= fault_count or any(report.failures for report in reports):
                break
    return reports
