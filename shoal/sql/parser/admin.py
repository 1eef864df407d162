"""The grammar of what a server is run with: users, grants, compute groups, KILL and transactions."""

from sqlglot import TokenType

from shoal.auth import users
from shoal.sql.parser import ast as s
from shoal.sql.parser.base import ClauseParser

_PRIVILEGES = {
    **dict.fromkeys(("READ", "SELECT_PRIV", "SELECT", "READ_ONLY"), users.READ),
    **dict.fromkeys(("LOAD", "LOAD_PRIV", "INSERT"), users.LOAD),
    **dict.fromkeys(("ADMIN", "ADMIN_PRIV", "ALL PRIVILEGES", "ALL"), users.ADMIN),
}


class ServiceParser(ClauseParser):
    def name_or_text(self) -> str:
        return self.text() if self._curr.token_type == TokenType.STRING else self.name()

    def user_name(self) -> str:
        name = self.name_or_text()
        if self.take("@") and not self.take("%") and self.name_or_text() != "%":
            self.refuse("A user of one host", "Leave the host out")
        return name

    def user(self, verb: str) -> s.ChangeUser:
        is_lenient = bool(self.take_any("IF NOT EXISTS", "IF EXISTS"))
        name = self.user_name()
        if verb == "DROP":
            return s.ChangeUser(verb, name, is_lenient, None)
        self.expect("IDENTIFIED")
        login = self.name_or_text().lower() if self.take("WITH") else None
        self.expect("BY")
        return s.ChangeUser(verb, name, is_lenient, self.text(), login)

    def set_password(self) -> s.ChangeUser:
        name = self.user_name() if self.take("FOR") else None
        self.expect("=")
        return s.ChangeUser(
            "ALTER",
            name,
            False,
            self.bracketed(self.text)[0] if self.take("PASSWORD") and not self.sees("( )") else self.text(),
        )

    def set_property(self) -> s.SetUserProperties:
        def pair() -> tuple[str, str]:
            key, _ = self.text().lower(), self.expect("=")
            return key, self.constant() or ""

        self.expect("FOR")
        return s.SetUserProperties(self.user_name(), dict(self.listed(pair)))

    def grant(self, *, is_revoked: bool) -> s.Grant:
        privileges = self.listed(lambda: self.take_any(*_PRIVILEGES) or self.fail("Expected READ, LOAD or ADMIN"))
        self.expect("ON")
        parts = self.listed(lambda: "*" if self.take("*") else self.name("a database's name"), ".")
        database, *table = parts[1:] if len(parts) == 3 and parts[0] in ("internal", "*") else parts
        if table not in ([], ["*"]):
            self.refuse("A grant on one table", "Grants are on a database, as in db.*")
        self.expect("FROM" if is_revoked else "TO")
        return s.Grant(self.user_name(), database, tuple(_PRIVILEGES[each] for each in privileges), is_revoked)

    def compute_group(self, verb: str) -> s.ChangeComputeGroup:
        is_lenient = bool(self.take_any("IF NOT EXISTS", "IF EXISTS"))
        name = self.name_or_text()
        return s.ChangeComputeGroup(
            verb, name, is_lenient, self.properties() if self.take_any("PROPERTIES", "SET") else {}
        )

    def kill(self) -> s.Kill:
        is_query = self.take_any("QUERY", "CONNECTION") == "QUERY"
        return s.Kill(self.integer(), is_query)

    def transaction(self, verb: str) -> s.Transact:
        self.take_any("TRANSACTION", "WORK")
        return s.Transact(verb)
