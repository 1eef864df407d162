import errno
import resource
import shutil
import threading
from types import SimpleNamespace

import lmdb
import pytest

from shoal.editlog import failpoints, record
from shoal.editlog.errors import DamageError, DiskError, FormatVersionError, LogGapError, OutcomeUnknownError
from shoal.editlog.group_commit import GroupCommit
from shoal.editlog.lmdb_log import LmdbLog, LogReader, create_log

HOME = b"h" * 16


def payload(position):
    return record.encode(["record", position, "x" * 100])


def fill(folder, count, home=HOME, segment_bytes=1 << 20):
    create_log(folder, home)
    log = LmdbLog(folder, 0, segment_bytes)
    for position in range(1, count + 1):
        log.append([payload(position)])
    return log


def read(folder, after=0):
    return list(LogReader(folder).read(after))


def records(first, last):
    return [(position, payload(position)) for position in range(first, last + 1)]


def fail_at(point, number):
    def handler(name, path):
        if name == point:
            raise OSError(number, "injected")

    return failpoints.intercept(handler)


def test_records_come_back_across_segments_beside_the_writer_and_after_it(tmp_path):
    log = fill(tmp_path, 400, segment_bytes=40_000)
    assert len(LogReader(tmp_path).segments()) > 2
    assert read(tmp_path) == records(1, 400)
    log.close()
    for after in (0, 1, 199, 399, 400):
        assert read(tmp_path, after) == records(after + 1, 400)


def test_trimming_keeps_everything_after_the_position(tmp_path):
    log = fill(tmp_path, 400, segment_bytes=40_000)
    log.trim(300)
    assert read(tmp_path, 300) == records(301, 400)
    with pytest.raises(LogGapError, match="position 1"):
        read(tmp_path)
    log.close()


def test_a_full_disk_leaves_no_hole_and_appends_resume(tmp_path):
    log = fill(tmp_path, 2)
    with fail_at("disk.before_write", errno.ENOSPC), pytest.raises(DiskError):
        log.append([b"lost", b"too"])
    log.append([payload(3)])
    log.close()
    assert read(tmp_path) == records(1, 3)


def test_a_write_cut_short_by_a_full_disk_is_not_an_unknown_outcome(tmp_path, monkeypatch):
    log = fill(tmp_path, 2)
    [segment] = LogReader(tmp_path).segments()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (segment.path.stat().st_size + 5000, limits[1]))
    try:
        with pytest.raises(DiskError, match="full"):
            log.append([bytes(100_000)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read(tmp_path) == records(1, 2)
    log.append([payload(3)])
    log.close()
    assert read(tmp_path) == records(1, 3)


def test_a_roll_that_failed_after_its_rename_is_finished_before_the_next_append(tmp_path):
    log = fill(tmp_path, 2)
    with fail_at("disk.renamed", errno.ENOSPC), pytest.raises(DiskError):
        log.roll()
    log.append([payload(3)])
    log.close()
    assert read(tmp_path) == records(1, 3)


def test_after_a_failed_sync_every_append_is_refused(tmp_path):
    log = fill(tmp_path, 2)
    with fail_at("disk.synced", errno.EIO), pytest.raises(OutcomeUnknownError):
        log.append([payload(3)])
    with pytest.raises(OutcomeUnknownError):
        log.append([payload(3)])
    log.close()
    assert read(tmp_path) == records(1, 3)


def test_a_missing_middle_record_is_named(tmp_path):
    fill(tmp_path, 5).close()
    [segment] = LogReader(tmp_path).segments()
    with lmdb.open(str(segment.path), subdir=False) as handle, handle.begin(write=True) as transaction:
        transaction.delete((3).to_bytes(8, "big"))
    with pytest.raises(DamageError, match="lacks the record at position 3"):
        read(tmp_path)


def test_a_missing_middle_or_last_segment_is_named(tmp_path):
    fill(tmp_path, 400, segment_bytes=40_000).close()
    segments = LogReader(tmp_path).segments()
    segments[-1].path.unlink()
    with pytest.raises(DamageError, match="had reached 400"):
        read(tmp_path)
    segments[1].path.unlink()
    with pytest.raises(DamageError, match=f"position {segments[1].first_position}|had reached"):
        read(tmp_path)


def test_another_homes_segment_is_refused(tmp_path):
    fill(tmp_path / "ours", 3).close()
    fill(tmp_path / "theirs", 9, home=b"o" * 16).close()
    shutil.copytree(tmp_path / "theirs/log", tmp_path / "ours/log", dirs_exist_ok=True)
    with pytest.raises(DamageError, match="another home"):
        read(tmp_path / "ours")


def test_no_damage_to_a_segment_gives_other_records_or_a_signal(tmp_path):
    fill(tmp_path, 60).close()
    [segment] = LogReader(tmp_path).segments()
    whole = segment.path.read_bytes()
    page_starts = range(0, len(whole), 4096)
    damaged = [whole[:size] for size in (0, 100, 4096, 8192, len(whole) // 2, len(whole) - 1)]
    damaged += [whole[:at] + bytes(4096) + whole[at + 4096 :] for at in page_starts]
    flips = [
        *range(160),
        *range(4096, 4256),
        *(at + n for at in page_starts for n in range(20)),
        *range(0, len(whole), 97),
    ]
    damaged += [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in flips]
    refusal_count = 0
    for content in damaged:
        segment.path.write_bytes(content)
        try:
            assert read(tmp_path) == records(1, 60)
        except DamageError as error:
            assert segment.path.name in str(error)
            refusal_count += 1
    assert refusal_count > 100


def test_either_slot_of_the_head_is_enough_but_not_neither(tmp_path):
    fill(tmp_path, 3).close()
    head = tmp_path / "head"
    whole = head.read_bytes()
    for content in (bytes(40) + whole[40:], whole[:4096]):
        head.write_bytes(content)
        assert read(tmp_path) == records(1, 3)
    head.write_bytes(b"")
    with pytest.raises(DamageError, match="head"):
        read(tmp_path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(record, "FORMAT_VERSION", record.FORMAT_VERSION + 1)
        fill(tmp_path, 1).close()
    with pytest.raises(FormatVersionError, match="Upgrade"):
        read(tmp_path)


def test_requests_that_arrive_during_a_flush_share_the_next():
    class Request:
        size_bytes = 1

    sizes, started, release = [], threading.Event(), threading.Event()

    def flush(requests):
        started.set()
        release.wait()
        sizes.append(len(requests))

    group = GroupCommit(flush)
    threads = [threading.Thread(target=group.submit, args=([Request()],)) for _ in range(9)]
    threads[0].start()
    started.wait()
    for thread in threads[1:]:
        thread.start()
    while len(group._queue) < 9:
        release.wait(0.001)
    release.set()
    for thread in threads:
        thread.join()
    assert sizes == [1, 8]
