"""Fixtures for sameloss's own tests."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT
from hypothesis import HealthCheck, settings

from sameloss.suite.cli.main import main
from sameloss.suite.run.runner import Runner
from sameloss.suite.settings import Settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Applies `slow_except`. A mistyped id is an error, or the whole test would leave CI unseen."""
    made = yield
    if isinstance(made, list) and made and (mark := made[0].get_closest_marker("slow_except")):
        if unknown := set(mark.args) - {item.callspec.id for item in made}:
            pytest.fail(f"{made[0].originalname} has no parameters {unknown}", pytrace=False)
        for item in made:
            if item.callspec.id not in mark.args:
                item.add_marker("slow")
    return made


@pytest.fixture(scope="session", autouse=True)
def plain_environment():
    """No setting leaks in, and child processes find the checkout and the tests' own modules."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("SAMELOSS_") or name == "GITHUB_STEP_SUMMARY":
                patch.delenv(name)
        patch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "tests")]))
        yield


@pytest.fixture(scope="session")
def runner(plain_environment, tmp_path_factory):
    """One pair of warm processes for all tests. It keeps every case's files."""
    out = tmp_path_factory.mktemp("kept")
    with Runner(Settings(device="cpu"), ("torch", "paddle"), out, keep_all=True) as shared:
        yield shared


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `sameloss` in this process, and gives its status, output and error output."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit_:
            status = exit_.code
        return (status, *capsys.readouterr())

    return run


@pytest.fixture
def python():
    """Runs another Python process to its end."""

    def run(*arguments, cwd=ROOT, **variables):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            timeout=900,
        )

    return run
