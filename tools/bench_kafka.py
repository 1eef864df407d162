"""Routine Load from a real broker: its rate beside a bare consumer's, its delay, and a long steady load."""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from confluent_kafka import Consumer, Producer, TopicPartition

import shoal
from shoal.api.client import Connection
from shoal.catalog.values import DEAD_BIT
from shoal.drills.servers import Server
from tools.kafka_broker import Broker
from tools.measure import memory_bytes, report, say, timed

_PARTITION_COUNT, _USER_COUNT, _BURST, _MESSAGE_BYTES = 4, 200_000, 1000, 200
_COLUMNS = """uid BIGINT, seq BIGINT, at DATETIME, event VARCHAR(20), amount DOUBLE, country VARCHAR(2),
    device VARCHAR(20), page VARCHAR(200)"""
_LAYOUT = "DISTRIBUTED BY HASH(uid) BUCKETS 4 PROPERTIES ('colocate_with' = 'users')"


def _templates() -> list[bytes]:
    """Messages of 200 bytes, once their number of ten digits is filled in."""
    rng, templates = np.random.default_rng(1), []
    for uid in rng.permutation(_USER_COUNT).tolist():
        row = {"uid": uid, "seq": "SEQ", "at": f"2026-03-{uid % 28 + 1:02} 10:{uid % 60:02}:{uid % 59:02}"}
        row |= {"event": ("view", "click", "purchase")[uid % 3], "amount": uid % 9973 / 100}
        row |= {"country": ("CN", "US", "BR", "IN")[uid % 4], "device": f"phone-{uid % 50}", "page": f"/item/{uid}/"}
        row["page"] += rng.bytes(100).hex()[: _MESSAGE_BYTES - 5 - len(json.dumps(row))]
        templates.append(json.dumps(row).replace('"SEQ"', "%10d").encode())
    return templates


def _produce(settings: dict[str, Any], topic: str, count: int, rate: float, started: Any) -> None:
    templates, producer = _templates(), Producer(settings | {"enable.idempotence": True, "linger.ms": 20})
    producer.list_topics(topic)
    started.value = time.time()
    for first in range(0, count, _BURST):
        time.sleep(max(started.value + first / rate - time.time(), 0))
        while len(producer) > 50 * _BURST:
            producer.poll(0.01)
        partition = first // _BURST % _PARTITION_COUNT
        for seq in range(first, first + _BURST):
            producer.produce(topic, templates[seq % _USER_COUNT] % seq, None, partition)
        producer.poll(0)
    producer.flush()


@contextmanager
def _producing(broker: Broker, topic: str, count: int, rate: float) -> Iterator[float]:
    """Gives the time at which the first message is sent. Message n is due n / `rate` seconds later."""
    context = multiprocessing.get_context("spawn")
    started = context.Value("d", 0.0)
    process = context.Process(target=_produce, args=(broker.client_settings(), topic, count, rate, started))
    process.start()
    try:
        while not started.value and process.is_alive():
            time.sleep(0.005)
        yield started.value
        process.join()
    finally:
        process.kill()


def _job(broker: Broker, table: str, topic: str, key: str = "") -> str:
    return f"""CREATE TABLE {table} ({_COLUMNS}) {key} {_LAYOUT};
        CREATE ROUTINE LOAD {table} ON {table} PROPERTIES ('format' = 'json') FROM KAFKA ('kafka_topic' = '{topic}',
        'kafka_broker_list' = '{broker.address}', 'property.kafka_default_offsets' = 'OFFSET_BEGINNING')"""


def _read_bare(broker: Broker, count: int, *, is_batched: bool) -> None:
    """With the client's defaults, but for the pause when its queue is full, which would slow it many times."""
    consumer = Consumer(broker.client_settings() | {"group.id": "bare", "fetch.queue.backoff.ms": 10})
    consumer.assign([TopicPartition("backlog", each, 0) for each in range(_PARTITION_COUNT)])
    while count:
        for message in consumer.consume(min(count, 300), 1) if is_batched else [consumer.poll(60)]:
            assert message is not None
            message.value()
            count -= 1
    consumer.close()


def _rate(broker: Broker, folder: Path, count: int) -> float:
    broker.create_topic("backlog", _PARTITION_COUNT)
    with _producing(broker, "backlog", count, 1e9):
        say("Filling a topic")
    seconds: dict[str, list[float]] = {"poll()": [], "consume(300)": [], "Shoal": []}
    with shoal.open(folder / "backlog") as db:
        for run in range(4):  # The first warms up.
            seconds["poll()"].append(timed(lambda: _read_bare(broker, count, is_batched=False))[0])
            seconds["consume(300)"].append(timed(lambda: _read_bare(broker, count, is_batched=True))[0])
            db.sql(_job(broker, f"t{run}", "backlog"))
            seconds["Shoal"].append(timed(db.consume)[0])
            if db.sql(f"SELECT sum(seq) FROM t{run}")[0][0].as_py() != count * (count - 1) // 2:
                raise SystemExit("The table does not have each message once.")
            db.sql(f"DROP TABLE t{run} FORCE")
    rates = {name: count / statistics.median(own[1:]) for name, own in seconds.items()}
    rows = [(name, f"{rate:,.0f}", f"{rates['Shoal'] / rate:.2f}") for name, rate in rates.items()]
    report(f"{count:,} messages of {_MESSAGE_BYTES} bytes", ["reader", "messages a second", "Shoal's share"], rows)
    return rates["Shoal"]


