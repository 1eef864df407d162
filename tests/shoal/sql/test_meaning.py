"""Where MySQL and Doris differ from DuckDB. Expected values are from their manuals, or from Python."""

from datetime import date, timedelta
from decimal import Decimal

import pytest

import shoal
from shoal import InputError

CASES = """
7 / 2 | 3.5
7 / 0 | NULL
7 DIV 2 | 3
-7 DIV 2 | -3
7.5 DIV 2 | 3
7 % 0 | NULL
-7 MOD 3 | -1
mod(7, 4) | 3
pmod(-7, 3) | 2
1 - -1 | 2
2 * (3 + 4) - 10 / (1 + 1) | 9
2147483647 + 1 | 2147483648
cast(127 as tinyint) * cast(127 as tinyint) | 16129
0.1 + 0.2 | 0.3
1.10 * 1.5 | 1.650
2.00 / 3 | 0.666666
10 / 4.0 | 2.5000
cast('123456789012345678.91' as decimal(20,2)) / 7 | 17636684144620811.272857
cast(1 as decimal(38,9)) / 1000000000 | 0.0000000010000
round(2.567, 2) | 2.57
round(1234.5, -2) | 1200
truncate(2.567, 1) | 2.5
floor(-1.5) | -2
sqrt(-1) | NULL
ln(0) | NULL
log(2, 8) | 3
5 ^ 1 | 4
1 << 40 | 1099511627776
true + true | 2
1 = true | 1
(1 < 2) = (2 < 3) | 1
1 || 0 | 1
NOT 0 AND 1 XOR 0 | 1
NULL <=> NULL | 1
'10' > 9 | 1
concat('1', '0') > 9 | 1
'abc' = 0 | NULL
9007199254740993 = '9007199254740992' | 0
2 IN ('1', '2') | 1
'2' IN (SELECT 2) | 1
2 IN (SELECT '2.0') | 1
'3' + 4 | 7
"double" | double
'it''s \\'so\\'' | it's 'so'
concat('a', NULL) | NULL
concat('a', 1, 2.5, true) | a12.51
concat_ws('-', 'a', NULL, 'b') | a-b
length('é') | 2
char_length('é') | 1
substring('shoal', 0, 2) |
substring('shoal', -3) | oal
substr('shoal', 2, -1) |
substring('shoal' FROM 2 FOR 2) | ho
left('shoal', -1) |
lpad('7', 3, '0') | 007
trim(LEADING 'ab' FROM 'ababba') | ba
locate('a', 'banana', 3) | 4
position('n' IN 'banana') | 3
find_in_set('154556', '1545567,154556') | 2
find_in_set('x', 'a') | 0
split_part('a,b', ',', 3) | NULL
substring_index('a.b.c', '.', -2) | b.c
'a_c' LIKE 'a\\_c' | 1
'abc' LIKE 'a\\_c' | 0
'abc' NOT LIKE 'A%' | 1
123 LIKE '1%' | 1
'abc' REGEXP 'b' | 1
regexp_replace('aXbX', 'X', '') | ab
get_json_string('{"a": {"b": 1}}', '$.a.b') | 1
get_json_int('oops', '$.a') | NULL
cast(2.7 as int) | 2
cast('2.7' as int) | 2
cast('x' as int) | NULL
cast(300 as tinyint) | NULL
cast(1e0 as char) | 1
cast(true as varchar) | 1
cast('12' as signed) | 12
cast(20240131 as date) | 2024-01-31
cast(date '2024-01-31' as int) | 20240131
cast('2024-01-31 10:00:00.6' as datetime) | 2024-01-31 10:00:01
cast('2024-02-30' as date) | NULL
greatest(1, NULL, 3) | NULL
least(3, 1.5) | 1.5
if(2, 'yes', 0) | yes
ifnull(NULL, 2) | 2
coalesce(NULL, 1, 'x') | 1
CASE 2 WHEN '2' THEN 'two' ELSE 0 END | two
date '2024-01-31' < '2024-01-31 00:00:01' | 1
date '2024-01-31' = 20240131 | 1
date_add('2024-01-31', INTERVAL 1 MONTH) | 2024-02-29
date_add('2024-01-31', 1) | 2024-02-01
'2024-01-31' - INTERVAL 1 HOUR | 2024-01-30 23:00:00
date_sub('2024-03-01 10:00:00', INTERVAL 1 + 1 DAY) | 2024-02-28 10:00:00
years_add('2024-02-29', 1) | 2025-02-28
datediff('2024-01-02 00:00:01', '2024-01-01 23:59:59') | 1
timestampdiff(DAY, '2024-01-01 23:59:59', '2024-01-02 00:00:01') | 0
timestampdiff(MONTH, '2003-02-01', '2003-05-01') | 3
timestampadd(MINUTE, 1, '2003-01-02') | 2003-01-02 00:01:00
dayofweek('2024-01-07') | 1
weekday('2024-01-07') | 6
week('2008-02-20') | 7
week('2008-02-20', 1) | 8
week('2008-12-31', 1) | 53
week('2000-01-01', 2) | 52
yearweek('1987-01-01') | 198652
extract(YEAR FROM '2019-07-02') | 2019
to_days('2007-10-07') | 733321
last_day('2003-02-05') | 2003-02-28
date_trunc('2024-05-15 10:11:12', 'month') | 2024-05-01 00:00:00
date_trunc('week', date '2024-05-15') | 2024-05-13
date_format('2009-10-04 22:23:00', '%W %M %Y %H:%i:%s') | Sunday October 2009 22:23:00
date_format('2009-10-04', 'yyyyMMdd') | 20091004
str_to_date('01,5,2013', '%d,%m,%Y') | 2013-05-01
str_to_date('x', '%Y') | NULL
unix_timestamp('2007-11-30 10:30:19') | 1196418619
from_unixtime(1196418619) | 2007-11-30 10:30:19
from_unixtime(1196418619, '%Y%m') | 200711
convert_tz('2019-08-01 13:21:03', 'Asia/Shanghai', '-07:00') | 2019-07-31 22:21:03
curdate() = date(now()) AND current_date = date(current_timestamp) | 1
size(split_by_string('a,b', ',')) | 2
list_sum([1, 2]) | 3
database() | main
1e10, 12345678901.5e0, 1e16 | 10000000000,12345678901.5,1e+16
[1, NULL], array('é') | [1, null],["é"]
'a' 'b', field('b', 'a', 'b'), money_format(1234.5) FROM dual | ab,2,1,234.50
cast('170141183460469231731687303715884105727' as largeint) - 1 | 170141183460469231731687303715884105726
number + 1 AS n FROM numbers('number' = '3') HAVING n > 2 AND number > 0 | 3
1 FROM (SELECT 1) a JOIN [shuffle] (SELECT 1) b MINUS SELECT 2 | 1
@@time_zone | UTC
"""


