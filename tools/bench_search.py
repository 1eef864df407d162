"""`ads` beside OpenSearch: loading, disk, searches and their joins. And a million vectors beside faiss alone."""

import json
import random
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

import shoal
from shoal.native.working_arrays import Floats
from tools import ads_workload as ads
from tools.measure import in_new_process, median_seconds, report, run_benchmarks, say, timed
from tools.opensearch_server import OpenSearch

ROW_COUNT, BATCH_COUNT, BATCH_ROWS = 20_000_000, 200, 50_000
INDEX = "INDEX words (word) USING INVERTED PROPERTIES ('parser' = 'english', 'support_phrase' = 'true')"
GROUP = "PROPERTIES ('colocate_with' = 'ads')"
RESULTS = f"""CREATE TABLE results (account_id BIGINT, id BIGINT, spent BIGINT SUM) AGGREGATE KEY(account_id, id)
    DISTRIBUTED BY HASH(account_id) BUCKETS 16 {GROUP}"""
KINDS = ("keyword", "phrase", "prefix")
BARE, JOINED = ("count", "top 20"), ("top 20, joined", "all matches, joined")
WARMING_COUNT, TIMED_COUNT = 60, 40  # of each kind, scope and form
_FIELD_TYPES = {"BIGINT": "long", "STRING": "keyword", "TINYINT": "byte", "SMALLINT": "short", "INT": "integer"}
_FIELD_TYPES |= {"DOUBLE": "double", "DATE": "date", "DATETIME": "date"}
_BULK_ROWS, _PAGE_ROWS = 10_000, 10_000
_LEASE_SECONDS = 32
_LUCENE_FACTOR = 2.2  # Lucene leaves k1 + 1 out of its scores.


def _batches(scale: float) -> Iterator[pa.Table]:
    return ads.batches(int(ROW_COUNT * scale), int(BATCH_COUNT * scale), BATCH_ROWS)


def _load_shoal(home: Path, scale: float) -> dict[str, float]:
    shutil.rmtree(home, ignore_errors=True)
    with shoal.open(home) as db:
        db.sql(ads.definition("ads", "UNIQUE", GROUP, INDEX))
        first_seconds = timed(lambda: db.load("ads", ads.first_reader(int(ROW_COUNT * scale))))[0]
        batch_seconds = sum(timed(partial(db.load, "ads", rows, again=True))[0] for rows in _batches(scale))
    return {"first": first_seconds, "batches": batch_seconds}


def _build_index(home: Path) -> float:
    with shoal.open(home) as db:
        db.sql(f"DROP INDEX words ON ads; ALTER TABLE ads ADD {INDEX.replace('english', 'unicode')}")
        return timed(lambda: db.sql("BUILD INDEX words ON ads"))[0]


def _bulk_bodies(rows: pa.Table) -> list[bytes]:
    fields = ", ".join(f"{name}: {name}" for name in ads.COLUMNS if name != "updated")
    source = f"to_json({{{fields}, updated: epoch_ms(updated)}})"
    lines = f"""'{{"index":{{"_id":' || id || '}}}}' || chr(10) || {source}"""
    if ads.DELETE_SIGN in rows.column_names:
        lines = f"""if({ads.DELETE_SIGN} = 1, '{{"delete":{{"_id":' || id || '}}}}', {lines})"""
    with duckdb.connect() as connection:
        texts = [text for (text,) in connection.execute(f"SELECT {lines} FROM rows").fetchall()]
    return ["\n".join([*texts[at : at + _BULK_ROWS], ""]).encode() for at in range(0, len(texts), _BULK_ROWS)]


