"""Finds how a count of tablets is growing, and draws possible futures. docs/capacity.md explains the method."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shoal.capacity.history import Floats
from shoal.capacity.regression import WALK_RATIOS, Fit, Regression, best

LINEAR, COMPOUND, FLAT = "linear", "compound", "flat"
MAX_DAY_COUNT = 540  # older days say little about the next year, and the fit is cubic in their number
_EVENT_GAIN = 11.0  # in log likelihood; the best of several hundred candidates gains about 5 by chance
_BEND_GAIN = 12.0
_COMPOUND_MARGIN = 0.85  # of the linear error. Compounding extrapolates wildly, so a near tie goes to the line
_MIN_REGIME_DAYS = 14
_MAX_EVENT_COUNT = 8
_GROWTH_T = 2.5  # standard errors by which a slope must exceed zero to count as growth
# Half-Cauchy on the walk's spread over the noise's. Even weights would favour the many ratios that are nearly zero.
_WALK_PRIOR = np.log(np.sqrt(np.maximum(WALK_RATIOS, WALK_RATIOS[1])) / (1 + WALK_RATIOS))
_SLOPE = 1  # its column in a design
_MAX_EXPONENT = 50.0


@dataclass(frozen=True)
class Series:
    """Daily counts, with the events that have been found in them, as indexes."""

    days: Floats
    counts: Floats
    steps: tuple[int, ...] = ()  # the first day at a new level
    spikes: tuple[int, ...] = ()  # a day that stands alone
    stride_days: float = 0.0  # the longest wait between steps that keep coming

    @cached_property
    def regression(self) -> Regression:
        return Regression(self.days, 0.3 / float(self.counts.min()))

    @cached_property
    def scale(self) -> Floats:
        """A smooth level. Dividing by it puts the errors of both models in the same, relative, units."""
        return np.asarray(np.exp(np.polynomial.Polynomial.fit(self.days, np.log(self.counts), 2)(self.days)))

    @cached_property
    def has_weeks(self) -> bool:
        return bool(np.bincount(self.days.astype(int) % 7, minlength=7).min() >= 3)

    @cached_property
    def is_rhythm_relative(self) -> bool:
        """Whether the weekly swing grows with the count, judged by the differences from day to day."""
        changes = np.diff(self.counts) / self.scale[1:]
        changes = np.clip(changes, *np.quantile(changes, [0.02, 0.98]))

        def misfit(units: Floats) -> float:
            swings = np.diff(_weekdays(self.days), axis=0) * units[:, None]
            design = np.column_stack([swings, np.diff(self.days) / self.scale[1:] * self.scale[-1]])
            return float(np.sum((changes - design @ np.linalg.lstsq(design, changes)[0]) ** 2))

        return misfit(np.ones(len(changes))) < misfit(self.scale[-1] / self.scale[1:])

    def with_events(self, steps: tuple[int, ...], spikes: tuple[int, ...], stride_days: float = 0.0) -> "Series":
        changed = replace(self, steps=steps, spikes=spikes, stride_days=stride_days)
        changed.__dict__["regression"] = self.regression  # It is slow to make, and does not depend on the events.
        return changed

    def part(self, start: int, stop: int) -> "Series":
        steps = tuple(at - start for at in self.steps if start < at < stop)
        spikes = tuple(at - start for at in self.spikes if start <= at < stop)
        return Series(self.days[start:stop], self.counts[start:stop], steps, spikes, self.stride_days)

    def units(self, model: str) -> Floats:
        """What a column of a design is multiplied by."""
        return self.scale[-1] / self.scale if model == LINEAR else np.ones(len(self.days))

    def values(self, model: str) -> Floats:
        return self.counts / self.scale if model == LINEAR else np.log(self.counts)

    def design(self, model: str) -> Floats:
        """Level, slope, weekdays, then events, each of which is zero on the last day unless it happens then."""
        index = np.arange(len(self.days))
        columns = [np.ones(len(index)), (self.days - self.days[-1]) / 100]
        if self.has_weeks:
            columns += list(_weekdays(self.days).T / (self.units(model) if self.is_rhythm_relative else 1))
        columns += [-1.0 * (index < at) for at in self.steps] + [1.0 * (index == at) for at in self.spikes]
        return np.asarray(np.stack(columns, axis=1) * self.units(model)[:, None])

    def fits(self, model: str) -> list[Fit]:
        return self.regression.fits(self.design(model), self.values(model))

    def likeliest(self) -> tuple[str, Fit]:
        return max(
            ((model, best(self.fits(model))) for model in (LINEAR, COMPOUND)), key=lambda each: each[1].likelihood
        )


def _weekdays(days: Floats) -> Floats:
    """Six columns whose effects add up to nothing over a week."""
    weekday = days.astype(int)[:, None] % 7
    return np.asarray((weekday == np.arange(6)) - 1.0 * (weekday == 6))


def _find_events(series: Series) -> Series:
    """One-off drops, rises and stray samples. Steps that keep coming are how the count grows, and are left in."""
    count = len(series.days)
    if count < 12:
        return series
    index = np.arange(count)
    candidates = np.hstack([-1.0 * (index[:, None] < index), np.eye(count)[:, :-1]])
    rises: list[int] = []
    for _ in range(_MAX_EVENT_COUNT):
        model, fit = series.likeliest()
        gains, sizes = series.regression.gains(fit, candidates * series.units(model)[:, None])
        gains[0] = 0
        if gains[at := int(gains.argmax())] < _EVENT_GAIN:
            break
        if at < count:  # The candidates are a step on each day, and then a spike on each day.
            series = series.with_events((*series.steps, at), series.spikes)
            if sizes[at] > 0:
                rises.append(at)
        else:
            series = series.with_events(series.steps, (*series.spikes, at - count))
    drops = [at for at in series.steps if at not in rises]
    recurring = [each for each, most in ((drops, 2), (rises, 1)) if len(each) > most]
    stride_days = max((float(np.diff(series.days[sorted(each)]).max()) for each in recurring), default=0.0)
    one_offs = tuple(at for at in series.steps if not any(at in each for each in recurring))
    return series.with_events(one_offs, series.spikes, stride_days)


def _latest_regime(series: Series) -> Series:
    """What follows the last bend, such as the day on which a retention began to bite."""
    is_old_enough = series.days <= series.days[-1] - max(_MIN_REGIME_DAYS, 2 * series.stride_days)
    allowed = np.flatnonzero(is_old_enough[:-6])[6:]
    if not len(allowed):
        return series
    hinges = np.minimum(series.days[:, None] - series.days[allowed], 0) / 100
    straight, found = series.likeliest()[1].likelihood, []
    for model in (LINEAR, COMPOUND):
        for fit in series.fits(model)[::2]:  # a bend that is left out passes for a random walk, so try every ratio
            gains, _ = series.regression.gains(fit, hinges * series.units(model)[:, None])
            found.append((fit.likelihood + float(gains.max()), int(allowed[gains.argmax()])))
    likelihood, at = max(found)
    return _latest_regime(series.part(at, len(series.days))) if likelihood - straight > _BEND_GAIN else series


@dataclass
class Trend:
    """A line, in counts or in their logarithm, with a weekly rhythm. Its fields may hold many draws, as columns."""

    is_compound: bool
    level: Floats | float
    slope: Floats | float  # a day
    weekly: Floats  # by day of the week
    is_weekly_relative: bool

    def at(self, ahead: Floats, today: float, wander: Floats | float = 0.0) -> Floats:
        line = self.level + self.slope * ahead + wander
        swing = self.weekly[(today + ahead).astype(int) % 7]
        counts = np.exp(np.minimum(line, _MAX_EXPONENT)) if self.is_compound else np.maximum(line, 0)
        return np.asarray(counts * np.exp(swing) if self.is_weekly_relative else counts + swing, np.float64)


def _trend(series: Series, model: str, fit: Fit) -> tuple[Trend, Floats, float]:
    """The fitted trend, the covariance of its level and slope, and the variance of a day's random walk."""
    unit = float(series.scale[-1]) if model == LINEAR else 1.0
    picks = np.eye(len(fit.coefficients))
    level, level_row, own_variance = series.regression.last_level(fit, picks[0])
    rows = np.stack([level_row, picks[_SLOPE] / 100])
    variance = fit.squares / fit.freedom * unit**2
    covariance = variance * (rows @ fit.covariance @ rows.T + np.diag([own_variance, 0]))
    weekly = _weekdays(np.arange(7.0)) @ fit.coefficients[2:8] if series.has_weeks else np.zeros(7)
    is_relative = model == COMPOUND or not series.has_weeks or series.is_rhythm_relative
    slope = float(fit.coefficients[_SLOPE]) / 100 * unit
    trend = Trend(model == COMPOUND, level * unit, slope, weekly if is_relative else weekly * unit, is_relative)
    return trend, covariance, variance * fit.walk_ratio


