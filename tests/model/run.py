"""One seeded run: draw a step, send it, and keep the models that explain what came of it.

There can be several, since two orders of rivals, or a killed statement and its absence, may differ only in what no
query shows yet, such as a label or the recycle bin. The run fails when none is left.
"""

import itertools
import traceback
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import shoal
from tests.model import delivery, operations
from tests.model.checks import Inspection
from tests.model.delivery import IN_DOUBT, INTERRUPTED, Moment, Outcome
from tests.model.draw import Draw, NotNowError
from tests.model.model import AGGREGATE, DONE, DUPLICATE, UNIQUE, LabelTakenError, Model, RefusedError
from tests.model.operations import OPERATIONS, Operation, Statement
from tests.model.system import HttpError, Load, SecondPhase, Sql, System

# A seed dwells on one topic, since a short run of everything alike seldom puts three related steps in a row.
TOPICS = ("failures", "columns", "races", "prepared", "recycling", "labels", "views", "upserts")
_EMPHASIS = 6
_MAX_MODEL_COUNT = 8

Ended = tuple[Statement, Outcome]


class ModelTestError(AssertionError):
    def __init__(self, run: "Run", reason: str) -> None:
        self.reason = reason
        options = f"--seed {run.seed} --steps {run.step_count} --kills {run.kill_count}"
        lines = [*run.history, "", reason, "", f"Seed {run.seed} failed. To repeat it: make model OPTIONS='{options}'"]
        super().__init__("\n".join(["The history:", *lines]))


def _is_refusal(outcome: Outcome) -> bool:
    is_crash = "failed unexpectedly" in str(outcome)
    return isinstance(outcome, shoal.InputError) or (isinstance(outcome, HttpError) and not is_crash)


def after(model: Model, statement: Statement, outcome: Outcome) -> list[Model]:
    """What the model may be once the statement has ended like this. Nothing, if it cannot end like this."""
    if outcome == INTERRUPTED:
        return [model]
    changed = model.copy()
    try:
        expected = statement.effect(changed) or DONE
    except RefusedError as refusal:
        is_right = isinstance(outcome, shoal.LabelError) or not isinstance(refusal, LabelTakenError)
        return [model] if outcome == IN_DOUBT or (_is_refusal(outcome) and (is_right or changed.excuses)) else []
    if outcome == IN_DOUBT:
        return [changed, model]
    if _is_refusal(outcome):
        return [model] if any(excuse in str(outcome) for excuse in changed.excuses) else []
    return [changed] if outcome == expected else []


def after_any_order(models: list[Model], ended: list[Ended]) -> list[Model]:
    found = []
    for order in itertools.permutations(ended):
        reached = models
        for statement, outcome in order:
            reached = [later for model in reached for later in after(model, statement, outcome)]
        found += reached
    return _distinct(found)


def _distinct(models: list[Model]) -> list[Model]:
    return [model for at, model in enumerate(models) if model not in models[:at]]


def _thinned(models: list[Model]) -> list[Model]:
    """Races double the possible recycle bins again and again, so bins that are in dispute are given up."""
    if len(models) <= _MAX_MODEL_COUNT:
        return models
    versions = defaultdict(list)
    for model in models:
        for table in model.all_tables():
            versions[table.name].append(table)
    for tables in versions.values():
        if any(table.dropped_partitions != tables[0].dropped_partitions for table in tables):
            for table in tables:
                table.forget_recycle_bin()
    return _distinct(models)


def _expectation(model: Model, statement: Statement) -> str:
    try:
        return statement.effect(model.copy()) or DONE
    except RefusedError as refusal:
        return repr(refusal)


def _is_undefined_together(statements: list[Statement]) -> bool:
    """The model does not know the table that `db.load` would create in place of a dropped one.

    Nor does it tell two second phases of one load apart.
    """
    requests = [each.request for each in statements]
    loaded = {each.table for each in requests if isinstance(each, Load)}
    dropped = {
        each.text.split()[2] for each in requests if isinstance(each, Sql) and each.text.startswith("DROP TABLE")
    }
    finished = [each.label for each in requests if isinstance(each, SecondPhase)]
    return bool(loaded & dropped) or len(set(finished)) < len(finished)


