"""A flipped bit, a truncation and a deletion in each file. The outcome must be the same state, or a named refusal."""

import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from shoal.api.database import Database
from shoal.drills import workload
from shoal.drills.harness import Child, DrillStage, Trial
from shoal.editlog.errors import DamageError
from shoal.recovery.files import needed_files
from shoal.recovery.home import Home
from shoal.recovery.paths import HomePaths
from shoal.search.indexes.vectors import MIN_VECTOR_COUNT
from shoal.storage.format.reader import read_footer
from shoal.storage.scan.cached_columns import MIN_CACHED_ROWS
from shoal.storage.scan.rowsets import plan_scan

_SCORES = f"{workload.DATABASE}.scores"
_SEARCHED = f"{workload.DATABASE}.searched"
_SEARCHED_DEFINITION = f"""CREATE TABLE {_SEARCHED} (id INT, text STRING, v ARRAY<FLOAT>, INDEX ids (id),
    INDEX words (text) USING INVERTED PROPERTIES ('parser' = 'english'),
    INDEX near (v) USING ANN PROPERTIES ('index_type' = 'hnsw', 'metric_type' = 'l2_distance', 'dim' = '2'))
    DISTRIBUTED BY HASH(id) BUCKETS 1"""
_SEARCHES = [
    f"SELECT id, score() FROM {_SEARCHED} WHERE text MATCH_PHRASE_PREFIX 'w1 w' ORDER BY id",
    f"SELECT text FROM {_SEARCHED} WHERE id IN (7, 1500) ORDER BY id",
    f"SELECT id FROM {_SEARCHED} ORDER BY l2_distance_approximate(v, [0.5, 0.5]) LIMIT 5",
]
_FLIPS_PER_INDEX = 4
_MAX_FILE_COUNT = 60  # At most this many files of meta/, and of data/, are damaged.


def _flip(content: bytes, rng: random.Random) -> bytes:
    """Flips one bit of a byte that is not zero. Zeros are mostly padding, where a flip would prove little."""
    [places] = np.nonzero(np.frombuffer(content, np.uint8))
    at = int(places[rng.randrange(len(places))]) if len(places) else 0
    if not content:
        return content
    return content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]


_HARMS: dict[str, Callable[[bytes, random.Random], bytes | None]] = {
    "a flipped bit in": _flip,
    "a truncation of": lambda content, rng: content[: rng.choice([0, rng.randrange(len(content) or 1)])],
    "the deletion of": lambda content, rng: None,
}


def _targets(stage: DrillStage, rng: random.Random) -> tuple[list[Path], str]:
    """The files to harm, relative to the home, and the home's digest. Data files are the drill's own."""
    assert stage.running.path is not None
    paths = HomePaths(stage.running.path)
    with Home(paths.root, read_only=True) as home:
        snapshot = home.snapshot()
    events = snapshot.table(workload.EVENTS)
    data = [
        Path(paths.files.path(file)) for file in needed_files(snapshot) if file.owner_id in (events.id, events.group_id)
    ]
    meta = [path for path in paths.meta.rglob("*") if path.is_file()]
    chosen = [rng.sample(sorted(files), min(len(files), _MAX_FILE_COUNT)) for files in (meta, data)]
    return [path.relative_to(paths.root) for files in chosen for path in files], snapshot.digest()


def _examine(path: Path, file: Path, digest: str, done: int, trial: Trial) -> Trial:
    try:
        started = time.perf_counter()
        with closing(workload.open_home(path)) as db:
            recovered = db.catalog.recovered
            trial.seconds = recovered.image_seconds, recovered.replay_seconds, time.perf_counter() - started
            trial.failures += [] if db.catalog.snapshot().digest() == digest else ["the catalog is a different one"]
            trial.lost, faults = workload.audit(db, done, done)
            trial.failures += faults
    except DamageError as error:
        trial.failures += [] if file.name in str(error) else [f"the refusal does not name the file: {error}"]
    except Exception as error:
        trial.failures.append(f"a traceback: {error!r}")
    return trial


