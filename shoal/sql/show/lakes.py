"""SHOW for catalogs, and for the databases and tables of a lake."""

import pyarrow as pa

from shoal.catalog.schema import INTERNAL_CATALOG, catalog_of
from shoal.editlog.errors import InputError
from shoal.sql.listings import Row, result
from shoal.sql.parser.quoting import identifier, literal
from shoal.sql.show.request import Request


def catalogs(request: Request) -> pa.Table:
    rows: list[Row] = [{"CatalogId": 0, "CatalogName": INTERNAL_CATALOG, "Type": INTERNAL_CATALOG, "Comment": ""}]
    for each in request.context.lakes.definitions():
        if request.context.user.enters_catalog(each.name):
            times = {
                "CreateTime": request.time_text(each.created_ms),
                "LastUpdateTime": request.time_text(each.changed_ms),
            }
            rows.append(
                {
                    "CatalogId": each.id,
                    "CatalogName": each.name,
                    "Type": dict(each.shown)["type"],
                    "Comment": each.comment,
                }
                | times
            )
    current = catalog_of(request.context.database)
    marked = (row | {"IsCurrent": "Yes" if row["CatalogName"] == current else "No"} for row in rows)
    return result("CatalogId# CatalogName Type IsCurrent CreateTime LastUpdateTime Comment", marked)


def catalog(request: Request) -> pa.Table:
    shown = request.context.lakes.definition(str(request.statement.subject)).shown
    return result("Key Value", ({"Key": name, "Value": value} for name, value in shown))


def create_catalog(request: Request) -> pa.Table:
    definition = request.context.lakes.definition(str(request.statement.subject))
    comment = f" COMMENT {literal(definition.comment)}" if definition.comment else ""
    properties = ",\n".join(f"{literal(name)} = {literal(value)}" for name, value in definition.shown)
    text = f"CREATE CATALOG {identifier(definition.name)}{comment} PROPERTIES (\n{properties}\n);"
    return pa.table({"Catalog": [definition.name], "CreateCatalog": [text]})


def databases(request: Request) -> pa.Table:
    own, user = catalog_of(request.database), request.context.user
    names = (each for each in request.context.lakes.databases(own) if user.enters(f"{own}.{each}"))
    return pa.table({"Database": pa.array(names, pa.string())})


def table_types(request: Request) -> dict[str, str]:
    own, _, database = request.database.partition(".")
    if not database:
        raise InputError(f"No database of {own} has been chosen. Say USE, or SHOW TABLES FROM database.")
    names = request.context.lakes.tables(own, database)
    return {each: "BASE TABLE" for each in names if request.context.user.sees(request.database, each)}