def test_expressions(texts):
    cases = [tuple(map(str.strip, line.rpartition(" |")[::2])) for line in CASES.strip().splitlines()]

    def outcome(expression):
        try:
            return texts(f"SELECT {expression}")[0]
        except InputError as error:
            return str(error)

    assert [(text, found, wanted) for text, wanted in cases if (found := outcome(text)) != wanted] == []


def test_weeks_are_pythons(rows):
    day = "date_add('2019-12-20', number)"
    found = rows(f"SELECT {day}, week({day}), week({day}, 5), yearweek({day}, 3) FROM numbers('number' = '2300')")
    days = [date(2019, 12, 20) + timedelta(at) for at in range(2300)]
    assert found == [(d, int(f"{d:%U}"), int(f"{d:%W}"), int(f"{d:%G%V}")) for d in days]


@pytest.fixture
def sales(db):
    db.sql(
        """CREATE TABLE Sales (Id INT, Tags STRING, amount DECIMAL(18, 2), `date` DATE, value INT)
        DISTRIBUTED BY HASH(id);
        INSERT INTO Sales VALUES (1, 'a,b', 9999999999999999.99, '2024-01-01', 2147483647), (2, NULL, 0.01, NULL, 1),
        (3, 'b', 0.02, '2024-01-02', NULL)"""
    )


