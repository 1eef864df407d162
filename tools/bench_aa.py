"""False alarms in A/A experiments, and power beside Welch's test. --scale changes the number of runs."""

from collections import defaultdict
from pathlib import Path

import shoal
from tools import aa_decisions, aa_designs
from tools.aa_designs import Rates, Values, click_rate, conversion, lognormal, simulate
from tools.measure import report, run_benchmarks, say

RUN_COUNT = 4000
MEANS = [
    *map(conversion, (0.001, 0.01, 0.1, 0.5)),
    *map(lognormal, (0.5, 1, 2)),
    *(lognormal(sigma, 0.05) for sigma in (0.5, 1, 2)),
]
USER_COUNTS = (4, 10, 30, 100, 1000, 10_000, 100_000, 1_000_000)
SHARES = (0.5, 0.2, 0.1, 0.05, 0.01)
RATIO_SIZES = ((4, 4), (6, 6), (10, 10), (15, 15), (30, 30), (10, 4), (30, 4), (30, 10), (1000, 1000), (9900, 100))


def cells() -> list[tuple[Values, tuple[int, int]]]:
    """A group has at least two users. A million take long, and have only the two extreme splits."""
    sizes = [
        (count - round(count * share), round(count * share))
        for count in USER_COUNTS
        for share in (SHARES if count < 1_000_000 else (SHARES[0], SHARES[-1]))
        if count * share >= 2
    ]
    ratios = [(click_rate(sigma), each) for sigma in (0.3, 1, 2) for each in RATIO_SIZES]
    return [*((values, each) for values in MEANS for each in sizes), *ratios]


def false_alarms(folder: Path, scale: float) -> None:
    found: dict[str, list[tuple[Rates, tuple[int, int]]]] = defaultdict(list)
    for values, sizes in cells():
        rates = simulate(values, sizes, round(RUN_COUNT * scale))
        say(f"{values.name}, {sizes[0]:,} against {sizes[1]:,}: {rates.ours:.2%}; Welch {rates.welch:.2%}")
        found[values.name].append((rates, sizes))
    rows = []
    for name, own in found.items():
        (rates, sizes), welch = max(own), max(rates.welch for rates, _ in own)
        at_odds = sum(rates.at_odds for rates, _ in own)
        rows.append(
            (name, len(own), f"{rates.ours:.1%}", f"{sizes[0]:,}, {sizes[1]:,}", f"{welch:.1%}", f"{at_odds:.0%}")
        )
    report("False alarms", ("values", "cells", "worst", "its groups", "Welch's worst", "interval at odds with p"), rows)


def power(folder: Path, scale: float) -> None:
    shares, missed = defaultdict(list), defaultdict(list)
    for values, sizes in cells():
        if sum(sizes) == USER_COUNTS[-1] and not values.name.startswith("conversion"):
            continue
        is_well_behaved = aa_designs.is_well_behaved(values, sizes)
        size = aa_designs.findable_lift(values, sizes) if is_well_behaved else 0.5
        for lift in (-size, size):
            rates = simulate(values, sizes, round(RUN_COUNT * scale), lift)
            say(f"{values.name}, {sizes[0]:,} against {sizes[1]:,}, lift {lift:+.1%}: {rates}")
            missed[values.name].append(rates.missed)
            if is_well_behaved:
                shares[values.name].append(rates.ours / rates.welch)
    rows = [
        (name, len(shares[name]) // 2, f"{min(shares[name]):.1%}" if shares[name] else "-", f"{1 - max(own):.1%}")
        for name, own in missed.items()
    ]
    report("With an effect", ("values", "well-behaved cells", "least share of Welch's power", "least coverage"), rows)


def whole_runs(folder: Path, scale: float) -> None:
    rows = []
    for user_count in (300, 3000):
        for design in aa_designs.designs(user_count):
            rates = aa_designs.simulate_runs(design, user_count, round(RUN_COUNT * scale))
            say(f"{design.name}, {user_count:,} users: {rates}")
            others = [f"{rates.pop(name):.1%}" for name in ("any verdict", "failed check")]
            worst = max(rates, key=rates.__getitem__)
            rows.append((design.name, f"{user_count:,}", f"{rates[worst]:.1%}", worst, *others))
    report(
        "False alarms of whole runs", ("design", "users", "worst", "its metric", "any verdict", "failed check"), rows
    )


def event_quantiles(folder: Path, scale: float) -> None:
    rows = []
    for user_count in (30, 300, 3000):
        for shape in ((0.3, 0.0), (1.2, 0.3), (1.2, 0.8), (1.2, 0.3, True)):
            design = aa_designs.Latencies(user_count, *shape)
            found = aa_designs.event_quantile_coverage(design, round(RUN_COUNT / 2 * scale)).values()
            rows.append((*design, *(f"{covered:.1%} of {tested:.0%}" for tested, covered in found)))
            say(str(rows[-1]))
    header = ("users a group", "activity's sigma", "user's share", "rounded", *map(str, aa_designs.LEVELS))
    report("Coverage of a quantile over events, of the runs with an interval", header, rows)


def decisions(folder: Path, scale: float) -> None:
    rows, run_count = [], round(RUN_COUNT * scale)
    with shoal.open(folder / "decisions") as db:
        for name, trial in aa_decisions.TRIALS.items():
            rows.append((name, f"{trial.most:.1%}", f"{aa_decisions.error_rate(db, trial, run_count):.1%}"))
            say(str(rows[-1]))
        rows.append(
            ("interaction, 1,000 users", "5.0%", f"{aa_decisions.interaction_rate(db, 1000, run_count // 2):.1%}")
        )
    report("Errors of decisions", ("design", "promised", "measured"), rows)


def planning(folder: Path, scale: float) -> None:
    rows = []
    with shoal.open(folder / "planning") as db:
        for name, plan in aa_decisions.PLANS.items():
            rows.append((name, f"{aa_decisions.power_found(db, plan, round(RUN_COUNT * scale)):.1%}"))
            say(str(rows[-1]))
    report("Experiments of the size that `shoal power` gives for 80%", ("design", "found"), rows)


if __name__ == "__main__":
    parts = {"alarms": false_alarms, "power": power, "runs": whole_runs, "quantiles": event_quantiles}
    run_benchmarks(__doc__, parts | {"decisions": decisions, "planning": planning})
