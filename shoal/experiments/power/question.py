"""`shoal power`: from what is asked, and either given figures or a metric's past, to the answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from shoal.editlog.errors import InputError
from shoal.experiments.power.past import Day, measure_past
from shoal.experiments.power.sizes import DEFAULT_LOOK_COUNT, Spread, Trial
from shoal.experiments.programme.members import Programme
from shoal.experiments.run import Workplace
from shoal.experiments.spec.config import Keywords
from shoal.experiments.spec.option_values import as_names, parse_length, parse_share
from shoal.experiments.spec.options import EVERY_METRIC, ABOptions, as_mapping, parse_lift
from shoal.experiments.stats.power import PACE_DAYS
from shoal.types.dtypes import DAY_MICROSECONDS
from shoal.types.identifiers import find_column

Answer = dict[str, Any]  # docs/planning.md describes its fields

# The options of a run that bear on how a metric is measured.
_MEASURING = (
    "unit event_unit event_time metrics window windows delays trigger cuped caps covariates users users_unit timezone "
    "to repeats types decimal date_order"
).split()
_TESTING = "control split alpha one_sided sequential planned_users".split()


@dataclass(frozen=True, kw_only=True)
class Question:
    lift: str | float | None = None
    power: str | float = 0.8
    total_users: int | None = None
    days: int | None = None
    looks: int | None = None
    # Given figures.
    mean: float | None = None
    sd: float | None = None
    rate: str | float | None = None
    users_per_day: float | None = None
    correlation: float | None = None
    # The past.
    lookback: str | int | None = None
    traffic: str | float | None = None

    def check(self) -> None:
        for name in ("total_users", "days", "looks", "sd", "users_per_day"):
            if (value := getattr(self, name)) is not None and not 0 < value < 1e15:
                raise InputError(f"--{name.replace('_', '-')} is a number above 0, not {value!r}.")
        if not 0.5 <= self.wanted_power <= 0.9999:
            raise InputError(f"--power is the chance of finding the effect, from 50% to 99.99%; not {self.power!r}.")
        if not -1 < (self.correlation or 0) < 1:
            raise InputError("--correlation is that of a user's value with the covariate, between -1 and 1.")
        if not 0 < self.traffic_share <= 1:
            raise InputError(f"--traffic is the share of users who enter, up to 100%; not {self.traffic!r}.")

    @property
    def wanted_power(self) -> float:
        return parse_share("--power", self.power, "80%")

    @property
    def traffic_share(self) -> float:
        return 1 if self.traffic in (None, 1, "1") else parse_share("--traffic", self.traffic or 0, "50%")


QUESTION_NAMES = {each.name for each in fields(Question)}
POWER_KEYWORDS = {*QUESTION_NAMES, *_MEASURING, *_TESTING, "events", "experiment", "primary"}


def _trial(options: ABOptions, question: Question) -> Trial:
    """A ramp is planned for its last step."""
    given = options.planned_shares[-1] if options.planned_shares else {"control": 1, "treatment": 1}
    groups = [group for group, share in given.items() if share]
    control = find_column("control" if options.control is None else str(options.control), groups)
    if len(groups) < 2 or (control is None and options.control is not None and options.planned_shares):
        raise InputError(f"The split needs a share for the control and for another group. It has: {', '.join(groups)}.")
    shares = {group: given[group] / sum(given.values()) for group in dict.fromkeys([control or groups[0], *groups])}
    criterion = options.criterion._replace(planned_users=options.planned_users)
    return Trial(shares, criterion, options.is_sequential, question.wanted_power)


def _difference(spread: Spread, lift: float) -> float:
    if not spread.mean:
        raise InputError("A mean of 0 has no lift. Leave --lift out, to get a difference.")
    if spread.is_proportion and not 0 < spread.mean * (1 + lift) < 1:
        raise InputError(
            f"A lift of {lift:+.0%} takes a rate of {spread.mean:.1%} past 0 or 100%. Ask for a smaller one."
        )
    return lift * abs(spread.mean)


def _at_size(trial: Trial, spread: Spread, lift: float | None, user_count: float, look_count: int) -> Answer:
    """What so many users can do."""
    found = trial.detectable(spread, user_count, look_count, math.copysign(1, lift or 1))
    return {
        "available_users": round(user_count),
        "detectable_difference": found,
        "detectable_lift": found / abs(spread.mean) if found and spread.mean else None,
        "power_for_lift": lift and trial.power_at(spread, _difference(spread, lift), user_count, look_count),
    }


def _described(spread: Spread) -> Answer:
    return {"mean": spread.mean, "sd": math.sqrt(spread.variance), "variance_saved": spread.variance_saved}


def _given_spread(question: Question) -> Spread:
    saved = (question.correlation or 0) ** 2
    if question.rate is None:
        if question.mean is None or question.sd is None or not math.isfinite(question.mean):
            raise InputError("Give --mean and --sd, or --rate for a conversion; or name the events, with --metric.")
        return Spread(question.mean, question.sd**2, False, saved)
    if (
        question.mean is not None
        or question.sd is not None
        or not 0 < (rate := parse_share("--rate", question.rate, "4%")) < 1
    ):
        raise InputError("--rate is a share of users between 0 and 100%, in place of --mean and --sd.")
    return Spread(rate, rate * (1 - rate), True, saved)


def _from_figures(question: Question, trial: Trial, lift: float | None) -> Answer:
    spread, pace = _given_spread(question), question.users_per_day and question.users_per_day * question.traffic_share
    if question.days and (not pace or question.total_users):
        raise InputError("--days needs --users-per-day, and stands in place of --total-users.")
    user_count = question.total_users or (question.days or 0) * (pace or 0)
    if lift is None and not user_count:
        raise InputError(
            "Say what to find, as in --lift 2%; or what there is to find it with, as in --total-users 50000."
        )
    answer = _described(spread)
    if lift is not None:
        answer |= trial.sizes(spread, _difference(spread, lift), pace, question.looks)
        answer["days"] = math.ceil(answer["total_users"] / pace) if pace and answer["total_users"] else None
    if user_count:
        look_count = question.looks or (math.ceil(user_count / pace) if pace else DEFAULT_LOOK_COUNT)
        answer |= _at_size(trial, spread, lift, user_count, look_count)
    return answer


class _Projection:
    """A metric by the number of days. Past those measured, it keeps its last spread and its last pace."""

    def __init__(self, days: Sequence[Day], share: float) -> None:
        self.days, self._share = days, share
        earlier, last = days[max(len(days) - 1 - PACE_DAYS, 0)], days[-1]
        self.pace = share * (last.users - earlier.users) / max(last.number - earlier.number, 1)

    def on(self, number: int) -> tuple[Spread, float]:
        day = next((each for each in reversed(self.days) if each.number <= number), None)
        if day is None:
            return self.days[0].spread, 0
        return day.spread, self._share * day.users + self.pace * max(number - self.days[-1].number, 0)


def _from_days(question: Question, trial: Trial, lift: float | None, days: Sequence[Day]) -> Answer:
    projection, last = _Projection(days, question.traffic_share), days[-1]

    def after(number: int) -> Answer:
        spread, user_count = projection.on(number)
        return _at_size(trial, spread, lift, user_count, question.looks or number)

    def is_enough(day: Day) -> bool:
        spread, user_count = projection.on(day.number)
        if lift is None or not spread.mean or (spread.is_proportion and not 0 < spread.mean * (1 + lift) < 1):
            return False
        return trial.power_at(spread, lift * abs(spread.mean), user_count, question.looks or day.number) >= trial.power

    reached = next(filter(is_enough, days), None)
    spread = (reached or last).spread
    answer = _described(spread)
    if lift is not None:
        look_count = question.looks or (reached.number if reached else None)
        answer |= trial.sizes(spread, _difference(spread, lift), projection.pace or None, look_count)
        answer["days"], answer["is_extrapolated"] = reached and reached.number, reached is None
        if reached is None and answer["total_users"] and projection.pace > 0:
            missing = answer["total_users"] - projection.on(last.number)[1]
            answer["days"] = last.number + max(math.ceil(missing / projection.pace), 1)
    if question.total_users:
        answer |= _at_size(trial, spread, lift, question.total_users, question.looks or DEFAULT_LOOK_COUNT)
    else:
        answer |= after(question.days or last.number)
    weeks = sorted({day.number for day in days if day.number % 7 == 0} | {last.number, question.days or last.number})
    durations = [{"days": number, **after(number)} for number in weeks]
    return answer | {"by_duration": durations}


def _of_experiment(keywords: Keywords, place: Workplace) -> Keywords:
    """A programme's keywords, as they hold for the experiment that is asked about, or else for all."""
    if "experiments" not in keywords or keywords.get("experiment") is None:
        return keywords
    programme = Programme(keywords, place.opener())
    name, *others = programme.asked
    for mistake in [*programme.common_mistakes, *programme.failures.get(name, ())]:
        raise InputError(mistake.described(programme.file))
    if others:
        raise InputError("Power is worked out for one experiment at a time. Give --experiment once.")
    options, design = programme.members[name].options, programme.members[name].design
    traffic = {"traffic": design.reach} if design and programme.members[name].assignments is None else {}
    return traffic | keywords | {each.name: getattr(options, each.name) for each in fields(options)}