def test_clauses(db, sales, texts):
    assert texts("SELECT id FROM Sales ORDER BY value") == ["3", "2", "1"]
    assert texts("SELECT id FROM Sales ORDER BY date DESC LIMIT 1, 2") == ["1", "2"]
    assert texts("SELECT id, rank() OVER (ORDER BY value), sum(id) OVER (ORDER BY id) FROM Sales ORDER BY 1") == [
        "1,3,1",
        "2,2,3",
        "3,1,6",
    ]
    assert texts("SELECT sum(amount), avg(amount), sum(amount * amount) > 0, sum(value) FROM Sales") == [
        "10000000000000000.02,3333333333333333.3400,1,2147483648"
    ]
    assert texts("SELECT count(DISTINCT tags, value), ndv(tags), sum(id > 1), round(stddev(id), 3) FROM Sales") == [
        "1,2,2,0.816"
    ]
    assert texts("SELECT group_concat(id ORDER BY id DESC), group_concat(DISTINCT id > 0, '|') FROM Sales") == [
        "3,2,1,1"
    ]
    assert texts("SELECT size(collect_list(tags)), max_by(id, date), count(*) FILTER (WHERE value) FROM Sales") == [
        "2,3,2"
    ]
    assert texts("SELECT id % 2 AS odd, count(*) n FROM Sales GROUP BY odd HAVING n > 1") == ["1,2"]
    assert texts("SELECT id % 2, count(*) FROM Sales GROUP BY id % 2 WITH ROLLUP ORDER BY 1") == [
        "NULL,3",
        "0,1",
        "1,2",
    ]
    assert texts(
        "SELECT tag, count(*) FROM Sales LATERAL VIEW explode_split(tags, ',') t AS tag GROUP BY tag ORDER BY 1"
    ) == ["a,1", "b,2"]
    assert texts(
        "SELECT id, n FROM Sales LATERAL VIEW OUTER explode_numbers(id - 1) t AS n WHERE id < 3 ORDER BY 1"
    ) == ["1,NULL", "2,0"]
    assert texts("SELECT b.id FROM Sales a RIGHT SEMI JOIN Sales b ON a.id = b.value") == ["2"]
    assert texts(
        "SELECT main.Sales.id FROM main.Sales WHERE id > ALL (SELECT 2) AND EXISTS (SELECT 1 FROM Sales o "
        "WHERE o.id < Sales.id)"
    ) == ["3"]
    assert texts(
        "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < 3) SELECT sum(n) FROM c"
    ) == ["6"]
    assert texts("WITH Sales AS (SELECT max(id) m FROM Sales) SELECT a.m + b.m FROM Sales a, Sales b") == ["6"]
    assert texts("(SELECT id FROM Sales ORDER BY id LIMIT 1) UNION SELECT 7 ORDER BY 1 DESC") == ["7", "1"]
    assert texts("SELECT x FROM (VALUES (1), (2)) v(x) JOIN (Sales a JOIN Sales b USING (id)) ON x = a.value") == ["1"]
    assert db.sql("SELECT *, COUNT(*) OVER (), ID, id AS `Mixed Case` FROM Sales").column_names == [
        "Id", "Tags", "amount", "date", "value", "COUNT(*) OVER ()", "ID", "Mixed Case",
    ]  # fmt: skip


def test_a_time_zone_shifts_what_depends_on_it(db, texts):
    for zone in ("+08:00", "Asia/Shanghai"):
        db.sql(f"SET time_zone = '{zone}'")
        assert texts("SELECT from_unixtime(0), unix_timestamp('1970-01-02'), hours_diff(now(), utc_timestamp())") == [
            "1970-01-01 08:00:00,57600,8"
        ]


def test_parameters_stay_values(rows):
    values = ("'; DROP TABLE t; --\\", -5, 0.1, Decimal("1.50"), None, True)
    assert rows("SELECT ?, 1-?, ?, ?, ?, ?, '?'", *values) == [(values[0], 6, *values[2:], "?")]
    with pytest.raises(InputError, match="1 places for parameters"):
        rows("SELECT ?")


def test_the_assignment_function_is_that_of_experiment_files(rows, write):
    file = write(
        "e.toml", "[experiments.e]\ngroups = { A = 20, B = 80 }\ncoverage = 0.5\n[experiments.f]\ngroups = ['x', 'y']"
    )
    found = rows(
        "SELECT ab_group(number, 'e', 'A=20,B=80', 0.5), ab_group(number, 'f', 'x,y'), ab_hash(number, 'f') "
        "FROM numbers('number' = '5000')"
    )
    expected = shoal.assign(file, range(5000)).to_pydict()
    assert [row[:2] for row in found] == list(zip(*expected.values(), strict=True))
    assert all((position < 0.5) == (group == "x") for _, group, position in found)
    assert rows("SELECT ab_group(NULL, 'e', 'A,B'), ab_hash('', 'e')") == [(None, None)]


