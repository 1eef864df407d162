"""Runs a real Kafka broker on loopback, from the libraries that Maven fetches."""

import subprocess
import time
import uuid
from pathlib import Path
from typing import Any, Self

from confluent_kafka import KafkaException, Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewPartitions, NewTopic

from shoal.drills.zookeeper import LOOPBACK, free_ports

USER, PASSWORD = "loader", "correct-horse"
_POM = Path(__file__).parents[1] / "tests/interop/java/pom.xml"
_START_SECONDS = 90
_SETTINGS = """
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@{controller}
controller.listener.names=CONTROLLER
listeners=PLAINTEXT://{plain},SASL_SSL://{secure},CONTROLLER://{controller}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT
log.dirs={folder}/logs
auto.create.topics.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
ssl.keystore.type=PEM
ssl.keystore.location={folder}/keystore.pem
sasl.enabled.mechanisms=PLAIN
listener.name.sasl_ssl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule \
    required user_{user}="{password}";
"""


class Broker:
    """It keeps its ports and its messages over restarts. `secure_address` wants TLS, `USER` and `PASSWORD`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._settings, self.certificate = folder, folder / "server.properties", folder / "broker.pem"
        self.address, self.secure_address, controller = (f"{LOOPBACK}:{port}" for port in free_ports(3))
        addresses = {"plain": self.address, "secure": self.secure_address, "controller": controller}
        self._settings.write_text(_SETTINGS.format(folder=folder, user=USER, password=PASSWORD, **addresses))
        goal = "dependency:build-classpath", f"-Dmdep.outputFile={folder}/classpath"
        subprocess.run(["mvn", "-q", "-B", "-f", str(_POM), "-Pbroker", *goal], check=True)
        self._java = ["java", "-Xmx768m", "-XX:-UsePerfData", "-cp", (folder / "classpath").read_text()]
        self._make_certificate()
        formatting = "kafka.tools.StorageTool", "format", "-t", uuid.uuid4().hex[:22], "-c", str(self._settings)
        subprocess.run([*self._java, *formatting], check=True, capture_output=True)

    def _make_certificate(self) -> None:
        names = "-subj", "/CN=broker", "-addext", f"subjectAltName=IP:{LOOPBACK}"
        files = "-keyout", str(key := self._folder / "key.pem"), "-out", str(self.certificate)
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names, *files]
        subprocess.run(command, check=True, capture_output=True)
        (self._folder / "keystore.pem").write_text(key.read_text() + self.certificate.read_text())

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def start(self) -> None:
        with (log := self._folder / "output.txt").open("ab") as output:
            command = [*self._java, "kafka.Kafka", str(self._settings)]
            self._process = subprocess.Popen(command, stdout=output, stderr=output)
        self.admin: Any = AdminClient(self.client_settings())
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                if self.admin.list_topics(timeout=1).brokers:
                    return
            except KafkaException:
                continue
        raise RuntimeError(f"The broker did not start. See {log}.")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def client_settings(self) -> dict[str, Any]:
        return {"bootstrap.servers": self.address, "log_level": 0, "reconnect.backoff.max.ms": 500}

    def producer(self, settings: dict[str, Any] | None = None) -> Producer:
        return Producer(self.client_settings() | {"enable.idempotence": True} | (settings or {}))

    def create_topic(self, name: str, partition_count: int, **settings: str) -> None:
        config = {key.replace("_", "."): value for key, value in settings.items()}
        self.admin.create_topics([NewTopic(name, partition_count, 1, config=config)])[name].result()
        self._wait_for_leaders(name, partition_count)

    def add_partitions(self, name: str, total_count: int) -> None:
        self.admin.create_partitions([NewPartitions(name, total_count)])[name].result()
        self._wait_for_leaders(name, total_count)

    def _wait_for_leaders(self, name: str, count: int) -> None:
        while sum(each.leader > 0 for each in self.admin.list_topics(name).topics[name].partitions.values()) < count:
            time.sleep(0.05)
