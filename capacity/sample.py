"""Makes one row of a history from what a Doris or StarRocks frontend printed, and appends it to a file."""

import csv
import fcntl
import io
import json
import os
import re
from datetime import datetime
from pathlib import Path
from typing import TypedDict

from shoal.capacity.history import ask_for_replicas
from shoal.editlog import disk
from shoal.editlog.errors import InputError

_LISTED_DATABASE_COUNT = 10
_METRIC = re.compile(r"^(\w+)(?:\{(.*)\})?[ \t]+(\d[\d.]*(?:[eE][-+]?\d{1,2})?)(?:[ \t]+\d+)?[ \t\r]*$", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="([^"]*)"')


class Sample(TypedDict):
    """One row of a history. A figure is None if its source was not read, or does not have it."""

    date: str
    tablets: int | None
    heap_bytes: int | None
    heap_max_bytes: int | None
    replicas: int | None
    tables: int | None
    partitions: int | None
    largest: dict[str, int] | None  # the tablets of the largest databases


def parse_statistic(text: str) -> list[dict[str, str]]:
    """The MySQL client's output for SHOW PROC '/statistic': boxed, separated by tabs or commas, or vertical."""
    if blocks := re.split(r"\*+ \d+\. row \*+", text)[1:]:
        return [dict(re.findall(r"^\s*(\w+): ?(.*?)\s*$", block, re.MULTILINE)) for block in blocks]
    header = next((line for line in text.splitlines() if "tabletnum" in line.lower()), "")
    if not header:
        return []
    separator = next((each for each in "|\t;," if each in header), "\t")
    lines = text.splitlines()[text.splitlines().index(header) :]
    names, *rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator)]
    return [dict(zip(names, row, strict=True)) for row in rows if len(row) == len(names) and any(row)]


def _add_statistic(sample: Sample, where: str, rows: list[dict[str, str]]) -> None:
    rows = [{name.lower(): value for name, value in row.items()} for row in rows]
    databases = [row for row in rows if row.get("dbid", "").lower() != "total"]
    total = [row for row in rows if row not in databases]
    if not total or not all(row.get("tabletnum", "").isdecimal() for row in rows):
        raise InputError(
            f"{where} is not the whole output of SHOW PROC '/statistic': that has a TabletNum column of whole "
            "numbers, and ends in a Total row. Save it again."
        )

    def figure(column: str) -> int | None:
        text = total[-1].get(column, "")
        return int(text) if text.isdecimal() else None

    largest = sorted(databases, key=lambda row: -int(row["tabletnum"]))[:_LISTED_DATABASE_COUNT]
    sample["tablets"] = figure("tabletnum")
    sample["replicas"] = figure("replicanum")
    sample["tables"] = figure("tablenum")
    sample["partitions"] = figure("partitionnum")
    sample["largest"] = {row.get("dbname", ""): int(row["tabletnum"]) for row in largest}


def make_sample(
    moment: datetime,
    statistic: tuple[str, list[dict[str, str]]] | None,
    metrics: tuple[str, str] | None,
    replicas: float | None,
) -> Sample:
    """Each source comes with its name. Without statistics, tablets are the metrics' replicas over `replicas`."""
    sample: Sample = {
        "date": moment.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "tablets": None,
        "heap_bytes": None,
        "heap_max_bytes": None,
        "replicas": None,
        "tables": None,
        "partitions": None,
        "largest": None,
    }
    if metrics is not None:
        where, text = metrics
        found = [
            (name, dict(_LABEL.findall(labels)), round(float(value))) for name, labels, value in _METRIC.findall(text)
        ]
        heap = {labels.get("type"): value for name, labels, value in found if name == "jvm_heap_size_bytes"}
        if "used" not in heap:
            raise InputError(f"{where} has no jvm_heap_size_bytes. Give the text of a frontend's /metrics.")
        sample["heap_bytes"], sample["heap_max_bytes"] = heap["used"], heap.get("max")
        if statistic is None:
            per_backend = [value for name, _, value in found if name.endswith("_fe_tablet_num")]
            roles = [value for name, labels, value in found if (name, labels.get("type")) == ("node_info", "is_master")]
            if not any(per_backend) or roles == [0]:
                raise InputError(
                    f"{where} has no tablet counts, as only the leader's metrics do. Give those, or --statistic too."
                )
            if replicas is None:
                raise ask_for_replicas(where)
            sample["replicas"], sample["tablets"] = sum(per_backend), round(sum(per_backend) / replicas)
    if statistic is not None:
        _add_statistic(sample, *statistic)
    return sample


def append_sample(path: Path, sample: Sample) -> None:
    """The row is written whole or not at all, and follows the header that the file has."""
    cells: dict[str, object] = dict(sample)
    if sample["largest"] is not None:
        cells["largest"] = json.dumps(sample["largest"])
    with disk.writing(path), path.open("a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size_bytes = file.seek(0, os.SEEK_END)
        first_line = os.pread(file.fileno(), 4096, 0).decode("utf-8-sig", "replace").partition("\n")[0]
        separator = max(",;\t", key=first_line.count)
        header = [name.strip().lower() for name in next(csv.reader([first_line], delimiter=separator), [])]
        if size_bytes and not {"date", "tablets"} <= set(header):
            raise InputError(f"{path} does not start with the columns date and tablets. Name a new file.")
        text = io.StringIO()
        writer = csv.writer(text, delimiter=separator, lineterminator="\n")
        if not size_bytes:
            header = list(sample)
            writer.writerow(header)
        elif os.pread(file.fileno(), 1, size_bytes - 1) != b"\n":
            text.write("\n")
        writer.writerow(map(cells.get, header))
        content = text.getvalue().encode()
        try:
            while content:
                content = content[file.write(content) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size_bytes)
            raise
