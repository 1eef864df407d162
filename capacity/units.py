"""Sizes, counts and lengths of time as people write them. GB is 10^9 bytes, and GiB 2^30."""

import re
from collections.abc import Sequence

from shoal.editlog.errors import InputError

_MARKS = ",. '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_QUANTITY = re.compile(rf"(\d[\d{_MARKS}]*?(?:e[-+]?\d{{1,2}})?)\s*([a-z]*)")
_GROUPED = re.compile(rf"[1-9]\d{{0,2}}([{_MARKS}])\d{{3}}(\1\d{{3}})*|\d+")
_MULTIPLIERS = (
    {"": 1, "b": 1, "bytes": 1, "mil": 10**6, "million": 10**6, "bil": 10**9}
    | {letter + unit: 1000**power for power, letter in enumerate("kmgt", 1) for unit in ("", "b")}
    | {letter + unit: 1024**power for power, letter in enumerate("kmgt", 1) for unit in ("i", "ib")}
)
_DAYS = {"": 1, "d": 1, "w": 7, "mo": 30, "y": 365}


def _number(digits: str, *, is_grouped: bool) -> float:
    marks = [character for character in digits if character in ",."]
    point = None
    if marks and not is_grouped and marks.count(marks[-1]) == 1:  # A mark that repeats can only group thousands.
        point = marks[-1]
    kept = [character for character in digits if character == point or character not in _MARKS]
    return float("".join(kept).replace(",", "."))


def parse_quantities(texts: Sequence[str]) -> list[float | None]:
    """None for what is not a quantity. These are counts, so if all could be whole numbers, 1.234 is a thousand."""
    matches = [None if text.isdecimal() else _QUANTITY.fullmatch(text.strip().lower()) for text in texts]
    is_grouped = all(_GROUPED.fullmatch(match[1]) for match in matches if match and not match[2])

    def value(text: str, match: re.Match[str] | None) -> float | None:
        if match is None or match[2] not in _MULTIPLIERS:
            return float(text) if text.isdecimal() else None
        is_thousands = is_grouped if not match[2] else bool(re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", match[1]))
        return _number(match[1], is_grouped=is_thousands) * _MULTIPLIERS[match[2]]

    return list(map(value, texts, matches))


def parse_quantity(option: str, text: str, example: str) -> float:
    [value] = parse_quantities([text[:100]])
    if not value:
        raise InputError(f"{option} takes a positive amount such as {example}, not {text[:100]!r}.")
    return value


def parse_days(option: str, text: str) -> int:
    match = re.fullmatch(r"(\d{1,5}) ?(d|w|mo|y|)(?:ays?|eeks?|nths?|ears?)?", text.strip().lower())
    if match is None or not int(match[1]):
        raise InputError(f"{option} takes a length of time such as 90d, 12w, 6mo or 1y, not {text[:100]!r}.")
    return int(match[1]) * _DAYS[match[2]]


def format_bytes(count: float) -> str:
    power = next((power for power in range(4) if abs(count) < 999.5 * 1000**power), 4)
    return f"{count / 1000**power:.3g} {('bytes', 'KB', 'MB', 'GB', 'TB')[power]}"
