"""The parsers against regular expressions and jieba itself, and a stored index against the terms that it was given."""

import random
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
import rjieba

from shoal.catalog.schema import Column
from shoal.search.indexes.definitions import TermIndex
from shoal.search.indexes.inverted import InvertedBuilder, StoredPostings
from shoal.search.terms import Between, OneOf, Pattern, starting_with
from shoal.search.text.analyzer import analyzer_of
from shoal.search.text.tokens import tokenize
from shoal.types import dtypes

LETTER, DIGIT, HAN = "[a-zé𐐨жA-ZÉЖ]", "[0-9]", "[中国𠀀]"
WORD_PATTERNS = {
    "english": "[A-Za-z0-9]+",
    "basic": f"{HAN}|(?:{LETTER}|{DIGIT})+",
    "unicode": f"{HAN}|(?:{LETTER}(?:[.':](?={LETTER}))?|{DIGIT}(?:[.',;](?={DIGIT}))?|_)+",
}


def by_row(texts, **properties):
    tokens = tokenize(pa.array(texts, pa.string()), analyzer_of(properties))
    found = [[] for _ in texts]
    for term, occurrence in zip(tokens.terms.to_pylist(), tokens.occurrences.tolist(), strict=True):
        found[occurrence >> 32].append((occurrence & 0xFFFFFFFF, term))
    return found


@pytest.mark.parametrize("parser", WORD_PATTERNS)
def test_a_parser_finds_the_words_of_its_pattern(parser):
    rng = random.Random(1)
    texts = ["".join(rng.choices("abZé𐐨Ж19中国𠀀_.':,; -😀\n", k=rng.randrange(12))) for _ in range(3000)]
    expected = [list(enumerate(word.lower() for word in re.findall(WORD_PATTERNS[parser], text))) for text in texts]
    assert by_row(texts, parser=parser, stopwords="none") == expected


def test_chinese_is_cut_as_jieba_cuts_each_text_alone():
    rng = random.Random(2)
    texts = ["".join(rng.choices("武汉市长江大桥哈中国人民龘", k=rng.randrange(9))) for _ in range(500)]
    assert by_row(texts, parser="chinese") == [list(enumerate(rjieba.cut(text))) for text in texts]
    for text, found in zip(texts, by_row(texts, parser="chinese", parser_mode="fine_grained"), strict=True):
        assert all(text.startswith(word, at) for at, word in found)
        assert {at + step for at, word in found for step in range(len(word))} == set(range(len(text)))
        assert [word for _, word in found if len(word) > 1] == [each for each in rjieba.cut_all(text) if len(each) > 1]


@dataclass(frozen=True)
class Held:
    content: bytes

    def read(self, parts, index_name):
        return b"".join(self.content[offset : offset + size] for offset, size, _ in parts)


def test_a_stored_index_gives_the_occurrences_that_it_was_built_from():
    rng = np.random.default_rng(3)
    lengths = np.append(rng.integers(0, 9, 20_000), 70_000)
    texts = pa.array([" ".join(f"w{int(5000**each)}" for each in rng.random(length)) for length in lengths])
    index = TermIndex("i", Column(1, "c", dtypes.STRING), analyzer_of({"parser": "english"}))
    builder, sink = InvertedBuilder(index), pa.BufferOutputStream()
    for start in range(0, len(texts), 7000):
        builder.add(texts[start : start + 7000])
    head = builder.write(sink)
    source = Held(sink.getvalue().to_pybytes())
    tests = [OneOf(("w1",)), OneOf(("w4999", "w2", "a", "z")), starting_with("w3"), Pattern("7$"), Between("w20", "w4")]
    for first, count in [(0, len(texts)), (3, 11), (9001, 5000), (len(texts) - 1, 1)]:
        stored, scanned = (
            StoredPostings(source, head, "i", first, count),
            tokenize(texts[first:][:count], index.analyzer),
        )
        assert stored.lengths.tolist() == lengths[first : first + count].tolist()
        for test in tests:
            assert stored.find(test).tolist() == scanned.find(test).tolist()
