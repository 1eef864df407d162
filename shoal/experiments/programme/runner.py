"""Runs a programme. Whatever is wrong with one experiment, the others get their results."""

import time
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from shoal.editlog.errors import CancelledError, InputError
from shoal.experiments.analysis.empty_run import known_experiments
from shoal.experiments.analysis.verdicts import find_goals
from shoal.experiments.colocation.relations import Colocated
from shoal.experiments.inputs.sides import Roles
from shoal.experiments.planning.plan_times import are_assigned_by_date
from shoal.experiments.programme.batches import alike_in_reading, batches_of, joint_options, passes_of
from shoal.experiments.programme.members import Member, Programme, require_known
from shoal.experiments.report.result import ABResult
from shoal.experiments.report.settings import (
    common_settings,
    describe_settings,
    mark_proportions,
    row_accounts,
    summed_rows,
)
from shoal.experiments.report.summary import Passes, Summariser
from shoal.experiments.result_types import Absence, ExperimentResult, RowAccount
from shoal.experiments.run import Findings, SharedInputError, Workplace, guesses_of, measure, with_tables
from shoal.experiments.spec.mistakes import in_keys
from shoal.experiments.spec.options import EVERY_METRIC, ABOptions
from shoal.types.identifiers import fold_header

FAILED, WAITING = "failed", "waiting"


