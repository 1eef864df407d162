"""Numbers as accounts have them: with a currency or a percent sign, and a loss as (5.00) or 5.00-."""

import pyarrow as pa
import pyarrow.compute as pc

PERCENT = "%"
# Any three capitals would also take in "SKU 12". Codes that are common words or names (ALL, PEN, PHP) are left out.
_CURRENCY_CODES = (
    "AED|ARS|AUD|BDT|BGN|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|ISK|JPY|KES|KRW|KZT|MXN|MYR|"
    "NGN|NOK|NZD|PKR|PLN|QAR|RMB|RON|RSD|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
_SYMBOL = r"[A-Z]{0,2}\p{Sc}"  # $, R$ and US$ are three units
_WORD = rf"{_CURRENCY_CODES}|kr\.?|zł|Kč|Rs\.?"
_SPACE = r"\p{Zs}"
_SIGN = "[-+\N{MINUS SIGN}]"
_DIGITS = rf"[.,]?\d(?:[\d.,'{_SPACE}]*\d)?"
_LOSS = rf"\(({_DIGITS})\)|({_DIGITS})-"
_SIGNED = rf"(?:{_SIGN}?{_DIGITS}|{_LOSS}|-)"  # a dash beside a unit is zero
_WITH_UNIT = rf"{_SIGN}?(?:{_SYMBOL}|(?:{_WORD}){_SPACE}){_SPACE}*{_SIGNED}|{_SIGNED}{_SPACE}*(?:{_SYMBOL}|{_WORD}|%)"
_AMOUNT = rf"^(?:{_WITH_UNIT}|\((?:{_WITH_UNIT})\))$"
_UNIT = rf"{_SPACE}*(?:{_WORD}|{_SYMBOL}|%){_SPACE}*"


def is_amount(text: pa.Array) -> pa.Array:
    return pc.match_substring_regex(text, _AMOUNT)


def is_loss(text: pa.Array) -> pa.Array:
    """Marks the numbers that are written as losses. The text must have no units."""
    return pc.match_substring_regex(text, f"^(?:{_LOSS})$")


def units(text: pa.Array) -> pa.Array:
    """The unit of each value, and NULL for a value that is not an amount."""
    return pc.if_else(is_amount(text), pc.replace_substring_regex(text, r"[^\pL\p{Sc}%]+", ""), None)


def without_units(text: pa.Array) -> pa.Array:
    """Rewrites each amount as a signed number, with its decimal and thousands marks as they were.

    Other text is unchanged.
    """
    numbers = pc.replace_substring_regex(text, _UNIT, "")
    numbers = pc.if_else(pc.equal(numbers, "-"), "0", numbers)
    numbers = pc.if_else(is_amount(text), numbers, text)
    return pc.replace_substring_regex(numbers, f"^(?:{_LOSS})$", r"-\1\2")


def hundredths(digits: pa.Array) -> pa.Array:
    """Moves the point in the text. Dividing the float by 100 would not give the float that is nearest to 0.011."""
    return pc.binary_join_element_wise(digits, "e-2", "")
