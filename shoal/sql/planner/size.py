"""Keeps planning in proportion to a query: long chains are balanced, and one that would multiply is refused."""

from functools import partial

from sqlglot import exp

from shoal.editlog.errors import InputError
from shoal.expressions.deep_stack import recursive
from shoal.expressions.nodes import balanced

MAX_NODE_COUNT = 300_000
_LONG_CHAIN = 16
_USUAL_COLUMN_COUNT = 30  # of a table


def _is_link(node: exp.Expr, top: exp.Expr) -> bool:
    """Whether a node continues a chain of ANDs, ORs or UNION ALLs, whose parts may be grouped in any way."""
    if type(node) is not type(top):
        return False
    others = [key for key, value in node.args.items() if value and key not in ("this", "expression")]
    return not others or (node is top and not {"distinct", "by_name"}.intersection(others))


def balance_chains(tree: exp.Expr) -> None:
    """The last part stays where it is, as a recursive query needs."""
    for top in list(tree.find_all(exp.And, exp.Or, exp.Union)):
        if not _is_link(top, top) or (top.arg_key == "this" and _is_link(top, top.parent or exp.Null())):
            continue
        parts, node = [], top.this
        while _is_link(node, top):
            parts.append(node.expression)
            node = node.this
        if len(parts) > _LONG_CHAIN:
            join = partial(exp.Union, distinct=False) if isinstance(top, exp.Union) else type(top)
            top.set("this", balanced(join, [node, *reversed(parts)]))


def _grouping_set_count(clause: exp.Expr) -> int:
    count = 1
    for each in clause.find_all(exp.Cube, exp.Rollup, exp.GroupingSets) if isinstance(clause, exp.Group) else ():
        count *= 2 ** len(each.expressions) if isinstance(each, exp.Cube) else len(each.expressions) + 1
    return min(count, 1024)


class _Measure:
    def __init__(self) -> None:
        self.node_count = 0
        self._cte_widths: dict[str, int] = {}

    @recursive
    def width(self, query: exp.Expr) -> int:
        """Counts a query's or a table's nodes, and returns about how many columns it has."""
        for cte in query.ctes if isinstance(query, exp.Query) else ():
            self._cte_widths[cte.alias.lower()] = self.width(cte.this)
        joins = query.args.get("joins") or []
        joined = sum(self.width(each.this) for each in joins)
        if isinstance(query, exp.Select):
            first = query.args.get("from_")
            return self._select(query, joined + (self.width(first.this) if first else 0))
        if isinstance(query, exp.SetOperation):
            return max(self.width(query.this), self.width(query.expression))
        if isinstance(query.this, exp.Query | exp.Table):
            return joined + self.width(query.this)
        self._count(self._size(query, {}))
        return joined + self._cte_widths.get(query.name.lower(), _USUAL_COLUMN_COUNT)

    def _size(self, root: exp.Expr, aliases: dict[str, int]) -> int:
        before, size = self.node_count, 0
        for node in root.walk(prune=lambda each: isinstance(each, exp.Query)):
            if isinstance(node, exp.Query):
                self.width(node)
            size += aliases.get(node.name.lower(), 1) if isinstance(node, exp.Column) else 1
        size, self.node_count = size + self.node_count - before, before
        return size

    def _select(self, select: exp.Select, source_width: int) -> int:
        aliases: dict[str, int] = {}
        sizes = []
        for item in select.expressions:
            sizes.append(4 * source_width if item.is_star else self._size(item, aliases))
            self._count(sizes[-1])
            if item.alias:
                aliases[item.alias.lower()] = sizes[-1]
        conditions = (each.args.get("on") for each in select.args.get("joins") or ())
        for clause in filter(
            None, [*conditions, *map(select.args.get, ("where", "having", "qualify", "order", "group"))]
        ):
            size = self._size(clause, aliases)
            if isinstance(clause, exp.Group | exp.Order):
                numbers = (
                    each.name for each in clause.find_all(exp.Literal) if each.name.isdecimal() and len(each.name) < 6
                )
                size += sum(sizes[at - 1] for at in map(int, numbers) if 0 < at <= len(sizes))
            self._count(size * _grouping_set_count(clause))
        return sum(source_width if item.is_star else 1 for item in select.expressions)

    def _count(self, node_count: int) -> None:
        self.node_count += node_count
        if self.node_count > MAX_NODE_COUNT:
            raise InputError(
                f"The query has over {MAX_NODE_COUNT:,} parts once its aliases and stars are spelled out. Compute an "
                "alias that is used again and again in a subquery, and put long lists in a table."
            )


def expanded_size(tree: exp.Expr) -> int:
    """About how many nodes a query has once its aliases, positions and stars are spelled out. Raises if too many."""
    measure = _Measure()
    measure.width(tree)
    return measure.node_count
