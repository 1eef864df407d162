"""A result as HTML, from the templates in shoal/pages/templates/readout."""

from collections import Counter

from shoal.experiments import phrases
from shoal.experiments.report import charts
from shoal.experiments.result_types import (
    ResultBlock,
    ResultDict,
)
from shoal.pages.render import render

_MAX_OPEN_EXPERIMENTS = 3  # If there are more, each is folded under its verdicts.


def render_page(result: ResultDict) -> str:
    return _render("readout/page.html", result)


def render_fragment(result: ResultDict) -> str:
    """The same content, for a notebook to show within its own page."""
    return _render("readout/fragment.html", result)


def _render(template: str, result: ResultDict) -> str:
    return render(
        template,
        result=result,
        title=_title(result),
        general_warnings=_general_warnings(result),
        is_folded=len(result["experiments"]) > _MAX_OPEN_EXPERIMENTS,
        count_moves=_count_moves,
        phrases=phrases,
        charts=charts,
    )


def _title(result: ResultDict) -> str:
    [first, *others] = result["experiments"]
    return "A/B results" if others or first["name"] is None else f"Experiment {first['name']}"


def _general_warnings(result: ResultDict) -> list[str]:
    """The findings of health checks are left out, because each is shown beside its check."""
    findings: set[str] = set()
    for experiment in result["experiments"]:
        findings.update(*experiment["health"].values())
    return [warning for warning in result["warnings"] if warning not in findings]


def _count_moves(block: ResultBlock) -> dict[str, int]:
    """How many comparisons are better, and how many are worse. A verdict that none has is left out."""
    counts = Counter(figures.get("verdict") for groups in block["metrics"].values() for figures in groups.values())
    return {verdict: counts[verdict] for verdict in ("better", "worse") if counts[verdict]}
