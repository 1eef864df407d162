"""Where a store is. This is plain data that may be stored, shown and sent, so it never holds a key."""

import ipaddress
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from shoal.editlog.errors import InputError
from shoal.recovery.store.base import Store
from shoal.recovery.store.folder import FolderStore

_FOLDER = "file://"
_CLOUD = re.compile(r"(s3|gs|az)://[A-Za-z0-9][\w.-]*(/(?!\.{1,2}(/|$))[\w.=+-]+)*", re.ASCII)
_ENDPOINT = re.compile(r"https?://[\w.:\[\]-]+(/[\w.-]+)*", re.ASCII)
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_REGION_VARIABLES = ("AWS_REGION", "AWS_DEFAULT_REGION")
# Doris's properties for S3: other names that they have had, and those that only tune its own client.
OLDER_NAMES = {
    "aws_endpoint": "s3.endpoint",
    "aws_region": "s3.region",
    "aws_bucket": "s3.bucket",
    "aws_root_path": "s3.root.path",
    "aws_access_key": "s3.access_key",
    "aws_secret_key": "s3.secret_key",
    "aws_token": "s3.session_token",
}
CLIENT_TUNING = """
    provider s3_validity_check s3.connection.maximum s3.connection.request.timeout s3.connection.timeout
    aws_max_connections aws_request_timeout_ms aws_connection_timeout_ms
""".split()


def is_address(endpoint: str) -> bool:
    """Whether its host is one in front of which no bucket's name can go."""
    host = urlsplit(endpoint).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host) is not None
    return host == "localhost"


def is_url(text: str) -> bool:
    return "://" in text


def _first_set(names: tuple[str, ...]) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


class Location(NamedTuple):
    url: str
    endpoint: str = ""  # These three are for S3.
    region: str = ""
    is_path_style: bool = True

    @classmethod
    def of(cls, url: str) -> "Location":
        """The store at an address that a user has given."""
        return cls(url.rstrip("/")).as_in_environment()

    def checked(self) -> "Location":
        """The errors do not repeat the text, as a key may have been put into it."""
        if not (_CLOUD.fullmatch(self.url) or self.url.startswith(f"{_FOLDER}/")):
            raise InputError(
                "A store's address is s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or file:///folder, "
                "in letters, digits and ._=+- alone. Keys come from the environment."
            )
        if self.endpoint and not _ENDPOINT.fullmatch(self.endpoint):
            raise InputError("A store's endpoint is http://host:port or https://host, without a user or a password.")
        return self

    def as_in_environment(self) -> "Location":
        """AWS's standard variables take the place of an endpoint and a region that were remembered."""
        if not self.url.startswith("s3://"):
            return self.checked()
        endpoint = _first_set(_ENDPOINT_VARIABLES).rstrip("/") or self.endpoint
        is_virtual = os.environ.get("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "").lower() == "true"
        region = _first_set(_REGION_VARIABLES) or self.region
        return Location(self.url, endpoint, region, self.is_path_style and not is_virtual).checked()

    def below(self, folder: str) -> "Location":
        return self._replace(url=f"{self.url}/{folder}")

    @property
    def store(self) -> Store:
        if self.url.startswith(_FOLDER):
            return FolderStore(Path(self.url.removeprefix(_FOLDER)))
        try:
            from shoal.recovery.store.cloud import CloudStore
        except ModuleNotFoundError:
            raise InputError(f"{self.url} needs the extra `s3`. Install Shoal as shoal[s3].") from None
        return CloudStore(*self)
