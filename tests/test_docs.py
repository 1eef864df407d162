"""The guides lead through files that exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/formats.md", "CONTRIBUTING.md"])
def test_every_source_file_that_a_page_names_is_there(page):
    named = re.findall(r"`([\w/]+/\w+\.py)`", (ROOT / page).read_text())
    assert named
    assert [path for path in named if not (ROOT / "shoal" / path).exists() and not (ROOT / path).exists()] == []
