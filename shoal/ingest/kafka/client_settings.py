"""Which of librdkafka's settings a job may give, and which of them are secret.

They are listed, since others would run programs, load libraries, or break the promise that each message is read once.
"""

from collections.abc import Mapping

from shoal.editlog.errors import InputError

PREFIX = "property."
DEFAULT_OFFSETS, GROUP = "kafka_default_offsets", "group.id"
HIDDEN = "******"
SECRET = """
    sasl.password sasl.oauthbearer.client.secret ssl.key.password ssl.key.pem ssl.keystore.password
""".split()
_PLAIN = """
    client.id client.rack group.id security.protocol sasl.mechanism sasl.mechanisms sasl.username
    sasl.oauthbearer.method sasl.oauthbearer.client.id sasl.oauthbearer.scope sasl.oauthbearer.extensions
    sasl.oauthbearer.token.endpoint.url ssl.ca.location ssl.ca.pem ssl.certificate.location ssl.certificate.pem
    ssl.key.location ssl.keystore.location ssl.crl.location ssl.cipher.suites ssl.endpoint.identification.algorithm
    enable.ssl.certificate.verification broker.address.family client.dns.lookup socket.timeout.ms
    socket.keepalive.enable connections.max.idle.ms fetch.min.bytes fetch.wait.max.ms max.partition.fetch.bytes
    fetch.message.max.bytes receive.message.max.bytes session.timeout.ms max.poll.interval.ms request.timeout.ms
""".split()
# For each, the one value that Shoal behaves as, and why.
_FIXED = {
    "isolation.level": ("read_committed", "Only committed transactions are read"),
    "enable.auto.commit": ("false", "Offsets are committed with the rows"),
    "auto.offset.reset": ("error", f"Say where to begin with {PREFIX}{DEFAULT_OFFSETS}"),
    "enable.partition.eof": ("true", "Leave it out"),
}
_DEFAULTS = {
    "client.id": "shoal",
    "allow.auto.create.topics": "false",
    "enable.metrics.push": "false",
    "log_level": "0",  # Its errors come by a callback.
    "reconnect.backoff.max.ms": "1000",
}
_OF_CONSUMERS = {
    **{name: value for name, (value, _) in _FIXED.items()},
    "check.crcs": "true",
    "enable.auto.offset.store": "false",
    "fetch.wait.max.ms": "100",
    "fetch.error.backoff.ms": "100",
    # What is fetched ahead is bounded, so a slow table holds the consumer back.
    "fetch.max.bytes": str(8 << 20),
    "queued.max.messages.kbytes": str(24 << 10),
    "queued.min.messages": "200000",
    "fetch.queue.backoff.ms": "10",
}


def shown_name(name: str) -> str:
    """A name that has been mistyped may have its value in it."""
    return name.partition("=")[0][:80]


def check_settings(settings: Mapping[str, str]) -> None:
    for name, value in settings.items():
        if name in _FIXED and value.lower() != _FIXED[name][0]:
            raise InputError(f"The property {PREFIX}{name} can only be {_FIXED[name][0]}. {_FIXED[name][1]}.")
        if name not in (*_PLAIN, *SECRET, *_FIXED, DEFAULT_OFFSETS):
            raise InputError(f"The property {PREFIX}{shown_name(name)} is not supported. See docs/kafka.md.")
        if name.endswith(".location") and value.startswith("FILE:"):
            raise InputError(f"Shoal has no CREATE FILE. Give {PREFIX}{name} a path, or give the text as ssl.*.pem.")
        if name in SECRET and value == HIDDEN:
            raise InputError(f"The property {PREFIX}{name} is as SHOW hides it. Give its real value.")
        if name.startswith("sasl.mechanism") and value.upper() == "GSSAPI":
            raise InputError("Kerberos is not supported. Use SCRAM, PLAIN or OAUTHBEARER, or a client certificate.")


def client_config(brokers: str, settings: Mapping[str, str], *, is_consumer: bool) -> dict[str, str]:
    given = {name: value for name, value in settings.items() if name != DEFAULT_OFFSETS and name not in _FIXED}
    # A consumer needs a group's name, although it joins none.
    return {
        GROUP: "shoal",
        **_DEFAULTS,
        **(_OF_CONSUMERS if is_consumer else {}),
        **given,
        "bootstrap.servers": brokers,
    }
