import pytest

from shoal.types.mysql_text import mysql_text


@pytest.fixture
def rows(db):
    """A statement's result as tuples of Python's values."""

    def run(sql, *parameters):
        return list(zip(*(column.to_pylist() for column in db.sql(sql, parameters).columns), strict=True))

    return run


@pytest.fixture
def texts(db):
    """As MySQL's client would show it: a line for each row, with commas."""

    def run(sql):
        columns = [mysql_text(column.combine_chunks()).fill_null("NULL").to_pylist() for column in db.sql(sql).columns]
        return [",".join(row) for row in zip(*columns, strict=True)]

    return run


@pytest.fixture
def explain(rows):
    return lambda sql: "\n".join(line for [line] in rows(f"EXPLAIN {sql}"))


@pytest.fixture
def assert_sound(cli):
    """Checks that a closed home breaks no invariant and has no damaged or stray file."""

    def check(home):
        findings = cli("meta", "verify", "--home", home, "--format", "json").json
        assert findings["problems"] == []
        assert findings["orphans"] == []

    return check
