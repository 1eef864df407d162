"""One A/B run, from what the user names to a result."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import date, timedelta
from typing import Any

from catalog.snapshot import Snapshot
from editlog.errors import InputError
from recovery.home import Home
from recovery.progress import Progress, silent
from shoal.backends.threads import core_count, run_fragments
from shoal.experiments.checks import check_outcome
from shoal.experiments.colocation import colocated
from shoal.experiments.fragment import Partial, run_fragment
from shoal.experiments.options import ABOptions
from shoal.experiments.plan import make_fragments, make_plan
from shoal.experiments.result import ABResult
from shoal.experiments.roles import find_roles
from shoal.experiments.summary import Summariser, merge_partials
from shoal.storage.inputs.base import Input, ReadOptions
from shoal.storage.inputs.sources import Source, as_list, find_files, open_inputs
from shoal.storage.inputs.typed import TableInput


def ab(
    assignments: Source,
    events: Source = None,
    *,
    threads: int | None = None,
    progress: Progress = silent,
    **options: Any,
) -> ABResult:
    """Experiment results from files or frames, without a home. The options are those of `Database.ab`."""
    if options.get("into") is not None:
        raise InputError("--into needs a home to keep the table in. Give one with --home or SHOAL_HOME.")
    return run_ab(assignments, events, ABOptions(**options), None, threads or core_count(), progress)


def _open(source: Source, options: ReadOptions, home: Home | None, snapshot: Snapshot | None) -> list[Input]:
    """A name is a table if the home has such a table. Write ./name for a file of the same name."""
    tables: dict[int, Input] = {}
    others = []
    for each in as_list(source):
        if home and snapshot and isinstance(each, str) and (table := snapshot.find_table(each)):
            tables[table.id] = TableInput(home.paths, snapshot, table, options)
        elif isinstance(each, str) and os.sep not in each and not find_files(each):
            known = (
                f"The tables are: {', '.join(snapshot.tables()[:20]) or 'none'}."
                if snapshot
                else "For a table, give --home."
            )
            raise InputError(f"There is no file or table {each}. {known}")
        else:
            others.append(each)
    return [*tables.values(), *(open_inputs(others, options) if others or not tables else ())]


def _row_account(tally: Counter[str]) -> dict[str, Any]:
    dropped = {reason: count for reason, count in sorted(tally.items()) if count and reason != "used"}
    return {"read": tally.total(), "used": tally["used"], "dropped": dropped}


def _date(day: int | None) -> date | None:
    return None if day is None else date(1970, 1, 1) + timedelta(days=day)


def run_ab(
    assignments: Source, events: Source, options: ABOptions, home: Home | None, threads: int, progress: Progress
) -> ABResult:
    options.check()
    snapshot = home.snapshot() if home else None
    reading = ReadOptions(options.decimal, options.date_order, progress=progress)
    units = (options.unit or "").split("=")

    def inputs(source: Source, *expected: str | None) -> list[Input]:
        return _open(source, replace(reading, expected_columns=tuple(filter(None, expected))), home, snapshot)

    roles = find_roles(
        inputs(assignments, units[0], options.group),
        None if events is None else inputs(events, units[-1]),
        None if options.users is None else inputs(options.users, options.users_unit, *units),
        options,
    )
    with colocated(roles, home, threads, progress) as tables:
        plan = make_plan(tables, roles, options)
        fragments, pruned = make_fragments(tables, plan)

        def partials() -> Iterator[Partial]:
            for done, partial in enumerate(run_fragments(run_fragment, fragments, threads), 1):
                progress("Computing metrics", done, len(fragments))
                yield partial

        merged = merge_partials(partials(), plan)
        merged.tallies["events"].update(pruned)
        check_outcome(merged, tables, roles, plan)
    experiments = Summariser(merged, plan, options, roles.guesses, roles.warnings).experiments()
    sides = ["events", "assignments", *(["users"] if plan.has_users else [])]
    rows = {side: _row_account(merged.tallies[side]) for side in sides}
    return ABResult(experiments, rows, roles.guesses, roles.warnings, _date(options.first_day), _date(options.last_day))
