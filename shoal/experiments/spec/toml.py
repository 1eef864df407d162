"""Reads TOML into a `TomlTable` class, whose fields declare every key and what it takes.

msgspec does the checking. Its errors are for programmers, so they are put in plain words here.
"""

import difflib
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, TypeVar, Union, get_args, get_origin

import msgspec

from shoal.editlog.errors import InputError

MAX_BYTES = 4 << 20
_MOST_VALUE_LINES = 500  # Past a longer value, keys are given no line.


class TomlTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """TOML has no null, so None always means that a key was left out.

    To say in other words what a key takes, annotate its type with `msgspec.Meta(description=...)`.
    """


class DateOrText:
    """A TOML date, with or without a time, or text. msgspec has no union of these, as it reads dates from text."""

    def __init__(self, value: object) -> None:
        if not isinstance(value, date | str):
            raise TypeError("Expected a date or text")
        self.value = value


SomeTable = TypeVar("SomeTable", bound=TomlTable)

_WORDS: dict[object, str] = {
    str: "text in quotes",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    DateOrText: "a date or text in quotes",
    list: "a list",
    list[str]: "a list of such texts",
    dict: "a table",
    dict[str, str]: "a table with each entry as text in quotes",
    list[str | int]: "a list of such texts",
    dict[str, str | list[str]]: "a table with each entry as text in quotes, or a list of such texts",
}


class TomlFile(NamedTuple):
    name: str
    text: str

    def parse(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self.text)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{self.name} is not valid TOML: {error}. Text goes in quotes; a Windows path in 'single' ones."
            ) from None

    def line_of(self, keys: Sequence[str]) -> int | None:
        """Finds the line that gives a key. The parser keeps no positions, so statements are parsed one at a time."""
        places = _places(self.text)
        return places.get(tuple(keys)) or places.get(tuple(map(fold_key, keys)))

    def place_of(self, keys: Sequence[str]) -> str:
        line = self.line_of(keys)
        return ", ".join(filter(None, [self.name, f"line {line}" if line else None, ".".join(keys)]))


def _keys_in(table: object, depth: int = 3) -> Iterator[tuple[str, ...]]:
    for key, value in table.items() if isinstance(table, dict) and depth else ():
        yield (key,)
        yield from ((key, *inner) for inner in _keys_in(value, depth - 1))


@lru_cache(maxsize=1)
def _places(text: str) -> dict[tuple[str, ...], int]:
    """The first line of each key, as it is written and folded. A statement is as many lines as it takes to parse."""
    places: dict[tuple[str, ...], int] = {}
    header, statement = "", list[str]()
    for number, line in enumerate(text.split("\n"), 1):
        statement.append(line)
        is_header = statement[0].lstrip().startswith("[")
        with suppress(tomllib.TOMLDecodeError):
            table = tomllib.loads("\n".join(["" if is_header else header, *statement, ""]))
            for keys in _keys_in(table):
                places.setdefault(keys, number + 1 - len(statement))
                places.setdefault(tuple(map(fold_key, keys)), number + 1 - len(statement))
            header, statement = statement[0] if is_header else header, []
        if len(statement) > _MOST_VALUE_LINES:
            break
    return places


def read_toml(path: Path) -> TomlFile:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MB. Is it the right file?")
        return TomlFile(str(path), content.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def convert_table(table: object, kind: type[SomeTable], where: str) -> SomeTable:
    """A key may be written in any case, and with - for _. `where` names the table and its file in errors."""
    if not isinstance(table, dict):
        raise InputError(f"{where} must be a table with keys such as {', '.join(list(_types(kind))[:3])}.")
    values = {}
    for written, value in table.items():
        if fold_key(written) in values:
            raise InputError(f"{fold_key(written)} is given twice in {where}. Keep one.")
        values[fold_key(written)] = value
    try:
        return msgspec.convert(values, kind, dec_hook=_construct)
    except msgspec.ValidationError as error:
        raise InputError(_first_problem(table, kind, where) or f"In {where}: {error}.") from None


def fold_key(written: str) -> str:
    return written.strip().lower().replace("-", "_")


def _construct(kind: Any, value: object) -> object:
    """msgspec calls this for a type that it does not know, such as `DateOrText`."""
    return kind(value)


def _types(kind: type[TomlTable]) -> dict[str, Any]:
    return {field.encode_name: field.type for field in msgspec.structs.fields(kind)}


def _first_problem(table: dict[str, object], kind: type[TomlTable], where: str) -> str | None:
    """Finds the key at fault by converting each value alone, since msgspec names it only within its message."""
    types = _types(kind)
    for written, value in table.items():
        key = fold_key(written)
        if key not in types:
            close = difflib.get_close_matches(key, types, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are: {', '.join(types)}."
            return f"There is no key {written!r} in {where}. {hint}"
        try:
            msgspec.convert(value, types[key], dec_hook=_construct)
        except msgspec.ValidationError:
            return f"In {where}, {written} must be {_in_words(types[key])}."
    return None


def _in_words(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return str(arguments[1].description)
    if origin in (Union, UnionType):
        return " or ".join(_in_words(each) for each in arguments if each is not NoneType)
    return _WORDS.get(kind) or _WORDS[origin]
