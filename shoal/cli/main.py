"""The entry point, and the one place where errors become messages and exit statuses."""

import gc
import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from shoal.cli import (
    ab,
    advise,
    capacity,
    cluster,
    common,
    consume,
    drill,
    erase,
    load,
    meta,
    power,
    programme,
    serve,
    sql,
)
from shoal.cli.output import print_error
from shoal.editlog.errors import ConflictError, InputError, ShoalError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("ab")(ab.ab)
app.command("power")(power.power)
app.command("check")(programme.check)
app.command("readout")(programme.readout)
app.command("init")(meta.init)
app.command("load")(load.load)
app.command("sql", context_settings={"ignore_unknown_options": True})(sql.sql)  # SQL may start with a -- comment
app.command("consume")(consume.consume)
app.command("erase")(erase.erase)
app.command("advise")(advise.advise)
app.command("serve")(serve.serve)
app.add_typer(cluster.app, name="cluster")
app.command("drill")(drill.drill)
app.add_typer(capacity.app, name="capacity")
app.add_typer(meta.app, name="meta")
for _group in (app, cluster.app, capacity.app, meta.app):
    for _command in _group.registered_commands:
        _command.cls = common.Command


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"shoal {version('shoal')}")
        raise typer.Exit


@app.callback()
def shoal(
    home: common.HomeOption = None,
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A/B metrics on a crash-safe catalog. Add --debug to any command for logs and tracebacks."""
    if home is not None:
        os.environ[common.HOME_VARIABLE] = str(home)


class _WithoutPandas:
    """An import hook that hides pandas.

    No command is handed a frame, but pyarrow would import pandas just to look for one.
    """

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def run_as_program() -> None:
    """Runs the command with settings that only a process of its own may make. They take a third off a short command."""
    gc.set_threshold(100_000)  # importing makes a million objects, none of them garbage
    if not {"serve", "cluster", "--scheduler"} & {each.partition("=")[0] for each in sys.argv}:
        sys.meta_path.insert(0, _WithoutPandas())
    try:
        main()
    finally:
        gc.freeze()


def main() -> None:
    arguments = [each for each in sys.argv[1:] if each != "--debug"]
    is_debug = len(arguments) < len(sys.argv) - 1
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("shoal").setLevel(logging.DEBUG if is_debug else logging.WARNING)
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(arguments, prog_name="shoal")
    except Exception as error:
        if is_debug:
            raise
        message = (
            str(error) if isinstance(error, ShoalError | OSError) else f"{error!r}. Add --debug for the traceback."
        )
        print_error(message)
        sys.exit(2 if isinstance(error, InputError | ConflictError) else 3)
