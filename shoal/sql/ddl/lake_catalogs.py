"""CREATE, ALTER and DROP CATALOG; REFRESH; and SWITCH and USE."""

import re
from pathlib import Path

from shoal.catalog.registers import Entries, Register, change_register
from shoal.catalog.schema import DEFAULT_DATABASE, INTERNAL_CATALOG, catalog_of
from shoal.editlog.errors import AlreadyExistsError, InputError, NotSupportedError
from shoal.lake import lakes
from shoal.lake.catalogs.definition import ADDRESSES, Definition, read_properties, renamed
from shoal.sql.context import Context
from shoal.sql.parser import ast as s

# These mean the same in any catalog, or have names that say which they are in.
_ANYWHERE = (
    s.Reading
    | s.Administering
    | s.SetGlobalVariables
    | s.Insert
    | s.CreateTable
    | s.CreateView
    | s.DropTable
    | s.Truncate
)


def require_possible(statement: s.Statement, catalog: str) -> None:
    """Any other statement would be carried out on the home's own tables, which is not what was meant."""
    if not isinstance(statement, _ANYWHERE):
        raise NotSupportedError(f"That is not supported in the catalog {catalog}. Say SWITCH {INTERNAL_CATALOG} first.")


def database_after(context: Context, statement: s.Use | s.Switch) -> str:
    if isinstance(statement, s.Switch):
        if statement.catalog == catalog_of(context.database):
            return context.database
        if statement.catalog == INTERNAL_CATALOG:
            return DEFAULT_DATABASE
        return f"{context.lakes.definition(statement.catalog).name}."
    catalog, _, database = statement.database.rpartition(".")
    if catalog:
        context.lakes.tables(catalog, database)
    elif database not in (DEFAULT_DATABASE, s.INFORMATION_SCHEMA):
        context.engine.home.snapshot().database_id(database)
    return statement.database


def refresh(context: Context, statement: s.RefreshLake) -> None:
    """No answer needs it. It only makes the next statement read the metadata again."""
    database = statement.database or context.database
    if (catalog := catalog_of(database)) != INTERNAL_CATALOG:
        context.lakes.definition(catalog)
        lakes.forget_metadata(".".join(filter(None, (database.removesuffix("."), statement.table))))


def _absolute(properties: dict[str, str]) -> dict[str, str]:
    """A catalog is also used by processes that have other working folders."""
    if (uri := re.fullmatch(r"(sqlite:///)([^/?][^?]*)", properties.get("uri", ""))) is not None:
        properties = properties | {"uri": f"{uri[1]}{Path(uri[2]).absolute()}"}
    if "uri" not in properties and ":" not in properties["warehouse"]:
        properties = properties | {"warehouse": str(Path(properties["warehouse"]).absolute())}
    return properties


def _defined(context: Context, statement: s.ChangeCatalog, old: Definition | None) -> Definition:
    home, given = context.engine.home, renamed(statement.properties)
    definition = old or Definition(home.reserve_ids(), statement.name, "", home.now_ms(), 0)
    definition = definition._replace(changed_ms=home.now_ms())
    if statement.comment is not None:
        definition = definition._replace(comment=statement.comment)
    if old is not None and not given:
        return definition
    if old is not None and given.keys() & {*ADDRESSES} and (kept := sorted(old.secret_names - given.keys())):
        raise InputError(f"With a new address, give {', '.join(kept)} again. Stored secrets go only where they went.")
    properties = _absolute(read_properties((old.properties(home.paths, given) if old else {}) | given))
    if properties.get("test_connection", "").lower() != "false":
        with context.lakes.catalog(statement.name, given=properties) as catalog:
            catalog.databases()
    return definition.having(home.paths, properties)


def change_catalog(context: Context, statement: s.ChangeCatalog) -> None:
    home, name = context.engine.home, statement.name

    def change(entries: Entries) -> None:
        if statement.is_lenient and (statement.verb == "CREATE") == (name in entries):
            return
        if statement.verb == "CREATE" and name in entries:
            raise AlreadyExistsError(f"There is already a catalog named {name}. Choose another name.")
        old = None if statement.verb == "CREATE" else context.engine.lakes().definition(name)
        if statement.verb == "DROP":
            entries.pop(name, None)
        else:
            entries[name] = _defined(context, statement, old)

    if not re.fullmatch(r"[A-Za-z][\w-]{0,63}", name) or name.lower() == INTERNAL_CATALOG:
        raise InputError(
            f"A catalog's name is up to 64 letters, digits, _ and -, from a letter, and not {INTERNAL_CATALOG}."
        )
    change_register(home, Register.LAKE_CATALOGS, change)
    if statement.verb == "DROP":
        lakes.forget_metadata(name)
        lakes.forget_rows(home.paths, name)
