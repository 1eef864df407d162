"""`shoal meta`: looking after the catalog."""

import json
from collections import deque
from typing import Annotated

import typer

from recovery.home import Home
from recovery.paths import HomePaths
from recovery.startup import require_home
from recovery.status import read_log, read_status
from shoal.cli import common
from shoal.cli.output import Format, print_csv, print_json, print_record, print_table

app = typer.Typer(no_args_is_help=True, help="Look after the catalog.")


@app.command()
def status(home: common.HomeOption = None, output: common.FormatOption = Format.TABLE) -> None:
    """Show what the catalog holds, and the state of its images and its log."""
    with Home(common.require_home(home), read_only=True) as catalog:
        print_record(read_status(catalog), output)


@app.command()
def checkpoint(home: common.HomeOption = None, output: common.FormatOption = Format.TABLE) -> None:
    """Write an image now, and trim the log."""
    paths = HomePaths(common.require_home(home))
    require_home(paths)
    with Home(paths.root) as catalog:
        print_record({"position": catalog.checkpoint()}, output)


@app.command()
def log(
    first: Annotated[int | None, typer.Option("--from", min=1, help="The first position to show.")] = None,
    last_count: Annotated[
        int | None, typer.Option("--last", min=1, help="Show only this many of the newest edits.")
    ] = None,
    home: common.HomeOption = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """List the edits that the log still holds."""
    entries = deque(read_log(HomePaths(common.require_home(home)), first), last_count)
    columns = ("position", "time", "edit", "fields")
    if output is Format.JSON:
        print_json(list(entries))
    elif output is Format.CSV:
        print_csv(columns, entries)
    else:
        rows = (
            (*list(each.values())[:3], _shortened(json.dumps(each["fields"], ensure_ascii=False))) for each in entries
        )
        print_table(columns, rows, left_count=4)


def _shortened(text: str) -> str:
    return text if len(text) <= 160 else f"{text[:157]}..."