def _load_peer(peer: OpenSearch, scale: float) -> dict[str, float]:
    """Making the JSON is not timed. As in Shoal, a batch can be searched once it is in, and only `word` has terms."""

    def send(rows: pa.Table) -> float:
        bodies = _bulk_bodies(rows)
        return timed(lambda: list(pool.map(lambda body: peer.request("POST", path, body), bodies)))[0]

    def refresh() -> float:
        return timed(lambda: peer.request("POST", "/ads/_refresh"))[0]

    fields: dict[str, Any] = {name: {"type": _FIELD_TYPES[kind], "index": False} for name, kind in ads.COLUMNS.items()}
    fields |= {"word": {"type": "text"}, "account_id": {"type": "keyword"}}
    settings = {
        "number_of_replicas": 0,
        "refresh_interval": -1,
        "requests.cache.enable": False,
        "translog.flush_threshold_size": "2gb",
    }
    peer.request("DELETE", "/ads?ignore_unavailable=true")
    peer.request("PUT", "/ads", {"settings": {"index": settings}, "mappings": {"properties": fields}})
    with ThreadPoolExecutor(3) as pool:
        path = "/ads/_bulk?filter_path=errors"
        first_seconds = sum(send(pa.table(each)) for each in ads.first_rows(int(ROW_COUNT * scale))) + refresh()
        batch_seconds = sum(send(rows) + refresh() for rows in _batches(scale))
    _drop_deleted(peer)
    return {"first": first_seconds, "batches": batch_seconds}


def _drop_deleted(peer: OpenSearch) -> None:
    """Deleted documents count in its scores and its size. A merge drops them once a lease has run out."""
    while peer.request("GET", "/ads/_stats/docs")["_all"]["total"]["docs"]["deleted"]:
        for _ in range(2):
            peer.request("POST", "/ads/_flush")
            time.sleep(_LEASE_SECONDS)
        for step in ("_flush", "_forcemerge?max_num_segments=1", "_refresh", "_flush"):
            peer.request("POST", f"/ads/{step}")


class Search(NamedTuple):
    kind: str
    text: str
    account_id: int | None

    @property
    def where(self) -> str:
        operator = {"keyword": "ALL", "phrase": "PHRASE", "prefix": "PHRASE_PREFIX"}[self.kind]
        within = "" if self.account_id is None else f" AND ads.account_id = {self.account_id}"
        return f"word MATCH_{operator} '{self.text}'{within}"

    @property
    def query(self) -> dict[str, Any]:
        clauses = {
            "keyword": {"match": {"word": {"query": self.text, "operator": "and"}}},
            "phrase": {"match_phrase": {"word": self.text}},
            "prefix": {"prefix": {"word": self.text}},
        }
        within = [] if self.account_id is None else [{"term": {"account_id": self.account_id}}]
        return {"bool": {"must": clauses[self.kind], "filter": within}}


def _searches(rng: random.Random, sample: pa.RecordBatch, kind: str, is_within: bool) -> Iterator[Search]:
    """The words are those of random ads, so common words and large accounts are searched most. None comes twice."""
    seen = set()
    while True:
        row = rng.randrange(len(sample))
        words = sample["word"][row].as_py().split()
        at = rng.randrange(len(words) - 1)
        texts = {"keyword": rng.sample(sorted(set(words)), min(rng.choice([1, 2]), len(set(words))))}
        texts |= {"phrase": words[at : at + 2], "prefix": [max(words, key=len)[:4]]}
        search = Search(kind, " ".join(texts[kind]), sample["account_id"][row].as_py() if is_within else None)
        if search not in seen and len(search.text) >= (4 if kind == "prefix" else 1):
            seen.add(search)
            yield search


def _in_shoal(db: shoal.Database, search: Search, form: str) -> pa.Table:
    """The two score a prefix in different ways, so its rows are ordered by their ids."""
    rank, order = ("id", "id") if search.kind == "prefix" else ("score()", "score() DESC")
    best = f"SELECT {rank} AS ranked, account_id, id, word FROM ads WHERE {search.where} ORDER BY {order} LIMIT 20"
    queries = {
        "count": f"SELECT count(*) FROM ads WHERE {search.where}",
        "top 20": best,
        "top 20, joined": f"SELECT best.*, spent FROM ({best}) best JOIN results USING (account_id, id)",
        "all matches, joined": f"SELECT spent, id FROM ads JOIN results USING (account_id, id) WHERE {search.where} "
        "ORDER BY spent DESC, id LIMIT 20",
    }
    return db.sql(queries[form])


