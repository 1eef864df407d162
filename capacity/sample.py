"""Makes one row of a history from what a Doris or StarRocks frontend printed, and appends it to a file."""

import csv
import fcntl
import io
import json
import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any

from shoal.capacity.history import ask_for_replicas
from shoal.editlog import disk
from shoal.editlog.errors import InputError

COLUMNS = ("date", "tablets", "heap_bytes", "heap_max_bytes", "replicas", "tables", "partitions", "largest")
_LISTED_DATABASE_COUNT = 10
_METRIC = re.compile(r"^(\w+)(?:\{(.*)\})?[ \t]+(\d[\d.]*(?:[eE][-+]?\d{1,2})?)(?:[ \t]+\d+)?[ \t\r]*$", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="([^"]*)"')


def parse_statistic(text: str) -> list[dict[str, str]]:
    """The MySQL client's output for SHOW PROC '/statistic': boxed, separated by tabs or commas, or vertical."""
    if blocks := re.split(r"\*+ \d+\. row \*+", text)[1:]:
        return [dict(re.findall(r"^\s*(\w+): ?(.*?)\s*$", block, re.MULTILINE)) for block in blocks]
    header = next((line for line in text.splitlines() if "tabletnum" in line.lower()), "")
    separator = next((each for each in "|\t;," if each in header), "\t")
    lines = text.splitlines()[text.splitlines().index(header) :] if header else []
    names, *rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator)] or [[]]
    return [dict(zip(names, row, strict=True)) for row in rows if len(row) == len(names) and any(row)]


def _totals(rows: list[dict[str, str]], where: str) -> dict[str, Any]:
    rows = [{name.lower(): value for name, value in row.items()} for row in rows]
    databases = [row for row in rows if row.get("dbid", "").lower() != "total"]
    total = [row for row in rows if row not in databases]
    if not total or not all(row.get("tabletnum", "").isdecimal() for row in rows):
        raise InputError(
            f"{where} is not the whole output of SHOW PROC '/statistic': that has a TabletNum column of whole "
            "numbers, and ends in a Total row. Save it again."
        )
    fields = {"tablets": "tabletnum", "replicas": "replicanum", "tables": "tablenum", "partitions": "partitionnum"}
    largest = sorted(databases, key=lambda row: -int(row["tabletnum"]))[:_LISTED_DATABASE_COUNT]
    figures: dict[str, Any] = {
        name: int(text) for name, field in fields.items() if (text := total[-1].get(field, "")).isdecimal()
    }
    return figures | {"largest": {row.get("dbname", ""): int(row["tabletnum"]) for row in largest}}


def make_sample(
    moment: datetime,
    statistic: tuple[str, list[dict[str, str]]] | None,
    metrics: tuple[str, str] | None,
    replicas: float | None,
) -> dict[str, Any]:
    """Each source comes with its name. Without statistics, tablets are the metrics' replicas over `replicas`."""
    sample: dict[str, Any] = dict.fromkeys(COLUMNS) | {"date": moment.strftime("%Y-%m-%dT%H:%M:%SZ")}
    if metrics is not None:
        found = [
            (name, dict(_LABEL.findall(labels)), round(float(value)))
            for name, labels, value in _METRIC.findall(metrics[1])
        ]
        heap = {labels.get("type"): value for name, labels, value in found if name == "jvm_heap_size_bytes"}
        if "used" not in heap:
            raise InputError(f"{metrics[0]} has no jvm_heap_size_bytes. Give the text of a frontend's /metrics.")
        sample |= {"heap_bytes": heap["used"], "heap_max_bytes": heap.get("max")}
        if statistic is None:
            per_backend = [value for name, _, value in found if name.endswith("_fe_tablet_num")]
            if not per_backend:
                raise InputError(f"{metrics[0]} has no tablet counts. Give --statistic too, or the leader's metrics.")
            if replicas is None:
                raise ask_for_replicas(metrics[0])
            sample |= {"replicas": sum(per_backend), "tablets": round(sum(per_backend) / replicas)}
    return sample | (_totals(statistic[1], statistic[0]) if statistic is not None else {})


def append_sample(path: Path, sample: dict[str, Any]) -> None:
    """The row is written whole or not at all, and follows the header that the file has."""
    cells = sample | {"largest": sample["largest"] and json.dumps(sample["largest"])}
    with disk.writing(path), path.open("a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size_bytes = file.seek(0, os.SEEK_END)
        first_line = os.pread(file.fileno(), 4096, 0).decode("utf-8-sig", "replace").partition("\n")[0]
        separator = max(",;\t", key=first_line.count)
        header = [name.strip().lower() for name in next(csv.reader([first_line], delimiter=separator), [])]
        if size_bytes and not {"date", "tablets"} <= set(header):
            raise InputError(f"{path} does not start with the columns date and tablets. Name a new file.")
        text = io.StringIO()
        text.write("\n" if size_bytes and os.pread(file.fileno(), 1, size_bytes - 1) != b"\n" else "")
        writer = csv.writer(text, delimiter=separator, lineterminator="\n")
        writer.writerows([[cells.get(name) for name in header]] if size_bytes else [COLUMNS, map(cells.get, COLUMNS)])
        content = text.getvalue().encode()
        try:
            while content:
                content = content[file.write(content) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size_bytes)
            raise
