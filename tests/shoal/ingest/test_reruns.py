"""Loading files and frames again: nothing is doubled, and nothing is skipped."""

import gzip
import os
import shutil
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import shoal
from shoal.api.database import Database
from shoal.catalog import expiry
from shoal.editlog import failpoints
from shoal.ingest.sources import open as opening
from shoal.recovery.home import Home

DAY_SECONDS = 86_400
UNIQUE = "CREATE TABLE t (k INT, v STRING) UNIQUE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 2"
LAYOUTS = {
    "by day": "AUTO PARTITION BY RANGE (date_trunc(day, 'day')) ()",
    "by month": "AUTO PARTITION BY RANGE (date_trunc(day, 'month')) ()",
    "listed": "AUTO PARTITION BY LIST (day) ()",
    "unpartitioned": "",
}


def values(db, column="v", table="t"):
    return sorted(db.read(table)[column].to_pylist())


def day_file(write, number, *rows):
    """Each row is a day of January and a value."""
    lines = [f"2026-01-{day:02},{value},{value}\n" for day, value in rows or [(number, number), (number, number + 50)]]
    return write(f"logs/d{number}.csv", "day,k,v\n" + "".join(lines))


def create(db, layout="by day", model="DUPLICATE"):
    db.sql(
        f"CREATE TABLE t (day DATE NOT NULL, k INT, v INT) {model} KEY(day, k) {LAYOUTS[layout]} "
        "DISTRIBUTED BY HASH(k) BUCKETS 2"
    )


def partition(db, at):
    return db.sql("SHOW PARTITIONS FROM t")["PartitionName"][at].as_py()


