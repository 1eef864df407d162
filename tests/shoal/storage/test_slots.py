"""Each user has one slot, whatever fails on the way."""

import json
import re

import numpy as np
import pyarrow as pa
import pytest

import shoal
from shoal.storage.dictionary import slots


def count_assigned_events(db):
    return db.ab("asg", "ev", unit="uid", metrics={"n": "count(*)"}).rows["events"]["used"]


@pytest.fixture
def db(db):
    db.load("ev", pa.table({"uid": [1], "item": [1]}), bucket_by="uid", colocate_with="users", buckets=1)
    db.load("asg", pa.table({"uid": [1], "grp": ["A"]}), colocate_with="users")
    return db


def test_the_slot_of_a_failed_load_is_not_given_to_two_users(db, cli):
    db.sql("CREATE MATERIALIZED VIEW v AS SELECT uid, bitmap_union(to_bitmap(item)) FROM ev GROUP BY uid")
    with pytest.raises(shoal.InputError):
        db.load("ev", pa.table({"uid": [100], "item": [-1]}))
    db.sql("INSERT INTO asg VALUES (101, 'A')")
    db.load("ev", pa.table({"uid": [100], "item": [1]}))
    assert count_assigned_events(db) == 1
    assert cli("meta", "verify", "--home", db.catalog.paths.root).returncode == 0


def test_verify_finds_a_shared_slot_and_its_cure_works(db, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(slots.Dictionary, "_look_up", lambda _, bucket, keys: np.zeros(len(keys), "i4"))
        db.load("ev", pa.table({"uid": [100], "item": [1]}))
    assert count_assigned_events(db) == 2

    verified = cli("meta", "verify", "--home", db.catalog.paths.root, "--format", "json")
    [problem] = json.loads(verified.stdout)["problems"]
    assert verified.returncode == 1
    assert "main.ev have another user's slot" in problem

    db.sql(re.search(r"ALTER .*\)", problem)[0])
    assert count_assigned_events(db) == 1
    assert cli("meta", "verify", "--home", db.catalog.paths.root).returncode == 0
