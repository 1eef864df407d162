"""Cuts runs of Chinese characters into the words of jieba's dictionary. Words of other scripts stay as they are."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import rjieba
from numpy.typing import NDArray

from shoal.native.kernel import kernel
from shoal.native.working_arrays import Longs
from shoal.search.text.splitting import HAN
from shoal.types import arrow

Codes = NDArray[np.uint32]
_APART = " "  # goes after each run, so that one call cuts them all


class Cut(NamedTuple):
    words: pa.Array
    runs: Longs  # that each word comes from
    places: Longs  # its position within that run
    widths: Longs  # how many positions each run takes


def _codes(text: str) -> Codes:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _lengths(words: pa.Array) -> Longs:
    return arrow.integer_values(pc.utf8_length(words))


def _coarse(text: str) -> tuple[pa.Array, Longs]:
    """Returns words that do not overlap, and the character at which each starts."""
    words = pa.array(rjieba.cut(text), pa.string())
    lengths = _lengths(words)
    return words, lengths.cumsum() - lengths


@kernel()
def _locate(text: Codes, words: Codes, lengths: Longs, starts: Longs, is_covered: NDArray[np.bool_]) -> None:
    """jieba lists every word of the text by its start and then by its length, and says neither."""
    start = word_start = last_length = 0
    for word, length in enumerate(lengths):
        if length <= last_length:
            start += 1
        matched = 0
        while matched < length and start + length <= len(text):
            if text[start + matched] == words[word_start + matched]:
                matched += 1
            else:
                start, matched = start + 1, 0
        starts[word] = start
        is_covered[start : start + length] = True
        word_start, last_length = word_start + length, length


def _fine(text: str) -> tuple[pa.Array, Longs]:
    """Returns all words of several characters, overlapping or not, and the characters that are in none of them."""
    words = pa.array(rjieba.cut_all(text), pa.string())
    words = words.filter(pa.array(_lengths(words) > 1))
    codes, starts, is_covered = _codes(text), np.zeros(len(words), np.int64), np.zeros(len(text), np.bool_)
    _locate(codes, _codes("".join(words.to_pylist())), _lengths(words), starts, is_covered)
    singles = pa.array(list(codes[~is_covered].tobytes().decode("utf-32-le")), pa.string())
    starts = np.append(starts, np.flatnonzero(~is_covered))
    order = starts.argsort(kind="stable")
    return pa.concat_arrays([words, singles]).take(order), starts[order]


def cut_runs(runs: pa.Array, *, is_fine_grained: bool) -> Cut:
    """Words that overlap have their first character as their position, so that a phrase of them still lines up."""
    is_chinese = arrow.as_mask(pc.match_substring_regex(runs, f"^{HAN}"))
    chinese, others = np.flatnonzero(is_chinese), np.flatnonzero(~is_chinese)
    own = runs.take(chinese)
    words, starts = (_fine if is_fine_grained else _coarse)(_APART.join(own.to_pylist()))
    is_word = pc.not_equal(words, _APART)
    words, starts, lengths = words.filter(is_word), starts[arrow.as_mask(is_word)], _lengths(own)
    run_starts = (lengths + 1).cumsum() - lengths - 1
    within = run_starts.searchsorted(starts, "right") - 1
    widths = np.ones(len(runs), np.int64)
    if is_fine_grained:
        places, widths[chinese] = starts - run_starts[within], lengths
    else:
        places, widths[chinese] = np.arange(len(words)) - within.searchsorted(within), np.bincount(within)
    sources = np.append(chinese[within], others)
    order = sources.argsort(kind="stable")
    places = np.append(places, np.zeros(len(others), np.int64))
    return Cut(pa.concat_arrays([words, runs.take(others)]).take(order), sources[order], places[order], widths)
