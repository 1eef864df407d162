"""A very small engine on Shoal's catalog, which stores text files of its own: python embedded_catalog.py FOLDER."""

import os
import sys
import zlib
from collections import defaultdict
from pathlib import Path

import shoal

BUCKET_COUNT = 4


def stage(catalog: shoal.Catalog, table: shoal.Table, folder: Path, day: int, words: list[str]) -> shoal.Rowset:
    """Write a file for each tablet that gets rows. Nobody reads them until a commit names their rowset."""
    partition = catalog.snapshot().partition_at(table, day) or catalog.add_partitions(table, [(day, day + 1)])[0]
    by_bucket = defaultdict(list)
    for word in words:
        by_bucket[zlib.crc32(word.encode()) % BUCKET_COUNT].append(word)
    contents = {bucket: "\n".join(by_bucket[bucket]).encode() for bucket in sorted(by_bucket)}
    row_counts, sizes = [len(by_bucket[bucket]) for bucket in contents], list(map(len, contents.values()))
    rowset = catalog.new_rowset(partition, list(contents), row_counts, sizes)
    for bucket, content in contents.items():
        with (folder / f"{rowset.id}-{bucket}.txt").open("wb", buffering=0) as file:
            file.write(content)
            os.fsync(file.fileno())
    return rowset


def read(snapshot: shoal.Snapshot, table: shoal.Table, folder: Path, first_day: int, last_day: int) -> list[str]:
    return sorted(
        word
        for rowset_id in snapshot.rowsets(table, snapshot.partitions(table, first_day, last_day + 1))["id"]
        for bucket in snapshot.entries(table.id, rowset_id)["bucket"]
        for word in (folder / f"{rowset_id}-{bucket}.txt").read_text().split()
    )


def main(folder: Path) -> None:
    with shoal.open_catalog(folder / "home") as catalog:
        columns = {"word": "STRING", "day": "INT"}
        table = catalog.snapshot().find_table("words") or catalog.create_table(
            "words", columns, bucket_by="word", buckets=BUCKET_COUNT, partition_by="day"
        )
        catalog.place(table, [1, 2, 1, 2])

        for day, words in ((1, ["cod", "eel"]), (1, ["cod", "eel"]), (2, ["ray"])):
            receipt = catalog.commit(catalog.new_load(table, f"day-{day}", [stage(catalog, table, folder, day, words)]))
            print(f"day {day}: {receipt.rows} rows, duplicate: {receipt.duplicate}")

        prepared = catalog.prepare(catalog.new_load(table, "day-3", [stage(catalog, table, folder, 3, ["sole"])]))
        before = catalog.snapshot()
        if isinstance(prepared, shoal.Transaction):
            catalog.commit(prepared)
        print("days 2 to 3, before the commit:", read(before, table, folder, 2, 3))
        print("days 1 to 3, now:", read(catalog.snapshot(), table, folder, 1, 3))
        print("tablets on backend 1:", len(catalog.snapshot().backend_tablets(1)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
