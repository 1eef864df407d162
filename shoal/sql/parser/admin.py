"""The grammar of what a server is run with: users, grants, compute groups, KILL and transactions."""

from sqlglot import TokenType

from shoal.auth import grants
from shoal.catalog.schema import INTERNAL_CATALOG
from shoal.expressions.dialect import fold_identifier
from shoal.sql.parser import ast as s
from shoal.sql.parser.base import ClauseParser

_PRIVILEGES = {
    **dict.fromkeys(("READ", "SELECT_PRIV", "SELECT", "READ_ONLY"), grants.READ),
    **dict.fromkeys(("LOAD", "LOAD_PRIV", "INSERT"), grants.LOAD),
    **dict.fromkeys(("CREATE", "CREATE_PRIV"), grants.CREATE),
    **dict.fromkeys(("ALTER", "ALTER_PRIV"), grants.ALTER),
    **dict.fromkeys(("DROP", "DROP_PRIV"), grants.DROP),
    **dict.fromkeys(("PAST", "PAST_PRIV"), grants.PAST),
    **dict.fromkeys(("ADMIN", "ADMIN_PRIV", "ALL PRIVILEGES", "ALL"), grants.ADMIN),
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
        password = self.text()
        roles = (self.name_or_text(),) if verb == "CREATE" and self.take("DEFAULT ROLE") else ()
        if word := self.take_any("PASSWORD_HISTORY", "PASSWORD_EXPIRE", "FAILED_LOGIN_ATTEMPTS", "PASSWORD_LOCK_TIME"):
            self.refuse(word, "Leave it out")
        if self.take("COMMENT"):
            self.text()
        return s.ChangeUser(verb, name, is_lenient, password, login, roles)

    def role(self, verb: str) -> s.ChangeRole:
        is_lenient = bool(self.take_any("IF NOT EXISTS", "IF EXISTS"))
        name = self.name_or_text()
        has_comment = self.expect("COMMENT") if verb == "ALTER" else self.take("COMMENT")
        return s.ChangeRole(verb, name, is_lenient, self.text() if has_comment else "")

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

    def _privilege(self) -> list[tuple[str, str]]:
        """A privilege, once for each column that it is limited to."""
        if word := self.take_any("GRANT_PRIV", "NODE_PRIV", "USAGE_PRIV"):
            self.refuse(word, "Users, nodes and compute groups are managed with ADMIN ON *.*")
        if self.take("SHOW_VIEW_PRIV"):
            self.refuse("SHOW_VIEW_PRIV", "Whoever may read a view sees its definition")
        word = self.take_any(*_PRIVILEGES) or self.fail("Expected READ, LOAD, CREATE, ALTER, DROP, PAST or ADMIN")
        if not self.sees("("):
            return [(_PRIVILEGES[word], "")]
        if _PRIVILEGES[word] != grants.READ:
            self.refuse(f"{word} on columns", "Only reading can be limited to columns")
        return [(grants.READ, fold_identifier(each) or self.fail("Expected a column")) for each in self.names()]

    def grant(self, *, is_revoked: bool) -> s.ChangeGrants | s.ChangeMembership:
        preposition = "FROM" if is_revoked else "TO"
        if self._curr.token_type == TokenType.STRING or self._next.text.upper() == preposition:
            roles, _ = self.listed(self.name_or_text), self.expect(preposition)
            return s.ChangeMembership(self.user_name(), tuple(roles), is_revoked)
        privileges = [each for own in self.listed(self._privilege) for each in own]
        self.expect("ON")
        parts = self.listed(lambda: "*" if self.take("*") else self.name("a database's name"), ".")
        is_everywhere = set(parts) == {"*"}
        if len(parts) < 3 and not is_everywhere and self.catalog != INTERNAL_CATALOG:
            self.fail("After SWITCH, say which catalog this is in: catalog.database.table")
        catalog, database, table = parts if len(parts) == 3 else [INTERNAL_CATALOG, *parts, "*"][:3]
        if len(parts) > 3 or not table or (table != "*" and database == grants.EVERY_DATABASE):
            self.fail("Expected *.*, database.* or database.table before this, or the same after a catalog")
        table = "" if table == "*" else table
        if database == grants.EVERY_DATABASE and not is_everywhere:
            database = f"{catalog}.{database}"
        elif catalog != "*":
            database = s.in_catalog(catalog, database)
        if not table and any(column for _, column in privileges):
            self.fail("Expected database.table before this, since the grant names columns")
        self.expect(preposition)
        is_of_role = bool(self._next) and self._next.text != "@" and self.take("ROLE")
        named = tuple(grants.Grant(database, privilege, table, column) for privilege, column in privileges)
        return s.ChangeGrants(self.name_or_text() if is_of_role else self.user_name(), is_of_role, named, is_revoked)

    def compute_group(self, verb: str) -> s.ChangeComputeGroup:
        is_lenient = bool(self.take_any("IF NOT EXISTS", "IF EXISTS"))
        name = self.name_or_text()
        return s.ChangeComputeGroup(
            verb, name, is_lenient, self.properties() if self.take_any("PROPERTIES", "SET") else {}
        )

    def storage(self, verb: str, kind: str) -> s.ChangeStorage:
        is_lenient = bool(self.take_any("IF NOT EXISTS", "IF EXISTS"))
        name = self.name_or_text()
        if verb != "DROP":
            self.expect("PROPERTIES")
        return s.ChangeStorage(verb, kind, name, is_lenient, {} if verb == "DROP" else self.properties())

    def lake_catalog(self, verb: str) -> s.ChangeCatalog:
        is_lenient = bool(self.take_any("IF NOT EXISTS", "IF EXISTS"))
        name = self.name("a catalog's name")
        if self.sees("RENAME"):
            self.refuse("Renaming a catalog", "Views and grants go by its name. Create another")
        comment = self.text() if verb != "DROP" and self.take_any("COMMENT", "MODIFY COMMENT") else None
        has_properties = verb != "DROP" and self.take_any("PROPERTIES", "SET PROPERTIES")
        return s.ChangeCatalog(verb, name, is_lenient, comment, self.properties() if has_properties else {})

    def kill(self) -> s.Kill:
        is_query = self.take_any("QUERY", "CONNECTION") == "QUERY"
        return s.Kill(self.integer(), is_query)

    def savepoint(self, verb: str) -> s.Savepoint:
        self.take("SAVEPOINT")
        return s.Savepoint(verb, self.name().lower())

    def transaction(self, verb: str) -> s.Transact | s.Savepoint:
        self.take_any("TRANSACTION", "WORK")
        if verb == "ROLLBACK" and self.take("TO"):
            return self.savepoint(verb)
        if verb in ("COMMIT", "ROLLBACK"):
            if word := self.take_any("AND CHAIN", "RELEASE"):
                self.refuse(f"{verb} {word}", "Leave that out")
            return s.Transact(verb)
        if self.take("WITH LABEL"):
            return s.Transact("BEGIN", self.name_or_text())
        modes = self.listed(lambda: self.take_any("READ ONLY", "READ WRITE", "WITH CONSISTENT SNAPSHOT"))
        return s.Transact("BEGIN", None, "READ ONLY" in modes, "WITH CONSISTENT SNAPSHOT" in modes)
