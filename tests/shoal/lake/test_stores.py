"""Lake tables in object stores: moto, and under `make interop` SeaweedFS, which checks keys."""

import os
import uuid

import pyarrow as pa
import pytest
from deltalake import write_deltalake

import shoal
from tests import stores
from tests.shoal.lake.conftest import Warehouse, paths_of, properties

ROWS = pa.table({"k": [1, 2, 3], "part": ["a b", "c=d", None]})


@pytest.fixture(scope="module", params=["moto", pytest.param("seaweedfs", marks=pytest.mark.interop)])
def store(request, tmp_path_factory):
    with stores.moto() if request.param == "moto" else stores.seaweedfs(tmp_path_factory.mktemp("weed")):
        yield request.param


@pytest.fixture
def keys(store):
    names = {"endpoint": "ENDPOINT_URL", "region": "REGION", "access_key": "ACCESS_KEY_ID"}
    names |= {"secret_key": "SECRET_ACCESS_KEY"}
    return {f"s3.{name}": os.environ[f"AWS_{variable}"] for name, variable in names.items()}


@pytest.fixture
def folder():
    return f"s3://{stores.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def lake(db, keys, folder, tmp_path):
    warehouse = Warehouse(tmp_path / "warehouse", folder, **{name: keys[name] for name in ("s3.endpoint", "s3.region")})
    db.sql(warehouse.definition(**keys))
    return warehouse


def test_iceberg_is_read_written_and_cached(db, lake, rows, opened):
    table = lake.create("t", ROWS)
    lake.delete_positions(table, paths_of(table)[0], [0])
    db.sql("INSERT INTO c.d.t SELECT k + 10, part FROM c.d.t")
    assert sorted(table.refresh().scan().to_arrow()["k"].to_pylist()) == [2, 3, 12, 13]
    for _ in range(3):
        opened.clear()
        assert rows("SELECT sum(k), count(part) FROM c.d.t") == [(30, 2)]
    assert not opened


def test_a_missing_file_is_named(db, lake):
    table = lake.create("t", ROWS)
    table.io.delete(path := paths_of(table)[0])
    with pytest.raises(shoal.NotFoundError, match=path):
        db.sql("SELECT * FROM c.d.t")


def test_delta_and_plain_files(db, keys, folder, rows):
    write_deltalake(f"{folder}/d/t", ROWS, partition_by="part", storage_options={"aws_allow_http": "true"})
    db.sql(f"CREATE CATALOG f PROPERTIES {properties({'type': 'filesystem', 'warehouse': folder} | keys)}")
    for source in ("f.d.t", f"S3{properties({'uri': f'{folder}/d/t'} | keys)}"):
        assert rows(f"SELECT k, part FROM {source} ORDER BY k") == [(1, "a b"), (2, "c=d"), (3, None)]
    stores.boto3.client("s3").put_object(Bucket=stores.BUCKET, Key="plain/day=1/a.csv", Body=b"k;v\n1;x\n")
    url = f"{keys['s3.endpoint']}/{stores.BUCKET}/plain/*/*.csv"
    assert rows(f"SELECT * FROM S3{properties({'uri': url} | keys)}") == [(1, "x", 1)]


def test_each_plain_file_is_loaded_once(db, store, folder, rows):
    names = ["day=1/a.csv", "day=2/a.csv", "day=3/a.csv", "day=3/_b.csv", "archive/day=4/a.csv"]
    for at, name in enumerate(names):
        key = f"{folder.rpartition('/')[2]}/{name}"
        stores.boto3.client("s3").put_object(Bucket=stores.BUCKET, Key=key, Body=f"k\n{at}\n".encode())
    second = f"{folder}/day=2/a.csv"
    for source in (f"{folder}/day=1", [second, second.replace("s3", "s3a", 1)], f"{folder}/*", f"{folder}/*/*.csv"):
        assert db.load("own", source).rows == 1
    assert rows("SELECT k, day FROM own ORDER BY k") == [(0, 1), (1, 2), (2, 3), (3, 3)]


@pytest.mark.interop
def test_a_refused_key_is_named_and_not_shown(db, lake, store, keys):
    lake.create("t", ROWS)
    for _ in range(3):
        db.sql("SELECT * FROM c.d.t")
    wrong = {"s3.secret_key": "mistaken"} if store == "seaweedfs" else {"s3.endpoint": "http://127.0.0.1:1"}
    db.sql(lake.definition("other", **keys | wrong))
    with pytest.raises(shoal.InputError, match=r"other\.d\.t.*127\.0\.0\.1") as caught:
        db.sql("SELECT * FROM other.d.t")
    assert (keys | wrong)["s3.secret_key"] not in str(caught.value)
