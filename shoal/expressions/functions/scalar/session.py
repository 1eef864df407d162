"""Functions that describe the session. Each becomes a constant."""

from collections.abc import Callable

from shoal.catalog.schema import catalog_of
from shoal.expressions.functions.conversions import number_literal, text_literal
from shoal.expressions.functions.definition import Environment, Function, Volatility
from shoal.expressions.nodes import Typed


def _of_session(names: str, value: Callable[[Environment], Typed]) -> Function:
    return Function(names, [], volatility=Volatility.PER_STATEMENT, rewrite=lambda site: value(site.environment))


def _version(environment: Environment) -> Typed:
    from importlib.metadata import version  # It is slow to import, and seldom needed.

    return text_literal(f"5.7.99-Shoal-{version('shoal')}")


FUNCTIONS = [
    _of_session("database schema", lambda environment: text_literal(environment.database.rpartition(".")[2])),
    _of_session(
        "user current_user session_user system_user", lambda environment: text_literal(f"'{environment.user}'@'%'")
    ),
    _of_session("current_catalog", lambda environment: text_literal(catalog_of(environment.database))),
    _of_session("connection_id", lambda environment: number_literal(str(environment.session_id))),
    _of_session("version", _version),
]
