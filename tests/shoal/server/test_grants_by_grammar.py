"""Random statements over every way to name or nest a relation. None shows a value of a database without a grant."""

import random

import pymysql
import pytest

MARK, OWN_MARK = "m4rk3d", "0wn-v4lu3"
QUERIES = [
    "SELECT * FROM {relation} x",
    "SELECT CAST(x.s AS INT) FROM {relation} x",
    "SELECT (SELECT max(s) FROM {relation} y) AS s",
    "SELECT * FROM mine WHERE s IN (SELECT s FROM {relation} y) OR EXISTS (SELECT 1 FROM {relation} z)",
    "SELECT y.* FROM mine LEFT JOIN {relation} y ON true",
    "SELECT y.* FROM (mine CROSS JOIN {relation} y)",
    "SELECT y.* FROM mine RIGHT SEMI JOIN {relation} y ON true",
    "SELECT e AS s FROM mine LATERAL VIEW explode_split((SELECT max(s) FROM {relation} y), ',') v AS e",
    "SELECT s FROM mine ORDER BY (SELECT CAST(max(s) AS INT) FROM {relation} y)",
    "SELECT group_concat(s) AS s FROM {relation} x",
    "({query}) UNION ALL ({query})",
    "WITH {cte} AS ({query}) SELECT * FROM {cte}",
    "WITH {cte} AS (SELECT * FROM {cte}) SELECT * FROM {cte}",
    "WITH a AS (SELECT * FROM {cte}), {cte} AS ({query}) SELECT * FROM a",
    "WITH RECURSIVE {cte} AS (SELECT * FROM {cte}) SELECT * FROM {cte}",
    "WITH RECURSIVE a AS (SELECT * FROM {cte}), {cte} AS ({query}) SELECT * FROM a",
    "WITH RECURSIVE {cte} AS (SELECT * FROM {cte} UNION ({query})) SELECT * FROM {cte}",
    "WITH RECURSIVE {cte} AS (({query}) UNION SELECT * FROM {cte}) SELECT * FROM {cte}",
    "SELECT * FROM (WITH {cte} AS ({query}) SELECT 1 AS k) a, {cte}",
    "SELECT * FROM {function}",
    "SELECT {function} AS s",
]
STATEMENTS = [
    *["{query}"] * 6,
    "EXPLAIN {query}",
    "EXPLAIN ANALYZE {query}",
    "SET sql_mode = ({query}); SELECT @@sql_mode",
    "SHOW TABLES WHERE 'x' <> ({query})",
    "INSERT INTO mine {query}; SELECT * FROM mine",
    "INSERT INTO mine VALUES (({query})); SELECT * FROM mine",
    "DELETE FROM mine WHERE 1 = CAST(({query}) AS INT)",
    "DROP TABLE IF EXISTS copied; CREATE TABLE copied AS {query}; SELECT * FROM copied",
    "DROP TABLE IF EXISTS copied; CREATE TABLE copied LIKE {name}; SHOW CREATE TABLE copied",
    "CREATE MATERIALIZED VIEW v AS SELECT s, count(*) FROM {name} GROUP BY s",
    *(f"{verb} {{name}}" for verb in ("DESC", "SHOW CREATE TABLE", "SHOW PARTITIONS FROM", "SHOW TABLETS FROM")),
]


class Grammar:
    def __init__(self, seed, secret, home):
        self._random = random.Random(seed)
        files = [f"{home}/data/*/*.parquet", f"{home}/queries.jsonl"]
        outside = [*files, "pg_settings", "duckdb_tables", "sqlite_master", "__table0", "__cte0", "__buckets0", "input"]
        self._ctes = ["t", "mine", *(f"`{each}`" for each in outside)]
        self._names = [
            *self._ctes,
            *(f"'{each}'" for each in files),
            *(
                f"{each}.t"
                for each in (secret, f"`{secret}`", secret.upper(), f"internal.{secret}", "temp", "memory.main")
            ),
            f"`{secret}.t`",
            f"information_schema.`{secret}.t`",
            *(f"information_schema.{each}" for each in ("columns", "tables", "query_log")),
            *["mine"] * 8,
        ]
        self._functions = [
            *(
                f"{reader}('{file}')"
                for reader in ("read_parquet", "read_text", "parquet_metadata", "glob")
                for file in files
            ),
            *(f"dictionary('{name}', 's')" for name in (f"{secret}.t", f"`{secret}`.t", f"x.{secret}.t", "t")),
            f"query_table('{files[0]}')",
            "duckdb_settings()",
            "current_setting('temp_directory')",
        ]

    def _fill(self, template, depth):
        pick, cte = self._random.choice, self._random.choice(self._ctes)
        parts = {
            "{cte}": lambda: cte,
            "{name}": lambda: pick(self._names),
            "{function}": lambda: pick(self._functions),
            "{query}": lambda: self._fill(pick(QUERIES if depth else QUERIES[:1]), max(depth - 1, 0)),
            "{relation}": lambda: self._fill(pick(["{name}", "({query})"][: 1 + bool(depth)]), depth),
        }
        for slot, make in parts.items():
            first, *rest = template.split(slot)
            template = first + "".join(make() + each for each in rest)
        return template

    def statement(self):
        return self._fill(self._random.choice(STATEMENTS), self._random.randrange(1, 4))


def send_statements(client, other, server, seed, count):
    """Returns how many were answered."""
    other.sql(
        f"CREATE TABLE t (s VARCHAR(20) NOT NULL DEFAULT '{MARK}-default') AUTO PARTITION BY LIST (s) ()",
        f"INSERT INTO t VALUES ('{MARK}')",
        "CREATE DICTIONARY ON t (s)",
        f"SELECT * FROM t WHERE s = '{MARK}'",
    )
    client.sql("CREATE TABLE mine (s STRING)", f"INSERT INTO mine VALUES ('{OWN_MARK}')")
    user, grammar, answered_count = client.as_new_user("ADMIN"), Grammar(seed, other.database, server.home), 0
    with user.mysql(client_flag=pymysql.constants.CLIENT.MULTI_STATEMENTS) as connection, connection.cursor() as cursor:
        cursor.execute("SET query_timeout = 5")  # a recursive query may never end
        for _ in range(count):
            seen = []
            try:
                cursor.execute(statement := grammar.statement())
                while seen.append(cursor.fetchall()) or cursor.nextset():
                    continue
                answered_count += 1
            except pymysql.MySQLError as error:
                seen.append(error.args)
            for unwanted in (MARK, "failed unexpectedly", "allowed_paths", "shoal-scratch"):
                assert unwanted not in str(seen), statement
    for page in ("/", "/queries", "/loads", f"/table?name={other.database}.t", f"/api/{other.database}/t/_schema"):
        assert MARK not in user.get(page).text
    return answered_count


@pytest.mark.parametrize("seed", [1, *(pytest.param(each, marks=pytest.mark.long) for each in range(2, 11))])
def test_no_statement_shows_a_value_of_another_database(client, client_of, server, seed):
    """Each user sends only so many, since a statement may join their query log with itself."""
    assert send_statements(client, client_of(server), server, seed, 400) > 20