def damage_files(stage: DrillStage, rng: random.Random) -> Iterator[Trial]:
    start = stage.running
    files, digest = _targets(stage, rng)
    remaining = deque((file, harm, rng.random()) for file in files for harm in _HARMS)

    def work(report: Callable[[Trial], None]) -> None:
        for file, harm, seed in remaining:
            with stage.copy_of(start) as path:
                content = _HARMS[harm]((path / file).read_bytes(), random.Random(seed))
                (path / file).unlink()  # it may be a link to the original
                if content is not None:
                    (path / file).write_bytes(content)
                report(_examine(path, file, digest, start.steps.start, Trial(f"{harm} {file}")))

    while remaining:  # in a child, so that a signal is a finding and not the end of the drill
        child = Child(work)
        for trial in child.receive():
            remaining.popleft()
            yield trial
        _, exit_code = child.finish()
        if remaining:
            file, harm, _ = remaining.popleft()
            yield Trial(f"{harm} {file}", failures=[f"the process died with status {exit_code}"])


def damage_cache(stage: DrillStage, rng: random.Random) -> Iterator[Trial]:
    """Damages the cache. A refusal is a failure here: a run must give the answer that it gave without a cache."""
    users = np.arange(2 * MIN_CACHED_ROWS)
    rows = pa.table({"uid": users, "grp": np.where(users % 2, "A", "B"), "x": users % 200, "y": users / 4})

    def answers(db: Database) -> list[object]:
        results = (
            db.ab(_SCORES, unit="uid", control="A", incremental=each, sequential=False) for each in (True, False)
        )
        return [result.experiments for result in results]

    with stage.copy_of(stage.running) as path, closing(workload.open_home(path)) as db:
        db.load(_SCORES, rows, bucket_by="uid", colocate_with="scored", buckets=1)
        expected = [db.ab(_SCORES, unit="uid", control="A").experiments] * 2
        answers(db)
        for file in sorted(each for each in db.catalog.paths.cache.rglob("*") if each.is_file()):
            whole = file.read_bytes()
            for harm, damaged in _HARMS.items():
                trial = Trial(f"{harm} {file.relative_to(path)}")
                file.unlink(missing_ok=True)
                if (content := damaged(whole, rng)) is not None:
                    file.write_bytes(content)
                try:
                    started = time.perf_counter()
                    trial.failures += [] if answers(db) == expected else ["the answer is a different one"]
                    trial.seconds = 0.0, 0.0, time.perf_counter() - started
                except Exception as error:
                    trial.failures.append(f"a traceback: {error!r}")
                yield trial


def damage_index(stage: DrillStage, rng: random.Random) -> Iterator[Trial]:
    """Flips bits in the indexes of a table file. Each search must give its usual answer, or name the file."""
    numbers = np.random.default_rng(rng.getrandbits(32))
    count = 2 * MIN_VECTOR_COUNT
    texts = [" ".join(f"w{each}" for each in own) for own in numbers.integers(0, 50, (count, 4))]
    rows = pa.table({"id": np.arange(count), "text": texts, "v": numbers.random((count, 2), np.float32).tolist()})

    def examine(path: Path, file: Path, trial: Trial) -> Trial:
        started = time.perf_counter()
        with closing(workload.open_home(path)) as db:
            for sql, rows in expected.items():
                try:
                    trial.failures += [] if db.sql(sql) == rows else [f"the answer is a different one: {sql}"]
                except DamageError as error:
                    trial.failures += (
                        [] if file.name in str(error) else [f"the refusal does not name the file: {error}"]
                    )
                except Exception as error:
                    trial.failures.append(f"a traceback: {error!r}")
        trial.seconds = 0.0, 0.0, time.perf_counter() - started
        return trial

    with stage.copy_of(stage.running) as path:
        with closing(workload.open_home(path)) as db:
            db.sql(_SEARCHED_DEFINITION)
            db.load(_SEARCHED, rows)
            expected = {sql: db.sql(sql) for sql in _SEARCHES}
            snapshot = db.catalog.snapshot()
            [[piece]] = plan_scan(db.catalog.paths, snapshot, snapshot.rowsets(snapshot.table(_SEARCHED))).values()
            file, footer = Path(piece.file.path), read_footer(piece.file)
        # Each index ends with its head, and the next begins there.
        [segment] = footer.segments
        ends = sorted(offset + size_bytes for offset, size_bytes, _ in segment.heads.values())
        whole = file.read_bytes()
        for start, stop in list(pairwise([len(b"PAR1"), *ends])) * _FLIPS_PER_INDEX:
            file.write_bytes(whole[:start] + _flip(whole[start:stop], rng) + whole[stop:])
            yield examine(path, file, Trial(f"a flipped bit in bytes {start} to {stop} of {file.relative_to(path)}"))
