"""What the catalog would refuse, for callers that want to know before they do any work."""

from shoal.catalog.column_type import ColumnType
from shoal.catalog.values import Group
from shoal.editlog.errors import InputError

MAX_LABEL_CHARACTERS = 128
MAX_TASK_KEY_CHARACTERS = 512


def check_label(name: str) -> None:
    if not 0 < len(name) <= MAX_LABEL_CHARACTERS or not name.isprintable():
        raise InputError(f"{name[:80]!r} cannot be a label. Use 1 to {MAX_LABEL_CHARACTERS} printable characters.")


def check_task_key(task_key: str) -> None:
    if not 0 < len(task_key) <= MAX_TASK_KEY_CHARACTERS or not task_key.isprintable():
        raise InputError(
            f"{task_key[:80]!r} cannot be a task key. Use 1 to {MAX_TASK_KEY_CHARACTERS} printable characters."
        )


MAX_NEW_TABLET_COUNT = 10_000_000  # in one edit


def check_fits_group(group: Group, table: str, key_types: tuple[ColumnType, ...], buckets: int) -> None:
    if len(key_types) != len(group.key_types):
        difference = f"it is bucketed by {len(key_types)} columns and the group by {len(group.key_types)}"
    elif key_types != group.key_types:
        own, theirs = (", ".join(map(str, each)) for each in (key_types, group.key_types))
        difference = f"its key is {own} and the group's is {theirs}"
    elif buckets != group.buckets:
        difference = f"it has {buckets} buckets and the group has {group.buckets}"
    else:
        return
    raise InputError(
        f"Table {table} does not fit colocate group {group.name}: {difference}. Match the group, or name another."
    )


def check_tablet_count(partition_count: int, buckets: int) -> None:
    if partition_count * buckets > MAX_NEW_TABLET_COUNT:
        raise InputError(
            f"{partition_count:,} partitions of {buckets:,} buckets are more than the {MAX_NEW_TABLET_COUNT:,} "
            "tablets that one commit may create. Use wider partitions or fewer buckets."
        )
