"""Integers that are only added up reach DuckDB as narrow as their values allow. It then sums in 64 bits, not 128."""

import pyarrow as pa
from sqlglot import exp

from shoal.catalog.schema import Column
from shoal.expressions.nodes import as_call
from shoal.sql.planner.plan import QueryPlan, Scan
from shoal.storage.scan.cached_columns import narrowest


def find_summed(plan: QueryPlan) -> None:
    for exchange in plan.exchanges:
        for table in exchange.query.find_all(exp.Table):
            scan, select = plan.scan_of(table), table.parent_select
            if scan and select and not scan.merged_count and scan.search is None:
                uses = [each for each in select.find_all(exp.Column) if each.table in (table.alias_or_name, "")]
                others = {each.name for each in uses if not as_call(each.parent, "sum")}
                names = ({each.name for each in uses} - others) & scan.columns.keys()
                scan.summed = {scan.columns[name] for name in names if scan.columns[name].type.is_integer}


def narrow_type(scan: Scan, column: Column) -> pa.DataType:
    ranges = [each.range(column) for each in scan.row_groups]
    return narrowest(
        min((each.low or 0 for each in ranges), default=0), max((each.high or 0 for each in ranges), default=0)
    )
