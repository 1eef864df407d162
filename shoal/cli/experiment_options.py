"""The options that `shoal ab` and `shoal power` share, and how their values become keywords."""

from pathlib import Path
from typing import Annotated, Any

import typer

from shoal.cli import common
from shoal.editlog.errors import InputError

Texts = list[str] | None
Flag = bool | None  # None leaves it to the config file


def option(name: str, metavar: str | None, text: str, panel: str | None = None) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


def by_metric(flag: str, texts: Texts, example: str) -> dict[str, str]:
    """A value without a name is for every metric."""
    if sum("=" not in text for text in texts or ()) > 1:
        raise InputError(f"{flag} is given twice. Keep one, or say whose each is, as in {flag} '{example}'.")
    return common.parse_pairs(flag, [text if "=" in text else f"*={text}" for text in texts or ()], example)


def all_sources(argument: str | None, options: Texts) -> Texts:
    """An input may be named by an argument, by options, or by both."""
    sources = [argument] if argument else []
    sources += options or ()
    return sources or None


def event_sources(argument: str | None, options: Texts) -> dict[str, list[str]] | Texts:
    """A file whose own path begins like a name, as day=1/events.csv does, is that file."""
    from shoal.ingest.sources.open import find_files

    named: dict[str, list[str]] = {}
    bare = []
    for text in all_sources(argument, options) or ():
        name, is_named, source = text.partition("=")
        if is_named and name.isidentifier() and not find_files(text):
            named.setdefault(name, []).append(source)
        else:
            bare.append(text)
    if named and bare:
        raise InputError(f"Some sources of events have names, so {bare[0]} needs one too: --events NAME={bare[0]}.")
    return named or bare or None


def event_times(texts: Texts) -> str | dict[str, str] | None:
    times = by_metric("--event-time", texts, "orders=paid_at")
    if "*" in times and len(times) > 1:
        raise InputError(
            f"Give --event-time once for all sources, or for each by name: --event-time NAME={times['*']}."
        )
    return times.get("*") or times or None


def event_units(texts: Texts) -> dict[str, list[str]]:
    units: dict[str, list[str]] = {}
    for text in texts or ():
        [(name, column)] = common.parse_pairs("--event-unit", [text], "orders=customer_id").items()
        units.setdefault(name, []).append(column)
    return units


MetricOption = Annotated[Texts, option("--metric", "NAME=EXPR", "SQL over one user's events. Repeatable.")]
ConfigOption = Annotated[
    Path | None, option("--config", "FILE", "Inputs, options and metrics, or a programme, in TOML.")
]
ControlOption = Annotated[str | None, option("--control", "VALUE", "The group to compare the others with.")]
EventsOption = Annotated[Texts, option("--events", "[NAME=]FILE", "For several files or sources. Repeatable.")]
AlphaOption = Annotated[str | None, option("--alpha", "5%", "The chance of a false verdict.", "Statistics")]
OneSidedOption = Annotated[Flag, option("--one-sided/--two-sided", None, "Test only for a gain.", "Statistics")]
