"""Encrypts the secrets that the catalog has to keep, such as those of routine loads and of lake catalogs."""

import base64
import hmac
from collections.abc import Mapping
from typing import TYPE_CHECKING

from shoal.editlog import record
from shoal.recovery.paths import HomePaths
from shoal.recovery.replication import cluster_secret

if TYPE_CHECKING:
    from cryptography.fernet import Fernet


def _cipher(paths: HomePaths) -> "Fernet":
    from cryptography.fernet import Fernet

    return Fernet(base64.urlsafe_b64encode(hmac.digest(cluster_secret(paths).encode(), b"sealed settings", "sha256")))


def seal(paths: HomePaths, secrets: Mapping[str, str]) -> bytes:
    """The key is in no log, image or backup, and so those do not give the secrets away."""
    return _cipher(paths).encrypt(record.encode(secrets)) if secrets else b""


def unseal(paths: HomePaths, sealed: bytes) -> dict[str, str] | None:
    """Returns None if they were sealed by a home with another key, as after a restore."""
    if not sealed:
        return {}
    from cryptography.fernet import InvalidToken

    try:
        return dict(record.decode(_cipher(paths).decrypt(sealed)))
    except InvalidToken:
        return None
