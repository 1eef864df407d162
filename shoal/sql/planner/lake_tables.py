"""Finds the lake tables and the files that a query names, for a reader who may have them."""

from sqlglot import exp

from shoal.auth.grants import ADMIN, PAST, READ
from shoal.auth.users import User
from shoal.catalog.schema import split_table_name
from shoal.editlog.errors import AccessError, InputError
from shoal.lake.lakes import FILE_FUNCTIONS, Lakes
from shoal.lake.table import LakeTable, Moment
from shoal.sql.parser.ast import INDEX, PARTITIONS, TABLETS

SNAPSHOTS = "$snapshots"  # after an Iceberg table's name


def is_file_function(node: exp.Table) -> bool:
    return isinstance(node.this, exp.Anonymous) and node.this.name.lower() in FILE_FUNCTIONS


def require_lakes(lakes: Lakes | None) -> Lakes:
    if lakes is None:
        raise InputError("A lake table cannot be read here. Load its rows into a table.")
    return lakes


def require_all_files(node: exp.Table) -> None:
    if node.meta.keys() & {INDEX, PARTITIONS, TABLETS}:
        raise InputError("Only AS OF and an alias may follow a lake table. Pick its partitions with WHERE.")


def find_in_catalog(lakes: Lakes, reader: User, name: str, moment: Moment | None) -> LakeTable:
    """Grants are checked before the catalog is asked. For the past, those on columns are not enough."""
    place = split_table_name(name)
    if moment is not None or not reader.granted_columns(*place):
        reader.require(READ, *place)
    if moment is not None:
        reader.require(PAST, *place)
    return lakes.table(name, moment)


def find_files(lakes: Lakes, reader: User, call: exp.Expr, moment: Moment | None) -> LakeTable:
    function, properties = call.name.lower(), {}
    if not reader.may(ADMIN):
        raise AccessError(f"Access denied: {function.upper()}() names a path, which needs ADMIN ON *.*. Use a catalog.")
    for each in call.expressions:
        if not (isinstance(each, exp.EQ) and isinstance(each.expression, exp.Literal | exp.Boolean)):
            raise InputError(f'{function.upper()}() takes properties, as in "format" = "parquet".')
        properties[each.this.name.lower()] = str(each.expression.this)
    return lakes.call(function, properties, moment)
