"""A programme's sources and metrics. Each is checked once, by the names of the sources' columns."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from sqlglot import exp

from shoal.editlog.errors import InputError
from shoal.experiments.analysis.verdicts import find_goals
from shoal.experiments.inputs import tracker_exports
from shoal.experiments.inputs.opening import Opener, named_sources
from shoal.experiments.inputs.sides import Roles, Side
from shoal.experiments.spec.config import BY_METRIC, DIRECTIONS, Keywords, spread_metric
from shoal.experiments.spec.metric_planner import plan_metric, plan_trigger
from shoal.experiments.spec.mistakes import Keys, Mistake, find_mistakes, in_keys
from shoal.experiments.spec.option_values import as_names
from shoal.experiments.spec.options import EVERY_METRIC, ABOptions, as_mapping
from shoal.experiments.spec.parsing import parse_option, parse_over_events, split_source
from shoal.expressions.nodes import column_names
from shoal.ingest.sources.open import Source
from shoal.types.identifiers import match_column

METRIC_LISTS = ("primary", "guardrails", *DIRECTIONS)


class Bound(NamedTuple):
    """A metric or a trigger whose columns have been found."""

    tree: exp.Expr
    sources: frozenset[str | None]


class UnusableError(InputError):
    """What an experiment needs has mistakes of its own."""

    def __init__(self, mistakes: list[Mistake]) -> None:
        super().__init__(mistakes[0].message)
        self.mistakes = mistakes


def for_metrics(keywords: Keywords, metrics: Mapping[str, str]) -> Keywords:
    """Narrows what the keywords say of metrics to these."""
    narrowed: Keywords = {"metrics": dict(metrics)}
    for key in keywords.keys() & BY_METRIC.values():
        given = as_mapping(keywords[key])
        narrowed[key] = {name: value for name, value in given.items() if name in metrics or name == EVERY_METRIC}
    for key in keywords.keys() & METRIC_LISTS:
        narrowed[key] = [name for name in as_names(keywords[key]) if name in metrics]
    return keywords | narrowed


class Library:
    def __init__(self, keywords: Keywords, options: ABOptions, opener: Opener | None) -> None:
        """`options` say how the sources are read. Without an opener, no column is looked for."""
        self._keywords, self._options = keywords, options
        self.texts: Mapping[str, Any] = keywords.get("metrics") or {}
        self.sources: dict[str | None, Source] = named_sources(keywords.get("events"), options)
        self.source_mistakes: dict[str | None, Mistake] = {}
        sides = []
        for name, source in self.sources.items() if opener else ():
            assert opener is not None
            try:
                side = Side(opener.events(name, source, options), name)
                _ = side.columns  # A file's header is read only now.
                sides.append(side)
            except InputError as error:
                self.source_mistakes[name] = Mistake(("events", name) if name else ("events",), in_keys(str(error)))
        self._roles = Roles(Side([]), sides, None)
        self._triggers: dict[str, Bound] = {}
        self.metrics: dict[str, Bound] = {}
        self.metric_mistakes = {name: found for name in self.texts if (found := self._check_metric(name))}

    def _require_sources(self, text: str, what: str) -> None:
        """While a source cannot be opened, a column that no other has may be one of its."""
        columns = [column for side in self._roles.sources for column in side.columns]
        for written in column_names(parse_option(text, None, what, "", is_metric=True)) or ["*"]:
            source, name = split_source(written, list(self.sources))
            if source is not None and source in self.source_mistakes:
                raise UnusableError([self.source_mistakes[source]])
            if source is None and not match_column(name, columns):
                raise UnusableError(list(self.source_mistakes.values()))

    def _bind(self, text: str, what: str, options: ABOptions) -> Bound:
        sides = self._roles.sources
        if not all(side.columns for side in sides) or not (
            sides or self.source_mistakes
        ):  # The run itself finds these columns.
            return Bound(parse_option(text, None, what, "", is_metric=True), frozenset(self.sources))
        with suppress(InputError):
            return self._parse(text, what)
        tracker_exports.add_fields(self._roles, options, sides)
        if self.source_mistakes:
            self._require_sources(text, what)
        return self._parse(text, what)

    def _parse(self, text: str, what: str) -> Bound:
        sides = self._roles.sources
        if not sides:
            raise UnusableError(list(self.source_mistakes.values()))
        tree = parse_over_events(text, self._roles.source_columns, what)
        labels = {each.table for each in tree.find_all(exp.Column)} if len(sides) > 1 else {sides[0].label}
        return Bound(tree, frozenset(labels or (side.label for side in sides)))

    def _types(self, bound: Bound) -> list[tuple[str | None, dict[str, Any]]] | None:
        """The sources' types, if all that are used are tables. Those of a file are known only once it is read."""
        sides = self._roles.sources
        is_stored = all(side.inputs[0].is_table for side in sides if side.label in bound.sources)
        if not sides or not is_stored or self._options.types:
            return None
        return [(side.label, {name: side.inputs[0].likely_type(name) for name in side.columns}) for side in sides]

    def trigger(self, text: str) -> Bound:
        if text not in self._triggers:
            bound = self._bind(text, "--trigger", replace(self._options, trigger=text))
            if types := self._types(bound):
                plan_trigger(bound.tree, types)
            self._triggers[text] = bound
        return self._triggers[text]

    def _try_metric(self, name: str, table: Mapping[str, Any]) -> None:
        keywords = {key: self._keywords[key] for key in self._keywords.keys() & DIRECTIONS}
        text = spread_metric(name, dict(table), keywords)
        options = ABOptions.from_keywords(for_metrics(keywords, {name: text}))
        bound = self._bind(text, f"Metric {name}", replace(self._options, metrics={name: text}))
        if types := self._types(bound):
            plan_metric(name, text, bound.tree, types, False)
        find_goals({name: bound.tree}, replace(options, margins=None))
        self.metrics[name] = bound

    def _check_metric(self, name: str) -> list[Mistake]:
        """What has been moved from the metric's table into the keywords is put back, to find the key at fault."""
        table = given = self.texts[name]
        if isinstance(given, str):
            values = {key: as_mapping(self._keywords.get(keyword)).get(name) for key, keyword in BY_METRIC.items()}
            table = {"sql": given, **{key: value for key, value in values.items() if value is not None}}
        elif not isinstance(given, Mapping):
            return [Mistake(("metrics", name), 'A metric is SQL in quotes, or a table such as { sql = "sum(spent)" }.')]
        try:
            self._try_metric(name, table)
        except UnusableError as error:
            return error.mistakes
        except InputError:

            def attempt(values: Mapping[Keys, Any]) -> None:
                self._try_metric(name, {keys[-1]: value for keys, value in values.items()})

            place = "metrics", name
            found = list(find_mistakes({(*place, key): value for key, value in table.items()}, attempt, place))
            self.metrics.pop(name, None)
            return [each._replace(keys=place) if each.keys[-1] == "sql" else each for each in found]
        return []