@pytest.fixture
def glob(tmp_path):
    return str(tmp_path / "logs/*")


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that have been opened."""
    names, open_file = [], opening.open_file
    monkeypatch.setattr(
        opening, "open_file", lambda file, options: names.append(file.path.name) or open_file(file, options)
    )
    return names


def test_a_nightly_glob_knows_its_files_after_their_labels_have_gone(tmp_path, write, glob):
    now = [time.time()]
    for night in range(1, 18):
        day_file(write, night)
        with Database(Home(tmp_path / "home", clock=lambda: now[0])) as db:
            assert db.load("t", glob).rows == 2
            assert len(db.read("t")) == 2 * night
        now[0] += DAY_SECONDS


def test_unchanged_files_are_not_opened_and_touched_ones_only_once(db, write, glob, opened):
    paths = [day_file(write, number) for number in (1, 2, 3)]
    time.sleep(0.02)
    db.load("t", glob)
    os.utime(paths[1])
    time.sleep(0.02)
    opened.clear()
    assert [db.load("t", glob).duplicate for _ in range(3)] == [True] * 3
    assert opened == ["d2.csv"]


def test_a_file_that_grows_is_corrected_and_starts_anew(db, write):
    db.load("t", path := write("d1.csv", "k,v\n1,10\n2,20\n"))
    assert db.load("t", write("d1.csv", "k,v\n1,10\n2,20\n3,30\n")).rows == 1
    write("d1.csv", "k,v\n1,10\n2,25\n3,30\n")
    with pytest.raises(shoal.InputError, match=r"d1.csv has changed.*--overwrite.*--again"):
        db.load("t", path)
    assert values(db) == [10, 20, 30]
    db.load("t", path, overwrite=True)
    assert db.load("t", path).duplicate
    db.load("t", write("d1.csv", "k,v\n4,40\n"))
    assert values(db) == [10, 25, 30, 40]


@pytest.mark.parametrize("later", ["k,v\n1,10\n2,20\n3,30\n", "k,v\n1,10\n", "k,v\n2,2\n5,50\n"])
def test_a_cut_off_line_a_lost_row_and_a_moving_window_are_refused(db, write, later):
    db.load("t", write("d.csv", "k,v\n1,10\n2,2"))
    with pytest.raises(shoal.InputError, match="has changed"):
        db.load("t", write("d.csv", later))


def test_again_settles_a_changed_file(db, write):
    db.load("t", write("d.csv", "k,v\n1,10\n2,20\n"))
    db.load("t", path := write("d.csv", "k,v\n1,10\n2,25\n"), again=True)
    assert db.load("t", path).duplicate
    assert values(db) == [10, 10, 20, 25]


def test_a_large_parquet_file_that_grows_adds_only_its_new_rows(db, tmp_path):
    for count in (200_001, 300_000):
        pq.write_table(pa.table({"v": range(count)}), tmp_path / "d.parquet")
        db.load("t", tmp_path / "d.parquet")
    assert values(db) == list(range(300_000))


def test_a_log_that_grows_and_is_rotated_and_gzipped(db, write, glob):
    log = write("logs/app.log", "k,v\n1,1\n")
    db.load("t", glob)
    write("logs/app.log.1.gz", gzip.compress(b"k,v\n1,1\n2,2\n"))
    log.write_text("k,v\n3,3\n")
    db.load("t", glob)
    assert db.load("t", glob).duplicate
    assert values(db) == [1, 2, 3]


@pytest.mark.parametrize("change", ["rename", "gzip", "gzip and keep", "zip and keep", "parquet", "save again"])
@pytest.mark.parametrize("is_first_night", [True, False])
def test_the_same_rows_in_another_form_add_nothing(db, write, glob, change, is_first_night):
    path = day_file(write, 1)
    if not is_first_night:
        db.load("t", glob)
    if change == "rename":
        path.rename(path.with_name("old.csv"))
    elif change.startswith("gzip"):
        write("logs/d1.csv.gz", gzip.compress(path.read_bytes()))
    elif change.startswith("zip"):
        with zipfile.ZipFile(path.with_suffix(".zip"), "w") as archive:
            archive.write(path, path.name)
    elif change == "parquet":
        pq.write_table(pyarrow.csv.read_csv(path), path.with_suffix(".parquet"))
    else:
        path.write_bytes(b"v;K;Day\r\n51;51;01 Jan 2026\r\n1;1;01 Jan 2026\r\n")
    if change in ("gzip", "parquet"):
        path.unlink()
    for _ in range(2):
        db.load("t", glob)
        assert values(db) == [1, 51]


def test_two_equal_files_count_twice_whether_they_come_together_or_not(db, write, glob):
    first = day_file(write, 1)
    db.load("apart", glob)
    shutil.copy(first, first.with_name("d2.csv"))
    for table in ("apart", "together") * 2:
        db.load(table, glob)
        assert values(db, table=table) == [1, 1, 51, 51]


def test_a_corrected_file_under_a_new_name_is_refused(db, write):
    rows = [(1, value) for value in range(100)]
    db.load("t", day_file(write, 1, *rows))
    with pytest.raises(shoal.InputError, match="repeats the rows of another file"):
        db.load("t", day_file(write, 2, *rows[:50], (1, 500), *rows[51:]))


@pytest.mark.parametrize("form", ["files", "glob", "one name", "frames"])
def test_on_off_and_on_again_are_three_writes_to_a_unique_table(db, write, glob, form):
    db.sql(UNIQUE)
    for number, state in enumerate(["on", "off", "on"]):
        path = write(f"logs/{0 if form == 'one name' else number}.csv", f"k,v\n1,{state}\n")
        source = {"glob": glob, "frames": pa.table({"k": [1], "v": [state]})}.get(form, path)
        assert [db.load("t", source).duplicate for _ in range(2)] == [False, True]
        assert values(db) == [state]


def test_a_renamed_old_file_does_not_undo_later_upserts(db, write):
    db.sql(UNIQUE)
    db.load("t", monday := write("mon.csv", "k,v\n1,on\n"))
    db.load("t", write("tue.csv", "k,v\n1,off\n"))
    assert db.load("t", monday.rename(monday.with_name("old.csv"))).duplicate


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model", ["DUPLICATE", "UNIQUE"])
def test_a_deleted_day_comes_back_from_every_file_that_had_rows_for_it(db, write, glob, layout, model):
    create(db, layout, model)
    day_file(write, 1)
    day_file(write, 2)
    day_file(write, 3, (3, 3), (2, 99))
    db.load("t", glob)
    db.sql("DELETE FROM t WHERE day = '2026-01-02'; DELETE FROM t WHERE k = 51; DELETE FROM t WHERE k = 3")
    assert db.load("t", glob).rows == 3
    assert db.load("t", glob).duplicate
    assert values(db) == [1, 2, 52, 99]


@pytest.mark.parametrize(
    "removal",
    [
        "ALTER TABLE t DROP PARTITION {}",
        "ALTER TABLE t DROP PARTITION {} FORCE",
        "TRUNCATE TABLE t PARTITION ({})",
        "TRUNCATE TABLE t",
        "DELETE FROM t WHERE day = '2026-01-01'",
        "DELETE FROM t WHERE v > 0",
    ],
)
@pytest.mark.parametrize("is_frame", [False, True])
def test_rows_that_were_removed_can_be_loaded_again(db, write, removal, is_frame):
    source = pyarrow.csv.read_csv(day_file(write, 1)) if is_frame else day_file(write, 1)
    db.load("t", source, partition_by="day")
    db.sql(removal.format(partition(db, 0)))
    assert [db.load("t", source).duplicate for _ in range(2)] == [False, True]
    assert values(db) == [1, 51]


@pytest.mark.parametrize("removal", ["ALTER TABLE t DROP PARTITION {}", "TRUNCATE TABLE t PARTITION ({})"])
def test_recovered_rows_are_not_loaded_again_even_after_a_rebucketing(db, write, glob, removal):
    day_file(write, 1)
    db.load("t", glob, partition_by="day", bucket_by="k", colocate_with="g")
    name = partition(db, 0)
    db.sql(f"""{removal.format(name)}; ALTER COLOCATE GROUP g SET ("buckets" = "2"); RECOVER PARTITION {name} FROM t""")
    assert db.load("t", glob).duplicate
    assert values(db) == [1, 51]


def test_a_nightly_glob_leaves_out_the_oldest_days_once_they_are_dropped(db, write, glob):
    create(db)
    oldest = day_file(write, 1)
    day_file(write, 2)
    db.load("t", glob)
    db.sql(f"ALTER TABLE t DROP PARTITION {partition(db, 0)}")
    day_file(write, 3)
    assert "stay out" in db.load("t", glob).guesses[0]
    assert db.load("t", glob).duplicate
    assert values(db) == [2, 3, 52, 53]
    assert db.load("t", oldest).rows == 2


def test_overwrite_replaces_the_partitions_that_the_input_has_in_one_commit(db, write, glob):
    create(db)
    day_file(write, 1)
    day_file(write, 2)
    db.load("t", glob)
    db.load("t", write("fixed.csv", "day,k,v\n2026-01-02,7,7\n2026-01-04,8,8\n"), overwrite=True)
    assert db.load("t", glob).duplicate
    with pytest.raises(shoal.InputError, match="line 3"):
        db.load("t", write("bad.csv", "day,k,v\n2026-01-01,7,7\n2026-01-01,x,8\n"), overwrite=True)
    assert values(db) == [1, 7, 8, 51]


def test_an_update_by_insert_overwrite_keeps_the_files_known(db, write):
    db.load("t", path := day_file(write, 1))
    db.sql("INSERT OVERWRITE TABLE t SELECT day, k, v + 1 FROM t")
    assert db.load("t", path).duplicate


def test_a_file_from_before_a_column_was_added_loads(db, write):
    create(db)
    db.sql("ALTER TABLE t ADD COLUMN c INT; ALTER TABLE t ADD COLUMN d INT DEFAULT '7'")
    db.load("t", day_file(write, 1, (1, 1)))
    assert db.sql("SELECT v, c, d FROM t").to_pylist() == [{"v": 1, "c": None, "d": 7}]
    with pytest.raises(shoal.InputError, match="lacks c and adds cc"):
        db.load("t", write("typo.csv", "day,k,v,cc\n2026-01-01,1,1,1\n"))


def test_rival_loads_of_one_glob_add_it_once(db, write, glob):
    for number in range(1, 6):
        day_file(write, number)
    with ThreadPoolExecutor(4) as pool:
        receipts = list(pool.map(lambda _: db.load("t", glob), range(4)))
    assert sorted(each.duplicate for each in receipts) == [False, True, True, True]
    assert len(db.read("t")) == 10


def test_only_old_frames_beyond_the_latest_are_forgotten(tmp_path, write, monkeypatch):
    monkeypatch.setattr(expiry, "KEPT_FRAME_COUNT", 2)
    now, path = [time.time()], day_file(write, 9)
    frames = [pa.table({"day": [date(2026, 1, 1)], "k": [0], "v": [number]}) for number in range(3)]
    with Database(Home(tmp_path / "home", clock=lambda: now[0])) as db:
        for source in (path, *frames):
            db.load("t", source)
        db.maintain()
        assert db.load("t", frames[0]).duplicate
        now[0] += 8 * DAY_SECONDS
        db.maintain()
        assert [db.load("t", each).duplicate for each in (path, *frames[::-1])] == [True, True, True, False]


def span(day, start, stop):
    return [(day, value) for value in range(start, stop)]


@pytest.mark.parametrize("change", ["corrected beside", "joined", "split", "cumulative"])
def test_files_that_repeat_loaded_rows_stop_a_glob(db, write, glob, change):
    first, second = span(1, 0, 60), span(2, 100, 160)
    paths = day_file(write, 1, *first), day_file(write, 2, *second)
    db.load("t", glob)
    new = {
        "corrected beside": [[*first[1:], (1, 999)]],
        "joined": [first + second],
        "split": [first[:20], first[20:40], first[40:]],
        "cumulative": [second + span(3, 200, 260)],
    }[change]
    for path in paths if change in ("joined", "split") else ():
        path.unlink()
    for number, rows in enumerate(new, 3):
        day_file(write, number, *rows)
    with pytest.raises(shoal.InputError, match=r"repeats the rows.*--overwrite"):
        db.load("t", glob)
    assert len(db.read("t")) == 120


@pytest.mark.parametrize("packing", ["gzip", "zip"])
def test_a_twin_is_remembered_and_neither_undoes_nor_doubles_later_rows(db, write, glob, opened, packing):
    db.sql(UNIQUE)
    first = write("logs/1.csv", "k,v\n1,on\n")
    if packing == "gzip":
        write("logs/1.csv.gz", gzip.compress(first.read_bytes()))
    else:
        with zipfile.ZipFile(first.with_suffix(".zip"), "w") as archive:
            archive.write(first, first.name)
    write("logs/2.csv", "k,v\n1,off\n")
    time.sleep(0.02)
    for table in ("t", "plain"):
        db.load(table, glob)
        opened.clear()
        assert db.load(table, glob).duplicate and opened == []
    first.write_text("k,v\n1,on\n2,new\n")
    for table in ("t", "plain") * 2:
        db.load(table, glob)
    assert (values(db), values(db, table="plain")) == (["new", "off"], ["new", "off", "on"])


def test_a_file_of_many_days_that_has_grown_refills_only_what_is_missing(db, write, glob):
    create(db, "by month")
    text = "day,k,v\n" + "".join(f"{date(2026, 1, 1) + timedelta(at)},{at},{at}\n" for at in range(121))
    for more in ("", "2026-04-01,999,999\n"):
        write("logs/a.csv", text + more)
        db.load("t", glob)
    db.sql(f"ALTER TABLE t DROP PARTITION {partition(db, 1)}")
    db.load("t", glob)
    assert values(db) == [*range(121), 999]


def test_after_a_column_is_dropped_a_file_is_known_by_its_bytes_or_refused(db, write, glob):
    first, _ = day_file(write, 1), day_file(write, 2)
    db.load("t", glob)
    db.sql("ALTER TABLE t DROP COLUMN v")
    write("logs/d1.csv.1.gz", gzip.compress(first.read_bytes()))
    day_file(write, 1, (3, 3))
    assert db.load("t", glob, exclude=["v"]).rows == 1
    day_file(write, 2, (2, 2), (2, 52), (2, 99))
    with pytest.raises(shoal.InputError, match="has changed"):
        db.load("t", glob, exclude=["v"])


def test_rows_that_are_appended_during_the_first_load_come_with_the_next(db, write):
    path = day_file(write, 1)

    def append(name, file):
        if name == "disk.before_sync" and file.suffix == ".parquet" and ",7,7" not in path.read_text():
            path.write_text(path.read_text() + "2026-01-01,7,7\n")

    with failpoints.intercept(append):
        assert db.load("t", path).rows == 2
    db.load("t", path)
    assert values(db) == [1, 7, 51]


def test_a_backfill_does_not_move_a_key_back_to_its_old_day(db, write, glob):
    db.sql("CREATE TABLE t (k INT, day DATE, v INT) UNIQUE KEY(k)")
    day_file(write, 1, (1, 1), (1, 2))
    write("logs/d2.csv", "day,k,v\n2026-01-02,1,9\n")
    db.load("t", glob)
    db.sql("DELETE FROM t WHERE day = '2026-01-01'")
    db.load("t", glob)
    assert values(db) == [9]


def test_a_wholly_corrected_file_can_overwrite_again_and_again_beside_others(db, write, glob):
    create(db)
    day_file(write, 1)
    day_file(write, 2, (1, 2))
    db.load("t", glob)
    for _ in range(2):
        db.load("t", day_file(write, 1, (1, 1000)), overwrite=True)
        db.load("t", glob)
        assert values(db) == [2, 1000]


def test_retention_by_delete_outlasts_a_night_without_files(db, write, glob):
    for number in (1, 2, 3):
        day_file(write, number)
    db.load("t", glob)
    db.sql("DELETE FROM t WHERE day < '2026-01-03'")
    assert db.load("t", glob).duplicate


def test_a_file_whose_partition_is_gone_stops_no_glob(db, write, glob):
    db.sql("""CREATE TABLE t (day DATE NOT NULL, k INT, v INT) DUPLICATE KEY(day)
        PARTITION BY RANGE(day) (FROM ('2026-01-01') TO ('2026-01-09') INTERVAL 1 DAY)""")
    _, second, _ = (day_file(write, number) for number in (1, 2, 3))
    db.load("t", glob)
    db.sql(f"ALTER TABLE t DROP PARTITION {partition(db, 1)}")
    write("logs/rotated.gz", gzip.compress(second.read_bytes()))
    second.unlink()
    day_file(write, 4)
    assert db.load("t", glob).rows == 2
    db.sql("ALTER TABLE t ADD PARTITION back VALUES [('2026-01-02'), ('2026-01-03'))")
    db.load("t", glob)
    assert values(db) == [1, 2, 3, 4, 51, 52, 53, 54]