def _from_past(question: Question, keywords: Keywords, trial: Trial, lift: float | None, place: Workplace) -> Answer:
    for name in ("mean", "sd", "rate", "users_per_day", "correlation"):
        if getattr(question, name) is not None:
            raise InputError(f"The events give the figures, so --{name.replace('_', '-')} has no use. Remove it.")
    for name in ("cluster", "switchback", "where"):
        if keywords.get(name):
            raise InputError(f"The events alone cannot tell the power under {name}. Give --mean and --sd of one unit.")
    metrics = keywords.get("metrics") or {}
    wanted = as_names(keywords.get("primary")) or list(metrics)
    if not wanted or not all(isinstance(metrics.get(name), str) for name in wanted):
        raise InputError(
            "Say what to measure, as in --metric 'revenue=sum(amount)'. `shoal check` finds mistakes in a file."
        )
    own = {key: keywords[key] for key in _MEASURING if key in keywords} | {"metrics": {m: metrics[m] for m in wanted}}
    for key in own.keys() & {"windows", "delays", "caps", "covariates"}:
        own[key] = {name: each for name, each in as_mapping(own[key]).items() if name in (*wanted, EVERY_METRIC)}
    day_count = -(-parse_length("--lookback", question.lookback or 28) // DAY_MICROSECONDS)
    past = measure_past(keywords["events"], ABOptions.from_keywords(own), day_count, place)
    if empty := [name for name, days in past.days.items() if not days]:
        raise InputError(
            f"Metric {empty[0]} does not vary among the users from {past.first_date} to {past.last_date}, or none has "
            "finished its window. Check its condition, or lengthen --lookback."
        )
    by_metric = {name: _from_days(question, trial, lift, days) for name, days in past.days.items()}

    def need(name: str) -> float:
        return (by_metric[name]["days"] if lift else by_metric[name]["detectable_lift"]) or math.inf

    hardest = max(by_metric, key=need)
    measured = {"from": past.first_date, "to": past.last_date, "guesses": past.guesses, "warnings": past.warnings}
    return {"metric": hardest, **by_metric[hardest], "metrics": by_metric, **measured}


def answer_power(keywords: Mapping[str, Any], place: Workplace) -> Answer:
    own = _of_experiment(dict(keywords), place)
    question = Question(**{key: value for key, value in own.items() if key in QUESTION_NAMES})
    question.check()
    options = ABOptions.from_keywords({key: own[key] for key in (*_TESTING, "start", "phases") if key in own})
    written = question.lift if question.lift is not None else own.get("expected_lift")
    trial, lift = _trial(options, question), None if written is None else parse_lift("--lift", written)
    is_given = any(each is not None for each in (question.mean, question.sd, question.rate))
    if own.get("events") is not None and not (is_given and "config_file" in own):
        answer = _from_past(question, own, trial, lift, place)
    else:
        if "config_file" not in own and (idle := [key for key in (*_MEASURING, "lookback") if own.get(key)]):
            remedy = "For CUPED, give --correlation." if idle[0] == "cuped" else "Name them, or remove it."
            raise InputError(f"--{idle[0].replace('_', '-')} is for figures that come from events. {remedy}")
        answer = _from_figures(question, trial, lift)
    test = {
        "alpha": trial.criterion.alpha,
        "one_sided": trial.criterion.is_one_sided,
        "sequential": trial.is_sequential,
    }
    return {**answer, "lift": lift, "power": trial.power, "shares": dict(trial.shares), **test}
