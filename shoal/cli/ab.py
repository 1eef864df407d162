"""`shoal ab`."""

from contextlib import ExitStack
from typing import Annotated, Any

import typer

import shoal
from editlog.errors import InputError
from recovery.paths import HomePaths
from recovery.startup import is_home
from shoal.cli import common
from shoal.cli.output import Format, note, print_csv, print_json
from shoal.cli.readout import print_readout

Texts = list[str] | None
_COLUMNS, _USERS, _TIME = "Columns", "Who counts", "What counts"


def _option(name: str, metavar: str | None, text: str, panel: str | None = None) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


def ab(
    assignments: Annotated[str | None, typer.Argument(help="Who is in which group: a file, glob or table.")] = None,
    events: Annotated[str | None, typer.Argument(help="What users did. Default: the same rows.")] = None,
    metric: Annotated[Texts, _option("--metric", "NAME=EXPR", "SQL over one user's events. Repeatable.")] = None,
    control: Annotated[str | None, _option("--control", "VALUE", "The group to compare the others with.")] = None,
    split: Annotated[str | None, _option("--split", "A=20,B=80", "The planned shares. Default: equal.")] = None,
    by: Annotated[Texts, _option("--by", "COL", "Also split the results by this column. Repeatable.")] = None,
    into: Annotated[str | None, _option("--into", "TABLE", "Store the results, replacing an earlier run's.")] = None,
    name: Annotated[str | None, _option("--name", "NAME", "What to call an only experiment.")] = None,
    more_assignments: Annotated[Texts, _option("--assignments", "FILE", "For several files. Repeatable.")] = None,
    more_events: Annotated[Texts, _option("--events", "FILE", "For several files. Repeatable.")] = None,
    unit: Annotated[str | None, _option("--unit", "COL[=EVENT_COL]", "The user id.", _COLUMNS)] = None,
    group: Annotated[str | None, _option("--group", "COL", "The user's group.", _COLUMNS)] = None,
    assigned_at: Annotated[str | None, _option("--assigned-at", "COL", "When assigned, or none.", _COLUMNS)] = None,
    event_time: Annotated[str | None, _option("--event-time", "COL", "When it happened, or none.", _COLUMNS)] = None,
    experiment_column: Annotated[
        str | None, _option("--experiment-column", "COL", "Which experiment.", _COLUMNS)
    ] = None,
    experiment: Annotated[Texts, _option("--experiment", "NAME", "Only this one. Repeatable.", _USERS)] = None,
    users: Annotated[Texts, _option("--users", "FILE", "Only these users. --by may use its columns.", _USERS)] = None,
    users_unit: Annotated[str | None, _option("--users-unit", "COL", "The user id in --users.", _USERS)] = None,
    where: Annotated[str | None, _option("--where", "EXPR", "Only matching assignments.", _USERS)] = None,
    from_: Annotated[str | None, _option("--from", "DATE", "The first day of events.", _TIME)] = None,
    to: Annotated[str | None, _option("--to", "DATE", "The last day of events and assignments.", _TIME)] = None,
    window: Annotated[str | None, _option("--window", "7d", "Only events this soon after assignment.", _TIME)] = None,
    keep_incomplete: Annotated[
        bool, _option("--keep-incomplete", None, "Keep users still in their window.", _TIME)
    ] = False,
    types: common.TypesOption = None,
    decimal: common.DecimalOption = None,
    date_order: common.DateOrderOption = None,
    home: common.HomeOption = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Compute experiment results from files, globs or tables."""
    if more_assignments and assignments and not events and not more_events:
        assignments, events = None, assignments  # `--assignments a --assignments b events.csv`
    sources = [
        [*filter(None, [one]), *(more or ())] for one, more in ((assignments, more_assignments), (events, more_events))
    ]
    if not sources[0]:
        raise InputError("Name the assignments: shoal ab ASSIGNMENTS [EVENTS] --unit COL --group COL.")
    metrics = common.parse_pairs("--metric", metric, "spent=sum(spent)")
    column_types = common.parse_pairs("--type", types, "zip=text")
    folder = common.find_home(home)
    with ExitStack() as stack:
        run: Any = shoal.ab
        if folder is not None and (into is not None or is_home(HomePaths(folder))):
            run = stack.enter_context(shoal.open(folder, read_only=into is None)).ab
        result = run(
            sources[0],
            sources[1] or None,
            unit=unit,
            group=group,
            control=control,
            metrics=metrics,
            assigned_at=assigned_at,
            event_time=event_time,
            experiment_column=experiment_column,
            experiment=experiment,
            name=name,
            from_=from_,
            to=to,
            window=window,
            keep_incomplete=keep_incomplete,
            by=by or (),
            users=users or None,
            users_unit=users_unit,
            where=where,
            split=split,
            into=into,
            types=column_types,
            decimal=decimal,
            date_order=date_order,
            progress=stack.enter_context(common.progress_on_stderr()),
        )
    if result.guesses:
        note(f"Guessed {'; '.join(result.guesses)}.")
    if output is Format.TABLE:
        print_readout(result)
        return
    for warning in result.warnings:
        note(f"Warning: {warning}")
    if output is Format.JSON:
        print_json(result.to_dict())
    else:
        rows = result.to_arrow()
        print_csv(rows.column_names, rows.to_pylist())
