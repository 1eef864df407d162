"""What a Stream Load's headers ask for. Each one that Doris or StarRocks has is honoured, harmless, or refused."""

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from shoal.catalog.checks import check_task_key
from shoal.catalog.service import PREPARE_TIMEOUT_SECONDS
from shoal.editlog.errors import InputError
from shoal.ingest.stream.options import Options, read_spec
from shoal.ingest.stream.spec import StreamSpec

_PRIORITY_LANE_SECONDS = 300
DEFAULT_TIMEOUT_SECONDS = 259_200
# Other names for the same headers, mostly StarRocks's.
SYNONYMS = {
    "time_zone": "timezone",
    "cloud_cluster": "compute_group",
    "warehouse": "compute_group",
    "row_delimiter": "line_delimiter",
    "skip_header": "skip_lines",
    "compression": "compress_type",
    "partial_update": "partial_columns",
}
# These tune work that Shoal does in its own way, or qualify something that is refused. They cannot change a result.
HARMLESS = """
    auth_code enable_merge_commit enable_profile enable_replicated_storage exec_mem_limit fuzzy_parse group_commit
    idle_transaction_timeout ignore_json_size load_dop load_mem_limit load_stream_per_node load_to_single_tablet
    log_rejected_record_num memtable_on_sink_node merge_commit_async merge_commit_interval_ms merge_commit_parallel
    partial_update_mode redirect-policy send_batch_parallelism
    skip_record_to_audit_log_table transmission_compression_type
""".split()
_SECOND_PHASE = "To commit or abort a load, call _stream_load_2pc."
# For each header, the one value that asks for nothing, and the remedy for any other.
REFUSED = {
    "merge_condition": ("", "Give the table the property function_column.sequence_col."),
    "enable_text_validate_utf8": ("true", "Text is always UTF-8; convert the body."),
    "envelope": ("none", "Pick the fields with jsonpaths, and the deletions with merge_type and delete."),
    "sql": ("", "Use the headers columns and where."),
    "txn_id": ("", _SECOND_PHASE),
    "txn_operation": ("", _SECOND_PHASE),
    "txn_op": ("", _SECOND_PHASE),
    "channel_id": ("", "Send each part as a load of its own."),
    "wal_id": ("", "Leave it out."),
}


@dataclass(frozen=True, kw_only=True)
class LoadHeaders:
    label: str
    task_key: str
    comment: str
    compute_group: str | None
    priority: str | None
    is_two_phase: bool
    timeout_seconds: int
    prepared_seconds: float
    partitions: list[str]
    are_temporary: bool
    spec: StreamSpec


def _by_main_names(sent: Mapping[str, str]) -> dict[str, str]:
    """Returns the headers that bear on the load. Those that cannot be honoured raise."""
    given = {name: value for name, value in sent.items() if name not in HARMLESS}
    for name, (neutral, remedy) in REFUSED.items():
        if (text := given.get(name, "").strip().lower()) not in ("", neutral):
            raise InputError(f"The header {name}{f': {text[:80]}' if neutral else ''} is not supported. {remedy}")
    for other, name in SYNONYMS.items():
        if other in given and given.setdefault(name, given[other]) != given[other]:
            raise InputError(f"The headers {name} and {other} mean the same. Give one of them.")
    return given


def read_headers(sent: Mapping[str, str], default_zone: str = "UTC") -> LoadHeaders:
    given = _by_main_names(sent)
    options = Options(given, "header")
    label = given.get("label") or str(uuid.uuid4())
    task_key = given.get("task_key", "")
    if not re.fullmatch(r"[-_A-Za-z0-9:]{1,128}", label):
        raise options.wrong("label", "1 to 128 letters, digits, - _ or :")
    if "task_key" in given:
        check_task_key(task_key)
    if "partitions" in given and "temporary_partitions" in given:
        raise InputError("Give the header partitions or temporary_partitions, not both.")
    timeout_seconds = int(options.number("timeout", DEFAULT_TIMEOUT_SECONDS, 1, DEFAULT_TIMEOUT_SECONDS))
    return LoadHeaders(
        label=label,
        task_key=task_key,
        comment=given.get("comment", ""),
        compute_group=given.get("compute_group"),
        priority=given.get("priority") or ("P1" if timeout_seconds < _PRIORITY_LANE_SECONDS else None),
        is_two_phase=options.flag("two_phase_commit"),
        timeout_seconds=timeout_seconds,
        prepared_seconds=max(PREPARE_TIMEOUT_SECONDS, options.number("timeout", 1, 1, DEFAULT_TIMEOUT_SECONDS)),
        partitions=options.names("partitions") or options.names("temporary_partitions"),
        are_temporary="temporary_partitions" in given,
        spec=read_spec(options, default_zone),
    )
