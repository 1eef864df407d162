"""One contract, for a folder, the drills' own server, moto, and under `make interop` SeaweedFS."""

import io
import random
import uuid
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

import shoal
from shoal.drills.store_server import StoreServer, in_environment
from shoal.recovery.store.location import Location
from tests import stores


@pytest.fixture(scope="module", params=["folder", "own", "moto", pytest.param("seaweedfs", marks=pytest.mark.interop)])
def root(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "folder":
        yield f"file://{folder}"
    elif request.param == "own":
        with StoreServer() as server, in_environment(server.environment):
            yield f"s3://{stores.BUCKET}"
    else:
        with stores.seaweedfs(folder) if request.param == "seaweedfs" else stores.moto():
            yield f"s3://{stores.BUCKET}"


@pytest.fixture
def url(root):
    return f"{root}/{uuid.uuid4().hex}"


@pytest.fixture
def store(url):
    return Location.of(url).store


def test_an_object_is_read_whole_in_ranges_and_as_a_file(store):
    content = random.Random(0).randbytes(20 << 20)  # It is sent in parts.
    store.put("a/b", io.BytesIO(content))
    assert (store.size_bytes("a/b"), store.get("a/b")) == (len(content), content)
    spans = [(0, 1), (5, 100), (len(content) - 3, 10), (len(content) + 5, 1)]
    assert store.get_ranges("a/b", spans) == [content[offset : offset + size] for offset, size in spans]
    with store.open("a/b") as file:
        file.seek(9)
        assert (file.read(4), file.read()) == (content[9:13], content[13:])


def test_an_object_that_is_not_there(store):
    assert (store.size_bytes("none"), store.sizes(), store.sizes("none")) == (None, {}, {})
    for read in (store.get, store.open, lambda key: store.get_ranges(key, [(0, 1)])):
        with pytest.raises(FileNotFoundError):
            read("none")


def test_a_listing_has_one_folder_and_follows_writes_and_deletions(store):
    for key in ("1/a", "1/deep/b", "10/c", "top"):
        store.put(key, b"old")
    store.put("1/a", b"newer")
    assert store.sizes("1") == {"a": 5, "deep/b": 3}
    store.delete(["1/deep/b", "never", "top"])
    assert store.sizes() == {"1/a": 5, "10/c": 3}


def test_of_rivals_for_a_key_one_wins_and_may_repeat_itself(store):
    store.put("made/room", b"")
    with ThreadPoolExecutor(4) as pool:
        has_won = list(pool.map(lambda number: store.put_new("made/key", b"%d" % number), range(4)))
    winner = b"%d" % has_won.index(True)
    assert (sum(has_won), store.get("made/key"), store.put_new("made/key", winner)) == (1, winner, True)


def test_a_home_lives_there_comes_back_from_there_and_fences_its_old_folder(url, cli, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    assert cli("init", "--home", old, "--store", url).returncode == 0
    with shoal.open(old) as db:
        for start in range(0, 3000, 1000):
            db.load("t", pa.table({"uid": range(start, start + 1000)}), bucket_by="uid", colocate_with="g", buckets=2)
            position = db.checkpoint()
        db.sql("DELETE FROM t WHERE uid >= 2500")
    assert not list(old.glob("data/*/*.parquet"))
    assert cli("meta", "restore", url, "--home", new).returncode == 0
    with pytest.raises(shoal.LockedError, match="taken over"):
        shoal.open(old)
    with shoal.open(new) as db:
        db.sql("INSERT INTO t VALUES (-1)")
        counts = (f"SELECT count(DISTINCT uid) FROM t {each}" for each in ("", f"FOR VERSION AS OF {position}"))
        assert [db.sql(each)[0][0].as_py() for each in counts] == [2501, 3000]
    assert cli("meta", "verify", "--home", new, "--format", "json").json["orphans"] == []
