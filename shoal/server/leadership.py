"""The engine that a server has at the moment: the one writer's, or with a replicated log, a leader's or a standby's."""

import gc
import json
import os
import secrets
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import TYPE_CHECKING

from shoal.api.opening import start_engine
from shoal.auth import passwords, users
from shoal.catalog.registers import Register, read_register
from shoal.editlog.errors import NotLeaderError, UnavailableError
from shoal.editlog.logging import get_logger
from shoal.engine import Engine, MemoryLimits
from shoal.lake.storage import Fence
from shoal.recovery.bucket.head import TakenOverError
from shoal.recovery.home import Home
from shoal.recovery.past.history import format_time
from shoal.recovery.paths import HomePaths
from shoal.recovery.replication import read_marker, replicated_reader, session_for, write_marker, write_private
from shoal.server.settings import Settings
from shoal.sql.host import FrontendCard, FrontendRow

if TYPE_CHECKING:
    from shoal.editlog.zookeeper_log import Term

PASSWORD_VARIABLE, PASSWORD_FILE = "SHOAL_ROOT_PASSWORD", "root-password"
_STEP_SECONDS, _REPORT_SECONDS, _COLLECT_SECONDS = 0.2, 2.0, 600.0
_log = get_logger("frontend")


def _give_root_a_password(home: Home) -> None:
    given = os.environ.get(PASSWORD_VARIABLE)
    if root := users.find_user(home.snapshot(), users.ROOT):
        if given:  # once it has been seen, every client can log in with it
            passwords.is_right(given.encode(), root.password_hash)
    elif given and not home.read_only:
        users.create_user(home, users.ROOT, passwords.hash_password(given))
    elif not home.read_only:
        password, path = secrets.token_urlsafe(18), home.paths.root / PASSWORD_FILE
        write_private(path, password + "\n")
        _log.warning("made a password for root", file=str(path))
        # It is too long to be guessed, however fast its hash.
        users.create_user(home, users.ROOT, passwords.hash_password(password, passwords.NATIVE_LOGIN))


