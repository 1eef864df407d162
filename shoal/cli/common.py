"""Options and helpers that several commands share."""

import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import typer
from typer.core import TyperCommand

from shoal.cli.output import Format, note, printable
from shoal.editlog.errors import InputError
from shoal.recovery.progress import Progress

if TYPE_CHECKING:
    from shoal.api.client import Connection

HOME_VARIABLE = "SHOAL_HOME"
_QUIET_SECONDS = 1.0
_LINE_PERIOD_SECONDS = 5.0

HomeOption = Annotated[Path | None, typer.Option("--home", help=f"The home's folder. Default: ${HOME_VARIABLE}.")]
FormatOption = Annotated[Format, typer.Option("--format", case_sensitive=False, help="How to print the result.")]
TypesOption = Annotated[
    list[str] | None, typer.Option("--type", metavar="COL=TYPE", help="A column's type, such as zip=text. Repeatable.")
]
DecimalOption = Annotated[str | None, typer.Option(metavar=".|,", help="The decimal mark, where a file is ambiguous.")]
DateOrderOption = Annotated[str | None, typer.Option(metavar="dmy|mdy", help="What 01/02/2024 starts with.")]


ServerOption = Annotated[
    str | None,
    typer.Option("--server", metavar="URL", help="Have this server do it. The password is in $SHOAL_PASSWORD."),
]
SchedulerOption = Annotated[
    str | None, typer.Option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
]
GroupOption = Annotated[str | None, typer.Option("--compute-group", help="Whose backends and queues to use.")]
PriorityOption = Annotated[str | None, typer.Option("--priority", metavar="P1..P4", help="Default: P3.")]


def connect(server: str, home: Path | None) -> "Connection":
    """Root's password may also be where a server on this machine took it from, or put it."""
    from shoal.api.client import PASSWORD_VARIABLE, Connection

    password = os.environ.get(PASSWORD_VARIABLE) or os.environ.get("SHOAL_ROOT_PASSWORD")
    is_local = urlsplit(server if "://" in server else f"//{server}").hostname in ("127.0.0.1", "localhost", "::1")
    if not password and is_local and (folder := find_home(home)):
        with suppress(OSError):
            password = (folder / "root-password").read_text().strip()
    return Connection(server, password=password)


def find_home(given: Path | None) -> Path | None:
    return given or (Path(text) if (text := os.environ.get(HOME_VARIABLE)) else None)


def require_home(given: Path | None) -> Path:
    home = find_home(given)
    if home is None:
        raise InputError(f"Say which folder is the home: --home PATH, or set {HOME_VARIABLE}.")
    return home


def parse_pairs(option: str, texts: list[str] | None, example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value or name.count("(") != name.count(")"):
            raise InputError(f"{option} takes a name and a value, as in {option} '{example}'; not {text!r}.")
        if name in pairs:
            raise InputError(f"{option} {name} is given twice. Keep one, or rename the other.")
        pairs[name] = value
    return pairs


def parse_time(option: str, text: str) -> datetime:
    """Parses a time and returns it in UTC. A time without a zone is taken to be in UTC."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"{option} {text} is not a time. Write it as 2024-01-31T14:30:00Z.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)


@contextmanager
def progress_on_stderr() -> Iterator[Progress]:
    """Quick work says nothing. After that a terminal has one live line, and a log file a line now and then."""
    is_terminal = sys.stderr.isatty()
    next_time = time.monotonic() + (_QUIET_SECONDS if is_terminal else _LINE_PERIOD_SECONDS)
    has_drawn = False

    def report(step: str, done: int, total: int | None) -> None:
        nonlocal next_time, has_drawn
        if time.monotonic() < next_time:
            return
        next_time = time.monotonic() + (0.1 if is_terminal else _LINE_PERIOD_SECONDS)
        line = f"{step}: {done:,}" + (f" of {total:,} ({done / total:.0%})" if total else "")
        if is_terminal:
            has_drawn = True
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(f"\r\x1b[K{printable(line)[1 - width :]}", end="", file=sys.stderr, flush=True)
        else:
            note(line)

    try:
        yield report
    finally:
        if has_drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


class Command(TyperCommand):
    """Refuses an option that takes one value and is given two. The parser alone would keep the last, in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple and not getattr(option, "is_flag", False):
                raise InputError(f"{option.opts[0]} is given {count} times, but takes one value. Keep one.")
        return super().parse_args(ctx, args)
