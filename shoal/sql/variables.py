"""A session's variables. Most of Doris's tune its planner or its memory, and are accepted and kept without effect."""

from editlog.errors import InputError
from shoal.expressions import zones
from shoal.sql.rules import RULES

_DEFAULTS = {
    "disable_rules": "",
    "enable_auto_create_when_overwrite": "false",
    "show_hidden_columns": "false",
    "time_zone": "UTC",
    "version_comment": "Shoal",
}
_FLAGS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
# These would change results in Doris, so only the value that Shoal behaves as is accepted.
_FIXED = {
    "autocommit": ("true", "on", "1"),
    "div_precision_increment": ("4",),
    "enable_decimal256": ("false", "off", "0"),
    "enable_strict_cast": ("false", "off", "0"),
    "enable_unique_key_partial_update": ("false", "off", "0"),
    "names": ("utf8", "utf8mb4"),
    "skip_delete_bitmap": ("false", "off", "0"),
    "skip_delete_predicate": ("false", "off", "0"),
    "skip_delete_sign": ("false", "off", "0"),
    "skip_storage_engine_merge": ("false", "off", "0"),
    "sql_mode": ("", "only_full_group_by", "strict_trans_tables"),
    "sql_select_limit": ("9223372036854775807", "-1"),
}
_MAX_COUNT = 2000


class Variables:
    def __init__(self) -> None:
        self._values = dict(_DEFAULTS)

    def all(self) -> dict[str, str]:
        return {name: allowed[0] for name, allowed in _FIXED.items()} | self._values

    def is_on(self, name: str) -> bool:
        return _FLAGS[self._values[name].lower()]

    @property
    def zone(self) -> str:
        return self._values["time_zone"]

    @property
    def rules(self) -> set[str]:
        disabled = _names(self._values["disable_rules"])
        return set() if "all" in disabled else set(RULES) - disabled

    def update(self, given: dict[str, str | None]) -> None:
        """None is the default."""
        values = dict(self._values)
        for name, value in given.items():
            values.pop(name, None)
            if (value := _DEFAULTS.get(name) if value is None else value) is not None:
                _check(name, value)
                values[name] = value
        if len(values) > _MAX_COUNT:
            raise InputError(f"A session holds up to {_MAX_COUNT:,} variables.")
        self._values = values


def _names(text: str) -> set[str]:
    return {name.strip().lower() for name in text.split(",")} - {""}


def _check(name: str, value: str) -> None:
    if name in _FIXED and not _names(value) <= set(_FIXED[name]):
        raise InputError(f"Setting {name} to {value!r} is not supported: it would change results. See docs/sql.md.")
    if _DEFAULTS.get(name) in _FLAGS and value.lower() not in _FLAGS:
        raise InputError(f"{name} is true or false, not {value!r}.")
    if name == "disable_rules" and (unknown := _names(value) - {"all", *RULES}):
        raise InputError(f"There is no rule {min(unknown)}. They are: {', '.join(RULES)}; or say all.")
    if name == "time_zone":
        zones.find_zone(value)
