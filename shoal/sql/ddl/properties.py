"""Which of a table's properties mean something here, which are kept without effect, and which are refused."""

import math
import re

from shoal.capacity.units import parse_quantity
from shoal.editlog.errors import InputError
from shoal.sql.async_views.state import USE_FOR_REWRITE
from shoal.storage.format import bloom
from shoal.storage.merge_policy import NO_COMPACTION
from shoal.storage.partitions import dynamic
from shoal.storage.tiers import policies

COLOCATE, SEQUENCE_COLUMN, SEQUENCE_TYPE = (
    "colocate_with",
    "function_column.sequence_col",
    "function_column.sequence_type",
)
UNSORTED, ESTIMATE = "enable_duplicate_without_keys_by_default", "estimate_partition_size"
WIDTH_PROPERTY = "shoal.partition_width"  # for integer partitions that are made as rows arrive, which Doris lacks
DEFAULT_BUCKET_COUNT = 10
NONDETERMINISTIC = "enable_nondeterministic_function"
# A view answers only when it is fresh, which meets any grace period.
_VIEW_TUNING = ("grace_period", "refresh_partition_num", "query_rewrite_consistency_level")
# These would change results, or name what is not there. Only the value that Shoal behaves as is accepted.
_FIXED = {
    "mutable": "true",
    "is_being_synced": "false",
    "variant_enable_flatten_nested": "false",
    "deprecated_variant_enable_flatten_nested": "false",
    **dict.fromkeys(("storage_policy", "storage_vault_name", "storage_vault_id"), ""),
    policies.DYNAMIC_PROPERTY: "",
}
# They tune Doris's replicas, disks, compaction or statistics, and so cannot change a result.
INERT = frozenset(
    """
    replication_num replication_allocation default.replication_num default.replication_allocation min_load_replica_num
    in_memory persistent storage_medium storage_cooldown_time storage_format storage_type storage_page_size
    storage_dict_page_size inverted_index_storage_format compression short_key _auto_bucket file_cache_ttl_seconds
    light_schema_change enable_unique_key_merge_on_write enable_mow_light_delete enable_unique_key_skip_bitmap_column
    store_row_column row_store_columns row_store_page_size bloom_filter_fpp skip_write_index_on_load auto_analyze_policy
    enable_single_replica_compaction compaction_policy vertical_compaction_num_columns_per_group
    time_series_compaction_goal_size_mbytes time_series_compaction_file_count_threshold
    time_series_compaction_time_threshold_seconds time_series_compaction_empty_rowsets_threshold
    time_series_compaction_level_threshold group_commit_interval_ms group_commit_data_bytes
    binlog.enable binlog.ttl_seconds binlog.max_bytes binlog.max_history_nums data_sort.sort_type data_sort.col_num
    variant_max_subcolumns_count timeout
    """.split()
)
_MEANINGFUL = (
    NO_COMPACTION,
    COLOCATE,
    SEQUENCE_COLUMN,
    SEQUENCE_TYPE,
    UNSORTED,
    ESTIMATE,
    WIDTH_PROPERTY,
    bloom.PROPERTY,
)


def is_on(properties: dict[str, str], key: str, *, default: bool) -> bool:
    if (value := properties.get(key, str(default)).lower()) not in ("true", "false"):
        raise InputError(f'The property {key} is "true" or "false", not {value!r}.')
    return value == "true"


def require_inert(properties: dict[str, str]) -> None:
    """For the properties of a database or a partition, none of which means anything here."""
    for key, value in properties.items():
        if key in _FIXED and value.lower() != _FIXED[key]:
            raise InputError(f'The property "{key}" = "{value}" is not supported. Remove it.')
        if key not in _FIXED and key not in INERT:
            raise InputError(f"The property {key} is not supported, and might change results. Remove it.")


def check_properties(properties: dict[str, str], *, is_of_view: bool = False) -> None:
    known = {*_MEANINGFUL, *(key for key in properties if key.startswith(dynamic.PREFIX) and key not in _FIXED)}
    is_on(properties, NO_COMPACTION, default=False)
    if is_of_view:
        known |= {USE_FOR_REWRITE, NONDETERMINISTIC, *_VIEW_TUNING}
        known -= {SEQUENCE_COLUMN, SEQUENCE_TYPE, WIDTH_PROPERTY}
        is_on(properties, USE_FOR_REWRITE, default=True)
    else:
        known |= set(policies.PROPERTIES)
    require_inert({key: value for key, value in properties.items() if key not in known})


def automatic_bucket_count(properties: dict[str, str]) -> int:
    """Chooses the bucket count as Doris does, for rows that compress to a fifth."""
    if ESTIMATE not in properties:
        return DEFAULT_BUCKET_COUNT
    size = re.sub(r"(?i)([kmgt])b?$", r"\1ib", properties[ESTIMATE].strip())
    gibibytes = parse_quantity(ESTIMATE, size, "10G") / 5 / 2**30
    if gibibytes <= 100 / 1024:
        return 1
    if gibibytes <= 1:
        return 2
    return min(math.ceil(gibibytes), 128)
