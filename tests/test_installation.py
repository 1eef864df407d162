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


def test_the_wheel_holds_every_module_and_runs_the_demo(tmp_path):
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
