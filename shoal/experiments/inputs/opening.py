"""Opens what a run names: files, frames, tables, or an experiment file in place of the assignments."""

import os
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError
from shoal.experiments.assignment.experiment_file import Experiment, is_experiment_file, read_design
from shoal.experiments.inputs.column_inference import name_columns, survey_columns
from shoal.experiments.inputs.sides import Roles
from shoal.experiments.spec.option_values import as_names
from shoal.experiments.spec.options import ABOptions
from shoal.ingest.sources.arrow import TableInput
from shoal.ingest.sources.base import Input, ReadOptions
from shoal.ingest.sources.find import FoundFile
from shoal.ingest.sources.open import Source, as_list, find_files, open_inputs
from shoal.lake.input import LakeInput, find_lake_table
from shoal.lake.lakes import Lakes
from shoal.lake.table import Moment
from shoal.recovery.home import Home
from shoal.recovery.progress import Progress
from shoal.scheduling.job import Job
from shoal.types.identifiers import find_column, fold_header

MAX_SOURCE_COUNT = 32


class Tables(NamedTuple):
    """Where a run finds the tables that it names."""

    home: Home | None
    snapshot: Snapshot | None
    lakes: Lakes
    moment: Moment | None = None  # of lake tables


def _open(source: Source, options: ReadOptions, place: Tables) -> list[Input]:
    """A name is a table if the home has such a table. Write ./name for a file of the same name."""
    home, snapshot, lakes, moment = place
    tables: dict[object, Input] = {}
    others = []
    for each in as_list(source):
        table = None
        if isinstance(each, InputError):  # A server has not found the table, which a programme may not need.
            raise each
        if isinstance(each, Table):
            table = each
        elif snapshot and isinstance(each, str):
            table = snapshot.find_table(each)
        if home and snapshot and table:
            tables[table.id] = TableInput(home.paths, snapshot, snapshot.table_by_id(table.id), options)
        elif lake := find_lake_table(lakes, each, moment):
            tables[lake] = LakeInput(lakes, lake, options)
        elif isinstance(each, str) and os.sep not in each and not find_files(each):
            known = "For a table, give --home."
            if snapshot:
                known = f"The tables are: {', '.join(snapshot.tables()[:20]) or 'none'}."
            raise InputError(f"There is no file or table {each}. {known}")
        else:
            others.append(each)
    if tables and not others:
        return list(tables.values())
    return [*tables.values(), *open_inputs(others, options)]


def _design(assignments: Source, events: Source, options: ABOptions) -> tuple[Experiment, ...]:
    """The experiments asked for, if the assignments are an experiment file."""
    sources = as_list(assignments)
    if sources and all(isinstance(each, Experiment) for each in sources):  # A programme has read them already.
        return tuple(sources)
    if not any(map(is_experiment_file, sources)):
        return ()
    if len(sources) > 1 or events is None:
        raise InputError("Give one experiment file in place of the assignments, and then the events.")
    for name in ("group", "experiment_column", "split"):
        if getattr(options, name) is not None:
            raise InputError(f"{sources[0]} already says what --{name.replace('_', '-')} would. Remove that option.")
    design = {each.name: each for each in read_design(sources[0], options.timezone)}
    if unknown := [name for name in (*options.experiments, *options.partners) if name not in design]:
        raise InputError(f"There is no experiment {unknown[0]!r} in {sources[0]}. It has: {', '.join(design)}.")
    return tuple(design[name] for name in dict.fromkeys([*(options.experiments or design), *options.partners]))


def require_users(source_count: int, options: ABOptions) -> None:
    """Where groups follow from ids, several sources leave it open whose users are in the experiment."""
    if options.users is None and source_count > 1:
        raise InputError("With an experiment file and several sources, say who its users are: --users SOURCE.")


def named_sources(events: Source, options: ABOptions, unused: Iterable[str | None] = ()) -> dict[str | None, Source]:
    """The options may also speak of `unused` sources, which a programme has for other experiments."""
    sources: dict[str | None, Source] = {} if events is None else {None: events}
    if isinstance(events, Mapping):
        sources = dict(events)
        if odd := [name for name in events if not (isinstance(name, str) and name.isidentifier())]:
            raise InputError(
                f"A source's name is a word, such as orders; not {odd[0]!r}. Give it a file, frame or table."
            )
        if not 1 <= len(set(map(fold_header, events))) == len(events) <= MAX_SOURCE_COUNT:
            raise InputError(f"Give 1 to {MAX_SOURCE_COUNT} sources of events, each with a name of its own.")
    names = [name for name in dict.fromkeys([*sources, *unused]) if name]
    for option, given in (("--event-time", options.event_time), ("--event-unit", options.event_unit)):
        for name in given if isinstance(given, Mapping) else ():
            if not find_column(name, names):
                remedy = f"They are: {', '.join(names)}." if names else f"Name it: --events {name}=SOURCE."
                raise InputError(f"{option} names {name!r}, which is not a source of events. {remedy}")
    return sources


class Opened(NamedTuple):
    assignments: list[Input] | None
    sources: dict[str | None, list[Input]]
    users: list[Input] | None
    design: tuple[Experiment, ...]


class Opener:
    """Opens each input once, however many experiments name it."""

    def __init__(self, tables: Tables, progress: Progress) -> None:
        self._tables, self._progress = tables, progress
        self._opened: dict[Hashable, list[Input]] = {}

    def _inputs(self, role: str | None, source: Source, options: ABOptions, *expected: str | None) -> list[Input]:
        """Each role gets inputs of its own, since an input remembers what its columns were wanted for."""
        key = role, identity_of(source), expected
        if key not in self._opened:
            columns = tuple(filter(None, expected))
            reading = ReadOptions(options.decimal, options.date_order, columns, progress=self._progress)
            self._opened[key] = _open(source, reading, self._tables)
        return self._opened[key]

    def events(self, name: str | None, source: Source, options: ABOptions) -> list[Input]:
        units = options.event_unit_of(name) or [unit.split("=")[-1] for unit in options.unit_columns]
        return self._inputs(f"events {name}", source, options, *units)

    def all(self, assignments: Source, events: Source, options: ABOptions, unused: Iterable[str | None] = ()) -> Opened:
        design = _design(assignments, events, options)
        units, event_units = ([unit.split("=")[side] for unit in options.unit_columns] for side in (0, -1))
        assigned = None if design else self._inputs("assignments", assignments, options, *units, options.group)
        sources = {
            name: self.events(name, each, options) for name, each in named_sources(events, options, unused).items()
        }
        users = None
        if options.users is not None:
            users = self._inputs("users", options.users, options, *as_names(options.users_unit), *units, *event_units)
        return Opened(assigned, sources, users, design)


def identity_of(source: Source) -> Hashable:
    """Equal for the same names, files or tables. A frame equals only itself."""
    if isinstance(source, Table | FoundFile):
        return repr(source)
    if isinstance(source, list | tuple):
        return tuple(map(identity_of, source))
    return str(source) if isinstance(source, str | os.PathLike | None) else id(source)


def settle_roles(opened: Opened, options: ABOptions, job: Job, *, may_glance: bool) -> Roles:
    assigned, sources, users, design = opened
    roles = name_columns(assigned, sources, users, options, design)
    if options.history and any(side.unit == [column] for side, column in roles.by):
        raise InputError("--by the user's id would keep each user's figures in the history. Say --no-history.")
    survey_columns(roles, options, threads=job.threads, may_glance=may_glance)
    if design and users is None:
        roles.guesses.append("users: those with an event, from their first; --users would count the others too")
    return roles
