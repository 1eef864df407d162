"""What it takes to read a tracker's export as it comes: the fields that a run needs, and which rows assign users."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from shoal.editlog.errors import InputError
from shoal.experiments.inputs import name_hints
from shoal.experiments.inputs.screening import text_rows
from shoal.experiments.inputs.sides import Roles, Side
from shoal.experiments.spec.option_values import as_names
from shoal.experiments.spec.options import NO_COLUMN, ABOptions
from shoal.experiments.spec.parsing import parse_option, split_source
from shoal.expressions import duckdb_pool
from shoal.expressions.nodes import column_names
from shoal.ingest.sources.json_fields import Field, WithFields, find_fields
from shoal.types.identifiers import fold_header, match_column, squash


def _named_in(expressions: Iterable[str | None], what: str) -> Iterator[str]:
    for text in filter(None, expressions):
        yield from column_names(parse_option(text, None, what, "", is_metric=True))


def _named_of_source(roles: Roles, side: Side, options: ABOptions) -> Iterator[str | None]:
    """A name without its source's is taken to be of this one, unless another has such a column."""
    elsewhere = [
        column for other in roles.sources if other is not side for each in other.inputs for column in each.columns
    ]
    yield options.event_time_of(side.label)
    yield from options.event_unit_of(side.label) or (unit.split("=")[-1] for unit in options.unit_columns)
    written = [options.event_time] if isinstance(options.event_time, str) else []
    written += _named_in(options.triggers, "--trigger")
    for metric, text in (options.metrics or {}).items():
        written += _named_in([text], f"Metric {metric}")
    for source, name in (split_source(each, [other.label for other in roles.sources]) for each in written):
        if not name.endswith("*") and (source == side.label if source else not match_column(name, elsewhere)):
            yield name


def named_columns(roles: Roles, side: Side, options: ABOptions) -> list[str]:
    """Returns the column names that the options give, and that may belong to this side."""
    wanted = list(_named_of_source(roles, side, options)) if side in roles.sources else []
    if side is roles.assignments:
        wanted += [options.group, options.assigned_at, options.experiment_column]
        wanted += [unit.split("=")[0] for unit in options.unit_columns]
    if side is roles.assignments or side is roles.users:
        wanted += [
            *options.by_columns,
            *as_names(options.cluster),
            *options.covariate_texts.values(),
            *_named_in([options.where], "--where"),
        ]
    if side is roles.users:
        wanted += as_names(options.users_unit)
    return [name for name in wanted if name and fold_header(name) != NO_COLUMN]


def _resolve(name: str, fields: Sequence[Field], where: str) -> Field | None:
    """Finds a field by its whole name, or by its last key if only one field has that."""
    by_name = {field.name: field for field in fields}
    if whole := match_column(name, list(by_name)):
        return by_name[whole]
    found = [field for field in fields if squash(field.path[-1]) == squash(name)]
    if len(found) > 1:
        raise InputError(
            f"{name} may be {' or '.join(field.name for field in found)} of {where}. Write its whole name."
        )
    return found[0] if found else None


def _exposure_names(side: Side) -> tuple[str, list[str]] | None:
    """The column that names events, and those of its values that mean an exposure to an experiment."""
    columns = [
        column for column in side.columns if name_hints.is_event_name(column) and side.inputs[0].holds_text(column)
    ]
    if len(columns) != 1:
        return None
    seen = {name for rows in text_rows(side, columns) for name in pc.unique(rows[0]).drop_null().to_pylist()}
    exposures = sorted(filter(name_hints.is_exposure, seen))
    return (columns[0], exposures) if exposures else None


