"""Whether a query is *local*: run on each bucket alone, its results together are its result on all rows."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from sqlglot import exp

from shoal.expressions.dialect import fold_identifier
from shoal.expressions.nodes import conjuncts
from shoal.sql.optimizer.predicate_pushdown import equalities
from shoal.sql.planner.plan import (
    LakeScan,
    QueryPlan,
    Reference,
    Scan,
    grouping_sets,
    own_nodes,
    reference_to,
    sources_of,
)


class NotLocalError(Exception):
    """A query cannot run bucket by bucket. The message says why, for EXPLAIN."""


class BucketKey(NamedTuple):
    """Columns whose values say which bucket a row is in."""

    columns: tuple[Reference, ...]
    places_nulls: bool  # the NULLs that an outer join adds turn up in any bucket


@dataclass
class Local:
    owner_id: int  # the colocate group, or the table outside any, whose buckets these are
    bucket_count: int
    keys: list[BucketKey]
    scans: list[Scan]
    joins: list[str]
    is_worthwhile: bool = False  # it joins or groups, which small hash tables make faster
    why_keyless: str = "the bucket columns are not among its results"
    lake: LakeScan | None = None  # Its files are shared out, by no key, so it joins with nothing.

    def key_within(self, nodes: Iterable[exp.Expr], *, with_nulls: bool = True) -> list[BucketKey]:
        references = set(map(reference_to, nodes))
        return [key for key in self.keys if references.issuperset(key.columns) and key.places_nulls >= with_nulls]

    def keys_in_every(self, sets: list[list[exp.Expr]]) -> list[BucketKey]:
        return [key for key in self.keys if all(key in self.key_within(each) for each in sets)]


def _scanned(scan: Scan, alias: str) -> Local:
    table = scan.table
    counts = set(scan.partitions["buckets"].tolist())
    key = BucketKey(tuple((alias, fold_identifier(column.name)) for column in table.schema.key_columns), True)
    local = Local(table.group_id or table.id, min(counts, default=table.buckets), [key], [scan], [])
    if not key.columns:
        return replace(local, keys=[], why_keyless=f"{table.name} is distributed at random")
    if len(counts) > 1:
        return replace(local, keys=[], why_keyless=f"the partitions of {table.name} differ in their bucket counts")
    return local


def _require_alike(left: Local, right: Local) -> None:
    for side in (left, right):
        if not side.keys:
            raise NotLocalError(side.why_keyless)
    if (left.owner_id, left.bucket_count) != (right.owner_id, right.bucket_count):
        raise NotLocalError("Tables are not in the same group")


def _together(left: Local, right: Local, keys: list[BucketKey], join: str | None) -> Local:
    joins = [*left.joins, *right.joins, *filter(None, [join])]
    is_worthwhile = bool(join) or left.is_worthwhile or right.is_worthwhile
    return replace(left, keys=keys, scans=left.scans + right.scans, joins=joins, is_worthwhile=is_worthwhile)


def _joined(left: Local, right: Local, join: exp.Join, where: list[exp.Expr]) -> Local:
    _require_alike(left, right)
    is_inner = not join.side and join.kind in ("", "INNER", "CROSS")
    on = list(conjuncts(join.args.get("on")))
    strict = equalities(on + where if is_inner else on)
    null_safe = equalities(on, exp.NullSafeEQ)

    def match(ours: BucketKey, theirs: BucketKey) -> bool:
        pairs = strict | null_safe if ours.places_nulls and theirs.places_nulls else strict
        return pairs.issuperset(zip(ours.columns, theirs.columns, strict=True))

    if join.method or not any(match(ours, theirs) for ours in left.keys for theirs in right.keys):
        raise NotLocalError("the join does not equate all the bucket columns of both sides, unchanged and in order")

    def padded(keys: list[BucketKey], is_padded: bool) -> list[BucketKey]:
        return [key._replace(places_nulls=False) for key in keys] if is_padded else keys

    keys = padded(left.keys, join.side in ("RIGHT", "FULL"))
    if join.kind in ("SEMI", "ANTI"):
        return _together(left, right, keys, f"LEFT {join.kind} JOIN")
    keys = keys + padded(right.keys, join.side in ("LEFT", "FULL"))
    return _together(left, right, keys, f"{join.side} OUTER JOIN" if join.side else "INNER JOIN")


class Locality:
    def __init__(self, plan: QueryPlan, *, may_join: bool) -> None:
        self._plan, self._may_join = plan, may_join

    def of_rows(self, select: exp.Select) -> Local:
        """Returns the locality of the rows that a SELECT's FROM and WHERE produce."""
        sources = sources_of(select)
        joins = select.args.get("joins") or []
        if not sources:
            raise NotLocalError("it reads no table")
        if any(join.side in ("RIGHT", "FULL") for join in joins) and any(map(_is_comma, joins)):
            raise NotLocalError("it mixes commas with outer joins")
        local = self._of_source(sources[0])
        where = list(conjuncts(select.args.get("where")))
        for join in joins:
            if not (isinstance(join.this, exp.Unnest) or join.this.args.get("view")):
                local = _joined(local, self._of_source(join.this), join, where)
        for node in own_nodes(select):
            is_source = any(node is each for each in sources) or isinstance(node.parent, exp.CTE)
            if isinstance(node, exp.Query) and node is not select and not is_source and node.find(exp.Table):
                local = self._semi_joined(local, node, where)
        if local.joins and not self._may_join:
            raise NotLocalError("the rule colocate_join is off")
        return local

    def _semi_joined(self, local: Local, subquery: exp.Expr, where: list[exp.Expr]) -> Local:
        """NOT IN is not local: one NULL anywhere decides it for every row."""
        test = subquery.parent
        if not (isinstance(test, exp.In) and any(test is each for each in where) and subquery.arg_key == "query"):
            raise NotLocalError("it has a subquery other than `key IN (SELECT key ...)`")
        inner = self.of_result(subquery.this)
        _require_alike(local, inner)
        if not local.key_within([test.this], with_nulls=False):
            raise NotLocalError("its IN is not on the bucket column")
        return _together(local, inner, local.keys, "LEFT SEMI JOIN")

    def _of_source(self, source: exp.Expr) -> Local:
        alias = source.alias_or_name
        if source.args.get("joins") or source.alias_column_names:
            raise NotLocalError("it has joins in brackets, or renames a table's columns")
        if scan := self._plan.scan_of(source):
            return _scanned(scan, alias)
        if isinstance(lake := self._plan.table_scan_of(source), LakeScan) and self._plan.has_backends:
            return Local(0, 0, [], [], [], True, f"{alias} is a lake table", lake)
        if not (isinstance(source, exp.Subquery) and isinstance(source.this, exp.Query)):
            raise NotLocalError(f"{alias} is not a stored table")
        local = self.of_result(source.this)
        names = source.this.named_selects
        keys = [key._replace(columns=tuple((alias, names[int(at)]) for _, at in key.columns)) for key in local.keys]
        return replace(local, keys=keys)

    def of_result(self, query: exp.Expr) -> Local:
        """Returns the locality of a query's result. The keys' columns are positions in that result."""
        if any(query.args.get(key) for key in ("limit", "offset", "with_", "by_name")):
            raise NotLocalError("a subquery has a LIMIT or a WITH of its own")
        if isinstance(query, exp.Subquery):
            return self.of_result(query.this)
        if isinstance(query, exp.SetOperation):
            left, right = self.of_result(query.this), self.of_result(query.expression)
            _require_alike(left, right)
            keys = [
                BucketKey(a.columns, a.places_nulls and b.places_nulls)
                for a in left.keys
                for b in right.keys
                if a.columns == b.columns
            ]
            is_appending = isinstance(query, exp.Union) and not query.args.get("distinct")
            if not is_appending and not any(key.places_nulls for key in keys):
                raise NotLocalError(f"its {query.key.upper()} does not compare the bucket columns")
            return _together(left, right, keys, None)
        if not isinstance(query, exp.Select):
            raise NotLocalError("it is not a query")
        local = self.of_rows(query)
        if (sets := grouping_sets(query)) is not None:
            local = replace(local, keys=local.keys_in_every(sets), is_worthwhile=True)
            if not local.keys:
                raise NotLocalError("a subquery groups by other than the bucket columns")
        divisions = [node.args.get("partition_by") or [] for node in own_nodes(query) if isinstance(node, exp.Window)]
        if distinct := query.args.get("distinct"):
            divisions.append(on.expressions if (on := distinct.args.get("on")) else query.expressions)
        if not all(map(local.key_within, divisions)):
            raise NotLocalError("a subquery's DISTINCT or window does not go by the bucket columns")
        places = {reference_to(each): str(at) for at, each in reversed(list(enumerate(query.expressions)))}
        keys = [
            key._replace(columns=tuple(("", places[each]) for each in key.columns))
            for key in local.key_within(query.expressions, with_nulls=False)
        ]
        return replace(local, keys=keys, is_worthwhile=local.is_worthwhile or bool(divisions))


def _is_comma(join: exp.Join) -> bool:
    return not (join.side or join.kind or join.method or join.args.get("on"))
