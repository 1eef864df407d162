"""An analyzer says how text is cut into terms. A column's values and the search string go through the same one."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from shoal.editlog.errors import InputError
from shoal.search import extra, properties

NONE, ENGLISH, UNICODE, CHINESE, BASIC = PARSERS = ("none", "english", "unicode", "chinese", "basic")
_OTHER_NAMES = {"standard": UNICODE}
_LACKING = ("icu", "ik")  # An index may name these parsers of Doris, but its column then cannot be searched.
_CUSTOM = ("analyzer", "normalizer")
# The last three change only what Doris's index stores. Shoal's always has positions and long values.
_PROPERTIES = """
    parser built_in_analyzer parser_mode lower_case stopwords char_filter_type char_filter_pattern
    char_filter_replacement analyzer normalizer support_phrase ignore_above dict_compression
""".split()


class Analyzer(NamedTuple):
    parser: str
    is_fine_grained: bool = False
    lowers_case: bool = False
    drops_stop_words: bool = False
    replaced: str = ""  # Each of these characters becomes `replacement` before the text is cut.
    replacement: str = " "

    @property
    def text(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_text(cls, text: str) -> "Analyzer":
        return cls(*json.loads(text))

    @property
    def is_usable(self) -> bool:
        return self.parser in PARSERS and (self.parser != CHINESE or extra.is_installed(extra.CHINESE_LIBRARY))

    def require_usable(self) -> None:
        if self.parser not in PARSERS:
            raise InputError(f"The analyzer {self.parser} is not supported. The parsers are {', '.join(PARSERS)}.")
        if self.parser == CHINESE:
            extra.require(extra.CHINESE_LIBRARY, "The parser chinese")


WHOLE_VALUES = Analyzer(NONE)


def _replacing(given: Mapping[str, str]) -> tuple[str, str]:
    if not any(name.startswith("char_filter_") for name in given):
        return "", " "
    properties.choice(given, "char_filter_type", ("char_replace",))
    replaced, replacement = given.get("char_filter_pattern"), given.get("char_filter_replacement") or " "
    if not replaced or len(replacement) > 1:
        raise InputError("char_replace takes the characters of char_filter_pattern, and one char_filter_replacement.")
    return replaced, replacement


def analyzer_of(given: Mapping[str, str]) -> Analyzer:
    """Reads the properties of an inverted index."""
    properties.require_known(given, _PROPERTIES, "An inverted index")
    if custom := [given[name] for name in _CUSTOM if given.get(name)]:
        return Analyzer(f"{custom[0][:80]!r}")
    name = "parser" if "parser" in given else "built_in_analyzer"
    parser = properties.choice(given, name, (*PARSERS, *_OTHER_NAMES, *_LACKING), NONE)
    if (parser := _OTHER_NAMES.get(parser, parser)) in _LACKING:
        return Analyzer(parser)
    mode = properties.choice(given, "parser_mode", ("coarse_grained", "fine_grained"), "coarse_grained")
    keeps_stop_words = "stopwords" in given and properties.choice(given, "stopwords", ("none",))
    analyzer = Analyzer(
        parser,
        parser == CHINESE and mode == "fine_grained",
        properties.flag(given, "lower_case", default=True),
        parser in (UNICODE, CHINESE) and not keeps_stop_words,
        *_replacing(given),
    )
    return WHOLE_VALUES if parser == NONE else analyzer


def built_in(name: str) -> Analyzer:
    """The analyzer that USING ANALYZER names."""
    if name.lower() not in (*PARSERS, *_OTHER_NAMES):
        Analyzer(f"{name[:80]!r}").require_usable()
    return analyzer_of({"parser": name})


DEFAULT = built_in(BASIC)  # of a column that has no index
