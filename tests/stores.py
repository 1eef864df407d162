"""S3 servers that are not Shoal's own, on loopback."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import boto3
from botocore.config import Config

from shoal.drills.store_server import in_environment
from shoal.drills.zookeeper import free_ports
from tests.conftest import lacking

BUCKET = "shoal"
_WEED = Path(__file__).parents[1] / "build" / "seaweedfs" / "bin" / "weed"
_KEY, _SECRET = "key-of-the-test", "secret-of-the-test"


@contextmanager
def _with_bucket(port):
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with in_environment(variables):
        client, deadline = boto3.client("s3", config=Config(retries={"max_attempts": 0})), time.monotonic() + 90
        while True:
            try:
                client.create_bucket(Bucket=BUCKET)
                break
            except Exception:
                assert time.monotonic() < deadline
                time.sleep(0.2)
        yield


@contextmanager
def moto():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        with _with_bucket(server.get_host_and_port()[1]):
            yield
    finally:
        server.stop()


@contextmanager
def seaweedfs(folder):
    """It checks signatures, as S3 does."""
    program = shutil.which(_WEED) or shutil.which("weed") or lacking("No SeaweedFS.")
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    user = {"name": "test", "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 100,
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
    }
    with (folder / "log").open("wb") as log:
        command = [program, "server", *(f"-{name}={value}" for name, value in options.items())]
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=os.environ | {"HOME": str(folder)})
    try:
        with _with_bucket(ports["s3.port"]):
            yield
    finally:
        server.kill()
        server.wait()
