"""The drills as the command runs them, in a process of their own since they fork. And that they can fail."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

import shoal
from shoal.drills.harness import DrillStage

ROOT = Path(__file__).parents[2]
FEWER_FAULTS = """
from shoal.drills import damage, kills, mishaps, power
damage._MAX_FILE_COUNT, kills._RANDOM_KILL_COUNT, mishaps._SAMPLE_COUNT, power._CUT_COUNTS = 6, 3, 3, (10, 3)
kills._DISK_KILL_COUNT = 1
"""


def drill(*arguments, preamble=""):
    program = f"{preamble}\nfrom shoal.cli.main import main\nmain()"
    command = [sys.executable, "-c", program, "drill", "--seed", "1", "--format", "json", *map(str, arguments)]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.stdout, outcome.stderr
    return outcome.returncode, json.loads(outcome.stdout)


def test_a_seeded_round_of_every_drill_loses_nothing():
    status, report = drill(preamble=FEWER_FAULTS)
    assert [failure for each in report["drills"] for failure in each["failures"]] == []
    assert (status, report["lost"], len(report["drills"])) == (0, 0, 14)
    assert all(each["faults"] >= 2 and each["open_ms"] > 0 for each in report["drills"])


def test_a_failing_store_a_lost_machine_and_an_old_writer_lose_nothing():
    quick = "from shoal.recovery.store import cloud; cloud._FIRST_PAUSE_SECONDS = 0.001"
    fewer = "from shoal.drills import store_faults; store_faults._TIME_OUT_SHARE = 0.01"
    status, report = drill("--store", 1, preamble=f"{quick}\n{fewer}")
    assert [failure for each in report["drills"] for failure in each["failures"]] == []
    assert (status, len(report["drills"])) == (0, 8)


@pytest.mark.long
@pytest.mark.parametrize(
    "sabotage",
    [
        "from shoal.recovery.bucket import head; real = head.Heads.write\n"
        "head.Heads.write = lambda self, new: (self.__init__(self._store, b''), real(self, new))",
        "from shoal.recovery.store import cloud; cloud._MAX_ATTEMPT_COUNT = 1",
    ],
    ids=["fence", "retries"],
)
def test_the_store_drill_fails_when_a_safeguard_is_taken_out(sabotage):
    assert drill("--store", 1, preamble=sabotage)[0] == 1


def test_routine_loads_have_each_message_once_after_faults():
    status, report = drill("--kafka", 13)
    assert (status, report["lost"], report["faults"]) == (0, 0, 13), report


@pytest.mark.long
def test_they_do_not_if_the_offsets_are_committed_apart_from_the_rows():
    apart = (
        "from shoal.storage.write.transaction import WriteTransaction as T; real = T.commit\n"
        "def commit(self, *edits):\n"
        "    later = [each for each in edits if type(each).__name__ == 'AdvanceFeed']\n"
        "    result = real(self, *(each for each in edits if each not in later))\n"
        "    later and self.home.commit_edits(*later)\n"
        "    return result\n"
        "T.commit = commit"
    )
    status, report = drill("--kafka", 30, preamble=apart)
    assert status == 1
    assert "does not agree with the offsets" in str(report)


def test_the_kills_reach_every_failpoint_of_the_write_path(tmp_path):
    sources = [path for name in ("editlog", "catalog", "recovery", "shoal") for path in (ROOT / name).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r'failpoints\.reach\("([\w.]+)"', path.read_text())}
    stage = DrillStage(tmp_path, None, random.Random(1))
    reached = {name for start in (stage.running, stage.first) for name, _ in stage.trace(start)}
    elsewhere = (
        "salvage.set_aside move.copied server.before_reply task.before_commit task.before_commit_node"
        " migration.step_done cooling.sent cooling.committed upkeep.packed bucket.shipped bucket.image_sent"
        " checkpoint.chunks_merged marking.staged routine_load.fetched routine_load.staged routine_load.committed"
    )
    assert named - reached == set(elsewhere.split())  # which have tests and drills of their own


def test_a_users_home_is_drilled_on_a_copy(tmp_path):
    with shoal.open(tmp_path) as db:
        db.load("mine", pa.table({"uid": range(100)}), bucket_by="uid", colocate_with="users")

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and "-lock" not in path.name}

    before = contents()
    status, report = drill("--home", tmp_path, "--only", "damage", "--only", "clock-step", preamble=FEWER_FAULTS)
    assert (status, report["faults"] > 30, contents()) == (0, True, before)


SKIP_SYNCS = """
from shoal.editlog import disk
real_sync = disk.sync
disk.sync = lambda path: None if {condition} else real_sync(path)
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "sabotage"),
    [
        ("power-loss", SKIP_SYNCS.format(condition="path.suffix == '.parquet'")),
        ("power-loss", SKIP_SYNCS.format(condition="path.parent.name == 'data'")),
        ("power-loss", SKIP_SYNCS.format(condition="path.name == 'log'")),
        ("power-loss", SKIP_SYNCS.format(condition="'-0' in path.name and 'images' in path.parts")),
        ("damage", "from shoal.recovery.images import image\nimage.zlib = type('Z', (), {'crc32': lambda *given: 0})"),
        (
            "damaged-cache",
            "from shoal.storage.cache import disk_cache\ndisk_cache.zlib = type('Z', (), {'crc32': lambda *given: 0})",
        ),
        (
            "damaged-index",
            "from shoal.storage.scan import searched_files as files\n"
            "def unchecked(file, parts, what):\n"
            "    return b''.join(open(file.path, 'rb').read()[at : at + size] for at, size, _ in parts)\n"
            "files.read_parts = unchecked",
        ),
        (
            "clock-step",
            "from shoal.catalog import snapshot\nfrom shoal.catalog.apply import loads\n"
            "loads.earlier_receipt = snapshot.earlier_receipt = lambda *given: None",
        ),
    ],
    ids=[
        "file sync",
        "data folder sync",
        "log folder sync",
        "shard sync",
        "image checksum",
        "cache checksum",
        "index checksum",
        "label check",
    ],
)
def test_a_drill_reports_the_loss_when_a_safeguard_is_taken_out(name, sabotage):
    status, report = drill("--only", name, preamble=sabotage)
    assert (status, report["ok"]) == (1, False)
    assert report["lost"] > 0 or name != "power-loss"
    assert f"--seed 1 --only {name}" in report["drills"][0]["failures"][0]


