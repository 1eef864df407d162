"""Lake tables that Spark has written, with Iceberg, Delta, Hudi and Hive. Every answer must be Spark's own."""

import json
import re
from datetime import date, datetime
from decimal import Decimal

import pytest

import shoal
from shoal.lake.lakes import Lakes
from tests.interop.conftest import ZONE
from tests.shoal.lake.conftest import properties

pytestmark = pytest.mark.interop

FLAT = {
    "id": "id",
    "n": "int(id % 100)",
    "is_even": "id % 2 = 0",
    "price": "CAST(id * 0.01 AS DECIMAL(9, 2))",
    "ratio": "float(id / 4)",
    "name": "CASE id % 7 WHEN 0 THEN NULL ELSE concat('né ', id) END",
    "ts": "timestampadd(MINUTE, id, TIMESTAMP '2024-01-01 00:00:00.123456')",
    "day": "DATE '2024-01-01' + int(id / 3000)",
    "kind": "array('plain', 'a/b=c', 'né 100%: +x', NULL)[int(id % 4)]",
}
NESTED = {
    "tags": "if(id % 5 = 0, NULL, array(int(id), NULL))",
    "attributes": "map('k', array(TIMESTAMP '2024-06-01 12:00:00'))",
    "point": "if(id % 6 = 0, NULL, named_struct('x', int(id), 'y', string(id), 'at', TIMESTAMP '2024-06-01 12:00:00'))",
} | FLAT
# Hudi's writer fails on a NULL within a list and on a list within a map. Nested times have a refusal of their own.
PLAINLY_NESTED = NESTED | {
    "tags": "if(id % 5 = 0, NULL, array(int(id), 1))",
    "attributes": "map('k', id)",
    "point": "if(id % 6 = 0, NULL, named_struct('x', int(id), 'y', string(id)))",
}
FILTERS = (
    "id = 4321",
    "id BETWEEN 10 AND 20",
    "price > 59.5",
    "name >= 'né 99'",
    "ts >= '2024-01-03 07:30:00' AND ts < '2024-01-03 08:30:00'",
    "ts >= '2024-01-05 03:59:00.123456'",
    "day = '2024-01-02' AND n = 1",
    "kind = 'a/b=c' AND n < 4",
    "kind = 'né 100%: +x' AND n < 4",
    "kind IS NULL AND n < 4",
)
MERGE_ON_READ = {f"write.{each}.mode": "merge-on-read" for each in ("delete", "update", "merge")}


def rows(start, stop, columns=NESTED, **changed):
    listed = ", ".join(f"{value} AS {name}" for name, value in (columns | changed).items() if value)
    return f"SELECT {listed} FROM range({start}, {stop}, 1, 1)"


def changes(table, columns=NESTED):
    return f"""
        DELETE FROM {table} WHERE id % 10 = 3;
        UPDATE {table} SET name = 'changed', price = price + 50 WHERE id % 9 = 1;
        MERGE INTO {table} t USING ({rows(5900, 6100, columns, n="1")}) s ON t.id = s.id
            WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *
    """


def as_json(value):
    """A value of Shoal's, as Spark's JSON has it."""
    match value:
        case datetime():
            return value.isoformat(" ", "microseconds")
        case date():
            return value.isoformat()
        case dict():
            return {name: as_json(each) for name, each in value.items()}
        case [{"key": _}, *_]:
            return {each["key"]: as_json(each["value"]) for each in value}
        case [(_, _), *_] if isinstance(value[0], tuple):
            return as_json(dict(value))
        case list():
            return list(map(as_json, value))
    return value


def by_id(found):
    return sorted(found, key=lambda row: (row["id"], row.get("price")))


class Spark:
    def __init__(self, process, log, folder):
        self._process, self._log, self.folder = process, log, folder
        self.metastore, self.rest = self._reply()

    def _reply(self):
        line = next((each for each in self._process.stdout if each.startswith("= ")), None)
        assert line, f"See {self._log}, which ends: {self._log.read_text()[-3000:]}"
        return line[2:].rstrip("\n").split("\t")

    def sql(self, script, session="spark"):
        """Returns the rows of the last statement."""
        for statement in script.split(";"):
            print(session, " ".join(statement.split()), sep="\t", file=self._process.stdin, flush=True)
            outcome, answer = self._reply()
            assert outcome == "rows", f"{statement}: {answer[:2000]} See {self._log}."
        return json.loads(answer, parse_float=Decimal)

    def hudi(self, script):
        return self.sql(script, "hudi")


