"""What a server's clients may do with lakes."""

import pyarrow as pa
import pyarrow.parquet as pq
import pymysql
import pytest

import shoal
from shoal.drills.servers import Server
from tests.shoal.lake.conftest import Warehouse, properties
from tests.shoal.lake.test_experiments import EXPOSURES, assert_same, events_on
from tests.shoal.lake.test_files import local
from tests.shoal.server.conftest import Client


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    lake = Warehouse(tmp_path_factory.mktemp("served") / "allowed")
    lake.create("exposures", EXPOSURES)
    lake.create("events", events_on(4))
    return lake


@pytest.fixture(scope="module")
def root(lake):
    with Server(lake.folder / "home", "--lake-folder", lake.folder) as server:
        client = Client(server, "main")
        client.sql(lake.definition())
        yield client


def user_with(root, *grants):
    user = root.as_new_user("SELECT_PRIV")
    for each in grants:
        root.sql(f"GRANT {each} TO {user.login[0]}")
    return user


def test_local_paths_lie_under_the_servers_folders(root, lake):
    outside = lake.folder.parent / "outside"
    other = Warehouse(outside)
    pq.write_table(pa.table({"k": [1]}), outside / "a.parquet")
    pq.write_table(pa.table({"k": [2]}), lake.folder / "a.parquet")
    (lake.folder / "links").mkdir()
    (lake.folder / "links" / "a.parquet").symlink_to(outside / "a.parquet")
    lake.catalog.create_table("d.away", pa.schema({"k": pa.int64()}), f"file://{outside}/away")
    assert root.sql(f"SELECT * FROM {local(lake.folder / 'a.parquet')}") == [(2,)]
    paths = [outside / "a.parquet", f"{lake.folder}/../outside/*.parquet", lake.folder / "links", root.server.home]
    (lake.folder / "a" / "b").mkdir(parents=True)
    (lake.folder / "current").symlink_to(lake.folder / "a" / "b")
    paths.append(f"{lake.folder}/current/../../outside/a.parquet")
    statements = [other.definition("o"), "SELECT * FROM c.d.away", "INSERT INTO c.d.away VALUES (1)"]
    for each in [*(f"SELECT * FROM {local(path)}" for path in paths), *statements]:
        with pytest.raises(pymysql.Error, match="--lake-folder"):
            root.sql(each)


@pytest.mark.parametrize(
    ("grant", "sql"),
    [
        ("SELECT_PRIV ON c.d.events", "SELECT count(*) FROM c.d.events"),
        ("SELECT_PRIV ON c.*.*", "SELECT count(*) FROM c.d.events"),
        ("SELECT_PRIV ON c.d.*", "DESCRIBE c.d.events"),
        ("SELECT_PRIV ON c.d.*", "SELECT * FROM c.d.`events$snapshots`"),
        ("SELECT_PRIV(n) ON c.d.events", "SELECT sum(n) FROM c.d.events"),
        ("SELECT_PRIV ON c.d.events", "SWITCH c"),
        ("SELECT_PRIV ON c.d.events", "SHOW TABLES FROM c.d"),
        ("LOAD_PRIV ON c.d.exposures", "INSERT INTO c.d.exposures SELECT 'u', 'b', NULL WHERE false"),
    ],
)
def test_a_catalog_has_grants(root, grant, sql):
    root.sql(sql)
    with pytest.raises(pymysql.Error, match="denied"):
        user_with(root, "ALL ON internal.*.*").sql(sql)
    user_with(root, grant).sql(sql)


def test_a_user_sees_only_what_is_granted(root, lake):
    user = user_with(root, "SELECT_PRIV(n) ON c.d.events")
    assert user.sql("SHOW TABLES FROM c.d") == [("events",)]
    assert [each[1] for each in user_with(root).sql("SHOW CATALOGS")] == ["internal"]
    refused = ["SELECT uid FROM c.d.events", "SELECT n FROM c.d.events WHERE amount > 0", "SHOW CREATE CATALOG c"]
    refused += ["SELECT n FROM c.d.events FOR VERSION AS OF 1", "SELECT 1 FROM c.d.missing", "DROP CATALOG c"]
    for each in [*refused, lake.definition("mine"), f"SELECT * FROM {local(lake.folder)}"]:
        with pytest.raises(pymysql.Error, match="denied"):
            user.sql(each)


def test_an_experiment_needs_the_same_grants(root):
    user = user_with(root, "SELECT_PRIV ON c.d.events")
    with shoal.connect(user.url, user=user.login[0], password=user.login[1]) as db:
        assert_same(db, EXPOSURES, "c.d.events", events_on(4))
        for options in ({"assignments": "c.d.exposures"}, {"assignments": EXPOSURES, "into": "c.d.results"}):
            with pytest.raises(shoal.AccessError):
                db.ab(events="c.d.events", unit="uid", **options)


def test_no_secret_is_logged_or_quoted(root, lake):
    keys = {"s3.endpoint": "http://127.0.0.1:1", "s3.region": "x", "s3.access_key": "hush1", "s3.secret_key": "hush2"}
    root.sql(lake.definition("keyed", **keys))
    call, said = f"S3{properties({'uri': 'nowhere'} | keys)}", []
    mistaken = [f"SELECT * FROM {call}", f"SELECT nothing( FROM {call}", f"CREATE VIEW v AS SELECT * FROM {call}"]
    for each in [*mistaken, lake.definition("keyed", **keys), lake.definition("keyed", **keys)[:-1]]:
        with pytest.raises(pymysql.Error) as caught:
            root.sql(each)
        said.append(caught.value)
    said += map(root.sql, ["SHOW CREATE CATALOG keyed", "SHOW CATALOG keyed", "SHOW FULL PROCESSLIST"])
    assert "hush" not in str(said)
    files = [root.server.log, *(each for each in root.server.home.rglob("*") if each.is_file())]
    assert [each for each in files if b"hush" in each.read_bytes()] == []
