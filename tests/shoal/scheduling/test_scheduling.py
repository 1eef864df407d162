import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal.auth.users import find_user
from shoal.backends.circuit_breaker import Breaker
from shoal.backends.placement import rebalance
from shoal.scheduling import admission
from shoal.scheduling.compute_groups import ComputeGroup
from shoal.scheduling.cpu_gate import Gate
from shoal.scheduling.job import Job, ResourceRequest
from shoal.scheduling.memory_guard import MemoryGuard
from shoal.scheduling.priority_queues import Queues
from shoal.sql.session import Session

ENDLESS = "SELECT sum(number) FROM numbers('number' = '1000000000000')"


def test_the_highest_goes_first_but_none_waits_for_ever():
    queues, started = Queues(1, 100), []
    for item in ("4a", "3a", "4b", "1a", "2a", "1b"):
        queues.offer(item, int(item[0]) - 1, 0)
    while item := queues.take(0):
        assert queues.take(0) is None
        queues.finish(int(item[0]) - 1, 0)
        started.append(item)
    assert started == ["1a", "1b", "2a", "3a", "4a", "4b"]
    served = Counter()
    for second in range(60):
        for level in [level for level in range(4) if not queues.waiting[level]]:
            queues.offer(level, level, second)
        queues.finish(level := queues.take(second), 1)
        served[level] += 1
    assert served[0] >= 30 and min(served[level] for level in range(4)) >= 5


def test_a_flood_is_slowed_then_refused_and_leaves_room_for_p1():
    queues, delays = Queues(8, 10), []
    with pytest.raises(shoal.BusyError, match="P4 queue is full") as refusal:
        for item in range(1, 100):
            delays.append(queues.delay_seconds(3))
            queues.offer(item, 3, 0)
            queues.take(0)
    assert (queues.running[3], len(queues.waiting[3])) == (7, 10) and refusal.value.retry_seconds > 0
    assert not any(delays[:13]) and 0 < delays[13] < delays[16]
    queues.offer("urgent", 0, 0)
    assert queues.take(0) == "urgent"


def test_a_users_rate(monkeypatch):
    now, gatekeeper = [0.0], admission.Admission()
    monkeypatch.setattr(admission.time, "monotonic", lambda: now[0])

    def is_let_in(user):
        try:
            with gatekeeper.admitting(
                Job(1, resources=ResourceRequest(user=user, max_per_second=2)), "g", ComputeGroup()
            ):
                return True
        except shoal.BusyError as error:
            now[0] += error.retry_seconds
            return False

    assert list(map(is_let_in, "aabaaa")) == [True, True, True, False, True, False] and now == [1.0]


def test_an_urgent_fragment_overtakes_those_that_wait(monkeypatch):
    monkeypatch.setattr("shoal.scheduling.cpu_gate._PATIENCE_SECONDS", 1000)
    gate, order = Gate(1), []

    def run(level):
        with gate.turn(level, lambda: None):
            order.append(level)

    with ThreadPoolExecutor(4) as pool, gate.turn(3, lambda: None):
        for count, level in enumerate((3, 2, 3, 1), 1):
            pool.submit(run, level)
            while sum(map(len, gate._waiting)) < count:
                time.sleep(0.001)
        run(0)
    assert order == [0, 1, 2, 3, 3]


def test_a_breaker_rests_longer_each_time_and_closes_on_success():
    breaker = Breaker()
    states = [
        (breaker.note_failure("x", now), breaker.is_open(now + 9), breaker.is_open(now + 11))[1:] for now in range(4)
    ]
    assert states == [(False, False), (False, False), (True, False), (True, True)]
    breaker.note_success()
    assert not breaker.is_open(4)


@given(st.integers(1, 70), st.sets(st.integers(1, 30), min_size=2), st.integers(1, 30), st.integers(1, 10**9))
def test_placement_is_even_and_moves_only_the_share_of_who_comes_or_goes(buckets, backends, changed, owner):
    before = rebalance(np.zeros(buckets, np.int64), np.array(sorted(backends)), owner)
    after = rebalance(before, ids := np.array(sorted(backends ^ {changed})), owner)
    counts = (after[:, None] == ids).sum(axis=0)
    assert counts.sum() == buckets and np.ptp(counts) <= 1 and (rebalance(after, ids, owner) == after).all()
    assert ((before != after) == ((before == changed) | (after == changed))).all()


