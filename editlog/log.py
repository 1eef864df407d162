"""What the layers above need from a log, wherever it is kept."""

from collections.abc import Sequence
from typing import Protocol


class EditLog(Protocol):
    @property
    def last_position(self) -> int:
        """The position of the newest durable record; 0 in an empty log."""

    def append(self, payloads: Sequence[bytes]) -> None:
        """Make all of the records durable at the next positions, or none of them.

        `DiskError` means none, and the log stays usable. After `OutcomeUnknownError` it refuses every append.
        """

    def trim(self, through: int) -> None:
        """Allow the records up to and including this position to be dropped."""
