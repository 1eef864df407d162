"""`shoal ab`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import shoal
from shoal.cli import common
from shoal.cli.output import Format, note, print_csv, print_json
from shoal.cli.readout import print_readout
from shoal.editlog.errors import InputError

Texts = list[str] | None
Flag = bool | None  # None leaves it to the config file
_COLUMNS, _USERS, _TIME, _TESTS, _OUT = "Columns", "Who counts", "What counts", "Statistics", "Output"


def _option(name: str, metavar: str | None, text: str, panel: str | None = None) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


def _by_metric(option: str, texts: Texts, example: str) -> dict[str, str]:
    """A value without a name is for every metric."""
    if sum("=" not in text for text in texts or ()) > 1:
        raise InputError(f"{option} is given twice. Keep one, or say whose each is, as in {option} '{example}'.")
    return common.parse_pairs(option, [text if "=" in text else f"*={text}" for text in texts or ()], example)


def _sources(argument: str | None, options: Texts) -> Texts:
    """An input may be named by an argument, by options, or by both."""
    sources = [argument] if argument else []
    sources += options or ()
    return sources or None


def _event_sources(argument: str | None, options: Texts) -> dict[str, list[str]] | Texts:
    """A file whose own path begins like a name, as day=1/events.csv does, is that file."""
    from shoal.ingest.sources.open import find_files

    named: dict[str, list[str]] = {}
    bare = []
    for text in _sources(argument, options) or ():
        name, is_named, source = text.partition("=")
        if is_named and name.isidentifier() and not find_files(text):
            named.setdefault(name, []).append(source)
        else:
            bare.append(text)
    if named and bare:
        raise InputError(f"Some sources of events have names, so {bare[0]} needs one too: --events NAME={bare[0]}.")
    return named or bare or None


def _event_time(texts: Texts) -> str | dict[str, str] | None:
    times = _by_metric("--event-time", texts, "orders=paid_at")
    if "*" in times and len(times) > 1:
        raise InputError(
            f"Give --event-time once for all sources, or for each by name: --event-time NAME={times['*']}."
        )
    return times.get("*") or times or None


def _event_units(texts: Texts) -> dict[str, list[str]]:
    units: dict[str, list[str]] = {}
    for text in texts or ():
        [(name, column)] = common.parse_pairs("--event-unit", [text], "orders=customer_id").items()
        units.setdefault(name, []).append(column)
    return units


def ab(
    assignments: Annotated[
        str | None, typer.Argument(help="Who is in which group: a file, glob, table or experiment file.")
    ] = None,
    events: Annotated[str | None, typer.Argument(help="What users did. Default: the same rows.")] = None,
    metric: Annotated[Texts, _option("--metric", "NAME=EXPR", "SQL over one user's events. Repeatable.")] = None,
    control: Annotated[str | None, _option("--control", "VALUE", "The group to compare the others with.")] = None,
    split: Annotated[
        Texts, _option("--split", "A=20,B=80", "The planned shares; again for each step of a ramp.")
    ] = None,
    by: Annotated[Texts, _option("--by", "COL", "Also split the results by this column. Repeatable.")] = None,
    config: Annotated[Path | None, _option("--config", "FILE", "Inputs, options and metrics, in TOML.")] = None,
    name: Annotated[str | None, _option("--name", "NAME", "What to call an only experiment.")] = None,
    more_assignments: Annotated[Texts, _option("--assignments", "FILE", "For several files. Repeatable.")] = None,
    more_events: Annotated[
        Texts, _option("--events", "[NAME=]FILE", "For several files or sources. Repeatable.")
    ] = None,
    unit: Annotated[Texts, _option("--unit", "COL[=EVENT_COL]", "The user id. Repeatable.", _COLUMNS)] = None,
    group: Annotated[str | None, _option("--group", "COL", "The user's group.", _COLUMNS)] = None,
    assigned_at: Annotated[str | None, _option("--assigned-at", "COL", "When assigned, or none.", _COLUMNS)] = None,
    event_time: Annotated[Texts, _option("--event-time", "[NAME=]COL", "When it happened, or none.", _COLUMNS)] = None,
    event_unit: Annotated[Texts, _option("--event-unit", "NAME=COL", "The user id in that source.", _COLUMNS)] = None,
    experiment_column: Annotated[
        str | None, _option("--experiment-column", "COL", "Which experiment.", _COLUMNS)
    ] = None,
    experiment: Annotated[Texts, _option("--experiment", "NAME", "Only this one. Repeatable.", _USERS)] = None,
    users: Annotated[Texts, _option("--users", "FILE", "Only these users. --by may use its columns.", _USERS)] = None,
    users_unit: Annotated[Texts, _option("--users-unit", "COL", "The user id in --users.", _USERS)] = None,
    where: Annotated[str | None, _option("--where", "EXPR", "Only matching assignments.", _USERS)] = None,
    repeats: Annotated[
        str | None, _option("--repeats", "keep|drop", "Rows that are the same in every column.", _TIME)
    ] = None,
    blank_rows: Annotated[
        str | None, _option("--blank-rows", "zero|missing", "Rows without any figure.", _USERS)
    ] = None,
    timezone: Annotated[str | None, _option("--timezone", "ZONE", "Where days begin. Default: UTC.", _TIME)] = None,
    from_: Annotated[str | None, _option("--from", "DATE", "The first day of events.", _TIME)] = None,
    to: Annotated[str | None, _option("--to", "DATE", "The last day of events and assignments.", _TIME)] = None,
    window: Annotated[
        Texts, _option("--window", "[METRIC=]7d", "Only events this soon after assignment.", _TIME)
    ] = None,
    delay: Annotated[Texts, _option("--delay", "METRIC=7d", "That metric's window opens this late.", _TIME)] = None,
    trigger: Annotated[
        str | None, _option("--trigger", "EXPR", "Users count from their first such event.", _USERS)
    ] = None,
    keep_incomplete: Annotated[
        Flag, _option("--keep-incomplete", None, "Keep users still in their window.", _TIME)
    ] = None,
    primary: Annotated[Texts, _option("--primary", "METRIC", "It decides the verdict.", _TESTS)] = None,
    guardrail: Annotated[Texts, _option("--guardrail", "METRIC", "It must not get worse. Repeatable.", _TESTS)] = None,
    lower: Annotated[Texts, _option("--lower-is-better", "METRIC", "Repeatable.", _TESTS)] = None,
    higher: Annotated[Texts, _option("--higher-is-better", "METRIC", "Repeatable.", _TESTS)] = None,
    accepted: Annotated[
        Texts, _option("--accept-check", "CHECK", "Give verdicts though it fails. Repeatable.", _TESTS)
    ] = None,
    cuped: Annotated[
        str | None, _option("--cuped", "14d", "Adjust by events this long before assignment.", _TESTS)
    ] = None,
    covariate: Annotated[
        Texts, _option("--covariate", "[METRIC=]COL", "Adjust by a column. Repeatable.", _TESTS)
    ] = None,
    cap: Annotated[
        Texts, _option("--cap", "[METRIC=]99.9%", "Cap users' values at a percentile or a value.", _TESTS)
    ] = None,
    sequential: Annotated[
        Flag,
        _option(
            "--sequential/--no-sequential", None, "Allow daily looks. Default: with --config or --incremental.", _TESTS
        ),
    ] = None,
    planned_users: Annotated[int | None, _option("--planned-users", "N", "Where those are narrowest.", _TESTS)] = None,
    by_day: Annotated[Flag, _option("--by-day", None, "Also the effect on each day, and up to it.", _OUT)] = None,
    html: Annotated[Path | None, _option("--html", "FILE", "Write a report as one page.", _OUT)] = None,
    into: Annotated[
        str | None, _option("--into", "TABLE", "Store the results, replacing an earlier run's.", _OUT)
    ] = None,
    per_bucket: Annotated[Flag, _option("--per-bucket", None, "Also a row for each bucket of users.", _OUT)] = None,
    incremental: Annotated[
        Flag, _option("--incremental", None, "Fill the cache now; read only new events next time.")
    ] = None,
    types: common.TypesOption = None,
    decimal: common.DecimalOption = None,
    date_order: common.DateOrderOption = None,
    home: common.HomeOption = None,
    server: common.ServerOption = None,
    scheduler: common.SchedulerOption = None,
    compute_group: common.GroupOption = None,
    priority: common.PriorityOption = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Compute experiment results from files, globs or tables."""
    if more_assignments and assignments and not events and not more_events:
        assignments, events = None, assignments  # `--assignments a --assignments b events.csv`
    from shoal.experiments.spec.config import with_config

    windows = _by_metric("--window", window, "day_7=1d")
    given = {
        "config": config,
        "assignments": _sources(assignments, more_assignments),
        "events": _event_sources(events, more_events),
        "home": home,
        "unit": unit or None,
        "group": group,
        "control": control,
        "metrics": common.parse_pairs("--metric", metric, "spent=sum(spent)"),
        "assigned_at": assigned_at,
        "event_time": _event_time(event_time),
        "event_unit": _event_units(event_unit),
        "experiment_column": experiment_column,
        "experiment": experiment or None,
        "name": name,
        "from_": from_,
        "to": to,
        "window": windows.pop("*", None),
        "windows": windows,
        "delays": common.parse_pairs("--delay", delay, "day_7=7d"),
        "trigger": trigger,
        "keep_incomplete": keep_incomplete,
        "by": by or None,
        "users": users or None,
        "users_unit": users_unit or None,
        "where": where,
        "split": split or None,
        "timezone": timezone,
        "repeats": repeats,
        "blank_rows": blank_rows,
        "higher_is_better": higher or None,
        "accept_checks": accepted or None,
        "primary": primary or None,
        "guardrails": guardrail or None,
        "lower_is_better": lower or None,
        "cuped": cuped,
        "covariates": _by_metric("--covariate", covariate, "spent=spent_last_month"),
        "caps": _by_metric("--cap", cap, "spent=99.9%"),
        "sequential": sequential,
        "planned_users": planned_users,
        "by_day": by_day,
        "html": html,
        "into": into,
        "per_bucket": per_bucket,
        "incremental": incremental,
        "types": common.parse_pairs("--type", types, "zip=text"),
        "decimal": decimal,
        "date_order": date_order,
    }
    keywords = with_config(given)
    keywords.setdefault("home", common.find_home(None))
    with common.progress_on_stderr() as progress:
        keywords |= {"compute_group": compute_group, "priority": priority}
        if server:
            result = common.connect(server, home).ab(**keywords)
        else:
            result = shoal.ab(**keywords, scheduler=scheduler, progress=progress)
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
