"""The prompt of `shoal sql`: statements over several lines, a history, and Ctrl-C that ends only the statement."""

import os
import re
import readline
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sqlglot import TokenType

from shoal.cli.output import note, print_error
from shoal.editlog.errors import InputError, ShoalError
from shoal.expressions.dialect import tokenize

_HISTORY_LENGTH = 1000
_SECRET = re.compile("identified|password", re.IGNORECASE)


def _is_complete(text: str) -> bool:
    try:
        tokens = tokenize(text)
    except InputError:  # The text so far ends within a quote or a comment.
        return False
    return not tokens or tokens[-1].token_type == TokenType.SEMICOLON


def _read_statement(database: str) -> str:
    lines = [input(f"{database}> ")]
    if lines[0].strip().rstrip(";").lower() in ("exit", "quit", "\\q"):
        raise EOFError
    while not _is_complete("\n".join(lines)):
        lines.append(input("...> ".rjust(len(database) + 2)))
    return "\n".join(lines)


def converse(run: Callable[[str], None], database: Callable[[], str]) -> None:
    history = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "shoal", "history")
    readline.set_history_length(_HISTORY_LENGTH)
    readline.set_auto_history(False)
    with suppress(OSError):
        history.parent.mkdir(parents=True, exist_ok=True)
        history.touch(0o600)
        readline.read_history_file(history)
    note("End a statement with ; and leave with Ctrl-D.")
    while True:
        try:
            if (text := _read_statement(database())).strip():
                readline.add_history(text if "--" in text or "#" in text else text.replace("\n", " "))
                with suppress(OSError):
                    readline.append_history_file(not _SECRET.search(text), history)
                run(text)
        except KeyboardInterrupt:
            print()
            note("Cancelled.")
        except ShoalError as error:
            print_error(str(error))
        except EOFError:
            print()
            return
