"""A forecast as one HTML page, with no script and nothing to fetch."""

from html import escape
from string import Template

import numpy as np

from shoal.capacity.forecast import Forecast
from shoal.capacity.history import GROWTH_DAYS, Floats, to_date
from shoal.capacity.readout import chart_top, describe_date, facts
from shoal.capacity.units import format_bytes

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 890, 14, 330
_PAGE = Template("""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Capacity forecast: $name</title>
<style>
:root { color-scheme: light dark; --ink: #1c2430; --soft: #5b6675; --rule: #dde2e8; --paper: #fff;
  --line: #1f6fc5; --peak: #a86400; --limit: #c4302b }
@media (prefers-color-scheme: dark) { :root { --ink: #e6eaf0; --soft: #9aa5b4; --rule: #333c48; --paper: #14181e;
  --line: #6cb0f5; --peak: #e8ad4f; --limit: #f5817c } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 900px;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem; margin: 0 } h2 { font-size: 1.05rem; margin: 1.8rem 0 .4rem }
small, .soft, th { color: var(--soft); font-weight: normal }
.dates { display: flex; flex-wrap: wrap; gap: 1rem 3rem; margin: 1.2rem 0 }
.dates b { display: block; font-size: 1.6rem } .warning { border-left: 3px solid var(--peak); padding-left: .7rem }
table { border-collapse: collapse; width: 100% } th, td { text-align: left; padding: .3rem 1rem .3rem 0;
  border-top: 1px solid var(--rule); vertical-align: top } th { white-space: nowrap } .number { text-align: right }
svg { width: 100%; height: auto } svg text { fill: var(--soft); font-size: 12px }
polyline { fill: none; stroke-width: 2 } .grid { stroke: var(--rule) }
.history { stroke: var(--ink) } .expected { stroke: var(--line) } .band { fill: var(--line); opacity: .2 }
.peak { stroke: var(--peak); stroke-dasharray: 5 4 } .limit { stroke: var(--limit); stroke-width: 1.5 }
</style></head><body>
<h1>When does the frontend reach $limit?</h1><div class="soft">$name, with the $profile profile</div>
<div class="dates">$dates</div>$warnings
$chart
<h2>How this was worked out</h2><table>$facts</table>$notes
<h2>Top growers</h2>$growers
</body></html>
""")


def _svg(forecast: Forecast) -> str:
    top, first, last = chart_top(forecast), forecast.past_days[0], forecast.future_days[-1]

    def x(day: Floats | float) -> Floats:
        return np.asarray(_LEFT + (day - first) / (last - first) * (_RIGHT - _LEFT))

    def y(size: Floats | float) -> Floats:
        return np.asarray(_BOTTOM - np.minimum(size / top, 3) * (_BOTTOM - _TOP))

    def points(days: Floats, sizes: Floats) -> str:
        return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x(days), y(sizes), strict=True))

    def rule(kind: str, size: float) -> str:
        return f'<line class="{kind}" x1="{_LEFT}" x2="{_RIGHT}" y1="{y(size):.1f}" y2="{y(size):.1f}"/>'

    magnitude = 10 ** np.floor(np.log10(top / 4))
    step = next(each * magnitude for each in (1, 2, 5, 10) if top / (each * magnitude) <= 6)
    parts = [
        f'{rule("grid", size)}<text x="{_LEFT - 8}" y="{y(size) + 4:.1f}" text-anchor="end">{format_bytes(size)}</text>'
        for size in np.arange(0, top, step).tolist()
    ]
    for day, anchor in zip(np.linspace(first, last, 5).tolist(), ("start", *["middle"] * 3, "end"), strict=True):
        parts.append(f'<text x="{x(day):.1f}" y="{_BOTTOM + 20}" text-anchor="{anchor}">{to_date(day)}</text>')
    days, (low, steady, high, peak) = forecast.future_days, forecast.future_bytes
    lines = (("history", forecast.past_days, forecast.past_bytes), ("peak", days, peak), ("expected", days, steady))
    parts += [
        f'<clipPath id="plot"><rect y="{_TOP}" width="{_RIGHT}" height="{_BOTTOM - _TOP}"/></clipPath>',
        '<g clip-path="url(#plot)">',
        f'<polygon class="band" points="{points(days, low)} {points(days[::-1], high[::-1])}"/>',
        *(f'<polyline class="{kind}" points="{points(when, sizes)}"/>' for kind, when, sizes in lines),
        f"{rule('limit', forecast.limit_bytes)}</g>",
    ]
    keys = {"history": "history", "expected": "forecast and 90% band", "peak": "during a checkpoint", "limit": "limit"}
    for at, (kind, words) in zip((0, 110, 320, 510), keys.items(), strict=True):
        key_x, key_y = _LEFT + at, _BOTTOM + 46
        parts.append(f'<polyline class="{kind}" points="{key_x},{key_y} {key_x + 24},{key_y}"/>')
        parts.append(f'<text x="{key_x + 30}" y="{key_y + 4}">{words}</text>')
    return (
        f'<svg viewBox="0 0 900 390" role="img" aria-label="Memory over time, against the limit">{"".join(parts)}</svg>'
    )


def render_page(forecast: Forecast, name: str) -> str:
    summary = forecast.summary
    dates = (
        "<div><small>{}</small><b>{}</b><small>{}</small></div>".format(title, *describe_date(summary, prefix))
        for title, prefix in (("In steady running", ""), ("During a checkpoint", "peak_"))
    )
    growers = "".join(
        f'<tr><td>{escape(each["name"])}</td><td class="number">{each["tablets"]:,}</td>'
        f'<td class="number">{each["tablets_per_day"]:+,.1f}</td></tr>'
        for each in summary["top_growers"]
    )
    header = (
        f'<tr><th>name</th><th class="number">tablets</th><th class="number">a day, over {GROWTH_DAYS} days</th></tr>'
    )
    no_growers = '<p class="soft">This history shows none. Those kept by a home, or by shoal capacity sample, can.</p>'
    return _PAGE.substitute(
        name=escape(name),
        profile=summary["profile"],
        limit=format_bytes(forecast.limit_bytes),
        dates="".join(dates),
        warnings="".join(f'<p class="warning">{escape(each)}</p>' for each in summary["warnings"]),
        chart=_svg(forecast),
        facts="".join(f"<tr><th>{title}</th><td>{escape(text)}</td></tr>" for title, text in facts(summary)),
        notes="".join(f'<p class="soft">{escape(each)}</p>' for each in summary["notes"]),
        growers=f"<table>{header}{growers}</table>" if growers else no_growers,
    )
