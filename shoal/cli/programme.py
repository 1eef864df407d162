"""`shoal check` and `shoal readout`: a programme before it runs, and after."""

from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import shoal
from shoal.cli import common
from shoal.cli.output import Format, note, print_csv, print_json, print_table, printable
from shoal.cli.readout import print_result
from shoal.editlog.errors import InputError

if TYPE_CHECKING:
    from shoal.experiments.report.history import Readout

_LISTED = ("database", "programme", "experiment", "run", "made_at", "position", "status", "users", "decision", "reason")


def check(
    file: Annotated[Path, typer.Argument(help="A programme, a config file or an experiment file.")],
    has_inputs: Annotated[
        bool, typer.Option("--inputs/--no-inputs", help="Also look for its files, tables and columns.")
    ] = True,
    home: common.HomeOption = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Find the mistakes in a file without running it."""
    findings = shoal.check(file, home=home, default_home=common.find_home(None), inputs=has_inputs)
    if output is Format.JSON:
        print_json([each._asdict() for each in findings])
    elif output is Format.CSV:
        print_csv(["file", "line", "key", "message"], [each._asdict() for each in findings])
    else:
        for each in findings:
            place = each.file if each.line is None else f"{each.file}:{each.line}"
            print(printable(": ".join(filter(None, [place, each.key, each.message]))))
    if findings:
        note(f"{len(findings)} {'mistake' if len(findings) == 1 else 'mistakes'}.")
        raise typer.Exit(2)
    note(f"No mistakes in {file}.")


def _print_readouts(readouts: "list[Readout]", output: Format) -> None:
    from shoal.experiments.report.history import redefined

    rows = [{name: getattr(each, name) for name in _LISTED} for each in readouts]
    if output is Format.JSON:
        print_json(rows)
    elif output is Format.CSV:
        print_csv(_LISTED, rows)
    elif readouts:
        # Where readouts differ in these, a name alone does not tell them apart.
        places = [name for name in ("database", "programme") if len({getattr(each, name) for each in readouts}) > 1]
        changed = redefined(readouts) if len({each.experiment for each in readouts}) == 1 else set()
        cells = [
            (
                each.experiment,
                each.run,
                f"{each.made_at:%Y-%m-%d %H:%M}",
                each.status,
                (each.decision or "") + (" (with new settings)" if each in changed else ""),
                *(getattr(each, name) or "" for name in places),
            )
            for each in readouts
        ]
        print_table(("experiment", "run", "made (UTC)", "status", "decision", *places), cells, right={1})
    else:
        note("No readouts are kept here. `shoal ab --config FILE` keeps those of a programme.")


def readout(
    experiment: Annotated[str | None, typer.Argument(help="Without one, each experiment's newest is listed.")] = None,
    is_listing: Annotated[bool, typer.Option("--list", help="List all of the experiment's readouts.")] = False,
    run: Annotated[int | None, typer.Option(min=1, help="The one with this number. Default: the newest.")] = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="The newest at this time, or on this date.")] = None,
    database: Annotated[str | None, typer.Option(help="Whose history. Default: any.")] = None,
    programme: Annotated[str | None, typer.Option(help="Whose experiment, if several have its name.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write its page.")] = None,
    home: common.HomeOption = None,
    server: common.ServerOption = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """List the readouts that a home has kept, or show one again as it was."""
    from shoal.storage import atomic_file

    moment = None if at is None else common.parse_time("--at", at)
    if moment and at and len(at) <= len("2026-01-31"):
        moment += timedelta(days=1, microseconds=-1)
    with ExitStack() as stack:
        source = (
            common.connect(server, home)
            if server
            else stack.enter_context(shoal.open(common.require_home(home), read_only=True))
        )
        if experiment is None or is_listing:
            if run or at or html:
                raise InputError("--run, --at and --html are for one readout. Name its experiment, without --list.")
            found = source.readouts(experiment, database=database)
            _print_readouts([each for each in found if programme in (None, each.programme)], output)
            return
        result = source.readout(experiment, run=run, at=moment, database=database, programme=programme)
    if html is not None:
        atomic_file.write_text(html, result.to_html())
    print_result(result, output)