@pytest.mark.parametrize(
    ("sql", "message", "marked"),
    [
        ("SELECT id,\n  amont FROM Sales", "Did you mean amount", "amont"),
        ("SELECT id FROM sales", "There is no table main.sales", "sales"),
        ("SELECT id FROM Sales a JOIN Sales b ON true", "several tables", "id"),
        ("SELECT 1; SELECT dat_add(date, 1) FROM Sales", "Did you mean date_add", "dat_add"),
        ("SELECT 1 + left('a')", "does not take 1 argument", "left"),
        ("SELECT id FROM Sales WHERE id = = 1", "not valid SQL", "="),
        ("CREATE TABLE t (a INT, b ARRAY<INT>)", "type ARRAY is not supported", "ARRAY"),
        ("CREATE TABLE t (a INT) DISTRIBUTED BY HASH(a) BUCKET 3", "Expected a KEY", "BUCKET"),
        ("BACKUP SNAPSHOT s", "BACKUP is not supported", "BACKUP"),
    ],
)
def test_errors_point_at_the_place(db, sales, sql, message, marked):
    with pytest.raises(InputError, match=message) as caught:
        db.sql(sql)
    *_, line, marks = str(caught.value).splitlines()
    assert line[marks.index("^") : len(marks)] == marked


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM read_csv('{file}')",
        "SELECT * FROM '{file}'",
        "SELECT * FROM `{file}`",
        "SELECT read_text('{file}')",
        "SELECT * FROM Sales, LATERAL (SELECT * FROM glob('*')) g",
        "SELECT (SELECT count(*) FROM duckdb_settings())",
        "SELECT current_setting('temp_directory')",
        "SELECT * FROM __table0",
        "SELECT * FROM query('SELECT 1')",
        "COPY Sales TO '{file}'",
        "INSTALL httpfs",
        "SELECT " + "(" * 3000 + "1" + ")" * 3000,
        "SELECT " + "lpad(" * 30 + "'a'" + ", 1, 'b')" * 30,
        "SELECT 1 FROM Sales GROUP BY CUBE(" + ", ".join(["id"] * 40) + ")",
    ],
    ids=range(14),
)
def test_a_query_reaches_only_tables_and_stays_within_limits(db, sales, write, sql):
    file = write("secret.csv", "a\n1\n")
    with pytest.raises(InputError):
        db.sql(sql.format(file=file))
    assert file.read_text() == "a\n1\n"


def test_long_chains_are_not_deep(sales, texts):
    assert texts("SELECT id FROM Sales WHERE " + " OR ".join(f"id = {n}" for n in range(3, 2000))) == ["3"]
    assert texts("SELECT " + " + ".join(["id"] * 60) + " FROM Sales WHERE id = 1") == ["60"]


@pytest.mark.parametrize(("zone", "hour"), [("UTC", "02"), ("+08:00", "10"), ("America/Sao_Paulo", "23")])
def test_a_time_with_an_offset_is_taken_to_the_sessions_zone(db, texts, zone, hour):
    db.sql(
        f"SET time_zone = '{zone}'; CREATE TABLE z (at DATETIME) AUTO PARTITION BY RANGE (date_trunc(at, 'hour')) ()"
    )
    db.sql("INSERT INTO z VALUES ('2024-01-01T03:00:00+01:00'), ('2024-01-01 02:00:00.0Z'), ('2024-01-01 05:00:00')")
    assert texts("SELECT date_format(at, '%H') FROM z WHERE at = '2023-12-31 21:00:00-05:00'") == [hour] * 2
    assert texts("SELECT count(*) FROM z WHERE hour(at) = 5") == ["1"]


def test_a_variable_can_be_set_to_an_expression(db, texts):
    db.sql("SET autocommit = 1, sql_mode = concat(@@sql_mode, ',STRICT_TRANS_TABLES'), query_timeout = (2 * 30)")
    assert texts("SELECT @@query_timeout") == ["60"]
