"""Cuts a block of text into rows and fields, by Doris's rules. An incomplete row is left for the next block."""

import numpy as np
from numpy.typing import NDArray

from shoal.native.kernel import kernel

Bytes = NDArray[np.uint8]
Places = NDArray[np.int32]
_NEWLINE, _RETURN, _QUOTE, _BACKSLASH, _COMMA = b'\n\r"\\,'
MAX_EXACT_DIGITS = 15


@kernel(inline="always")
def _is_at(text: Bytes, at: int, wanted: Bytes) -> bool:
    if text[at] != wanted[0] or at + len(wanted) > len(text):
        return False
    step = 1
    while step < len(wanted) and text[at + step] == wanted[step]:
        step += 1
    return step == len(wanted)


@kernel()
def cut_csv(
    text: Bytes, separator: Bytes, delimiter: Bytes, enclose: int, escape: int, is_last: bool
) -> tuple[Bytes, Places, NDArray[np.bool_], Places, Places]:
    """The fields' bytes, their offsets and which are NULL; each row's first field, and where it starts in the text.

    A quote that is never closed gives its row a negative start.
    """
    content, ends, is_null = (
        np.empty(len(text), np.uint8),
        np.zeros(len(text) + 2, np.int32),
        np.zeros(len(text) + 1, np.bool_),
    )
    firsts, starts = np.zeros(len(text) + 2, np.int32), np.zeros(len(text) + 2, np.int32)
    at = size = fields = rows = 0
    strips_return = len(delimiter) == 1 and delimiter[0] == _NEWLINE
    while at < len(text):
        row_start, is_complete, is_open = at, False, False
        while not is_complete:
            field_start, floor = at, size
            is_enclosed = at < len(text) and text[at] == enclose
            if is_enclosed and not _is_at(text, at, separator) and not _is_at(text, at, delimiter):
                at, is_open = at + 1, True
                while at < len(text) and is_open:
                    is_doubled = text[at] == enclose and at + 1 < len(text) and text[at + 1] == enclose
                    if is_doubled or (text[at] == escape != enclose and at + 1 < len(text)):
                        at += 1
                    elif text[at] == enclose:
                        at, is_open, floor = at + 1, False, size
                        break
                    content[size], size, at = text[at], size + 1, at + 1
            while at < len(text) and not _is_at(text, at, delimiter) and not _is_at(text, at, separator):
                content[size], size, at = text[at], size + 1, at + 1
            is_complete = at >= len(text) or _is_at(text, at, delimiter)
            stop = at
            if is_complete and strips_return and size > floor and content[size - 1] == _RETURN:
                size, stop = size - 1, stop - 1
            is_null[fields] = (
                stop - field_start == 2 and text[field_start] == _BACKSLASH and text[field_start + 1] == ord("N")
            )
            fields += 1
            ends[fields] = size
            at += 0 if is_complete else len(separator)
        if at >= len(text) and not is_last:
            at = row_start
            break
        at = min(at + len(delimiter), len(text))
        if stop == row_start:  # an empty line
            fields -= 1
        else:
            starts[rows], firsts[rows + 1], rows = -1 - row_start if is_open else row_start, fields, rows + 1
    starts[rows], fields = at, firsts[rows]
    return content[: ends[fields]], ends[: fields + 1], is_null[:fields], firsts[: rows + 1], starts[: rows + 1]


