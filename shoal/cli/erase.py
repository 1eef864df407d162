"""`shoal erase`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

import shoal
from shoal.cli import common
from shoal.cli.output import Format, confirm, note, print_record, printable
from shoal.recovery.paths import HomePaths
from shoal.recovery.startup import require_home


def erase(
    values: Annotated[list[str], typer.Argument(help="The people's ids, exactly as they are stored.")],
    column: Annotated[str, typer.Option(metavar="COL", help="Every table with this column is searched.")],
    is_confirmed: Annotated[bool, typer.Option("--yes", help="Go ahead without asking.")] = False,
    home: common.HomeOption = None,
    server: common.ServerOption = None,
    scheduler: common.SchedulerOption = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Remove people from every table, and from the disk. Says first what it will do."""
    if not server:
        require_home(HomePaths(common.require_home(home)))

    def run(*, dry_run: bool) -> "shoal.Erasure":
        with common.progress_on_stderr() as progress:
            shown: dict[str, Any] = {} if server else {"progress": progress}
            return database.erase(column, values, dry_run=dry_run, **shown)

    with (
        common.connect(server, home)
        if server
        else shoal.open(common.require_home(home), scheduler=scheduler) as database
    ):
        plan = run(dry_run=True)
        for table, row_count in plan.rows.items():
            note(f"Stored rows to erase in {table}: {row_count:,}.")
        note(f"Their views, and {plan.dictionaries:,} dictionaries, will be written again.")
        note(
            "The cache, the logs of queries and loads, and all retired files will be deleted. "
            "No restore will reach back before now."
        )
        for place in plan.not_reached:
            note(f"Not reached: {place}")
        if not is_confirmed:
            confirm()
        done = run(dry_run=False)
    for place in done.not_reached:
        if place not in plan.not_reached:
            note(f"Not reached: {place}")
    if output is Format.TABLE:
        print(printable(f"Stored rows erased: {sum(done.rows.values()):,}."))
    else:
        print_record(asdict(done), output)
