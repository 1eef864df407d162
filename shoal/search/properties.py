"""Reads the PROPERTIES of an index. One that is not known is refused by name."""

from collections.abc import Collection, Mapping

from shoal.editlog.errors import InputError


def require_known(given: Mapping[str, str], known: Collection[str], owner: str) -> None:
    if unknown := sorted(given.keys() - set(known)):
        raise InputError(f"{owner} has no property {unknown[0][:80]}. It takes {', '.join(known)}.")


def choice(given: Mapping[str, str], name: str, choices: Collection[str], default: str | None = None) -> str:
    """Without a default, the property must be given."""
    value = given.get(name, default or "").lower()
    if value not in choices:
        found = f", not {value[:80]!r}" if name in given else ", and must be given"
        raise InputError(f"The property {name} is {' or '.join(choices)}{found}.")
    return value


def flag(given: Mapping[str, str], name: str, *, default: bool) -> bool:
    return choice(given, name, ("true", "false"), str(default)) == "true"


def count(given: Mapping[str, str], name: str, allowed: range, default: int | None = None) -> int:
    value = given.get(name, str(default))
    if not (value.isascii() and value.isdecimal() and len(value) < 10 and int(value) in allowed):
        found = f", not {value[:80]!r}" if name in given else ", and must be given"
        raise InputError(f"The property {name} is a number from {allowed[0]} to {allowed[-1]:,}{found}.")
    return int(value)
