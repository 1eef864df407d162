"""Finds which keys of a file are at fault, so that a check of the whole need not know where each value came from."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from shoal.editlog.errors import CancelledError, InputError
from shoal.experiments.spec.toml import TomlFile

Keys = tuple[str, ...]  # the way to a value, as in experiments.checkout.window

_OPTION = re.compile(r"(?<![\w-])--([a-z]+(?:-[a-z]+)*)(?: (\w+)=([\w%]+)(?![\w%,])| (\d{4}-\d\d-\d\d))?")
_PLURALS = {"guardrail", "margin", "cap", "covariate", "accept_check"}
_MOST_MISTAKES = 20  # in one table


class Mistake(NamedTuple):
    keys: Keys
    message: str

    def described(self, file: TomlFile | None) -> str:
        place = ".".join(self.keys) if file is None else file.place_of(self.keys)
        return f"{place}: {self.message}" if place else self.message


def in_keys(message: str) -> str:
    """Writes the options that a message names as the keys of a file."""

    def as_key(option: re.Match[str]) -> str:
        key = option[1].replace("-", "_")
        key += "s" if key in _PLURALS else ""
        if option[2]:
            return f'{key} = {{ {option[2]} = "{option[3]}" }}'
        return f"{key} = {option[4]}" if option[4] else key

    return _OPTION.sub(as_key, message)


def error_of(attempt: Callable[[], object]) -> str | None:
    try:
        attempt()
    except CancelledError:
        raise
    except InputError as error:
        return in_keys(str(error))
    return None


def _texts(value: object) -> list[str]:
    return [str(each) for each in (value if isinstance(value, list | dict) else [value]) if str(each)]


def _mentions(message: str, texts: Iterable[str]) -> bool:
    return any(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", message) for text in texts)


def find_mistakes(
    values: Mapping[Keys, Any], attempt: Callable[[Mapping[Keys, Any]], object], table: Keys
) -> Iterator[Mistake]:
    """A key is at fault if the error goes without it; or changes, and speaks of it. Then the rest are tried again.

    An error that no key accounts for, such as a missing one, is laid to the table. After a key has been taken out, such
    an error may be of our own making, as may one that asks for that key. Those are passed over.
    """
    left = dict(values)

    def error_without(keys: Keys | None) -> str | None:
        return error_of(lambda: attempt({other: value for other, value in left.items() if other != keys}))

    while len(values) - len(left) < _MOST_MISTAKES and (message := error_without(None)):
        changed = {keys: other for keys in left if (other := error_without(keys)) != message}
        named = [keys for keys in changed if _mentions(message, [keys[-1], *_texts(left[keys])])]
        quoted = [keys for keys in named if _mentions(message, map(repr, [keys[-1], *_texts(left[keys])]))]
        cures = [keys for keys, other in changed.items() if other is None]
        culprit = next(iter([keys for keys in named if keys in cures] + quoted + cures + named), None)
        taken_out = [keys[-1] for keys in values if keys not in left]
        is_unknown_key = culprit is not None and _mentions(message, [repr(culprit[-1])])
        if not taken_out or is_unknown_key or (culprit is not None and not _mentions(message, taken_out)):
            yield Mistake(culprit or table, message)
        if culprit is None or culprit[: len(table)] != table:
            return
        del left[culprit]
