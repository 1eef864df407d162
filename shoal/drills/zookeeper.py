"""Real ZooKeeper servers on loopback, from the package that Debian and Ubuntu call `zookeeper`."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from shoal.editlog.errors import InputError, UnavailableError

CLASSPATH_VARIABLE = "SHOAL_ZOOKEEPER_CLASSPATH"
HOW_TO_INSTALL = f"Install it with `apt install zookeeper`, or install Java and name its jars in {CLASSPATH_VARIABLE}."
LOOPBACK = "127.0.0.1"
_DEBIAN_JAR = Path("/usr/share/java/zookeeper.jar")
_JAVA = ("java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Djava.net.preferIPv4Stack=true")
_START_SECONDS = 90
# A session ends at the first tick after its timeout, so ticks are short.
_SETTINGS = "tickTime=200 initLimit=50 syncLimit=25 maxSessionTimeout=60000 maxClientCnxns=0 admin.enableServer=false"


def find_classpath() -> str | None:
    found = os.environ.get(CLASSPATH_VARIABLE) or (str(_DEBIAN_JAR) if _DEBIAN_JAR.is_file() else None)
    return found if shutil.which("java") else None


def free_ports(count: int) -> list[int]:
    """Finds free ports.

    They lie below those that the system lends to outgoing connections, so that none is taken while its server restarts.
    """
    ports: list[int] = []
    with ExitStack() as stack:
        while len(ports) < count:
            with suppress(OSError):
                port = 10_000 + int.from_bytes(os.urandom(2)) % 22_000
                stack.enter_context(socket.create_server((LOOPBACK, port)))
                ports.append(port)
    return ports


class Ensemble:
    def __init__(self, folder: Path, size: int = 1) -> None:
        if (classpath := find_classpath()) is None:
            raise InputError(f"There is no ZooKeeper on this machine. {HOW_TO_INSTALL}")
        self._classpath, self._folder, self.size = classpath, folder, size
        self._ports = free_ports(3 * size)
        self._running = dict[int, subprocess.Popen[bytes]]()
        self.hosts = ",".join(f"{LOOPBACK}:{port}" for port in self._ports[:size])
        peers = [f"server.{at + 1}={LOOPBACK}:{self._ports[size + at]}:{self._ports[-1 - at]}" for at in range(size)]
        for at in range(size):
            (own := folder / str(at)).mkdir(parents=True, exist_ok=True)
            (own / "myid").write_text(str(at + 1))
            lines = [f"dataDir={own}", f"clientPortAddress={LOOPBACK}", f"clientPort={self._ports[at]}"]
            (own / "zoo.cfg").write_text("\n".join([*_SETTINGS.split(), *lines, *(peers if size > 1 else ())]))

    def __enter__(self) -> Self:
        try:
            self.start(*range(self.size))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill(*self._running)

    def start(self, *numbers: int) -> None:
        """Returns once they serve clients."""
        main = "org.apache.zookeeper.server." + ("quorum.QuorumPeerMain" if self.size > 1 else "ZooKeeperServerMain")
        for at in numbers:
            with (self._folder / str(at) / "output.log").open("ab") as log:
                command = [*_JAVA, "-cp", self._classpath, main, str(self._folder / str(at) / "zoo.cfg")]
                self._running[at] = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        deadline = time.monotonic() + _START_SECONDS
        while not all(map(self.mode, numbers)):
            if time.monotonic() > deadline or any(self._running[at].poll() is not None for at in numbers):
                output = (self._folder / str(numbers[0]) / "output.log").read_text(errors="replace")
                raise UnavailableError(f"ZooKeeper did not start. Its output ends: {output[-500:]}")
            time.sleep(0.05)

    def kill(self, *numbers: int) -> None:
        for process in [self._running.pop(at) for at in numbers]:
            process.kill()
            process.wait()

    def data_folder(self, number: int) -> Path:
        """It has all of one server's snapshots and logs."""
        return self._folder / str(number) / "version-2"

    def mode(self, number: int) -> str:
        """Returns leader, follower or standalone, or empty text while the server does not serve."""
        with suppress(OSError), socket.create_connection((LOOPBACK, self._ports[number]), 1) as connection:
            connection.sendall(b"srvr")
            return connection.makefile().read().partition("Mode: ")[2].partition("\n")[0]
        return ""
