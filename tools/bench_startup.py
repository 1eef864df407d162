"""Two small figures: assigning users from their ids, and the whole `shoal ab` command."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

import shoal
from tools import example_data
from tools.measure import median_seconds, report

_SDK_COUNT = 50_000
_LIBRARIES = "lmdb, msgpack, numba, numpy, pyarrow.parquet, rich.cells, scipy.special, sqlglot, typer"


def bench_assign(scale: float) -> None:
    from growthbook import Experiment, GrowthBook
    from growthbook.core import gbhash

    def run_sdk(ids: list[str]) -> list[object]:
        book, experiment, groups = GrowthBook(), Experiment(key="e", variations=["A", "B", "C"], hashVersion=2), []
        for each in ids:
            book.set_attributes({"id": each})
            groups.append(book.run(experiment).value)
        return list(groups)

    numbers, rows = pa.array(np.random.default_rng(0).integers(0, 2**40, round(10_000_000 * scale))), []
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "experiments.toml")).write_text('[experiments.e]\ngroups = ["A", "B", "C"]\n')
        for kind, ids in (("integers", numbers), ("text", numbers.cast(pa.string()))):
            few = [str(each) for each in ids[:_SDK_COUNT].to_pylist()]
            if shoal.assign(file, ids[:_SDK_COUNT])["e"].to_pylist() != run_sdk(few):
                raise SystemExit("GrowthBook and Shoal disagree.")
            ours = len(ids) / median_seconds(partial(shoal.assign, file, ids))
            works = partial(run_sdk, few), partial(lambda texts: [gbhash("e", each, 2) for each in texts], few)
            theirs = [len(few) / median_seconds(work) for work in works]
            rows.append((kind, f"{ours:,.0f}", *(f"{rate:,.0f} ({ours / rate:,.0f}x)" for rate in theirs)))
    report("Users assigned a second, on one core", ("ids", "Shoal", "GrowthBook.run", "its hash alone"), rows)


def bench_command(globox: Path | None) -> None:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # pip compiles what it installs

    def seconds(*arguments: str | Path) -> float:
        run = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True, env=environment)
        run()
        return median_seconds(run, 7)

    with tempfile.TemporaryDirectory() as folder:
        if globox is None:
            example_data.write_example(Path(folder))
            inputs = [
                f"{folder}/assignments.csv",
                f"{folder}/events.csv",
                "--unit=user_id",
                "--metric=m=sum(amount)",
            ]
        else:
            inputs = [
                f"{globox}/groups.csv",
                f"{globox}/activity.csv",
                "--unit=uid",
                "--control=A",
                "--metric=m=sum(spent)",
            ]
        command = "-m", "shoal", "ab", *inputs, "--metric=any=count(*) > 0"
        whole, imports = seconds(*command), seconds("-c", f"import {_LIBRARIES}")

        def compiling() -> None:
            fresh = environment | {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
            subprocess.run([sys.executable, *command], check=True, capture_output=True, env=fresh)

        first = median_seconds(compiling, 5)
    rows = [(f"{whole:.2f}", f"{imports:.2f}", f"{whole / imports:.2f}x", f"{first:.2f}")]
    report("The whole command, in seconds", ("shoal ab", "importing its libraries", "ratio", "after installing"), rows)
