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
    overwrite: bool = False

    @property
    def skips_known(self) -> bool:
        """Whether the load leaves out what the table has already. Otherwise the caller has said what it wants."""
        return self.label is None and self.task_key is None and not self.again and not self.overwrite


@dataclass(frozen=True)
class LoadReceipt:
    table: str
    label: str
    transaction_id: int
    rows: int  # that it added, or that the earlier loads did
    duplicate: bool  # it added nothing, as all of it had been loaded before
    skipped: tuple[str, ...] = ()  # files that earlier loads had added already
    guesses: tuple[str, ...] = ()
