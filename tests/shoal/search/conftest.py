import pytest


@pytest.fixture
def rows(db):
    return lambda sql, *parameters: [tuple(row.values()) for row in db.sql(sql, parameters).to_pylist()]


@pytest.fixture
def plan(db):
    return lambda sql, *parameters: "\n".join(db.sql(f"EXPLAIN {sql}", parameters)[0].to_pylist())


@pytest.fixture
def small_segments(monkeypatch):
    """A few hundred rows then make several row groups, segments and pages of terms, whose bounds do not line up."""
    monkeypatch.setattr("shoal.storage.format.writer._KEYED_GROUP_ROWS", 70)
    monkeypatch.setattr("shoal.search.indexes.segments.SEGMENT_ROWS", 100)
    monkeypatch.setattr("shoal.search.indexes.segments._ADDED_BYTES", 2000)
    monkeypatch.setattr("shoal.search.indexes.inverted._PAGE_LENGTH", 5)
