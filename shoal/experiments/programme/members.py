"""Works out each experiment's own options from a programme, and the mistakes that keep some from running."""

import difflib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sqlglot import exp

from shoal.editlog.errors import InputError
from shoal.experiments.analysis.verdicts import find_goals
from shoal.experiments.assignment import experiment_file
from shoal.experiments.assignment.experiment_file import MAX_EXPERIMENT_COUNT, Experiment
from shoal.experiments.assignment.growthbook_hash import Hash
from shoal.experiments.inputs.column_inference import name_columns
from shoal.experiments.inputs.opening import Opened, Opener, identity_of, require_users
from shoal.experiments.programme.library import METRIC_LISTS, Library, UnusableError, for_metrics
from shoal.experiments.spec.config import BY_METRIC, OWN_INPUTS, Keywords, keywords_of
from shoal.experiments.spec.config_tables import ConfigTable, ExperimentTable
from shoal.experiments.spec.mistakes import Keys, Mistake, find_mistakes
from shoal.experiments.spec.option_values import as_names
from shoal.experiments.spec.options import EVERY_METRIC, NO_COLUMN, ABOptions, as_mapping
from shoal.experiments.spec.toml import TomlFile, convert_table, fold_key
from shoal.ingest.sources.open import Source, as_list
from shoal.types.identifiers import find_column, fold_header

_HASH_KEYS = {"salt", "hash_version", "coverage", "layer", "traffic"}
# Experiments that agree in these have their inputs read together.
_READING = "unit users_unit event_unit group assigned_at experiment_column where cluster switchback washout".split()
_OF_SOURCES = "unit event_unit event_time decimal date_order types".split()
_TOP_KEYS = set(ConfigTable.__struct_encode_fields__) - set(ExperimentTable.__struct_encode_fields__)
# What a file says in the table of a source or a metric has been moved into these keywords.
_MOVED = {"event_time": ("events", "time"), "event_unit": ("events", "unit"), "covariates": ("metrics", "covariate")}
_NOT_SHARED = ("experiments", "experiment", "layers", "config_file", "home", "name")


class Member(NamedTuple):
    """An experiment of a programme."""

    name: str
    key: str  # what the assignments call it
    options: ABOptions
    assignments: Source  # None if its groups follow from ids
    design: Experiment | None
    sources: frozenset[str | None]  # those that it needs
    trigger_columns: frozenset[tuple[str, str]]  # each with its source
    lacks: Sequence[str]  # Its metrics that have mistakes. They are set aside so that its own can be found too.

    @property
    def reading(self) -> Hashable:
        is_pooled = fold_header(self.options.experiment_column or "") == NO_COLUMN
        values = [repr(getattr(self.options, name)) for name in _READING]
        return identity_of(self.assignments), identity_of(self.options.users), is_pooled and self.name, *values


def require_known(kind: str, names: Iterable[str], known: Sequence[str], where: str = "") -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(known[:30]) or 'none'}."
            raise InputError(f"There is no {kind} {name!r}{where}. {hint}")


def _require_groups(options: ABOptions) -> None:
    planned = [group for shares in options.planned_shares for group in shares]
    if planned and options.control is not None and not find_column(str(options.control), planned):
        raise InputError(
            f"--control {options.control} has no share in the split. Its groups are: {', '.join(planned)}."
        )


def by_keys(keywords: Keywords) -> dict[Keys, Any]:
    """Puts keywords under the keys that a file has for them."""
    return {("from" if key == "from_" else key,): value for key, value in keywords.items()}


def keywords_in(values: Mapping[Keys, Any]) -> Keywords:
    return {"from_" if keys[0] == "from" else keys[0]: value for keys, value in values.items() if len(keys) == 1}


