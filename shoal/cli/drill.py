"""`shoal drill`."""

import secrets
from pathlib import Path
from typing import Annotated

import typer

from shoal.cli import common
from shoal.cli.output import Format, note, print_csv, print_json, print_table


def drill(
    home: Annotated[
        Path | None, typer.Option(help="Rehearse on a copy of this home. Default: a generated one.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Repeat an earlier run. Default: a new seed.")] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="DRILL", help="Run only this drill. Repeatable.")] = None,
    faults: Annotated[int, typer.Option(min=0, help="Go on until this many faults have been injected.")] = 0,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Rehearse crashes and recovery on a copy. Exits 1 if anything is lost."""
    from shoal.drills.run import run_drills

    with common.progress_on_stderr() as progress:
        reports = run_drills(home, secrets.randbelow(10**6) if seed is None else seed, only or (), faults, progress)
    rows = [report.to_dict() for report in reports]
    failures = [failure for report in reports for failure in report.failures]
    if output is Format.JSON:
        totals = {key: sum(row[key] for row in rows) for key in ("faults", "lost")}
        print_json({"ok": not failures, **totals, "drills": rows})
    elif output is Format.CSV:
        print_csv(list(rows[0]), rows)
    else:
        header = [name.replace("_", " ") for name in rows[0]]
        print_table(header, [list((row | {"failures": len(row["failures"])}).values()) for row in rows])
        print("\nLost counts acknowledged commits. Recovery times are medians: the image, the log, and all of opening.")
    for failure in failures[:20]:
        note(f"Failed: {failure}")
    if failures:
        raise typer.Exit(1)
