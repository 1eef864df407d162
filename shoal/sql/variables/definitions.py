"""Every system variable. One is honoured, or is inert, or takes only the values that Shoal behaves as."""

import difflib
import re
from collections.abc import Callable
from typing import NamedTuple

from shoal.editlog.errors import InputError, UnknownVariableError
from shoal.scheduling.priority_queues import parse_priority
from shoal.sql.optimizer.rules import RULES
from shoal.sql.variables.inert import INERT
from shoal.types import time_zones

NO_LIMIT = 2**63 - 1  # of rows
_YEAR_SECONDS = 31_536_000
_FLAGS = {"true": "1", "on": "1", "1": "1", "false": "0", "off": "0", "0": "0"}
_OTHER_NAMES = {"tx_isolation": "transaction_isolation", "tx_read_only": "transaction_read_only"}
_UTF8 = ("utf8mb4", "utf8", "utf8mb3")
_ISOLATION_LEVELS = ("read-uncommitted", "read-committed", "repeatable-read", "serializable")
# Shoal either behaves as these modes ask, or lacks what they are about. The others would change how SQL is read.
_SQL_MODES = """
    error_for_division_by_zero ignore_space no_auto_create_user no_auto_value_on_zero no_dir_in_create
    no_engine_substitution no_zero_date no_zero_in_date only_full_group_by strict_all_tables strict_trans_tables
    traditional
""".split()

Check = Callable[[str, str], str]  # takes a name and a value, and returns the value to keep


class Variable(NamedTuple):
    default: str
    check: Check
    is_switch: bool = False
    may_be_global: bool = True


def listed_names(text: str) -> set[str]:
    return {name.strip().lower() for name in text.split(",")} - {""}


def _flag(name: str, value: str) -> str:
    if value.lower() not in _FLAGS:
        raise InputError(f"{name} is true or false, not {value!r}.")
    return _FLAGS[value.lower()]


def _switch(*, is_on: bool) -> Variable:
    return Variable("1" if is_on else "0", _flag, is_switch=True)


def _number(default: int, meaning: str, least: int = 0, most: int = 10**9 - 1) -> Variable:
    def check(name: str, value: str) -> str:
        if not (re.fullmatch(r"[0-9]{1,20}(\.[0-9]{0,9})?", value) and least <= float(value) <= most):
            raise InputError(f"{name} is {meaning}, not {value!r}.")
        return value

    return Variable(str(default), check)


def _row_count(name: str, value: str) -> str:
    if not re.fullmatch(r"-?[0-9]{1,20}", value):
        raise InputError(f"{name} is a number of rows, or -1 for no limit; not {value!r}.")
    return str(NO_LIMIT if int(value) < 0 else min(int(value), NO_LIMIT))


def _zone(name: str, value: str) -> str:
    time_zones.find_zone(value)
    return value


def _priority(name: str, value: str) -> str:
    if value:
        parse_priority(value)
    return value


def _new_key_behavior(name: str, value: str) -> str:
    if value.upper() not in ("APPEND", "ERROR"):
        raise InputError(f"{name} is APPEND or ERROR, not {value!r}.")
    return value.upper()


def _rules(name: str, value: str) -> str:
    if unknown := listed_names(value) - {"all", *RULES}:
        raise InputError(f"There is no rule {min(unknown)}. They are: {', '.join(RULES)}; or say all.")
    return value


def _any_value(name: str, value: str) -> str:
    return value


def _refusal(name: str, value: str) -> InputError:
    return InputError(f"Setting {name} to {value!r} is not supported: it would change results. See docs/clients.md.")


def _only(default: str, *others: str) -> Variable:
    def check(name: str, value: str) -> str:
        if not listed_names(value) <= {default.lower(), *others}:
            raise _refusal(name, value)
        return value

    return Variable(default, check)


def _stays_off(name: str, value: str) -> str:
    if _flag(name, value) == "1":
        raise _refusal(name, value)
    return "0"


def _reporting(truth: str, pattern: str) -> Variable:
    """A variable that drivers set as they connect. It takes these values, and goes on reporting what Shoal does."""

    def check(name: str, value: str) -> str:
        if not re.fullmatch(pattern, value.lower()):
            raise _refusal(name, value)
        return truth

    return Variable(truth, check)


def _isolation(name: str, value: str) -> str:
    """A transaction reads one snapshot and its writes are serialisable, which is all that any level asks for."""
    if value.lower() not in _ISOLATION_LEVELS:
        raise _refusal(name, value)
    return value.upper()


def _read_only(name: str, value: str) -> str:
    raise InputError(f"{name} is a read only variable.")


