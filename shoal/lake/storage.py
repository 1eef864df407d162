"""The file systems that lake tables lie on, and which local folders may be read."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from shoal.editlog.errors import AccessError, InputError, NotFoundError, ShoalError
from shoal.ingest.sources.origin import is_settled
from shoal.recovery.store.location import is_address

SETTINGS = """
    s3.endpoint s3.region s3.access_key s3.secret_key s3.session_token use_path_style azure.account_key hadoop.username
    fs.defaultfs
""".split()
SECRET_NAME = re.compile(r"secret|password|token|credential(?!s-enabled)|(access|account)[_.-]key", re.IGNORECASE)
TIMEOUT_SECONDS = 60
_CONNECT_SECONDS = 5
_S3, _AZURE = ("s3", "s3a", "s3n"), ("abfs", "abfss")
_LOCATION = re.compile(r"(?:([A-Za-z][A-Za-z0-9]*):(?://([^/]*))?)?(.*)", re.DOTALL)
_HANDED_OUT = re.compile(r"(?<=Bearer )\S+|(?<=input_value=).*")  # An error may quote a token, or a server's reply.
_PASSWORD = re.compile(r"(://[^/:@]*:)(.*)@")


class Fence(NamedTuple):
    """The local files that a server may read and write for its clients."""

    folders: tuple[Path, ...]
    home: Path  # It has the passwords' hashes and every table, so it is never within.

    def allows(self, path: str) -> bool:
        real = Path(os.path.realpath(os.path.abspath(path)))  # noqa: PTH100 (as it is opened: .. goes before links)
        return any(map(real.is_relative_to, self.folders)) and not real.is_relative_to(self.home)


class Entry(NamedTuple):
    location: str
    size_bytes: int
    stamp: str  # It changes with every write.


def _stamp(changed_ns: int) -> str:
    return str(changed_ns) if is_settled(changed_ns) else f"{changed_ns}?{uuid.uuid4().hex}"


def split_location(location: str) -> tuple[str, str, str]:
    """The scheme, the host or bucket, and the path. Nothing in it is decoded, since no format escapes these."""
    scheme, host, path = _LOCATION.fullmatch(location).groups("")  # type: ignore[union-attr]
    return scheme.lower() or "file", host, path


def without_password(address: str) -> str:
    return _PASSWORD.sub(r"\1***@", address)


def s3_options(settings: Mapping[str, str]) -> tuple[str, str, bool]:
    """The endpoint, the region, and whether a bucket is part of the host's name. AWS's variables are the defaults."""
    endpoint = settings.get("s3.endpoint") or os.environ.get("AWS_ENDPOINT_URL_S3", os.environ.get("AWS_ENDPOINT_URL"))
    endpoint = (endpoint or "").rstrip("/")
    if endpoint and "://" not in endpoint:
        endpoint = f"https://{endpoint}"
    region = settings.get("s3.region") or os.environ.get("AWS_REGION", os.environ.get("AWS_DEFAULT_REGION"))
    is_path_style = settings.get("use_path_style", "").lower() == "true" or is_address(endpoint)
    return endpoint, region or "us-east-1", not is_path_style


@lru_cache(maxsize=32)
def _file_system(scheme: str, host: str, pairs: tuple[tuple[str, str], ...], s3: tuple[str, str, bool]) -> Any:
    from pyarrow import fs

    settings = dict(pairs)
    if scheme in _S3:
        return fs.S3FileSystem(
            access_key=settings.get("s3.access_key"),
            secret_key=settings.get("s3.secret_key"),
            session_token=settings.get("s3.session_token"),
            endpoint_override=s3[0] or None,
            region=s3[1],
            force_virtual_addressing=s3[2],
            connect_timeout=_CONNECT_SECONDS,
            request_timeout=TIMEOUT_SECONDS,
        )
    if scheme == "gs":
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=TIMEOUT_SECONDS))
    if scheme in _AZURE:
        return fs.AzureFileSystem(host.partition("@")[2].partition(".")[0], settings.get("azure.account_key"))
    if scheme == "hdfs":
        name, _, port = (host or split_location(settings.get("fs.defaultfs", ""))[1] or "default").partition(":")
        return fs.HadoopFileSystem(
            f"hdfs://{name}" if port else name, int(port or 0), user=settings.get("hadoop.username")
        )
    if scheme == "file" and host in ("", "localhost"):
        return fs.LocalFileSystem()
    raise InputError(f"Shoal cannot read {scheme}://{host}. Use file:///, s3://, gs://, abfss:// or hdfs://.")


@dataclass(frozen=True)
class Storage:
    """Plain data, so a backend can be sent it."""

    settings: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # with secrets
    fence: Fence | None = None

    def having(self, settings: Mapping[str, str]) -> "Storage":
        """An empty value removes a setting."""
        merged = dict(self.settings) | dict(settings)
        return Storage(tuple(sorted((name, value) for name, value in merged.items() if value)), self.fence)

    @property
    def endpoint(self) -> str:
        return s3_options(dict(self.settings))[0]

    def may_read(self, location: str) -> bool:
        return self.fence is None or not is_local(location) or self.fence.allows(split_location(location)[2])

    def locate(self, location: str) -> tuple[Any, str]:
        """Returns a file system of pyarrow's, and the path within it."""
        scheme, host, path = split_location(location)
        system = _file_system(scheme, host, self.settings, s3_options(dict(self.settings)))
        if not self.may_read(location):
            raise AccessError(
                f"Access denied: {path} is not under a --lake-folder of this server, or is in its home. "
                "Start the server with that folder, or move the files."
            )
        if scheme in ("file", "hdfs"):
            return system, os.path.abspath(path)  # noqa: PTH100 (resolve would follow links)
        return system, host.partition("@")[0] + path.rstrip("/")

    def open(self, location: str) -> pa.NativeFile:
        system, path = self.locate(location)
        return system.open_input_file(path)

    def copy(self, location: str, target: Path) -> None:
        with self.explaining(location), self.open(location) as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy, 8 << 20)

    def entry(self, location: str) -> Entry | None:
        """Returns None unless there is a file."""
        system, path = self.locate(location)
        info = system.get_file_info(path)
        return _entry(location, info) if info.is_file else None

    def is_folder(self, location: str) -> bool:
        system, path = self.locate(location)
        return bool(system.get_file_info(path).type.name == "Directory")

    def listing(self, folder: str, *, is_deep: bool = False) -> tuple[list[Entry], list[str]]:
        """A folder's files, and the names of the folders in it. One that is not there raises."""
        from pyarrow.fs import FileSelector

        system, path = self.locate(folder)
        infos = sorted(system.get_file_info(FileSelector(path, recursive=is_deep)), key=lambda each: each.path)
        named = [(each.path[len(path) :].strip("/"), each) for each in infos]
        files = [_entry(f"{folder.rstrip('/')}/{name}", each) for name, each in named if each.is_file]
        return files, [name for name, each in named if not each.is_file]

    def native_location(self, location: str) -> str:
        """For Delta's and Hudi's libraries, which have clients of their own."""
        scheme, host, path = split_location(location)
        if scheme == "file":
            return str(self.locate(location)[1])
        return f"{'s3' if scheme in _S3 else scheme}://{host}{path}"

    def native_options(self) -> dict[str, str]:
        settings = dict(self.settings)
        endpoint, region, is_virtual = s3_options(settings)
        options = {
            "aws_endpoint": endpoint,
            "aws_region": region,
            "aws_virtual_hosted_style_request": "true" if is_virtual and not endpoint else "",
            "aws_allow_http": "true" if endpoint.startswith("http:") else "",
            "aws_access_key_id": settings.get("s3.access_key"),
            "aws_secret_access_key": settings.get("s3.secret_key"),
            "aws_session_token": settings.get("s3.session_token"),
            "azure_storage_account_key": settings.get("azure.account_key"),
        }
        return {name: value for name, value in options.items() if value}

    def _without_secrets(self, text: str) -> str:
        for name, value in self.settings:
            password = found[2] if (found := _PASSWORD.search(value)) else None
            if secret := value if SECRET_NAME.search(name) else password:
                for part in filter(None, (secret.strip(), secret.strip().partition(":")[2])):  # as in id:secret
                    text = text.replace(part, "***")
        return _HANDED_OUT.sub("***", text)

    @contextmanager
    def explaining(self, subject: str) -> Iterator[None]:
        """Each library has errors of its own, and some quote a key. They become Shoal's, and name the subject."""
        try:
            yield
        except (ShoalError, MemoryError):
            raise
        except ModuleNotFoundError as error:
            raise InputError(f"{subject} needs the package {error.name}. Install it, or shoal[lake].") from None
        except Exception as error:
            reason = self._without_secrets(" ".join(str(error).split()) or type(error).__name__)[:500].rstrip(".")
            if isinstance(error, FileNotFoundError):
                raise NotFoundError(
                    f"Cannot read {subject}, since a file is missing: {reason}. Check the path. If the table has just "
                    "been compacted or expired, try again."
                ) from None
            endpoint = dict(self.settings).get("s3.endpoint")
            where = f" The store is at {endpoint}." if endpoint else ""
            raise InputError(f"Cannot use {subject}: {reason}.{where} Check its address, keys and files.") from None


def is_local(location: str) -> bool:
    return split_location(location)[0] == "file"


def _entry(location: str, info: Any) -> Entry:
    """A local file's time of change counts, since a copy may keep the time at which it was modified."""
    changed_ns = Path(info.path).stat().st_ctime_ns if is_local(location) else info.mtime_ns
    return Entry(location, info.size, _stamp(changed_ns))
