"""What the benchmarks share: timing, memory, fresh processes and the report. Memory figures need Linux."""

import argparse
import multiprocessing
import os
import platform
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from shoal.capacity.machine import resident_bytes
from shoal.cli.output import print_table

Result = TypeVar("Result")


def timed(work: Callable[[], Result]) -> tuple[float, Result]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def median_seconds(work: Callable[[], object], run_count: int = 3) -> float:
    return statistics.median(timed(work)[0] for _ in range(run_count))


def memory_bytes(field: str, process: int | str = "self") -> int:
    """A line of the kernel's status file, such as RssAnon or VmRSS."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def in_new_process(work: Callable[..., Result], *arguments: Any) -> tuple[Result, int]:
    """The result, and the process's peak anonymous memory, sampled every 10 ms."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process = pool.submit(os.getpid).result()
        future, peak_bytes = pool.submit(work, *arguments), 0
        while not wait([future], timeout=0.01).done:
            peak_bytes = max(peak_bytes, memory_bytes("RssAnon", process))
        return future.result(), peak_bytes


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def report(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title} ({os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()})\n")
    print_table(header, rows)
    sys.stdout.flush()


def run_benchmarks(description: str | None, benchmarks: Mapping[str, Callable[[Path, float], None]]) -> None:
    """Each gets a folder for its data, and a scale."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        benchmarks[name](options.folder.resolve(), options.scale)


class MemoryCap:
    """Watches a process and its children, and kills it if they pass a limit together, as a container would."""

    def __init__(self, process: "subprocess.Popen[bytes]", limit_bytes: int) -> None:
        self._process, self._limit_bytes, self.peak_bytes = process, limit_bytes, 0
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "MemoryCap":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_over.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._is_over.wait(0.05) and self._process.poll() is None:
            with suppress(OSError):  # a thread has ended
                lists = Path(f"/proc/{self._process.pid}/task").glob("*/children")
                family = [str(self._process.pid), *(child for each in lists for child in each.read_text().split())]
                self.peak_bytes = max(self.peak_bytes, sum(map(resident_bytes, family)))
            if self.peak_bytes > self._limit_bytes:
                self._process.kill()
