"""The handshake: TLS first if the server has it, then MySQL's native password."""

import ssl
from typing import Any, NamedTuple

from mysql_mimic import packets, utils
from mysql_mimic.auth import NativePasswordAuthPlugin
from mysql_mimic.charset import CharacterSet
from mysql_mimic.constants import DEFAULT_SERVER_CAPABILITIES
from mysql_mimic.types import Capabilities, ServerStatus

from shoal.auth import users
from shoal.editlog.errors import AccessError
from shoal.server.mysql.wire import Wire
from shoal.server.service import Service, refused_login

CAPABILITIES = (
    DEFAULT_SERVER_CAPABILITIES & ~Capabilities.CLIENT_QUERY_ATTRIBUTES
    | Capabilities.CLIENT_TRANSACTIONS
    | Capabilities.CLIENT_MULTI_STATEMENTS
    | Capabilities.CLIENT_MULTI_RESULTS
)
_PLUGIN = NativePasswordAuthPlugin()
_MAX_PACKET_BYTES = 1 << 16
_COLLATION_AT, _UTF8MB4 = 8, b"\x2d"


class Login(NamedTuple):
    user_name: str
    database: str | None
    capabilities: Any


def _read_response(wire: Wire, offered: Any) -> Any:
    """Text is UTF-8, whatever a client starts out with."""
    payload = wire.read(_MAX_PACKET_BYTES)
    return packets.parse_handshake_response(offered, payload[:_COLLATION_AT] + _UTF8MB4 + payload[_COLLATION_AT + 1 :])


def log_in(wire: Wire, service: Service, connection_id: int, tls: ssl.SSLContext | None) -> Login:
    offered = CAPABILITIES | (Capabilities.CLIENT_SSL if tls else 0)
    nonce = utils.nonce(20)
    status = ServerStatus.SERVER_STATUS_AUTOCOMMIT
    wire.write(
        packets.make_handshake_v10(
            offered, CharacterSet.utf8mb4, "5.7.99", connection_id, nonce + b"\0", status, _PLUGIN.name
        )
    )
    wire.flush()
    if isinstance(response := _read_response(wire, offered), packets.SSLRequest) and tls:
        wire.start_tls(tls)
        response = _read_response(wire, offered)
    elif tls and not service.settings.allows_plaintext:
        raise AccessError("This server takes only TLS connections. Turn it on in your client, as with --ssl.")
    scramble = response.auth_response
    if response.client_plugin not in (None, "", _PLUGIN.name):
        wire.write(packets.make_auth_switch_request(CharacterSet.utf8mb4, _PLUGIN.name, nonce + b"\0"))
        wire.flush()
        scramble = wire.read(_MAX_PACKET_BYTES)
    with service.frontend.engine() as engine:
        user = users.find_user(engine.home.snapshot(), response.username)
    if (
        user is None
        or len(scramble) != len(nonce)
        or not _PLUGIN.verify_scramble(user.password_hash.hex(), scramble, nonce)
    ):
        raise refused_login(response.username)
    return Login(user.name, response.database or None, response.capabilities)
