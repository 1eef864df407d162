"""`shoal power`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

import shoal
from shoal.cli import common
from shoal.cli.experiment_options import (
    AlphaOption,
    ConfigOption,
    ControlOption,
    EventsOption,
    Flag,
    MetricOption,
    OneSidedOption,
    Texts,
    by_metric,
    event_sources,
    event_times,
    event_units,
    option,
)
from shoal.cli.output import Format, note, print_csv, print_json, print_table, printable
from shoal.experiments import phrases

_GIVEN, _PAST, _TESTS = "From given figures", "From past events", "Statistics"


def _detectable(answer: dict[str, Any]) -> str:
    if answer["detectable_lift"] is not None:
        return f"{answer['detectable_lift']:.2%}"
    return "none" if answer["detectable_difference"] is None else phrases.number(answer["detectable_difference"])


def _sentences(own: dict[str, Any], lift: float | None) -> Iterator[str]:
    saved = f" CUPED saves {own['variance_saved']:.0%} of the variance." if own["variance_saved"] else ""
    yield f"The mean is {phrases.number(own['mean'])}, and its standard deviation {phrases.number(own['sd'])}.{saved}"
    if lift is not None and own["total_users"] is None:
        yield f"No number of users would find a lift of {lift:+.2%}."
    elif lift is not None:
        days = f" That takes {own['days']:,} {'day' if own['days'] == 1 else 'days'}." if own["days"] else ""
        if own["days"] and own.get("is_extrapolated"):
            days = f" That is past the days measured: {own['days']:,} days, if users keep coming as in the last week."
        yield f"A lift of {lift:+.2%} needs {own['total_users']:,} users: {phrases.sizes(own['users_by_group'])}.{days}"
        if own["planned_users"]:
            yield f"Run it with planned_users = {own['planned_users']}, which its sequential test is tuned for."
    if "available_users" in own:
        chance = ""
        if lift is not None:
            chance = f" They find {lift:+.2%} with a chance of {phrases.chance(own['power_for_lift'])}."
        yield f"The smallest effect that {own['available_users']:,} users find is {_detectable(own)}.{chance}"


def _print_answer(answer: dict[str, Any]) -> None:
    for name, own in answer.get("metrics", {"": answer}).items():
        heading = [f"{name}, from {answer['from']} to {answer['to']}"] if name else []
        print(*map(printable, [*heading, *_sentences(own, answer["lift"])]), sep="\n", end="\n\n")
        if durations := own.get("by_duration"):
            header = ["days", "users", "smallest detectable", *(["power"] if answer["lift"] else [])]
            rows = [
                (
                    each["days"],
                    f"{each['available_users']:,}",
                    _detectable(each),
                    phrases.chance(each["power_for_lift"]),
                )
                for each in durations
            ]
            print_table(header, [row[: len(header)] for row in rows], left_count=0)
            print()
    looks = "a look every day" if answer["sequential"] else "one look, at the end"
    sides = "one-sided" if answer["one_sided"] else "two-sided"
    print(f"This is for {answer['power']:.0%} power, a {sides} test at {100 * answer['alpha']:g}%, and {looks}.")


def power(
    events: Annotated[str | None, typer.Argument(help="Past events: a file, glob or table.")] = None,
    lift: Annotated[str | None, option("--lift", "2%", "The change to be found.")] = None,
    total_users: Annotated[
        int | None, option("--total-users", "N", "What can so many users find, in all groups?")
    ] = None,
    days: Annotated[int | None, option("--days", "N", "What can so many days find?")] = None,
    split: Annotated[str | None, option("--split", "A=20,B=80", "The groups' shares. Default: two equal ones.")] = None,
    control: ControlOption = None,
    traffic: Annotated[str | None, option("--traffic", "50%", "The share of users who enter.")] = None,
    config: ConfigOption = None,
    experiment: Annotated[
        str | None, option("--experiment", "NAME", "Take this one's settings from the programme.")
    ] = None,
    metric: MetricOption = None,
    more_events: EventsOption = None,
    mean: Annotated[float | None, option("--mean", "M", "Of a user's value.", _GIVEN)] = None,
    sd: Annotated[float | None, option("--sd", "S", "Its standard deviation.", _GIVEN)] = None,
    rate: Annotated[str | None, option("--rate", "4%", "In place of both, for a conversion.", _GIVEN)] = None,
    users_per_day: Annotated[float | None, option("--users-per-day", "N", "New users each day.", _GIVEN)] = None,
    correlation: Annotated[float | None, option("--correlation", "R", "With CUPED's covariate.", _GIVEN)] = None,
    unit: Annotated[str | None, option("--unit", "COL", "The user id.", _PAST)] = None,
    event_time: Annotated[Texts, option("--event-time", "[NAME=]COL", "When it happened.", _PAST)] = None,
    event_unit: Annotated[Texts, option("--event-unit", "NAME=COL", "The user id in that source.", _PAST)] = None,
    users: Annotated[Texts, option("--users", "FILE", "These users, also those without events.", _PAST)] = None,
    primary: Annotated[Texts, option("--primary", "METRIC", "Only this one. Repeatable.", _PAST)] = None,
    lookback: Annotated[str | None, option("--lookback", "28d", "How much of the past to use.", _PAST)] = None,
    to: Annotated[str | None, option("--to", "DATE", "The last day to use.", _PAST)] = None,
    timezone: Annotated[str | None, option("--timezone", "ZONE", "Where days begin.", _PAST)] = None,
    window: Annotated[str | None, option("--window", "7d", "Only events this soon after a user comes.", _PAST)] = None,
    trigger: Annotated[
        str | None, option("--trigger", "EXPR", "Users come with their first such event.", _PAST)
    ] = None,
    cuped: Annotated[str | None, option("--cuped", "14d", "Adjust by events this long before.", _PAST)] = None,
    cap: Annotated[Texts, option("--cap", "[METRIC=]99.9%", "Cap users' values.", _PAST)] = None,
    wanted: Annotated[str | None, option("--power", "80%", "The chance of finding the change.", _TESTS)] = None,
    alpha: AlphaOption = None,
    one_sided: OneSidedOption = None,
    sequential: Annotated[
        Flag, option("--sequential/--no-sequential", None, "Allow daily looks. Default: with --config.", _TESTS)
    ] = None,
    planned_users: Annotated[int | None, option("--planned-users", "N", "Where those are narrowest.", _TESTS)] = None,
    looks: Annotated[int | None, option("--looks", "N", "How many looks. Default: one a day, or 14.", _TESTS)] = None,
    types: common.TypesOption = None,
    decimal: common.DecimalOption = None,
    date_order: common.DateOrderOption = None,
    home: common.HomeOption = None,
    server: common.ServerOption = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Say how many users and days an experiment needs, and the smallest effect that it can find."""
    given: dict[str, Any] = {
        "events": event_sources(events, more_events),
        "lift": lift,
        "total_users": total_users,
        "days": days,
        "split": split,
        "control": control,
        "traffic": traffic,
        "config": config,
        "experiment": experiment,
        "metrics": common.parse_pairs("--metric", metric, "spent=sum(spent)"),
        "mean": mean,
        "sd": sd,
        "rate": rate,
        "users_per_day": users_per_day,
        "correlation": correlation,
        "unit": unit,
        "event_time": event_times(event_time),
        "event_unit": event_units(event_unit),
        "users": users or None,
        "primary": primary or list(common.parse_pairs("--metric", metric, "")) or None,
        "lookback": lookback,
        "to": to,
        "timezone": timezone,
        "window": window,
        "trigger": trigger,
        "cuped": cuped,
        "caps": by_metric("--cap", cap, "spent=99.9%"),
        "power": wanted,
        "alpha": alpha,
        "one_sided": one_sided,
        "sequential": sequential,
        "planned_users": planned_users,
        "looks": looks,
        "types": common.parse_pairs("--type", types, "zip=text"),
        "decimal": decimal,
        "date_order": date_order,
    }
    from shoal.api.ab import power_keywords

    with common.progress_on_stderr() as progress:
        if server:
            answer = common.connect(server, home).power(**given)
        else:
            folder = home or power_keywords(given).get("home") or common.find_home(None)
            answer = shoal.power(**given, home=folder, progress=progress)
    if answer.get("guesses"):
        note(f"Guessed {'; '.join(answer['guesses'])}.")
    for warning in answer.get("warnings", ()):
        note(f"Warning: {warning}")
    if output is Format.TABLE:
        _print_answer(answer)
    elif output is Format.JSON:
        print_json(answer)
    else:
        rows = [{"metric": name, **own} for name, own in answer["metrics"].items()] if "metrics" in answer else [answer]
        print_csv(list(rows[0]), rows)