HONOURED = {
    "autocommit": _switch(is_on=True),
    # A group may be dropped, or closed to some users, and then no new session could run a statement.
    "compute_group": Variable("", _any_value, may_be_global=False),
    "default_order_by_limit": Variable(str(NO_LIMIT), _row_count),
    "disable_rules": Variable("", _rules),
    "enable_auto_create_when_overwrite": _switch(is_on=False),
    "enable_insert_strict": _switch(is_on=True),
    "enable_inverted_index_query": _switch(is_on=True),
    "enable_unique_key_partial_update": _switch(is_on=False),
    "hnsw_ef_search": _number(64, "a number of candidates, from 1 to a million", least=1, most=10**6),
    "insert_max_filter_ratio": _number(1, "a share from 0 to 1", most=1),
    "insert_timeout": _number(0, "a number of seconds, or 0 for query_timeout"),
    "ivf_nprobe": _number(16, "a number of lists, from 1 to a million", least=1, most=10**6),
    "max_execution_time": _number(0, "a number of milliseconds, or 0 for query_timeout"),
    "max_statement_time": _number(0, "a number of seconds, or 0 for no limit of your own"),
    "partial_update_new_key_behavior": Variable("APPEND", _new_key_behavior),
    "priority": Variable("", _priority),
    "query_timeout": _number(0, "a number of seconds, or 0 for no limit of your own"),
    "show_column_comment_in_describe": _switch(is_on=False),
    "show_hidden_columns": _switch(is_on=False),
    "sql_safe_updates": _switch(is_on=False),
    "sql_select_limit": Variable(str(NO_LIMIT), _row_count),
    "time_zone": Variable("UTC", _zone),
    "transaction_read_only": _switch(is_on=False),
    "wait_timeout": _number(28_800, "a number of seconds, up to a year", least=1, most=_YEAR_SECONDS),
}
_ALWAYS_OFF = """
    describe_extend_variant_column dry_run_query enable_decimal256 enable_strict_cast
    enable_variant_flatten_nested enable_variant_schema_auto_cast group_by_and_having_use_alias_first
    return_object_data_as_binary round_precise_decimalv2_value skip_delete_bitmap skip_delete_predicate skip_delete_sign
    skip_storage_engine_merge sql_auto_is_null
""".split()
FIXED = {
    **dict.fromkeys(_ALWAYS_OFF, Variable("0", _stays_off, is_switch=True)),
    "auto_increment_increment": _only("1"),
    "auto_increment_offset": _only("1"),
    "block_encryption_mode": _only("", "aes_128_ecb"),
    "character_set_client": _only(*_UTF8),
    "character_set_connection": _only(*_UTF8),
    "character_set_database": _only(*_UTF8),
    "character_set_results": _only(*_UTF8, "binary"),
    "character_set_server": _only(*_UTF8),
    # As in Doris, text is compared by its bytes, whichever collation a driver asks for.
    **dict.fromkeys(
        ("collation_connection", "collation_database", "collation_server"), _reporting("utf8mb4_bin", r"utf8\w+|binary")
    ),
    "decimal_overflow_scale": _only("6"),
    "default_password_lifetime": _only("0"),
    "div_precision_increment": _only("4"),
    "lc_time_names": _only("en_US"),
    "max_allowed_packet": _reporting(str(16 << 20), "[0-9]+"),
    "net_buffer_length": _reporting("16384", "[0-9]+"),
    "password_history": _only("0"),
    "read_mor_as_dup_tables": _only(""),
    "serde_dialect": _only("doris"),
    "sql_dialect": _only("doris"),
    "sql_mode": _only("", *_SQL_MODES),
    "transaction_isolation": Variable("REPEATABLE-READ", _isolation),
    "use_max_length_of_varchar_in_ctas": _only("1", "true", "on"),
    "validate_password_policy": _only("NONE", "0"),
}
_REPORTED = {
    "character_set_filesystem": "binary",
    "character_set_system": "utf8mb4",
    "have_query_cache": "NO",
    "hostname": "",
    "init_connect": "",
    "license": "MIT",
    "lower_case_table_names": "0",
    "performance_schema": "0",
    "protocol_version": "10",
    "query_cache_size": "0",
    "read_only": "0",
    "socket": "",  # There is no Unix socket for a client to change over to.
    "super_read_only": "0",
    "system_time_zone": "UTC",
    "version": "5.7.99",
    "version_comment": "Shoal, which answers as Doris version doris-2.1",  # Connectors look for this.
}
VARIABLES = {
    **{name: Variable(default, _any_value) for name, default in INERT.items()},
    **{name: Variable(value, _read_only) for name, value in _REPORTED.items()},
    **FIXED,
    **HONOURED,
}


def known_name(written: str) -> str:
    """The name that a variable is kept under. Doris puts `experimental_` before some, until they are stable."""
    name = written.lower().removeprefix("experimental_")
    name = _OTHER_NAMES.get(name, name)
    if name in VARIABLES:
        return name
    close = difflib.get_close_matches(name[:100], VARIABLES, 1)
    remedy = f"Did you mean {close[0]}?" if close else "SHOW VARIABLES lists them."
    raise UnknownVariableError(f"There is no variable {written[:100]}. {remedy}", written)


def other_names(name: str) -> list[str]:
    return [other for other, own in _OTHER_NAMES.items() if own == name]