def _delays(started: float, count: int, rate: float, visible_count: Callable[[], int]) -> list[str]:
    """Message n counts as visible when an answer comes that has more than n."""
    times, counts = [started], [0]
    while counts[-1] < count:
        counts.append(visible_count())
        times.append(time.time())
        time.sleep(0.1)
    numbers = np.arange(0, count, _BURST)
    delays = np.array(times)[np.searchsorted(counts, numbers, side="right")] - (started + numbers / rate)
    return [f"{each:.2f}" for each in np.percentile(delays, [50, 95, 100])]


def _events_in_experiment(db: Connection, table: str) -> int:
    result = db.ab("assignments", table, unit="uid", assigned_at="none", metrics={"revenue": "sum(amount)"})
    return int(result.rows["events"]["used"])


def _delay(broker: Broker, folder: Path, rate: float, seconds: float) -> None:
    count, rows = int(rate * seconds) // _BURST * _BURST, []
    with Server(folder / "delay") as server:
        db = server.connect()
        db.sql(f"""CREATE TABLE assignments (uid BIGINT, variant VARCHAR(9)) {_LAYOUT}; INSERT INTO assignments
            SELECT number, if(number % 2 = 0, 'control', 'test') FROM numbers('number' = '{_USER_COUNT}')""")
        looks: dict[str, Callable[[], int]] = {
            "warming": lambda: _events_in_experiment(db, "warming"),
            "query": lambda: db.sql("SELECT count(amount) FROM `query`")[0][0].as_py(),
            "experiment": lambda: _events_in_experiment(db, "experiment"),
        }
        for name, look in looks.items():
            broker.create_topic(name, _PARTITION_COUNT)
            db.sql(_job(broker, f"`{name}`", name))
            db.sql(f"INSERT INTO `{name}` (uid, amount, `at`) VALUES (1, 1, '2026-03-01')")
            own_count = count // 10 // _BURST * _BURST if name == "warming" else count
            with _producing(broker, name, own_count, rate) as started:
                rows.append([name, *_delays(started, own_count, rate, lambda: look() - 1)])  # noqa: B023
            db.sql(f"DROP TABLE `{name}` FORCE")
    report(f"Seconds until seen, at {rate:,.0f} messages a second", ["by", "median", "p95", "most"], rows[1:])


def _file_counts(home: Path) -> tuple[int, int]:
    """Those that the tables have, and the others, which are kept for the past."""
    with shoal.open(home, read_only=True) as db:
        snapshot = db.catalog.snapshot()
        owner_ids = [snapshot.table(name).id | bit for name in ("events", "latest") for bit in (0, DEAD_BIT)]
        count = sum(len(snapshot.stored_rowsets(each)) for each in owner_ids)
    return count, sum(1 for _ in home.glob("data/*/*.*")) - count


def _steady(broker: Broker, folder: Path, rate: float, minutes: int) -> None:
    """One topic feeds a table that grows, and one that keeps each user's latest row."""
    broker.create_topic("steady", _PARTITION_COUNT, retention_bytes=str(300 << 20), segment_bytes=str(64 << 20))
    rows, step = [], max(minutes // 12, 1)
    with Server(folder / "steady") as server:
        db, count = server.connect(), int(rate * minutes * 60) // _BURST * _BURST
        db.sql(_job(broker, "events", "steady") + ";" + _job(broker, "latest", "steady", "UNIQUE KEY(uid)"))
        with _producing(broker, "steady", count, rate) as started:
            for minute in range(step, minutes + 1, step):
                samples = []
                while time.time() < started + minute * 60:
                    recent = f"events WHERE seq > {(time.time() - started - 10) * rate:.0f}"
                    queries = (f"SELECT event, sum(amount) FROM {each} GROUP BY event" for each in (recent, "latest"))
                    times = [timed(lambda: db.sql(each))[0] * 1000 for each in queries]  # noqa: B023
                    samples.append([memory_bytes("RssAnon", server.process.pid) / 1e6, *times])
                    time.sleep(2)
                figures = *np.median(samples, 0), max(samples)[0], *_file_counts(server.home)
                rows.append([minute, *(f"{each:.0f}" for each in figures)])
                say(str(rows[-1]))
        time.sleep(10)
        if db.sql("SELECT sum(seq) FROM events")[0][0].as_py() != count * (count - 1) // 2:
            raise SystemExit("The table does not have each message once.")
    header = ["minute", "MB", "last 10 s of events, ms", "all of latest, ms", "most MB", "tables' files", "the past's"]
    report(f"Medians under {rate:,.0f} messages a second", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=3_000_000)
    parser.add_argument("--seconds", type=float, default=30, help="of loading while delays are measured; 0 for none")
    parser.add_argument("--steady-minutes", type=int, default=0, help="instead, load steadily for so long")
    parser.add_argument("--steady-rate", type=float, default=10_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder)) as broker:
        if options.steady_minutes:
            _steady(broker, Path(folder), options.steady_rate, options.steady_minutes)
            return
        rate = _rate(broker, Path(folder), options.messages)
        if options.seconds:
            _delay(broker, Path(folder), rate / 2, options.seconds)


if __name__ == "__main__":
    main()
