"""Writes a result where `html` says: as one page, or for a programme as a folder with an index."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from shoal.editlog import disk
from shoal.editlog.errors import InputError
from shoal.experiments import decisions, phrases
from shoal.experiments.decisions import Decision
from shoal.experiments.report import html
from shoal.experiments.report.result import ABResult
from shoal.pages.render import Frame, Link, render
from shoal.storage import atomic_file

_INDEX = "index.html"
_URGENCY = ("failed", "untrusted", "worse", "better", "unclear", "waiting")
_COUNTED = ("failed", "not to be trusted", "with harm", "to ship", "undecided", "waiting")


class _Row(NamedTuple):
    urgency: int
    link: Link
    decision: Decision
    outlook: str
    users: int | None
    dates: list[str]
    result: ABResult


def _is_folder(path: str | os.PathLike[str], *, is_programme: bool) -> bool:
    return is_programme and not str(path).lower().endswith((".html", ".htm"))


def check_destination(path: str | os.PathLike[str], *, is_programme: bool) -> None:
    folder = Path(path).expanduser()
    if not _is_folder(path, is_programme=is_programme):
        atomic_file.check_destination(path)
    elif folder.is_file() or not folder.parent.is_dir():
        raise InputError(f"Cannot write pages into {folder}. Name a folder, within a folder that exists.")


def _file_name(experiment: str) -> str:
    """A name that is not plain gets a hash too, so that no two share a file, even where letter case is ignored."""
    plain = re.sub(r"[^a-z0-9_-]+", "-", experiment.lower()).strip("-")[:80]
    if plain == experiment and f"{plain}.html" != _INDEX:
        return f"{plain}.html"
    return f"{plain or 'experiment'}.{hashlib.sha256(experiment.encode(errors='replace')).hexdigest()[:8]}.html"


def urgency(status: str, tone: str) -> int:
    """The place of an experiment in a list that has the most urgent first."""
    kind = status if status in _URGENCY else tone
    return _URGENCY.index(kind) if kind in _URGENCY else len(_URGENCY)


def _rows(result: ABResult) -> Iterator[_Row]:
    for absence in result.absent:
        is_failed, name = absence["status"] == "failed", absence["name"]
        decision = Decision("worse" if is_failed else "unclear", absence["status"].capitalize(), absence["reason"])
        own = replace(result, experiments=[], absent=[absence])
        yield _Row(urgency(absence["status"], decision.tone), Link(name, _file_name(name)), decision, "", None, [], own)
    for experiment in result.experiments:
        own = result.only(name := str(experiment["name"]))
        decision = decisions.decision(experiment, own.settings)
        outlook = next((decisions.outlook_words(each, own.settings) for each in experiment["outlook"].values()), "")
        if experiment["counted_to"] and not experiment["has_ended"]:
            outlook = f"The events go up to {experiment['counted_to']}. {outlook}".strip()
        dates, users = (phrases.dates(own.settings) or "").split(), sum(experiment["users"].values())
        yield _Row(
            urgency("running", decision.tone), Link(name, _file_name(name)), decision, outlook, users, dates, own
        )


def write_pages(path: str | os.PathLike[str], result: ABResult, *, is_whole: bool) -> None:
    """An experiment without results gets a page too, which replaces that of an earlier run.

    The index comes last. A run of only some experiments leaves the one that is there, which lists them all.
    """
    if not _is_folder(path, is_programme=result.settings["programme"] is not None):
        atomic_file.write_text(path, result.to_html())
        return
    folder, rows = Path(path).expanduser(), sorted(_rows(result), key=lambda each: each.urgency)
    with disk.writing(folder):
        folder.mkdir(exist_ok=True)
    for row in rows:
        page = html.render_page(row.result.parts(), Frame([Link("All experiments", _INDEX)]))
        atomic_file.write_text(folder / row.link.url, page)
    if not is_whole and (folder / _INDEX).exists():
        return
    counts = ", ".join(f"{count} {_COUNTED[at]}" for at, count in Counter(row.urgency for row in rows).items())
    summary = f"{counts}. Made on {datetime.now(UTC):%Y-%m-%d at %H:%M} UTC."
    index = render("readout/index.html", title=result.settings["programme"], summary=summary, rows=rows)
    atomic_file.write_text(folder / _INDEX, index)
