"""Real processes: killed while loading, reading beside a writer, and refused as a second writer."""

import random
import signal
import subprocess
import sys
import time
from collections import Counter

import pyarrow as pa
import pytest

import shoal
from shoal.recovery.files import orphan_files

LOADER = """
import sys
import pyarrow as pa
import shoal

with shoal.open(sys.argv[1], checkpoints=shoal.CheckpointPolicy(log_bytes=3000)) as db:
    for n in range(int(sys.argv[2]), 10**9):
        rows = pa.table({"uid": range(n * 7, n * 7 + 20), "load": [n] * 20, "part": [n % 3, n % 5] * 10})
        db.load("t", rows, label=f"load-{n}", bucket_by="uid", buckets=3, colocate_with="users", partition_by="part")
        print(n, flush=True)
"""


def start_loader(home, first):
    return subprocess.Popen([sys.executable, "-c", LOADER, home, str(first)], stdout=subprocess.PIPE, text=True)


def loads_in(db):
    counts = Counter(db.read("t")["load"].to_pylist())
    assert set(counts.values()) == {20}, "a load is there in part, or twice"
    assert sorted(counts) == list(range(len(counts)))
    return len(counts)


def test_sigkill_at_random_moments_loses_and_doubles_nothing(tmp_path):
    rng, acknowledged = random.Random(0), -1
    for _ in range(6):
        with start_loader(tmp_path, max(acknowledged - 2, 0)) as loader:  # repeats some, as a client in doubt would
            try:
                lines = [loader.stdout.readline() for _ in range(4)]
                time.sleep(rng.uniform(0, 0.25))
            finally:
                loader.kill()
            acknowledged = int([*lines, *loader.stdout][-1])
        assert loader.returncode == -signal.SIGKILL
        with shoal.open(tmp_path) as db:
            assert loads_in(db) - 1 in (acknowledged, acknowledged + 1)
            assert not orphan_files(db.catalog.paths, db.catalog.snapshot())


def test_a_reader_follows_another_process_and_a_second_writer_is_told_who_it_is(tmp_path):
    with start_loader(tmp_path, 0) as loader:
        try:
            loader.stdout.readline()
            with pytest.raises(shoal.LockedError, match=f"process {loader.pid} "):
                shoal.open(tmp_path)
            with shoal.open(tmp_path, read_only=True) as db:
                for line in loader.stdout:
                    if int(line) % 10 == 0:
                        assert loads_in(db) > int(line)
                        with shoal.open(tmp_path, read_only=True) as newcomer:
                            assert loads_in(newcomer) > int(line)
                    if int(line) == 200:
                        break
                assert int(line) == 200
                with pytest.raises(shoal.InputError, match="read-only"):
                    db.load("t", pa.table({"uid": [1]}))
        finally:
            loader.kill()


def test_the_catalog_alone_imports_no_engine(tmp_path):
    program = (
        "import sys, shoal\n"
        "with shoal.open_catalog(sys.argv[1]) as catalog: catalog.create_table('t', {'k': 'int'})\n"
        "print(sorted({'duckdb', 'numba', 'pyarrow'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "[]\n"


FORKER = """
import os, sys
import pyarrow as pa
import shoal

db = shoal.open(sys.argv[1])
db.load("t", pa.table({"uid": [1]}))
if not os.fork():
    try:
        db.load("t", pa.table({"uid": [2]}))
    except shoal.InputError as error:
        print(error)
    sys.exit()
os.wait()
db.load("t", pa.table({"uid": [3]}))
"""


def test_a_forked_child_cannot_write_and_a_home_left_open_closes_at_exit(tmp_path):
    assert "spawn" in subprocess.check_output([sys.executable, "-c", FORKER, tmp_path], text=True)
    assert not (tmp_path / "meta/writer").exists()
    with shoal.open(tmp_path) as db:
        assert db.read("t")["uid"].to_pylist() == [1, 3]
