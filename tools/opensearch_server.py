"""Runs one OpenSearch node on loopback, from conda-forge's build."""

import http.client
import os
import shutil
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import msgspec

from shoal.drills.zookeeper import LOOPBACK, free_ports

_START_SECONDS = 120
_SETTINGS = """
discovery.type: single-node
network.host: {host}
http.port: {http}
transport.port: {transport}
path.data: {folder}/data
path.logs: {folder}/logs
cluster.routing.allocation.disk.threshold_enabled: false
indices.memory.index_buffer_size: 25%
"""


class OpenSearch:
    """`programs` is where it is installed if it is not there yet. `folder` keeps its data between runs."""

    def __init__(self, programs: Path, folder: Path) -> None:
        if not (programs / "bin/opensearch").exists():
            command = ["micromamba", "create", "-q", "-y", "-p", str(programs), "-c", "conda-forge", "opensearch"]
            subprocess.run(command, check=True)
        (programs / "libexec/opensearch/plugins").mkdir(exist_ok=True)  # It may have no right to make that itself.
        self._programs, self._folder, self._local = programs, folder, threading.local()
        self._port, transport = free_ports(2)
        config = Path(shutil.copytree(programs / "libexec/opensearch/config", folder / "config", dirs_exist_ok=True))
        settings = _SETTINGS.format(host=LOOPBACK, http=self._port, transport=transport, folder=folder)
        (config / "opensearch.yml").write_text(settings)
        options = (config / "jvm.options").read_text()
        (config / "jvm.options").write_text(options.replace("logs/", f"{folder}/logs/"))
        for name in ("logs", "temporary"):
            (folder / name).mkdir(exist_ok=True)

    def __enter__(self) -> Self:
        user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        if user:
            for path in (self._folder, *self._folder.rglob("*")):
                shutil.chown(path, user)
        environment = {
            "PATH": f"{self._programs}/bin:/usr/bin:/bin",
            "OPENSEARCH_JAVA_HOME": f"{self._programs}/lib/jvm",
            "OPENSEARCH_JAVA_OPTS": "-Xms4g -Xmx4g",
            "OPENSEARCH_PATH_CONF": f"{self._folder}/config",
            "OPENSEARCH_TMPDIR": f"{self._folder}/temporary",
        }
        with (self._folder / "output").open("w") as output:
            self._process = subprocess.Popen(
                [self._programs / "bin/opensearch"], env=environment, user=user, stdout=output, stderr=output
            )
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(OSError, RuntimeError):
                self.request("GET", "/_cluster/health?wait_for_status=yellow")
                return self
            self._local = threading.local()
            time.sleep(0.5)
        self.__exit__()
        raise SystemExit(f"OpenSearch did not start. See {self._folder}/output.")

    def __exit__(self, *exception: object) -> None:
        self._process.terminate()
        self._process.wait()

    def request(self, method: str, path: str, body: object = None) -> Any:
        """Each thread keeps its connection, with the client that costs least."""
        if not hasattr(self._local, "connection"):
            self._local.connection = http.client.HTTPConnection(LOOPBACK, self._port)
        content = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        self._local.connection.request(method, path, content, {"Content-Type": "application/json"})
        response = self._local.connection.getresponse()
        answer = msgspec.json.decode(response.read())
        if response.status >= 300 or (isinstance(answer, dict) and answer.get("errors")):
            raise RuntimeError(f"OpenSearch refused {path}: {str(answer)[:500]}")
        return answer
