"""`shoal capacity`: the size of a frontend's metadata, now and later."""

import getpass
import os
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from shoal.capacity import frontend, readout
from shoal.capacity.forecast import Forecast, make_forecast
from shoal.capacity.history import SampleHistory
from shoal.capacity.home_history import home_history
from shoal.capacity.machine import memory_limit_bytes
from shoal.capacity.page import render_page
from shoal.capacity.profiles import Profile, find_profile
from shoal.capacity.report import Report, make_report
from shoal.capacity.sample import append_sample, make_sample, parse_statistic
from shoal.capacity.units import format_bytes, parse_days, parse_quantity
from shoal.capacity.what_if import NewTables, RetentionChange
from shoal.cli import common
from shoal.cli.output import Format, note, print_csv, print_json, print_record, print_table, printable
from shoal.editlog.errors import InputError
from shoal.recovery.home import Home
from shoal.storage import atomic_file

app = typer.Typer(no_args_is_help=True, help="The size of the metadata, now and later: for Shoal, Doris and StarRocks.")

ProfileOption = Annotated[str | None, typer.Option("--profile", help="shoal, doris, doris-cloud or starrocks.")]
LimitOption = Annotated[str | None, typer.Option("--memory-limit", metavar="400GB", help="The frontend's memory.")]
ReplicasOption = Annotated[float | None, typer.Option(min=1, help="Replicas a tablet, where the source counts those.")]


def _what_if(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="What if")


def _readable(name: str, value: object) -> object:
    if not isinstance(value, int):
        return value
    return format_bytes(value) if name.endswith("bytes") else f"{value:,}"


def _print_sizes(rows: Sequence[Mapping[str, object]]) -> None:
    if rows:
        print()
        header = [name.removesuffix("_bytes") for name in rows[0]]
        print_table(header, [[_readable(name, value) for name, value in row.items()] for row in rows])


def _print_report(found: Report) -> None:
    totals = {
        name.removesuffix("_bytes"): _readable(name, value)
        for name, value in found.items()
        if not isinstance(value, list)
    }
    print_record(totals, Format.TABLE)
    _print_sizes([each for each in found["by_kind"] if each["count"]])
    _print_sizes(found["by_database"])
    _print_sizes(found["by_table"])
    print()
    if not found["risks"]:
        print("No risks found.")
    for risk in found["risks"]:
        print(printable(f"Risk: {risk['problem']}"))
        print(printable(f"      {risk['remedy']}"))


