"""`shoal sql`, also at a real terminal."""

import os
import pty
import select
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import shoal
from shoal.storage import work_log

ENDLESS = "SELECT count(*) FROM numbers('number' = '99999999999999') WHERE md5(number) = ''"


def test_formats_errors_and_reading_beside_a_writer(cli, tmp_path):
    home = ("--home", tmp_path / "home")
    made = cli(
        "sql", *home, "-- a comment\nCREATE TABLE t AS SELECT -1.50 AS n, '=1' AS s, NULL AS z, date '2024-01-31' AS d"
    )
    assert (made.stdout, made.stderr) == ("", "Done: 1 row.\n")
    with shoal.open(home[1]):
        assert cli("sql", *home, "SELECT * FROM t", "--format=json").json == [
            {"n": "-1.50", "s": "=1", "z": None, "d": "2024-01-31"}
        ]
        assert cli("sql", *home, "SELECT * FROM t", "--format=csv").stdout == "n,s,z,d\n-1.50,'=1,,2024-01-31\n"
        assert cli("sql", *home, "SELECT n, z FROM t").stdout == "    n     z\n-----  ----\n-1.50  NULL\n"
    failed = cli("sql", *home, "SELECT\n  nope FROM t")
    assert failed.returncode == 2 and failed.stderr.endswith("Line 2, column 3:\n  nope FROM t\n  ^^^^\n")


def test_the_query_log_can_be_queried_and_is_bounded(db, monkeypatch):
    db.sql("CREATE TABLE t (k STRING); INSERT INTO t VALUES ('secret'), ('x'); SELECT * FROM t LIMIT 1")
    with pytest.raises(shoal.InputError):
        db.sql("SELECT nope FROM t")
    log = db.sql("SELECT * FROM information_schema.query_log").to_pylist()
    assert [(each["kind"], each["return_rows"], bool(each["error"])) for each in log[2:]] == [
        ("Query", 1, False),
        ("Query", 0, True),
    ]
    assert log[2]["stmt"] == "SELECT * FROM t LIMIT 1" and log[2]["scan_rows"] == 2 and "secret" not in str(log)
    monkeypatch.setattr(work_log, "MAX_FILE_BYTES", 3000)
    for _ in range(60):
        db.sql("SYNC")
    assert 5 < len(db.sql("SELECT * FROM information_schema.query_log")) < 30
    assert db.sql("SELECT column_name FROM information_schema.columns WHERE table_name = 't'")[0].to_pylist() == ["k"]


def test_another_thread_can_cancel_a_query(db):
    session, is_over = db.session(), threading.Event()

    def cancel():
        while not is_over.wait(0.05):
            session.cancel()

    (thread := threading.Thread(target=cancel)).start()
    with pytest.raises(shoal.InputError, match="cancelled"):
        session.sql(ENDLESS)
    is_over.set()
    thread.join()
    assert session.sql("SELECT 1")[0].to_pylist() == [1]


def test_the_prompt_has_several_lines_history_and_ctrl_c(tmp_path):
    def converse(*turns):
        ours, theirs = pty.openpty()
        program = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY); import shoal.__main__"
        command = [sys.executable, "-c", program, "sql", "--home", str(tmp_path / "home")]
        environment = os.environ | {"XDG_STATE_HOME": str(tmp_path), "TERM": "dumb"}
        with subprocess.Popen(
            command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment, start_new_session=True
        ) as process:
            try:
                for typed, awaited in (("", "main> "), *turns):
                    os.write(ours, typed.encode())
                    shown = ""
                    while not all(each in shown for each in awaited.split("|")):
                        assert select.select([ours], [], [], 90)[0], shown
                        shown += os.read(ours, 9999).decode()
                    # Python's readline overlooks a Ctrl-C between printing a prompt and waiting for a key.
                    while shown.endswith("> ") and "State:\tR" in Path(f"/proc/{process.pid}/status").read_text():
                        os.sched_yield()
                os.write(ours, b"exit\n")
                assert process.wait(60) == 0
            finally:
                process.kill()

    converse(
        ("CREATE TABLE t AS\n", "...> "),
        ("SELECT 'a;\n", "...> "),
        ("b' AS s, number AS n FROM numbers('number' = '9');\n", "Done: 9 rows.|main> "),
        ("SELECT nope;\n", "^^^^|main> "),
        ("SELECT half\n", "...> "),
        ("\x03", "Cancelled.|main> "),
        (f"SELECT 'started'; {ENDLESS};\n", "1 row."),
        ("\x03", "Cancelled.|main> "),
        ("SELECT 6 * 7 * count(*) FROM t;\n", "378|main> "),
    )
    converse(("\x10\n", "378|main> "))
