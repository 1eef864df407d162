"""What a load is asked to do, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class LoadOptions:
    label: str | None = None
    again: bool = False
    bucket_by: tuple[str, ...] = ()
    buckets: int | None = None
    colocate_with: str | None = None
    partition_by: str | None = None
    partition_unit: str | int | None = None
    types: Mapping[str, str] = field(default_factory=dict)
    task_key: str | None = None


@dataclass(frozen=True)
class LoadReceipt:
    table: str
    label: str
    transaction_id: int
    rows: int  # of the load that first used the label
    duplicate: bool  # that load was an earlier one, and this one added nothing
    skipped: tuple[str, ...] = ()  # files that earlier loads had added already
    guesses: tuple[str, ...] = ()
