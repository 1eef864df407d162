"""Arrow's threads must have let go of Python's objects before the interpreter shuts down."""

import threading

from shoal.ingest.sources import delimited


def test_exit_waits_for_a_handler_that_another_thread_still_holds(monkeypatch):
    monkeypatch.setattr(delimited, "_PARSER_EXIT_SECONDS", 60)
    monkeypatch.setattr(delimited, "_JUDGES", type(delimited._JUDGES)())
    held = [delimited._judge(",")]
    threading.Timer(0.05, held.clear).start()
    delimited._wait_for_parsers()
    assert not held