@app.command()
def report(
    top: Annotated[int, typer.Option(min=1, help="How many of the largest databases and tables to list.")] = 20,
    home: common.HomeOption = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Counts and bytes by kind, database and table, the restart time, and risks."""
    with Home(common.require_home(home), read_only=True) as catalog:
        found = make_report(catalog, top)
    if output is Format.JSON:
        print_json(found)
    elif output is Format.CSV:
        columns = list(found["by_table"][0]) if found["by_table"] else ["table"]
        print_csv(columns, found["by_table"])
    else:
        _print_report(found)


def _read_text(path: Path) -> str:
    if not path.is_file() or path.stat().st_size > frontend.MAX_ANSWER_BYTES:
        raise InputError(f"{path} is not a file of up to {frontend.MAX_ANSWER_BYTES >> 20} MB. Check the path.")
    return path.read_text("utf-8-sig", "replace")


@app.command()
def sample(
    history: Annotated[Path, typer.Option(help="The CSV file to append to. It is created if it is new.")],
    host: Annotated[str | None, typer.Option(help="A running frontend: the leader, whose heap is the fullest.")] = None,
    mysql_port: Annotated[int, typer.Option(min=1, max=65535)] = 9030,
    http_port: Annotated[int, typer.Option(min=1, max=65535)] = 8030,
    user: Annotated[str, typer.Option(help=f"Its password comes from ${frontend.PASSWORD_VARIABLE}.")] = "root",
    is_asked: Annotated[bool, typer.Option("--ask-password", help="Prompt for the password.")] = False,
    statistic: Annotated[Path | None, typer.Option(help="Saved output of SHOW PROC '/statistic'.")] = None,
    metrics: Annotated[str | None, typer.Option(help="Saved output of /metrics, or its address.")] = None,
    has_heap: Annotated[bool, typer.Option("--heap/--no-heap", help="Read the host's /metrics too.")] = True,
    moment: Annotated[str | None, typer.Option("--date", help="When saved output was taken. Default: now.")] = None,
    replicas: ReplicasOption = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Append one row to a history, from a running Doris or StarRocks frontend or from its saved output."""
    if not (host or statistic or metrics):
        raise InputError("Name a frontend with --host, or its saved output with --statistic and --metrics.")
    taken = datetime.now(UTC) if moment is None else common.parse_time("--date", moment)
    password = getpass.getpass() if is_asked else os.environ.get(frontend.PASSWORD_VARIABLE, "")
    rows = text = None
    if statistic is not None:
        rows = str(statistic), parse_statistic(_read_text(statistic))
    elif host:
        rows = f"The answer of {host}", frontend.fetch_statistic(host, mysql_port, user, password)
    if metrics is None and host and has_heap:
        url_host = f"[{host}]" if ":" in host else host  # An IPv6 address goes in brackets.
        metrics = f"http://{url_host}:{http_port}/metrics"
    if metrics is not None:
        is_address = metrics.startswith(("http://", "https://"))
        text = metrics, frontend.fetch_metrics(metrics, user, password) if is_address else _read_text(Path(metrics))
    row = make_sample(taken, rows, text, replicas)
    append_sample(history, row)
    print_record(row, output)


def _home_history(home: Path) -> tuple[SampleHistory, Profile]:
    with Home(home, read_only=True) as catalog:
        return home_history(catalog)


def _parse_retention(text: str) -> RetentionChange:
    """The text is NEW, or OLD:NEW."""
    old, colon, new = text.partition(":")
    if not colon:
        return RetentionChange(parse_days("--retention", text))
    return RetentionChange(parse_days("--retention", new), previous_days=parse_days("--retention", old))


def _print_forecast(result: Forecast) -> None:
    summary = result.summary
    for name, (steady, peak) in readout.scenarios(summary).items():
        indent = "  " if name else ""
        if name:
            print(f"{name}:")
        print(f"{indent}{format_bytes(result.limit_bytes)} in steady running: {steady[1]} ({steady[2]})")
        print(f"{indent}During a checkpoint: {peak[1]} ({peak[2]})")
    print("", *readout.terminal_chart(result), "", sep="\n")
    print_table(None, readout.facts(summary), left_count=2)
    if growers := summary["top_growers"]:
        print()
        rows = [(each["name"], f"{each['tablets']:,}", readout.growth_rate(each)) for each in growers]
        print_table(("top growers", "tablets", readout.growth_heading(summary)), rows)


@app.command()
def forecast(
    history_file: Annotated[Path | None, typer.Option("--history", help="CSV, or a Prometheus range query.")] = None,
    profile_name: ProfileOption = None,
    memory_limit: LimitOption = None,
    replicas: ReplicasOption = None,
    html: Annotated[Path | None, typer.Option(help="Also write a page here.")] = None,
    fail_within: Annotated[str | None, typer.Option(metavar="90d", help="Exit 1 if the limit is this near.")] = None,
    is_peak: Annotated[bool, typer.Option("--peak", help="--fail-within goes by the date for a checkpoint.")] = False,
    add_tables: Annotated[
        int | None, typer.Option(min=1, help="Add this many tables.", rich_help_panel="What if")
    ] = None,
    buckets: Annotated[int, typer.Option(min=1, help="In each of their partitions.", rich_help_panel="What if")] = 16,
    partitions: Annotated[int, typer.Option(min=1, help="That each starts with.", rich_help_panel="What if")] = 1,
    partition_unit: Annotated[
        str | None, _what_if("They gain a partition each hour, day, week, month or year.")
    ] = None,
    keep: Annotated[str | None, _what_if("They keep partitions this long.", "90d")] = None,
    retention: Annotated[
        str | None, _what_if("Start a retention, or change one: 30d, or 90d:30d.", "[OLD:]NEW")
    ] = None,
    date_order: common.DateOrderOption = None,
    home: common.HomeOption = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Say when the frontend will run out of memory: from a home, or from --history."""
    alert_days = None if fail_within is None else parse_days("--fail-within", fail_within)
    if add_tables is None and (partition_unit or keep or (buckets, partitions) != (16, 1)):
        raise InputError("--buckets, --partitions, --partition-unit and --keep describe new tables. Give --add-tables.")
    kept_days = None if keep is None else parse_days("--keep", keep)
    new_tables = NewTables(add_tables, buckets, partitions, partition_unit, kept_days) if add_tables else None
    change = _parse_retention(retention) if retention else None
    source = history_file or common.find_home(home)
    if source is None:
        raise InputError("Name what to forecast: --history FILE, or --home PATH.")
    if history_file is not None:
        from shoal.cli.capacity_history import read_history

        history = read_history(history_file, replicas, date_order)
        profile = find_profile(profile_name or "doris")
        if not profile_name:
            history.notes.append("The doris profile is assumed. Choose another with --profile.")
    else:
        history, profile = _home_history(source)
        history.heap_limit_bytes = memory_limit_bytes()
        if profile_name and profile_name.lower() != "shoal":  # A home's own profile beats the typical one.
            profile = find_profile(profile_name)
    limit_bytes = parse_quantity("--memory-limit", memory_limit, "400GB") if memory_limit else history.heap_limit_bytes
    if limit_bytes is None:
        raise InputError("Say how much memory the frontend has, as in --memory-limit 400GB.")
    today = datetime.now(UTC).date()
    result = make_forecast(history, profile, limit_bytes, today, new_tables, change)
    summary = result.summary
    if html is not None:
        atomic_file.write_text(html, render_page(result, source.resolve().name))
    if output is Format.TABLE:
        _print_forecast(result)
    else:
        print_record(summary, output)
    for line in (*summary["notes"], *(f"Warning: {each}" for each in summary["warnings"])):
        note(line)
    due = summary["peak_limit_date"] if is_peak else summary["limit_date"]
    if alert_days is not None and due is not None and (date.fromisoformat(due) - today).days <= alert_days:
        note(f"The limit is reached by {due}, which is within {alert_days} days.")
        raise typer.Exit(1)


@app.command()
def fit(
    memory_limit: LimitOption = None,
    tablets: Annotated[str | None, typer.Option(metavar="10M", help="Instead: the memory for this many.")] = None,
    profile_name: ProfileOption = None,
    home: Annotated[Path | None, typer.Option(help="Use this home's own bytes per tablet.")] = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Say how many tablets fit in this much memory, or the reverse. Needs no history."""
    if (memory_limit is None) == (tablets is None) or (profile_name is None) == (home is None):
        raise InputError("Give either --memory-limit or --tablets, and either --profile or --home.")
    profile = find_profile(profile_name or "") if home is None else _home_history(home)[1]
    answer: dict[str, object] = {}
    if memory_limit is not None:
        limit_bytes = parse_quantity("--memory-limit", memory_limit, "400GB")
        answer["tablets"] = profile.tablets_in(limit_bytes)
        answer["peak_tablets"] = profile.tablets_in(limit_bytes, is_peak=True)
    elif tablets is not None:
        count = parse_quantity("--tablets", tablets, "10M")
        answer["bytes"] = round(profile.memory_bytes(count))
        answer["peak_bytes"] = round(profile.memory_bytes(count, is_peak=True))
    answer["bytes_per_tablet"] = round(profile.bytes_per_tablet, 1)
    answer["source"] = profile.source
    if output is Format.TABLE:
        answer = {name: _readable(name, value) for name, value in answer.items()}
    print_record(answer, output)
