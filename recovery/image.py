"""A checkpoint image: a folder of independent, checksummed shards of the catalog's arrays, and a manifest.

A shard is a run of blocks, and a block is read straight into the bytes that then serve as a page of its relation.
Loading therefore decodes nothing, and spends its time in reads and checksums, which threads can do in parallel.
"""

import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from shoal.catalog.relation import Page, Relation
from shoal.catalog.state import LAYOUTS, Scalars, State
from shoal.editlog import failpoints, record
from shoal.editlog.errors import DamageError
from shoal.recovery.store import ImageFiles

FORMAT_VERSION = 2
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
    store: ImageFiles
    name: str
    home_id: bytes
    scalars: Scalars
    written_ms: int
    shards: tuple[Shard, ...]

    @property
    def path(self) -> Path:
        """Where the image is, for messages."""
        return self.store.location(self.name)

    @property
    def position(self) -> int:
        return self.scalars.position

    @property
    def size_bytes(self) -> int:
        return sum(shard.size_bytes for shard in self.shards)


def write_image(store: ImageFiles, state: State, home_id: bytes, now_ms: int) -> Image:
    """Write, sync, verify, and only then publish. The state is frozen, so commits go on meanwhile."""
    name = store.name_of(state.position)
    with store.creating(name) as unfinished:
        shards = [shard for each in state.relations.items() for shard in _write_shards(store, unfinished, *each)]
        manifest = {
            "format": FORMAT_VERSION,
            "home": home_id,
            "scalars": state.scalars,
            "written_ms": now_ms,
            "shards": shards,
        }
        store.write(unfinished, MANIFEST, [[record.seal(record.encode(manifest))]])
        failpoints.reach("checkpoint.written", store.location(unfinished))
        image = read_manifest(store, unfinished)
        verify_image(image)
    return image._replace(name=name)


def read_manifest(store: ImageFiles, name: str) -> Image:
    try:
        with store.open(name, MANIFEST) as file:
            payload = record.unseal(file.read())
    except FileNotFoundError:
        payload = None
    if payload is None:
        raise DamageError(f"{store.location(name, MANIFEST)} is missing or damaged.")
    fields = record.decode(payload)
    record.require_version(fields["format"], FORMAT_VERSION, store.location(name))
    shards = tuple(map(Shard._make, fields["shards"]))
    return Image(store, name, fields["home"], Scalars._make(fields["scalars"]), fields["written_ms"], shards)


def verify_image(image: Image) -> None:
    for shard in image.shards:
        for _ in _read_shard(image, shard):
            pass


def load_image(image: Image, threads: int | None = None) -> State:
    def load(shard: Shard) -> list[Page]:
        return list(_read_shard(image, shard))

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


def _write_shard(store: ImageFiles, image: str, file_name: str, relation: str, blocks: Iterator[Page]) -> Shard:
    """Takes blocks until the shard is full, and leaves the rest."""
    shard = Shard(file_name, relation, (), 0)

    def taken() -> Iterator[Page]:
        nonlocal shard
        for keys, values in blocks:
            shard = shard._replace(
                block_rows=(*shard.block_rows, len(keys) // LAYOUTS[relation].key.size),
                checksum=zlib.crc32(values, zlib.crc32(keys, shard.checksum)),
            )
            yield keys, values
            if shard.size_bytes >= SHARD_BYTES:
                return

    store.write(image, file_name, taken())
    return shard


def _write_shards(store: ImageFiles, image: str, name: str, relation: Relation) -> list[Shard]:
    shards: list[Shard] = []
    blocks = _blocks(relation)
    for first_block in blocks:
        shards.append(_write_shard(store, image, f"{name}-{len(shards):05}", name, chain([first_block], blocks)))
    return shards


def _read_shard(image: Image, shard: Shard) -> Iterator[Page]:
    """The pages may be trusted only once the last has been read without an error."""
    path = image.store.location(image.name, shard.file_name)
    layout = LAYOUTS[shard.relation]
    checksum = 0
    try:
        with image.store.open(image.name, shard.file_name) as file:
            for rows in shard.block_rows:
                keys, values = file.read(rows * layout.key.size), file.read(rows * layout.value.size)
                checksum = zlib.crc32(values, zlib.crc32(keys, checksum))
                yield keys, values
    except OSError as error:
        raise DamageError(f"{path} cannot be read: {error.strerror}.") from error
    if checksum != shard.checksum:
        raise DamageError(f"{path} is damaged: its checksum is wrong.")
