"""What a session asks of the process that it runs in. A server answers more than this one does."""

from typing import TYPE_CHECKING, Any

import pyarrow as pa

from shoal.auth.users import User
from shoal.editlog.errors import NotFoundError

if TYPE_CHECKING:
    from shoal.sql.context import Context
    from shoal.sql.executor.run import Run
    from shoal.sql.parser.statements import Parsed


class Host:
    max_seconds: float | None = None  # for a statement

    def processes(self, user: User) -> list[dict[str, Any]]:
        return []

    def frontends(self) -> list[dict[str, Any]]:
        return []

    def kill(self, user: User, connection_id: int, *, is_query: bool) -> None:
        raise NotFoundError(f"There is no connection {connection_id}. SHOW PROCESSLIST lists them.")

    def forward(self, context: "Context", parsed: "Parsed") -> pa.Table | None:
        """Has the leader run a statement that writes, if this is a standby."""
        return None

    def note_finished(self, entry: dict[str, Any], runs: "list[Run]") -> None:
        pass
