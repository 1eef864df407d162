"""How passwords are stored: salted and slow, unless a user is made for clients that have only MySQL's native login.

That login needs a fast hash without salt. For other users it is kept in memory, once their password has been seen.
"""

import hashlib
import hmac
import secrets
import threading

from shoal.editlog.errors import InputError

SLOW_LOGIN, NATIVE_LOGIN = "caching_sha2_password", "mysql_native_password"
_SLOW_MARK, _SALT_BYTES = b"scrypt:", 16
_NATIVE_BYTES = 20
_MAX_SEEN_COUNT = 20_000

_seen: dict[bytes, bytes] = {}  # native hashes, by the slow ones
_hashing = threading.Semaphore(2)  # each takes 32 MB and a core, and anyone can ask for one


def _native(password: bytes) -> bytes:
    return hashlib.sha1(hashlib.sha1(password).digest()).digest()


def _slow(password: bytes, salt: bytes) -> bytes:
    with _hashing:
        return _SLOW_MARK + salt + hashlib.scrypt(password, salt=salt, n=1 << 15, r=8, p=1, maxmem=64 << 20, dklen=32)


def _note(stored: bytes, password: bytes) -> None:
    if len(_seen) >= _MAX_SEEN_COUNT:
        _seen.clear()
    _seen[stored] = _native(password)


def hash_password(password: str, login: str = SLOW_LOGIN) -> bytes:
    if not password:
        raise InputError("A user needs a password, as in IDENTIFIED BY 'secret'.")
    if login == NATIVE_LOGIN:
        return _native(password.encode())
    if login != SLOW_LOGIN:
        raise InputError(f"A user is IDENTIFIED WITH {SLOW_LOGIN} or {NATIVE_LOGIN}, and not with {login}.")
    stored = _slow(password.encode(), secrets.token_bytes(_SALT_BYTES))
    _note(stored, password.encode())
    return stored


def native_hash(stored: bytes) -> bytes | None:
    """What MySQL's native login is checked against, if this process has it."""
    return stored if len(stored) == _NATIVE_BYTES else _seen.get(stored)


def is_right(password: bytes, stored: bytes) -> bool:
    """A wrong password always takes the slow way, also for an unknown user, whose hash is empty."""
    if hmac.compare_digest(_native(password), native_hash(stored) or b""):
        return True
    if not hmac.compare_digest(_slow(password, stored.removeprefix(_SLOW_MARK)[:_SALT_BYTES]), stored):
        return False
    _note(stored, password)
    return True
