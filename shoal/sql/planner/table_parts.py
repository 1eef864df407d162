"""What may follow a table's name to read a part of it: TABLET (...), and INDEX for one of its materialized views."""

from collections.abc import Sequence

import numpy as np
from sqlglot import exp

from shoal.auth.users import User
from shoal.catalog.snapshot import Snapshot
from shoal.editlog.errors import InputError, NotFoundError
from shoal.expressions.dialect import TITLE
from shoal.expressions.functions.definition import Environment
from shoal.sql.parser.ast import AS_OF, INDEX, TABLE_PARTS, Name
from shoal.sql.planner.access import find_readable
from shoal.sql.planner.ctes import find_cte
from shoal.sql.planner.logical_views import parsed_query, reader_of
from shoal.sql.planner.names import quoted
from shoal.sql.planner.plan import Scan
from shoal.sql.planner.scopes import in_place_of
from shoal.storage.views.definition import definition_of


def require_whole(node: exp.Table) -> None:
    if any(key in node.meta for key in TABLE_PARTS):
        raise InputError(f"{node.name} is not a stored table, so only an alias may follow its name.")


def keep_to_tablets(scan: Scan, tablet_ids: Sequence[int]) -> None:
    """A partition's tablets have the ids after its own. One that is gone is an error, and is not read as empty."""
    partitions = scan.snapshot.partitions(scan.table) if scan.chosen is None else scan.chosen
    by_id = partitions[partitions["id"].argsort()]
    buckets: dict[int, set[int]] = {}
    for tablet_id in tablet_ids:
        at = int(by_id["id"].searchsorted(tablet_id)) - 1
        if at < 0 or (bucket := tablet_id - int(by_id["id"][at]) - 1) >= by_id["buckets"][at]:
            raise NotFoundError(f"There is no tablet {tablet_id} in table {scan.table.name}. SHOW TABLETS lists them.")
        buckets.setdefault(int(by_id["id"][at]), set()).add(bucket)
    scan.tablets = buckets
    scan.chosen = partitions[np.isin(partitions["id"], list(buckets))]


def _titled(item: exp.Expr) -> exp.Expr:
    """Names a view's column as Doris does, unless its query gives it an alias."""
    if isinstance(item, exp.Alias) or item.is_star:
        return item
    if isinstance(item, exp.AnonymousAggFunc):
        title = f"mva_{item.name.upper()}__{item.meta[TITLE].partition('(')[2][:-1]}"
    else:
        title = f"mv_{item.name}" if isinstance(item, exp.Column) else f"mv_({item.sql()})"
    return exp.Alias(this=item, alias=quoted(title))


def read_named_views(tree: exp.Expr, snapshot: Snapshot, user: User, environment: Environment) -> None:
    """Puts a view's query in the place of `t INDEX view`. Routing then finds the rows, if the view has them all."""
    for node in [each for each in tree.find_all(exp.Table) if any(key in each.meta for key in TABLE_PARTS)]:
        if find_cte(node) is not None:
            require_whole(node)
        if (name := node.meta.pop(INDEX, node.name)) == node.name:
            continue
        if AS_OF in node.meta:
            raise InputError("INDEX cannot go with AS OF. Read the table itself.")
        full_name = Name.of(node, environment.database).within(environment.database)
        table = find_readable(snapshot, reader_of(node, snapshot, user), full_name)
        if (view := next((each for each in table.schema.views if each.name == name), None)) is None:
            raise NotFoundError(f"{table.name} has no materialized view {name}. SHOW MATERIALIZED VIEWS lists them.")
        if (zone := definition_of(view).zone) != environment.zone:
            raise InputError(f"The view {name} was made in the time zone {zone}. SET time_zone to that, to read it.")
        body = parsed_query(view.text).tree.copy()
        for each in body.walk():
            each.meta.pop("start", None)  # Its text is not the statement's, which errors point into.
        body.set("order", None)
        body.set("expressions", list(map(_titled, body.expressions)))
        written = body.args["from_"].this
        alias = node.args.get("alias") or exp.TableAlias(this=node.this.copy())
        in_place_of(node, body, alias, node.db or environment.database)
        node.set("alias", written.args.get("alias") or exp.TableAlias(this=written.this.copy()))
        written.replace(node)