def _of_exposures(side: Side, fields: list[Field]) -> list[Field]:
    """Keeps the fields that exposure events have, since other events may have a product's variant."""
    if len(fields) < 2 or (found := _exposure_names(side)) is None:
        return fields
    widened = Side([WithFields(each, {field.name: field for field in fields}) for each in side.inputs])
    used: set[int] = set()
    for rows in text_rows(widened, [found[0], *(field.name for field in fields)]):
        exposures = rows.filter(pc.is_in(rows[0], value_set=pa.array(found[1])))
        used.update(at for at, values in enumerate(exposures.columns[1:]) if values.null_count < len(values))
    return [field for at, field in enumerate(fields) if at in used]


def _add_fields(roles: Roles, side: Side, options: ABOptions) -> None:
    fields: Callable[[], list[Field]] = cache(lambda: find_fields(side.inputs))
    added: dict[str, Field] = {}
    for name in named_columns(roles, side, options):
        if not match_column(name, [*side.columns, *added]) and (field := _resolve(name, fields(), side.name)):
            added[name] = field
            if squash(name) != squash(field.name):
                roles.guesses.append(f"{name}: {field.name}")
    if side is roles.assignments and not roles.design:
        # Where the group is in a field, the experiment is likely to be in another.
        lacks_group = options.group is None and not any(map(name_hints.is_group, side.columns))
        lacks_experiment = options.experiment_column is None and not any(map(name_hints.is_experiment, side.columns))
        tests = [name_hints.is_group] if lacks_group else []
        if lacks_experiment and (lacks_group or options.group in added):
            tests.append(name_hints.is_experiment)
        likely = [field for is_likely in tests for field in fields() if is_likely(field.name)]
        added |= {field.name: field for field in _of_exposures(side, likely) if field not in added.values()}
    if added:
        side.inputs = [WithFields(each, added) for each in side.inputs]


def add_fields(roles: Roles, options: ABOptions, sides: Iterable[Side]) -> None:
    """A name that is no column may be a field within one. Fields are searched only if something is missing."""
    for side in sides:
        if any(each.columns for each in side.inputs):
            _add_fields(roles, side, options)


def require_clear_exposures(roles: Roles) -> None:
    """In a log that has exposures, a group on other rows could make a user's first event their assignment."""
    side = roles.assignments
    if roles.group is None or not side.unit or (found := _exposure_names(side)) is None:
        return
    column, exposures = found
    if roles.where is not None and column in column_names(roles.where):
        return
    other_count = 0
    for rows in text_rows(side, [column, roles.group, *filter(None, [roles.experiment])]):
        labelled = rows.drop_null()
        other_count += len(labelled) - (pc.sum(pc.is_in(labelled[0], value_set=pa.array(exposures))).as_py() or 0)
    if other_count:
        name = exp.column(column).sql("doris")
        raise InputError(
            f"{side.name} has exposures, and {other_count:,} other rows with a {roles.group}. For users to count from "
            f'their exposure, say --where "{name} = {duckdb_pool.literal(exposures[0])}"; '
            "from their first row of any kind, "
            f'--where "{name} is not null".'
        )


def leave_out_unflagged(roles: Roles) -> None:
    """PostHog answers false for a user outside a flag's rollout. Where the flag has variants, that is none of them."""
    side, group, flag = roles.assignments, roles.group, roles.experiment
    if group is None or flag is None or not name_hints.is_flag_response(group):
        return
    with_variants, with_false = set[str](), set[str]()
    for rows in text_rows(side, [flag, group]):
        for name, response in zip(
            *rows.drop_null().group_by(["c0", "c1"]).aggregate([]).to_pydict().values(), strict=True
        ):
            if fold_header(response) != "true":
                (with_false if fold_header(response) == "false" else with_variants).add(name)
    if flags := sorted(with_variants & with_false):
        is_false = exp.Anonymous(this="lower", expressions=[exp.column(group, quoted=True)]).eq("false")
        outside = exp.and_(is_false, exp.column(flag, quoted=True).isin(*flags))
        roles.where = exp.and_(*filter(None, [roles.where, exp.not_(outside)]))
        roles.guesses.append(f"outside the rollout of {', '.join(flags)}: users whose {group} is false")
