"""Real clients against a real server. Maven fetches the libraries of the programs in java/, which javac then builds."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from shoal.drills.servers import Server
from tests.shoal.server import conftest as server_fixtures

client, client_of = server_fixtures.client, server_fixtures.client_of

SOURCES = Path(__file__).parent / "java"
_OPENED = """
    java.lang java.lang.invoke java.net java.nio java.util java.util.concurrent.atomic sun.nio.ch sun.util.calendar
""".split()
ZONE = "Asia/Shanghai"  # of the server and of the programs. In UTC, a time that is shifted on its way would not show.
_JVM_OPTIONS = [f"-Duser.timezone={ZONE}", "-Dfile.encoding=UTF-8", "-Xmx1500m", "-XX:TieredStopAtLevel=1"]
_JVM_OPTIONS += ["-XX:ReservedCodeCacheSize=200m"]  # Spark fills the default, and then compiles the same code again.


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("interop") / "home", "--flight-port", 0) as running:
        running.connect().sql(f"SET GLOBAL time_zone = '{ZONE}'")
        yield running


class JavaProgram:
    def __init__(self, java, folder, name, libraries):
        opens = [f"--add-opens=java.base/{each}=ALL-UNNAMED" for each in _OPENED]
        options = [*_JVM_OPTIONS, *opens, f"-Djava.io.tmpdir={folder}"]
        self._command = [java, *options, "-cp", os.pathsep.join([str(folder), *libraries]), name]
        self._folder = folder

    def run(self, client, *arguments, status=0):
        """Returns the lines that it prints after "= ", as lists of fields. Its environment says where the server is."""
        server = client.server
        ports = {"http": server.http_port, "mysql": server.mysql_port, "flight": server.flight_port}
        environment = {f"SHOAL_{name.upper()}": f"127.0.0.1:{port}" for name, port in ports.items()}
        environment |= {"SHOAL_DATABASE": client.database, "SHOAL_USER": client.login[0]}
        environment |= {"SHOAL_PASSWORD": client.login[1], "SPARK_LOCAL_IP": "127.0.0.1"}
        outcome = subprocess.run(
            [*self._command, *map(str, arguments)],
            env=os.environ | environment,
            cwd=self._folder,
            capture_output=True,
            text=True,
            timeout=480,
        )
        (log := self._folder / "errors.txt").write_text(outcome.stderr)
        assert outcome.returncode == status, f"See {log}, which ends: {outcome.stderr[-3000:]}"
        return [line[2:].split("\t") for line in outcome.stdout.splitlines() if line.startswith("= ")]

    @contextmanager
    def started(self, *arguments, **environment):
        """For a program that takes requests on its input. Yields the process, and the file that has its errors."""
        environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "LC_ALL": "C.UTF-8"} | environment
        command, log = [*self._command, *map(str, arguments)], self._folder / "errors.txt"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
        with (
            log.open("w") as errors,
            subprocess.Popen(command, env=environment, cwd=self._folder, stderr=errors, **pipes) as process,
        ):
            try:
                yield process, log
            finally:
                process.kill()


@pytest.fixture(scope="session")
def libraries(program, tmp_path_factory):
    def resolve(profile):
        listing = tmp_path_factory.mktemp("maven") / "classpath"
        goal = "dependency:build-classpath", f"-Dmdep.outputFile={listing}"
        subprocess.run([program("mvn", "maven"), "-q", "-B", "-f", SOURCES, f"-P{profile}", *goal], check=True)
        return listing.read_text().split(os.pathsep)

    return resolve


@pytest.fixture(scope="session")
def build(program, libraries, tmp_path_factory):
    def compile_program(profile, name, *others):
        folder, jars = tmp_path_factory.mktemp(profile), libraries(profile)
        options = "-encoding", "UTF-8", "-proc:none", "-nowarn", "-d", folder, "-cp", os.pathsep.join(jars)
        sources = (SOURCES / f"{each}.java" for each in ("Shoal", name, *others))
        subprocess.run([program("javac", "default-jdk-headless"), *options, *sources], check=True)
        return JavaProgram(program("java", "default-jdk-headless"), folder, name, jars)

    return compile_program