@pytest.fixture(scope="module")
def spark(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    # Hudi's timeline server would listen on every interface, and its sync would look for a metastore of its own.
    hudi = {"embed.timeline.server": "false", "datasource.meta.sync.enable": "false", "write.markers.type": "DIRECT"}
    hudi |= {"datasource.hive_sync.enable": "false", "compact.inline": "false", "compact.inline.max.delta.commits": "1"}
    (folder / "hudi-defaults.conf").write_text("".join(f"hoodie.{name}={value}\n" for name, value in hudi.items()))
    with build("lake", "LakeEngines", "RestServer").started(folder, HUDI_CONF_DIR=str(folder)) as running:
        spark = Spark(*running, folder)
        hudi["datasource.hive_sync.metastore.uris"] = spark.metastore
        spark.hudi(";".join(f"SET hoodie.{name}={value}" for name, value in hudi.items()))
        catalogs = {"hms": ("hive", spark.metastore), "rest": ("rest", spark.rest), "hadoop": ("hadoop", "")}
        for name, (kind, uri) in catalogs.items():
            own = f"spark.sql.catalog.{name}"
            spark.sql(f"""
                SET {own}=org.apache.iceberg.spark.SparkCatalog; SET {own}.type={kind}; SET {own}.uri={uri};
                SET {own}.warehouse=file:{folder}/{name}; SET `{own}.cache-enabled`=false;
                SET `{own}.io-impl`=org.apache.iceberg.hadoop.HadoopFileIO; CREATE NAMESPACE {name}.d
            """)
        spark.sql("""
            SET hive.exec.dynamic.partition.mode=nonstrict; SET spark.databricks.delta.snapshotPartitions=1;
            SET spark.databricks.delta.retentionDurationCheck.enabled=false;
            SET spark.sql.sources.parallelPartitionDiscovery.parallelism=1;
            SET spark.sql.hive.convertMetastoreParquet=false; SET spark.sql.hive.convertMetastoreOrc=false
        """)
        yield spark


@pytest.fixture
def db(db, spark):
    """Its catalogs have the names that they have in Spark. `jdbc` is the database behind the REST catalog."""
    catalogs = {
        "hms": {"type": "hms", "hive.metastore.uris": spark.metastore},
        "rest": {"iceberg.catalog.type": "rest", "uri": spark.rest},
        "jdbc": {"iceberg.catalog.type": "sql", "uri": f"sqlite:///{spark.folder}/rest.db"},
        "hadoop": {"iceberg.catalog.type": "hadoop", "warehouse": f"file:{spark.folder}/hadoop"},
    }
    for name, given in catalogs.items():
        db.sql(f"CREATE CATALOG {name} PROPERTIES {properties({'type': 'iceberg'} | given)}")
    db.sql(f"SET time_zone = '{ZONE}'")
    return db


@pytest.fixture
def answer(db):
    return lambda sql: by_id(as_json(db.sql(sql).to_pylist()))


@pytest.fixture
def check(db, spark, answer):
    def compare(ours, theirs=None, filters=FILTERS, session="spark"):
        """Spark reads every row and says which filters it passes, so that its own pruning plays no part."""
        theirs = theirs or ours
        found = by_id(spark.sql(f"SELECT *, array({', '.join(filters)}) AS passed FROM {theirs}", session))
        passed = [row.pop("passed") for row in found]
        assert found
        for _ in range(3):  # The later rounds come from the cache.
            assert answer(f"SELECT * FROM {ours}") == found
        assert db.sql(f"SELECT count(*) FROM {ours}")[0].to_pylist() == [len(found)]
        for at, condition in enumerate(filters):
            expected = [row for row, own in zip(found, passed, strict=True) if own[at]]
            assert answer(f"SELECT * FROM {ours} WHERE {condition}") == expected, condition

    return compare


@pytest.fixture
def is_pruned(db):
    def reads_fewer_files(table, condition):
        plan = str(db.sql(f"EXPLAIN SELECT * FROM {table} WHERE {condition}")[0].to_pylist())
        read_count, file_count = map(int, re.search(r"files=(\d+)/(\d+)", plan).groups())
        return read_count < file_count

    return reads_fewer_files


@pytest.fixture
def meanwhile(monkeypatch):
    """Has something done once, when the next statement has its snapshot and has yet to read a file."""

    def arrange(action):
        real, pending = Lakes.table, [action]

        def table(*arguments):
            found = real(*arguments)
            while pending:
                pending.pop()()
            return found

        monkeypatch.setattr(Lakes, "table", table)

    return arrange


def local(path):
    return f"LOCAL('file_path' = '{path}')"


def create_iceberg(spark, table, partitioning="", query=None, **given):
    given = MERGE_ON_READ | {"format-version": given.get("version", 2), "write.format.default": given.get("files")}
    clauses = f"PARTITIONED BY ({partitioning})" if partitioning else ""
    clauses += f" TBLPROPERTIES {properties({name: value for name, value in given.items() if value})}"
    spark.sql(f"CREATE TABLE {table} USING iceberg {clauses} AS {query or rows(0, 6000)}")


@pytest.mark.parametrize(
    ("catalog", "partitioning", "version", "files", "deletes"),
    [
        ("hms", "days(ts)", 2, "parquet", "PARQUET"),
        ("rest", "kind, bucket(2, id)", 3, "parquet", "PUFFIN"),
        ("hadoop", "day, truncate(4000, id)", 2, "orc", "ORC"),
    ],
)
def test_iceberg_merges_on_read(db, spark, check, is_pruned, catalog, partitioning, version, files, deletes):
    create_iceberg(spark, table := f"{catalog}.d.changed", partitioning, version=version, files=files)
    check(table)
    spark.sql(changes(table))
    assert spark.sql(f"SELECT DISTINCT file_format FROM {table}.delete_files") == [{"file_format": deletes}]
    check(table)
    assert is_pruned(table, "id = 4321")
    assert "changed" in db.sql(f"SHOW TABLES FROM {catalog}.d")[0].to_pylist()
    with pytest.raises(shoal.InputError, match="There is no table"):
        db.sql(f"SELECT * FROM {catalog}.d.absent")


def test_iceberg_equality_deletes_spare_later_rows_and_outlive_a_rename(spark, check):
    create_iceberg(spark, table := "rest.d.upserted")
    spark.sql(f"""
        DELETE EQUAL {table} SELECT id FROM range(0, 6000, 3);
        INSERT INTO {table} {rows(0, 600, price="99")};
        DELETE EQUAL {table} SELECT 7 AS n, string(NULL) AS kind UNION ALL SELECT 8, 'plain';
        DELETE FROM {table} WHERE id % 11 = 0;
        ALTER TABLE {table} RENAME COLUMN n TO m; ALTER TABLE {table} ADD COLUMN n INT
    """)
    check(table)
    check("jdbc.d.upserted", table)


@pytest.mark.parametrize("files", ["parquet", "orc"])
def test_iceberg_evolves_and_keeps_its_past(spark, check, files):
    create_iceberg(spark, table := f"hadoop.d.evolved_{files}", "kind", files=files)
    alter, point = f"ALTER TABLE {table}", "named_struct('east', id, 'at', current_timestamp(), 'y', 'new')"
    later = rows(6000, 9000, n="id * 1000000", point=point, is_even=None, is_odd="id % 2 = 1", local="localtimestamp()")
    [first] = spark.sql(f"SELECT snapshot_id, committed_at FROM {table}.snapshots")
    spark.sql(f"""
        {alter} CREATE TAG first; {alter} RENAME COLUMN is_even TO is_odd;
        {alter} DROP COLUMN name; {alter} ADD COLUMN name STRING FIRST; {alter} ADD COLUMN local TIMESTAMP_NTZ;
        {alter} RENAME COLUMN point.x TO east; {alter} DROP COLUMN point.y; {alter} ADD COLUMN point.y STRING;
        {alter} ALTER COLUMN point.east TYPE BIGINT; {alter} ALTER COLUMN n TYPE BIGINT;
        {alter} ALTER COLUMN ratio TYPE DOUBLE; {alter} ALTER COLUMN price TYPE DECIMAL(20, 2);
        {alter} DROP PARTITION FIELD kind; {alter} ADD PARTITION FIELD days(ts);
        {alter} ADD PARTITION FIELD truncate(4, name);
        INSERT INTO {table} BY NAME {later}; DELETE FROM {table} WHERE id % 10 = 3
    """)
    check(table)
    for moment in (f"VERSION AS OF {first['snapshot_id']}", "VERSION AS OF 'first'"):
        check(f"{table} FOR {moment}", filters=FILTERS[:1])
    check(f"{table} FOR TIME AS OF '{first['committed_at']}'", f"{table} TIMESTAMP AS OF '{first['committed_at']}'")


def test_iceberg_takes_over_hive_files(spark, check):
    spark.sql(f"""
        CREATE TABLE d.adopted_files USING parquet PARTITIONED BY (day) AS {rows(0, 6000)};
        CREATE TABLE hms.d.adopted USING iceberg PARTITIONED BY (day) AS {rows(0, 0)};
        CALL hms.system.add_files('d.adopted', 'spark_catalog.d.adopted_files');
        ALTER TABLE hms.d.adopted RENAME COLUMN is_even TO renamed
    """)
    check("hms.d.adopted")


def test_iceberg_is_compacted_and_expired_during_a_query(db, spark, check, answer, meanwhile):
    create_iceberg(spark, table := "rest.d.compacted", "day")
    compact = f"""
        DELETE FROM {table} WHERE id = (SELECT max(id) FROM {table});
        CALL rest.system.rewrite_data_files(table => 'd.compacted', options => map('rewrite-all', 'true'))
    """
    expire = "CALL rest.system.expire_snapshots('d.compacted', TIMESTAMP '2100-01-01')"
    before = by_id(spark.sql(f"DELETE FROM {table} WHERE id % 10 = 3; SELECT * FROM {table}"))
    meanwhile(lambda: spark.sql(compact))
    assert answer(f"SELECT * FROM {table} UNION ALL SELECT * FROM {table}") == by_id(before * 2)
    meanwhile(lambda: spark.sql(f"{compact}; {expire}"))
    with pytest.raises(shoal.InputError, match="compacted or expired"):
        db.sql(f"SELECT * FROM {table}")
    check(table)


def test_iceberg_in_avro_files_is_refused(db, spark):
    create_iceberg(spark, "hadoop.d.in_avro", query="SELECT 1 AS id", files="avro")
    with pytest.raises(shoal.InputError, match="AVRO is not supported"):
        db.sql("SELECT * FROM hadoop.d.in_avro")


@pytest.mark.parametrize(
    ("catalog", "partitioning"), [("hms", "kind, days(ts)"), ("rest", "bucket(3, id), truncate(4, name), day")]
)
def test_spark_reads_what_is_inserted_into_iceberg(db, spark, catalog, partitioning):
    source, table = f"{catalog}.d.source", f"{catalog}.d.inserted"
    columns = NESTED | {"attributes": "map('k', id)", "point": "if(id % 6 = 0, NULL, named_struct('Y', string(id)))"}
    create_iceberg(spark, source, query=rows(0, 6000, columns))
    create_iceberg(spark, table, partitioning, rows(0, 100, columns))
    spark.sql(f"DELETE FROM {table} WHERE id % 10 = 3; DELETE FROM {source} WHERE id % 10 = 3")
    db.sql(f"INSERT INTO {table} SELECT * FROM {source} WHERE id >= 100")
    for condition in (
        "true",
        *FILTERS[::2],
        FILTERS[-1],
    ):  # Spark prunes by the partitions and the bounds that Shoal has written.
        found, expected = (by_id(spark.sql(f"SELECT * FROM {each} WHERE {condition}")) for each in (table, source))
        assert found == expected, condition
    assert spark.sql(f"DELETE FROM {table} WHERE id > 0; SELECT id FROM {table}") == [{"id": 0}]


@pytest.mark.parametrize("catalog", ["hms", "rest"])
def test_spark_reads_the_table_that_an_experiment_creates(db, spark, catalog):
    users, events, results = (f"{catalog}.d.{each}" for each in ("users", "events", "results"))
    create_iceberg(spark, users, query="SELECT id, if(id % 2 = 0, 'control', 'new') AS variant FROM range(100)")
    create_iceberg(spark, events, query="SELECT id % 100 AS id, id AS amount FROM range(300)")
    for name in ("one", "two", "one"):
        db.ab(users, events, unit="id", metrics={"revenue": "sum(amount)"}, name=name, into=results)
    found = spark.sql(f"SELECT experiment, `group`, round(mean, 6) AS mean FROM {results} ORDER BY 1, 2")
    expected = [(name, *each) for name in ("one", "two") for each in (("control", 447), ("new", 450))]
    assert [tuple(row.values()) for row in found] == expected


@pytest.mark.parametrize(
    ("name", "storage", "columns"),
    [
        ("parquet", "STORED AS PARQUET", NESTED),
        ("orc", "STORED AS ORC", NESTED),
        ("text", "STORED AS TEXTFILE", FLAT),
        ("commas", "ROW FORMAT DELIMITED FIELDS TERMINATED BY ','", FLAT),
        ("spark_parquet", "USING parquet", NESTED),
        ("spark_orc", "USING orc", NESTED),
    ],
)
def test_hive_tables(spark, check, is_pruned, name, storage, columns):
    table, odd = f"d.hive_{name}", """array('', ' a ', '"b', 'NULL', 'c\\\\d', NULL)[int(id % 6)]"""
    columns = {"odd": odd, "small": "tinyint(id % 100)"} | columns
    spark.sql(f"""
        CREATE TABLE {table} {storage} PARTITIONED BY (day, kind) AS {rows(0, 6000, columns)};
        ALTER TABLE {table} ADD COLUMNS (added INT);
        ALTER TABLE {table} ADD PARTITION (day = '2024-01-03', kind = 'plain') LOCATION '{spark.folder}/apart/{name}';
        ALTER TABLE {table} ADD PARTITION (day = '2030-01-01', kind = 'empty');
        INSERT INTO {table} PARTITION (day = '2024-01-03', kind = 'plain')
            {rows(6000, 6100, columns, day=None, kind=None, added="int(id)")}
    """)
    assert list((spark.folder / "apart" / name).iterdir())
    # Through Hive's own readers, Spark takes the name of the NULL partition for its value.
    listed = ", ".join([*list(columns)[:-1], "added", "nullif(kind, '__HIVE_DEFAULT_PARTITION__') AS kind"])
    theirs = f"(SELECT {listed} FROM {table})"
    check(f"hms.{table}", theirs, (*FILTERS, "added IS NULL AND n = 0", "added > 6050"))
    assert is_pruned(f"hms.{table}", "kind IS NULL")
    spark.sql(f"ALTER TABLE {table} DROP PARTITION (kind = 'a/b=c', day = '2024-01-01')")
    check(f"hms.{table}", theirs, FILTERS[:1])


@pytest.mark.parametrize(
    ("name", "definition", "refusal"),
    [
        ("a_view", "VIEW {} AS SELECT 1 AS id", "is a view"),
        ("sequences", "TABLE {} (id INT) STORED AS SEQUENCEFILE", "SequenceFileInputFormat"),
        ("spark_json", "TABLE {} (id INT) USING json", "Spark's source json"),
        ("nested_text", "TABLE {} (id ARRAY<INT>) STORED AS TEXTFILE", "nested or binary type"),
        ("binary_text", "TABLE {} (id BINARY) STORED AS TEXTFILE", "nested or binary type"),
        (
            "by_place",
            "TABLE {} (id INT) STORED AS PARQUET TBLPROPERTIES (parquet.column.index.access = 'true')",
            "index.access",
        ),
        (
            "null_text",
            "TABLE {} (id INT) STORED AS TEXTFILE TBLPROPERTIES (serialization.null.format = '0')",
            "null.format",
        ),
    ],
)
def test_other_hive_tables_are_refused(db, spark, name, definition, refusal):
    spark.sql(f"CREATE {definition.format(f'd.{name}')}")
    with pytest.raises(shoal.InputError, match=refusal):
        db.sql(f"SELECT * FROM hms.d.{name}")


@pytest.mark.parametrize("kind", ["parquet", "orc", "csv"])
def test_folders_that_spark_has_partitioned(spark, check, is_pruned, kind):
    folder, query = (
        spark.folder / f"folder_{kind}",
        rows(0, 6000, FLAT, price="double(id / 64)") if kind == "csv" else rows(0, 6000),
    )
    spark.sql(f"""
        CREATE TABLE d.folder_{kind} USING {kind} OPTIONS (header true) PARTITIONED BY (day, kind)
        LOCATION '{folder}' AS {query}
    """)
    check(local(folder), f"d.folder_{kind}")
    assert is_pruned(local(folder), "kind IS NULL")


def test_delta_deletion_vectors_checkpoints_and_versions(db, spark, check, is_pruned, meanwhile):
    given = {"delta.enableDeletionVectors": "true", "delta.checkpointInterval": 2}
    spark.sql(f"""
        CREATE TABLE d.vectors USING delta PARTITIONED BY (kind) TBLPROPERTIES {properties(given)} AS {rows(0, 6000)};
        {changes("d.vectors")}
    """)
    folder = spark.folder / "hms" / "d.db" / "vectors"
    assert list(folder.glob("deletion_vector_*"))
    assert list(folder.glob("_delta_log/*.checkpoint.*"))
    check("hms.d.vectors", "d.vectors")
    assert is_pruned("hms.d.vectors", "id > 6000")
    check(f"{local(folder)} FOR VERSION AS OF 1", "d.vectors VERSION AS OF 1")
    time = spark.sql("DESCRIBE HISTORY d.vectors")[1]["timestamp"]
    check(f"hms.d.vectors FOR TIME AS OF '{time}'", f"d.vectors TIMESTAMP AS OF '{time}'", FILTERS[:1])
    spark.sql(f"INSERT INTO d.vectors BY NAME {rows(7000, 7004)}")
    meanwhile(lambda: spark.sql("OPTIMIZE d.vectors; VACUUM d.vectors RETAIN 0 HOURS"))
    with pytest.raises(shoal.InputError, match="compacted or expired"):
        db.sql("SELECT * FROM hms.d.vectors")
    check("hms.d.vectors", "d.vectors")


@pytest.mark.parametrize(("mode", "checkpoints", "partitioning"), [("name", "classic", "kind"), ("id", "v2", "day")])
def test_delta_column_mapping(spark, check, is_pruned, mode, checkpoints, partitioning):
    given = {"columnMapping.mode": mode, "checkpointPolicy": checkpoints, "checkpointInterval": 4}
    given = {f"delta.{name}": value for name, value in (given | {"enableDeletionVectors": "true"}).items()}
    table, alter = f"d.by_{mode}", f"ALTER TABLE d.by_{mode}"
    spark.sql(f"""
        CREATE TABLE {table} USING delta PARTITIONED BY ({partitioning}) TBLPROPERTIES {properties(given)}
            AS {rows(0, 6000)};
        {alter} RENAME COLUMN n TO m; {alter} RENAME COLUMN point.x TO east; {alter} DROP COLUMN name;
        {alter} ADD COLUMNS (name STRING, n INT);
        INSERT INTO {table} BY NAME {rows(6000, 6100, point="NULL", m="7")}; DELETE FROM {table} WHERE id % 10 = 3
    """)
    check(f"hms.{table}", table, (*FILTERS, "m = 7"))
    assert is_pruned(f"hms.{table}", "id > 6000")
    check(f"hms.{table} FOR VERSION AS OF 0", f"{table} VERSION AS OF 0", FILTERS[:1])


def create_hudi(spark, table, partitioning, columns=PLAINLY_NESTED, version=8, **given):
    """Hudi names a folder after a value as it is, unless it is told to encode it."""
    given |= {"primaryKey": "id", "preCombineField": "n", "hoodie.datasource.write.partitionpath.urlencode": "true"}
    given = {"hoodie.write.table.version": version, "hoodie.metadata.enable": "false"} | given
    spark.hudi(f"""
        SET hoodie.write.table.version={version}; SET hoodie.metadata.enable={given["hoodie.metadata.enable"]};
        CREATE TABLE {table} USING hudi PARTITIONED BY ({partitioning}) TBLPROPERTIES {properties(given)}
        AS {rows(0, 6000, columns)}
    """)


@pytest.mark.parametrize(("kind", "version"), [("cow", 8), ("mor", 8), ("mor", 6)])
def test_hudi(spark, check, is_pruned, kind, version):
    table = f"d.{kind}_{version}"
    create_hudi(spark, table, "kind", version=version, type=kind)
    spark.hudi(changes(table, PLAINLY_NESTED))
    folder = spark.folder / "hms" / "d.db" / f"{kind}_{version}"
    assert f"hoodie.table.version={version}" in (folder / ".hoodie" / "hoodie.properties").read_text()
    assert bool(list(folder.glob("kind=plain/.*.log.*"))) == (kind == "mor")
    check(f"hms.{table}", table, session="hudi")
    assert is_pruned(f"hms.{table}", "kind = 'plain'")
    [[instant]] = map(dict.values, spark.hudi(f"SELECT min(_hoodie_commit_time) FROM {table} WHERE name = 'changed'"))
    check(f"{local(folder)} FOR VERSION AS OF {instant}", f"{table} TIMESTAMP AS OF '{instant}'", session="hudi")


def test_hudi_partial_and_late_updates_compaction_and_cleaning(db, spark, check, meanwhile):
    create_hudi(spark, table := "d.serviced", "day", FLAT, type="mor")
    timeline = spark.folder / "hms" / "d.db" / "serviced" / ".hoodie" / "timeline"
    merge, compact = f"MERGE INTO {table} t USING", f"CALL run_compaction(table => '{table}', op =>"

    def check_after(script):
        spark.hudi(f"{script}; REFRESH TABLE {table}")
        check(f"hms.{table}", table, FILTERS[6:7], "hudi")

    check_after(f"""
        {merge} ({rows(0, 50, FLAT)}) s ON t.id = s.id WHEN MATCHED THEN UPDATE SET name = 'part', n = s.n;
        {merge} ({rows(40, 99, FLAT, n="60")}) s ON t.id = s.id WHEN MATCHED THEN UPDATE SET *
    """)
    check_after(f"""
        {compact} 'schedule'); ALTER TABLE {table} ADD COLUMNS (added INT); UPDATE {table} SET added = 1 WHERE id < 10
    """)
    assert list(timeline.glob("*.compaction.requested"))
    db.sql("DROP CATALOG hms")  # With its rows in the cache, the query would need no file.
    db.sql(f"CREATE CATALOG hms PROPERTIES ('type' = 'hms', 'hive.metastore.uris' = '{spark.metastore}')")
    meanwhile(
        lambda: spark.hudi(f"""
        {compact} 'run');
        CALL run_clean(table => '{table}', clean_policy => 'KEEP_LATEST_FILE_VERSIONS', file_versions_retained => 1)
    """)
    )
    with pytest.raises(shoal.InputError, match="compacted or expired"):
        db.sql(f"SELECT * FROM hms.{table}")
    check_after(f"INSERT OVERWRITE {table} PARTITION (day = '2024-01-02') {rows(3000, 3010, FLAT, day=None, added=2)}")


@pytest.mark.parametrize(("kind", "version"), [("cow", 8), ("mor", 8), ("mor", 6)])
def test_hudi_leaves_out_a_commit_that_has_not_finished(spark, check, kind, version):
    name = f"unfinished_{kind}_{version}"
    create_hudi(spark, table := f"d.{name}", "day", FLAT, version, type=kind)
    update = f"UPDATE {table} SET name = 'changed' WHERE"
    spark.hudi(f"{update} id = 1; {update} id IN (2, 4321)")
    max((spark.folder / "hms" / "d.db" / name / ".hoodie").rglob("2*commit")).unlink()
    assert spark.hudi(f"REFRESH TABLE {table}; SELECT id FROM {table} WHERE name = 'changed'") == [{"id": 1}]
    check(f"hms.{table}", table, FILTERS[:1], "hudi")


def test_hudi_with_its_metadata_table_is_refused_while_a_group_has_only_log_files(db, spark, check):
    given = {"hoodie.metadata.enable": "true", "hoodie.index.type": "INMEMORY"}
    create_hudi(spark, table := "d.logged", "day", FLAT, type="mor", **given)
    assert (spark.folder / "hms" / "d.db" / "logged" / ".hoodie" / "metadata" / "files").is_dir()
    spark.hudi(f"INSERT INTO {table} BY NAME {rows(6000, 6100, FLAT)}")
    with pytest.raises(shoal.InputError, match="only log files is not supported"):
        db.sql(f"SELECT * FROM hms.{table}")
    spark.hudi(f"CALL run_compaction(table => '{table}', op => 'run'); DELETE FROM {table} WHERE id % 10 = 3")
    check(f"hms.{table}", table, session="hudi")


def test_hudi_keeps_the_rows_of_archived_commits(db, spark, check):
    given = {"hoodie.keep.min.commits": 2, "hoodie.keep.max.commits": 3, "hoodie.clean.commits.retained": 1}
    create_hudi(spark, table := "d.archived", "day", FLAT, **given, **{"hoodie.commits.archival.batch": 1})
    for start in range(6000, 6004):
        spark.hudi(f"INSERT INTO {table} BY NAME {rows(start, start + 1, FLAT)}")
    [first] = spark.hudi(f"SELECT _hoodie_commit_time AS instant FROM {table} WHERE id = 0")
    assert not list((spark.folder / "hms" / "d.db" / "archived" / ".hoodie" / "timeline").glob(f"{first['instant']}*"))
    check(f"hms.{table}", table, FILTERS[:1], "hudi")
    with pytest.raises(shoal.InputError, match="archived"):
        db.sql(f"SELECT * FROM hms.{table} FOR VERSION AS OF {first['instant']}")


def test_what_hudis_library_cannot_merge_is_refused(db, spark, check):
    create_hudi(spark, table := "d.refused", "day", NESTED | {"attributes": None}, type="mor")
    check(f"hms.{table}", table, FILTERS[:1], "hudi")
    spark.hudi(f"UPDATE {table} SET name = 'changed' WHERE id = 1")
    with pytest.raises(shoal.InputError, match="timestamp within a nested column is not supported"):
        db.sql(f"SELECT * FROM hms.{table}")
    spark.hudi(f"""
        SET hoodie.schema.on.read.enable=true; ALTER TABLE {table} RENAME COLUMN name TO label;
        RESET hoodie.schema.on.read.enable
    """)
    with pytest.raises(shoal.InputError, match="Schema evolution on read is not supported"):
        db.sql(f"SELECT * FROM hms.{table}")


@pytest.mark.parametrize("source", ["iceberg", "delta", "parquet"])
def test_partitions_of_every_type_and_times_long_ago(spark, check, source):
    keys = {
        "moment": "timestampadd(HOUR, id, TIMESTAMP '2024-01-01 06:00:00.5')",
        "amount": "CAST(id - 1.5 AS DECIMAL(5, 2))",
        "is_even": "id % 2 = 0",
        "part": "float(id / 4)",
        "digits": "array('007', '', '%41', ' ')[int(id)]",
    }
    old = {"born": "DATE '1500-01-01' + int(id)", "seen": "TIMESTAMP '1960-12-31 23:59:58.5'"}
    theirs = f"{'hms.' if source == 'iceberg' else ''}d.keys_{source}"
    spark.sql(f"""
        SET spark.sql.parquet.datetimeRebaseModeInWrite=CORRECTED;
        CREATE TABLE {theirs} USING {source} PARTITIONED BY ({", ".join(keys)})
        AS {rows(0, 4, {"id": "id"} | old | keys)}
    """)
    filters = "moment < '2024-01-01 08:00:00'", "amount < 0", "is_even", "digits = '007'", "born = '1500-01-02'"
    check(f"hms.d.keys_{source}", theirs, filters)


@pytest.mark.parametrize(
    ("name", "storage"), [("orc", "USING orc"), ("hive", "STORED AS PARQUET"), ("legacy", "USING parquet")]
)
def test_days_of_the_julian_calendar_are_refused(db, spark, answer, name, storage):
    spark.sql(f"""
        SET spark.sql.parquet.datetimeRebaseModeInWrite=LEGACY;
        CREATE TABLE d.julian_{name} {storage} AS SELECT 1 AS id, DATE '1500-01-01' AS born, DATE '1600-01-01' AS later;
        SET spark.sql.parquet.datetimeRebaseModeInWrite=CORRECTED
    """)
    assert answer(f"SELECT id, later FROM hms.d.julian_{name}") == [{"id": 1, "later": "1600-01-01"}]
    with pytest.raises(shoal.InputError, match="Dates before 1582-10-15"):
        db.sql(f"SELECT id FROM hms.d.julian_{name} WHERE born = '1500-01-01'")


def test_orc_times_that_may_be_a_second_off_are_refused(db, spark, check):
    times = {"id": "id", "whole": "TIMESTAMP '1970-01-01 03:00:00'", "far": "TIMESTAMP '1969-12-30 03:00:00.5'"}
    spark.sql(f"""
        CREATE TABLE d.epoch USING orc AS {rows(0, 1, times)};
        CREATE TABLE d.fraction USING orc AS SELECT TIMESTAMP '1970-01-01 03:00:00.5' AS near
    """)
    check("hms.d.epoch", "d.epoch", FILTERS[:1])
    with pytest.raises(shoal.InputError, match="Fractions of a second"):
        db.sql("SELECT * FROM hms.d.fraction")


@pytest.mark.parametrize("storage", ["USING orc", "STORED AS PARQUET", "USING delta"])
def test_the_last_day_of_the_calendar_is_read_or_refused(db, spark, check, storage):
    table = f"d.last_{storage.replace(' ', '_').lower()}"
    spark.sql(f"""
        CREATE TABLE {table} (id INT, until TIMESTAMP) {storage};
        INSERT INTO {table} VALUES (1, TIMESTAMP '9999-12-31 00:00:00')
    """)
    if storage == "USING orc":
        with pytest.raises(shoal.InputError, match="out of range"):
            db.sql(f"SELECT * FROM hms.{table}")
    else:
        check(f"hms.{table}", table, ["until > '2300-01-01'"])
