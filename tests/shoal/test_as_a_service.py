"""Where services run: in containers, under accounts without rights, and on disks that fill."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

import shoal
from shoal.capacity import machine
from shoal.recovery.paths import HomePaths


@pytest.fixture(scope="session")
def contained():
    """The start of a command that has process id 1, and mounts of its own."""
    command = ["unshare", "--map-root-user", "--mount", "--pid", "--fork", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("This machine allows no namespaces.")
    return command


WRITER = """
import shoal, sys
with shoal.open_catalog(sys.argv[1]) as catalog:
    for line in sys.stdin:
        catalog.create_database(line.strip())
        print(flush=True)
"""
READER = "import shoal, sys; print(*shoal.open_catalog(sys.argv[1], read_only=True).snapshot().databases())"


def test_a_writer_and_a_reader_may_both_be_process_1(contained, tmp_path):
    command = [*contained, sys.executable, "-c"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, WRITER, tmp_path], **pipes) as writer:
        print("shop", file=writer.stdin, flush=True)
        writer.stdout.readline()
        assert subprocess.check_output([*command, READER, tmp_path], text=True) == "shop\n"


FULL_DISK = """
import os, sys, numpy, pyarrow, pytest, shoal
def rows(count): return pyarrow.table({"k": numpy.random.default_rng(count).random(count)})
with shoal.open(sys.argv[1] + "/home") as db:
    db.load("large", rows(600_000))
    with pytest.raises(shoal.DiskError):
        db.load("larger", rows(2_000_000))
with open(sys.argv[1] + "/filler", "wb", 0) as filler, pytest.raises(OSError):
    while True:
        filler.write(bytes(4096))
with shoal.open(sys.argv[1] + "/home") as db:
    with pytest.raises(shoal.DiskError, match="is full"):
        db.load("small", rows(1))
    db.sql("DROP TABLE large FORCE")
with shoal.open(sys.argv[1] + "/home") as db:
    db.load("small", rows(100_000))
    print(*db.tables())
"""


def test_a_full_disk_is_named_and_a_drop_frees_it(contained, tmp_path):
    script = 'mount -t tmpfs -o size=12m none "$2" && exec "$0" -c "$1" "$2"'
    command = [*contained, "sh", "-c", script, sys.executable, FULL_DISK, tmp_path]
    assert subprocess.check_output(command, text=True) == "main.small\n"


def test_kernels_run_where_neither_the_package_nor_a_home_folder_can_be_written(tmp_path, write):
    write("site/loops.py", "from shoal.native.kernel import kernel\n@kernel()\ndef twice(n): return 2 * n")
    nowhere = write("site/__pycache__", "")  # a file, since root may write in any folder
    environment = os.environ | {"HOME": str(nowhere), "XDG_CACHE_HOME": str(nowhere), "TMPDIR": str(tmp_path)}
    environment.pop("NUMBA_CACHE_DIR", None)
    command = [sys.executable, "-c", "import loops; print(loops.twice(21))"]
    assert subprocess.check_output(command, cwd=nowhere.parent, env=environment, text=True) == "42\n"
    assert list(tmp_path.glob("shoal-kernels-*/*/*.nbi"))


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/pod/box\n", "pod/memory.max"), ("4:cpu:/\n3:memory:/docker/1\n", "memory/memory.limit_in_bytes")],
)
def test_the_memory_limit_is_the_containers(tmp_path, write, monkeypatch, membership, file):
    monkeypatch.setattr(machine, "MEMBERSHIP", write("cgroup", membership))
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    write("memory.max", "max\n")
    assert machine.memory_limit_bytes() > 1 << 29
    write(file, f"{1 << 29}\n")
    assert machine.memory_limit_bytes() == 1 << 29


def readable_by(root, may_enter, may_read):
    """The files below a folder that an account with these permission bits can read."""
    if not root.stat().st_mode & (may_enter if root.is_dir() else may_read):
        return []
    return (
        [file for each in root.iterdir() for file in readable_by(each, may_enter, may_read)]
        if root.is_dir()
        else [root]
    )


@pytest.mark.parametrize("folder", ["new", "empty", "with other files", "for a group", "in a group's folder"])
def test_a_new_home_and_its_backup_are_private(tmp_path, cli, folder):
    home, backup, before = tmp_path / "home", tmp_path / "backup", os.umask(0o022)
    try:
        if folder == "in a group's folder":
            tmp_path.chmod(0o2775)
        elif folder != "new":
            home.mkdir()
            home.chmod(0o2775 if folder == "for a group" else 0o755)
        if folder == "with other files":
            (home / "notes").touch(0o600)
        with shoal.open(home) as db:
            db.load("t", pa.table({"k": [1]}))
            db.sql("CREATE USER ann IDENTIFIED BY 'secret'")
        assert cli("meta", "backup", backup, "--home", home).returncode == 0
    finally:
        os.umask(before)
    for root in (home, backup):
        assert set(readable_by(root, stat.S_IXOTH, stat.S_IROTH)) <= {HomePaths(root).reserve}
    shared = {each.suffix for each in readable_by(home, stat.S_IXGRP, stat.S_IRGRP)}
    assert (".parquet" in shared) == ("group" in folder)


@pytest.mark.parametrize("at", [0, 1])
def test_a_home_with_a_damaged_image_has_a_whole_backup(tmp_path, cli, at):
    home, backup = HomePaths(tmp_path / "home"), tmp_path / "backup"
    with shoal.open(home.root) as db:
        for number in range(2):
            db.load("t", pa.table({"k": [number]}))
            db.checkpoint()
    Path(home.images.location(home.images.list()[at], "manifest")).write_bytes(b"damaged")
    assert cli("meta", "backup", backup, "--home", home.root).returncode == 0
    assert cli("meta", "verify", "--home", backup).returncode == 0
    with shoal.open(backup) as db:
        assert sorted(db.read("t")["k"].to_pylist()) == [0, 1]


def test_status_names_a_writer_only_while_it_lives(tmp_path, cli):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], **pipes) as writer:
        print("shop", file=writer.stdin, flush=True)
        writer.stdout.readline()
        assert str(writer.pid) in cli("meta", "status", "--home", tmp_path, "--format", "json").json["writer"]
        writer.kill()
    assert cli("meta", "status", "--home", tmp_path, "--format", "json").json["writer"] is None
