"""`shoal.ab`, `shoal.check` and `shoal.power`: from keywords and a config file to a result, and where it is stored."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import partial
from typing import Any

from shoal.api.opening import start_engine
from shoal.auth.users import OWNER, make_resource_request
from shoal.catalog.schema import (
    DEFAULT_DATABASE,
    INTERNAL_CATALOG,
    READOUTS_TABLE,
    catalog_of,
    check_name,
    split_table_name,
)
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import AccessError, InputError, LockedError
from shoal.engine import Engine
from shoal.experiments.inputs.opening import Tables
from shoal.experiments.power.question import POWER_KEYWORDS, Answer, answer_power
from shoal.experiments.programme.check import Finding, check_experiments, check_top_level
from shoal.experiments.programme.members import Programme
from shoal.experiments.programme.runner import run_programme
from shoal.experiments.report import history, site
from shoal.experiments.report.result import ABResult
from shoal.experiments.report.result_table import find_result_table, write_into, write_into_lake
from shoal.experiments.run import Workplace, run_ab
from shoal.experiments.spec.config import Keywords, inputs_in, read_config, with_config
from shoal.experiments.spec.option_values import as_names, has_clock, parse_moment
from shoal.experiments.spec.options import OPTION_NAMES, ABOptions
from shoal.ingest.sources.open import Source, as_list, find_files
from shoal.lake.input import find_lake_table
from shoal.lake.lakes import Lakes
from shoal.lake.table import LakeTable, Moment
from shoal.recovery.home import Home
from shoal.recovery.paths import HomePaths
from shoal.recovery.progress import Progress, silent
from shoal.recovery.startup import is_home
from shoal.recovery.store.scratch import Scratch
from shoal.scheduling.job import Job, ResourceRequest
from shoal.scheduling.threads import core_count

_KEYWORDS = {"assignments", "events", "home", "experiments", "layers", "config_file", "notice", "as_of", *OPTION_NAMES}


def workplace(engine: Engine | None, job: Job, progress: Progress) -> Workplace:
    if engine is None:
        return Workplace(Tables(None, None, Lakes(None, None)), None, job, job.watching(progress))
    tables = Tables(engine.home, engine.home.snapshot(), engine.lakes())
    return Workplace(tables, engine.cache(), job, job.watching(progress))


def time_as_of(given: object) -> int:
    if not isinstance(given, datetime) and not (isinstance(given, str) and has_clock(given)):
        raise InputError(f"--as-of takes a time, as in 2026-01-31T14:30:00Z; not {given!r:.80}.")
    return parse_moment("--as-of", given, None, is_end=False) // 1000


def named_inputs(keywords: Keywords) -> list[Source]:
    return [each for holder, key in inputs_in(keywords) for each in as_list(holder[key])]


def _in_the_past(place: Workplace, keywords: Keywords) -> Workplace:
    """It uses no cache, whose orders are of the tables as they are. A server has found the tables already."""
    tables, given, named = place.tables, keywords["as_of"], named_inputs(keywords)
    if isinstance(given, Snapshot):
        return place._replace(tables=tables._replace(snapshot=given), cache=None)
    tables = tables._replace(moment=Moment(time_ms := time_as_of(given), None))
    others = [each for each in named if not find_lake_table(tables.lakes, each, tables.moment)]
    is_of_lake = len(others) < len(named)
    if is_of_lake and not any(isinstance(each, str) and not find_files(each) for each in others):
        return place._replace(tables=tables, cache=None)  # A lake's past may be longer than the home's.
    if tables.home is None:
        raise InputError("--as-of reads the past of a home's tables. Give the home with --home or SHOAL_HOME.")
    past = tables.home.past_snapshot(time_ms=time_ms)
    if not is_of_lake and not any(isinstance(each, str) and past.find_table(each) for each in others):
        raise InputError("--as-of reads the past of tables, and no input was a table then. Files have no past.")
    return place._replace(tables=tables._replace(snapshot=past), cache=None)


def wants_history(keywords: Mapping[str, Any]) -> bool:
    """A run on the past would pass for the newest readout."""
    return bool(keywords.get("history", "experiments" in keywords and "as_of" not in keywords))


def _database_of_inputs(keywords: Keywords, snapshot: Snapshot, lakes: Lakes) -> str:
    """Whoever may read the history sees what it was made from, so by default it lies beside just that."""
    named = named_inputs(keywords)
    if any(lakes.has(each) or isinstance(each, LakeTable) for each in named):
        raise InputError(
            "A lake cannot keep the readouts. Say which database's readers may see them, as in "
            f'history = "{DEFAULT_DATABASE}"; or keep none, with history = false.'
        )
    tables = (snapshot.find_table(each) if isinstance(each, str) else each for each in named)
    databases = sorted({split_table_name(each.name)[0] for each in tables if isinstance(each, Table)})
    if len(databases) > 1:
        raise InputError(
            f"The tables are in {' and '.join(databases)}. Say whose readers may see the readouts, as in "
            f'history = "{databases[0]}"; or keep none, with history = false.'
        )
    return databases[0] if databases else DEFAULT_DATABASE


def _history_database(
    keywords: Keywords,
    engine: Engine | None,
    place: Workplace,
    require_load: Callable[[str], None],
    warnings: list[str],
) -> str | None:
    """A history that was not asked for is kept where that is possible. One that was must be."""
    given = keywords.get("history")
    if not wants_history(keywords):
        return None
    if engine is None or (engine.home.read_only and given is None):
        if given is not None:
            raise InputError("history needs a home to keep the readouts in. Give one with --home or SHOAL_HOME.")
        warnings.append(
            f"The readouts are not kept, since {'the home is read-only' if engine else 'there is no home'}."
        )
        return None
    engine.home.require_writable()
    _, snapshot, lakes, _ = place.tables
    assert snapshot is not None
    database = given if isinstance(given, str) else _database_of_inputs(keywords, snapshot, lakes)
    check_name("database", database)
    try:
        require_load(f"{database}.{READOUTS_TABLE}")
    except AccessError as error:
        if given is not None:
            raise
        warnings.append(f"The readouts are not kept. {error}")
        return None
    history.require_room(engine.home.snapshot(), database)
    return database


def _is_in_lake(table: str) -> bool:
    return catalog_of(split_table_name(table)[0]) != INTERNAL_CATALOG


def _compute(keywords: Keywords, place: Workplace) -> ABResult:
    if "experiments" in keywords:
        return run_programme(Programme(keywords, place.opener()), place)
    if "assignments" not in keywords or "layers" in keywords:
        raise InputError("Name the assignments: shoal ab ASSIGNMENTS [EVENTS] --unit COL --group COL.")
    return run_ab(keywords["assignments"], keywords.get("events"), ABOptions.from_keywords(keywords), place)


def analyse(
    keywords: Keywords,
    engine: Engine | None,
    job: Job,
    progress: Progress,
    require_load: Callable[[str], None] = lambda table: None,
) -> ABResult:
    """`require_load` raises unless the caller may write to a table."""
    if unknown := sorted(keywords.keys() - _KEYWORDS):
        raise InputError(f"There is no option {unknown[0]}. docs/ab.md lists them.")
    page, into, warnings = keywords.get("html"), keywords.get("into"), list(as_names(keywords.get("notice")))
    if page is not None:
        site.check_destination(page, is_programme="experiments" in keywords)
    if into is not None:
        if engine is None:
            raise InputError("--into needs a home to keep the table in. Give one with --home or SHOAL_HOME.")
        engine.home.require_writable()
        require_load(into)
        if _is_in_lake(into):
            write_into_lake(engine.lakes(), into, None)
        else:
            find_result_table(engine.home.snapshot(), into)
    place = workplace(engine, job, progress)
    if "as_of" in keywords:
        place = _in_the_past(place, keywords)
    database = _history_database(keywords, engine, place, require_load, warnings)
    keywords = {key: value for key, value in keywords.items() if key != "as_of"}
    result = _compute(keywords | {"history": database or False}, place)
    if engine and database is not None:
        history.keep_readouts(engine.transactions, database, result, place.position)
    if engine and into is not None and result.experiments:
        if _is_in_lake(into):
            write_into_lake(engine.lakes(), into, result)
        else:
            write_into(engine.transactions, into, result)
    if page is not None:
        site.write_pages(page, result, is_whole=not keywords.get("experiment"))
    result.warnings.extend(warnings)
    return result


@contextmanager
def started(
    home: str | os.PathLike[str] | None,
    resources: ResourceRequest,
    *,
    writes: bool = False,
    threads: int | None = None,
    scheduler: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
) -> Iterator[tuple[Engine | None, Job]]:
    """Opens a home for one job. A home that is not there is made only if something is to be written to it."""
    with ExitStack() as stack:
        if home is not None and (writes or is_home(HomePaths(home))):
            catalog = Home(home, read_only=not writes)
        elif scheduler is None or writes:
            with (job := Job(threads or core_count(), resources=resources)).running():
                yield None, job
            return
        else:  # Backends have to see the scratch folder, and on other machines that takes a home.
            catalog = Home(home or stack.enter_context(Scratch()).path)
        engine = stack.enter_context(start_engine(catalog, threads, scheduler=scheduler, progress=progress))
        yield engine, stack.enter_context(engine.admitted(engine.new_job(resources)))


def ab(
    assignments: Source = None,
    events: Source = None,
    *,
    home: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    scheduler: str | os.PathLike[str] | None = None,
    compute_group: str | None = None,
    priority: str | int | None = None,
    timeout: float | None = None,
    progress: Progress = silent,
    **options: Any,
) -> ABResult:
    """Experiment results from files or frames, or the tables of a `home`. The options are those of `Database.ab`."""
    keywords = with_config({"assignments": assignments, "events": events, "home": home} | options)
    resources, home = make_resource_request(OWNER, compute_group, priority, timeout), keywords.get("home")
    start = partial(started, home, resources, threads=threads, scheduler=scheduler, progress=progress)
    must_write = "into" in keywords or bool(keywords.get("history"))
    with ExitStack() as stack:
        try:
            own = stack.enter_context(start(writes=must_write or (home is not None and wants_history(keywords))))
        except LockedError:
            if must_write:
                raise
            notice = (
                "The readouts are not kept, since another process is writing to the home. For a server, say --server."
            )
            keywords, own = keywords | {"history": False, "notice": notice}, stack.enter_context(start(writes=False))
        return analyse(keywords, *own, progress)


def check(
    config: str | os.PathLike[str],
    *,
    home: str | os.PathLike[str] | None = None,
    default_home: str | os.PathLike[str] | None = None,
    inputs: bool = True,
) -> list[Finding]:
    """The mistakes in a file, without running it. `home` wins over the file's own, and that over `default_home`."""
    if findings := check_top_level(config):
        return findings
    keywords = read_config(config)
    if not inputs:
        return check_experiments(config, keywords, None)
    with started(home or keywords.get("home") or default_home, ResourceRequest()) as (engine, job):
        place, file = workplace(engine, job, silent), keywords["config_file"]
        findings = check_experiments(config, keywords, place.opener())
        if place.tables.snapshot and wants_history(keywords) and not isinstance(keywords.get("history"), str):
            try:
                _database_of_inputs(keywords, place.tables.snapshot, place.tables.lakes)
            except InputError as error:
                findings.append(Finding(os.fspath(config), file.line_of(("history",)), "history", str(error)))
    if findings and engine is None and home is None and "home" in keywords:
        missing = Finding(findings[0].file, file.line_of(("home",)), "home", f"There is no home in {keywords['home']}.")
        return [missing, *findings]
    return findings


def power_keywords(given: Mapping[str, Any]) -> Keywords:
    if unknown := sorted(given.keys() - {*POWER_KEYWORDS, "config", "home"}):
        raise InputError(f"There is no option {unknown[0]}. docs/planning.md lists them.")
    return with_config(given)


def power(
    events: Source = None, *, home: str | os.PathLike[str] | None = None, progress: Progress = silent, **options: Any
) -> Answer:
    """The users and days that an experiment needs, and the smallest effect that it finds. See `shoal power`."""
    keywords = power_keywords({"events": events, "home": home} | options)
    with started(keywords.get("home"), ResourceRequest(), progress=progress) as (engine, job):
        return answer_power(keywords, workplace(engine, job, progress))
