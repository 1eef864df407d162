"""The long run, which `make model` starts."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.model.run import ModelTestError, Run


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.model", description="Hold Shoal against a plain model.")
    parser.add_argument("--seed", type=int, help="run only this seed, and print each step")
    parser.add_argument("--seeds", type=int, default=70, help="how many seeds to run (default: %(default)s)")
    parser.add_argument("--first-seed", type=int, default=100, help="where they start (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=300, help="for each seed (default: %(default)s)")
    parser.add_argument("--kills", type=int, default=10, help="how many of those are killed (default: %(default)s)")
    options = parser.parse_args()
    is_replay = options.seed is not None
    failed = []
    for seed in [options.seed] if is_replay else range(options.first_seed, options.first_seed + options.seeds):
        run = Run(seed, options.steps, options.kills, print if is_replay else lambda line: None)
        with tempfile.TemporaryDirectory(prefix="shoal-model-") as folder:
            try:
                run.run(Path(folder))
                print(f"Seed {seed} ({run.topic}) passed.", flush=True)
            except ModelTestError as error:
                print(f"\n{error.reason}" if is_replay else error, flush=True)
                failed.append(seed)
    if failed:
        print(f"These seeds failed: {', '.join(map(str, failed))}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
