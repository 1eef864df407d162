"""Short runs on every topic. `make model` is the long run, and README.md in this folder explains both."""

import pytest

from tests.model.run import TOPICS, Run

SEEDS = (*range(len(TOPICS)), 9)  # one for each topic, and a second on changes of columns
STEP_COUNT = 30
SEEDS_WITH_A_KILL = (1, 6)  # a child process costs as much as twenty steps


@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: f"{seed}-{TOPICS[seed % len(TOPICS)]}")
def test_shoal_agrees_with_the_model(seed, tmp_path):
    Run(seed, STEP_COUNT, kill_count=1 if seed in SEEDS_WITH_A_KILL else 0).run(tmp_path)
