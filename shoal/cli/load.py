"""`shoal load`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

import shoal
from shoal.cli import common
from shoal.cli.output import Format, note, print_record, printable

_MAX_LISTED_COUNT = 5


def load(
    table: Annotated[str, typer.Argument(help="TABLE or DB.TABLE. It is created if it is new.")],
    files: Annotated[list[str], typer.Argument(help="CSV, JSON, Parquet, BOOK.xlsx[#SHEET], zips, folders, globs.")],
    label: Annotated[str | None, typer.Option(help="Names this load, which is then known by that alone.")] = None,
    again: Annotated[bool, typer.Option("--again", help="Load even if this content was loaded before.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the partitions that get rows.")] = False,
    task_key: Annotated[str | None, typer.Option(help="Of loads with the same key, only one commits.")] = None,
    bucket_by: Annotated[list[str] | None, typer.Option(metavar="COL", help="The column to hash: the user id.")] = None,
    buckets: Annotated[
        int | None, typer.Option(metavar="N", help="Default: the group's, or 16 and up by size.")
    ] = None,
    colocate_with: Annotated[str | None, typer.Option(metavar="GROUP", help="Tables of a group join by slot.")] = None,
    partition_by: Annotated[str | None, typer.Option(metavar="COL", help="A date, time or integer column.")] = None,
    partition_unit: Annotated[str | None, typer.Option(help="hour, day, month, year, or a width for integers.")] = None,
    types: common.TypesOption = None,
    exclude: Annotated[list[str] | None, typer.Option(metavar="COL", help="A column to leave out. Repeatable.")] = None,
    decimal: common.DecimalOption = None,
    date_order: common.DateOrderOption = None,
    home: common.HomeOption = None,
    server: common.ServerOption = None,
    scheduler: common.SchedulerOption = None,
    compute_group: common.GroupOption = None,
    priority: common.PriorityOption = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Load files into a table: all or nothing, and only once."""
    column_types = common.parse_pairs("--type", types, "zip=text")
    with (
        common.connect(server, home)
        if server
        else shoal.open(common.require_home(home), scheduler=scheduler) as database
    ):
        with common.progress_on_stderr() as progress:
            shown: dict[str, Any] = {} if server else {"progress": progress}
            receipt = database.load(
                table,
                files,
                label=label,
                again=again,
                overwrite=overwrite,
                bucket_by=bucket_by,
                buckets=buckets,
                colocate_with=colocate_with,
                partition_by=partition_by,
                partition_unit=partition_unit,
                types=column_types,
                exclude=exclude,
                decimal=decimal,
                date_order=date_order,
                task_key=task_key,
                compute_group=compute_group,
                priority=priority,
                **shown,
            )
        for line in receipt.guesses:
            note(line)
        for name in receipt.skipped[:_MAX_LISTED_COUNT]:
            note(f"Skipped {name}, which was loaded before.")
        if len(receipt.skipped) > _MAX_LISTED_COUNT:
            note(f"Skipped {len(receipt.skipped) - _MAX_LISTED_COUNT:,} more files that were loaded before.")
        if output is not Format.TABLE:
            print_record(asdict(receipt), output)
        elif receipt.duplicate:
            if task_key:
                remedy = "give another --task-key"
            elif label:
                remedy = "give another --label"
            else:
                remedy = "say --again. To load them in place of their partitions' rows, say --overwrite"
            print(
                printable(
                    f"Nothing added: {receipt.table} got these {receipt.rows:,} rows before (label {receipt.label})."
                )
            )
            note(f"To load them a second time, {remedy}.")
        else:
            print(printable(f"Loaded {receipt.rows:,} rows into {receipt.table} (label {receipt.label})."))