@pytest.mark.parametrize("fault_count", [2, pytest.param(8, marks=pytest.mark.long)])
def test_rival_attempts_load_each_task_once_under_faults(has_zookeeper, fault_count):
    status, report = drill("--tasks", 20 * fault_count)
    assert (status, report["lost"], len(report["drills"])) == (0, 0, fault_count), report


@pytest.mark.long
def test_they_do_not_without_the_key_check(has_zookeeper):
    unchecked = (
        "from shoal.catalog import snapshot\nfrom shoal.catalog.apply import loads\n"
        "loads.task_receipt = snapshot.task_receipt = lambda *_: None"
    )
    sabotage = f"from shoal.drills.servers import Server; Server.__init__.__kwdefaults__['preamble'] = {unchecked!r}"
    status, report = drill("--tasks", 20, preamble=sabotage)
    assert status == 1 and "there twice" in str(report)


@pytest.mark.long
def test_failovers_lose_nothing(has_zookeeper):
    status, report = drill("--cluster", "--failovers", 2)
    assert (status, report["lost"], len(report["drills"])) == (0, 0, 4), report


@pytest.mark.long
def test_a_home_that_is_parted_from_its_log_is_refused_and_salvaged_whole(has_zookeeper):
    status, report = drill("--lost-logs", 3)
    assert (status, report["lost"], len(report["drills"])) == (0, 0, 3), report
