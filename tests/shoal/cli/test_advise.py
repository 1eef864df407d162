import pytest

import shoal
from tools.report_workload import TABLE, TIERS, draw_reports, write_detail


@pytest.fixture
def home(tmp_path):
    with shoal.open(tmp_path / "home") as db:
        db.sql(TABLE)
        db.load("detail", write_detail(tmp_path, 0.002))
    return tmp_path / "home"


def test_advice_from_a_file_serves_queries_that_it_has_not_seen(home, cli, write):
    like = "SELECT sum(views) FROM detail WHERE exp_id LIKE '%154007%'"
    file = write("seen.sql", ";\r\n".join(["\ufeffUSE main", *(each.sql for each in draw_reports(1)), like, "SELEC 1"]))
    advice = cli("advise", file, "--home", home, "--format", "json", "--apply").json
    table = advice["tables"][0]
    assert {each["dimension"].strip("`") for each in table["dimensions"][:8]} == {"day", *TIERS[0]}
    assert {each["dimension"].strip("`") for each in table["dimensions"] if each["left_out"]} == TIERS[2].keys()
    assert (
        advice["coverage"] >= 0.8 and "find_in_set" in str(advice["notes"]) and "not be parsed" in str(advice["notes"])
    )
    with shoal.open(home) as db:
        stored = sorted(db.sql("SHOW MATERIALIZED VIEWS")["RowCount"].to_pylist())
        assert stored == pytest.approx([each["rows"] for each in table["views"]], rel=0.15)
        assert sum(stored) <= table["row_budget"]
        assert (
            sum(": chosen" in str(db.sql(f"EXPLAIN {each.sql}")[0].to_pylist()) for each in draw_reports(2, 100)) >= 80
        )
    again = cli("advise", file, "--home", home, "--apply")
    assert again.stdout.count("It exists already") == len(stored) and "Done" not in again.stderr


def test_advice_from_the_query_log_keeps_to_its_budget(home, cli):
    assert "No query aggregates" in cli("advise", "--home", home).stderr
    with shoal.open(home) as db:
        for keys in ["small_2"] * 3 + ["medium_100, medium_70"] * 2:
            db.sql(f"SELECT {keys}, avg(views) FROM detail WHERE small_3 = ? GROUP BY {keys}", ["v1"])
    outcome = cli("advise", "--home", home, "--row-budget", "100")
    assert "GROUP BY `small_3`, `small_2`;" in outcome.stdout and "answer 60% of these 5 queries" in outcome.stdout
    assert "less than 80%" in outcome.stderr and "#" * 18 + "  <- a view" in outcome.stdout