def test_an_embedded_compute_group_has_its_own_quota(db):
    db.sql(
        "CREATE COMPUTE GROUP etl PROPERTIES ('max_concurrency' = '1', 'max_queue_size' = '1'); CREATE TABLE t (k INT)"
    )
    sessions = [db.session() for _ in range(2)]
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        running = []
        for session, load in zip(sessions, ((1, [0] * 4), (1, [0, 0, 1, 0])), strict=True):
            stack.callback(session.cancel)
            running.append(pool.submit(session.sql, f"SET compute_group = 'etl'; {ENDLESS}"))
            while db._engine.admission.load("etl") != load:
                threading.Event().wait(0.01)
        with pytest.raises(shoal.BusyError, match="Try again in"):
            db.sql("SELECT * FROM t", compute_group="etl")
        with pytest.raises(shoal.CancelledError, match="time limit"):
            db.sql("SELECT * FROM t", compute_group="etl", priority="P1", timeout=0.1)
        assert len(db.sql("SELECT * FROM t")) == 0 and "etl" in str(db.sql("SHOW COMPUTE GROUPS"))
    assert [type(each.exception()) for each in running] == [shoal.CancelledError] * 2
    assert db._engine.admission.load("etl") == (0, [0] * 4)
    with pytest.raises(shoal.NotFoundError, match="no compute group"):
        db.sql("SELECT * FROM t", compute_group="absent")


def test_near_the_memory_limit_jobs_wait_and_nearer_the_largest_is_ended():
    gatekeeper, used, releases = admission.Admission(), [0], []
    guard = MemoryGuard(gatekeeper, 100, lambda: used[0], lambda: releases.append(used[0]))
    guard.close()  # the test looks in its place
    small, large = Job(1), Job(1)
    late = Job(1, resources=ResourceRequest(timeout_seconds=0.1))
    with (
        gatekeeper.admitting(large, "g", ComputeGroup()),
        gatekeeper.admitting(small, "g", ComputeGroup()),
        large.metering(lambda: 1 << 30),
    ):
        used[0] = 70
        guard.look()
        with pytest.raises(shoal.CancelledError), late.running(), gatekeeper.admitting(late, "g", ComputeGroup()):
            pass
        assert releases == [70] and not large.is_cancelled
        used[0] = 85
        guard.look()
        guard.look()
        with pytest.raises(shoal.CancelledError, match="near its memory limit"):
            large.check()
        used[0] = 50
        guard.look()
        with gatekeeper.admitting(Job(1), "g", ComputeGroup()):
            assert not small.is_cancelled


def test_p1_is_granted_and_not_taken(db):
    db.sql("CREATE USER ann IDENTIFIED WITH mysql_native_password BY 'x'")

    def priority_of_ann():
        session = Session(db._engine, user=find_user(db.catalog.snapshot(), "ann"))
        session.sql("SET priority = 'P1'")
        return session.context().job.resources.priority + 1

    assert priority_of_ann() == 2
    db.sql("SET PROPERTY FOR ann 'priority' = 'P1'")
    assert priority_of_ann() == 1


def test_a_stalled_job_comes_back_past_a_full_queue_but_keeps_no_memory_from_others():
    gatekeeper, group, stalled = admission.Admission(), ComputeGroup(max_concurrency=1, max_queue_size=0), Job(1)
    with ThreadPoolExecutor() as pool, gatekeeper.admitting(stalled, "g", group):
        stalled.stall()
        with gatekeeper.admitting(Job(1), "g", group):
            resuming = pool.submit(stalled.resume)
            while not resuming.done() and gatekeeper.load("g")[1] == [0] * 4:
                time.sleep(0.001)
        resuming.result()
        stalled.stall()
        stalled.stalled_at -= 60
        gatekeeper.is_short_of_memory, late = True, Job(1, resources=ResourceRequest(timeout_seconds=0.3))
        with pytest.raises(shoal.CancelledError), late.running(), gatekeeper.admitting(late, "g", group):
            pass
        assert stalled.is_cancelled
