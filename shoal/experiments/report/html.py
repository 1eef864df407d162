"""A result as HTML, with no script and nothing to fetch. All text passes through `_tag`, which escapes it."""

from collections.abc import Iterable, Iterator, Mapping
from html import escape
from typing import Any

from shoal.experiments import phrases
from shoal.experiments.report import charts

_OPEN_EXPERIMENTS = 3  # more are folded, under their verdicts
# Scoped to one element, since a notebook shows it among other things.
_STYLE = """
.shoal { --ink: #1c2430; --soft: #5b6675; --rule: #dde2e8; --paper: #fff; --line: #1f6fc5; --better: #12793f;
  --worse: #c4302b; --unclear: #6b7686; color: var(--ink); background: var(--paper); max-width: 1060px;
  margin: 0 auto; padding: 1.2rem; font: 14px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
@media (prefers-color-scheme: dark) { .shoal { --ink: #e6eaf0; --soft: #9aa5b4; --rule: #333c48; --paper: #14181e;
  --line: #6cb0f5; --better: #5fd08d; --worse: #f5817c; --unclear: #9aa5b4 } }
.shoal h1 { font-size: 1.5rem; margin: 0 } .shoal h2 { font-size: 1.2rem; margin: 1.6rem 0 .4rem }
.shoal h3 { font-size: 1rem; margin: 1.4rem 0 .3rem } .shoal p { margin: .3rem 0 }
.shoal small, .shoal .soft, .shoal th { color: var(--soft); font-weight: normal } .shoal small { display: block }
.shoal .better { color: var(--better) } .shoal .worse { color: var(--worse) } .shoal .unclear { color: var(--unclear) }
.shoal .cards { display: flex; flex-wrap: wrap; gap: .8rem; margin: .8rem 0 }
.shoal .card { flex: 1 1 15rem; border: 1px solid var(--rule); border-left: 4px solid; border-radius: 5px;
  padding: .5rem .9rem } .shoal .card b { font-size: 1.3rem } .shoal .card p { color: var(--ink) }
.shoal .scroll { overflow-x: auto } .shoal table { border-collapse: collapse; width: 100%; color: inherit;
  font-size: inherit; font-variant-numeric: tabular-nums } .shoal tr { background: none }
.shoal th, .shoal td { text-align: left; padding: .3rem .8rem .3rem 0; vertical-align: top; overflow-wrap: break-word }
.shoal .first td, .shoal .facts td { border-top: 1px solid var(--rule) } .shoal .facts td:first-child { width: 11rem }
.shoal td.number, .shoal th.number { text-align: right } .shoal td.number { white-space: nowrap }
.shoal summary { cursor: pointer; padding: .35rem 0; border-top: 1px solid var(--rule) }
.shoal .bar { display: block; fill: currentColor } .shoal .bar rect { opacity: .35 }
.shoal .zero { stroke: var(--soft) } .shoal .grid { stroke: var(--rule) }
.shoal .charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(17rem, 1fr)); gap: .6rem 1.2rem }
.shoal figure { margin: 0 } .shoal .days { width: 100% } .shoal .days text { fill: var(--soft); font-size: 11px }
.shoal polygon { fill: var(--line); stroke: var(--line); opacity: .22 } .shoal .days circle { fill: var(--soft) }
.shoal polyline { fill: none; stroke: var(--line); stroke-width: 2 }
"""
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>:root { color-scheme: light dark; background: #fff }
@media (prefers-color-scheme: dark) { :root { background: #14181e } }</style>
"""


class _Html(str):
    """Markup, as opposed to text."""


def _tag(name: str, *content: str, kind: str = "") -> _Html:
    inside = "".join(each if isinstance(each, _Html) else escape(each) for each in content)
    return _Html(f'<{name} class="{kind}">{inside}</{name}>' if kind else f"<{name}>{inside}</{name}>")


def _facts(rows: Iterable[Iterable[str]]) -> _Html:
    return _tag("table", *(_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows), kind="facts")


def _effect_cells(figures: dict[str, Any], reach: float) -> list[_Html]:
    if "difference" not in figures:
        return [_tag("td")] * 6
    saved = figures.get("variance_saved")
    adjusted = [] if saved is None or figures["covariate_p"] is None else [_tag("small", f"CUPED saves {saved:.0%}")]
    possible = phrases.metric_verdict(figures).partition(": ")[2]
    return [
        _tag(
            "td",
            phrases.percent(figures["lift"]),
            _tag("small", phrases.number(figures["difference"], "+")),
            kind="number",
        ),
        _tag("td", phrases.span(figures["lift_interval"], figures["interval"]), *adjusted, kind="number"),
        _tag("td", _Html(charts.interval_bar(figures, reach))),
        _tag(
            "td",
            phrases.p_value(figures["p_holm"]),
            _tag("small", f"raw {phrases.p_value(figures['p'])}"),
            kind="number",
        ),
        _tag("td", phrases.percent(figures["detectable_lift"], ""), kind="number"),
        _tag("td", _tag("b", figures["verdict"], kind=figures["verdict"]), _tag("small", possible)),
    ]


def _scorecard(block: dict[str, Any], definitions: Mapping[str, Any]) -> _Html:
    every = [figures for groups in block["metrics"].values() for figures in groups.values()]
    reach = charts.round_reach(end for figures in every for end in figures.get("lift_interval") or ())
    titles = ("metric", "group", "users", "value", "lift", "95% interval", f"within ±{100 * reach:g}%", "Holm's p")
    header = [_tag("th", title, kind="number" if at in (2, 3, 4, 5, 7) else "") for at, title in enumerate(titles)]
    rows = [_tag("tr", *header, _tag("th", "detectable", kind="number"), _tag("th", "verdict"))]
    for metric, groups in block["metrics"].items():
        for at, (group, figures) in enumerate(groups.items()):
            name = (
                [] if at else [_tag("b", metric), _tag("small", ", ".join(phrases.metric_notes(definitions[metric])))]
            )
            compared = [_tag("small", f"adjusted: {means}")] if (means := phrases.compared_means(figures)) else []
            numbers = (
                _tag("td", f"{figures['users']:,}", kind="number"),
                _tag("td", phrases.number(figures["mean"]), *compared, kind="number"),
            )
            cells = [_tag("td", *name), _tag("td", group), *numbers, *_effect_cells(figures, reach)]
            rows.append(_tag("tr", *cells, kind="" if at else "first"))
    return _tag("div", _tag("table", *rows), kind="scroll")


def _sample_ratio(block: dict[str, Any], experiment: dict[str, Any]) -> str:
    return f"Users: {phrases.sizes(block)} (p {phrases.p_value(block['srm_p'])}, {phrases.planned(experiment)})."


def _health(experiment: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    for check, (title, passed, _) in phrases.CHECKS.items():
        if reason := experiment["not_checked"].get(check):
            yield title, _tag("b", "not checked", kind="unclear"), f"{reason.capitalize()}."
        elif (findings := experiment["health"].get(check)) is not None:
            status = _tag("b", "ok", kind="better")
            if findings:
                status = _tag("b", "failed" if check in experiment["failed_checks"] else "look into this", kind="worse")
            lines = (
                [*findings, _sample_ratio(experiment, experiment)] if check == "sample_ratio" else findings or [passed]
            )
            yield title, status, _tag("div", *(_tag("div", each) for each in lines))
    yield "Activity", "", f"{experiment['share_with_events']:.1%} of the users have an event that counts."


def _experiment(experiment: dict[str, Any], settings: dict[str, Any]) -> Iterator[_Html]:
    cards = (
        _tag("div", _tag("small", f"{group} against {experiment['control']}"), _tag("b", each["verdict"]),
             _tag("p", each["reason"]), kind=f"card {each['verdict']}")
        for group, each in experiment["verdicts"].items()
    )  # fmt: skip
    yield _tag("div", *cards, kind="cards")
    yield from (_tag("h3", "Health checks"), _facts(_health(experiment)))
    yield from (_tag("h3", "Scorecard"), _scorecard(experiment, settings["metrics"]))
    yield from (_tag("p", each, kind="soft") for each in (*phrases.caps(experiment), *phrases.other_tests(experiment)))
    days, compared = experiment.get("days", ()), experiment["verdicts"]
    drawn = "".join(
        charts.effect_over_time(days, metric, each) for metric in experiment["metrics"] for each in compared
    )
    if drawn:
        yield _tag("h3", "Effects over time")
        yield _tag("p", "The line and band are the lift so far and its interval. Dots are single days.", kind="soft")
        yield _tag("div", _Html(drawn), kind="charts")
    if experiment["splits"]:
        yield _tag("h3", "Splits")
    for split in experiment["splits"]:
        verdicts = [each.get("verdict") for groups in split["metrics"].values() for each in groups.values()]
        moved = [_tag("span", f" {verdicts.count(v)} {v}.", kind=v) for v in ("better", "worse") if v in verdicts]
        if "sample_ratio" in split["failed_checks"]:
            moved.append(_tag("span", " Sample ratio mismatch.", kind="worse"))
        title = _tag("summary", _tag("b", phrases.split_title(split)), f" {_sample_ratio(split, experiment)}", *moved)
        yield _tag("details", title, _scorecard(split, settings["metrics"]))


def _rows(rows: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for side, account in reversed(rows.items()):
        dropped = (_tag("small", f"{n:,} {phrases.REASONS[reason]}") for reason, n in account["dropped"].items())
        yield side, _tag("div", f"{account['read']:,} read, {account['used']:,} used", *dropped)


def _settings(result: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in result["settings"].items():
        if value and name not in ("metrics", "by_day"):
            yield name.replace("_", " "), "yes" if value is True else str(value)
    for name, each in result["settings"]["metrics"].items():
        notes = [*phrases.metric_notes(each), *[f"adjusted by {each['covariate']}"] * bool(each["covariate"])]
        yield f"metric {name}", _tag("div", _tag("code", each["sql"]), _tag("small", "; ".join(notes)))
    if result["guesses"]:
        yield "guessed", "; ".join(result["guesses"])


def _title(result: Mapping[str, Any]) -> str:
    [first, *others] = result["experiments"]
    return "A/B results" if others or first["name"] is None else f"Experiment {first['name']}"


def render_fragment(result: Mapping[str, Any]) -> str:
    experiments, settings = result["experiments"], result["settings"]
    placed = {finding for each in experiments for findings in each["health"].values() for finding in findings}
    parts = [_tag("h1", _title(result)), _tag("p", phrases.method(settings), kind="soft")]
    parts += [_tag("p", each, kind="worse") for each in result["warnings"] if each not in placed]
    for each in experiments:
        body = _experiment(each, settings)
        if len(experiments) > _OPEN_EXPERIMENTS:
            verdicts = (
                _tag("span", f" {group}: {v['verdict']}.", kind=v["verdict"]) for group, v in each["verdicts"].items()
            )
            flag = [_tag("span", " See its health checks.", kind="worse")] * any(each["health"].values())
            parts.append(_tag("details", _tag("summary", _tag("b", each["name"]), *verdicts, *flag), *body))
        else:
            parts += [*[_tag("h2", f"Experiment {each['name']}")] * (len(experiments) > 1), *body]
    parts += [_tag("h2", "Rows"), _facts(_rows(result["rows"])), _tag("h2", "Settings"), _facts(_settings(result))]
    return f"<style>{_STYLE}</style>{_tag('div', *parts, kind='shoal')}"


def render_page(result: Mapping[str, Any]) -> str:
    return f"{_HEAD}{_tag('title', _title(result))}</head><body>{render_fragment(result)}</body></html>\n"