def read_layers(tables: Mapping[str, Any]) -> tuple[dict[str, Hash], dict[str, Mistake]]:
    layers, mistakes = {}, {}
    for name, table in tables.items():
        try:
            layers[name] = experiment_file.layer_hash(name, table, f"layer {name}")
        except InputError as error:
            mistakes[name] = Mistake(("layers", name), str(error))
    return layers, mistakes


class Programme:
    """`members` can run. Each other experiment is in `failures`, with the mistakes that stop it."""

    def __init__(self, keywords: Keywords, opener: Opener | None) -> None:
        self.file = TomlFile(*keywords["config_file"]) if "config_file" in keywords else None
        self._opener, self._tables = opener, keywords["experiments"]
        if not isinstance(self._tables, Mapping) or not 1 <= len(self._tables) <= MAX_EXPERIMENT_COUNT:
            raise InputError(f"A programme has 1 to {MAX_EXPERIMENT_COUNT:,} experiments, each as [experiments.NAME].")
        self.title: str = keywords.get("name") or (self.file.name if self.file else "programme")
        self.shared = {key: value for key, value in keywords.items() if key not in _NOT_SHARED}
        self.asked = list(ABOptions(experiment=keywords.get("experiment")).experiments or self._tables)
        require_known("experiment", self.asked, list(self._tables))
        self.mistakes: list[Mistake] = []
        self.members: dict[str, Member] = {}
        self.failures: dict[str, list[Mistake]] = {}
        self._checked_readings: set[Hashable] = set()
        self._layers, self._layer_mistakes = read_layers(keywords.get("layers", {}))
        self.mistakes += self._layer_mistakes.values()
        self.common_mistakes = list(find_mistakes(by_keys(self.shared), self._check_shared, ()))
        self.mistakes += self.common_mistakes
        if self.common_mistakes:
            return
        reading = ABOptions.from_keywords({key: self.shared[key] for key in self.shared.keys() & _OF_SOURCES})
        self.library = Library(self.shared, reading, opener)
        self.mistakes += self.library.source_mistakes.values()
        self.mistakes += [each for own in self.library.metric_mistakes.values() for each in own]
        for name in self._tables:
            self._read_member(name)
        self._check_across()
        self.mistakes = list(dict.fromkeys([*self.mistakes, *(each for own in self.failures.values() for each in own)]))

    def _check_shared(self, values: Mapping[Keys, Any]) -> None:
        keywords = keywords_in(values)
        known = list(self.shared.get("metrics") or ())
        if not known:
            raise InputError('A programme needs metrics. Add them under [metrics], as in revenue = "sum(amount)".')
        for key in keywords.keys() & METRIC_LISTS:
            require_known("metric", as_names(keywords[key]), known)
        for key in keywords.keys() & BY_METRIC.values():
            require_known("metric", as_mapping(keywords[key]).keys() - {EVERY_METRIC}, known)
        ABOptions.from_keywords(for_metrics(keywords, {}))

    def _read_member(self, name: str) -> None:
        place, table = ("experiments", name), self._tables[name]
        if not isinstance(table, Mapping) or not name.strip():
            self.failures[name] = [
                Mistake(place, "An experiment is a table with a name, as in [experiments.checkout].")
            ]
            return
        values = {(*place, key): value for key, value in table.items()} | by_keys(self.shared)

        def attempt(left: Mapping[Keys, Any]) -> Member:
            own = {keys[-1]: value for keys, value in left.items() if len(keys) > 1}
            return self._make_member(name, own, keywords_in(left))

        try:
            member = attempt(values)
            if member.lacks:
                raise UnusableError([each for metric in member.lacks for each in self.library.metric_mistakes[metric]])
            self.members[name] = member
        except UnusableError as error:
            self.failures[name] = error.mistakes
        except InputError:
            self.failures[name] = list(map(self._moved_back, find_mistakes(values, attempt, place)))

    def _moved_back(self, mistake: Mistake) -> Mistake:
        if self.file is None or mistake.keys[0] not in _MOVED or self.file.line_of(mistake.keys):
            return mistake
        table, key = _MOVED[mistake.keys[0]]
        for name, value in as_mapping(self.shared[mistake.keys[0]]).items():
            if any(repr(each) in mistake.message for each in as_names(value)):
                return mistake._replace(keys=(table, name, key))
        return mistake

    def _own_keywords(self, own: Keywords, shared: Keywords) -> tuple[Keywords, list[str]]:
        """Its primary metrics replace the programme's, and its guardrails add to them. Also returns what it lacks."""
        known = list(self.library.texts)
        margins = as_mapping(own.get("margins"))
        for names in (*(as_names(own.get(key)) for key in ("metrics", "primary", "guardrails")), margins):
            require_known("metric", (name for name in names if name != EVERY_METRIC), known)
        own_guardrails = as_names(own.get("guardrails"))
        primary = as_names(own.get("primary", [m for m in as_names(shared.get("primary")) if m not in own_guardrails]))
        guardrails = [*(name for name in as_names(shared.get("guardrails")) if name not in primary), *own_guardrails]
        names = dict.fromkeys([*primary, *guardrails, *as_names(own.get("metrics", known))])
        if not names:
            raise InputError("It has no metric. List some under metrics, or remove that key to use them all.")
        lacks = [name for name in names if name in self.library.metric_mistakes]
        inherited = {
            m: each for m, each in as_mapping(shared.get("margins")).items() if m in (*guardrails, EVERY_METRIC)
        }
        keywords = shared | own | {"primary": primary, "guardrails": guardrails}
        keywords = for_metrics(keywords, {name: self.library.texts[name] for name in names if name not in lacks})
        margins = margins if EVERY_METRIC in margins else inherited | dict(margins)
        keywords["margins"] = {name: each for name, each in margins.items() if name not in lacks}
        if keywords.get("sequential") is False and "planned_users" not in own:
            keywords.pop("planned_users", None)
        return keywords, lacks

    def _hashed(self, name: str, table: Mapping[str, Any], keywords: Keywords) -> Experiment:
        if layer := find_column(str(keywords.get("layer")), list(self._layer_mistakes)):
            raise UnusableError([self._layer_mistakes[layer]])
        inherited = {key: keywords[key] for key in ("control", "start", "end", "phases") if key in keywords}
        own = {fold_key(key): value for key, value in experiment_file.hashing_part(table).items()}
        return experiment_file.make_experiment(
            name, inherited | own, self._layers, f"experiment {name}", keywords.get("timezone")
        )

    def _make_member(self, name: str, table: Mapping[str, Any], shared: Keywords) -> Member:
        # Inputs may be frames or uploads, which no file could hold.
        inputs = {fold_key(key): value for key, value in table.items() if fold_key(key) in OWN_INPUTS}
        others = {key: value for key, value in table.items() if fold_key(key) not in OWN_INPUTS}
        for key in others:
            if fold_key(key) in _TOP_KEYS:
                raise InputError(f"{key!r} holds for all experiments. Move it to the top of the file.")
        own = keywords_of(convert_table(others, ExperimentTable, f"experiment {name}")) | inputs
        keywords, lacks = self._own_keywords(own, shared)
        assignments, key, design = keywords.get("assignments"), str(own.get("experiment", name)), None
        is_logged = assignments is not None
        if not is_logged and "groups" not in own:
            raise InputError("Say who is in it: name the assignments, or give it groups that follow from ids.")
        if "groups" in own and ("split" in own or (not is_logged and "experiment" in own)):
            raise InputError("Its groups already give its split and its name. Remove split and experiment.")
        if not is_logged or own.keys() & _HASH_KEYS:
            design = self._hashed(name, table, keywords)
        if "groups" in own:  # Beside logged assignments, the groups are the plan.
            groups, weights = experiment_file.read_groups(own["groups"], f"experiment {name}")
            keywords["split"] = dict(zip(groups, weights, strict=True))
            keywords["control"] = experiment_file.find_control(keywords.get("control"), groups, f"experiment {name}")
        options = ABOptions.from_keywords(keywords | {"name": name, "experiment": key})
        require_known("experiment", options.partners, list(self._tables))
        _require_groups(options)
        if is_logged and design is None and any(phase.coverage for phase in options.planned_phases):
            raise InputError("A phase's coverage is for groups that follow from ids. Remove it, or give its split.")
        bound = [self.library.metrics[metric] for metric in keywords["metrics"]]
        find_goals({metric: each.tree for metric, each in zip(keywords["metrics"], bound, strict=True)}, options)
        triggers = list(map(self.library.trigger, options.triggers))
        columns = frozenset((each.table, each.name) for own in triggers for each in own.tree.find_all(exp.Column))
        bound += triggers
        if not is_logged:
            require_users(len(self.library.sources), options)
        sources = frozenset[str | None]().union(*(each.sources for each in bound))
        member = Member(name, key, options, assignments, design, sources, columns, lacks)
        if self._opener is not None and (bound or not lacks):
            self._check_columns(member)
        return member

    def open(self, members: Sequence[Member], options: ABOptions) -> Opened:
        """Opens the inputs of experiments that read alike, with only the sources that they need."""
        assert self._opener is not None
        first, needed = members[0], frozenset().union(*(each.sources for each in members))
        assignments = [each.design for each in members] if first.assignments is None else first.assignments
        if None in self.library.sources or not self.library.sources:
            return self._opener.all(assignments, self.library.sources.get(None), options)
        sources = {name: source for name, source in self.library.sources.items() if name in needed}
        return self._opener.all(assignments, sources, options, list(self.library.sources))

    def _check_columns(self, member: Member) -> None:
        """Finds the columns that its options name. Its metrics' have been found already."""
        options = replace(
            member.options, metrics=None, trigger=None, name=None, interacts_with=(), members={member.key: ABOptions()}
        )
        is_file = any(map(experiment_file.is_experiment_file, as_list(member.assignments)))
        key = member.reading, options.by_columns, member.sources, repr(options.covariates), is_file and member.key
        if key not in self._checked_readings:
            assigned, sources, users, design = self.open([member], options)
            name_columns(assigned, sources, users, options, design)
            self._checked_readings.add(key)

    def _fail(self, name: str, key: str, message: str) -> None:
        self.failures.setdefault(name, []).append(Mistake(("experiments", name, key), message))

    def _check_across(self) -> None:
        designs = [member.design for member in self.members.values() if member.design]
        for first, second, words in experiment_file.find_overlaps(designs):
            for name in (first, second):
                self._fail(name, "layer", words[0].upper() + words[1:])
        for name, member in self.members.items():
            partners = list(filter(None, map(self.members.get, member.options.partners)))
            for other in partners:
                if other.reading != member.reading:
                    self._fail(name, "interacts_with", f"Experiment {other.name} has other assignments or units.")
                elif other is not member and sum(each.key == other.key for each in (member, *partners)) > 1:
                    self._fail(
                        name, "interacts_with", f"Experiment {other.name} is another analysis of one that it has."
                    )
        self.members = {name: member for name, member in self.members.items() if name not in self.failures}

    def has_own_assignments(self, member: Member) -> bool:
        """Whether no other experiment is in the same assignments, which then need no column to tell them apart."""

        def keys_in(name: str, table: object) -> tuple[Hashable, str]:
            own = {fold_key(key): value for key, value in table.items()} if isinstance(table, Mapping) else {}
            return identity_of(own.get("assignments", self.shared.get("assignments"))), str(own.get("experiment", name))

        counts = Counter(inputs for inputs, _ in {keys_in(*each) for each in self._tables.items()})
        return (
            counts[identity_of(member.assignments)] == 1
            or fold_header(member.options.experiment_column or "") == NO_COLUMN
        )
