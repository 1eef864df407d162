import gc
import random

import pytest

from shoal.catalog import relation
from shoal.catalog.relation import Layout, Relation, successor

LAYOUT = Layout({"a": "u2", "b": "u2"}, {"v": "u4"})


@pytest.fixture
def tiny_pages(monkeypatch):
    monkeypatch.setattr(relation, "PAGE_BYTES", 32)
    monkeypatch.setattr(relation, "FAN_OUT", 3)


def content(tree):
    return [((a, b), v) for a, b, v in tree.scan().tolist()]


@pytest.mark.parametrize("scan_bytes", [0, 1024])
@pytest.mark.parametrize("seed", range(12))
def test_behaves_as_a_sorted_dict_and_old_copies_never_change(tiny_pages, monkeypatch, seed, scan_bytes):
    monkeypatch.setattr(relation, "_SCAN_BYTES", scan_bytes)
    rng = random.Random(seed)
    # Values whose bytes repeat, or end in zeros, are the ones that a string search could mistake.
    numbers = [0, 1, 2, 3, 255, 256, 257, 512, 513, 0xFF00, 0xFFFF]
    tree, model, frozen = Relation(LAYOUT), {}, []
    for step in range(500):
        a, b = rng.choice(numbers), rng.choice(numbers)
        key = LAYOUT.key.pack(a, b)
        match rng.choices(["put", "delete", "prefix", "run", "freeze", "reload"], [10, 3, 1, 1, 1, 0.3])[0]:
            case "put":
                tree.put(key, step)
                model[a, b] = step
            case "delete":
                tree.delete(key)
                model.pop((a, b), None)
            case "prefix" | "run" as action:
                tree.delete(key[:2])
                model = {k: v for k, v in model.items() if k[0] != a}
                if action == "run":
                    run = range(0, 600, rng.choice([7, 64, 256]))
                    tree.insert_run(b"".join(LAYOUT.key.pack(a, n) for n in run), LAYOUT.value.pack(step) * len(run))
                    model |= {(a, n): step for n in run}
            case "freeze":
                frozen.append((tree.freeze(), sorted(model.items())))
            case "reload":
                tree = Relation(
                    LAYOUT, [LAYOUT.split(tree.scan())] if step % 2 and model else list(tree.copy().pages())
                )
        probe = rng.choice(numbers), rng.choice(numbers)
        assert tree.get(LAYOUT.key.pack(*probe)) == ((model[probe],) if probe in model else None)
        above = min((k for k in model if k >= probe), default=None)
        assert tree.first(LAYOUT.key.pack(*probe)) == (above and (*above, model[above]))
        assert tree.scan(key[:2], successor(key[:2]))["b"].tolist() == sorted(k[1] for k in model if k[0] == a)
        assert tree.count == len(model)
    assert content(tree) == sorted(model.items())
    assert all(content(copy) == expected for copy, expected in frozen)


def test_the_garbage_collector_tracks_nothing_per_row():
    def tracked_after(count):
        tree = Relation(LAYOUT)
        tree.insert_run(b"".join(n.to_bytes(4, "big") for n in range(count)), bytes(4 * count))
        tree.freeze()
        for _ in range(5):  # each pass lets go of one level of tuples
            gc.collect()
        return len(gc.get_objects())

    assert tracked_after(500_000) <= tracked_after(500) + 5
