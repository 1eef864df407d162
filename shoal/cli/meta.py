"""`shoal meta`: looking after the catalog."""

import json
import time
from collections import deque
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from shoal.cli import common
from shoal.cli.output import Format, confirm, note, print_csv, print_json, print_record, print_table
from shoal.recovery import log_migration
from shoal.recovery.backup import back_up, restore
from shoal.recovery.home import Home
from shoal.recovery.paths import HomePaths
from shoal.recovery.salvage import SalvagePlan, salvage
from shoal.recovery.startup import require_home
from shoal.recovery.status import read_log, read_status
from shoal.recovery.verify import verify_home

app = typer.Typer(no_args_is_help=True, help="Look after the catalog.")


@app.command()
def status(home: common.HomeOption = None, output: common.FormatOption = Format.TABLE) -> None:
    """Show what the catalog holds, and the state of its images and its log."""
    with Home(common.require_home(home), read_only=True) as catalog:
        print_record(read_status(catalog), output)


@app.command()
def replicate(
    zookeeper: Annotated[str, typer.Option(metavar="HOSTS", help="As in host1:2181,host2:2181,host3:2181.")],
    home: common.HomeOption = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Move the log into ZooKeeper, so that several frontends can serve the home."""
    print_record({"position": log_migration.replicate(HomePaths(common.require_home(home)), zookeeper)}, output)


@app.command()
def localise(home: common.HomeOption = None, output: common.FormatOption = Format.TABLE) -> None:
    """Move the log back from ZooKeeper to this machine."""
    print_record({"position": log_migration.localise(HomePaths(common.require_home(home)))}, output)


@app.command()
def checkpoint(
    home: common.HomeOption = None, server: common.ServerOption = None, output: common.FormatOption = Format.TABLE
) -> None:
    """Write an image now, and trim the log."""
    if server:
        print_record({"position": common.connect(server, home).checkpoint()}, output)
        return
    paths = HomePaths(common.require_home(home))
    require_home(paths)
    with Home(paths.root) as catalog:
        print_record({"position": catalog.checkpoint()}, output)


@app.command()
def migrate(home: common.HomeOption = None, output: common.FormatOption = Format.TABLE) -> None:
    """Bring a home of an earlier release to the current format now. Its first write would do so too."""
    from shoal.api.opening import start_engine

    require_home(paths := HomePaths(common.require_home(home)))
    with common.progress_on_stderr() as progress, start_engine(Home(paths.root), progress=progress) as engine:
        engine.views.catch_up_all(progress)
        print_record({"position": engine.home.snapshot().position}, output)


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
            (each["position"], each["time"], each["edit"], _shortened(json.dumps(each["fields"], ensure_ascii=False)))
            for each in entries
        )
        print_table(columns, rows, left_count=4)


@app.command()
def verify(home: common.HomeOption = None, output: common.FormatOption = Format.TABLE) -> None:
    """Check images, log, invariants and every data file, and list orphans. Exits 1 if anything is damaged."""
    from shoal.storage.dictionary.check import find_wrong_slots

    paths = HomePaths(common.require_home(home))
    with common.progress_on_stderr() as progress:
        findings = verify_home(paths, progress)
        is_damaged = bool(findings.problems)
        if not is_damaged:
            with Home(paths.root, read_only=True) as catalog:
                findings.problems += find_wrong_slots(paths, catalog.snapshot(), progress)
    print_record({"ok": not findings.problems} | asdict(findings), output)
    if is_damaged:
        note("Copy the files back from a backup, restore one, or see what `shoal meta salvage` can keep.")
    if findings.problems:
        raise typer.Exit(1)


@app.command()
def backup(
    target: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    home: common.HomeOption = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Copy the catalog and the data, consistently, while writes go on."""
    with common.progress_on_stderr() as progress:
        copied = back_up(HomePaths(common.require_home(home)), HomePaths(target), progress)
    print_record(copied._asdict(), output)


@app.command("restore")
def restore_command(
    source: Annotated[Path, typer.Argument(help="A backup, or another home.")],
    position: Annotated[int | None, typer.Option("--to-position", help="Stop after this log position.")] = None,
    moment: Annotated[str | None, typer.Option("--to-time", help="Stop here. ISO 8601; UTC without a zone.")] = None,
    home: common.HomeOption = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Make the home, which must be new or empty, from a backup."""
    paths = HomePaths(common.require_home(home))
    time_ms = None if moment is None else round(common.parse_time("--to-time", moment).timestamp() * 1000)
    with common.progress_on_stderr() as progress:
        copied = restore(HomePaths(source), paths, _now_ms(), position, time_ms, progress)
    print_record(copied._asdict(), output)


@app.command("salvage")
def salvage_command(
    is_confirmed: Annotated[bool, typer.Option("--yes", help="Go ahead without asking.")] = False,
    home: common.HomeOption = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Keep what can be kept of a damaged home. Says what would be lost, asks, and keeps the original."""
    paths = HomePaths(common.require_home(home))

    def agrees(plan: SalvagePlan) -> bool:
        for damage in plan.damage:
            note(f"Damage: {damage}")
        for loss in plan.losses:
            note(f"Would be lost: {loss}")
        note(f"The catalog would be kept to position {plan.kept_position}.{'' if plan.losses else ' Nothing is lost.'}")
        if not is_confirmed:
            confirm()
        return True

    with common.progress_on_stderr() as progress:
        plan = salvage(paths, agrees, _now_ms(), progress)
    if plan.dictionaries_to_rebuild:
        from shoal.storage.upkeep.dictionary_rebuild import rebuild_dictionary
        from shoal.storage.write.manager import TransactionManager

        with Home(paths.root) as catalog:
            for group_id in plan.dictionaries_to_rebuild:
                with TransactionManager(catalog, threads=1).begin() as transaction:
                    rebuild_dictionary(transaction, group_id)
    if not plan.damage:
        note("Nothing is damaged, so nothing was changed.")
    elif plan.losses:
        note("Load the lost rows again. If a load is called a duplicate though its rows are gone, say --again.")
    if plan.original and plan.was_replicated:
        note("The log is now on this machine. For several frontends, run `shoal meta replicate` again.")
    print_record({"position": plan.kept_position, "lost": plan.losses, "original": plan.original}, output)


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


def _shortened(text: str) -> str:
    return text if len(text) <= 160 else f"{text[:157]}..."