def _all_ids(peer: OpenSearch, search: Search) -> list[int]:
    ids: list[int] = []
    body = {"query": search.query, "size": _PAGE_ROWS, "sort": ["id"], "stored_fields": "_none_"}
    while True:
        after = {"search_after": ids[-1:]} if ids else {}
        page = peer.request(
            "POST", "/ads/_search?filter_path=hits.hits.sort", body | after | {"track_total_hits": False}
        )
        ids += (hits := [each["sort"][0] for each in page.get("hits", {}).get("hits", ())])
        if len(hits) < _PAGE_ROWS:
            return ids


def _in_peer(peer: OpenSearch, results: duckdb.DuckDBPyConnection, search: Search, form: str) -> pa.Table:
    if form == "count":
        return pa.table([[peer.request("POST", "/ads/_count", {"query": search.query})["count"]]], ["count"])
    if form == "all matches, joined":
        results.register("found", pa.table({"id": pa.array(_all_ids(peer, search), pa.int64())}))
        sql = (
            "SELECT spent, id FROM results JOIN found USING (id) WHERE account_id = ? ORDER BY spent DESC, id LIMIT 20"
        )
        return pa.table(results.execute(sql, [search.account_id]).fetchnumpy())
    body = {"query": search.query, "size": 20, "track_total_hits": False, "_source": ["account_id", "id", "word"]}
    hits = peer.request("POST", "/ads/_search", body | ({"sort": ["id"]} if search.kind == "prefix" else {}))["hits"][
        "hits"
    ]
    ranks = [each["sort"][0] if search.kind == "prefix" else each["_score"] * _LUCENE_FACTOR for each in hits]
    best = pa.Table.from_pylist([{"ranked": rank, **each["_source"]} for rank, each in zip(ranks, hits, strict=True)])
    if form == "top 20" or not hits:
        return best
    # With the keys written out, DuckDB passes over most row groups.
    accounts, ids = (", ".join(map(str, set(best[name].to_pylist()))) for name in ("account_id", "id"))
    sql = f"SELECT id, spent FROM results WHERE account_id IN ({accounts}) AND id IN ({ids})"
    spent = dict(results.execute(sql).fetchall())
    return best.append_column("spent", [[spent[each] for each in best["id"].to_pylist()]])


def _require_equal(search: Search, ours: pa.Table, theirs: pa.Table) -> None:
    """Rows that tie may be different ones, so it compares the counts, the scores, the ids or the sums."""
    own, other = (sorted(each[0].to_pylist()) if len(each) else [] for each in (ours, theirs))
    tolerance = 1e-4 if pa.types.is_floating(ours[0].type) else 0
    if len(own) != len(other) or not np.allclose(own, other, tolerance, 0):
        raise SystemExit(f"The answers differ for {search}: {own} and {other}")


def _milliseconds(seconds: list[float]) -> Floats:
    return np.percentile(seconds, [50, 95]) * 1000


