"""Whether a session is in a transaction, and what that lets a statement do."""

from sqlglot import exp

from shoal.catalog.values import Receipt
from shoal.editlog.errors import InputError, ReadOnlyError, TransactionAbortedError
from shoal.engine import Engine
from shoal.sql.context import Context
from shoal.sql.host import RemoteTransaction
from shoal.sql.open_transaction import OpenTransaction
from shoal.sql.parser import ast as s
from shoal.sql.parser.statements import Parsed


def _needs_snapshot(statement: s.Statement) -> bool:
    return isinstance(statement, s.Query | s.Explain | s.Export | s.Savepoint)


def _sets_from_tables(statement: s.SetVariables) -> bool:
    return any(isinstance(each, s.Query) and each.tree.find(exp.Table) for each in statement.values.values())


def _lost() -> TransactionAbortedError:
    return TransactionAbortedError(
        "The transaction has been rolled back, since the leader changed or it was idle for too long. "
        "Say ROLLBACK, and then do it again."
    )


class TransactionState:
    """As in Doris, only BEGIN opens a transaction. A client that turns autocommit off still keeps its writes."""

    def __init__(self) -> None:
        self.open: OpenTransaction | None = None
        self.remote = RemoteTransaction()  # On a standby, the transaction is the leader's.
        self.is_lost = False  # Until the client has heard of that, its statements must not be committed one by one.
        self._cannot_undo = False

    @property
    def is_begun(self) -> bool:
        return self.open is not None or self.remote.token is not None or self.is_lost

    def admit(self, engine: Engine, statement: s.Statement) -> OpenTransaction | None:
        """Returns the transaction that the statement is part of. Raises if it cannot run now."""
        if (self.open and self.open.engine is not engine) or (self.remote.token and not engine.home.read_only):
            self.roll_back()
            self.is_lost = True
        is_writing = not isinstance(statement, s.Reading)
        if self.is_lost and (is_writing or _needs_snapshot(statement)):
            raise _lost()
        if self.remote.token and isinstance(statement, s.SetVariables) and _sets_from_tables(statement):
            raise InputError("In a transaction on a standby, SET cannot read a table. Use a SELECT, or the leader.")
        if self.open is None or not is_writing:
            return self.open
        if self.open.is_read_only:
            raise ReadOnlyError("This transaction is READ ONLY. To write, say COMMIT first.")
        if isinstance(statement, s.Insert | s.Change):
            return self.open
        if self.open.has_written:
            raise InputError(
                "This is in a transaction, which takes only INSERT, UPDATE, DELETE and queries once it has written. "
                "Say COMMIT or ROLLBACK first."
            )
        self.open.roll_back()  # The statement commits by itself, and those after it are to see that.
        return None

    def is_for_leader(self, statement: s.Statement) -> bool:
        if isinstance(statement, s.Transact):
            return statement.verb == "BEGIN" or self.remote.token is not None
        if isinstance(statement, s.Show) and statement.what in s.SHOWN_OF_ROUTINE_LOADS:  # Only it knows their lag.
            return True
        return not isinstance(statement, s.Reading) or (self.remote.token is not None and _needs_snapshot(statement))

    def note_done(self, context: Context, parsed: Parsed) -> None:
        if isinstance(parsed.statement, s.Transact):
            self._cannot_undo = self.is_lost = False
        elif isinstance(parsed.statement, s.Reading):
            return
        elif context.open_transaction is not None:
            context.open_transaction.note_write(f"{parsed.text} {parsed.parameters!r}")
        elif not self.is_begun:  # As in MySQL, a change to anything but rows ends what a ROLLBACK would refer to.
            is_of_rows = isinstance(parsed.statement, s.Insert | s.Change)
            self._cannot_undo = is_of_rows and not context.variables.is_on("autocommit")

    def use_savepoint(self, statement: s.Savepoint) -> None:
        if self.open is not None:
            self.open.use_savepoint(statement)
        elif statement.verb == "ROLLBACK":
            raise InputError(f"SAVEPOINT {statement.name} does not exist, since only BEGIN opens a transaction.")

    def carry_out(self, context: Context, statement: s.Transact) -> Receipt | None:
        if statement.verb == "BEGIN":
            if self.open is None or not self.open.has_written:
                self.roll_back()
                self.open = OpenTransaction(context.engine, statement)
            elif statement != s.Transact("BEGIN"):  # As in Doris, a plain BEGIN goes on with the one that is open.
                raise InputError("A transaction is open already. Say COMMIT or ROLLBACK first.")
            return None
        ended, was_lost, cannot_undo = self.open, self.is_lost, self._cannot_undo
        self.open, self.is_lost, self._cannot_undo = None, False, False
        if statement.verb == "COMMIT":
            if was_lost:
                raise _lost()
            return ended.commit(context.job.watching(context.progress), context.job) if ended else None
        if ended is not None:
            ended.roll_back()
        elif cannot_undo:
            raise InputError(
                "ROLLBACK cannot undo those writes: only BEGIN opens a transaction, so each was committed as it ran. "
                "Delete or overwrite the rows."
            )
        return None

    def roll_back(self) -> None:
        """Forgets the transaction. One that is on the leader is left to expire."""
        if self.open is not None:
            self.open.roll_back()
        self.open, self.remote.token, self.is_lost = None, None, False
