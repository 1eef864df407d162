"""`shoal.ab` and `Database.ab`: from keywords and a config file to a result, and to where it is stored."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import fields
from typing import Any

from shoal.api.opening import start_engine
from shoal.auth.users import OWNER, make_resource_request
from shoal.editlog.errors import InputError
from shoal.engine import Engine
from shoal.experiments.report.result import ABResult
from shoal.experiments.report.result_table import find_result_table, write_into
from shoal.experiments.run import run_ab
from shoal.experiments.spec.config import with_config
from shoal.experiments.spec.options import ABOptions
from shoal.ingest.sources.open import Source
from shoal.recovery.home import Home
from shoal.recovery.paths import HomePaths
from shoal.recovery.progress import Progress, silent
from shoal.recovery.scratch import Scratch
from shoal.recovery.startup import is_home
from shoal.scheduling.job import Job
from shoal.scheduling.threads import core_count
from shoal.storage import atomic_file

_KEYWORDS = {"assignments", "events", "home", *(each.name for each in fields(ABOptions))}


def analyse(keywords: Mapping[str, Any], engine: Engine | None, job: Job, progress: Progress) -> ABResult:
    if unknown := sorted(keywords.keys() - _KEYWORDS):
        raise InputError(f"There is no option {unknown[0]}. docs/ab.md lists them.")
    if "assignments" not in keywords:
        raise InputError("Name the assignments: shoal ab ASSIGNMENTS [EVENTS] --unit COL --group COL.")
    options = ABOptions(
        **{key: value for key, value in keywords.items() if key not in ("assignments", "events", "home")}
    )
    options.check()
    if options.html is not None:
        atomic_file.check_destination(options.html)
    if options.into is not None:
        if engine is None:
            raise InputError("--into needs a home to keep the table in. Give one with --home or SHOAL_HOME.")
        engine.home.require_writable()
        find_result_table(engine.home.snapshot(), options.into)
    home, cache = (engine.home, engine.cache()) if engine else (None, None)
    result = run_ab(keywords["assignments"], keywords.get("events"), options, home, cache, job, job.watching(progress))
    if engine and options.into is not None:
        write_into(engine.transactions, options.into, result)
    if options.html is not None:
        atomic_file.write_text(options.html, result.to_html())
    return result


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
    resources = make_resource_request(OWNER, compute_group, priority, timeout)
    with ExitStack() as stack:
        if "home" in keywords and ("into" in keywords or is_home(HomePaths(keywords["home"]))):
            catalog = Home(keywords["home"], read_only="into" not in keywords)
        elif scheduler is None or "into" in keywords:
            with (job := Job(threads or core_count(), resources=resources)).running():
                return analyse(keywords, None, job, progress)
        else:  # Backends have to see the scratch folder, and on other machines that takes a home.
            catalog = Home(keywords.get("home") or stack.enter_context(Scratch()).path)
        engine = stack.enter_context(start_engine(catalog, threads, scheduler=scheduler, progress=progress))
        return analyse(keywords, engine, stack.enter_context(engine.admitted(engine.new_job(resources))), progress)
