"""The guides lead through files that exist, and their commands print what they show."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/formats.md", "CONTRIBUTING.md"])
def test_every_source_file_that_a_page_names_is_there(page):
    named = re.findall(r"`([\w/]+/\w+\.py)`", (ROOT / page).read_text())
    assert named
    assert [path for path in named if not (ROOT / "shoal" / path).exists() and not (ROOT / path).exists()] == []


PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def anchors_of(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_between_pages_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!\w+:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def run_command(command, cli):
    """Returns the exit status and all that was printed."""
    program, *arguments = shlex.split(command.replace("\\\n", " "))
    if program == "shoal":
        outcome = cli(*arguments)
    else:
        program = sys.executable if program == "python" else program
        outcome = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    return outcome.returncode, outcome.stdout + outcome.stderr


def follow(page, cli):
    """Saves each file that a page shows, runs each command, and looks for each line that it is said to print."""
    for kind, block in re.findall(r"(?s)```(toml|console)\n(.*?)```", page.read_text()):
        if kind == "toml" and (name := re.match(r"# (\w+\.toml)\n", block)):
            Path(name[1]).write_text(block)
        steps = re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)(?:\$ echo \$\?\n(\d)\n)?", block)
        for command, shown, expected_status in steps:
            status, printed = run_command(command, cli)
            assert status == int(expected_status or 0), f"{command}\n{printed}"
            for line in filter(None, shown.splitlines()):
                pattern = ".*".join(map(re.escape, line.split("...")))
                assert re.search(f"(?m)^{pattern}$", printed), f"{command}\nlacks: {line}\n{printed}"


def test_the_commands_of_the_tutorial_and_of_the_pages_that_build_on_it(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples" / "shop.py", tmp_path)
    tutorial = ROOT / "docs" / "tutorial.md"
    for page in [tutorial, *(each for each in PAGES if each != tutorial)]:
        follow(page, cli)
    assert "Ship one_page" in (tmp_path / "first.html").read_text()
    assert "Do not ship animated" in (tmp_path / "readouts" / "index.html").read_text()
