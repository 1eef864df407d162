"""Reads Doris's options for a stream, which are a Stream Load's headers or a Routine Load's properties."""

import json
import re
from collections.abc import Mapping

from shoal.editlog.errors import InputError
from shoal.ingest.partial.given import PartialUpdate
from shoal.ingest.pipeline import Policy
from shoal.ingest.stream.spec import StreamSpec
from shoal.types import time_zones

_SKIPPED_LINES = {"csv": 0, "csv_with_names": 1, "csv_with_names_and_types": 2}
_FORMATS = (*_SKIPPED_LINES, "json", "parquet", "arrow")
_CODECS = {
    "gz": "gzip",
    "gzip": "gzip",
    "deflate": "gzip",
    "bz2": "bz2",
    "lz4": "lz4",
    "lz4frame": "lz4",
    "lz4_frame": "lz4",
    "bzip2": "bz2",
    "zstd": "zstd",
}
_PLAIN = ("", "plain", "none", "identity")
_UPDATE_MODES = ("upsert", "update_fixed_columns", "update_flexible_columns")
_QUOTED_OR_BREAK = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|`[^`]*+`|['"`].*)|\\[nrt]""")


def _unfolded(text: str) -> str:
    """A header cannot hold a line break, so one between the words of a long list may come written as \\n."""
    return _QUOTED_OR_BREAK.sub(lambda match: match[1] or " ", text)


class Options:
    """Values by name, as text. `noun` is what a message calls one of them."""

    def __init__(self, given: Mapping[str, str], noun: str) -> None:
        self.given, self.noun = given, noun

    def wrong(self, name: str, wanted: str) -> InputError:
        return InputError(f"The {self.noun} {name} is {wanted}, not {self.given[name].strip()[:80]!r}.")

    def choice(self, name: str, allowed: tuple[str, ...]) -> str:
        """The first is the default."""
        if (text := self.given.get(name, "").strip().lower() or allowed[0]) not in allowed:
            remedy = f"Use {' or '.join(filter(None, allowed))}."
            raise InputError(f"The {self.noun} {name}: {text[:80]} is not supported. {remedy}")
        return text

    def flag(self, name: str, *, default: bool = False) -> bool:
        return self.choice(name, ("true", "false") if default else ("false", "true")) == "true"

    def number(self, name: str, default: float, low: float, high: float) -> float:
        if not (text := self.given.get(name, "").strip()):
            return default
        if not re.fullmatch(r"\d*\.?\d+([eE]-\d+)?", text) or not low <= float(text) <= high:
            raise self.wrong(name, f"a number from {low:g} to {high:,.0f}")
        return float(text)

    def names(self, name: str) -> list[str]:
        return [each.strip(" `") for each in self.given.get(name, "").split(",") if each.strip()]

    def content(self, name: str, default: str = "") -> bytes:
        """Decodes text that is written with escapes, as in \\x01, \\x0102 or \\t."""
        spelled = re.sub(
            r"(?i)\\x((?:[0-9a-f]{2})+)",
            lambda match: bytes.fromhex(match[1]).decode(errors="surrogateescape"),
            self.given.get(name) or default,
        )
        plain = re.sub(r"\\([tnr])", lambda match: {"t": "\t", "n": "\n", "r": "\r"}[match[1]], spelled)
        if not 0 < len(content := plain.encode(errors="surrogateescape")) <= 64:
            raise self.wrong(name, "1 to 64 bytes")
        return content

    def byte(self, name: str) -> int:
        """Returns -1 if it is not given."""
        if name in self.given and len(self.content(name)) != 1:
            raise self.wrong(name, "one byte")
        return self.content(name)[0] if name in self.given else -1


def _json_paths(options: Options) -> tuple[str, ...]:
    try:
        paths = json.loads(_unfolded(options.given["jsonpaths"]))
    except (ValueError, RecursionError):
        paths = None
    if not (
        isinstance(paths, list) and paths and all(isinstance(each, str) and each.startswith("$") for each in paths)
    ):
        raise options.wrong("jsonpaths", 'a list such as ["$.a", "$.b"]')
    return tuple(each.removesuffix(".") for each in paths)


def _partial(options: Options, kind: str) -> PartialUpdate | None:
    mode = options.choice("unique_key_update_mode", ("", *_UPDATE_MODES))
    may_add_keys = options.choice("partial_update_new_key_behavior", ("append", "error")) == "append"
    if options.flag("partial_columns") and mode == "upsert":
        raise InputError("partial_columns asks for a partial update, and unique_key_update_mode does not. Give one.")
    if mode == "update_flexible_columns" and kind != "json":
        raise InputError("UPDATE_FLEXIBLE_COLUMNS needs rows that name their columns. Use the format json.")
    if not options.flag("partial_columns") and mode in ("", "upsert"):
        return None
    if mode != "update_flexible_columns" and kind == "json" and not options.given.get("columns"):
        raise InputError(
            "A partial update needs its columns, or a key that a row lacks would become NULL. "
            "List them, or give unique_key_update_mode the value UPDATE_FLEXIBLE_COLUMNS."
        )
    return PartialUpdate(mode == "update_flexible_columns", may_add_keys)


def read_spec(options: Options, default_zone: str) -> StreamSpec:
    given, noun = options.given, options.noun
    merge_type = options.choice("merge_type", ("append", "delete", "merge"))
    kind = options.choice("format", _FORMATS)
    if (merge_type == "merge") != ("delete" in given):
        raise InputError(f"The {noun}s merge_type: MERGE and delete go together. Give both, or neither.")
    time_zones.find_zone(zone := given.get("timezone") or default_zone)
    codecs = (_CODECS.get(options.choice(name, (*_PLAIN, *_CODECS))) for name in ("compress_type", "content-encoding"))
    if options.flag("trim_space") and "enclose" in given:
        raise InputError(f"The {noun} trim_space is not supported together with enclose. Leave one out.")
    is_json = kind == "json"  # some clients send a separator with it all the same
    return StreamSpec(
        format="csv" if kind in _SKIPPED_LINES else kind,
        codec=next(filter(None, codecs), None),
        separator=b"\t" if is_json else options.content("column_separator", "\t"),
        delimiter=options.content("line_delimiter", "\n"),
        enclose=options.byte("enclose"),
        escape=options.byte("escape"),
        trims_quotes=options.flag("trim_double_quotes"),
        trims_spaces=options.flag("trim_space"),
        is_empty_text_null=options.flag("empty_field_as_null"),
        skip_lines=_SKIPPED_LINES.get(kind) or int(options.number("skip_lines", 0, 0, 1e9)),
        has_names=bool(_SKIPPED_LINES.get(kind)),
        is_by_line=options.flag("read_json_by_line"),
        strips_array=options.flag("strip_outer_array"),
        keeps_digits=options.flag("num_as_string"),
        json_paths=_json_paths(options) if given.get("jsonpaths") else (),
        json_root=given.get("json_root", "").removesuffix(".") or None,
        columns=_unfolded(given.get("columns", "")) or None,
        hidden_columns=tuple(options.names("hidden_columns")),
        where=_unfolded(given.get("where", "")) or None,
        delete="true" if merge_type == "delete" else given.get("delete"),
        sequence=given.get("function_column.sequence_col") or None,
        is_negative=options.flag("negative"),
        partial=_partial(options, kind),
        policy=Policy(
            zone,
            is_strict=options.flag("strict_mode", default=True),
            is_empty_null=True,
            max_bad_ratio=options.number("max_filter_ratio", 0, 0, 1),
        ),
    )
