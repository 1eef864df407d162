"""The long run, which `make fuzz` starts."""

import argparse
import tempfile
import time
from itertools import count, takewhile
from pathlib import Path

from tests.fuzz.targets import TARGETS, fuzz

parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description="Feed mangled input to Shoal's parsers.")
parser.add_argument("--only", nargs="+", choices=TARGETS, default=list(TARGETS))
parser.add_argument("--seconds", type=float, default=600, help="for each (default: %(default)s)")
parser.add_argument("--first-seed", type=int, default=1000, help="each input has a seed of its own")
options = parser.parse_args()
for name in options.only:
    deadline = time.monotonic() + options.seconds
    with tempfile.TemporaryDirectory(prefix="shoal-fuzz-") as folder:
        seeds = takewhile(lambda _, deadline=deadline: time.monotonic() < deadline, count(options.first_seed))
        print(f"{name}: {fuzz(name, Path(folder), seeds):,} inputs, and no failure.", flush=True)