def _compare_searches(
    db: shoal.Database, peer: OpenSearch, results: duckdb.DuckDBPyConnection, seed: int, title: str
) -> None:
    rng, sample = random.Random(seed), next(ads.first_rows(500_000))
    seconds: dict[tuple[str, str, str], tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    cases = [
        (kind, scope, form)
        for form, scope, kind in product((*BARE, *JOINED), ("one account", "all"), KINDS)
        if (form, scope) != ("all matches, joined", "all")
    ]
    streams = {each[:2]: _searches(rng, sample, each[0], each[1] != "all") for each in cases}
    for number, (kind, scope, form) in product(range(WARMING_COUNT + TIMED_COUNT), cases):
        search = next(streams[kind, scope])
        own_seconds, ours = timed(partial(_in_shoal, db, search, form))
        peer_seconds, theirs = timed(partial(_in_peer, peer, results, search, form))
        _require_equal(search, ours, theirs)
        for key in ((form, scope, kind), ("any bare" if form in BARE else "any joined", "", "")):
            if number >= WARMING_COUNT:
                seconds[key][0].append(own_seconds)
                seconds[key][1].append(peer_seconds)
    rows = []
    for key, (own, other) in sorted(seconds.items()):
        figures = (*_milliseconds(own), *_milliseconds(other))
        ratios = _milliseconds(own) / _milliseconds(other)
        rows.append([*key, *(f"{each:.1f}" for each in figures), *(f"{each:.2f}x" for each in ratios)])
    header = ["Form", "Scope", "Kind", "Shoal ms", "p95", "OpenSearch ms", "p95", "Ratio", "p95"]
    report(title, header, rows)


def _compare_scan(db: shoal.Database) -> None:
    def seconds(table: str) -> float:
        words = iter(f"w{number:x}" for number in range(49_000, 50_000))
        search = lambda: db.sql(f"SELECT count(*) FROM {table} WHERE word MATCH '{next(words)}'")  # noqa: E731
        return min(median_seconds(search, 5) for _ in range(2))

    db.sql("CREATE TABLE IF NOT EXISTS bare UNIQUE KEY(account_id, id) AS SELECT account_id, id, word FROM ads")
    indexed, scanned = seconds("ads"), seconds("bare")
    row = [f"{indexed * 1000:.1f}", f"{scanned * 1000:.0f}", f"{scanned / indexed:.0f}x"]
    report("A rare word", ["With the index, ms", "Scanned, ms", "Gain"], [row])


def _remembered(path: Path, measure: Any) -> Any:
    """Loading takes long, so a later run in the same folder finds the data and the figures."""
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def _stored_bytes(db: shoal.Database) -> int:
    snapshot = db.catalog.snapshot()
    return int(snapshot.rowsets(snapshot.table("main.ads"))["file_bytes"].sum())


def bench_text(folder: Path, scale: float) -> None:
    programs, folder = folder / "opensearch", folder / f"search-{scale:g}"
    folder.mkdir(exist_ok=True)
    say("Loading Shoal")
    ours, peak_bytes = in_new_process(_load_shoal, folder / "home", scale)
    with OpenSearch(programs, folder / "peer") as peer, shoal.open(folder / "home") as db, duckdb.connect() as results:
        say("Loading OpenSearch")
        theirs = _remembered(folder / "peer.json", lambda: _load_peer(peer, scale))
        rows = [
            [name, f"{ours[name]:.0f}", f"{theirs[name]:.0f}", f"{theirs[name] / ours[name]:.1f}x"] for name in ours
        ]
        report(f"Loading `ads`, within {peak_bytes / 1e6:,.0f} MB", ["", "Shoal, s", "OpenSearch, s", "Gain"], rows)
        db.sql(f"{RESULTS}; INSERT INTO results SELECT account_id, id, impressions FROM ads")
        results.register("given", db.sql("SELECT * FROM results"))
        results.execute("CREATE TABLE results AS SELECT * FROM given ORDER BY account_id, id")
        results.unregister("given")
        peer_bytes = peer.request("GET", "/ads/_stats/store")["_all"]["total"]["store"]["size_in_bytes"]
        for seed, state in enumerate(("as the batches left it", "compacted")):
            if state == "compacted":
                db.sql("ADMIN COMPACT TABLE ads")
            size = f"{_stored_bytes(db) / 1e6:,.0f} MB, {_stored_bytes(db) / peer_bytes:.0%} of OpenSearch's"
            _compare_searches(db, peer, results, seed, f"Searches of `ads`, {state}: {size}")
        _compare_scan(db)


def _load_first(home: Path, row_count: int) -> float:
    shutil.rmtree(home, ignore_errors=True)
    with shoal.open(home) as db:
        db.sql(ads.definition("ads", "UNIQUE", GROUP, INDEX))
        return timed(lambda: db.load("ads", ads.first_reader(row_count)))[0]


def bench_build(folder: Path, scale: float) -> None:
    home = folder / "search-build"
    steps = {"load with the index": in_new_process(_load_first, home, int(ROW_COUNT * scale))}
    say("Loaded; building another index")
    steps["BUILD INDEX with another parser"] = in_new_process(_build_index, home)
    rows = ([name, f"{seconds:.0f}", f"{peak_bytes / 1e6:,.0f}"] for name, (seconds, peak_bytes) in steps.items())
    report(f"Indexing {int(ROW_COUNT * scale):,} rows", ["", "Seconds", "Peak MB"], rows)
    shutil.rmtree(home)


def _clustered(count: int, seed: int) -> Any:
    """Points around a thousand centres. They spread along 24 directions, with a little noise in all 128."""
    shape, rng = np.random.default_rng(0), np.random.default_rng(seed)
    centres, axes = shape.normal(size=(1000, 128)), shape.normal(size=(24, 128)) / 24**0.5
    spread = rng.standard_normal((count, 24), np.float32) @ axes.astype(np.float32)
    noise = rng.standard_normal((count, 128), np.float32) / 4
    return centres.astype(np.float32)[rng.integers(0, 1000, count)] + spread + noise


def _load_vectors(home: Path, count: int) -> float:
    shutil.rmtree(home, ignore_errors=True)
    vectors = pa.FixedSizeListArray.from_arrays(_clustered(count, 1).ravel(), 128)
    with shoal.open(home) as db:
        db.sql("""CREATE TABLE items (id INT NOT NULL, shop INT, v ARRAY<FLOAT> NOT NULL, INDEX shops (shop),
            INDEX near (v) USING ANN PROPERTIES ('index_type' = 'hnsw', 'metric_type' = 'l2_distance', 'dim' = '128'))
            DUPLICATE KEY(id) DISTRIBUTED BY HASH(id) BUCKETS 4""")
        rows = pa.table({"id": np.arange(count), "shop": np.arange(count) % 100, "v": vectors})
        return timed(lambda: db.load("items", rows))[0]


def bench_vectors(folder: Path, scale: float) -> None:
    import faiss

    count, home = int(1_000_000 * scale), folder / f"vectors-{scale:g}"
    load_seconds, peak_bytes = _remembered(Path(f"{home}.json"), lambda: in_new_process(_load_vectors, home, count))
    matrix, queries = _clustered(count, 1), _clustered(300, 2)
    library: Any = faiss
    bare = library.IndexHNSWFlat(128, 32)
    build_seconds = timed(lambda: bare.add(matrix))[0]
    rows = []

    def in_shoal(sql: str, query: Floats) -> Any:
        return db.sql(sql, [query])[0].to_numpy()

    def in_faiss(allowed: Any, query: Floats) -> Any:
        """Under such a filter, its graph is both slower and less sure than a look at each vector that passes."""
        if allowed is None:
            return bare.search(query[None], 10, params=library.SearchParametersHNSW(efSearch=64))[1][0]
        return allowed[library.knn(query[None], bare.reconstruct_batch(allowed), 10)[1][0]]

    with shoal.open(home) as db:
        for name, where, step in (("none", "", 1), ("1%", "WHERE shop = 0", 100)):
            truth = library.knn(queries, matrix[::step], 10)[1] * step
            sql = f"SELECT id FROM items {where} ORDER BY l2_distance_approximate(v, ?) LIMIT 10"
            ours = [timed(partial(in_shoal, sql, each)) for each in queries]
            theirs = [timed(partial(in_faiss, np.arange(0, count, step) if where else None, each)) for each in queries]
            row = [name]
            for own in (ours, theirs):
                recall = np.mean([np.isin(wanted, found).mean() for wanted, (_, found) in zip(truth, own, strict=True)])
                row += [f"{recall:.3f}", f"{_milliseconds([each for each, _ in own[100:]])[0]:.2f}"]
            rows.append(row)
    loading = f"loaded in {load_seconds:.0f} s and {peak_bytes / 1e6:,.0f} MB, and by faiss in {build_seconds:.0f} s"
    title = f"{count:,} vectors, {loading}"
    report(title, ["Filter", "Shoal's recall", "ms", "faiss's recall", "ms"], rows)


if __name__ == "__main__":
    run_benchmarks(__doc__, {"text": bench_text, "build": bench_build, "vectors": bench_vectors})
