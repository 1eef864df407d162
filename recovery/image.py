"""A checkpoint image: a folder of independent, checksummed shards of the catalog's arrays, and a manifest.

A shard is a run of blocks, and a block is read straight into the bytes that then serve as a page of its relation.
Loading therefore decodes nothing, and spends its time in reads and checksums, which threads can do in parallel.
"""

import os
import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from shoal.catalog.relation import Page, Relation
from shoal.catalog.state import LAYOUTS, Scalars, State
from shoal.editlog import disk, failpoints, record
from shoal.editlog.errors import DamageError

FORMAT_VERSION = 1
MANIFEST = "manifest"
BLOCK_BYTES = 256 << 10
SHARD_BYTES = 8 << 20


class Shard(NamedTuple):
    file_name: str
    relation: str
    block_rows: tuple[int, ...]
    checksum: int

    @property
    def size_bytes(self) -> int:
        return sum(self.block_rows) * LAYOUTS[self.relation].dtype.itemsize


class Image(NamedTuple):
    path: Path
    home_id: bytes
    scalars: Scalars
    written_ms: int
    shards: tuple[Shard, ...]

    @property
    def position(self) -> int:
        return self.scalars.position

    @property
    def size_bytes(self) -> int:
        return sum(shard.size_bytes for shard in self.shards)


def list_images(folder: Path) -> list[Path]:
    """Oldest first. An image is named by its log position."""
    return sorted(folder.glob("[0-9]" * 20))


def write_image(folder: Path, state: State, home_id: bytes, now_ms: int) -> Image:
    """Write, sync, verify, rename, sync the folder. The state is frozen, so commits go on meanwhile."""
    final = folder / f"{state.position:020}"
    temporary = disk.temporary_name(final)
    disk.make_folder(temporary)
    try:
        shards = tuple(chain.from_iterable(_write_shards(temporary, *each) for each in state.relations.items()))
        manifest = {
            "format": FORMAT_VERSION,
            "home": home_id,
            "scalars": state.scalars,
            "written_ms": now_ms,
            "shards": shards,
        }
        disk.write_synced(temporary / MANIFEST, record.seal(record.encode(manifest)))
        failpoints.reach("checkpoint.written", temporary)
        image = read_manifest(temporary)
        verify_image(image)
        disk.publish(temporary, final)
    except Exception:
        shutil.rmtree(temporary, ignore_errors=True)
        raise
    return image._replace(path=final)


def delete_image(path: Path) -> None:
    """It loses its name first, so that a crash cannot leave half an image that looks damaged."""
    doomed = path.rename(disk.temporary_name(path))
    disk.sync(path.parent)
    shutil.rmtree(doomed)


def read_manifest(path: Path) -> Image:
    try:
        payload = record.unseal((path / MANIFEST).read_bytes())
    except FileNotFoundError:
        payload = None
    if payload is None:
        raise DamageError(f"{path / MANIFEST} is missing or damaged.")
    fields = record.decode(payload)
    record.require_version(fields["format"], FORMAT_VERSION, path)
    shards = tuple(map(Shard._make, fields["shards"]))
    return Image(path, fields["home"], Scalars._make(fields["scalars"]), fields["written_ms"], shards)


def verify_image(image: Image) -> None:
    for shard in image.shards:
        for _ in _read_shard(image.path, shard):
            pass


def load_image(image: Image, threads: int | None = None) -> State:
    def load(shard: Shard) -> list[Page]:
        return list(_read_shard(image.path, shard))

    with ThreadPoolExecutor(threads or os.cpu_count(), "shoal-image") as pool:
        is_small = image.size_bytes < BLOCK_BYTES  # starting the threads would take longer than the reads
        loaded = list(map(load, image.shards) if is_small else pool.map(load, image.shards))
    pages: dict[str, list[Page]] = {name: [] for name in LAYOUTS}
    for shard, shard_pages in zip(image.shards, loaded, strict=True):
        pages[shard.relation] += shard_pages
    return State(image.scalars, {name: Relation(layout, pages[name]) for name, layout in LAYOUTS.items()})


def _blocks(relation: Relation) -> Iterator[Page]:
    keys: list[bytes] = []
    values: list[bytes] = []
    size_bytes = 0
    for page_keys, page_values in relation.pages():
        keys.append(page_keys)
        values.append(page_values)
        size_bytes += len(page_keys) + len(page_values)
        if size_bytes >= BLOCK_BYTES:
            yield b"".join(keys), b"".join(values)
            keys, values, size_bytes = [], [], 0
    if keys:
        yield b"".join(keys), b"".join(values)


def _write_shards(folder: Path, name: str, relation: Relation) -> list[Shard]:
    shards: list[Shard] = []
    blocks = _blocks(relation)
    for first_block in blocks:
        path = folder / f"{name}-{len(shards):05}"
        block_rows, checksum = [], 0
        failpoints.reach("disk.before_write", path)
        with path.open("wb") as file:
            for keys, values in chain([first_block], blocks):
                block_rows.append(len(keys) // relation.layout.key.size)
                checksum = zlib.crc32(values, zlib.crc32(keys, checksum))
                file.writelines((keys, values))
                # A commit's sync waits for whatever else the disk has been handed, so hand it little at a time.
                file.flush()
                disk.sync(path)
                if file.tell() >= SHARD_BYTES:
                    break
        shards.append(Shard(path.name, name, tuple(block_rows), checksum))
    return shards


def _read_shard(folder: Path, shard: Shard) -> Iterator[Page]:
    """The pages may be trusted only once the last has been read without an error."""
    path, layout = folder / shard.file_name, LAYOUTS[shard.relation]
    checksum = 0
    try:
        with path.open("rb", buffering=0) as file:
            for rows in shard.block_rows:
                keys, values = file.read(rows * layout.key.size), file.read(rows * layout.value.size)
                checksum = zlib.crc32(values, zlib.crc32(keys, checksum))
                yield keys, values
    except OSError as error:
        raise DamageError(f"{path} cannot be read: {error.strerror}.") from error
    if checksum != shard.checksum:
        raise DamageError(f"{path} is damaged: its checksum is wrong.")
