"""Runs ZooKeeper on loopback until Ctrl-C, and prints what to give to --zookeeper: python -m tools.zookeeper"""

import argparse
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shoal.drills.zookeeper import Ensemble


@contextmanager
def running(size: int = 1) -> Iterator[Ensemble]:
    """Its data goes when it ends."""
    with tempfile.TemporaryDirectory(prefix="shoal-zookeeper-") as folder, Ensemble(Path(folder), size) as ensemble:
        yield ensemble


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, default=1)
    is_stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: is_stopping.set())
    with running(parser.parse_args().servers) as ensemble:
        print(ensemble.hosts, flush=True)
        is_stopping.wait()


if __name__ == "__main__":
    main()
