"""The wheel, built by way of the sdist, and `run_all.sh`."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import DISCOVER

from sameloss.suite.run import catalogue

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    work = tmp_path_factory.mktemp("build")
    clutter = shutil.ignore_patterns(
        ".*", "results", "results-*", "*.egg-info", "build", "dist", "__pycache__"
    )
    shutil.copytree(ROOT, work / "source", symlinks=True, ignore=clutter)
    build = [sys.executable, "-m", "build", "--outdir", work, work / "source"]
    subprocess.run(
        build, check=True, capture_output=True, timeout=600, env={**os.environ, "PYTHONPATH": ""}
    )
    zipfile.ZipFile(next(work.glob("*.whl"))).extractall(work / "site packages")
    return work / "site packages"


def test_the_wheel_has_all_of_sameloss_and_nothing_else(installed):
    assert {path.name.partition("-")[0] for path in installed.iterdir()} == {"sameloss"}
    for folder in ("common", "suite", "torch_cases", "paddle_cases"):
        files = (p for p in (ROOT / folder).rglob("*.*") if "__pycache__" not in p.parts)
        assert [
            p for p in files if not (installed / "sameloss" / p.relative_to(ROOT)).exists()
        ] == []


@pytest.mark.parametrize("start", ["sameloss", "sameloss.torch_cases"])
def test_discovery_works_once_installed(installed, python, tmp_path, start):
    found = python("-c", DISCOVER, start, cwd=tmp_path, PYTHONPATH=str(installed)).stdout.split()
    expected = [f"sameloss.{case.id}" for case in catalogue.all_cases()]
    assert sorted(found) == sorted(name for name in expected if name.startswith(start))


@pytest.mark.slow
def test_markers_work_once_installed(installed, python, tmp_path):
    options = ("--strict-markers", "--collect-only", "-q", "-m", "quick and torch")
    words = ("-m", "pytest", "--pyargs", "sameloss", *options)
    done = python(*words, cwd=tmp_path, PYTHONPATH=str(installed))
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("::test_") == len(catalogue.select((), "quick", "torch"))


@pytest.mark.slow
def test_it_runs_next_to_a_users_own_common_and_suite(installed, python, tmp_path):
    for name in ("common", "suite"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('this is not ours')")
    arguments = ("-m", "sameloss", "run", "-k", "paddle_cases.test_pipeline")
    done = python(*arguments, cwd=tmp_path, PYTHONPATH=f"{installed}{os.pathsep}.")
    assert done.stdout.splitlines()[-1] == "2 passed, 0 failed, 0 skipped"


@pytest.mark.slow
def test_run_all_installs_nothing_where_the_frameworks_are(tmp_path):
    (tmp_path / "link").symlink_to(ROOT / "run_all.sh")
    variables = {
        "PYTHON": sys.executable,
        "SAMELOSS_VENVS": str(tmp_path / "new"),
        "PYTHONPATH": "",
    }
    done = subprocess.run(
        ["./link", "-k", "paddle_cases.test_parity.TestParity.test_one_process"],
        cwd=tmp_path,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "1 passed, 0 failed, 0 skipped")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "results"]