class Run:
    def __init__(self, seed: int, step_count: int, kill_count: int, log: Callable[[str], None] = lambda line: None):
        self.seed, self.step_count, self.kill_count, self._log = seed, step_count, kill_count, log
        self.topic = TOPICS[seed % len(TOPICS)]
        self.history: list[str] = []
        self._draw, self._models = Draw(seed), [Model()]
        if self.topic in ("failures", "prepared", "recycling"):  # a group's dictionary and buckets are at stake
            self._draw.colocated_share = 0.85

    def run(self, folder: Path) -> None:
        self._system = System(folder, is_in_bucket=self.seed % 3 == 2)
        try:
            self._begin()
            kill_steps = self._draw.sample(range(self.step_count), min(self.kill_count, self.step_count))
            for step in range(self.step_count):
                self._step(is_killed=step in kill_steps)
            self._end()
        except ModelTestError:
            raise
        except Exception as error:
            raise ModelTestError(self, "".join(traceback.format_exception(error))) from None
        finally:
            self._system.stop()

    def _begin(self) -> None:
        """With a colocated pair and a RANDOM table, one of each kind, and a few rows in each."""
        merging = self._draw.sample([UNIQUE, AGGREGATE], 2)
        for kind, layout in zip([*merging, DUPLICATE], ["random", "colocated", "colocated"], strict=True):
            self._send(operations.create_table(self._draw, kind, layout))
            self._draw.is_focus_fixed = True
            self._send(operations.insert_values(self._draw))
            self._draw.is_focus_fixed = False

    def _end(self) -> None:
        for label in sorted(self._draw.model.prepared):
            self._send(operations.second_phase(self._draw.model, label, "commit"))
        self._note("check everything, close and verify")
        self._keep_what_agrees(self._models, [], is_thorough=True)
        self._system.close_and_verify()

    def _step(self, *, is_killed: bool) -> None:
        draw = self._draw
        if is_killed:
            self._disturb("SIGKILL", delivery.send_and_kill, Moment(draw.choice(delivery.KILL_POINTS), 1))
        elif draw.chance(0.5 if self.topic in ("races", "upserts") else 0.1):
            self._race()
        elif draw.chance(0.35 if self.topic == "failures" else 0.06):
            self._disturb("an error", delivery.send_into_error, self._moment(delivery.ERROR_POINTS))
        elif draw.chance(0.02):
            self._disturb("a failed sync", delivery.send_into_doubt, self._moment(delivery.DOUBT_POINTS))
        else:
            self._send(self._statement(lambda operation: True))

    def _moment(self, points: tuple[str, ...]) -> Moment:
        point = self._draw.choice(points)
        return Moment(point, 1 if point in ("load.staged", "commit.logged") else self._draw.choice([1, 1, 1, 2, 2, 3]))

    def _statement(self, suits: Callable[[Operation], bool]) -> Statement:
        suitable = list(filter(suits, OPERATIONS))
        weights = [each.weight * (_EMPHASIS if self.topic in each.topics else 1) for each in suitable]
        while True:
            try:
                return self._draw.choices(suitable, weights)[0].make(self._draw)
            except NotNowError:
                continue

    def _send(self, statement: Statement) -> None:
        self._note(str(statement.request))
        self._judge([(statement, delivery.send(self._system, statement.request))])

    def _disturb(self, what: str, send: Callable[..., Outcome], moment: Moment) -> None:
        statement = self._statement(lambda operation: operation.writes_rows)
        self._note(f"with {what} at {moment}: {statement.request}")
        outcome = send(self._system, statement.request, moment)
        self._judge([(statement, outcome)])
        if outcome == INTERRUPTED and self._draw.chance(0.7):  # as people do, it is tried again, now or a little later
            if self._draw.chance(0.5):
                self._send(operations.insert_values(self._draw))
            self._send(statement)

    def _race(self) -> None:
        must_read = self._draw.chance(0.7)
        statements = [self._statement(lambda operation: operation.reads_rows if must_read else operation.writes_rows)]
        count, moment = self._draw.choice([2, 2, 3]), self._moment(delivery.MEETING_POINTS)
        while len(statements) < count:
            self._draw.is_focus_fixed = self._draw.chance(0.8)
            rival = self._statement(lambda operation: operation.may_race)
            if not _is_undefined_together([*statements, rival]):
                statements.append(rival)
        self._draw.is_focus_fixed = False
        requests = [each.request for each in statements]
        self._note(f"at once, meeting at {moment}:" + "".join(f"\n       | {each}" for each in requests))
        self._judge(list(zip(statements, delivery.send_together(self._system, requests, moment), strict=True)))

    def _note(self, line: str) -> None:
        self.history.append(f"{len(self.history) + 1:4}  {line}")
        self._log(self.history[-1])

    def _judge(self, ended: list[Ended]) -> None:
        outcomes = [outcome for _, outcome in ended]
        if outcomes != [DONE]:
            line = "       -> " + "; ".join(each if isinstance(each, str) else repr(each) for each in outcomes)
            self.history[-1] += f"\n{line}"
            self._log(line)
        if not (models := after_any_order(self._models, ended)):
            expected = [_expectation(self._models[0], statement) for statement, _ in ended]
            surprises = [each for each in outcomes if isinstance(each, Exception) and not _is_refusal(each)]
            traces = "".join(line for each in surprises for line in traceback.format_exception(each))
            raise ModelTestError(
                self, f"No order explains how that ended. Alone, the model gives {expected}.\n{traces}"
            )
        tables = [name for statement, _ in ended for name in statement.tables]
        self._keep_what_agrees(models, tables, is_thorough=False)

    def _keep_what_agrees(self, models: list[Model], tables: list[str], *, is_thorough: bool) -> None:
        inspection = Inspection(self._system, tables, f"{self.seed} {len(self.history)}", is_thorough=is_thorough)
        differences = [inspection.first_difference(model) for model in models]
        self._models = _thinned([model for model, found in zip(models, differences, strict=True) if found is None])
        if not self._models:
            raise ModelTestError(self, "\nOr, by another possible history: ".join(dict.fromkeys(differences)))
        self._draw.model = self._models[0]
