"""`shoal cluster`."""

import json
import logging
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

from shoal.cli import common
from shoal.cli.output import note
from shoal.editlog import disk
from shoal.editlog.errors import InputError
from shoal.recovery.replication import write_private

app = typer.Typer(no_args_is_help=True, help="Try backends out on this machine.")


@app.command()
def up(
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes, named backend-1 and so on.")] = 2,
    threads: Annotated[int, typer.Option(min=1, help="For each.")] = 1,
    port: Annotated[int, typer.Option(help="The scheduler's. Default: a free one.")] = 0,
    folder: Annotated[
        Path | None, typer.Option(help="For its address and keys. Default: cluster/ in the home.")
    ] = None,
    home: common.HomeOption = None,
) -> None:
    """Run a Dask cluster on loopback, with mutual TLS, until Ctrl-C. It prints the address to give to --scheduler."""
    try:
        import dask.config
        from distributed import Nanny, Scheduler, Security, SpecCluster
    except ModuleNotFoundError:
        raise InputError("`shoal cluster` needs the extra `cluster`. Install Shoal as shoal[cluster].") from None
    from shoal.backends import dask_cluster

    folder = (folder or common.require_home(home) / dask_cluster.TRIAL_FOLDER).resolve()
    with disk.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    logging.getLogger("distributed").setLevel(logging.ERROR)
    # Dask's HTTP ports ask for no certificate, so they get nothing to serve.
    dask.config.set({f"distributed.{role}.http.routes": [] for role in ("scheduler", "worker")})
    made, is_stopping = Security.temporary(), threading.Event()
    write_private(folder / dask_cluster.KEY_FILE, made.tls_client_key)
    write_private(folder / dask_cluster.CERTIFICATE_FILE, made.tls_client_cert)
    security = dask_cluster.security_in(folder)
    shared = {"host": "127.0.0.1", "protocol": "tls://", "security": security, "dashboard_address": "127.0.0.1:0"}
    scheduler = {"cls": Scheduler, "options": shared | {"port": port, "dashboard": False}}
    nanny = {"cls": Nanny, "options": shared | {"nthreads": threads, "memory_limit": 0, "silence_logs": logging.ERROR}}
    specs = {f"backend-{number}": nanny for number in range(1, workers + 1)}
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: is_stopping.set())
    with SpecCluster(specs, scheduler, security=security, silence_logs=logging.ERROR) as running:
        write_private(
            folder / dask_cluster.ADDRESS_FILE, json.dumps({"format": 1, "address": running.scheduler_address})
        )
        print(running.scheduler_address, flush=True)
        note(f"{workers} backends are up. Give --scheduler this address with this --home, or give it {folder}.")
        is_stopping.wait()
        (folder / dask_cluster.ADDRESS_FILE).unlink(missing_ok=True)
