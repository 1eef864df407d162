"""A result as HTML, from the templates in shoal/pages/templates/readout."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from shoal.experiments import decisions, phrases
from shoal.experiments.analysis.health import is_mismatched
from shoal.experiments.analysis.verdicts import ROLES
from shoal.experiments.report import charts
from shoal.experiments.result_types import ExperimentResult, ResultBlock, ResultDict, RunSettings
from shoal.pages.render import Frame, render

_MAX_OPEN_EXPERIMENTS = 3  # If there are more, each is folded under its decision.
_SHOWN_ELSEWHERE = ("metrics", "by_day", "hypothesis", "fail_on")


def render_page(result: ResultDict, frame: Frame | None = None) -> str:
    return _render("readout/page.html", result, frame)


def render_fragment(result: ResultDict) -> str:
    """The same content, for a notebook to show within its own page."""
    return _render("readout/fragment.html", result, None)


def render_content(result: ResultDict) -> str:
    """The content alone, for a page that has the style and a heading already."""
    return _render("readout/content.html", result, None)


def _render(template: str, result: ResultDict, frame: Frame | None) -> str:
    return render(
        template,
        frame=frame,
        result=result,
        title=_title(result),
        most_open=_MAX_OPEN_EXPERIMENTS,
        other_warnings=_other_warnings,
        count_moves=_count_moves,
        in_order=_in_order,
        shown_settings=_shown_settings,
        is_mismatched=is_mismatched,
        phrases=phrases,
        decisions=decisions,
        charts=charts,
    )


def _title(result: ResultDict) -> str:
    names = [*(each["name"] for each in result["experiments"]), *(each["name"] for each in result["absent"])]
    if len(names) == 1 and names[0] is not None:
        return f"Experiment {names[0]}"
    return result["settings"]["programme"] or "A/B results"


def _other_warnings(warnings: Sequence[str], experiments: Sequence[ExperimentResult]) -> list[str]:
    """The findings of health checks are left out, because each is shown beside its check."""
    findings = {finding for each in experiments for own in each["health"].values() for finding in own}
    return [warning for warning in warnings if warning not in findings]


def _count_moves(block: ResultBlock) -> dict[str, int]:
    """How many comparisons are better, and how many are worse. A verdict that none has is left out."""
    counts = Counter(figures.get("verdict") for groups in block["metrics"].values() for figures in groups.values())
    return {verdict: counts[verdict] for verdict in ("better", "worse") if counts[verdict]}


def _in_order(metrics: Iterable[str], settings: RunSettings) -> list[str]:
    """Primary metrics come first, and then guardrails."""
    return sorted(metrics, key=lambda name: ROLES.index(settings["metrics"][name]["role"]))


def _shown_settings(settings: RunSettings) -> Iterator[tuple[str, str]]:
    words = {
        "alpha": f"{100 * settings['alpha']:g}%",
        "expected_lift": phrases.percent(settings["expected_lift"]),
        "prior": "a lift of {:+.1%}, give or take {:.1%}".format(*settings["prior"] or (0, 0)),
        "accept_checks": ", ".join(settings["accept_checks"]),
    }
    for name, value in settings.items():
        if value and name not in _SHOWN_ELSEWHERE:
            title = "catalog position" if name == "position" else name.replace("_", " ")
            yield title, "yes" if value is True else words.get(name, str(value))