@kernel()
def cut_json(
    text: Bytes, base: int, outer: int, is_by_line: bool, is_last: bool, quotes_all: bool = False, field_depth: int = 1
) -> tuple[Bytes, Places, int, int]:
    """The values at depth `outer`, their offsets, how much of the text they took, and the depth there.

    `base` is the depth at the start. A long number in a row's own fields is quoted, so as not to become a float.
    Those lie up to `field_depth` within a value. With `quotes_all` every number is, at any depth.
    """
    size_bytes = 2 * len(text) + 3 if quotes_all else len(text) + len(text) // 7 + 2
    content, ends = np.empty(size_bytes, np.uint8), np.zeros(len(text) + 2, np.int32)
    at = size = count = used = 0
    depth, used_depth, is_in_text = base, base, False
    while at < len(text):
        byte, at = text[at], at + 1
        is_between = depth <= outer and not is_in_text
        is_in_field = not is_in_text and depth > outer and (quotes_all or depth <= outer + field_depth)
        is_end = is_by_line and byte == _NEWLINE and (outer == 0 or is_between)
        if is_end:
            depth, is_in_text = 0, False
        elif is_between and (byte <= 32 or byte == _COMMA):
            is_end = not is_by_line or outer > 0
        elif is_between and ((byte == ord("[") and depth < outer) or (byte == ord("]") and depth == outer > 0)):
            depth, is_end = depth + (1 if byte == ord("[") else -1), True
        elif is_in_field and (ord("0") <= byte <= ord("9") or byte == ord("-")):
            start = at - 1
            while at < len(text) and (ord("0") <= text[at] <= ord("9") or text[at] in (43, 45, 46, 69, 101)):
                at += 1
            quotes = int(quotes_all or at - start > MAX_EXACT_DIGITS)
            content[size] = content[size + quotes + at - start] = _QUOTE
            content[size + quotes : size + quotes + at - start] = text[start:at]
            size += at - start + 2 * quotes
        else:
            content[size], size = byte, size + 1
            if is_in_text and byte == _BACKSLASH and at < len(text) and text[at] != _NEWLINE:
                content[size], size, at = text[at], size + 1, at + 1
            elif byte == _QUOTE:
                is_in_text = not is_in_text
            elif not is_in_text and byte | 32 in (ord("{"), ord("}")):  # either kind of bracket
                depth += 1 if byte | 32 == ord("{") else -1
                is_end = depth <= outer and not (is_by_line and outer == 0)
                depth = max(depth, 0)
        if is_end or (is_last and at == len(text)):
            if size > ends[count]:
                ends[count + 1], count = size, count + 1
            used, used_depth = at, depth
    return content[: ends[count]], ends[: count + 1], used, used_depth


@kernel()
def cut_csv_messages(
    text: Bytes, bounds: Places, separator: Bytes, delimiter: Bytes, enclose: int, escape: int
) -> tuple[Bytes, Places, NDArray[np.bool_], Places, Places]:
    """As `cut_csv`, but no row and no quote reaches from one message into the next."""
    most = len(text) + len(bounds) + 1
    content, is_null = np.empty(len(text), np.uint8), np.empty(most, np.bool_)
    ends, firsts, starts = np.zeros(most, np.int32), np.zeros(most, np.int32), np.zeros(most, np.int32)
    size = fields = rows = 0
    for message in range(len(bounds) - 1):
        start = bounds[message]
        own = cut_csv(text[start : bounds[message + 1]], separator, delimiter, enclose, escape, True)
        own_content, own_ends, own_nulls, own_firsts, own_starts = own
        for at in range(len(own_content)):
            content[size + at] = own_content[at]
        for at in range(len(own_nulls)):
            ends[fields + at + 1], is_null[fields + at] = size + own_ends[at + 1], own_nulls[at]
        for at in range(len(own_firsts) - 1):
            firsts[rows + at + 1] = fields + own_firsts[at + 1]
            starts[rows + at] = own_starts[at] + (start if own_starts[at] >= 0 else -start)
        size, fields, rows = size + len(own_content), fields + len(own_nulls), rows + len(own_firsts) - 1
    starts[rows] = bounds[-1]
    return content[:size], ends[: fields + 1], is_null[:fields], firsts[: rows + 1], starts[: rows + 1]


@kernel()
def cut_json_messages(
    text: Bytes, bounds: Places, outer: int, quotes_all: bool, field_depth: int
) -> tuple[Bytes, Places, Places]:
    """The values at depth `outer` of each message, their offsets, and the message that each is from.

    An array that is not closed gives one more value, which is not JSON.
    """
    most = len(text) + len(bounds)
    content = np.empty(2 * len(text) + 4 * len(bounds), np.uint8)
    ends, origins, size, count = np.zeros(most + 1, np.int32), np.empty(most, np.int32), 0, 0
    for message in range(len(bounds) - 1):
        own = text[bounds[message] : bounds[message + 1]]
        own_content, own_ends, _, depth = cut_json(own, 0, outer, False, True, quotes_all, field_depth)
        for at in range(len(own_content)):
            content[size + at] = own_content[at]
        for at in range(1, len(own_ends)):
            ends[count + 1], origins[count], count = size + own_ends[at], message, count + 1
        size += len(own_content)
        if depth == outer == 1:
            content[size], size = ord("["), size + 1
            ends[count + 1], origins[count], count = size, message, count + 1
    return content[:size], ends[: count + 1], origins[:count]
