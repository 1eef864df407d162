"""Reads a TOML file whose every key must be known and of the right type."""

import difflib
import tomllib
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from shoal.editlog.errors import InputError

MAX_BYTES = 4 << 20
Shapes = Mapping[str, tuple[type, ...]]
_WORDS = {str: "text in quotes", bool: "true or false", int: "a whole number", float: "a number", date: "a date"}
_WORDS |= {list: "a list", dict: "a table"}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MB. Is it the right file?")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text goes in quotes; a Windows path in 'single' ones."
        ) from None


def checked(table: object, shapes: Shapes, where: str) -> dict[str, Any]:
    """The table with its keys in lower case and with _ for -."""
    if not isinstance(table, dict):
        raise InputError(f"{where} must be a table with keys such as {', '.join(list(shapes)[:3])}.")
    result = {}
    for written, value in table.items():
        key = written.strip().lower().replace("-", "_")
        if key not in shapes:
            close = difflib.get_close_matches(key, shapes, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are: {', '.join(shapes)}."
            raise InputError(f"There is no key {written!r} in {where}. {hint}")
        if key in result:
            raise InputError(f"{key} is given twice in {where}. Keep one.")
        kinds = shapes[key]
        if not isinstance(value, (*kinds, int) if float in kinds else kinds) or (
            type(value) is bool and bool not in kinds
        ):
            raise InputError(f"In {where}, {written} must be {' or '.join(_WORDS[each] for each in kinds)}.")
        result[key] = value
    return result
