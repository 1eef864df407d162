"""`shoal advise`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shoal.capacity.units import parse_quantity
from shoal.cli import common
from shoal.cli.output import Format, note, print_csv, print_json, print_table, printable
from shoal.editlog.errors import InputError
from shoal.recovery.home import Home
from shoal.recovery.paths import HomePaths
from shoal.recovery.startup import require_home

if TYPE_CHECKING:
    from shoal.sql.advisor.proposals import Advice

_BAR_WIDTH = 30


def _read_statements(file: Path, database: str) -> list[tuple[str, str]]:
    from shoal.sql.parser.statements import split_statements

    try:
        texts = split_statements(file.read_text("utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"Cannot read {file}: {getattr(error, 'strerror', None) or 'it is not UTF-8'}. Give a file of SQL."
        ) from None
    statements = []
    for text in texts:
        if text[:4].upper() == "USE ":
            database = text[4:].strip(" `")
        statements.append((database, text))
    return statements


def _print_advice(advice: "Advice") -> None:
    for each in advice["tables"]:
        by_item = f", by the items of {each['exploded']}" if each["exploded"] else ""
        print(
            printable(f"{each['table']}{by_item}: {each['queries']:,} queries on {each['table_rows']:,} rows"),
            end="\n\n",
        )
        rows = [
            (d["dimension"], f"{d['uses']:,}", f"{d['values']:,}", "left out" if d["left_out"] else "")
            for d in each["dimensions"]
        ]
        print_table(("dimension", "uses", "values", ""), rows)
        chosen = {view["dimensions"] for view in each["views"]}
        print()
        curve = [
            (
                f"+ {p['added']}" if p["added"] else "no dimension",
                f"{p['rows']:,}",
                f"{p['coverage']:.0%}",
                "#" * round(_BAR_WIDTH * p["coverage"]) + ("  <- a view" if p["dimensions"] in chosen else ""),
            )
            for p in each["curve"]
        ]
        print_table(("a view with", "rows", "coverage", ""), curve, right={1, 2})
        for view in each["views"]:
            print("", *map(printable, f"{view['sql']};".split("\n")), sep="\n")
            if view["exists"]:
                print("-- It exists already.")
        print("" if each["views"] else f"\nNo view within {each['row_budget']:,} rows would help these queries.\n")
    print(f"The planner would answer {advice['coverage']:.0%} of these {advice['queries']:,} queries from these views.")


def advise(
    file: Annotated[Path | None, typer.Argument(help="SQL, with ; after each query. Default: the query log.")] = None,
    coverage: Annotated[
        str, typer.Option(metavar="80%", help="The share of the queries to answer from views.")
    ] = "80%",
    row_budget: Annotated[
        str | None, typer.Option(metavar="100M", help="For a table's views. Default: 8 times its rows.")
    ] = None,
    max_values: Annotated[int, typer.Option(min=1, help="Leave out dimensions with more values.")] = 500,
    is_applied: Annotated[bool, typer.Option("--apply", help="Create the views.")] = False,
    database: Annotated[str, typer.Option(help="Of the file's tables.")] = "main",
    home: common.HomeOption = None,
    server: common.ServerOption = None,
    output: common.FormatOption = Format.TABLE,
) -> None:
    """Propose materialized views for the queries that have been run."""
    from shoal.api.opening import start_engine
    from shoal.sql import query_log
    from shoal.sql.advisor import proposals as advice
    from shoal.sql.session import Session

    share = parse_quantity("--coverage", coverage.rstrip("% "), "80%")
    if not 0 < (share := share / 100 if share > 1 or "%" in coverage else share) <= 1:
        raise InputError(f"--coverage is a share such as 80%, not {coverage}.")
    budget = int(parse_quantity("--row-budget", row_budget, "100M")) if row_budget else None
    require_home(paths := HomePaths(common.require_home(home)))
    statements = _read_statements(file, database) if file else query_log.queries(paths)
    with (
        common.progress_on_stderr() as progress,
        start_engine(Home(paths.root, read_only=bool(server) or not is_applied), progress=progress) as engine,
    ):
        session = Session(engine, is_logged=False)
        found = advice.advise(session, statements, advice.Limits(share, budget, max_values), progress)
        views = [view for each in found["tables"] for view in each["views"]]
        if output is Format.JSON:
            print_json(found)
        elif output is Format.CSV:
            rows = [{**view, "table": each["table"]} for each in found["tables"] for view in each["views"]]
            print_csv(("table", "dimensions", "rows", "coverage", "exists", "sql"), rows)
        elif found["queries"]:
            _print_advice(found)
        else:
            note("No query aggregates one DUPLICATE table of this home. Run some reports, or give a file of SQL.")
        for line in found["notes"]:
            note(line)
        for view in [each for each in views if is_applied and not each["exists"]]:
            if server:
                common.connect(server, home).sql(view["sql"])
            else:
                session.sql(view["sql"], progress=progress)
            note(f"Done: {view['sql'].partition(' AS')[0]}.")
