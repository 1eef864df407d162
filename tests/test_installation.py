"""The built wheel, away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tools.example_data import write_example

ROOT = Path(__file__).parents[1]
LOWER_PACKAGES = ("editlog", "catalog", "recovery", "capacity")


def test_the_wheel_holds_every_module_and_template_and_runs_the_demo(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in (*LOWER_PACKAGES, "shoal", "tools"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    modules = {path.relative_to(ROOT) for path in (ROOT / "shoal").rglob("*.py")}
    modules |= {"shoal" / path.relative_to(ROOT) for name in LOWER_PACKAGES for path in (ROOT / name).rglob("*.py")}
    assert {path.relative_to(site) for path in site.rglob("*.py")} == modules
    templates = [path.relative_to(ROOT) for path in (ROOT / "shoal/pages/templates").rglob("*") if path.is_file()]
    assert Path("shoal/pages/templates/base.html") in templates
    assert [path for path in templates if not (site / path).is_file()] == []

    write_example(tmp_path)
    for name in LOWER_PACKAGES:
        (tmp_path / f"{name}.py").write_text("raise RuntimeError('This script belongs to the user.')")
    command = [
        sys.executable,
        "-m",
        "shoal",
        "ab",
        "assignments.csv",
        "events.csv",
        "--unit",
        "user_id",
        "--html=readout.html",
    ]
    environment = os.environ | {"PYTHONPATH": str(site), "SHOAL_HOME": ""}
    assert "Sample ratio: ok" in subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert "Effects over time" in (tmp_path / "readout.html").read_text()


def test_a_run_without_a_page_or_a_server_imports_neither_library(tmp_path):
    write_example(tmp_path)
    code = (
        "import sys, shoal, shoal.cli.main\n"
        "shoal.ab('assignments.csv', 'events.csv', unit='user_id')\n"
        "shoal.connect\n"
        "print(sorted({'httpx', 'jinja2'} & set(sys.modules)))"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True) == "[]\n"
