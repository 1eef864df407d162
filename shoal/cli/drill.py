"""`shoal drill`."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from shoal.cli import common
from shoal.cli.output import Format, note, print_csv, print_json, print_table
from shoal.editlog.errors import InputError

_FOOTNOTE = "Recovery times are medians: the image, the log, and all of opening."


def drill(
    home: Annotated[
        Path | None, typer.Option(help="Rehearse on a copy of this home. Default: a generated one.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Repeat an earlier run. Default: a new seed.")] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="DRILL", help="Run only this drill. Repeatable.")] = None,
    faults: Annotated[int, typer.Option(min=0, help="Go on until this many faults have been injected.")] = 0,
    tasks: Annotated[int, typer.Option(min=0, help="Instead, have rival clients race for this many tasks.")] = 0,
    is_cluster: Annotated[
        bool, typer.Option("--cluster", help="Instead, fail three frontends and three ZooKeeper servers.")
    ] = False,
    failovers: Annotated[int, typer.Option(min=1, help="How many, with --cluster.")] = 10,
    lost_logs: Annotated[int, typer.Option(min=0, help="Instead, part a replicated home from its log this often.")] = 0,
    store_rounds: Annotated[
        int, typer.Option("--store", min=0, help="Instead, fail an object store and lose its writer this often.")
    ] = 0,
    kafka_count: Annotated[
        int, typer.Option("--kafka", min=0, help="Instead, give routine loads this many faults.")
    ] = 0,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Rehearse crashes and recovery on a copy. Exits 1 if anything is lost."""
    from shoal.drills import failover, kafka_faults, lost_log, rivals, run, store_faults

    seed = secrets.randbelow(10**6) if seed is None else seed
    footnote = _FOOTNOTE
    if sum(map(bool, (is_cluster, tasks, lost_logs, store_rounds, kafka_count, home or only or faults))) > 1:
        raise InputError(
            "--cluster, --tasks, --lost-logs, --store and --kafka each run alone. Leave the other options out."
        )
    rows: Sequence[run.DrillRow]
    with common.progress_on_stderr() as progress:
        if is_cluster:
            rows = run.summarise_by_fault(run.run_on_servers(failover.fail_over, failovers, seed, progress))
            footnote = (
                f"Writes resume after the median and the slowest time. A session lasts {failover.SESSION_SECONDS:g} s."
            )
        elif lost_logs:
            rows = run.summarise_by_fault(run.run_on_servers(lost_log.lose_log, lost_logs, seed, progress))
            footnote = "Each fault is refused at start-up, and then salvaged."
        elif store_rounds:
            rows = run.summarise_by_fault(run.run_on_servers(store_faults.fail_store, store_rounds, seed, progress))
            footnote = "A deleted home may lose the commits of its last second, and those are not counted."
        elif kafka_count:
            rows = run.summarise_by_fault(
                run.run_on_servers(kafka_faults.fail_routine_loads, kafka_count, seed, progress)
            )
            footnote = "Here those are messages."
        elif tasks:
            rows = run.summarise_by_fault(run.run_on_servers(rivals.race_for_tasks, tasks, seed, progress))
            footnote = f"Each fault meets {rivals.TASKS_PER_FAULT} tasks, and some replies are lost throughout."
        else:
            rows = [report.to_dict() for report in run.run_drills(home, seed, only or (), faults, progress)]
    failures = [failure for row in rows for failure in row["failures"]]
    if output is Format.JSON:
        totals = {key: sum(row[key] for row in rows) for key in ("faults", "lost")}
        print_json({"ok": not failures, **totals, "drills": rows})
    elif output is Format.CSV:
        print_csv(list(rows[0]), rows)
    else:
        header = [name.replace("_", " ") for name in rows[0]]
        print_table(header, [list({**row, "failures": len(row["failures"])}.values()) for row in rows])
        print(f"\nLost counts acknowledged commits. {footnote}")
    for failure in failures[:20]:
        note(f"Failed: {failure}")
    if failures:
        raise typer.Exit(1)
