"""`shoal serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from shoal.capacity.machine import memory_limit_bytes
from shoal.capacity.units import format_bytes, parse_quantity
from shoal.cli import common
from shoal.editlog.errors import InputError, LockedError

_MIN_MEMORY_BYTES = 400_000_000


def _option(text: str, panel: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **more)


def serve(
    home: common.HomeOption = None,
    mysql_port: Annotated[int, typer.Option(help="0 takes a free one.")] = 9030,
    http_port: Annotated[int, typer.Option(help="For Stream Load, metrics and the console.")] = 8030,
    flight_port: Annotated[
        int | None,
        typer.Option(help="For Arrow Flight SQL, which is off without it. Doris uses 8070.", min=0, max=65535),
    ] = None,
    lake_folder: Annotated[
        list[Path] | None,
        typer.Option(help="Catalogs and LOCAL() may use the files under it. Repeatable.", exists=True, file_okay=False),
    ] = None,
    host: Annotated[str, _option("The address to listen on. Any but loopback needs TLS.", "Network")] = "127.0.0.1",
    advertise: Annotated[str | None, _option("The name by which other frontends reach this one.", "Network")] = None,
    tls_cert: Annotated[Path | None, _option("A certificate for all ports, as PEM.", "Network")] = None,
    tls_key: Annotated[Path | None, _option("Its key.", "Network")] = None,
    tls_ca: Annotated[
        Path | None, _option("Who signed other frontends' certificates. Default: --tls-cert.", "Network")
    ] = None,
    is_waived: Annotated[
        bool, typer.Option("--allow-plaintext", help="Do without TLS.", rich_help_panel="Network")
    ] = False,
    zookeeper: Annotated[
        str | None, _option("For tasks' locks, and a replicated log.", "Cluster", metavar="HOSTS")
    ] = None,
    session_timeout: Annotated[float, _option("Seconds until a silent leader is replaced.", "Cluster", min=0.5)] = 6.0,
    scheduler: common.SchedulerOption = None,
    max_connections: Annotated[int, _option("On each port.", "Limits", min=1)] = 256,
    query_timeout: Annotated[float, _option("Seconds for a statement.", "Limits", min=0.001)] = 900.0,
    memory: Annotated[
        str | None, _option("For all. Default: 90% of the container's or the machine's.", "Limits")
    ] = None,
    query_memory: Annotated[
        str | None, _option("For each DuckDB of a query; the rest spills. Default: 2GB, or a quarter of all.", "Limits")
    ] = None,
    max_body: Annotated[str, _option("Of a load, when inflated.", "Limits")] = "10GB",
) -> None:
    """Serve a home to the clients of Doris: the MySQL protocol, Stream Load, Flight SQL and a console."""
    try:
        from shoal.server.serve import serve as run
    except ModuleNotFoundError as error:
        raise InputError(
            f"`shoal serve` needs the extra `server`, for {error.name}. Install Shoal as shoal[server]."
        ) from None
    from shoal.server.settings import Settings

    memory_bytes = parse_quantity("--memory", memory, "16GB") if memory else 0.9 * memory_limit_bytes()
    query_bytes = parse_quantity("--query-memory", query_memory, "8GB") if query_memory else min(2e9, memory_bytes / 4)
    if memory_bytes < _MIN_MEMORY_BYTES:
        raise InputError(
            f"A server needs {format_bytes(_MIN_MEMORY_BYTES)} of memory. Raise --memory, or its container's."
        )
    settings = Settings(
        home=common.require_home(home),
        host=host,
        advertised_host=advertise,
        mysql_port=mysql_port,
        http_port=http_port,
        flight_port=flight_port,
        certificate=tls_cert,
        key=tls_key,
        authority=tls_ca,
        allows_plaintext=is_waived,
        zookeeper=zookeeper,
        session_seconds=session_timeout,
        scheduler=scheduler,
        lake_folders=tuple(each.resolve() for each in lake_folder or ()),
        max_connections=max_connections,
        query_seconds=query_timeout,
        memory_bytes=int(memory_bytes),
        query_memory_bytes=int(query_bytes),
        max_body_bytes=int(parse_quantity("--max-body", max_body, "10GB")),
    )
    try:
        run(settings)
    except LockedError as error:
        raise LockedError(
            f"{error} For several frontends, first run `shoal meta replicate --zookeeper HOSTS`."
        ) from None
