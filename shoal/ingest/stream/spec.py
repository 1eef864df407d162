"""How a stream of bytes becomes rows. The options are Doris's, which Stream Load and Routine Load have in common."""

from dataclasses import dataclass

from shoal.ingest.partial.given import PartialUpdate
from shoal.ingest.pipeline import Policy


@dataclass(frozen=True, kw_only=True)
class StreamSpec:
    format: str = "csv"  # or json, parquet or arrow
    codec: str | None = None
    separator: bytes = b"\t"
    delimiter: bytes = b"\n"
    enclose: int = -1  # a byte, or -1
    escape: int = -1
    trims_quotes: bool = False
    trims_spaces: bool = False
    is_empty_text_null: bool = False  # An empty CSV field is NULL in a text column too.
    skip_lines: int = 0
    has_names: bool = False  # the first line that is skipped may give the columns' order
    is_by_line: bool = False
    strips_array: bool = False
    keeps_digits: bool = False  # Every number in JSON is read as the text that spells it.
    json_paths: tuple[str, ...] = ()
    json_root: str | None = None
    columns: str | None = None
    hidden_columns: tuple[str, ...] = ()
    preceding_filter: str | None = None  # a condition on the fields, before any is mapped or converted
    where: str | None = None
    delete: str | None = None  # the condition under which a row deletes its key
    sequence: str | None = None
    is_negative: bool = False  # The rows are taken away from the table's sums.
    is_debezium: bool = False  # Each message is a change event, with the row before and after it.
    partial: PartialUpdate | None = None
    policy: Policy = Policy(is_empty_null=True, max_bad_ratio=0)  # noqa: RUF009 (it is immutable)
