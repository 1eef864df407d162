"""A short run on each topic. `make model` is the long one, and README.md in this folder explains both."""

import pytest

from tests.model.run import TOPICS, Run

STEP_COUNT = 36


@pytest.mark.parametrize("seed", range(len(TOPICS)), ids=lambda seed: f"{seed}-{TOPICS[seed]}")
def test_shoal_agrees_with_the_model(seed, tmp_path):
    kill_count = 1 if seed % 4 == 1 else 0  # a child process costs as much as twenty steps
    Run(seed, STEP_COUNT, kill_count).run(tmp_path)
