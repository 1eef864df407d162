"""`shoal consume`."""

import signal
from typing import Annotated

import typer

import shoal
from shoal.cli import common
from shoal.cli.output import note
from shoal.recovery.paths import HomePaths
from shoal.recovery.startup import require_home


def consume(
    jobs: Annotated[
        list[str] | None, typer.Argument(help="Routine loads, as NAME or DATABASE.NAME. Default: all.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Go on with new messages, until interrupted.")] = False,
    home: common.HomeOption = None,
    scheduler: common.SchedulerOption = None,
) -> None:
    """Run routine loads without a server, until they have what their Kafka topics hold."""
    require_home(HomePaths(root := common.require_home(home)))
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with shoal.open(root, scheduler=scheduler) as database, common.progress_on_stderr() as progress:
            if not database.catalog.snapshot().feeds():
                raise shoal.InputError("There is no routine load. Make one with `shoal sql` and CREATE ROUTINE LOAD.")
            row_count = database.consume(*jobs or (), follow=follow, progress=progress)
        print(f"Rows loaded: {row_count:,}.")
    except KeyboardInterrupt:
        if not follow:
            raise
        note("Stopped. The next run goes on from here.")
    finally:
        signal.signal(signal.SIGTERM, earlier)
