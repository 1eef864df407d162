"""A session's variables, which begin as the global ones that the catalog keeps."""

import json
from collections.abc import Callable, Iterator, Mapping
from copy import copy

from shoal.catalog.registers import Entries, Register, change_register, read_register
from shoal.catalog.service import Catalog
from shoal.catalog.snapshot import Snapshot
from shoal.editlog.errors import InputError
from shoal.expressions.variables import GLOBAL_PREFIX, USER_PREFIX
from shoal.ingest.pipeline import Policy
from shoal.sql.optimizer.rules import RULES
from shoal.sql.parser.ast import EVERY_VARIABLE
from shoal.sql.variables.definitions import HONOURED, VARIABLES, known_name, listed_names, other_names
from shoal.sql.variables.inert import INERT

_MAX_CHARACTERS = 4096  # of one system variable
_MAX_BYTES = 60_000  # of them all, as JSON. They travel in a header between `shoal.connect` and its server.

Assignments = Mapping[str, str | None]  # None puts a variable back to its default.


def _checked(name: str, value: str) -> str:
    if len(value) > _MAX_CHARACTERS:
        raise InputError(f"The value of {name} is too long. A variable holds up to {_MAX_CHARACTERS:,} characters.")
    return VARIABLES[name].check(name, value)


def _require_room(values: Mapping[str, str], most_bytes: int) -> None:
    if len(json.dumps(values)) > most_bytes:
        raise InputError(f"The variables may hold {most_bytes // 1000} KB in all. Keep large values in a table.")


def _global_values(snapshot: Snapshot) -> dict[str, str]:
    """Leaves out any that a later version of Shoal has set, and that this one lacks."""
    stored = read_register(snapshot, Register.GLOBAL_VARIABLES)
    return {name: value for name, value in stored.items() if name in VARIABLES}


def set_globals(catalog: Catalog, given: Assignments) -> None:
    def change(entries: Entries) -> None:
        for written, value in given.items():
            if written == EVERY_VARIABLE:
                entries.clear()
                continue
            name = known_name(written)
            if not VARIABLES[name].may_be_global:
                raise InputError(f"{name} belongs to a session or a user. Leave out GLOBAL, or use SET PROPERTY.")
            entries.pop(name, None)
            if value is not None:
                entries[name] = _checked(name, value)
        _require_room(entries, _MAX_BYTES // 2)  # A session needs room for its own as well.

    change_register(catalog, Register.GLOBAL_VARIABLES, change)


class Variables:
    def __init__(self, snapshot: Snapshot) -> None:
        self._values = _global_values(snapshot)  # Any other has its default. A user variable's name begins with @.

    def get(self, name: str) -> str:
        return self._values.get(name, VARIABLES[name].default)

    def is_on(self, name: str) -> bool:
        return self.get(name) == "1"

    def changed(self) -> dict[str, str | None]:
        """What gives a new session the same variables, even if the global ones have changed since this one began."""
        return {**{name: self.get(name) for name in HONOURED}, **self._values}

    def frozen(self) -> frozenset[tuple[str, str]]:
        """The system variables that have been set."""
        return frozenset(each for each in self._values.items() if not each[0].startswith("@"))

    def listing(self) -> list[tuple[str, ...]]:
        """Each system variable's name, value and default, and whether those differ. Inert ones need a value."""
        rows: list[tuple[str, ...]] = []
        for name, variable in VARIABLES.items():
            texts = [self.get(name), variable.default]
            if variable.is_switch:
                texts = ["true" if text == "1" else "false" for text in texts]
            if texts[0] or name not in INERT:
                is_changed = texts[0] != texts[1]
                rows += [(shown, *texts, str(int(is_changed))) for shown in (name, *other_names(name))]
        return sorted(rows)

    @property
    def zone(self) -> str:
        return self.get("time_zone")

    @property
    def rules(self) -> set[str]:
        disabled = listed_names(self.get("disable_rules"))
        if not self.is_on("enable_inverted_index_query"):
            disabled.add("indexes")
        return set() if "all" in disabled else set(RULES) - disabled

    @property
    def is_restoring(self) -> bool:
        """Whether a dump is being run, which begins by setting this mode."""
        return "no_auto_value_on_zero" in listed_names(self.get("sql_mode"))

    @property
    def insert_policy(self) -> Policy:
        if self.is_on("enable_insert_strict"):
            return Policy(self.zone)
        return Policy(self.zone, is_strict=False, max_bad_ratio=float(self.get("insert_max_filter_ratio")))

    def time_limit(self, *, is_query: bool, is_load: bool) -> float:
        """The seconds that a statement may take, or 0 if the session sets no limit."""
        seconds = float(self.get("query_timeout"))
        if is_query:
            seconds = float(self.get("max_execution_time")) / 1000 or seconds
        if is_load:
            seconds = float(self.get("insert_timeout")) or seconds
        return min(filter(None, (seconds, float(self.get("max_statement_time")))), default=0)

    def update(self, given: Assignments, snapshot: Snapshot | None = None) -> None:
        """Sets all of them or none. With a snapshot, a variable's default is its global value."""
        defaults = {} if snapshot is None else _global_values(snapshot)
        values = dict(self._values)
        for written, value in given.items():
            if written == EVERY_VARIABLE:
                values = defaults | {name: own for name, own in values.items() if name.startswith(USER_PREFIX)}
                continue
            is_users = written.startswith(USER_PREFIX)
            name = written if is_users else known_name(written)
            values.pop(name, None)
            if (value := defaults.get(name) if value is None else value) is not None:
                values[name] = value if is_users else _checked(name, value)
        _require_room(values, _MAX_BYTES)
        self._values = values

    def having(self, given: Assignments) -> "Variables":
        """A copy with other values, for one statement."""
        own = copy(self)
        own.update(given)
        return own

    def for_expressions(self, take_snapshot: Callable[[], Snapshot]) -> Mapping[str, str]:
        """A snapshot is taken only for @@global, since on a standby it costs a question to ZooKeeper."""
        return _Readable(self._values, take_snapshot)


class _Readable(Mapping[str, str]):
    """The variables by the names that expressions/variables.py asks for. It lists only those that have been set."""

    def __init__(self, own: Mapping[str, str], take_snapshot: Callable[[], Snapshot]) -> None:
        self._own, self._take_snapshot = own, take_snapshot

    def __getitem__(self, written: str) -> str:
        if written.startswith(USER_PREFIX):
            return self._own[written]
        values = _global_values(self._take_snapshot()) if written.startswith(GLOBAL_PREFIX) else self._own
        name = known_name(written.removeprefix(GLOBAL_PREFIX))
        return values.get(name, VARIABLES[name].default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)