def _backtest(series: Series) -> dict[str, float]:
    """Each model's mean relative error on the later days, when fitted to the earlier ones alone."""
    count = len(series.days)
    errors: dict[str, list[float]] = {LINEAR: [], COMPOUND: []}
    for cut in sorted({max(round(count * share), 4) for share in (0.5, 0.65, 0.8)}):
        past = series.part(0, cut)
        ahead = series.days[cut:] - series.days[cut - 1]
        for model, found in errors.items():
            predicted = _trend(past, model, best(past.fits(model)))[0].at(ahead, past.days[-1])
            for at in sorted(each for each in series.steps if each >= cut):  # No model could have foreseen these.
                actual, expected = series.counts[at], predicted[at - cut]
                later = predicted[at - cut :]
                later[:] = later * actual / expected if model == COMPOUND else later + actual - expected
            misses = np.abs(predicted / series.counts[cut:] - 1)
            found += np.delete(misses, [at - cut for at in series.spikes if at >= cut]).tolist()
    return {model: float(np.mean(found)) for model, found in errors.items()}


class Growth:
    def __init__(self, days: Floats, counts: Floats) -> None:
        whole = _find_events(Series(days[-MAX_DAY_COUNT:], counts[-MAX_DAY_COUNT:]))
        regime = _latest_regime(whole)
        self.bend_day = float(regime.days[0]) if regime is not whole else None
        # With the bend gone, events are looked for afresh: some of the first were only pieces of it.
        self._series = series = whole if regime is whole else _find_events(Series(regime.days, regime.counts))
        self.today = float(days[-1])
        self.steps = [
            (float(series.days[at]), float(series.counts[at] - series.counts[at - 1])) for at in sorted(series.steps)
        ]
        self.backtest = _backtest(series)
        self.model = COMPOUND if self.backtest[COMPOUND] < _COMPOUND_MARGIN * self.backtest[LINEAR] else LINEAR
        self._fits = {model: series.fits(model) for model in (LINEAR, COMPOUND)}
        self.trend, covariance, _ = _trend(series, self.model, best(self._fits[self.model]))
        if abs(self.trend.slope) < _GROWTH_T * np.sqrt(covariance[1, 1]) and not series.stride_days:
            self.model, self.trend.slope = FLAT, 0.0

    def expected(self, ahead: Floats) -> Floats:
        return self.trend.at(ahead, self.today)

    def draw(self, ahead: Floats, count: int, rng: np.random.Generator) -> Floats:
        """Futures, one a row. They mix both models and all walk ratios by likelihood."""
        components, logs = [], []
        for model, fits in self._fits.items():
            restricted = np.array([fit.restricted_likelihood for fit in fits]) + _WALK_PRIOR
            components += [(model, fit) for fit in fits]
            logs += list(restricted - np.logaddexp.reduce(restricted) + best(fits).likelihood)
        futures = []
        for (model, fit), size in zip(
            components, rng.multinomial(count, np.exp(logs - np.logaddexp.reduce(logs))), strict=True
        ):
            trend, covariance, walk_variance = _trend(self._series, model, fit)
            spread = np.sqrt(fit.freedom / rng.chisquare(fit.freedom, (size, 1)))  # the variance is an estimate too
            errors = rng.multivariate_normal([0, 0], covariance, size, check_valid="ignore") * spread
            strides = rng.standard_normal((size, len(ahead))) * np.sqrt(walk_variance * np.diff(ahead, prepend=0))
            drawn = replace(trend, level=trend.level + errors[:, :1], slope=trend.slope + errors[:, 1:])
            futures.append(drawn.at(ahead, self.today, strides.cumsum(axis=1) * spread))
        return np.concatenate(futures)