class Frontend:
    def __init__(self, settings: Settings, mysql_port: int, http_port: int) -> None:
        self._settings = settings
        self.paths = HomePaths(settings.home)
        self.url = settings.url(http_port)
        self._changed = threading.Condition()
        self._woken = threading.Event()
        self._is_stopping = False
        self._engine: Engine | None = None
        self._term: Term | None = None
        self._leases: Counter[Engine] = Counter()
        self._closers: list[threading.Thread] = []
        self._name = uuid.uuid4().hex[:12]
        self._reported_at, self._collected_at = 0.0, time.monotonic()
        self._superseded = ""  # why this frontend can never work again
        self._mysql_port, self._http_port, self._host = mysql_port, http_port, settings.public_host
        self.flight_port = -1  # This is set once that port is open.
        self._started_ms = time.time_ns() // 10**6
        self._version = version("shoal")
        self._cluster = self._reader = None
        if settings.scheduler:
            from shoal.backends.dask_cluster import Cluster

            self._cluster = Cluster(settings.scheduler, self.paths.root)
        if marker := read_marker(self.paths):
            moved = marker._replace(hosts=settings.zookeeper or marker.hosts)
            session_for(self.paths, moved.hosts, settings.session_seconds)
            self._reader = replicated_reader(self.paths, moved)
            if self._reader.head() and moved != marker:  # It has our log, so it is the same ensemble.
                write_marker(self.paths, moved)
        self._step()
        self._thread = threading.Thread(target=self._loop, name="shoal-frontend", daemon=True)
        self._thread.start()

    @property
    def is_replicated(self) -> bool:
        return self._reader is not None

    @contextmanager
    def engine(self) -> Iterator[Engine]:
        """Lends the engine, whose snapshots have every commit that any frontend acknowledged before this call."""
        deadline = time.monotonic() + self._settings.session_seconds
        while True:
            if self._superseded:
                raise UnavailableError(self._superseded)
            with self._changed:
                if not self._changed.wait_for(lambda: self._engine, deadline - time.monotonic()) or not self._engine:
                    raise UnavailableError("The frontend is opening its catalog. Try again shortly.")
                engine, term = self._engine, self._term
                self._leases[engine] += 1
            try:
                if not engine.home.is_in_doubt and (term is None or term.is_current()):
                    yield engine
                    return
                self._retire(engine)
            finally:
                with self._changed:
                    self._leases -= Counter([engine])
                    self._changed.notify_all()

    def leader_url(self) -> str:
        """The address of the leader, which must be another frontend than this one."""
        assert self._reader is not None
        url = (self._reader.zookeeper.read(f"{self._reader.folder}/leader", is_current=True) or b"").decode()
        if not url.startswith("http") or url == self.url:
            raise NotLeaderError("The frontends are electing a leader. Nothing was committed; try again shortly.")
        return url

    def rows(self) -> list[FrontendRow]:
        """The rows of SHOW FRONTENDS, with this frontend first."""
        own = self._own_card()
        cards, leader_url = [own], self.url
        if self._reader is not None:
            zookeeper = self._reader.zookeeper
            folder = f"{self._reader.folder}/frontends"
            others = [f"{folder}/{each}" for each in zookeeper.children(folder) if each != self._name]
            cards += [json.loads(found[0]) for found in zookeeper.get_many(others) if found and found[0]]
            leader_url = (zookeeper.read(f"{self._reader.folder}/leader", is_current=True) or b"").decode()
        return [
            {
                **card,
                "Role": "FOLLOWER",
                "Join": "true",
                "Alive": "true",
                "IsHelper": "false",
                "ErrMsg": "",
                "CurrentConnected": "Yes" if card is own else "No",
                "IsMaster": "true" if card["url"] == leader_url else "false",
            }
            for card in cards
        ]

    def close(self) -> None:
        self._is_stopping = True
        self._woken.set()
        self._thread.join()
        if self._engine is not None:
            self._retire(self._engine)
        for closer in self._closers:
            closer.join()
        if self._cluster is not None:
            self._cluster.close()

    def _own_card(self) -> FrontendCard:
        engine = self._engine  # Another thread may retire it, so it is read once.
        return {
            "Name": f"fe_{self._name}",
            "Host": self._host,
            "HttpPort": self._http_port,
            "QueryPort": self._mysql_port,
            "ArrowFlightSqlPort": self.flight_port,
            "LastStartTime": format_time(self._started_ms),
            "Version": self._version,
            "url": self.url,
            "ReplayedJournalId": engine.home.snapshot().position if engine else None,
            "LastHeartbeat": format_time(time.time_ns() // 10**6),
        }

    def _open(self, term: "Term | None", *, read_only: bool = False) -> None:
        home = Home(self.paths.root, read_only=read_only, term=term)
        try:
            if self._settings.zookeeper and self._reader is None:
                session_for(self.paths, self._settings.zookeeper, self._settings.session_seconds)
                home.lock_in(self._settings.zookeeper)
            _give_root_a_password(home)
        except BaseException:
            home.close()
            raise
        memory = MemoryLimits(self._settings.memory_bytes, self._settings.query_memory_bytes)
        fence = Fence(self._settings.lake_folders, self.paths.root.resolve())
        engine = start_engine(home, scheduler=self._cluster, memory=memory, is_standby=read_only, fence=fence)
        if self._engine is not None:
            self._retire(self._engine)
        with self._changed:
            self._engine, self._term = engine, term
            self._changed.notify_all()
        _log.info("standby" if read_only else "leader", replayed=home.recovered.tail.record_count)

    def _retire(self, engine: Engine) -> None:
        def close() -> None:
            with self._changed:  # a lock on the folder cannot wait for slow readers, as the next writer needs it
                self._changed.wait_for(lambda: not self._leases[engine], None if self._reader else 1)
            engine.close()
            self._woken.set()

        with self._changed:
            if self._engine is engine:
                self._engine = self._term = None
                self._closers = [*filter(threading.Thread.is_alive, self._closers), threading.Thread(target=close)]
                self._closers[-1].start()
        self._woken.set()

    def _lead(self, term: "Term") -> None:
        try:
            self._open(term)
        except TakenOverError as error:  # Its answers would be out of date for ever.
            self._superseded = str(error)
            if self._engine is not None:
                self._retire(self._engine)
            raise

    def _collect_snapshots(self, home: Home) -> None:
        """A finished query's plan has cycles, which keep its snapshot. An idle server would never collect them."""
        period = _REPORT_SECONDS if read_register(home.snapshot(), Register.ERASURE) else _COLLECT_SECONDS
        if time.monotonic() - self._collected_at > period:
            gc.collect()
            self._collected_at = time.monotonic()

    def _wake(self, event: object) -> None:
        self._woken.set()

    def _step(self) -> None:
        if self._superseded:
            return
        engine, term = self._engine, self._term
        if engine is not None and (engine.home.is_in_doubt or (term is not None and not term.holds_office())):
            self._retire(engine)
        if self._reader is None:
            if self._engine is None and not any(each.is_alive() for each in self._closers):
                self._open(None)
            return
        from shoal.editlog.zookeeper_log import Term

        if self._term is None and (term := Term.begin(self._reader, self.url, self._wake)):
            self._lead(term)
        elif self._engine is None:
            self._open(None, read_only=True)
        else:
            self._collect_snapshots(self._engine.home)
        if time.monotonic() - self._reported_at > _REPORT_SECONDS:
            self._reader.zookeeper.publish(
                f"{self._reader.folder}/frontends/{self._name}", json.dumps(self._own_card()).encode()
            )
            self._reported_at = time.monotonic()

    def _loop(self) -> None:
        complaint = ""
        while True:
            self._woken.wait(_STEP_SECONDS)
            self._woken.clear()
            if self._is_stopping:
                return
            try:
                self._step()
                complaint = ""
            except Exception as error:
                if str(error) != complaint:
                    complaint = str(error)
                    _log.warning("cannot take up a role yet", error=complaint)
