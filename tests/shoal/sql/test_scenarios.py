"""One test for each file under scenarios/. The README there describes them."""

import os
from pathlib import Path

import pytest

from tests.shoal.sql.scenario_format import ScenarioError
from tests.shoal.sql.scenario_runner import run_scenario

FOLDER = Path(__file__).parent / "scenarios"
NAMES = sorted(path.relative_to(FOLDER).with_suffix("").as_posix() for path in FOLDER.rglob("*.scenario"))


@pytest.mark.parametrize("name", NAMES)
def test_scenario(name, tmp_path, assert_sound):
    home = tmp_path / "home"
    try:
        run_scenario(FOLDER / f"{name}.scenario", home, rewrite=os.environ.get("REWRITE_SCENARIOS") == "1")
    except ScenarioError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    assert_sound(home)