class _Outcome:
    """What some experiments came to."""

    def __init__(self) -> None:
        self.results: dict[str, ExperimentResult] = {}
        self.absences: dict[str, Absence] = {}
        self.rows: list[dict[str, RowAccount]] = []  # by pass
        self.guesses: list[str] = []

    def add(self, other: "_Outcome") -> None:
        self.results |= other.results
        self.absences |= other.absences
        self.rows += other.rows
        self.guesses += other.guesses

    def leave_out(self, name: str, status: str, reason: str, *, may_quote_rows: bool = False) -> None:
        self.absences[name] = {"name": name, "status": status, "reason": reason, "may_quote_rows": may_quote_rows}

    def add_isolated(self, sets: Sequence[Sequence[Member]], work: Callable[[Sequence[Member]], "_Outcome"]) -> None:
        """An error in shared work does not say whose it is. Each half is then tried alone, down to those that fail.

        The experiments of one set fail or succeed together.
        """
        members = [member for each in sets for member in each]
        try:
            self.add(work(members))
            return
        except CancelledError:
            raise
        except InputError as error:
            reason, is_shared = in_keys(str(error)), isinstance(error, SharedInputError)
        if len(sets) == 1 or is_shared:
            for member in members:
                self.leave_out(member.name, FAILED, reason, may_quote_rows=True)
            return
        sets = sorted(sets, key=lambda each: (sorted(map(str, each[0].sources)), sorted(each[0].options.metrics or ())))
        for half in (sets[: len(sets) // 2], sets[len(sets) // 2 :]):
            self.add_isolated(half, work)


def _narrowed(
    tables: Colocated, roles: Roles, batch: ABOptions, options: ABOptions, sources: Container[str | None]
) -> tuple[Colocated, Roles]:
    """The inputs and roles of a batch, as far as one of its passes needs them."""
    metrics = options.metrics or {}
    splits = dict(zip(dict.fromkeys(map(fold_header, batch.by_columns)), roles.by, strict=True))
    places = [at for at, side in enumerate(roles.sources) if side.label in sources or len(roles.sources) == 1]
    return tables.with_sources(places), replace(
        roles,
        sources=[roles.sources[at] for at in places],
        by=[splits[name] for name in dict.fromkeys(map(fold_header, options.by_columns))],
        covariates={name: each for name, each in roles.covariates.items() if name in metrics or name == EVERY_METRIC},
        metrics={name: roles.metrics[name] for name in metrics},
        triggers={text: roles.triggers[text] for text in options.triggers},
        dates={key: roles.known_dates.get(key, own.dates).within(own.dates) for key, own in options.members.items()},
        guesses=list(roles.guesses),
        warnings=list(roles.warnings),
    )


class _Runner:
    def __init__(self, programme: Programme, place: Workplace) -> None:
        self._programme, self._place = programme, place

    def _with_partners(self, members: Sequence[Member]) -> Iterator[Member]:
        """A partner that is not computed here is still read, for its groups."""
        known, keys = self._programme.members, {member.key for member in members}
        for member in members:
            partners = [known[name] for name in member.options.partners if name in known]
            yield member._replace(options=replace(member.options, interacts_with=[each.key for each in partners]))
            for other in partners:
                if other.key not in keys:
                    keys.add(other.key)
                    idle = replace(other.options, metrics={}, trigger=None, by=(), cuped=None, covariates=None)
                    yield other._replace(options=idle, sources=frozenset())

    def batch(self, members: Sequence[Member]) -> _Outcome:
        read, names = list(self._with_partners(members)), {member.name for member in members}
        options = joint_options(read)

        def work(tables: Colocated, roles: Roles) -> _Outcome:
            outcome, own = _Outcome(), [member for member in read if member.name in names]
            is_by_date = bool(options.triggers) and are_assigned_by_date(tables, roles, options.timezone)
            for part in passes_of(own, are_assigned_by_date=is_by_date):
                outcome.add_isolated([[member] for member in part], partial(self._pass, tables, roles, options))
            return outcome

        return with_tables(self._programme.open(read, options), options, self._place, work)

    def _pass(self, tables: Colocated, roles: Roles, batch: ABOptions, members: Sequence[Member]) -> _Outcome:
        options, outcome = joint_options(members), _Outcome()
        keys: list[str | None] = [member.key for member in members]
        if roles.experiment is None and not roles.design:
            if not self._programme.has_own_assignments(members[0]):
                raise InputError(
                    f"Say which column of {roles.assignments.name} names the experiment: --experiment-column COL."
                )
            keys, options = [None], replace(options, experiment=None, members={None: members[0].options})
        tables, roles = _narrowed(tables, roles, batch, options, members[0].sources)
        findings = measure(tables, roles, options, self._place)
        plan, merged = findings.passes.main
        shared_warnings, rows = list(roles.warnings), row_accounts(merged, roles, options)
        known = cache(lambda: known_experiments(tables, plan.experiment) if plan.experiment else [])
        for key, member in zip(keys, members, strict=True):
            try:
                if key in merged.cells_by_experiment:
                    result = outcome.results[member.name] = self._summarise(key, member, findings, roles)
                    result["warnings"] += shared_warnings
                    result["rows"] = rows
                else:
                    outcome.leave_out(member.name, WAITING, _why_waiting(key, member, findings, known))
            except InputError as error:
                outcome.leave_out(member.name, FAILED, in_keys(str(error)), may_quote_rows=True)
        outcome.rows, outcome.guesses = [rows], guesses_of(roles)
        return outcome

    def _summarise(self, key: str | None, member: Member, findings: Findings, roles: Roles) -> ExperimentResult:
        options, names = member.options, list(member.options.metrics or ())
        main = findings.passes.main.only(key, names)
        charted = set(options.charted_metrics)
        plan = main.plan._replace(metrics=tuple(m._replace(is_charted=m.name in charted) for m in main.plan.metrics))
        run = findings.circumstances._replace(plan=plan, accepted=options.accepted_checks)
        goals = find_goals({name: roles.metrics[name] for name in names}, options)
        passes = findings.passes._replace(main=main._replace(plan=plan))
        [result] = Summariser(passes, run, goals, roles, options).experiments()
        if key in findings.charts:
            daily = findings.charts[key].only(key, [name for name in names if name in charted])
            own_goals = [goal for goal in goals if goal.metric in charted]
            result["days"] = Summariser(Passes(daily, None, None), run, own_goals, roles, options).days(key)
        result["settings"] = describe_settings(plan, goals, roles, options, roles.dates[key], self._place.position)
        mark_proportions(result["settings"], [result])
        result["settings"]["programme"] = self._programme.title
        self._name_partners(result, self._programme.members[member.name])
        return result

    def _name_partners(self, result: ExperimentResult, member: Member) -> None:
        """The pass knows them by what the assignments call them."""
        known = self._programme.members
        names = {known[name].key: name for name in member.options.partners if name in known}
        for interaction in result.get("interactions", ()):
            interaction["experiment"] = names[interaction["experiment"]]
        for name in member.options.partners:
            if name not in known:
                result["warnings"].append(f"Experiment {member.name} was not checked against {name}, which has failed.")


def _why_waiting(key: str | None, member: Member, findings: Findings, known: Callable[[], list[str]]) -> str:
    """Says why an experiment has no users yet. Raises if time alone will not bring any."""
    (plan, merged), options = findings.passes.main, member.options
    timeline, evidence = plan.timeline, merged.evidence
    has_rows = any(name == key for name, _ in merged.spellings)
    if not has_rows:
        start = timeline.dates_of(plan.eligibility_of(key).dates).start
        if timeline.recorded_day is not None and start >= timeline.start_of(timeline.recorded_day + 1):
            return f"It starts after the last day of the events, {timeline.name_day(timeline.recorded_day)}."
        if plan.experiment and key is not None:
            require_known("experiment", [key], known(), " in the assignments")
        raise InputError("Nobody is assigned within its dates. Check its start and end, and any where or traffic.")
    assigned, triggered = (
        sum(count for arm, count in each.items() if arm[0] == key)
        for each in (evidence.assigned_users, evidence.triggered_users)
    )
    if assigned and not triggered:
        raise InputError("No user has an event after assignment that meets its trigger. Check the condition.")
    if timeline.window is None or options.keep_incomplete:
        raise InputError("All its users were left out, as those in two groups are. Check its unit.")
    dates = timeline.dates_of(plan.eligibility_of(key).dates)
    if timeline.recorded_day is not None and dates.end <= timeline.start_of(timeline.recorded_day + 1):
        raise InputError("It ended before any user's window did. Shorten the window, or set --keep-incomplete.")
    return f"No user's window of {options.window or options.switchback} has ended yet."


def run_programme(programme: Programme, place: Workplace) -> ABResult:
    for mistake in programme.common_mistakes:
        raise InputError(mistake.described(programme.file))
    outcome, runner, due = _Outcome(), _Runner(programme, place), list[Member]()
    describe = cache(lambda mistake: mistake.described(programme.file))
    for name in programme.asked:
        if name in programme.failures:
            outcome.leave_out(name, FAILED, " ".join(map(describe, programme.failures[name][:3])))
        elif programme.members[name].options.dates.start > time.time_ns() // 1000:
            outcome.leave_out(name, WAITING, "It has not started.")
        else:
            due.append(programme.members[name])
    for batch in batches_of(due, programme.members):
        outcome.add_isolated(alike_in_reading(batch), runner.batch)
    results = [outcome.results[name] for name in programme.asked if name in outcome.results]
    absences = [outcome.absences[name] for name in programme.asked if name in outcome.absences]
    for result in results:
        result["warnings"] = list(map(in_keys, result["warnings"]))
        result["health"] = {check: list(map(in_keys, findings)) for check, findings in result["health"].items()}
    settings = common_settings([each["settings"] for each in results])
    settings["programme"] = programme.title
    warnings = list(dict.fromkeys(warning for each in results for warning in each["warnings"]))
    return ABResult(
        results, summed_rows(outcome.rows), list(dict.fromkeys(outcome.guesses)), warnings, settings, absences
    )
