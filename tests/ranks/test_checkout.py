"""A checkout that has lost its links, and a working folder whose files shadow other modules."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers import DISCOVER, shell

from sameloss.suite.run import catalogue

ROOT = Path(__file__).parents[2]
FOLDERS = ("common", "suite", "torch_cases", "paddle_cases")
IDS = sorted(case.id for case in catalogue.all_cases())
CASE = "paddle_cases.test_parity.TestParity.test_one_process"


def copy(target, links):
    clutter = shutil.ignore_patterns(
        ".*", "results", "results-*", "*.egg-info", "build", "dist", "tests", "docs"
    )
    shutil.copytree(ROOT, target, symlinks=True, ignore=clutter)
    for name in FOLDERS:
        (target / "sameloss" / name).unlink(missing_ok=True)
        if links == "text":
            (target / "sameloss" / name).write_text(f"../{name}")
    return target


def bare_python(folder):
    """It has our dependencies, but not the editable install that would supply what is missing."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/python"


def run(*command, cwd, **variables):
    environment = {**os.environ, "PYTHONPATH": "", **variables}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def shadow(folder):
    for name in ("random", "types", "importlib", "linecache", "venv", "pip", "rich", "numpy"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('this is my own {name}')")


@pytest.mark.slow_except("text")
@pytest.mark.parametrize("links", ["text", "absent"])
def test_the_commands_and_discovery_need_no_links(tmp_path, links):
    checkout, python = copy(tmp_path / "checkout", links), bare_python(tmp_path / "venv")
    assert sorted(run(python, "-m", "sameloss", "list", cwd=checkout).split()) == IDS
    assert sorted(run(python, "-c", DISCOVER, ".", cwd=checkout).split()) == IDS
    check = ("-m", "sameloss", "check", "--", python, ROOT / "tests/trainers/numpy_only.py")
    assert "PASS" in run(python, *check, cwd=checkout)


@pytest.mark.slow
@pytest.mark.parametrize("how", [[], ["--editable"]], ids=["plain", "editable"])
def test_pip_needs_no_links(tmp_path, how):
    checkout, python = copy(tmp_path / "checkout", "text"), bare_python(tmp_path / "venv")
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed")
    run(python, "-m", "pip", "install", *options, *how, checkout, cwd=tmp_path)
    assert sorted(run(python.with_name("sameloss"), "list", cwd=tmp_path).split()) == IDS
    found = run(python, "-c", DISCOVER, "sameloss", cwd=tmp_path).split()
    assert sorted(found) == [f"sameloss.{name}" for name in IDS]


@pytest.mark.slow
def test_run_all_needs_no_links_and_imports_nothing_of_the_working_folder(tmp_path):
    checkout, python = copy(tmp_path / "checkout", "text"), bare_python(tmp_path / "venv")
    shadow(checkout)
    output = run("bash", "run_all.sh", "-k", CASE, cwd=checkout, PYTHON=str(python))
    assert output.splitlines()[-1] == "1 passed, 0 failed, 0 skipped"


@pytest.mark.slow
def test_setting_up_imports_nothing_of_the_working_folder(tmp_path):
    shadow(tmp_path)
    script = 'has_module "$ACTIVE" torch; environment new --no-index pip'
    done = shell(script, tmp_path, PYTHON=sys.executable)
    assert done.returncode == 0, done.stderr
