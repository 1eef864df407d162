import pytest

import shoal


@pytest.fixture
def rows(db):
    """A statement's result as tuples of Python's values."""

    def run(sql, *parameters):
        columns = [column.to_pylist() for column in db.sql(sql, parameters).columns]
        return list(zip(*columns, strict=True))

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


@pytest.fixture
def stays_sound(db, tmp_path, assert_sound):
    """Checks that what a test has done to `db` replays to the same catalog, and leaves the home sound."""
    yield
    with shoal.open_catalog(tmp_path / "home", read_only=True) as replayed:
        assert replayed.snapshot().digest() == db.catalog.snapshot().digest()
    db.close()
    assert_sound(tmp_path / "home")


# Sizes within the engine, which tests lower so that a few rows take the paths of many.
_THRESHOLDS = {
    "row_group_rows": "shoal.storage.format.writer._KEYED_GROUP_ROWS",
    "rows_per_thread": "shoal.sql.executor.run._ROWS_PER_THREAD",
    "direct_read_rows": "shoal.sql.optimizer.direct_read.MIN_ROWS",
    "cached_query_rows": "shoal.sql.executor.run.MIN_CACHED_ROWS",
    "cached_group_rows": "shoal.storage.scan.cached_columns.MIN_CACHED_ROWS",
    "substring_rows": "shoal.sql.optimizer.substrings.MIN_ROWS",
    "view_window_rows": "shoal.storage.views.aggregate._WINDOW_ROWS",
    "view_group_rows": "shoal.storage.views.aggregate._MIN_GROUP_ROWS",
    "view_slice_rows": "shoal.storage.views.build._SLICE_ROWS",
}


@pytest.fixture
def set_thresholds(monkeypatch):
    def set_all(**values):
        for name, value in values.items():
            monkeypatch.setattr(_THRESHOLDS[name], value)

    return set_all
